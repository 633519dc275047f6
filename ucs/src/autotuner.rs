//! Choosing the cheapest of a few methods, where that depends on the processors and their distance.
//! The scheduler or hypervisor may change that at any time, so the losers are retried periodically.

use std::ops::Range;

/// The most samples between two tries of a loser.
const MAX_PERIOD: u8 = 64;

/// A loser that costs this many times as much as the winner doubles the period by itself. A sample that
/// costs more has probably been interrupted.
const CLEAR_LOSS: Range<f32> = 1.25..4.0;

/// Decides which of `METHODS` methods to use, starting with method 0.
#[derive(Debug)]
pub struct Autotuner<const METHODS: u8> {
    choice: u8,
    winner: u8,
    /// How many places after the winner the next loser to try is.
    step: u8,
    /// The samples left before that try, or zero during it.
    left: u8,
    /// The samples between tries. Each round of wins doubles this, so that clear losers are seldom tried.
    period: u8,
    /// The winner's last two costs. An interrupt may have spoilt one.
    costs: [f32; 2],
}

impl<const METHODS: u8> Default for Autotuner<METHODS> {
    fn default() -> Self {
        Self { choice: 0, winner: 0, step: 1, left: 2, period: 2, costs: [f32::INFINITY; 2] }
    }
}

impl<const METHODS: u8> Autotuner<METHODS> {
    /// The method for the next sample.
    #[inline(always)]
    pub fn choice(&self) -> u8 {
        self.choice
    }

    /// Whether the next sample is compared. If not, its cost need not be measured.
    #[inline(always)]
    pub fn is_deciding(&self) -> bool {
        usize::from(self.left) <= self.costs.len()
    }

    /// Records what the current choice has cost, and may change the choice.
    pub fn record(&mut self, cost: f32) {
        let best = self.costs[0].min(self.costs[1]);
        if self.left > 0 {
            (self.costs, self.left) = ([self.costs[1], cost], self.left - 1);
            self.choice = (self.winner + if self.left == 0 { self.step } else { 0 }) % METHODS;
        } else if cost < best {
            *self = Self { choice: self.choice, winner: self.choice, ..Self::default() };
        } else {
            self.step = self.step % (METHODS - 1) + 1;
            let doublings =
                u8::from(self.step == 1) + u8::from(CLEAR_LOSS.contains(&(cost / best)));
            self.period = MAX_PERIOD.min(self.period.saturating_mul(1 << doublings));
            (self.choice, self.left) = (self.winner, self.period);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the samples that use each method. Every `spoilt`th costs a hundred times more.
    fn run<const N: u8>(
        tuner: &mut Autotuner<N>,
        costs: &[f32],
        samples: usize,
        spoilt: usize,
    ) -> Vec<usize> {
        let mut counts = vec![0; costs.len()];
        for sample in 1..=samples {
            let method = usize::from(tuner.choice());
            let cost = costs[method] * if sample % spoilt == 0 { 100.0 } else { 1.0 };
            tuner.record(if tuner.is_deciding() { cost } else { 0.0 });
            counts[method] += 1;
        }
        counts
    }

    #[test]
    fn the_dearer_way_is_seldom_taken_whatever_spoils_single_samples() {
        for spoilt in (3..40).chain([usize::MAX]) {
            let run = |costs| run(&mut Autotuner::<2>::default(), costs, 1000, spoilt)[1];
            assert!(run(&[1.0, 1.1]) < 25 && run(&[1.1, 1.0]) > 965, "{spoilt}");
        }
    }

    #[test]
    fn the_cheapest_of_several_wins_wherever_it_is() {
        for cheapest in 0..4 {
            let mut costs = [1.0, 1.3, 1.1, 1.2];
            costs.rotate_right(cheapest);
            assert!(run(&mut Autotuner::<4>::default(), &costs, 1000, usize::MAX)[cheapest] > 950);
        }
    }

    #[test]
    fn a_clear_loser_takes_less_of_a_short_run_than_a_close_one() {
        let tries = |cost| run(&mut Autotuner::<2>::default(), &[1.0, cost], 40, usize::MAX)[1];
        assert_eq!([tries(1.1), tries(2.0)], [4, 2]);
    }

    #[test]
    fn a_change_is_followed_within_one_period() {
        let mut tuner = Autotuner::<2>::default();
        run(&mut tuner, &[1.0, 2.0], 1000, usize::MAX);
        run(&mut tuner, &[6.0, 2.0], usize::from(MAX_PERIOD) + 1, usize::MAX);
        assert!(run(&mut tuner, &[6.0, 2.0], 100, usize::MAX)[1] >= 95);
    }
}
