//! The arrival times of the server scenario, computed ahead while the generator is idle.

use std::collections::VecDeque;

use crate::base::{Arrivals, Spacing};

const BLOCK: usize = 4096;

pub(super) struct Schedule {
    ahead: VecDeque<u64>,
    rest: Arrivals,
}

impl Schedule {
    pub(super) fn new(per_second: f64, seed: u64) -> Self {
        let mut rest = Arrivals::new(Spacing::Poisson, per_second, seed);
        Self { ahead: (0..BLOCK).map(|_| rest.take()).collect(), rest }
    }

    #[inline]
    pub(super) fn peek(&self) -> u64 {
        self.ahead.front().copied().unwrap_or(self.rest.peek())
    }

    #[inline]
    pub(super) fn take(&mut self) -> u64 {
        self.ahead.pop_front().unwrap_or_else(|| self.rest.take())
    }

    /// Computes only one more time, so that a query which becomes due meanwhile hardly waits.
    #[inline]
    pub(super) fn extend(&mut self) {
        if self.ahead.len() < BLOCK {
            self.ahead.push_back(self.rest.take());
        }
    }
}

#[test]
fn the_times_follow_from_the_seed_however_far_ahead_they_are_made() {
    let times = |seed, steps| {
        let mut schedule = Schedule::new(1e5, seed);
        let next = |_| {
            (0..steps).for_each(|_| schedule.extend());
            assert!(schedule.ahead.len() <= BLOCK);
            schedule.take()
        };
        (0..3 * BLOCK).map(next).collect::<Vec<_>>()
    };
    assert_eq!(times(1, 0), times(1, 2));
    assert_ne!(times(1, 0), times(2, 0));
}
