//! Early stopping: how many queries it takes to trust a percentile, with 99% confidence.

const SIGNIFICANCE: f64 = 0.01;

/// The fewest queries among which `over` slow ones show that the percentile is not slow.
pub(crate) fn needed(over: u64, percentile: f64) -> u64 {
    first(|count| is_significant(count, over, percentile))
}

/// The most slow ones that `count` queries may have, if they are enough to show anything.
pub(crate) fn allowed(count: u64, percentile: f64) -> Option<u64> {
    first(|over| !is_significant(count, over, percentile)).checked_sub(1)
}

/// Whether so few slow queries would be unlikely, were their share just what the percentile leaves.
fn is_significant(count: u64, over: u64, percentile: f64) -> bool {
    let (n, t, slow) = (count as f64, over as f64, 1.0 - percentile / 100.0);
    if t >= n * slow {
        return false;
    }
    // The binomial distribution's lower tail, from its largest term down.
    let choices = libm::lgamma(n + 1.0) - libm::lgamma(t + 1.0) - libm::lgamma(n - t + 1.0);
    let mut term = (choices + t * slow.ln() + (n - t) * (-slow).ln_1p()).exp();
    let mut sum = 0.0;
    for k in (0..=over).rev().map(|k| k as f64) {
        sum += term;
        term *= k * (1.0 - slow) / ((n - k + 1.0) * slow);
        if term <= sum * 1e-12 {
            break;
        }
    }
    sum < SIGNIFICANCE
}

/// The least number for which `holds`, as it does for all later ones.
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
