//! Carving regions out of a few large files, so that a region takes no descriptor, and a small one
//! no mapping.
//!
//! A *slab* is the part of a file that is mapped as one piece: a header page, and then the pages of
//! one large region or of many small ones. The header has a word for each page, which is set while
//! a region starts there. No page is ever used twice, so a stale key cannot reach a newer region.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use rustix::fs::{FallocateFlags, fallocate, fstat};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use ucs::OsContext;
use ucs::fork::{Fd, Process};
use uct::Result;

use crate::segment::{self, Placement, Segment};

/// The pages of a slab of small regions, the header among them. That has room for so many words.
pub(crate) const SHARED_PAGES: usize = 1024;

/// A region of more pages has a slab to itself.
const MAX_CARVED: usize = 64;

/// A file is sparse, and takes memory only for the pages that are in use.
const FILE_SIZE: u64 = 64 << 30;

/// Where a slab is. A peer needs this and the file's descriptor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SlabId {
    /// A random name for the file.
    pub file: u64,
    pub offset: u64,
    pub pages: usize,
}

/// The source of slabs for one kind of access. A file and a slab last as long as their regions.
#[derive(Default)]
pub(crate) struct Arena {
    /// The newest file, and the offset of its first unused byte.
    file: (Weak<File>, u64),
    /// The newest slab of small regions, and its first unused page.
    slab: (Weak<Slab>, usize),
}

struct File {
    descriptor: Fd,
    name: u64,
    size: u64,
}

impl Arena {
    /// Finds `pages` zeroed pages, and returns their slab and the index of the first.
    pub(crate) fn carve(
        &mut self,
        pages: usize,
        placement: Placement,
    ) -> Result<(Arc<Slab>, usize)> {
        if pages > MAX_CARVED || !matches!(placement, Placement::Anywhere) {
            return Ok((self.add_slab(1 + pages, placement)?, 1));
        }
        let (slab, first) = match (self.slab.0.upgrade(), self.slab.1) {
            (Some(slab), first) if first + pages <= SHARED_PAGES => (slab, first),
            _ => (self.add_slab(SHARED_PAGES, placement)?, 1),
        };
        self.slab = (Arc::downgrade(&slab), first + pages);
        Ok((slab, first))
    }

    fn add_slab(&mut self, pages: usize, placement: Placement) -> Result<Arc<Slab>> {
        let bytes = pages * page_size();
        let (file, offset) = match (self.file.0.upgrade(), self.file.1) {
            (Some(file), offset) if offset + bytes as u64 <= file.size => (file, offset),
            _ => {
                let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
                let size = FILE_SIZE.min(limit).max(bytes as u64);
                let descriptor = segment::create("ucx-regions", size as usize)?;
                (Arc::new(File { descriptor, name: ucs::random_u64(), size }), 0)
            }
        };
        let map = |start, bytes, placement| {
            Segment::map_at(&file.descriptor, offset as usize + start, bytes, placement)
        };
        let data = map(page_size(), bytes - page_size(), placement)?;
        let header = map(0, page_size(), Placement::Anywhere)?;
        self.file = (Arc::downgrade(&file), offset + bytes as u64);
        let id = SlabId { file: file.name, offset, pages };
        let slab = Slab { id, file, header, data, owner: Process::current() };
        live_word(&slab.header, 0).store(1, Ordering::Release);
        Ok(Arc::new(slab))
    }
}

/// A slab, as its owner has it. The header's first word is set until this is dropped.
pub(crate) struct Slab {
    pub id: SlabId,
    file: Arc<File>,
    header: Segment,
    data: Segment,
    owner: Process,
}

impl Slab {
    pub(crate) fn share(&self) -> Result<Fd> {
        self.file.descriptor.try_clone()
    }

    pub(crate) fn address_of(&self, page: usize) -> *mut u8 {
        self.data.base().wrapping_add((page - 1) * page_size())
    }

    /// Lets peers reach the region that starts at `page`.
    pub(crate) fn publish(&self, page: usize) {
        live_word(&self.header, page).store(1, Ordering::Release);
    }

    /// Revokes the keys to `count` pages from `page` on, and frees those pages.
    pub(crate) fn release(&self, page: usize, count: usize) {
        if self.owner.is_current() {
            live_word(&self.header, page).store(0, Ordering::SeqCst);
            // If this fails, the pages go with the file.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let [start, bytes] = [page, count].map(|pages| (pages * page_size()) as u64);
            let _ = fallocate(&self.file.descriptor, flags, self.id.offset + start, bytes);
        }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.release(0, self.id.pages);
    }
}

/// The slabs of peers that are mapped here, each once for all the keys into it. The file's inode is
/// part of the map's key, so that a name without its file reaches nothing.
#[derive(Default)]
pub(crate) struct MappedSlabs(HashMap<(SlabId, u64), Weak<MappedSlab>>);

pub(crate) struct MappedSlab(Segment);

impl MappedSlabs {
    pub(crate) fn map(&mut self, id: SlabId, file: &Fd) -> Result<Arc<MappedSlab>> {
        let key = (id, fstat(file).or_cannot("examine shared memory")?.st_ino);
        if let Some(slab) = self.0.get(&key).and_then(Weak::upgrade) {
            return Ok(slab);
        }
        let bytes = id.pages.saturating_mul(page_size());
        let memory = Segment::map_at(file, id.offset as usize, bytes, Placement::Anywhere)?;
        let slab = Arc::new(MappedSlab(memory));
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, slab| slab.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.insert(key, Arc::downgrade(&slab));
        Ok(slab)
    }
}

impl MappedSlab {
    /// The address of `page`, and that of its word in the header.
    pub(crate) fn locate(&self, page: usize) -> (*mut u8, *const AtomicU32) {
        (self.0.base().wrapping_add(page * page_size()), live_word(&self.0, page))
    }
}

impl Drop for MappedSlab {
    /// Any access after the owner has released the slab has brought pages back into its file.
    fn drop(&mut self) {
        if live_word(&self.0, 0).load(Ordering::Acquire) == 0 {
            self.0.free_pages();
        }
    }
}

/// The word for `page`, in a segment that starts with a slab's header.
fn live_word(header: &Segment, page: usize) -> &AtomicU32 {
    // SAFETY: The header is mapped and aligned, and has that many words.
    unsafe { AtomicU32::from_ptr(header.base().cast::<u32>().add(page % SHARED_PAGES)) }
}
