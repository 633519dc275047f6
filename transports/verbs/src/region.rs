//! Registered ranges of memory, and fresh pages to put in them.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};
use ucs::{OsContext, Result};

use crate::Port;
use crate::device::ProtectionDomain;
use crate::object::{Object, cannot_pin};
use crate::sys::{self, Functions};

/// Memory that is pinned, and that the device knows under a pair of keys.
pub struct MemoryRegion {
    object: Object<sys::ibv_mr>,
    _domain: Arc<ProtectionDomain>,
}

impl MemoryRegion {
    /// Registers `length` bytes, at least one, with the `IBV_ACCESS_*` flags in `access`.
    ///
    /// # Safety
    /// The memory must stay valid for that access until the region is dropped.
    pub unsafe fn new(port: &Port, start: *mut u8, length: usize, access: u32) -> Result<Self> {
        let domain = port.domain.clone();
        let &Functions { ibv_reg_mr, ibv_dereg_mr, .. } = domain.device.functions;
        // SAFETY: The caller's promise, and the domain outlives the region.
        let object = unsafe {
            let raw = ibv_reg_mr(domain.object.as_ptr(), start.cast(), length, access as c_int);
            Object::new(raw, ibv_dereg_mr)
        };
        let object = object.map_err(|error| {
            cannot_pin(format_args!("register {length} bytes with {}", port.name()), error)
        })?;
        Ok(Self { object, _domain: domain })
    }

    /// The key for our own work requests.
    pub fn lkey(&self) -> u32 {
        // SAFETY: The region is alive.
        unsafe { (*self.object.as_ptr()).lkey }
    }

    /// The key for a peer's.
    pub fn rkey(&self) -> u32 {
        // SAFETY: The region is alive.
        unsafe { (*self.object.as_ptr()).rkey }
    }
}

/// Zeroed pages of our own.
pub(crate) struct Pages {
    pub start: *mut u8,
    length: usize,
}

// SAFETY: This is an address range, which any thread may unmap.
unsafe impl Send for Pages {}
// SAFETY: Sharing it gives only its address.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps `length` bytes, at `fixed` if that is given and free.
    pub(crate) fn new(length: usize, fixed: Option<NonNull<u8>>) -> Result<Self> {
        let wish = fixed.map_or(ptr::null_mut(), NonNull::as_ptr);
        let mut flags = MapFlags::PRIVATE;
        flags.set(MapFlags::FIXED_NOREPLACE, fixed.is_some());
        let (protection, length) = (ProtFlags::READ | ProtFlags::WRITE, length.max(1));
        // SAFETY: With these flags no existing mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(wish.cast(), length, protection, flags) }
            .or_cannot(format_args!("allocate {length} bytes"))?;
        let pages = Self { start: start.cast(), length };
        // Kernels before 4.17 take the flag for a hint.
        match fixed.is_some() && pages.start != wish {
            true => Err(ucs::error!(InvalidAddress, "the address {wish:p} is already in use")),
            false => Ok(pages),
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: This is the mapping's only owner.
        let _ = unsafe { mm::munmap(self.start.cast(), self.length) };
    }
}
