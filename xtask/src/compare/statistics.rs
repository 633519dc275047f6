//! Medians, and the ratio of two sets of runs with its interval.

use std::fmt;

/// The quantity that a figure measures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Quantity {
    /// In microseconds.
    Latency,
    /// In units of 2²⁰ bytes a second.
    Bandwidth,
    /// In millions of messages a second.
    Rate,
}

/// How many times as fast one contender is as another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SpeedUp {
    pub estimate: f64,
    /// The 95% confidence interval, which needs at least four runs of each contender.
    pub interval: Option<[f64; 2]>,
}

impl Quantity {
    pub(super) fn unit(self) -> &'static str {
        match self {
            Self::Latency => "µs",
            Self::Bandwidth => "MB/s",
            Self::Rate => "M msg/s",
        }
    }

    pub(super) fn better(self, one: f64, other: f64) -> f64 {
        if self == Self::Latency { one.min(other) } else { one.max(other) }
    }

    /// The median over all pairs of one run of each (Hodges and Lehmann's estimate), with the
    /// interval of the rank-sum test. Neither assumes a distribution, and timings have several
    /// peaks.
    pub(super) fn speed_up(self, baseline: &[f64], subject: &[f64]) -> SpeedUp {
        let (above, below) =
            if self == Self::Latency { (baseline, subject) } else { (subject, baseline) };
        let mut ratios: Vec<_> =
            above.iter().flat_map(|above| below.iter().map(move |below| above / below)).collect();
        ratios.sort_by(f64::total_cmp);
        let interval = critical_value(above.len(), below.len())
            .map(|outside| [ratios[outside], ratios[ratios.len() - 1 - outside]]);
        SpeedUp { estimate: median(&ratios), interval }
    }
}

impl SpeedUp {
    /// Whether the whole interval is below `limit`, so that chance hardly explains it.
    pub(super) fn is_clearly_below(self, limit: f64) -> bool {
        self.interval.is_some_and(|[_, high]| high < limit)
    }
}

impl fmt::Display for SpeedUp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.2}", self.estimate)?;
        self.interval.map_or(Ok(()), |[low, high]| write!(formatter, " ({low:.2}–{high:.2})"))
    }
}

/// Returns the median, or NaN if there are no values.
pub(super) fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted.len() {
        0 => f64::NAN,
        count => sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
    }
}

/// Returns the critical value of Mann and Whitney's U, two-sided at 5%, by the normal approximation
/// with a correction for continuity.
fn critical_value(first: usize, second: usize) -> Option<usize> {
    let pairs = (first * second) as f64;
    let deviation = (pairs * (first + second + 1) as f64 / 12.0).sqrt();
    let value = (pairs - 1.0) / 2.0 - 1.96 * deviation;
    (value >= 0.0).then_some(value as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians() {
        assert_eq!(median(&[9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(&[9.0, 1.0, 2.0, 4.0]), 3.0);
        assert!(median(&[]).is_nan());
    }

    #[test]
    fn critical_values_are_the_exact_ones_or_one_more_cautious() {
        assert_eq!([0, 1, 3].map(|runs| critical_value(runs, runs)), [None; 3]);
        for (runs, exact) in [(4, 0), (5, 2), (6, 5), (8, 13), (10, 23), (20, 127)] {
            let found = critical_value(runs, runs).unwrap();
            assert!(found == exact || found + 1 == exact, "{runs} runs: {found}");
        }
    }

    #[test]
    fn less_latency_and_more_bandwidth_are_faster() {
        assert_eq!(Quantity::Latency.speed_up(&[2.0], &[1.0]).to_string(), "2.00");
        assert_eq!(Quantity::Bandwidth.speed_up(&[2.0], &[1.0]).to_string(), "0.50");
        assert_eq!(Quantity::Latency.better(2.0, 1.0), 1.0);
        assert_eq!(Quantity::Rate.better(2.0, 1.0), 2.0);
    }

    #[test]
    fn the_interval_of_four_runs_spans_every_pair() {
        let found = Quantity::Rate.speed_up(&[1.0, 1.0, 1.0, 2.0], &[3.0, 3.0, 3.0, 4.0]);
        assert_eq!(found.to_string(), "3.00 (1.50–4.00)");
        assert!(found.is_clearly_below(4.1) && !found.is_clearly_below(3.5));
    }

    #[test]
    fn one_disturbed_run_in_ten_changes_nothing() {
        let mut subject = [1.0; 10];
        subject[3] = 500.0;
        let found = Quantity::Latency.speed_up(&[2.0; 10], &subject);
        assert_eq!(found, SpeedUp { estimate: 2.0, interval: Some([2.0, 2.0]) });
    }
}
