//! Private memory from the kernel.

use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{OsContext, Result};

/// Zeroed pages of our own, which are unmapped when this is dropped.
#[derive(Debug)]
pub struct Pages {
    start: *mut u8,
    length: usize,
}

// SAFETY: This is an address range, which any thread may unmap.
unsafe impl Send for Pages {}
// SAFETY: Sharing it gives only its address.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps `length` bytes, at `fixed` if that is given and free.
    pub fn new(length: usize, fixed: Option<NonNull<u8>>) -> Result<Self> {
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
            true => Err(crate::error!(InvalidAddress, "the address {wish:p} is already in use")),
            false => Ok(pages),
        }
    }

    /// Their first byte.
    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: This is the mapping's only owner.
        let _ = unsafe { mm::munmap(self.start.cast(), self.length) };
    }
}
