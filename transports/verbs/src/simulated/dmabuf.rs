//! How the simulated adapter reaches memory that the processor cannot.
//!
//! A simulated dmabuf is a file whose position marks its first byte.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;

/// The windows of the regions that are registered, each with its region's address.
static WINDOWS: Mutex<Vec<(usize, Window)>> = Mutex::new(Vec::new());

/// A mapping of the part of a dmabuf that a region has.
pub(super) struct Window {
    addresses: Range<u64>,
    /// The mapping, which starts at the page of the first address.
    pages: Range<usize>,
}

impl Window {
    /// The kernel asks that the offset and the address lie at the same place in a page.
    pub(super) fn map(file: c_int, offset: u64, length: usize, address: u64) -> Option<Self> {
        let page = rustix::param::page_size() as u64;
        let (before, access) = (offset % page, libc::PROT_READ | libc::PROT_WRITE);
        let size = (before == address % page).then_some(before as usize + length)?;
        // SAFETY: The kernel checks the file, and chooses the address.
        let start = unsafe {
            let position = libc::lseek(file, 0, libc::SEEK_CUR) + (offset - before) as libc::off_t;
            libc::mmap(ptr::null_mut(), size, access, libc::MAP_SHARED, file, position)
        };
        let start = (start != libc::MAP_FAILED).then(|| start.expose_provenance())?;
        Some(Self { addresses: address..address + length as u64, pages: start..start + size })
    }

    pub(super) fn keep_for(self, region: usize) {
        WINDOWS.lock().unwrap().push((region, self));
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: This is the mapping's only owner.
        unsafe {
            libc::munmap(ptr::with_exposed_provenance_mut(self.pages.start), self.pages.len())
        };
    }
}

pub(super) fn close(region: usize) {
    WINDOWS.lock().unwrap().retain(|(other, _)| *other != region);
}

/// Where the adapter finds `address`, if that is in a dmabuf. Of several windows, the one that
/// reaches furthest is taken, which holds any transfer that another does.
pub(super) fn translate(address: u64) -> Option<*mut u8> {
    let windows = WINDOWS.lock().unwrap();
    let around = windows.iter().map(|(_, it)| it).filter(|it| it.addresses.contains(&address));
    let window = around.max_by_key(|it| it.addresses.end)?;
    Some(ptr::with_exposed_provenance_mut(
        window.pages.end - (window.addresses.end - address) as usize,
    ))
}
