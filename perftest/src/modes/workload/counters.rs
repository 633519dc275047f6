//! A generator's counters, which its thread hands to the main thread once a second.

use std::sync::mpsc::{self, Receiver, Sender};

use super::follower::{Event, StatusSender};
use super::messages::ThreadStatus;
use crate::base::Recorder;

const SECOND: u64 = 1_000_000_000;

/// Two digits keep latencies within 0.4%, in 40 KiB for each subflow.
const DIGITS: u8 = 2;

/// A generator's counts for the present slice of time.
pub(super) struct ThreadCounters<'a> {
    status: &'a StatusSender,
    present: Vec<Counters>,
    /// Empty counters from the main thread, so that the timed thread only has to swap them in.
    spares: (Sender<Vec<Counters>>, Receiver<Vec<Counters>>),
    /// The measured part of the run, and the start of the present slice within it.
    measured: std::ops::Range<u64>,
    start: u64,
}

pub(super) struct Counters {
    subflow: usize,
    completed: u64,
    is_empty: bool,
    latencies: Recorder,
}

pub(super) struct Slice {
    counters: Vec<Counters>,
    seconds: f64,
    owner: Sender<Vec<Counters>>,
}

impl<'a> ThreadCounters<'a> {
    pub(super) fn new(
        status: &'a StatusSender,
        subflows: &[usize],
        measured: std::ops::Range<u64>,
    ) -> Self {
        let (fresh, spares) =
            (|| subflows.iter().copied().map(Counters::new).collect(), mpsc::channel());
        let _ = spares.0.send(fresh());
        Self { status, present: fresh(), spares, start: measured.start, measured }
    }

    pub(super) fn measures(&self, time: u64) -> bool {
        self.measured.contains(&time)
    }

    /// Records `count` operations. The rate counts what completes in the measured time, and the
    /// latencies cover what is due in it. An overload then shows as a lower rate and a longer tail.
    #[inline]
    pub(super) fn record(&mut self, index: usize, [due, now]: [u64; 2], count: u64, legs: u64) {
        let (is_due, is_now) = (self.measures(due), self.measures(now));
        let entry = &mut self.present[index];
        entry.completed += if is_now { count * legs } else { 0 };
        if is_due {
            entry.latencies.record(now.saturating_sub(due) >> (legs - 1), count);
        }
        entry.is_empty &= !(is_due || is_now);
    }

    #[inline]
    pub(super) fn advance(&mut self, now: u64) {
        while self.start < self.measured.end && now >= self.measured.end.min(self.start + SECOND) {
            self.close_slice(self.start + SECOND);
        }
    }

    #[cold]
    pub(super) fn close_slice(&mut self, now: u64) {
        let end = now.clamp(self.start, self.measured.end);
        let seconds = (end - std::mem::replace(&mut self.start, end)) as f64 / 1e9;
        let fresh = |_| self.present.iter().map(|it| Counters::new(it.subflow)).collect();
        let spare = self.spares.1.try_recv().unwrap_or_else(fresh);
        let counters = std::mem::replace(&mut self.present, spare);
        let slice = Slice { counters, seconds, owner: self.spares.0.clone() };
        self.status.send(Event::Slice(self.status.thread_id, slice));
    }
}

impl Counters {
    fn new(subflow: usize) -> Self {
        Self { subflow, completed: 0, is_empty: true, latencies: Recorder::new(DIGITS) }
    }
}

impl Slice {
    pub(super) fn into_statuses(mut self) -> Vec<ThreadStatus> {
        let used = self.counters.iter_mut().filter(|entry| !entry.is_empty).map(|entry| {
            entry.is_empty = true;
            let completed = std::mem::take(&mut entry.completed);
            ThreadStatus::Counters {
                subflow: entry.subflow,
                completed,
                latencies: entry.latencies.take(),
            }
        });
        let statuses = used.chain([ThreadStatus::Slice { seconds: self.seconds }]).collect();
        let _ = self.owner.send(self.counters);
        statuses
    }
}
