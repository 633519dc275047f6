//! Private pages, for regions that no transport allocates.

use std::ptr::{self, NonNull};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use ucs::{OsContext, Result};
use uct::Buffer;

pub(crate) struct Pages(pub Buffer);

// SAFETY: It only owns the mapping, and never touches it.
unsafe impl Sync for Pages {}

impl Pages {
    pub(crate) fn new(length: usize, fixed: Option<NonNull<u8>>) -> Result<Self> {
        let mut flags = MapFlags::PRIVATE;
        flags.set(MapFlags::FIXED_NOREPLACE, fixed.is_some());
        let wish = fixed.map_or(ptr::null_mut(), NonNull::as_ptr).cast();
        // SAFETY: It replaces no other mapping.
        let start = unsafe {
            mmap_anonymous(wish, length.max(1), ProtFlags::READ | ProtFlags::WRITE, flags)
        };
        let start = start.or_cannot(format_args!("allocate {length} bytes"))?;
        Ok(Self(Buffer::new(start.cast(), length)))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: It is ours, and the region that used it is gone.
        let _ = unsafe { munmap(self.0.pointer.cast(), self.0.length.max(1)) };
    }
}
