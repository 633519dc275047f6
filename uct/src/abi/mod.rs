//! The plugin ABI: a table of C functions.
//!
//! No Rust type, allocation or panic crosses the ABI, so host and plugin may come from different
//! compilers. Transports do not use this module by hand: [`export_plugin!`](crate::export_plugin)
//! fills the table from the traits, and [`Plugin`](crate::Plugin) calls it.
//!
//! The table starts with a magic number, a version and its size. Later releases only append to it;
//! [`VERSION`] changes if they ever cannot, or if a `repr(C)` type changes. A function that a shorter
//! table lacks counts as unsupported. A plugin has its own statics, and frees the objects that it makes.
//!
//! A function that returns an `i32` gives an [`Outcome`](crate::Outcome) or a negative
//! [`Status`](crate::Status), whose text `last_error` then has. Descriptors in a parcel pass to
//! whoever receives it; everything else is lent for the length of the call.

pub(crate) mod cipher;
mod export;
pub(crate) mod host;
mod types;

use std::ffi::c_void;
use std::ptr::NonNull;

pub(crate) use types::*;

use crate::transport::{Cipher, Target};
use crate::{
    Access, Atomic, Block, Buffer, DmaBuffer, EndpointId, Envelope, Events, Flags, Mapping,
};

/// The first eight bytes of every table.
pub const MAGIC: u64 = u64::from_be_bytes(*b"ucx-rs\0T");

/// The version of the ABI that this build speaks.
pub const VERSION: u32 = 2;

/// The size of the shortest table of this version.
pub const MIN_TABLE_SIZE: usize = std::mem::offset_of!(Table, allocate_over);

/// The type of a plugin's entry symbol, `uct_plugin_NAME`.
pub type Entry = extern "C" fn() -> *const Table;

/// What every version of the table starts with.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub magic: u64,
    pub version: u32,
    pub size: u32,
}

/// The address of an object that the plugin made.
pub(crate) type Handle = *mut c_void;

/// A plugin's functions. Each mirrors the trait method of the same name in
/// [`transport`](crate::transport).
#[repr(C)]
#[rustfmt::skip]
pub struct Table {
    pub(crate) header: Header,
    pub(crate) name: Bytes,
    pub(crate) initialize: unsafe extern "C" fn(&'static host::Table),
    pub(crate) last_error: unsafe extern "C" fn(Callback<Bytes>),
    pub(crate) settings: unsafe extern "C" fn(Callback<RawDescription>),
    pub(crate) devices: unsafe extern "C" fn(&RawSource, Callback<RawDevice>) -> i32,
    pub(crate) open: unsafe extern "C" fn(Bytes, &RawSource, &mut Object) -> i32,

    pub(crate) open_interface: unsafe extern "C" fn(Handle, bool, &RawSource, &mut Opened) -> i32,
    pub(crate) allocate: unsafe extern "C" fn(Handle, usize, Access, *mut u8, &mut Object, &mut Buffer) -> i32,
    pub(crate) register: unsafe extern "C" fn(Handle, Access, &mut Object, &mut Buffer) -> i32,
    pub(crate) pack_key: unsafe extern "C" fn(Handle, Callback<RawParcel>) -> i32,
    pub(crate) unpack_key: unsafe extern "C" fn(Handle, &RawParcel, &mut Object, &mut *const Mapping) -> i32,

    pub(crate) address: unsafe extern "C" fn(Handle, Callback<Bytes>) -> i32,
    pub(crate) reaches: unsafe extern "C" fn(Handle, Bytes) -> i32,
    pub(crate) offer: unsafe extern "C" fn(Handle, Bytes, &mut Object, Callback<RawParcel>) -> i32,
    pub(crate) accept: unsafe extern "C" fn(Handle, Bytes, &RawParcel, &mut Object, Callback<RawParcel>) -> i32,
    /// This function consumes the offer.
    pub(crate) complete: unsafe extern "C" fn(Handle, Handle, &RawParcel, &mut Object) -> i32,

    /// This function consumes the endpoint.
    pub(crate) attach: unsafe extern "C" fn(Handle, EndpointId, Handle) -> i32,
    pub(crate) hang_up: unsafe extern "C" fn(Handle, EndpointId) -> i32,
    pub(crate) close: unsafe extern "C" fn(Handle, EndpointId) -> i32,
    pub(crate) send_short: unsafe extern "C" fn(Handle, EndpointId, Envelope, Bytes) -> i32,
    pub(crate) send_packed: unsafe extern "C" fn(Handle, EndpointId, Envelope, usize, &Callback<Buffer>) -> i32,
    pub(crate) send_gathered: unsafe extern "C" fn(Handle, EndpointId, Envelope, Bytes, Slice<Buffer>) -> i32,
    pub(crate) read_body: unsafe extern "C" fn(Handle, EndpointId, *mut u8, &mut usize) -> i32,
    pub(crate) put: unsafe extern "C" fn(Handle, EndpointId, &Buffer, &RawTarget, Option<&u32>) -> i32,
    pub(crate) get: unsafe extern "C" fn(Handle, EndpointId, &Buffer, &RawTarget) -> i32,
    pub(crate) atomic: unsafe extern "C" fn(Handle, EndpointId, &Atomic, &RawTarget, *mut u64) -> i32,
    pub(crate) fence: unsafe extern "C" fn(Handle, EndpointId) -> i32,
    pub(crate) flush: unsafe extern "C" fn(Handle, EndpointId) -> i32,
    pub(crate) progress: unsafe extern "C" fn(Handle, &mut Events) -> i32,
    /// This function answers `Done` for "may sleep", and `Later` for "busy".
    pub(crate) arm: unsafe extern "C" fn(Handle) -> i32,

    // A function from here on is `None` for a plugin that was built before it was added.
    pub(crate) allocate_over: Option<unsafe extern "C" fn(Handle, usize, Access, NonNull<u8>, &mut Object, &mut Buffer) -> i32>,
    pub(crate) read_body_in_place:
        Option<unsafe extern "C" fn(Handle, EndpointId, *mut u8, &mut usize) -> i32>,
    pub(crate) is_connected: Option<unsafe extern "C" fn(Handle, EndpointId, &mut bool) -> i32>,
    pub(crate) put_list: Option<ListFunction>,
    pub(crate) get_list: Option<ListFunction>,
    pub(crate) help: Option<unsafe extern "C" fn(Handle, EndpointId) -> i32>,
    pub(crate) register_device: Option<unsafe extern "C" fn(Handle, Option<&DmaBuffer<'_>>, Access, &mut Object, &mut Buffer) -> i32>,
    pub(crate) register_cached: Option<unsafe extern "C" fn(Handle, Access, &mut Object, &mut Buffer) -> i32>,
    pub(crate) probe: Option<unsafe extern "C" fn(Handle, EndpointId, Flags) -> i32>,
    /// The second handle is an endpoint that has not been attached.
    pub(crate) encrypt: Option<unsafe extern "C" fn(Handle, Handle, Cipher) -> i32>,
}

/// The second handle is the remote key.
pub(crate) type ListFunction =
    unsafe extern "C" fn(Handle, EndpointId, Slice<Block>, Handle, Flags) -> i32;

// SAFETY: A table holds only functions and a pointer to a static name.
unsafe impl Sync for Table {}

/// Makes a [`Transport`](crate::transport::Transport) a plugin.
///
/// The symbol must be `uct_plugin_` followed by the transport's name, and the library's name `uct_`
/// followed by the same: `export_plugin!(uct_plugin_tcp, Tcp)` goes in `libuct_tcp.so`.
#[macro_export]
macro_rules! export_plugin {
    ($symbol:ident, $transport:ty) => {
        /// The plugin's entry point.
        #[unsafe(no_mangle)]
        pub extern "C" fn $symbol() -> *const $crate::abi::Table {
            static TABLE: $crate::abi::Table = $crate::abi::Table::of::<$transport>();
            &raw const TABLE
        }
    };
}

impl RawTarget {
    /// # Safety
    /// The key must be a live `K`.
    unsafe fn typed<K>(&self) -> Target<'_, K> {
        // SAFETY: The caller guarantees that the key is a live `K`.
        Target { key: unsafe { &*self.key.cast() }, address: self.address, flags: self.flags }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plugins that were built against these sizes must keep working.
    #[test]
    #[cfg(target_pointer_width = "64")]
    fn sizes_are_pinned() {
        assert_eq!(size_of::<Header>(), 16);
        assert_eq!(size_of::<Envelope>(), 16);
        assert_eq!(size_of::<Buffer>(), 24);
        assert_eq!(size_of::<Atomic>(), 24);
        assert_eq!(size_of::<Mapping>(), 40);
        assert_eq!(size_of::<Events>(), 1296);
        assert_eq!(size_of::<crate::Capabilities>(), 152);
        assert_eq!(std::mem::offset_of!(Table, arm), 256);
    }
}
