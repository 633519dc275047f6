//! Memory that peers map, and their keys to it.

use std::sync::Arc;

use rustix::param::page_size;
use uct::transport::{Registration, RemoteKey};
use uct::{Access, Buffer, Extent, Mapping, Parcel, Result};

use crate::connector::{FORMAT, check_format};
use crate::segment::Placement;
use crate::slab::{Arena, MappedSlab, MappedSlabs, SHARED_PAGES, Slab, SlabId};

pub(crate) struct Allocation {
    slab: Arc<Slab>,
    /// The index of the first page in the slab.
    page: usize,
    extent: Extent,
}

impl Allocation {
    pub(crate) fn new(
        arena: &mut Arena,
        length: usize,
        access: Access,
        placement: Placement,
    ) -> Result<Self> {
        check_plausible(length)?;
        let (slab, page) = arena.carve(pages_for(length as u64), placement)?;
        let extent =
            Extent { address: slab.address_of(page).addr() as u64, length: length as u64, access };
        slab.publish(page);
        Ok(Self { slab, page, extent })
    }
}

impl Registration for Allocation {
    fn memory(&self) -> Buffer {
        Buffer::new(self.slab.address_of(self.page), self.extent.length as usize)
    }

    fn pack_key(&self) -> Result<Parcel> {
        let (SlabId { file, offset, pages }, [address, length, access]) =
            (self.slab.id, self.extent.to_words());
        let words = [FORMAT, file, offset, pages as u64, self.page as u64, address, length, access];
        Ok(Parcel { descriptors: vec![self.slab.share()?], ..Parcel::from_words(&words) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.slab.release(self.page, pages_for(self.extent.length));
    }
}

pub(crate) struct MappedKey {
    pub mapping: Mapping,
    _slab: Arc<MappedSlab>,
}

impl MappedKey {
    pub(crate) fn new(slabs: &mut MappedSlabs, key: &Parcel) -> Result<Self> {
        let [format, file, offset, pages, page, extent @ ..] = key.words::<8>("shm key")?;
        check_format(format)?;
        let (extent, pages, page) = (Extent::from_words(extent), pages as usize, page as usize);
        let is_inside =
            (1..SHARED_PAGES).contains(&page) && page + pages_for(extent.length) <= pages;
        let ([descriptor], true) = (key.descriptors.as_slice(), is_inside) else {
            return Err(ucs::error!(
                InvalidParam,
                "damaged shm key: it lacks its descriptor, or leaves its slab"
            ));
        };
        let slab = slabs.map(SlabId { file, offset, pages }, descriptor)?;
        let (base, live) = slab.locate(page);
        // SAFETY: Both lie inside the slab, which stays beside the mapping.
        Ok(Self { mapping: unsafe { Mapping::new(extent, base, live) }, _slab: slab })
    }
}

impl RemoteKey for MappedKey {
    fn mapping(&self) -> Option<&Mapping> {
        Some(&self.mapping)
    }
}

fn pages_for(length: u64) -> usize {
    (length as usize).div_ceil(page_size()).max(1)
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
