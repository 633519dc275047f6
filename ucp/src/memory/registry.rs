//! A context's regions by id, for the workers and the service thread that act for peers.

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use uct::{Extent, Mapping, Parcel, Registration};

/// Memory, with its registrations and whatever keeps it allocated.
pub(crate) struct Storage {
    /// Checks, and carries out, the accesses that peers ask for in messages.
    pub mapping: Mapping,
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
        Self { mapping, registrations, is_owned, _owner: owner }
    }

    /// The transport's key for `resource`.
    pub(crate) fn pack_key(&self, resource: usize) -> ucs::Result<Parcel> {
        let registration = self.registrations.iter().find(|(index, _)| *index == resource);
        registration.ok_or_else(Mapping::revoked)?.1.pack_key()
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
}

/// An id is random, so it is also the secret that a peer must know.
#[derive(Default)]
pub(crate) struct Regions(Mutex<HashMap<u64, Arc<Entry>>>);

impl Regions {
    pub(crate) fn find(&self, id: u64) -> ucs::Result<Arc<Entry>> {
        self.entries().get(&id).cloned().ok_or_else(Mapping::revoked)
    }

    pub(super) fn insert(&self, id: u64, storage: Storage) {
        self.entries().insert(id, Arc::new(Entry(RwLock::new(Some(Arc::new(storage))))));
    }

    pub(super) fn revoke(&self, id: u64) {
        let entry = self.entries().remove(&id);
        if let Some(entry) = entry {
            entry.0.write().unwrap_or_else(PoisonError::into_inner).take();
        }
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<u64, Arc<Entry>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The entries that one worker has used, so that workers do not meet at the table's lock.
#[derive(Default)]
pub(crate) struct RegionCache(foldhash::HashMap<u64, Arc<Entry>>);

impl RegionCache {
    const CAPACITY: usize = 1024;

    pub(crate) fn find(&mut self, regions: &Regions, id: u64) -> ucs::Result<&Arc<Entry>> {
        if !self.0.contains_key(&id) {
            if self.0.len() == Self::CAPACITY {
                self.0.clear();
            }
            self.0.insert(id, regions.find(id)?);
        }
        Ok(&self.0[&id])
    }
}
