//! The latest tagged receives, for as long as messages come in the order in which they were posted.
//!
//! Each is a few words in a ring, and no [`Operation`]. Whatever needs more of one (a message out of
//! order or in pieces, a cancellation, a waker) first *promotes* it, and the older ones with it. So
//! all that wait here are newer than all that wait in [`Expected`](super::matching::Expected).

use std::{iter, mem, ptr};

use ucs::clock::Moment;
use ucs::ptr_map::Key;

use super::operation::{Operation, Work};
use super::posting::{Callback, Summary};
use super::tags::{Receive, Stage};
use super::{Data, Engine};
use crate::{Result, TagFilter};

const CAPACITY: usize = 128;

/// The progresses between two datings of the receives.
const DATING_PERIOD: usize = 64;

/// A receive's place in the order of posting is also its key here. This bit, which is in no index
/// of an operation, tells the two kinds of key apart.
const IS_RECENT: u64 = 1 << 31;
const FIRST: u64 = 1 << 32 | IS_RECENT;

pub(super) struct Recent {
    /// Those from `head` up to `tail` wait for a message. Earlier ones may wait to be collected.
    ring: [Entry; CAPACITY],
    head: u64,
    tail: u64,
    /// The operations that promoted ones have become, in order. Some have ended.
    promoted: Vec<(u64, Key)>,
    /// Posting one reads no clock. Those before `dated` have been seen waiting, at these times.
    seen: [Moment; CAPACITY],
    dated: u64,
    ticks: u8,
}

#[derive(Clone, Copy)]
struct Entry {
    /// Zero, unless it has no callback and its owner has yet to collect it.
    owed: u64,
    /// Once it has matched: the message's tag, and the part of the buffer that it filled.
    filter: TagFilter,
    buffer: *mut [u8],
    callback: Option<Callback>,
}

/// What became of a whole message.
pub(super) enum Arrived {
    Unmatched,
    Stored,
    Due(Callback),
}

/// What the ring alone can tell of an operation.
pub(crate) enum Glance {
    Waiting,
    Collected(Summary),
    Unknown,
}

impl Recent {
    pub(super) fn new() -> Self {
        let buffer = ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0);
        let entry = Entry { owed: 0, filter: TagFilter::ANY, buffer, callback: None };
        let (ring, promoted, seen) = ([entry; _], Vec::new(), [Moment::default(); _]);
        Self { ring, head: FIRST, tail: FIRST, promoted, seen, dated: FIRST, ticks: 0 }
    }

    /// For each progress.
    #[inline(always)]
    pub(super) fn tick(&mut self) {
        let is_due;
        (self.ticks, is_due) = self.ticks.overflowing_add((256 / DATING_PERIOD) as u8);
        if is_due {
            self.date();
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn date(&mut self) {
        self.dated = self.dated.max(self.head);
        if self.dated != self.tail {
            let now = Moment::now();
            while self.dated != self.tail {
                self.seen[self.dated as usize % CAPACITY] = now;
                self.dated = after(self.dated);
            }
        }
    }

    /// The filter, the size and the date of each that waits, as of the last [`Self::date`].
    pub(super) fn waiting(&self) -> impl Iterator<Item = (TagFilter, usize, Moment)> {
        let orders = iter::successors(Some(self.head), |&order| Some(after(order)));
        orders.take_while(|&order| order < self.dated).map(|order| {
            let place = order as usize % CAPACITY;
            (self.ring[place].filter, self.ring[place].buffer.len(), self.seen[place])
        })
    }

    /// Adds a receive, unless its place is taken.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        buffer: *mut [u8],
        filter: TagFilter,
        callback: Option<Callback>,
    ) -> Option<Key> {
        let (order, entry) = (self.tail, &mut self.ring[self.tail as usize % CAPACITY]);
        let (next, key) = (after(order), Key::from_bits(order)?);
        if entry.owed != 0 || next as usize % CAPACITY == self.head as usize % CAPACITY {
            return None;
        }
        *entry =
            Entry { owed: if callback.is_none() { order } else { 0 }, filter, buffer, callback };
        self.tail = next;
        Some(key)
    }

    /// Gives a message to the oldest receive, if that accepts it and has room.
    #[inline(always)]
    pub(super) fn offer(&mut self, tag: u64, bytes: &[u8]) -> Arrived {
        let entry = &mut self.ring[self.head as usize % CAPACITY];
        if self.head == self.tail || !entry.filter.matches(tag) || bytes.len() > entry.buffer.len()
        {
            return Arrived::Unmatched;
        }
        self.head = after(self.head);
        // SAFETY: Whoever posted it vouches for the buffer until it has been told of its end.
        unsafe { uct::copy(bytes.as_ptr(), entry.buffer.cast(), bytes.len()) };
        if let Some(callback) = entry.callback {
            return Arrived::Due(callback);
        }
        entry.filter = TagFilter::exact(tag);
        entry.buffer = ptr::slice_from_raw_parts_mut(entry.buffer.cast(), bytes.len());
        Arrived::Stored
    }

    #[inline(always)]
    fn is_waiting(&self, order: u64) -> bool {
        (self.head..self.tail).contains(&order)
    }

    /// The result of one that has matched, which frees its place.
    #[inline(always)]
    fn take_result(&mut self, order: u64) -> Option<Summary> {
        let entry = &mut self.ring[order as usize % CAPACITY];
        (entry.owed == order && order < self.head).then(|| {
            entry.owed = 0;
            Summary { word: entry.filter.tag(), length: entry.buffer.len() }
        })
    }

    /// How many wait for a message, and how many to be collected.
    pub(super) fn count(&self) -> (usize, usize) {
        let ended = self.ring.iter().filter(|entry| (1..self.head).contains(&entry.owed));
        (self.tail.wrapping_sub(self.head) as usize % CAPACITY, ended.count())
    }
}

#[inline(always)]
fn after(order: u64) -> u64 {
    (order + 1) | IS_RECENT
}

#[inline(always)]
pub(super) fn is_recent(key: Key) -> bool {
    key.to_bits() & IS_RECENT != 0
}

impl Engine {
    /// The place of a receive that is an operation from the start.
    pub(super) fn next_order(&mut self) -> u64 {
        while self.promote_oldest() {}
        let order = self.recent.tail;
        // A result that lies in the way would do so at each lap.
        self.promote_result(self.recent.ring[order as usize % CAPACITY].owed);
        (self.recent.head, self.recent.tail) = (after(order), after(order));
        order
    }

    /// Takes the earliest receive that accepts `tag`.
    pub(super) fn take_receive(&mut self, tag: u64) -> Option<Key> {
        self.expected.take(tag).or_else(|| self.take_recent_receive(tag))
    }

    /// The same, where no older one does.
    pub(super) fn take_recent_receive(&mut self, tag: u64) -> Option<Key> {
        while self.recent.head != self.recent.tail {
            let filter = self.recent.ring[self.recent.head as usize % CAPACITY].filter;
            self.promote_oldest();
            if filter.matches(tag) {
                return self.expected.take(tag);
            }
        }
        None
    }

    /// The key of the operation that the program's `key` names, which is made now if need be.
    pub(super) fn promote(&mut self, key: Key) -> Key {
        if !is_recent(key) {
            return key;
        }
        let order = key.to_bits();
        while self.recent.is_waiting(order) && self.promote_oldest() {}
        self.promote_result(order);
        self.promoted(key)
    }

    /// Says whether there was one.
    pub(super) fn promote_oldest(&mut self) -> bool {
        let order = self.recent.head;
        if order == self.recent.tail {
            return false;
        }
        self.recent.head = after(order);
        let entry = &mut self.recent.ring[order as usize % CAPACITY];
        let Entry { filter, buffer, callback, .. } =
            mem::replace(entry, Entry { owed: 0, ..*entry });
        let work = Work::Receive(Receive { filter: Some(filter), order, stage: Stage::Posted });
        let mut operation = Operation::notifying(work, buffer.into(), callback);
        if order < self.recent.dated {
            operation.posted = self.recent.seen[order as usize % CAPACITY];
        }
        let key = self.add_promoted(order, operation);
        self.expected.push(filter, order, key);
        true
    }

    fn promote_result(&mut self, order: u64) {
        if order != 0
            && let Some(summary) = self.recent.take_result(order)
        {
            let mut operation = Operation::new(Work::Finished, Data::NONE);
            operation.summary = summary;
            self.add_promoted(order, operation);
        }
    }

    fn add_promoted(&mut self, order: u64, operation: Operation) -> Key {
        let promoted = &mut self.recent.promoted;
        if promoted.len() > 2 * self.operations.len() + CAPACITY {
            promoted.retain(|(_, key)| self.operations.contains(*key));
            promoted.shrink_to(4 * (promoted.len() + CAPACITY));
        }
        let key = self.operations.insert(operation);
        promoted.insert(promoted.partition_point(|other| other.0 < order), (order, key));
        key
    }

    /// One that was never promoted keeps its key, which names no operation.
    #[inline(never)]
    fn promoted(&self, key: Key) -> Key {
        let promoted = &self.recent.promoted;
        let place = promoted.binary_search_by_key(&key.to_bits(), |other| other.0);
        place.map_or(key, |place| promoted[place].1)
    }

    #[inline]
    pub(super) fn has_recent_finished(&self, key: Key) -> bool {
        let order = key.to_bits();
        !self.recent.is_waiting(order)
            && (self.recent.ring[order as usize % CAPACITY].owed == order
                || self.has_operation_finished(self.promoted(key)))
    }

    #[inline(always)]
    pub(crate) fn glance(&mut self, key: Key) -> Glance {
        if !is_recent(key) {
            return Glance::Unknown;
        }
        match self.recent.take_result(key.to_bits()) {
            Some(summary) => Glance::Collected(summary),
            None if self.recent.is_waiting(key.to_bits()) => Glance::Waiting,
            None => Glance::Unknown,
        }
    }

    #[inline(always)]
    pub(super) fn collect_recent(&mut self, key: Key) -> Option<Result<Summary>> {
        match self.glance(key) {
            Glance::Collected(summary) => Some(Ok(summary)),
            Glance::Waiting => None,
            Glance::Unknown => self.collect_operation(self.promoted(key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_stay_apart_from_operations_as_the_low_half_wraps() {
        let mut recent = Recent::new();
        (recent.head, recent.tail) = ((2 << 32) - 3, (2 << 32) - 3);
        let mut bytes = [0u8; 8];
        let keys = (0..8)
            .map(|tag| recent.push(&raw mut bytes[tag..=tag], (tag as u64).into(), None).unwrap());
        let keys: Vec<_> = keys.collect();
        assert!(keys.iter().all(|&key| is_recent(key)) && keys.is_sorted());
        assert_eq!(recent.count(), (8, 0));
        for (tag, key) in (0..).zip(keys) {
            assert_eq!(recent.take_result(key.to_bits()), None);
            assert!(matches!(recent.offer(tag, &[tag as u8]), Arrived::Stored));
            assert_eq!(recent.take_result(key.to_bits()), Some(Summary { word: tag, length: 1 }));
        }
        assert_eq!(bytes, [0, 1, 2, 3, 4, 5, 6, 7]);
    }
}
