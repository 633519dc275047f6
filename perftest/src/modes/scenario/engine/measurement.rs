//! What a run records, in memory that is set aside before it starts.

use std::collections::VecDeque;
use std::time::Duration;

use super::Load;
use crate::base::Recorder;

const TRACE_LENGTH: usize = 20_000;
/// The number of points in the series of the shortest valid run, and the most in any run.
const POINTS: [u64; 2] = [40, 3600];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Query {
    pub due: u64,
    pub issued: u64,
    pub complete: u64,
    /// The number of samples issued so far, including this query's.
    pub end: u64,
}

pub(crate) struct Measurement {
    pub latencies: Recorder,
    /// How late the generator itself issued each query. Waiting for the window does not count.
    pub lag: Recorder,
    /// `queries` counts completed queries. `over` counts all that exceeded the latency bound.
    pub queries: u64,
    pub over: u64,
    pub unfinished: u64,
    pub samples: u64,
    pub last_due: u64,
    pub elapsed: u64,
    /// The elapsed time by the wall clock, unless that clock went backwards.
    pub wall_clock: Option<Duration>,
    /// Whether the run stopped issuing before it reached its minimum length.
    pub is_cut_off: bool,
    /// Whether the run was cut off because too many queries were over the bound.
    pub has_too_many_slow: bool,
    pub trace: Vec<Query>,
    /// Pairs of a time and the number of samples that were complete by then.
    pub series: Vec<(u64, u64)>,
    interval: u64,
    next_point: u64,
    bound: u64,
}

impl Measurement {
    pub(super) fn new(load: &Load) -> Self {
        let interval = (load.min_duration / POINTS[0]).max(load.max_duration / POINTS[1]).max(1);
        // Write the whole trace once, so that no page faults during the run.
        let mut trace = vec![Query { end: 1, ..Query::default() }; TRACE_LENGTH];
        trace.clear();
        Self {
            latencies: Recorder::new(3),
            lag: Recorder::new(2),
            queries: 0,
            over: 0,
            unfinished: 0,
            samples: 0,
            last_due: 0,
            elapsed: 0,
            wall_clock: None,
            is_cut_off: false,
            has_too_many_slow: false,
            trace,
            series: Vec::with_capacity(POINTS[1] as usize),
            interval,
            next_point: interval,
            bound: load.bound,
        }
    }

    #[inline]
    pub(super) fn advance(&mut self, now: u64, samples: u64) {
        (self.elapsed, self.samples) = (now, samples);
        if now >= self.next_point && self.series.len() < POINTS[1] as usize {
            self.series.push((now, samples));
            self.next_point = (now + 1).next_multiple_of(self.interval);
        }
    }

    #[inline]
    pub(super) fn record(&mut self, query: Query) {
        let latency = query.complete - query.due;
        self.latencies.record(latency, 1);
        self.queries += 1;
        self.over += u64::from(latency > self.bound);
        if self.trace.len() < TRACE_LENGTH {
            self.trace.push(query);
        }
    }

    pub(super) fn end(&mut self, open: &VecDeque<Query>, wall_clock: Option<Duration>) {
        (self.unfinished, self.wall_clock) = (open.len() as u64, wall_clock);
        let ages = open.iter().map(|query| self.elapsed.saturating_sub(query.due));
        self.over += ages.filter(|&age| age > self.bound).count() as u64;
        if self.series.is_empty() {
            self.series.push((self.elapsed, self.samples));
        }
    }
}
