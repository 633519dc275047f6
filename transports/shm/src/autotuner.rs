//! Choosing the cheaper of two methods, where that depends on the distance between two processors.
//! The scheduler or hypervisor may change that at any time, so the loser is retried periodically.

/// The most samples between two tries of the loser.
const MAX_PERIOD: u8 = 64;

/// Decides whether to use the second method.
#[derive(Debug)]
pub(crate) struct Autotuner {
    choice: bool,
    /// The samples left before the loser's try, or zero during it.
    left: u8,
    /// The samples between tries. Each win doubles this, so that a clear loser is seldom tried.
    period: u8,
    /// The winner's last two costs. An interrupt may have spoilt one.
    costs: [f32; 2],
}

impl Autotuner {
    pub(crate) const fn new() -> Self {
        Self { choice: false, left: 2, period: 2, costs: [f32::INFINITY; 2] }
    }

    #[inline(always)]
    pub(crate) fn choice(&self) -> bool {
        self.choice
    }

    /// Whether the next sample is compared. If not, its cost need not be measured.
    #[inline(always)]
    pub(crate) fn is_deciding(&self) -> bool {
        usize::from(self.left) <= self.costs.len()
    }

    /// Records what the current choice has cost, and may change the choice.
    pub(crate) fn record(&mut self, cost: f32) {
        if self.left > 0 {
            (self.costs, self.left) = ([self.costs[1], cost], self.left - 1);
            self.choice ^= self.left == 0;
        } else if cost < self.costs[0].min(self.costs[1]) {
            *self = Self { choice: self.choice, ..Self::new() };
        } else {
            self.period = MAX_PERIOD.min(2 * self.period);
            (self.choice, self.left) = (!self.choice, self.period);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the samples that use the second method. Every `spoilt`th costs a hundred times more.
    fn run(tuner: &mut Autotuner, costs: [f32; 2], samples: usize, spoilt: usize) -> usize {
        let mut seconds = 0;
        for sample in 1..=samples {
            let way = usize::from(tuner.choice());
            let cost = costs[way] * if sample % spoilt == 0 { 100.0 } else { 1.0 };
            tuner.record(if tuner.is_deciding() { cost } else { 0.0 });
            seconds += way;
        }
        seconds
    }

    #[test]
    fn the_dearer_way_is_seldom_taken_whatever_spoils_single_samples() {
        for spoilt in (3..40).chain([usize::MAX]) {
            assert!(run(&mut Autotuner::new(), [1.0, 1.1], 1000, spoilt) < 25, "{spoilt}");
            assert!(run(&mut Autotuner::new(), [1.1, 1.0], 1000, spoilt) > 965, "{spoilt}");
        }
    }

    #[test]
    fn a_change_is_followed_within_one_period() {
        let mut tuner = Autotuner::new();
        run(&mut tuner, [1.0, 2.0], 1000, usize::MAX);
        run(&mut tuner, [6.0, 2.0], usize::from(MAX_PERIOD) + 1, usize::MAX);
        assert!(run(&mut tuner, [6.0, 2.0], 100, usize::MAX) >= 95);
    }
}
