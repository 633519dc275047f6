//! A context's regions by id and by address, for its workers and the service thread.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};
use uct::{Buffer, Extent, Mapping, Parcel, Registration};
use uct_cuda::Place;

/// Memory, with its registrations and whatever keeps it allocated.
pub(crate) struct Storage {
    /// The region's id. It is random, so it is also the secret that a peer must know.
    pub id: u64,
    /// The resource that allocated the memory, and through which peers can map it.
    pub shared_by: Option<usize>,
    /// Where the memory is, if it is on a GPU. The mapping may then only check.
    pub place: Option<Place>,
    /// Checks, and carries out, the accesses that peers ask for in messages.
    pub mapping: Mapping,
    span: Range<usize>,
    /// The registrations, each with the index of its resource. That of the resource which allocated
    /// the memory, if any, is last.
    registrations: Mutex<Vec<(usize, Registration)>>,
    /// Whether the memory lives as long as this does, so that a transport may borrow it.
    pub is_owned: bool,
    /// Whether an access by message needs a grant.
    pub is_guarded: AtomicBool,
    _owner: Box<dyn Send + Sync>,
}

impl Storage {
    /// # Safety
    /// `extent` must describe memory at `base` that stays valid until its entry is revoked, and
    /// with `is_owned`, as long as `owner` and `registrations`.
    pub(super) unsafe fn new(
        (id, extent): (u64, Extent),
        (base, place): (*mut u8, Option<Place>),
        (registrations, shared_by): (Vec<(usize, Registration)>, Option<usize>),
        is_owned: bool,
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        // Revoking takes the storage out of its entry, so the mapping itself can always look live.
        static LIVE: AtomicU32 = AtomicU32::new(1);
        // SAFETY: The caller's promise.
        let mapping = unsafe { Mapping::new(extent, base, &LIVE) };
        Self {
            id,
            shared_by,
            place,
            mapping,
            span: base.addr()..base.addr() + extent.length as usize,
            registrations: registrations.into(),
            is_owned,
            is_guarded: AtomicBool::new(false),
            _owner: owner,
        }
    }

    /// Whether an access may run on from this memory into a neighbour, or the other way.
    pub(crate) fn has_open_ends(&self) -> bool {
        !self.is_owned && self.place.is_none()
    }

    /// The bytes from `address` to the end of the memory.
    pub(crate) fn room_from(&self, address: u64) -> usize {
        self.span.end.saturating_sub(address as usize)
    }

    /// The transport's key for `resource`.
    pub(crate) fn pack_key(&self, resource: usize) -> ucs::Result<Parcel> {
        self.with_registration(resource, Registration::pack_key).ok_or_else(Mapping::revoked)?
    }

    /// What lets the device of `resource` use the memory in place, if it has registered it.
    pub(crate) fn local_key(&self, resource: usize) -> Option<u64> {
        self.with_registration(resource, Registration::local_key)
    }

    /// Ends the registrations of the `chosen` resources now, whoever still holds the storage.
    pub(super) fn deregister(&self, chosen: impl Fn(usize) -> bool) {
        let ended: Vec<_> =
            self.registrations.lock().extract_if(.., |(index, _)| chosen(*index)).collect();
        drop(ended);
    }

    fn with_registration<R>(
        &self,
        resource: usize,
        action: impl FnOnce(&Registration) -> R,
    ) -> Option<R> {
        self.registrations
            .lock()
            .iter()
            .find(|(index, _)| *index == resource)
            .map(|(_, it)| action(it))
    }
}

/// A region, until it is revoked. Revoking waits for the accesses that hold the lock.
pub(crate) struct Entry(RwLock<Option<Arc<Storage>>>);

impl Entry {
    pub(crate) fn with<R>(
        &self,
        access: impl FnOnce(&Arc<Storage>) -> ucs::Result<R>,
    ) -> ucs::Result<R> {
        let storage = self.0.read();
        access(storage.as_ref().ok_or_else(Mapping::revoked)?)
    }

    fn storage_around(&self, memory: Buffer) -> Option<Arc<Storage>> {
        let storage = self.0.read();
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
type AddressKey = (usize, u64);

#[derive(Default)]
struct Table {
    by_id: foldhash::HashMap<u64, Arc<Entry>>,
    by_address: BTreeMap<AddressKey, Arc<Entry>>,
    /// The regions that lie inside no other, each with its end. A worker's cache has none.
    outermost: BTreeMap<AddressKey, usize>,
}

impl Table {
    /// The region that starts nearest below `memory` if that holds it, and else an outermost one that does.
    fn around(&self, memory: Buffer) -> Option<(AddressKey, &Arc<Entry>, Arc<Storage>)> {
        let holding =
            |(&key, entry): (_, &'_ Arc<Entry>)| Some((key, entry.storage_around(memory)?));
        let below = ..=(memory.pointer.addr(), u64::MAX);
        let (key, storage) = holding(self.by_address.range(below).next_back()?).or_else(|| {
            holding(self.by_address.get_key_value(self.outermost.range(below).next_back()?.0)?)
        })?;
        Some((key, &self.by_address[&key], storage))
    }

    /// Counts a region as outermost, in place of those inside it, unless it lies inside one.
    fn cover(&mut self, key @ (start, _): AddressKey, end: usize) {
        if self
            .outermost
            .range(..=(start, u64::MAX))
            .next_back()
            .is_none_or(|(_, &other)| other < end)
        {
            self.outermost
                .extract_if((start, 0)..=(end, u64::MAX), |_, other| *other <= end)
                .for_each(drop);
            self.outermost.insert(key, end);
        }
    }

    fn uncover(&mut self, key: AddressKey) {
        let Some(end) = self.outermost.remove(&key) else { return };
        let inside = self.by_address.range((key.0, 0)..=(end, u64::MAX));
        let inside =
            inside.flat_map(|(&key, entry)| entry.with(|storage| Ok((key, storage.span.end))));
        Vec::from_iter(inside).into_iter().for_each(|(key, end)| self.cover(key, end));
    }

    /// The range from the end of the region below `address` to the start of the next, if `address` is in it.
    fn gap_around(&self, address: usize) -> Option<Range<usize>> {
        let start =
            self.outermost.range(..=(address, u64::MAX)).next_back().map_or(0, |(_, &end)| end);
        let above = self.by_address.range((address.saturating_add(1), 0)..).next();
        let gap = start..above.map_or(usize::MAX, |(key, _)| key.0);
        gap.contains(&address).then_some(gap)
    }
}

#[derive(Default)]
pub(crate) struct Regions {
    table: Mutex<Table>,
    /// The number of regions that have ever been inserted. It changes under the lock.
    insertions: AtomicU64,
}

impl Regions {
    pub(crate) fn find(&self, id: u64) -> ucs::Result<Arc<Entry>> {
        self.table.lock().by_id.get(&id).cloned().ok_or_else(Mapping::revoked)
    }

    /// The region that has the byte after the end of `entry`, if both have open ends.
    pub(crate) fn after(&self, entry: &Entry) -> Option<Arc<Entry>> {
        let end = entry
            .with(|storage| Ok(storage.has_open_ends().then_some(storage.span.end)))
            .ok()??;
        let table = self.table.lock();
        let (_, next, storage) = table.around(Buffer::new(std::ptr::without_provenance(end), 1))?;
        storage.has_open_ends().then(|| Arc::clone(next))
    }

    pub(super) fn insert(&self, storage: Storage) {
        let (id, mut table) = (storage.id, self.table.lock());
        let key = (storage.span.start, id);
        self.insertions.fetch_add(1, Ordering::Relaxed);
        table.cover(key, storage.span.end);
        let entry = Arc::new(Entry(RwLock::new(Some(Arc::new(storage)))));
        table.by_address.insert(key, Arc::clone(&entry));
        table.by_id.insert(id, entry);
    }

    pub(super) fn revoke(&self, id: u64, base: *mut u8) {
        let mut table = self.table.lock();
        table.by_address.remove(&(base.addr(), id));
        table.uncover((base.addr(), id));
        let entry = table.by_id.remove(&id);
        drop(table);
        if let Some(entry) = entry {
            entry.0.write().take();
        }
    }
}

/// The entries that one worker has used, so that workers do not contend for the table's lock.
#[derive(Default)]
pub(crate) struct RegionCache {
    known: Table,
    /// A count of insertions, and ranges of addresses that were in no region at that count.
    gaps: (u64, Vec<Range<usize>>),
}

impl RegionCache {
    const CAPACITY: usize = 1024;
    const GAPS: usize = 16;

    pub(crate) fn find(&mut self, regions: &Regions, id: u64) -> ucs::Result<&Arc<Entry>> {
        let known = &mut self.known.by_id;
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
        let ((seen, gaps), start) = (&mut self.gaps, memory.pointer.addr());
        let insertions = regions.insertions.load(Ordering::Relaxed);
        if mem::replace(seen, insertions) != insertions || gaps.len() > Self::GAPS {
            gaps.clear();
        }
        if gaps.iter().any(|gap| gap.contains(&start)) {
            return None;
        }
        if let Some((.., storage)) = self.known.around(memory) {
            return Some(storage);
        }
        let (table, known) = (regions.table.lock(), &mut self.known.by_address);
        let Some((key, entry, storage)) = table.around(memory) else {
            gaps.extend(table.gap_around(start));
            return None;
        };
        if known.len() == Self::CAPACITY {
            known.clear();
        }
        // Any entry that a lookup would find before this one is stale.
        known
            .extract_if((key.0, 0)..=(memory.pointer.addr(), u64::MAX), |_, _| true)
            .for_each(drop);
        known.insert(key, Arc::clone(entry));
        Some(storage)
    }
}

#[test]
fn a_buffer_finds_a_region_that_holds_it_among_nested_ones() {
    let (regions, mut cache) = (Regions::default(), RegionCache::default());
    let at = std::ptr::without_provenance_mut::<u8>;
    for (id, span) in (0..).zip([20..30, 10..60, 1..101]) {
        let (address, length) = (span.start as u64, span.len() as u64);
        let extent = Extent { address, length, access: uct::Access::empty() };
        // SAFETY: The regions allow no access.
        regions.insert(unsafe {
            Storage::new(
                (id, extent),
                (at(span.start), None),
                Default::default(),
                false,
                Box::new(()),
            )
        });
    }
    let mut length_around =
        |start| cache.containing(&regions, Buffer::new(at(start), 5)).map(|it| it.span.len());
    assert_eq!([20, 40, 70].map(&mut length_around), [10, 100, 100].map(Some));
    regions.revoke(2, at(1));
    assert_eq!([20, 40, 70].map(&mut length_around), [Some(10), Some(50), None]);
}
