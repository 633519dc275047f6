//! The peers' memory that this process has mapped.
//!
//! Mapping takes far longer than a copy, so mappings are kept. But a mapping also keeps memory that
//! its owner has freed. So one is closed when it has been idle for a second, unless the region that
//! last used it is still live, and at once when its owner exports other memory at its address.
//! Closing can wait for the program's kernels, so an idle mapping is closed by a thread of its own.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ucs::fork::{Fd, PerProcess};
use ucs::{OsContext, Result};

use crate::copies::Flights;
use crate::import::{Mapping, Method};
use crate::lease::Lessee;
use crate::{Gpu, Ticket, export};

const IDLE_TIME: Duration = Duration::from_secs(1);
const SWEEP_PERIOD: Duration = Duration::from_millis(250);

static CACHE: PerProcess<Mutex<Cache>> = PerProcess::new();
/// The driver refuses to open a handle while an earlier one for its address is still being closed.
static CLOSING: PerProcess<Mutex<()>> = PerProcess::new();

/// Each has a thread while the cache has entries, so that a slow close delays no lease's end.
const SWEEPS: [fn(); 2] = [end_leases, close_idle];

#[derive(Default)]
struct Cache {
    entries: HashMap<Key, Entry>,
    /// Each owner's file of leases.
    lessees: HashMap<u64, Weak<Lessee>>,
    /// The copies of every connection that has made some.
    flights: Vec<Weak<Flights>>,
    is_sweeping: [bool; SWEEPS.len()],
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    process: u64,
    layout: u64,
    context: u64,
}

struct Entry {
    /// A failure is kept for a second, so that not every message asks the owner again.
    mapping: Result<Arc<Mapping>>,
    /// The export of the last region that has been accessed through the mapping, or zero.
    region: u64,
    used: Instant,
}

/// An export, mapped into one of our contexts.
pub struct View {
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) export: u64,
}

/// The export of `ticket` as `gpu` reaches it, or why it cannot. `None` calls for an
/// [`Import`](crate::Import). The mapping of an export that `is_region` is kept while that lives.
pub fn find(ticket: Ticket, gpu: &'static Gpu, is_region: bool) -> Option<Result<View>> {
    if let Some(entry) = CACHE.get().lock().entries.get_mut(&key(ticket, gpu)) {
        if entry.mapping.is_ok() {
            entry.used = Instant::now();
            entry.region = if is_region { ticket.export } else { entry.region };
        }
        return Some(entry.mapping.clone().map(|mapping| View { mapping, export: ticket.export }));
    }
    // A process cannot open its own handles, and has no need to.
    let own = export::own_leases(ticket)?.map(|leases| {
        let lessee = lessee(ticket, leases);
        Mapping { gpu, lessee, remote: 0..u64::MAX, local: 0, method: Method::Unmapped }
    });
    insert(ticket, gpu, own)
        .map_or_else(|error| Some(Err(error)), |()| find(ticket, gpu, is_region))
}

fn key(Ticket { process, layout, .. }: Ticket, gpu: &Gpu) -> Key {
    Key { process, layout, context: gpu.id }
}

pub(crate) fn insert(ticket: Ticket, gpu: &Gpu, mapping: Result<Mapping>) -> Result<()> {
    let entry = Entry { mapping: mapping.map(Arc::new), region: 0, used: Instant::now() };
    let mut cache = CACHE.get().lock();
    for (index, is_sweeping) in cache.is_sweeping.iter_mut().enumerate().filter(|(_, it)| !**it) {
        ucs::spawn_thread(move || sweep_until_empty(index)).or_cannot("start a thread")?;
        *is_sweeping = true;
    }
    let _replaced = cache.entries.insert(key(ticket, gpu), entry);
    drop(cache);
    Ok(())
}

/// Our end of the leases of the ticket's owner. `file` is used if we have none yet.
pub(crate) fn lessee(ticket: Ticket, file: Fd) -> Arc<Lessee> {
    let mut cache = CACHE.get().lock();
    let known = cache.lessees.entry(ticket.process).or_default();
    let lessee = known.upgrade().unwrap_or_else(|| Arc::new(Lessee::new(file)));
    *known = Arc::downgrade(&lessee);
    lessee
}

/// Closes the mappings of what the owner had at `range` before. Live runs of chunks may overlap.
pub(crate) fn evict_stale(ticket: Ticket, range: &Range<u64>, is_legacy: bool) {
    evict(|key, entry| {
        let is_stale = |old: &Arc<Mapping>| match old.method {
            Method::Chunks(_) if !is_legacy => old.remote == *range,
            _ => old.remote.start < range.end && range.start < old.remote.end,
        };
        key.process == ticket.process
            && key.layout != ticket.layout
            && entry.mapping.as_ref().is_ok_and(is_stale)
    });
}

fn evict(is_chosen: impl Fn(&Key, &Entry) -> bool) {
    let (_closing, mut cache) = (CLOSING.get().lock(), CACHE.get().lock());
    let _evicted: Vec<_> = cache.entries.extract_if(|key, entry| is_chosen(key, entry)).collect();
    drop(cache);
}

/// Has the sweeper end the leases of finished copies, for a worker that does not progress.
pub(crate) fn watch(flights: &Arc<Flights>) {
    CACHE.get().lock().flights.push(Arc::downgrade(flights));
}

fn sweep_until_empty(index: usize) {
    loop {
        thread::sleep(SWEEP_PERIOD);
        SWEEPS[index]();
        let mut cache = CACHE.get().lock();
        cache.flights.retain(|flights| flights.strong_count() > 0);
        cache.lessees.retain(|_, lessee| lessee.strong_count() > 0);
        if cache.entries.is_empty() {
            return cache.is_sweeping[index] = false;
        }
    }
}

fn end_leases() {
    let flights: Vec<_> = CACHE.get().lock().flights.iter().filter_map(Weak::upgrade).collect();
    flights.into_iter().for_each(|flights| flights.end_leases());
}

fn close_idle() {
    evict(|_, Entry { mapping, region, used }| {
        let is_needed =
            |it: &Arc<Mapping>| Arc::strong_count(it) > 1 || it.lessee.check(*region).is_ok();
        used.elapsed() >= IDLE_TIME && !mapping.as_ref().is_ok_and(is_needed)
    });
}
