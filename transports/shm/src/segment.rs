//! Sealed `memfd` files and their mappings.
//!
//! A `memfd` has no name, so nothing is left behind after SIGKILL, and it does not count against
//! `/dev/shm`. The seals keep a peer from shrinking it, which would kill us with SIGBUS.

use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use ucs::OsContext;
use ucs::fork::Fd;
use uct::Result;

/// Makes a zeroed file of `length` bytes. The name shows in `/proc/PID/maps`.
pub(crate) fn create(name: &str, length: usize) -> Result<Fd> {
    let make = || {
        let file =
            Fd::from(fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        fs::ftruncate(&file, length as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        rustix::io::Result::Ok(file)
    };
    make().or_cannot(format_args!("create {length} bytes of shared memory"))
}

#[derive(Clone, Copy)]
pub(crate) enum Placement {
    Anywhere,
    /// The segment goes at this address, if that is free.
    At(NonNull<u8>),
    /// The segment replaces what is mapped at this address, which must no longer be in use.
    Over(NonNull<u8>),
}

#[derive(Debug)]
pub(crate) struct Segment {
    base: NonNull<u8>,
    length: usize,
}

// SAFETY: A segment is an address range that any thread may unmap.
unsafe impl Send for Segment {}
// SAFETY: A shared segment gives out only its address.
unsafe impl Sync for Segment {}

impl Segment {
    /// Maps the first `length` bytes of `file`, which may be a peer's.
    pub(crate) fn map(file: &Fd, length: usize) -> Result<Self> {
        Self::map_at(file, 0, length, Placement::Anywhere)
    }

    pub(crate) fn map_at(
        file: &Fd,
        offset: usize,
        length: usize,
        placement: Placement,
    ) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let size = fs::fstat(file).or_cannot("examine shared memory")?.st_size as usize;
        if !sealed || offset.checked_add(length).is_none_or(|end| end > size) {
            return Err(ucs::error!(
                InvalidParam,
                "the peer's shared memory is unsealed, or shorter than the {length} bytes it claims"
            ));
        }

        let (requested, placement) = match placement {
            Placement::Anywhere => (ptr::null_mut(), MapFlags::empty()),
            Placement::At(address) => (address.as_ptr().cast(), MapFlags::FIXED_NOREPLACE),
            Placement::Over(address) => (address.as_ptr().cast(), MapFlags::FIXED),
        };
        let (protection, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | placement);
        // SAFETY: Only a mapping that has been given up is replaced.
        let base = unsafe { mm::mmap(requested, length, protection, flags, file, offset as u64) }
            .or_cannot(format_args!("map {length} bytes of shared memory"))?;
        let base = NonNull::new(base.cast()).expect("mmap was not asked for address zero");
        let segment = Self { base, length };
        #[cfg(ucx_loom)]
        crate::sync::mapped(file, offset, segment.base(), length);
        // Kernels before 4.17 take the flag for a hint.
        if !requested.is_null() && requested != segment.base().cast() {
            return Err(ucs::error!(InvalidAddress, "the address {requested:p} is already in use"));
        }
        Ok(segment)
    }

    /// Frees the segment's pages in its file, for every process. They then read as zeros.
    pub(crate) fn free_pages(&self) {
        // SAFETY: The range is this mapping, whose bytes are only reached through raw pointers.
        let _ = unsafe { mm::madvise(self.base().cast(), self.length, mm::Advice::LinuxRemove) };
    }

    /// Has a sparse segment take memory page by page, on a host that gives shared memory huge pages.
    pub(crate) fn keep_sparse(&self) {
        // SAFETY: The advice changes no contents. A kernel without huge pages refuses it.
        let _ =
            unsafe { mm::madvise(self.base().cast(), self.length, mm::Advice::LinuxNoHugepage) };
    }

    /// The first byte, which is aligned to a page.
    #[inline]
    pub(crate) fn base(&self) -> *mut u8 {
        self.base.as_ptr()
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: This is the mapping's only owner. Unmapping a whole mapping cannot fail.
        let _ = unsafe { mm::munmap(self.base().cast(), self.length) };
    }
}
