//! One pattern's counts from all of its threads, merged as they come.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use serde_json::{Value, json};

use crate::base::Distribution;
use crate::ops::traffic::FlowRoute;
use crate::options::plan::{Pattern, Timeline};

/// The most points in a series. In a longer run, each point covers several seconds.
const MAX_POINTS: u64 = 3600;

/// A rank and a thread.
type Owner = (u32, u32);

pub(super) struct Totals<'a> {
    pub pattern: &'a Pattern,
    pub subflows: Vec<Subflow>,
    pub unfinished: u64,
    /// For each thread that starts operations, the seconds that it has measured.
    seconds: HashMap<Owner, f64>,
    /// The seconds that one point covers, and the seconds of the whole measured time.
    interval: f64,
    duration: f64,
    /// The points for which some thread has not reported yet.
    open: BTreeMap<u64, Sums>,
    series: Vec<SeriesPoint>,
    /// `latest` has the latencies of the latest point. `late` has those that ended after the
    /// measured time, which are added to the last point.
    latest: Distribution,
    late: Distribution,
}

#[derive(Clone, Default)]
pub(super) struct Subflow {
    pub route: Option<FlowRoute>,
    completed: u64,
    latencies: Distribution,
}

/// Sums over some subflows. In a point that is still open, the rates are still counts.
#[derive(Default)]
pub(super) struct Sums {
    completed: u64,
    pub operations: f64,
    pub bytes: f64,
    latencies: Distribution,
}

/// A point of the series. These fields are part of the format of `--json`.
#[derive(Clone, Copy, Serialize)]
pub(super) struct SeriesPoint {
    /// The end of the point's interval.
    pub second: f64,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
}

impl<'a> Totals<'a> {
    pub(super) fn new(pattern: &'a Pattern, timeline: Timeline) -> Self {
        let duration = timeline.duration.as_secs_f64();
        Self {
            pattern,
            subflows: vec![Subflow::default(); pattern.flows.len() * pattern.mix.len()],
            unfinished: 0,
            seconds: pattern.flows.iter().map(|it| ((it.initiator, it.thread), 0.0)).collect(),
            interval: (duration / MAX_POINTS as f64).ceil(),
            duration,
            open: BTreeMap::new(),
            series: Vec::new(),
            latest: Distribution::default(),
            late: Distribution::default(),
        }
    }

    /// Adds a subflow's counts. `None` means that there is no such subflow or thread.
    pub(super) fn add(
        &mut self,
        owner: Owner,
        index: usize,
        completed: u64,
        latencies: &Distribution,
    ) -> Option<()> {
        let (subflow, &start) = (self.subflows.get_mut(index)?, self.seconds.get(&owner)?);
        subflow.completed = subflow.completed.saturating_add(completed);
        subflow.latencies.merge(latencies);
        if self.is_over(start) {
            self.late.merge(latencies);
        } else {
            let size = self.pattern.mix[index % self.pattern.mix.len()].size;
            self.open
                .entry((start / self.interval) as u64)
                .or_default()
                .add(completed, size, 1.0, latencies);
        }
        Some(())
    }

    /// Ends a thread's slice, and returns the point that this completes, if any.
    pub(super) fn end_slice(&mut self, owner: Owner, seconds: f64) -> Option<SeriesPoint> {
        *self.seconds.get_mut(&owner)? += seconds.clamp(0.0, 1.0);
        let slowest = self.seconds.values().copied().fold(f64::MAX, f64::min);
        let end = (self.series.len() + 1) as f64 * self.interval;
        if slowest >= end || self.is_over(slowest) { self.close_point(slowest) } else { None }
    }

    /// Closes any points that an interrupted run has left open, and returns the series.
    pub(super) fn series(&mut self) -> &[SeriesPoint] {
        while self.close_point(self.seconds()).is_some() {}
        self.latest.merge(&std::mem::take(&mut self.late));
        if let Some(last) = self.series.last_mut() {
            [last.p50_us, last.p99_us] = [50.0, 99.0].map(|rank| self.latest.percentile(rank));
        }
        &self.series
    }

    pub(super) fn seconds(&self) -> f64 {
        self.seconds.values().copied().fold(0.0, f64::max)
    }

    /// Sums subflows. Each one's rate is taken over the time that its own thread has measured.
    pub(super) fn sum(&self, subflows: impl Iterator<Item = usize>) -> Sums {
        let (mut figures, entries) = (Sums::default(), self.pattern.mix.len());
        for index in subflows {
            let (subflow, flow) = (&self.subflows[index], self.pattern.flows[index / entries]);
            let seconds = self.seconds[&(flow.initiator, flow.thread)].max(f64::MIN_POSITIVE);
            figures.add(
                subflow.completed,
                self.pattern.mix[index % entries].size,
                seconds,
                &subflow.latencies,
            );
        }
        figures
    }

    fn close_point(&mut self, reached: f64) -> Option<SeriesPoint> {
        let index = self.series.len() as u64;
        let start = index as f64 * self.interval;
        let second = reached.min(start + self.interval);
        if second <= start || index == MAX_POINTS {
            return None;
        }
        let Sums { operations, bytes, latencies, .. } =
            self.open.remove(&index).unwrap_or_default();
        self.latest = latencies;
        Some(*self.series.push_mut(SeriesPoint {
            second,
            messages_per_second: operations / (second - start),
            bytes_per_second: bytes / (second - start),
            p50_us: self.latest.percentile(50.0),
            p99_us: self.latest.percentile(99.0),
        }))
    }

    fn is_over(&self, seconds: f64) -> bool {
        seconds > self.duration - 1e-7
    }
}

impl Sums {
    fn add(&mut self, completed: u64, size: usize, seconds: f64, latencies: &Distribution) {
        self.completed = self.completed.saturating_add(completed);
        self.operations += completed as f64 / seconds;
        self.bytes += completed as f64 * size as f64 / seconds;
        self.latencies.merge(latencies);
    }

    pub(super) fn into_json(self, mut fields: Value) -> Value {
        fields["completed"] = json!(self.completed);
        fields["messages_per_second"] = json!(self.operations);
        fields["bytes_per_second"] = json!(self.bytes);
        self.latencies.describe(&mut fields);
        fields
    }
}

/// Jain's index: 1 if all shares are equal, and 1/n if one of n has everything.
pub(super) fn fairness(shares: &[f64]) -> f64 {
    let (sum, squares) =
        shares.iter().fold((0.0, 0.0), |(sum, squares), it| (sum + it, squares + it * it));
    sum * sum / squares / shares.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::plan::{Document, Text};

    #[test]
    fn fairness_is_jains_index() {
        assert_eq!([fairness(&[3.0; 4]), fairness(&[8.0, 0.0, 0.0, 0.0])], [1.0, 0.25]);
    }

    #[test]
    fn a_long_run_has_a_series_of_bounded_length() {
        let text = "version = 1\nduration = '10000.5s'\n[[pattern]]\nkind = 'flows'".into();
        let plan =
            Document::parse(&Text { path: "p".into(), text }).unwrap().plan(0, None).unwrap();
        let mut totals = Totals::new(&plan.patterns[0], plan.timeline);
        for (count, seconds) in [(10, 1.0); 10_000].into_iter().chain([(5, 0.5), (0, 0.0)]) {
            totals.add((0, 0), 0, count, &Distribution::default()).unwrap();
            totals.end_slice((0, 0), seconds);
            assert!(totals.open.len() <= 1);
        }
        assert_eq!(totals.sum(0..1).operations, 10.0);
        let series = totals.series();
        assert_eq!((series.len(), series[3333].second), (3334, 10_000.5));
        assert!(series.iter().all(|point| point.messages_per_second == 10.0));
    }
}
