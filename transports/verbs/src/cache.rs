//! The registrations that outlive the operations for which they were made.
//!
//! Registering costs about as much as a copy, and programs use the same buffers again and again. A
//! stale entry would send old pages in silence, so only memory that the [`Monitor`] watches is kept.
//! One cache serves all of the process's ports, since they share its limit on locked memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use ucs::event::{Interest, Task, Wait};
use ucs::fork::PerProcess;
use ucs::{Result, Status};
use uct::transport::{Background, spawn};

use crate::memory::Pinned;
use crate::unmaps::{Monitor, anonymous_mappings};

const MAX_ENTRIES: usize = 4096;

/// Finding a mapping reads `/proc/self/maps`, which can take far longer than a registration. So a
/// search spends this much credit. Each miss earns one, and an entry's first hit earns a search.
const SEARCH_COST: u32 = 16;
const MAX_CREDIT: u32 = 64 * SEARCH_COST;

static CURRENT: PerProcess<Mutex<Weak<Cache>>> = PerProcess::new();

/// A port, by its address in this process, and the first address of a registration.
pub(crate) type Key = (usize, usize);

pub(crate) struct Cache {
    /// This releases the pages that the program has given back, even if it sends nothing more.
    _releaser: Background,
    state: Arc<Mutex<State>>,
}

struct State {
    /// No entry of a port lies inside another, so only the nearest below a buffer can hold it.
    entries: BTreeMap<Key, Entry>,
    by_use: BTreeMap<u64, Key>,
    uses: u64,
    bytes: usize,
    /// The mappings that are watched as a whole.
    watched: Vec<Range<usize>>,
    credit: u32,
    monitor: Monitor,
}

struct Entry {
    end: usize,
    pinned: Arc<Pinned>,
    used: u64,
    has_been_hit: bool,
}

pub(crate) enum Lookup {
    Hit(Arc<Pinned>),
    /// The memory is now watched, so its registration may be [inserted](Cache::insert).
    Miss,
    Uncacheable,
}

impl Cache {
    /// The process's cache, which is started if no port has it.
    pub(crate) fn get() -> Result<Arc<Self>> {
        let mut current = CURRENT.get().lock();
        if let Some(cache) = current.upgrade() {
            return Ok(cache);
        }
        let (entries, by_use, uses, bytes, watched) = Default::default();
        let (credit, monitor) = (MAX_CREDIT, Monitor::start()?);
        let state =
            Arc::new(Mutex::new(State { entries, by_use, uses, bytes, watched, credit, monitor }));
        let cache = Arc::new(Self { _releaser: spawn(Releaser(Arc::clone(&state)))?, state });
        *current = Arc::downgrade(&cache);
        Ok(cache)
    }

    /// Looks for a registration of `port` that holds `range`.
    pub(crate) fn find(&self, port: usize, range: &Range<usize>) -> Lookup {
        let state = &mut *self.state.lock();
        let is_up_to_date = state.monitor.is_up_to_date();
        state.forget_unmapped();
        let nearest = state.entries.range_mut((port, 0)..=(port, range.start)).next_back();
        match nearest.filter(|(_, entry)| range.end <= entry.end) {
            _ if !is_up_to_date => Lookup::Uncacheable,
            Some((&key, entry)) => {
                if !std::mem::replace(&mut entry.has_been_hit, true) {
                    state.credit = MAX_CREDIT.min(state.credit + SEARCH_COST);
                }
                state.by_use.remove(&entry.used);
                state.uses += 1;
                entry.used = state.uses;
                state.by_use.insert(entry.used, key);
                Lookup::Hit(Arc::clone(&entry.pinned))
            }
            None => state.watch(range).map_or(Lookup::Uncacheable, |()| Lookup::Miss),
        }
    }

    /// Keeps a registration, and drops the least recently used until at most `most` bytes are kept.
    pub(crate) fn insert(
        &self,
        port: usize,
        range: Range<usize>,
        pinned: Arc<Pinned>,
        most: usize,
    ) {
        let (mut state, key) = (self.state.lock(), (port, range.start));
        let nearest = state.entries.range((port, 0)..=key).next_back();
        if nearest.is_some_and(|(_, entry)| range.end <= entry.end) {
            return;
        }
        let inside =
            state.entries.range(key..(port, range.end)).filter(|(_, it)| it.end <= range.end);
        let inside: Vec<_> = inside.map(|(&key, _)| key).collect();
        inside.into_iter().for_each(|key| state.remove(key));
        (state.uses, state.bytes) = (state.uses + 1, state.bytes + range.len());
        let used = state.uses;
        state.entries.insert(key, Entry { end: range.end, pinned, used, has_been_hit: false });
        state.by_use.insert(used, key);
        while (state.bytes > most || state.entries.len() > MAX_ENTRIES)
            && let Some((_, &oldest)) = state.by_use.first_key_value()
        {
            state.remove(oldest);
        }
    }

    pub(crate) fn forget_port(&self, port: usize) {
        self.state.lock().remove_if(|(owner, _), _| owner == port);
    }
}

/// Runs `pin`, which locks memory. If there is none left, this empties the cache and tries once more.
pub(crate) fn make_room_for<T>(mut pin: impl FnMut() -> Result<T>) -> Result<T> {
    pin().or_else(|error| {
        let cache = CURRENT.get().lock().upgrade().filter(|_| error.status() == Status::NoMemory);
        let Some(cache) = cache else { return Err(error) };
        cache.state.lock().remove_if(|_, _| true);
        pin()
    })
}

impl State {
    fn watch(&mut self, range: &Range<usize>) -> Option<()> {
        let page = rustix::param::page_size();
        let pages = range.start / page * page..range.end.checked_next_multiple_of(page)?;
        self.credit = MAX_CREDIT.min(self.credit + 1);
        if !self.watched.iter().any(|it| it.start <= pages.start && pages.end <= it.end) {
            self.credit = self.credit.checked_sub(SEARCH_COST)?;
            let mappings = anonymous_mappings(&pages).filter(|it| self.monitor.watch(it))?;
            self.watched.retain(|it| !overlaps(it, &mappings));
            self.watched.push(mappings);
        }
        // Another thread may have replaced a part of the mappings just before their watch began.
        self.monitor.watch(&pages).then_some(())
    }

    fn forget_unmapped(&mut self) {
        for unmap in self.monitor.take().iter() {
            self.remove_if(|(_, start), entry| overlaps(&(start..entry.end), &unmap.range));
            self.watched.retain(|it| unmap.keeps_mapping || !overlaps(it, &unmap.range));
        }
    }

    fn remove_if(&mut self, is_chosen: impl Fn(Key, &Entry) -> bool) {
        let chosen = self.entries.iter().filter(|(key, entry)| is_chosen(**key, entry));
        let keys: Vec<_> = chosen.map(|(&key, _)| key).collect();
        keys.into_iter().for_each(|key| self.remove(key));
    }

    fn remove(&mut self, key: Key) {
        if let Some(entry) = self.entries.remove(&key) {
            self.by_use.remove(&entry.used);
            self.bytes -= entry.end - key.1;
        }
    }
}

fn overlaps(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

struct Releaser(Arc<Mutex<State>>);

impl Task for Releaser {
    fn run(&mut self, _now: Instant) -> Option<Wait> {
        let mut state = self.0.lock();
        state.forget_unmapped();
        let descriptor = state.monitor.as_fd().as_raw_fd();
        Some(Wait { descriptor: Some((descriptor, Interest::READ)), deadline: None })
    }
}
