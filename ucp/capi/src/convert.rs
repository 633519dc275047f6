//! Converts text, bytes and socket addresses to and from their C forms.

use std::ffi::{CStr, c_char, c_void};
use std::net::SocketAddr;
use std::{mem, ptr, slice};

use libc::{FILE, sockaddr_storage};
use socket2::{SockAddr, SockAddrStorage};
use ucp::Result;

use crate::api::*;
use crate::entry::{invalid, non_null, null};

pub(crate) unsafe fn text(pointer: *const c_char, name: &str) -> Result<String> {
    non_null(pointer, name)?;
    Ok(CStr::from_ptr(pointer).to_string_lossy().into_owned())
}

/// Copies as much of `text` as fits with its terminator.
pub(crate) fn write_text(text: &str, room: &mut [c_char]) {
    let Some(most) = room.len().checked_sub(1) else { return };
    let bytes = text.bytes().take(text.floor_char_boundary(most)).chain([0]);
    room.iter_mut().zip(bytes).for_each(|(to, byte)| *to = byte as c_char);
}

pub(crate) fn entity_name(name: &str) -> [c_char; UCP_ENTITY_NAME_MAX] {
    let mut room = [0; UCP_ENTITY_NAME_MAX];
    write_text(name, &mut room);
    room
}

pub(crate) unsafe fn print(stream: *mut FILE, text: impl AsRef<[u8]>) -> Result<()> {
    non_null(stream, "stream")?;
    let bytes = text.as_ref();
    libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stream);
    Ok(())
}

/// Borrows an array of `count` items. The pointer may be null if `count` is zero.
#[inline(always)]
pub(crate) unsafe fn items<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    match (count, pointer.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(null(name)),
        _ => Ok(slice::from_raw_parts(pointer, count)),
    }
}

/// Copies `bytes` into memory that `free` releases.
pub(crate) unsafe fn duplicate(bytes: &[u8]) -> Result<*mut c_void> {
    let copy = libc::malloc(bytes.len());
    if copy.is_null() {
        return Err(ucs::error!(NoMemory, "no memory for {} bytes", bytes.len()).into());
    }
    ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
    Ok(copy)
}

pub(crate) unsafe fn socket_address(address: ucs_sock_addr_t) -> Result<SocketAddr> {
    let length = (address.addrlen as usize).min(size_of::<sockaddr_storage>());
    let bytes = items(address.addr.cast::<u8>(), length, "sockaddr.addr")?;
    let mut storage = SockAddrStorage::zeroed();
    ptr::copy_nonoverlapping(bytes.as_ptr(), ptr::from_mut(&mut storage).cast(), length);
    let address = SockAddr::new(storage, length as _).as_socket();
    address.ok_or_else(|| invalid("sockaddr is neither an IPv4 nor an IPv6 address"))
}

pub(crate) unsafe fn socket_storage(address: SocketAddr) -> sockaddr_storage {
    let (address, mut storage) = (SockAddr::from(address), mem::zeroed::<sockaddr_storage>());
    ptr::copy_nonoverlapping(
        address.as_ptr().cast::<u8>(),
        (&raw mut storage).cast(),
        address.len() as usize,
    );
    storage
}
