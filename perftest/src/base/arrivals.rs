//! The times at which an open loop's operations are due.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spacing {
    Fixed,
    /// Gaps are uniform between zero and twice the mean.
    Uniform,
    Poisson,
}

/// Arrival times in nanoseconds. They depend only on the seed, never on how the run goes.
pub(crate) struct Arrivals {
    spacing: Spacing,
    mean_gap: f64,
    random: Rng,
    next: u64,
    /// The part of a nanosecond that `next` leaves out.
    fraction: f64,
}

impl Spacing {
    pub(crate) fn name(self) -> &'static str {
        ["fixed", "uniform", "poisson"][self as usize]
    }
}

impl Arrivals {
    pub(crate) fn new(spacing: Spacing, per_second: f64, seed: u64) -> Self {
        let (mean_gap, random) = (1e9 / per_second, Rng::with_seed(seed));
        let mut arrivals = Self { spacing, mean_gap, random, next: 0, fraction: 0.0 };
        // Sources with fixed gaps would otherwise all fire together.
        let phase = arrivals.random.f64() * mean_gap;
        arrivals.add(phase);
        arrivals
    }

    #[inline]
    pub(crate) fn peek(&self) -> u64 {
        self.next
    }

    #[inline]
    pub(crate) fn take(&mut self) -> u64 {
        let due = self.next;
        let factor = match self.spacing {
            Spacing::Fixed => 1.0,
            Spacing::Uniform => 2.0 * self.random.f64(),
            Spacing::Poisson => -(1.0 - self.random.f64()).ln(),
        };
        self.add(factor * self.mean_gap);
        due
    }

    /// Estimates the arrivals left before `end`. Counting them could take as long as the run.
    pub(crate) fn expected_before(&self, end: u64) -> u64 {
        (end.saturating_sub(self.next) as f64 / self.mean_gap).ceil() as u64
    }

    fn add(&mut self, gap: f64) {
        let gap = gap + self.fraction;
        self.next = self.next.saturating_add(gap as u64);
        self.fraction = gap.fract();
    }
}

#[test]
fn each_spacing_has_its_mean_and_its_spread() {
    use Spacing::*;
    for (spacing, spread) in [(Fixed, 0.0), (Uniform, 3f64.sqrt().recip()), (Poisson, 1.0)] {
        let mut arrivals = Arrivals::new(spacing, 3e6, 7);
        let gaps = (0..100_000).map(|_| (arrivals.take(), arrivals.peek()));
        let gaps: Vec<_> = gaps.map(|(from, to)| (to - from) as f64 * 3e-3).collect();
        let mean = gaps.iter().sum::<f64>() / 1e5;
        let deviation = (gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / 1e5).sqrt();
        assert!((mean - 1.0).abs() < 0.01, "{spacing:?}: {mean}");
        assert!((deviation - spread).abs() < 0.02, "{spacing:?}: {deviation}");
    }
}
