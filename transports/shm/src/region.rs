//! Memory that peers map: a file with a first page that says whether it is live, then the data.

use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::param::page_size;
use ucs::fork::{Fd, Process};
use uct::transport::{Registration, RemoteKey};
use uct::{Access, Buffer, Extent, Mapping, Parcel, Result};

use crate::connector::{FORMAT, check_format};
use crate::segment::{self, Placement, Segment};

pub(crate) struct Allocation {
    file: Fd,
    first_page: Segment,
    data: Segment,
    extent: Extent,
    owner: Process,
}

impl Allocation {
    pub(crate) fn new(length: usize, access: Access, placement: Placement) -> Result<Self> {
        let size = file_size(length as u64)?;
        check_plausible(length)?;
        let file = segment::create("ucx-region", size)?;
        let data = Segment::map_at(&file, page_size(), size - page_size(), placement)?;
        let first_page = Segment::map(&file, page_size())?;
        let extent = Extent { address: data.base().addr() as u64, length: length as u64, access };
        let allocation = Self { file, first_page, data, extent, owner: Process::current() };
        allocation.live().store(1, Ordering::Release);
        Ok(allocation)
    }

    fn live(&self) -> &AtomicU32 {
        // SAFETY: The page is mapped and aligned.
        unsafe { AtomicU32::from_ptr(self.first_page.base().cast()) }
    }
}

impl Registration for Allocation {
    fn memory(&self) -> Buffer {
        Buffer::new(self.data.base(), self.extent.length as usize)
    }

    fn pack_key(&self) -> Result<Parcel> {
        let [address, length, access] = self.extent.to_words();
        let descriptors = vec![self.file.try_clone()?];
        Ok(Parcel { descriptors, ..Parcel::from_words(&[FORMAT, address, length, access]) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            return;
        }
        self.live().store(0, Ordering::SeqCst);
        // Frees the pages now. If it fails, they go when the last peer drops its key.
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let length = self.extent.length.next_multiple_of(page_size() as u64);
        let _ = fallocate(&self.file, flags, page_size() as u64, length);
    }
}

pub(crate) struct MappedKey {
    pub mapping: Mapping,
    _memory: Segment,
}

impl MappedKey {
    pub(crate) fn new(key: &Parcel) -> Result<Self> {
        let [format, extent @ ..] = key.words::<4>("shm key")?;
        check_format(format)?;
        let extent = Extent::from_words(extent);
        let [file] = key.descriptors.as_slice() else {
            return Err(ucs::error!(InvalidParam, "damaged shm key: it lacks its descriptor"));
        };
        let memory = Segment::map(file, file_size(extent.length)?)?;
        let base = memory.base();
        // SAFETY: Both lie inside `memory`, which stays beside the mapping.
        let mapping = unsafe { Mapping::new(extent, base.add(page_size()), base.cast()) };
        Ok(Self { mapping, _memory: memory })
    }
}

impl RemoteKey for MappedKey {
    fn mapping(&self) -> Option<&Mapping> {
        Some(&self.mapping)
    }
}

fn file_size(length: u64) -> Result<usize> {
    let data =
        usize::try_from(length.max(1)).ok().filter(|&length| length <= isize::MAX as usize / 2);
    data.map(|length| length.next_multiple_of(page_size()) + page_size())
        .ok_or_else(|| ucs::error!(NoMemory, "no region can have {length} bytes"))
}

/// The kernel makes a `memfd` of any size, and kills the process that then fills it.
fn check_plausible(length: usize) -> Result<()> {
    let host = rustix::system::sysinfo();
    let memory = (host.totalram as usize + host.totalswap as usize) * host.mem_unit as usize;
    if length > memory {
        return Err(ucs::error!(NoMemory, "cannot allocate {length} bytes: the host has {memory}"));
    }
    Ok(())
}
