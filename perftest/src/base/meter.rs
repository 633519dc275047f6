//! Timing a run, at the cost of one counter reading for each iteration.

use ucs::clock::Clock;

use super::distribution::{Distribution, Recorder};

/// A lap of fewer ticks than this is counted by one increment. A longer lap can afford the few
/// nanoseconds that the histogram takes.
const SHORT_LAP: usize = 4096;

/// A stopwatch that counts laps. It starts paused.
pub(crate) struct Meter {
    clock: Clock,
    /// The clock's ticks at the last lap, pause or resumption.
    last: u64,
    /// The tick at which the next interim reading is due.
    due: u64,
    /// The tick at which the meter would have started, had it never been paused.
    origin: u64,
    /// The count of each length of short lap that has not been added to `laps` yet.
    short_laps: Box<[u64; SHORT_LAP]>,
    laps: Recorder,
    previous: Interval,
    seconds_per_tick: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Interval {
    pub iterations: u64,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    /// The interval since the previous reading.
    pub recent: Interval,
    pub overall: Interval,
}

impl Meter {
    pub(crate) fn new(clock: Clock) -> Self {
        let (now, seconds_per_tick) = (clock.now().0, clock.nanos_per_tick() / 1e9);
        let (short_laps, laps) = (Box::new([0; SHORT_LAP]), Recorder::new(3));
        let previous = Interval::default();
        let mut meter = Self {
            clock,
            last: now,
            due: now,
            origin: now,
            short_laps,
            laps,
            previous,
            seconds_per_tick,
        };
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
        self.record(now.saturating_sub(self.last));
        self.last = now;
        now >= self.due
    }

    pub(crate) fn pause(&mut self) {
        self.last = self.clock.now().0;
    }

    /// Takes a reading, as of the last lap or pause.
    pub(crate) fn read(&mut self) -> Reading {
        let seconds = |ticks: u64| ticks as f64 * self.seconds_per_tick;
        let overall = Interval {
            iterations: self.iterations(),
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
        self.short_laps.iter().sum::<u64>() + self.laps.count()
    }

    /// The times of all iterations so far.
    pub(crate) fn laps(&mut self) -> Laps {
        for (ticks, count) in (0..).zip(self.short_laps.iter_mut()).filter(|it| *it.1 > 0) {
            self.laps.record(ticks, std::mem::take(count));
        }
        Laps { ticks: self.laps.snapshot(), seconds_per_tick: self.seconds_per_tick }
    }

    #[inline(always)]
    fn record(&mut self, ticks: u64) {
        match self.short_laps.get_mut(ticks as usize) {
            Some(count) => *count += 1,
            None => self.record_long(ticks),
        }
    }

    #[inline(never)]
    fn record_long(&mut self, ticks: u64) {
        self.laps.record(ticks, 1);
    }

    /// Schedules the next interim reading for a second after the last lap.
    pub(crate) fn postpone(&mut self) {
        self.due = self.last + self.seconds_per_tick.recip() as u64;
    }
}

/// The times of a run's iterations, to three significant digits.
pub(crate) struct Laps {
    ticks: Distribution,
    seconds_per_tick: f64,
}

impl Laps {
    /// The seconds at ⌊(count − 1) · rank / 100⌋ in sorted order, which is UCX's definition.
    pub(crate) fn percentile(&self, rank: f64) -> f64 {
        let position = (self.ticks.count().saturating_sub(1) as f64 * rank / 100.0) as u64;
        self.ticks.nth(position).unwrap_or(0) as f64 * self.seconds_per_tick
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.ticks.merge(&other.ticks);
    }
}

#[cfg(test)]
mod tests {
    use std::thread::sleep;
    use std::time::{Duration, Instant};

    use super::*;

    fn laps(ticks: impl IntoIterator<Item = u64>) -> Laps {
        let mut meter = Meter::new(Clock::new());
        ticks.into_iter().for_each(|ticks| meter.record(ticks));
        Laps { seconds_per_tick: 1.0, ..meter.laps() }
    }

    #[test]
    fn percentiles_match_the_sorted_values() {
        let squares = laps((0..1000).rev().map(|index| index * index));
        for (rank, position) in [(0.0, 0), (5.0, 49), (50.0, 499), (99.9, 998), (100.0, 999)] {
            let (found, exact) = (squares.percentile(rank), f64::from(position * position));
            assert!((found - exact).abs() <= exact / 1000.0, "{rank}: {found} for {exact}");
        }
    }

    #[test]
    fn every_lap_counts_however_long_the_run_and_after_a_merge() {
        let long = laps((0..100_000).map(|index| if index < 60_000 { 900 } else { 10 }));
        assert_eq!(long.percentile(50.0), 900.0);
        let mut first = laps([1, 2, 1 << 20]);
        first.merge(&laps([3, 1 << 20]));
        assert_eq!((first.ticks.count(), first.percentile(50.0)), (5, 3.0));
    }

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
