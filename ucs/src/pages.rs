//! Private memory from the kernel.

use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{OsContext, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Zeroed pages of our own, which are unmapped when this is dropped.
#[derive(Debug)]
pub struct Pages {
    start: *mut u8,
    length: usize,
}

// SAFETY: This is an address range, which any thread may unmap.
unsafe impl Send for Pages {}
// SAFETY: A shared `Pages` gives out only its address.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps `length` bytes, at `fixed` if that is given and free.
    pub fn new(length: usize, fixed: Option<NonNull<u8>>) -> Result<Self> {
        let requested = fixed.map_or(ptr::null_mut(), NonNull::as_ptr);
        let placement = fixed.map_or(MapFlags::empty(), |_| MapFlags::FIXED_NOREPLACE);
        // SAFETY: With these flags no existing mapping is replaced.
        let pages = unsafe { Self::map(requested, length, placement) }?;
        // Kernels before 4.17 take the flag for a hint.
        match fixed.is_some() && pages.start != requested {
            true => {
                Err(crate::error!(InvalidAddress, "the address {requested:p} is already in use"))
            }
            false => Ok(pages),
        }
    }

    /// Maps `length` bytes, and asks for transparent huge pages for as many of them as fill some.
    pub fn huge(length: usize) -> Result<Self> {
        if length < HUGE_PAGE {
            return Self::new(length, None);
        }
        let mut pages = Self::new(length.saturating_add(HUGE_PAGE), None)?;
        let gap = pages.start.align_offset(HUGE_PAGE);
        // Dropping this unmaps the pages before the aligned start.
        drop((gap > 0).then(|| Self { start: pages.start, length: gap }));
        (pages.start, pages.length) = (pages.start.wrapping_add(gap), pages.length - gap);
        // SAFETY: The advice changes no contents. A kernel without huge pages refuses it.
        let _ = unsafe {
            mm::madvise(pages.start.cast(), length & !(HUGE_PAGE - 1), Advice::LinuxHugepage)
        };
        Ok(pages)
    }

    /// Maps `length` bytes in place of whatever is mapped at `address`.
    ///
    /// # Safety
    /// Nothing may still use what is mapped in that range.
    pub unsafe fn over(length: usize, address: NonNull<u8>) -> Result<Self> {
        // SAFETY: The caller has stopped using any mapping that this replaces.
        unsafe { Self::map(address.as_ptr(), length, MapFlags::FIXED) }
    }

    /// # Safety
    /// Nothing may still use a mapping that `placement` replaces.
    unsafe fn map(requested: *mut u8, length: usize, placement: MapFlags) -> Result<Self> {
        let (protection, length) = (ProtFlags::READ | ProtFlags::WRITE, length.max(1));
        // SAFETY: The caller has stopped using any mapping that this replaces.
        let start = unsafe {
            mm::mmap_anonymous(requested.cast(), length, protection, MapFlags::PRIVATE | placement)
        };
        Ok(Self { start: start.or_cannot(format_args!("allocate {length} bytes"))?.cast(), length })
    }

    /// Returns the address of the first byte.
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
