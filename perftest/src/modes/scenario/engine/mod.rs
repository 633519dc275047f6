//! Issuing queries, and timing each from when it was due. Times are nanoseconds since the start.

mod measurement;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::SystemTime;

use ucp::Result;

pub(super) use self::measurement::{Measurement, Query};
use super::schedule::Schedule;
use crate::options::{Mode, Scenario, Settings};

/// How long outstanding queries may take to complete after the maximum duration.
const DRAIN: u64 = 5_000_000_000;

/// The system that answers queries, in MLPerf's term. Samples complete in order.
pub(super) trait SystemUnderTest {
    /// Resets the clock and the count of samples to zero. No sample may be outstanding.
    fn restart(&mut self);

    /// Starts as many of `count` more samples as it has room for, and returns how many.
    fn start(&mut self, count: u64) -> Result<u64>;

    /// Progresses, and returns the samples that are complete and the time.
    fn poll(&mut self) -> Result<(u64, u64)>;
}

#[derive(Clone, Copy)]
pub(super) struct Load {
    rule: Rule,
    /// The samples in a query.
    width: u64,
    /// The run ends once it has lasted `min_duration` and issued `min_samples`.
    min_duration: u64,
    min_samples: u64,
    /// The run issues at most `max_samples`, and none after `max_duration`.
    max_samples: u64,
    max_duration: u64,
    bound: u64,
    /// The run stops early when more queries than this are over the bound.
    max_over: u64,
    /// The most queries that are under way at once.
    window: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Rule {
    /// Each query is due when the previous one completes.
    InTurn,
    /// Queries are due on a Poisson schedule.
    Scheduled { per_second: f64, seed: u64 },
    /// A single query is due at the start, and grows until the run has enough samples.
    Once,
}

struct Engine<'a> {
    load: &'a Load,
    schedule: Option<Schedule>,
    open: VecDeque<Query>,
    /// `issued` counts the samples of all queries so far, and `started` those that were posted.
    issued: u64,
    started: u64,
    /// Whether queries are late because the window is full, and not because of the generator.
    is_blocked: bool,
    /// The last time that the schedule was checked while the window had room. Lateness up to this
    /// time is the generator's own.
    last_checked: u64,
    measurement: Measurement,
}

impl Load {
    pub(super) fn of(settings: &Settings) -> Self {
        let Settings {
            scenario,
            qps,
            min_duration,
            min_queries,
            samples_per_query: width,
            spec,
            ..
        } = *settings;
        let expected = qps.unwrap_or(0.0) * min_duration.as_secs_f64();
        let load = Self {
            rule: match (scenario, qps) {
                (Scenario::Server, Some(per_second)) => {
                    Rule::Scheduled { per_second, seed: spec.seed }
                }
                (Scenario::Offline, _) => Rule::Once,
                _ => Rule::InTurn,
            },
            width,
            min_duration: min_duration.as_nanos() as u64,
            min_samples: min_queries.saturating_mul(width),
            max_samples: u64::MAX,
            max_duration: settings.max_duration.as_nanos() as u64,
            bound: settings.latency_bound.map_or(u64::MAX, |bound| bound.as_nanos() as u64),
            max_over: u64::MAX,
            window: spec.window as usize,
        };
        match settings.mode {
            Mode::Accuracy => load.exactly(spec.library),
            Mode::FindPeak => {
                // Allow twice the percentile's slow queries, so that no valid run is cut.
                let share = 2.0 - settings.percentile / 50.0;
                Self { max_over: (share * expected.max(min_queries as f64)) as u64 + 10, ..load }
            }
            _ if scenario == Scenario::Offline && qps.is_some() => {
                load.exactly(((1.1 * expected).round() as u64).max(min_queries))
            }
            _ => load,
        }
    }

    pub(super) fn all_at_once(samples: u64, settings: &Settings) -> Self {
        Self { rule: Rule::Once, ..Self::of(settings) }.exactly(samples)
    }

    fn exactly(self, samples: u64) -> Self {
        Self { min_duration: 0, min_samples: samples, max_samples: samples, ..self }
    }
}

/// Runs `load`, and returns what was measured even if the system fails.
pub(super) fn run(system: &mut impl SystemUnderTest, load: &Load) -> (Measurement, Result<()>) {
    let schedule = match load.rule {
        Rule::Scheduled { per_second, seed } => Some(Schedule::new(per_second, seed)),
        _ => None,
    };
    let (open, measurement) = (VecDeque::with_capacity(load.window), Measurement::new(load));
    let mut engine = Engine {
        load,
        schedule,
        open,
        issued: 0,
        started: 0,
        is_blocked: false,
        last_checked: 0,
        measurement,
    };
    let wall_clock = SystemTime::now();
    system.restart();
    let outcome = engine.run_until_done(system);
    let Engine { mut measurement, open, .. } = engine;
    measurement.end(&open, wall_clock.elapsed().ok());
    (measurement, outcome)
}

impl Engine<'_> {
    fn run_until_done(&mut self, system: &mut impl SystemUnderTest) -> Result<()> {
        let (mut now, mut stopped) = (0, None);
        loop {
            if stopped.is_none() && !self.issue(now) {
                stopped = Some(now);
            }
            if self.started < self.issued {
                self.started += system.start(self.issued - self.started)?;
            } else if let Some(schedule) = &mut self.schedule {
                schedule.extend();
            }
            let complete;
            (complete, now) = system.poll()?;
            self.measurement.advance(now, complete);
            // An offline run's single query is not complete while it may still grow.
            let is_growing = self.load.rule == Rule::Once && stopped.is_none();
            while let Some(query) = self.open.pop_front_if(|it| it.end <= complete && !is_growing) {
                self.measurement.record(Query { complete: now, ..query });
            }
            match stopped {
                Some(_) if self.open.is_empty() => return Ok(()),
                Some(time) if now > time.max(self.load.max_duration) + DRAIN => return Ok(()),
                _ => {}
            }
        }
    }

    /// Issues what is due, and says whether there is more to come.
    #[inline]
    fn issue(&mut self, now: u64) -> bool {
        let load = self.load;
        if now >= load.max_duration || self.measurement.over > load.max_over {
            (self.measurement.is_cut_off, self.measurement.has_too_many_slow) =
                (true, now < load.max_duration);
            return false;
        }
        if load.rule == Rule::Once {
            self.issued = (self.started + load.window as u64).min(load.max_samples);
            self.open.clear();
            self.open.push_back(Query { end: self.issued, ..Query::default() });
            return !self.has_enough(now);
        }
        self.last_checked = if self.is_blocked { self.last_checked } else { now };
        loop {
            let (due, room) = match &self.schedule {
                Some(schedule) => (schedule.peek(), load.window),
                None => (now, 1),
            };
            if due > now || self.open.len() == room {
                self.is_blocked = due <= now;
                return true;
            }
            if self.schedule.as_mut().map(Schedule::take).is_some() {
                self.measurement.lag.record(self.last_checked.saturating_sub(due), 1);
            }
            self.issued = (self.issued + load.width).min(load.max_samples);
            self.open.push_back(Query { due, issued: now, complete: 0, end: self.issued });
            self.measurement.last_due = due;
            if self.has_enough(due) {
                return false;
            }
        }
    }

    fn has_enough(&self, time: u64) -> bool {
        time >= self.load.min_duration && self.issued >= self.load.min_samples
    }
}
