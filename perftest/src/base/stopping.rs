//! Early stopping: how many queries it takes to trust a percentile, with 99% confidence.

use statrs::distribution::{Binomial, DiscreteCDF};

const SIGNIFICANCE: f64 = 0.01;

/// The fewest queries that show the percentile to be within its bound, if `over` are slow.
pub(crate) fn needed(over: u64, percentile: f64) -> u64 {
    first(|count| is_significant(count, over, percentile))
}

/// The most slow queries that a run of `count` may have. `None` means that it is too short.
pub(crate) fn allowed(count: u64, percentile: f64) -> Option<u64> {
    first(|over| !is_significant(count, over, percentile)).checked_sub(1)
}

/// Whether `over` or fewer slow queries would be unlikely if the percentile were just at its bound.
fn is_significant(count: u64, over: u64, percentile: f64) -> bool {
    let slow = 1.0 - percentile / 100.0;
    let mean = count as f64 * slow;
    // Within a standard deviation of the mean nothing is significant, and `cdf` may not converge.
    over as f64 + (mean * (1.0 - slow)).sqrt() < mean
        && Binomial::new(slow, count).is_ok_and(|tail| tail.cdf(over) < SIGNIFICANCE)
}

/// Finds the least number for which `holds` is true. It must be true for all larger numbers.
fn first(holds: impl Fn(u64) -> bool) -> u64 {
    let mut range = 0..(0..63).map(|power| 1 << power).find(|&it| holds(it)).unwrap_or(u64::MAX);
    while range.start < range.end {
        let middle = range.start.midpoint(range.end);
        if holds(middle) { range.end = middle } else { range.start = middle + 1 }
    }
    range.start
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_are_those_of_mlperf() {
        for (percentile, counts) in [
            (90.0, [44, 64, 81, 97, 197]),
            (95.0, [90, 130, 165, 198, 398]),
            (99.0, [459, 662, 838, 1001, 2010]),
        ] {
            assert_eq!([0, 1, 2, 3, 10].map(|over| needed(over, percentile)), counts);
        }
        assert_eq!([43, 44, 1024].map(|count| allowed(count, 90.0)), [None, Some(0), Some(80)]);
    }

    #[test]
    fn a_long_run_agrees_with_the_normal_distribution() {
        let (count, slow) = (1e9_f64, 0.01);
        let expected = count * slow - 2.3263 * (count * slow * (1.0 - slow)).sqrt();
        assert!((allowed(count as u64, 99.0).unwrap() as f64 - expected).abs() < 3.0);
    }
}
