//! Histograms of times, which record in constant time and merge without changing any rank.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The ranks in a result's `percentiles_us`.
pub(crate) const RANKS: [f64; 12] = [0., 10., 25., 50., 75., 90., 95., 97., 99., 99.9, 99.99, 100.];

/// The histogram that a timed loop records into. Recording never allocates.
pub(crate) struct Recorder {
    histogram: Histogram<u64>,
    exact: Exact,
}

/// A recorder's contents, as a count for each value. The recorder's precision bounds its size.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Distribution {
    counts: BTreeMap<u64, u64>,
    exact: Exact,
}

/// The statistics that the histogram does not round.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Exact {
    sum: f64,
    least: u64,
    most: u64,
}

impl Recorder {
    /// Makes a recorder with `digits` significant digits, for up to 19 hours of nanoseconds.
    pub(crate) fn new(digits: u8) -> Self {
        let histogram = Histogram::new_with_max(1 << 46, digits).expect("the bounds are valid");
        Self { histogram, exact: Exact::default() }
    }

    #[inline]
    pub(crate) fn record(&mut self, value: u64, count: u64) {
        self.histogram.saturating_record_n(value, count);
        self.exact.merge(Exact { sum: value as f64 * count as f64, least: value, most: value });
    }

    pub(crate) fn count(&self) -> u64 {
        self.histogram.len()
    }

    pub(crate) fn snapshot(&self) -> Distribution {
        let counts = self.histogram.iter_recorded().map(|bucket| {
            (self.histogram.median_equivalent(bucket.value_iterated_to()), bucket.count_at_value())
        });
        Distribution { counts: counts.collect(), exact: self.exact }
    }

    /// Returns what was recorded, and empties the recorder.
    pub(crate) fn take(&mut self) -> Distribution {
        let distribution = self.snapshot();
        self.histogram.reset();
        self.exact = Exact::default();
        distribution
    }
}

impl Distribution {
    pub(crate) fn merge(&mut self, other: &Self) {
        for (&value, &count) in &other.counts {
            let sum = self.counts.entry(value).or_default();
            *sum = sum.saturating_add(count);
        }
        self.exact.merge(other.exact);
    }

    pub(crate) fn count(&self) -> u64 {
        self.counts.values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// The value at `position` in sorted order, counting from 0.
    pub(crate) fn nth(&self, position: u64) -> Option<u64> {
        let (Exact { least, most, .. }, mut seen) = (self.exact, 0u64);
        let (&value, _) = self.counts.iter().find(|&(_, &count)| {
            seen = seen.saturating_add(count);
            seen > position
        })?;
        Some(match position {
            0 => least,
            _ if position + 1 == self.count() => most,
            _ => value.max(least).min(most),
        })
    }

    /// The percentile at `rank` in microseconds, if the values are nanoseconds.
    pub(crate) fn percentile(&self, rank: f64) -> Option<f64> {
        self.nth(position_of(rank, self.count())).map(|nanos| nanos as f64 / 1e3)
    }

    /// Sets the latency fields of `result`. They are null if nothing was recorded.
    pub(crate) fn describe(&self, result: &mut Value) {
        let ranks = RANKS.iter().map(|&rank| (rank.to_string(), self.percentile(rank).into()));
        result["percentiles_us"] = ranks.collect::<Map<_, _>>().into();
        result["latency_us"] = (self.exact.sum / 1e3 / self.count() as f64).into();
        result["latencies"] = self.count().into();
    }
}

/// The position of a percentile among `count` sorted values: ⌊count · rank / 100⌋, or the last.
pub(crate) fn position_of(rank: f64, count: u64) -> u64 {
    // Use integers, because a float cannot hold 99.9 exactly.
    let position = u128::from(count) * (rank * 1e6).round() as u128 / 100_000_000;
    (position as u64).min(count.saturating_sub(1))
}

impl Exact {
    #[inline]
    fn merge(&mut self, other: Self) {
        self.sum += other.sum;
        (self.least, self.most) = (self.least.min(other.least), self.most.max(other.most));
    }
}

impl Default for Exact {
    fn default() -> Self {
        Self { sum: 0.0, least: u64::MAX, most: 0 }
    }
}

#[test]
fn a_merged_percentile_is_that_of_all_the_values() {
    let (mut recorder, mut all) = (Recorder::new(2), Distribution::default());
    assert_eq!(all.percentile(50.0), None);
    // The median of the three parts' percentiles would be 1 µs at every rank.
    for (value, count) in [(1000, 495), (1000, 495), (777_777, 10)] {
        recorder.record(value, count);
        all.merge(&recorder.take());
    }
    let at = |rank| all.percentile(rank).unwrap();
    assert_eq!((all.count(), at(0.0), at(100.0)), (1000, 1.0, 777.777));
    assert!((at(98.9) - 1.0).abs() < 0.005 && (at(99.0) - 777.777).abs() < 4.0);
}
