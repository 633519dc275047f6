//! A context's regions by id and by address, for its workers and the service thread.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use uct::{Buffer, Extent, Mapping, Parcel, Registration};

/// Memory, with its registrations and whatever keeps it allocated.
pub(crate) struct Storage {
    /// Checks, and carries out, the accesses that peers ask for in messages.
    pub mapping: Mapping,
    span: Range<usize>,
    /// With the index of the resource that each is for. The one that allocated, if any, is last.
    registrations: Vec<(usize, Registration)>,
    /// Whether the memory lives as long as this does, so that a transport may borrow it.
    pub is_owned: bool,
    _owner: Box<dyn Send + Sync>,
}

impl Storage {
    /// # Safety
    /// `extent` must describe memory at `base` that stays valid until its entry is revoked, and
    /// with `is_owned`, as long as `owner` and `registrations`.
    pub(super) unsafe fn new(
        extent: Extent,
        base: *mut u8,
        registrations: Vec<(usize, Registration)>,
        is_owned: bool,
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        // Revoking takes the storage out of its entry, so the word has nothing to say.
        static LIVE: AtomicU32 = AtomicU32::new(1);
        // SAFETY: The caller's promise.
        let mapping = unsafe { Mapping::new(extent, base, &LIVE) };
        Self {
            mapping,
            span: base.addr()..base.addr() + extent.length as usize,
            registrations,
            is_owned,
            _owner: owner,
        }
    }

    /// The transport's key for `resource`.
    pub(crate) fn pack_key(&self, resource: usize) -> ucs::Result<Parcel> {
        self.registration(resource).ok_or_else(Mapping::revoked)?.pack_key()
    }

    /// What lets the device of `resource` use the memory in place, if it has registered it.
    pub(crate) fn local_key(&self, resource: usize) -> Option<u64> {
        self.registration(resource).map(Registration::local_key)
    }

    fn registration(&self, resource: usize) -> Option<&Registration> {
        self.registrations.iter().find(|(index, _)| *index == resource).map(|(_, it)| it)
    }
}

/// A region, until it is revoked. Revoking waits for the accesses that hold the lock.
pub(crate) struct Entry(RwLock<Option<Arc<Storage>>>);

impl Entry {
    pub(crate) fn with<R>(
        &self,
        access: impl FnOnce(&Arc<Storage>) -> ucs::Result<R>,
    ) -> ucs::Result<R> {
        let storage = self.0.read().unwrap_or_else(PoisonError::into_inner);
        access(storage.as_ref().ok_or_else(Mapping::revoked)?)
    }

    fn storage_around(&self, memory: Buffer) -> Option<Arc<Storage>> {
        let storage = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let start = memory.pointer.addr();
        storage
            .as_ref()
            .filter(|storage| {
                storage.span.start <= start && start + memory.length <= storage.span.end
            })
            .cloned()
    }
}

/// A region's first address, and its id.
type Place = (usize, u64);

#[derive(Default)]
struct Table {
    /// An id is random, so it is also the secret that a peer must know.
    by_id: foldhash::HashMap<u64, Arc<Entry>>,
    /// Of regions that overlap, only the one that starts nearest below a buffer is tried for it.
    by_address: BTreeMap<Place, Arc<Entry>>,
}

impl Table {
    fn around(&self, memory: Buffer) -> Option<(Place, &Arc<Entry>, Arc<Storage>)> {
        let below = ..=(memory.pointer.addr(), u64::MAX);
        let (&place, entry) = self.by_address.range(below).next_back()?;
        Some((place, entry, entry.storage_around(memory)?))
    }
}

#[derive(Default)]
pub(crate) struct Regions(Mutex<Table>);

impl Regions {
    pub(crate) fn find(&self, id: u64) -> ucs::Result<Arc<Entry>> {
        self.table().by_id.get(&id).cloned().ok_or_else(Mapping::revoked)
    }

    pub(super) fn insert(&self, id: u64, storage: Storage) {
        let (place, mut table) = ((storage.span.start, id), self.table());
        let entry = Arc::new(Entry(RwLock::new(Some(Arc::new(storage)))));
        table.by_address.insert(place, Arc::clone(&entry));
        table.by_id.insert(id, entry);
    }

    pub(super) fn revoke(&self, id: u64, base: *mut u8) {
        let mut table = self.table();
        table.by_address.remove(&(base.addr(), id));
        let entry = table.by_id.remove(&id);
        drop(table);
        if let Some(entry) = entry {
            entry.0.write().unwrap_or_else(PoisonError::into_inner).take();
        }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The entries that one worker has used, so that workers do not meet at the table's lock.
#[derive(Default)]
pub(crate) struct RegionCache(Table);

impl RegionCache {
    const CAPACITY: usize = 1024;

    pub(crate) fn find(&mut self, regions: &Regions, id: u64) -> ucs::Result<&Arc<Entry>> {
        let known = &mut self.0.by_id;
        if !known.contains_key(&id) {
            if known.len() == Self::CAPACITY {
                known.clear();
            }
            known.insert(id, regions.find(id)?);
        }
        Ok(&known[&id])
    }

    /// The live region that holds all of `memory`, if there is one.
    pub(crate) fn containing(&mut self, regions: &Regions, memory: Buffer) -> Option<Arc<Storage>> {
        if let Some((.., storage)) = self.0.around(memory) {
            return Some(storage);
        }
        let (table, known) = (regions.table(), &mut self.0.by_address);
        let (place, entry, storage) = table.around(memory)?;
        if known.len() == Self::CAPACITY {
            known.clear();
        }
        // Those that would be found in its place are stale.
        known
            .extract_if((place.0, 0)..=(memory.pointer.addr(), u64::MAX), |_, _| true)
            .for_each(drop);
        known.insert(place, Arc::clone(entry));
        Some(storage)
    }
}
