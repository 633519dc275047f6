//! The distribution of a run's iteration times, in constant memory.

/// Values below this are counted by one increment. An iteration that takes longer can afford the
/// few nanoseconds of the general histogram.
const SMALL: usize = 4096;

/// Counts values to three significant digits.
pub(crate) struct Histogram {
    small: Box<[u64; SMALL]>,
    rest: hdrhistogram::Histogram<u64>,
}

impl Histogram {
    pub(crate) fn new() -> Self {
        // With its bounds given it never grows, so recording never allocates.
        let rest = hdrhistogram::Histogram::new_with_max(1 << 48, 3).expect("the bounds are valid");
        Self { small: Box::new([0; SMALL]), rest }
    }

    #[inline(always)]
    pub(crate) fn record(&mut self, value: u64) {
        match self.small.get_mut(value as usize) {
            Some(count) => *count += 1,
            None => self.record_large(value),
        }
    }

    #[inline(never)]
    fn record_large(&mut self, value: u64) {
        self.rest.saturating_record(value);
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.small.iter_mut().zip(other.small.iter()).for_each(|(ours, theirs)| *ours += theirs);
        self.rest.add(&other.rest).expect("the bounds are the same");
    }

    pub(crate) fn count(&self) -> u64 {
        self.small.iter().sum::<u64>() + self.rest.len()
    }

    /// The value at ⌊(count − 1) · rank / 100⌋ in sorted order, which is UCX's definition.
    pub(crate) fn percentile(&self, rank: f64) -> u64 {
        let position = (self.count().saturating_sub(1) as f64 * rank / 100.0) as u64;
        let small = (0..).zip(self.small.iter().copied());
        let rest = self.rest.iter_recorded().map(|bucket| {
            (self.rest.median_equivalent(bucket.value_iterated_to()), bucket.count_at_value())
        });
        let mut seen = 0;
        let found = small.chain(rest).find(|(_, count)| {
            seen += count;
            seen > position
        });
        found.map_or(0, |(value, _)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_match_the_sorted_values() {
        let sorted: Vec<u64> = (0..1000).map(|index| index * index).collect();
        let mut histogram = Histogram::new();
        sorted.iter().rev().for_each(|&value| histogram.record(value));
        assert_eq!(histogram.count(), 1000);
        for (rank, position) in [(0.0, 0), (5.0, 49), (50.0, 499), (99.9, 998), (100.0, 999)] {
            let (found, exact) = (histogram.percentile(rank), sorted[position]);
            assert!(found.abs_diff(exact) <= exact / 1000, "{rank}: {found} for {exact}");
        }
    }

    #[test]
    fn merged_histograms_rank_all_of_their_values() {
        let (mut first, mut second) = (Histogram::new(), Histogram::new());
        [1, 2, 1 << 20].into_iter().for_each(|value| first.record(value));
        [3, 1 << 20].into_iter().for_each(|value| second.record(value));
        first.merge(&second);
        assert_eq!((first.count(), first.percentile(50.0)), (5, 3));
    }

    #[test]
    fn the_start_of_a_long_run_still_counts() {
        let mut histogram = Histogram::new();
        (0..60_000).for_each(|_| histogram.record(900));
        (0..40_000).for_each(|_| histogram.record(10));
        assert_eq!(histogram.percentile(50.0), 900);
    }
}
