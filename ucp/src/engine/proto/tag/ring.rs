//! The fast path for posted receives, which serves while messages arrive in the order of posting.
//!
//! Each receive is a few words in a ring, and not an [`Operation`]. Anything that needs more of a
//! receive (a message out of order or in fragments, a cancellation, a waker) first *materializes* it
//! as an operation, and the older ones with it. So every receive that waits in the ring is newer
//! than every receive in the expected queue.

use std::num::NonZeroU64;
use std::{iter, mem, ptr};

use ucs::clock::Moment;

use crate::TagFilter;
use crate::engine::operation::{Callback, Operation, Posting, Summary};
use crate::engine::proto::Work;
use crate::engine::{Engine, OperationId};

const CAPACITY: usize = 128;

/// Posting reads no clock. Waiting receives are timestamped once in this many progress calls.
const STAMP_PERIOD: usize = 64;

/// A receive's sequence number is also its id. This bit is set in such ids and in no operation's.
const IN_RING: u64 = 1 << 31;
const FIRST: u64 = 1 << 32 | IN_RING;

pub(super) struct PostedRing {
    /// The entries from `head` up to `tail` wait for a message. Earlier ones may hold a result.
    entries: [Entry; CAPACITY],
    head: u64,
    tail: u64,
    /// Maps ring ids to materialized operations, sorted by ring id. Some of those have ended.
    materialized: Vec<(u64, OperationId)>,
    /// When each of the receives before `stamped` was first seen waiting.
    stamps: [Moment; CAPACITY],
    stamped: u64,
    ticks: u8,
    /// The number of messages that have been numbered, and the number of each uncollected result's.
    arrival_count: u64,
    arrivals: [u64; CAPACITY],
}

#[derive(Clone, Copy)]
struct Entry {
    /// The receive's id, if it has no callback and its owner has yet to collect it. Otherwise zero.
    uncollected: u64,
    /// After a match, these are the message's tag and the part of the buffer that it filled.
    filter: TagFilter,
    buffer: *mut [u8],
    callback: Option<Callback>,
}

pub(super) enum Offered {
    Unmatched,
    /// The message is in the receive's buffer, and the result waits to be collected.
    Stored,
    /// The message is in the receive's buffer, and this callback is due.
    Due(Callback),
}

pub(crate) enum RingStatus {
    Waiting,
    /// The receive has ended, and this result has been taken out of the ring.
    Collected(Summary),
    /// The ring does not have the operation.
    Unknown,
}

impl PostedRing {
    pub(super) fn new() -> Self {
        let buffer = ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0);
        let entry = Entry { uncollected: 0, filter: TagFilter::ANY, buffer, callback: None };
        let (entries, materialized, stamps) = ([entry; _], Vec::new(), [Moment::default(); _]);
        Self {
            entries,
            head: FIRST,
            tail: FIRST,
            materialized,
            stamps,
            stamped: FIRST,
            ticks: 0,
            arrival_count: 0,
            arrivals: [0; _],
        }
    }

    /// Numbers a message in the order of arrival, by which a dropped receive's message finds its place again.
    #[inline(always)]
    pub(super) fn next_arrival(&mut self) -> u64 {
        self.arrival_count += 1;
        self.arrival_count
    }

    #[inline(always)]
    pub(super) fn tick(&mut self) {
        let is_due;
        (self.ticks, is_due) = self.ticks.overflowing_add((256 / STAMP_PERIOD) as u8);
        if is_due {
            self.stamp();
        }
    }

    /// Timestamps the waiting receives that have no timestamp yet.
    #[cold]
    #[inline(never)]
    pub(super) fn stamp(&mut self) {
        self.stamped = self.stamped.max(self.head);
        if self.stamped != self.tail {
            let now = Moment::now();
            while self.stamped != self.tail {
                self.stamps[self.stamped as usize % CAPACITY] = now;
                self.stamped = after(self.stamped);
            }
        }
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = (TagFilter, usize, Moment)> {
        let orders = iter::successors(Some(self.head), |&order| Some(after(order)));
        orders.take_while(|&order| order < self.stamped).map(|order| {
            let slot = order as usize % CAPACITY;
            (self.entries[slot].filter, self.entries[slot].buffer.len(), self.stamps[slot])
        })
    }

    /// Adds a receive, unless the ring is full or the slot holds an uncollected result.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        buffer: *mut [u8],
        filter: TagFilter,
        callback: Option<Callback>,
    ) -> Option<OperationId> {
        let (order, entry) = (self.tail, &mut self.entries[self.tail as usize % CAPACITY]);
        let (next, op) = (after(order), OperationId::from_bits(order)?);
        if entry.uncollected != 0 || next as usize % CAPACITY == self.head as usize % CAPACITY {
            return None;
        }
        let uncollected = if callback.is_none() { order } else { 0 };
        *entry = Entry { uncollected, filter, buffer, callback };
        self.tail = next;
        Some(op)
    }

    /// Copies a message into the oldest receive, if the tag matches and the message fits.
    #[inline(always)]
    pub(super) fn offer(&mut self, tag: u64, bytes: &[u8]) -> Offered {
        let slot = self.head as usize % CAPACITY;
        let entry = &mut self.entries[slot];
        if self.head == self.tail || !entry.filter.matches(tag) || bytes.len() > entry.buffer.len()
        {
            return Offered::Unmatched;
        }
        self.head = after(self.head);
        // SAFETY: The buffer is writable until the receive's owner has been told of its end.
        unsafe { uct::copy(bytes.as_ptr(), entry.buffer.cast(), bytes.len()) };
        if let Some(callback) = entry.callback {
            return Offered::Due(callback);
        }
        entry.filter = TagFilter::exact(tag);
        entry.buffer = ptr::slice_from_raw_parts_mut(entry.buffer.cast(), bytes.len());
        self.arrivals[slot] = self.next_arrival();
        Offered::Stored
    }

    pub(super) fn oldest_filter(&self) -> Option<TagFilter> {
        (self.head != self.tail).then(|| self.entries[self.head as usize % CAPACITY].filter)
    }

    #[inline(always)]
    fn is_waiting(&self, op: OperationId) -> bool {
        (self.head..self.tail).contains(&op.to_bits())
    }

    /// Takes the result of a receive that has matched, which frees its slot.
    #[inline(always)]
    fn take_result(&mut self, op: OperationId) -> Option<Summary> {
        let order = op.to_bits();
        let entry = &mut self.entries[order as usize % CAPACITY];
        (entry.uncollected == order && order < self.head).then(|| {
            entry.uncollected = 0;
            Summary { word: entry.filter.tag(), length: entry.buffer.len() }
        })
    }

    pub(super) fn count(&self) -> (usize, usize) {
        let ended = self.entries.iter().filter(|it| (1..self.head).contains(&it.uncollected));
        (self.tail.wrapping_sub(self.head) as usize % CAPACITY, ended.count())
    }
}

#[inline(always)]
fn after(order: u64) -> u64 {
    (order + 1) | IN_RING
}

/// Whether `op` is a ring id, even if its receive has been materialized since.
#[inline(always)]
pub(crate) fn is_in_ring(op: OperationId) -> bool {
    op.to_bits() & IN_RING != 0
}

fn posting(filter: TagFilter, order: u64) -> Posting {
    Posting { filter, order: NonZeroU64::new(order).expect("every number has the bit `IN_RING`") }
}

/// Looks an operation up in the ring, and takes its result if that is there.
#[inline(always)]
pub(crate) fn try_complete(engine: &mut Engine, op: OperationId) -> RingStatus {
    if !is_in_ring(op) {
        return RingStatus::Unknown;
    }
    let ring = &mut engine.protocols.tag.ring;
    match ring.take_result(op) {
        Some(summary) => RingStatus::Collected(summary),
        None if ring.is_waiting(op) => RingStatus::Waiting,
        None => RingStatus::Unknown,
    }
}

/// Whether the receive `op` has ended, if the ring has it. This takes no result.
#[inline]
pub(crate) fn has_ended_in_ring(engine: &Engine, op: OperationId) -> Option<bool> {
    let (ring, order) = (&engine.protocols.tag.ring, op.to_bits());
    match is_in_ring(op) {
        true if ring.is_waiting(op) => Some(false),
        true if ring.entries[order as usize % CAPACITY].uncollected == order => Some(true),
        _ => None,
    }
}

/// Translates the ring id of a materialized receive to its operation's. Other ids are unchanged.
#[inline(always)]
pub(crate) fn resolve(engine: &Engine, op: OperationId) -> OperationId {
    #[inline(never)]
    fn search(all: &[(u64, OperationId)], op: OperationId) -> OperationId {
        all.binary_search_by_key(&op.to_bits(), |it| it.0).map_or(op, |index| all[index].1)
    }
    if is_in_ring(op) { search(&engine.protocols.tag.ring.materialized, op) } else { op }
}

/// Materializes the receive `op` if it is still in the ring, and returns its operation's id.
pub(crate) fn materialize(engine: &mut Engine, op: OperationId) -> OperationId {
    if is_in_ring(op) {
        while engine.protocols.tag.ring.is_waiting(op) && materialize_oldest(engine) {}
        materialize_result(engine, op);
    }
    resolve(engine, op)
}

/// Moves every waiting receive to the expected queue.
pub(crate) fn materialize_all(engine: &mut Engine) {
    while materialize_oldest(engine) {}
}

/// Takes a sequence number for a receive that bypasses the ring, after materializing older ones.
pub(super) fn next_posting(engine: &mut Engine, filter: TagFilter) -> Posting {
    materialize_all(engine);
    let ring = &mut engine.protocols.tag.ring;
    let order = ring.tail;
    (ring.head, ring.tail) = (after(order), after(order));
    // Move an uncollected result out, or it would block this slot on every wrap.
    if let Some(earlier) =
        OperationId::from_bits(ring.entries[order as usize % CAPACITY].uncollected)
    {
        materialize_result(engine, earlier);
    }
    posting(filter, order)
}

/// Moves the oldest waiting receive to the expected queue. Returns `false` if there is none.
pub(super) fn materialize_oldest(engine: &mut Engine) -> bool {
    let ring = &mut engine.protocols.tag.ring;
    let (order, slot) = (ring.head, ring.head as usize % CAPACITY);
    if order == ring.tail {
        return false;
    }
    ring.head = after(order);
    let entry = &mut ring.entries[slot];
    let Entry { filter, buffer, callback, .. } =
        mem::replace(entry, Entry { uncollected: 0, ..*entry });
    let work = Work::TagReceive(posting(filter, order));
    let mut operation = Operation::with_callback(work, buffer.into(), callback);
    if order < ring.stamped {
        operation.posted = ring.stamps[slot];
    }
    let op = add_materialized(engine, order, operation);
    engine.protocols.tag.expected.push(filter, order, op);
    true
}

fn materialize_result(engine: &mut Engine, op: OperationId) {
    let (ring, slot) = (&mut engine.protocols.tag.ring, op.to_bits() as usize % CAPACITY);
    if let Some(summary) = ring.take_result(op) {
        let mut operation = Operation::new(Work::Finished, ring.entries[slot].buffer.into());
        operation.summary = summary;
        let (arrival, op) =
            (ring.arrivals[slot], add_materialized(engine, op.to_bits(), operation));
        engine.protocols.tag.arrivals.set(op, arrival);
    }
}

fn add_materialized(engine: &mut Engine, order: u64, operation: Operation) -> OperationId {
    let all = &mut engine.protocols.tag.ring.materialized;
    if all.len() > 2 * engine.operations.len() + CAPACITY {
        all.retain(|(_, op)| engine.operations.contains(*op));
        all.shrink_to(4 * (all.len() + CAPACITY));
    }
    let op = engine.operations.insert(operation);
    all.insert(all.partition_point(|other| other.0 < order), (order, op));
    op
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ring_ids_stay_apart_from_those_of_operations_as_the_low_half_wraps() {
        let mut ring = PostedRing::new();
        (ring.head, ring.tail) = ((2 << 32) - 3, (2 << 32) - 3);
        let mut bytes = [0u8; 8];
        let keys = (0..8)
            .map(|tag| ring.push(&raw mut bytes[tag..=tag], (tag as u64).into(), None).unwrap());
        let keys: Vec<_> = keys.collect();
        assert!(keys.iter().all(|&key| is_in_ring(key)) && keys.is_sorted());
        assert_eq!(ring.count(), (8, 0));
        for (tag, key) in (0..).zip(keys) {
            assert_eq!(ring.take_result(key), None);
            assert!(matches!(ring.offer(tag, &[tag as u8]), Offered::Stored));
            assert_eq!(ring.take_result(key), Some(Summary { word: tag, length: 1 }));
        }
        assert_eq!(bytes, [0, 1, 2, 3, 4, 5, 6, 7]);
    }
}
