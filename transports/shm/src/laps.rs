//! How much of its ring each writer uses before it wraps.
//!
//! A store to a line that the reader still has in its own cache must first take it from there. On an
//! EPYC that is less than half as fast as a store to a line that the reader has evicted. So a lap
//! should last until the worker has written more than a core's cache holds. Among many busy peers a
//! short lap does, and the ring to a lone one is given longer laps.
#![forbid(unsafe_code)]

use crate::ring::{KIB, MAX_PAYLOAD};

/// The bytes that a worker should write to all of its rings during one lap.
const REUSE_DISTANCE: u64 = if cfg!(ucx_loom) { 256 * KIB } else { 2048 * KIB };

/// A ring grows by this much after each full lap, so that a brief exchange touches few pages.
const STEP: u64 = 256 * KIB;

/// The memory by which all the rings of an interface may grow.
const BUDGET: u64 = 4 * REUSE_DISTANCE;

/// The capacity of a ring whose laps have at least `shortest` bytes.
pub(crate) const fn capacity(shortest: usize) -> usize {
    if shortest > REUSE_DISTANCE as usize { shortest } else { REUSE_DISTANCE as usize }
}

/// What the rings of an interface have in common.
#[derive(Debug, Default)]
pub(crate) struct Totals {
    written: u64,
    growth: u64,
}

#[derive(Debug)]
pub(crate) struct Laps {
    /// Without this, laps have their shortest length.
    pub may_be_long: bool,
    length: u64,
    shortest: u64,
    /// The longest lap that has been charged to the budget.
    longest: u64,
    /// How much of the present lap has been counted, and the total when it began.
    counted: u64,
    began_at: u64,
}

impl Laps {
    pub(crate) fn new(shortest: usize) -> Self {
        let length = shortest as u64;
        Self {
            length,
            may_be_long: true,
            shortest: length,
            longest: length,
            counted: 0,
            began_at: 0,
        }
    }

    /// How much of the present lap may be filled.
    pub(crate) fn length(&self) -> u64 {
        if self.may_be_long { self.length } else { self.shortest }
    }

    /// Records that `written` bytes of the present lap are in use.
    pub(crate) fn count(&mut self, written: u64, totals: &mut Totals) {
        totals.written += written - self.counted;
        self.counted = written;
    }

    /// Begins a lap, whose length follows from this ring's share of what was written during the last.
    pub(crate) fn begin(&mut self, totals: &mut Totals) {
        let share = REUSE_DISTANCE * self.counted / (totals.written - self.began_at).max(1);
        if self.may_be_long
            && share > self.longest
            && self.counted + 2 * MAX_PAYLOAD as u64 > self.longest
        {
            let step = STEP.min(share - self.longest).min(BUDGET - totals.growth);
            (self.longest, totals.growth) = (self.longest + step, totals.growth + step);
        }
        self.length = share.clamp(self.shortest, self.longest);
        (self.counted, self.began_at) = (0, totals.written);
    }

    /// Gives the ring's growth back to the budget.
    pub(crate) fn close(&self, totals: &mut Totals) {
        totals.growth -= self.longest - self.shortest;
    }
}

#[cfg(all(test, not(ucx_loom)))]
mod tests {
    use super::*;

    const SHORTEST: u64 = 256 << 10;

    /// Has the rings take turns to write 32 KiB, `rounds` times.
    fn write(rings: &mut [Laps], totals: &mut Totals, rounds: usize) {
        for _ in 0..rounds {
            for ring in &mut *rings {
                if ring.counted + (32 << 10) > ring.length {
                    ring.begin(totals);
                }
                ring.count(ring.counted + (32 << 10), totals);
            }
        }
    }

    fn rings(count: usize) -> Vec<Laps> {
        (0..count).map(|_| Laps::new(SHORTEST as usize)).collect()
    }

    #[test]
    fn the_busy_rings_share_the_reuse_distance() {
        let (mut rings, totals) = (rings(16), &mut Totals::default());
        write(&mut rings, totals, 1000);
        assert!(rings.iter().all(|ring| ring.longest == SHORTEST));
        for (busy, length) in [(1, REUSE_DISTANCE), (2, REUSE_DISTANCE / 2), (16, SHORTEST)] {
            write(&mut rings[..busy], totals, 1000);
            assert!(rings[0].length.abs_diff(length) <= length / 16, "{busy}: {:?}", rings[0]);
        }
    }

    #[test]
    fn peers_that_are_busy_in_turn_stay_within_the_budget_and_a_closed_one_frees_its_part() {
        let (mut rings, totals) = (rings(100), &mut Totals::default());
        rings.chunks_mut(1).for_each(|ring| write(ring, totals, 1000));
        assert_eq!(rings.iter().map(|ring| ring.longest - SHORTEST).sum::<u64>(), BUDGET);
        rings[0].close(totals);
        write(&mut rings[99..], totals, 1000);
        assert_eq!(rings[99].length, REUSE_DISTANCE);
    }

    #[test]
    fn laps_that_end_early_take_no_more_memory() {
        let (mut ring, totals) = (Laps::new(SHORTEST as usize), &mut Totals::default());
        for _ in 0..100 {
            ring.count(32 << 10, totals);
            ring.begin(totals);
        }
        assert_eq!((ring.length, totals.growth), (SHORTEST, 0));
    }
}
