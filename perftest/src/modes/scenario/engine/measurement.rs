//! What a run records, in memory that is set aside before it starts.

use std::collections::VecDeque;
use std::time::Duration;

use super::Load;
use crate::base::distribution::Recorder;

/// The queries that are traced.
const TRACE_LENGTH: usize = 20_000;
/// The points of a series in the shortest valid run, and the most in any.
const POINTS: [u64; 2] = [40, 3600];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Query {
    pub due: u64,
    pub issued: u64,
    pub complete: u64,
    /// The count of samples, with its own.
    pub end: u64,
}

pub(crate) struct Measurement {
    pub latencies: Recorder,
    /// How late the generator itself was for each query. A wait for room does not count.
    pub lag: Recorder,
    /// The queries that are complete, and those, complete or not, that passed the bound.
    pub queries: u64,
    pub over: u64,
    pub unfinished: u64,
    pub samples: u64,
    pub last_due: u64,
    pub elapsed: u64,
    /// The same by the time of day, unless that went backwards.
    pub wall_clock: Option<Duration>,
    /// Whether it stopped issuing before it had enough.
    pub is_cut_off: bool,
    /// Whether that was because too many were over the bound already.
    pub has_too_many_slow: bool,
    pub trace: Vec<Query>,
    /// Times, each with the samples that were complete by then.
    pub series: Vec<(u64, u64)>,
    interval: u64,
    next_point: u64,
    bound: u64,
}

impl Measurement {
    pub(super) fn new(load: &Load) -> Self {
        let interval = (load.min_duration / POINTS[0]).max(load.max_duration / POINTS[1]).max(1);
        // Written once, so that no page is faulted in on the clock.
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
