//! The engine and the verdict, on a virtual clock.

use std::ops::Range;
use std::time::Duration;

use clap::Parser;

use super::*;
use crate::modes::scenario::results::Run;
use crate::options::arguments::Arguments;

const MICRO: u64 = 1000;
const MILLI: u64 = 1000 * MICRO;

/// A system that serves one sample at a time, in 10 µs. Each poll takes a `tick`.
#[derive(Default)]
struct Model {
    now: u64,
    tick: u64,
    stall: Range<u64>,
    /// A pause of the generator: a poll that starts in this range lasts to its end.
    pause: Range<u64>,
    /// When each sample that is under way will be done.
    queue: VecDeque<u64>,
    complete: u64,
}

impl SystemUnderTest for Model {
    fn restart(&mut self) {}

    fn start(&mut self, count: u64) -> Result<u64> {
        let count = count.min(4 - self.queue.len() as u64);
        for _ in 0..count {
            let done = self.queue.back().map_or(self.now, |&last| last.max(self.now)) + 10 * MICRO;
            self.queue.push_back(if self.stall.contains(&done) { self.stall.end } else { done });
        }
        Ok(count)
    }

    fn poll(&mut self) -> Result<(u64, u64)> {
        self.now =
            if self.pause.contains(&self.now) { self.pause.end } else { self.now + self.tick };
        while self.queue.pop_front_if(|done| *done <= self.now).is_some() {
            self.complete += 1;
        }
        Ok((self.complete, self.now))
    }
}

fn run_on(mut model: Model, flags: &str) -> Run {
    let line = format!("perftest -t tag_lat -O 4 --min-duration 200ms --scenario {flags}");
    let Arguments { flags, scenario, .. } = Arguments::parse_from(line.split(' '));
    let parameters = flags.parameters(flags.test.unwrap(), |_, _| {}).unwrap();
    let settings = scenario.prepare(&flags, &parameters).unwrap().unwrap();
    let (mut measurement, outcome) = run(&mut model, &Load::of(&settings));
    outcome.unwrap();
    measurement.wall_clock = Some(Duration::from_nanos(measurement.elapsed));
    Run::new(settings, measurement)
}

fn stalled(stall: Range<u64>, flags: &str) -> Run {
    run_on(Model { tick: MICRO, stall, ..Model::default() }, flags)
}

fn failures(run: &Run) -> Vec<&str> {
    run.checks.iter().filter(|check| !check.passed).map(|check| check.name).collect()
}

#[test]
fn a_stall_shows_in_every_query_that_was_due_meanwhile() {
    let (flags, stall) = ("server --qps 20k --latency-bound 1ms", 50 * MILLI..70 * MILLI);
    let (smooth, rough) = (stalled(0..0, flags), stalled(stall.clone(), flags));
    let times = |run: &Run| run.measurement.trace.iter().map(|it| it.due).collect::<Vec<_>>();
    assert_eq!(times(&smooth), times(&rough), "the stall moved the schedule");

    let during = rough.measurement.trace.iter().filter(|query| stall.contains(&query.due));
    let waits: Vec<_> = during.map(|query| stall.end - query.due).collect();
    assert!(waits.len() > 350, "a window of 4 must not hide the rest");
    // The k-th longest latency that is reported is no shorter than the k-th longest wait.
    let count = rough.latencies.count();
    for (place, &wait) in (1..).zip(&waits) {
        assert!(rough.latencies.nth(count - place).unwrap() as f64 >= 0.999 * wait as f64);
    }
    assert!(smooth.is_valid() && smooth.latencies.nth(count - 1).unwrap() < 100 * MICRO);
    assert_eq!(failures(&rough), ["latency bound", "early stopping"]);
    assert_eq!(rough.warnings, [""; 0], "the responder's stall is not the generator's");
}

#[test]
fn a_run_under_the_bound_may_still_be_too_short_to_trust() {
    let run = stalled(0..0, "server --qps 1000 --min-queries 100 --latency-bound 1ms");
    assert_eq!((run.measurement.over, failures(&run)), (0, vec!["early stopping"]));
    assert!(run.checks.iter().any(|check| check.advice.contains("--min-queries 459")));
    assert!(stalled(0..0, "server --qps 1000 --min-queries 459 --latency-bound 1ms").is_valid());
}

#[test]
fn a_stream_issues_each_query_when_the_last_is_complete() {
    for (flags, width) in
        [("single-stream", 1), ("multi-stream", 8), ("multi-stream --samples-per-query 3", 3)]
    {
        let run = stalled(0..0, flags);
        let Measurement { trace, queries, samples, .. } = &run.measurement;
        assert!(trace.windows(2).all(|pair| pair[1].due == pair[0].complete));
        assert_eq!((*samples, run.latencies.nth(0)), (width * queries, Some(width * 10 * MICRO)));
        assert!(run.is_valid());
    }
    let slow = stalled(0..0, "single-stream --latency-bound 9us");
    assert_eq!(failures(&slow), ["latency bound", "early stopping"]);
}

#[test]
fn offline_is_one_query_whose_size_is_given_or_grows() {
    let run = stalled(0..0, "offline --qps 50k");
    assert_eq!((run.measurement.queries, run.measurement.samples), (1, 11_000));
    assert_eq!(failures(&run), ["minimum duration"]);
    assert!(run.checks[0].advice.contains("--qps 100000"), "{}", run.checks[0].advice);
    let run = stalled(0..0, "offline");
    assert!(run.is_valid() && (20_000..20_010).contains(&run.measurement.samples));
}

#[test]
fn the_maximum_duration_ends_an_overload_and_a_hang() {
    let run = stalled(0..0, "server --qps 1e9 --latency-bound 1s --max-duration 300ms");
    assert!(run.measurement.elapsed < 301 * MILLI && failures(&run).contains(&"completion"));
    let hung = Model { tick: MILLI, stall: 0..u64::MAX, ..Model::default() };
    let run = run_on(hung, "single-stream --max-duration 1s");
    assert_eq!((run.measurement.unfinished, run.is_valid()), (1, false));
    let probe = stalled(0..0, "server --mode find-peak --qps 200k --latency-bound 1ms");
    assert!(probe.measurement.elapsed < 20 * MILLI && !probe.is_valid());
}

#[test]
fn a_slow_generator_and_a_drifting_clock_are_warned_of() {
    let slow = Model { tick: 200 * MICRO, ..Model::default() };
    let Run { settings, mut measurement, warnings, .. } =
        run_on(slow, "server --qps 5k --latency-bound 1ms");
    assert!(matches!(&warnings[..], [warning] if warning.contains("generator")), "{warnings:?}");
    measurement.wall_clock = measurement.wall_clock.map(|time| time.mul_f64(1.002));
    let warnings = Run::new(settings, measurement).warnings;
    assert!(matches!(&warnings[..], [warning] if warning.contains("clock")), "{warnings:?}");
}

#[test]
fn one_long_pause_of_the_generator_is_warned_of_though_it_fills_the_window() {
    let paused = Model { tick: MICRO, pause: 50 * MILLI..70 * MILLI, ..Model::default() };
    let Run { warnings, .. } = run_on(paused, "server --qps 20k --latency-bound 1ms");
    assert!(matches!(&warnings[..], [warning] if warning.contains("generator")), "{warnings:?}");
}
