//! Timing a run, at the cost of one counter reading for each iteration.

use ucs::clock::Clock;

use crate::base::histogram::Histogram;

/// A stopwatch that counts laps. It starts paused.
pub(crate) struct Meter {
    clock: Clock,
    /// The counter at the last lap, pause or resumption.
    last: u64,
    /// The counter at which the next interim reading is due.
    due: u64,
    /// The counter, less the time for which the meter has run.
    origin: u64,
    laps: Histogram,
    previous: Interval,
    seconds_per_tick: f64,
}

/// A stretch of a run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Interval {
    pub iterations: u64,
    pub seconds: f64,
}

/// What the meter shows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    /// Since the previous reading.
    pub recent: Interval,
    pub overall: Interval,
}

impl Meter {
    pub(crate) fn new(clock: Clock) -> Self {
        let (now, seconds_per_tick) = (clock.now().0, clock.nanos_per_tick() / 1e9);
        let (laps, previous) = (Histogram::new(), Interval::default());
        let mut meter =
            Self { clock, last: now, due: now, origin: now, laps, previous, seconds_per_tick };
        meter.postpone();
        meter
    }

    pub(crate) fn resume(&mut self) {
        let now = self.clock.now().0;
        self.origin += now.saturating_sub(self.last);
        self.last = now;
    }

    /// Ends an iteration, and says whether a second has passed since the last reading.
    #[inline(always)]
    pub(crate) fn lap(&mut self) -> bool {
        let now = self.clock.now().0;
        self.laps.record(now.saturating_sub(self.last));
        self.last = now;
        now >= self.due
    }

    pub(crate) fn pause(&mut self) {
        self.last = self.clock.now().0;
    }

    /// The state at the last lap or pause.
    pub(crate) fn read(&mut self) -> Reading {
        let seconds = |ticks: u64| ticks as f64 * self.seconds_per_tick;
        let overall = Interval {
            iterations: self.laps.count(),
            seconds: seconds(self.last.saturating_sub(self.origin)),
        };
        let recent = match overall.iterations - self.previous.iterations {
            0 => overall,
            iterations => Interval { iterations, seconds: overall.seconds - self.previous.seconds },
        };
        self.previous = overall;
        self.postpone();
        Reading { recent, overall }
    }

    pub(crate) fn iterations(&self) -> u64 {
        self.laps.count()
    }

    /// Seconds for one iteration, at `rank` among all so far.
    pub(crate) fn percentile(&self, rank: f64) -> f64 {
        self.laps.percentile(rank) as f64 * self.seconds_per_tick
    }

    /// Has [`Self::percentile`] take in the laps of `other` too.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.laps.merge(&other.laps);
    }

    /// Lets the reading that is due go by.
    pub(crate) fn postpone(&mut self) {
        self.due = self.last + self.seconds_per_tick.recip() as u64;
    }
}

#[cfg(test)]
mod tests {
    use std::thread::sleep;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn time_after_the_last_lap_counts_and_pauses_do_not() {
        let nap = Duration::from_millis(30);
        let mut meter = Meter::new(Clock::new());
        sleep(nap);
        let start = Instant::now();
        meter.resume();
        meter.lap();
        assert_eq!(meter.read().recent.iterations, 1);
        meter.lap();
        meter.lap();
        sleep(nap);
        meter.pause();
        let running = start.elapsed().as_secs_f64();
        sleep(nap);

        let Reading { recent, overall, .. } = meter.read();
        assert_eq!((recent.iterations, overall.iterations), (2, 3));
        assert!((0.029..running * 1.01).contains(&overall.seconds), "{overall:?} in {running}");
    }
}
