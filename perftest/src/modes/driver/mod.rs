//! Running a test as rounds of iterations, with the sides synchronised before and after each.
//!
//! | Client | | Server |
//! |---|---|---|
//! | | `Round` → | prepares its buffers and posts its receives |
//! | starts the clock | ← `Ready` | |
//! | runs, and stops the clock | the data | answers, or receives and confirms |
//! | | `Ready` → | checks what was put |
//!
//! The warm-up takes several rounds. So does a run with `-V`, which refills its slots between them.

mod loops;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ucp::Result;
use ucs::clock::Clock;
use ucs::error;

use self::loops::{Loops, RoundLoops, Timer};
use crate::ops::waiter::Waiter;
use crate::options::Schedule;

use crate::base::{Meter, Operation, console};
use crate::control::Message;
use crate::ops::payload::Payloads;
use crate::ops::timed::TimedOps;
use crate::options::Parameters;
use crate::report::{Report, TestRun};

const WARM_UP_TIME: Duration = Duration::from_millis(100);
/// A change of rate can make a run of `--duration` overshoot by a part of this.
const LONGEST_TIMED_ROUND: Duration = Duration::from_millis(500);

pub(crate) struct ClientShared<'a> {
    schedule: Schedule,
    report: &'a Report<'a>,
    clock: Clock,
    /// How many times threads have reached the barrier, in all.
    arrivals: AtomicU64,
}

/// One thread's side of a test at one size, ready to run with any [`TimedOps`].
pub(crate) struct Driver<'a> {
    pub parameters: &'a Parameters,
    pub payloads: &'a Payloads,
    pub waiter: Waiter<'a>,
    pub test_run: TestRun,
    pub thread: usize,
    /// The server has `None` here.
    pub shared: Option<&'a ClientShared<'a>>,
}

struct Rounds<'a> {
    loops: &'a mut dyn RoundLoops,
    parameters: &'a Parameters,
    payloads: &'a Payloads,
    next: u64,
}

impl<'a> ClientShared<'a> {
    pub(crate) fn new(schedule: Schedule, report: &'a Report<'a>) -> Self {
        Self { schedule, report, clock: Clock::new(), arrivals: AtomicU64::new(0) }
    }
}

/// The iterations of the next round in a run of `duration`, or 0 at its end. The server must know a
/// round's length beforehand, so that is estimated from the rate so far.
fn timed_round(done: u64, elapsed: Duration, duration: Duration) -> u64 {
    match duration.checked_sub(elapsed) {
        _ if done == 0 => 1,
        None => 0,
        Some(left) => {
            let time = left.min(LONGEST_TIMED_ROUND).min(elapsed);
            ((done as f64 * time.div_duration_f64(elapsed)) as u64).max(1)
        }
    }
}

impl Driver<'_> {
    pub(crate) fn run(self, ops: impl TimedOps) -> Result<()> {
        let Self { parameters, payloads, waiter, test_run, thread, shared } = self;
        let loops = &mut Loops { ops, waiter, buffers: payloads.buffers, payloads, parameters };
        let mut rounds = Rounds { loops, parameters, payloads, next: 1 };
        match shared {
            Some(shared) => rounds.run_client(shared, thread, test_run),
            None => rounds.run_server(thread, &test_run),
        }
    }
}

impl Rounds<'_> {
    fn run_client(
        &mut self,
        shared: &ClientShared<'_>,
        thread: usize,
        test_run: TestRun,
    ) -> Result<()> {
        let ClientShared { schedule, report, ref clock, .. } = *shared;
        let iterations = schedule.iterations(test_run.size);
        self.thread_barrier(shared)?;
        if thread == 0 {
            report.begin(test_run, iterations)?;
        }

        let mut timer = Timer { meter: Meter::new(clock.clone()), interim: None };
        let (start, mut done) = (Instant::now(), 0);
        while done < schedule.warm_up && start.elapsed() < WARM_UP_TIME {
            let doubled = (done + 1).min(schedule.warm_up - done);
            done += self.client_round(doubled, &mut timer)?;
        }

        self.thread_barrier(shared)?;
        let mut timer = Timer { meter: Meter::new(clock.clone()), interim: Some((report, thread)) };
        let (start, wanted, mut done) = (Instant::now(), iterations.unwrap_or(u64::MAX), 0);
        while done < wanted {
            let timed = schedule.duration.map(|it| timed_round(done, start.elapsed(), it));
            match timed.unwrap_or(u64::MAX).min(wanted - done) {
                0 => break,
                count => done += self.client_round(count, &mut timer)?,
            }
        }

        // Show no result until the server has checked the last round.
        if !self.parameters.loopback {
            self.send(&Message::Finished)?;
            self.await_ready()?;
            self.send(&Message::Ready)?;
        }
        Ok(report.finish(thread, timer.meter)?)
    }

    /// Runs up to `wanted` iterations, and returns how many.
    fn client_round(&mut self, wanted: u64, timer: &mut Timer<'_>) -> Result<u64> {
        let (count, has_server) = (wanted.min(self.longest_round()), !self.parameters.loopback);
        if has_server {
            self.send(&Message::Round(count))?;
        }
        let numbers = self.prepare(count, self.parameters.legs() == 2 || !has_server)?;
        if has_server {
            self.await_ready()?;
        }
        timer.meter.resume();
        self.loops.run_client(numbers.clone(), timer)?;
        timer.meter.pause();
        if has_server { self.send(&Message::Ready) } else { self.check_landed(numbers) }?;
        Ok(count)
    }

    /// Waits until all of the client's threads have arrived, or the test has failed.
    fn thread_barrier(&mut self, shared: &ClientShared<'_>) -> Result<()> {
        let place = shared.arrivals.fetch_add(1, Ordering::AcqRel) + 1;
        while shared.arrivals.load(Ordering::Acquire)
            < place.next_multiple_of(self.parameters.threads)
        {
            self.loops.control().watch()?;
            thread::yield_now();
        }
        Ok(())
    }

    fn run_server(&mut self, thread: usize, test_run: &TestRun) -> Result<()> {
        if thread == 0 {
            console::note(format_args!("Serving {test_run}"));
        }
        loop {
            match self.loops.message()? {
                Message::Round(count) => self.server_round(count)?,
                // The endpoint must stay connected until the client has stopped progressing.
                Message::Finished => {
                    return Ok(self.loops.control().exchange(&Message::Ready).map(drop)?);
                }
                _ => return Err(self.loops.control().unexpected_message().into()),
            }
        }
    }

    fn server_round(&mut self, count: u64) -> Result<()> {
        if !(1..=self.longest_round()).contains(&count) {
            return Err(error!(Io, "the client asked for a round of {count} iterations").into());
        }
        let numbers = self.prepare(count, true)?;
        self.send(&Message::Ready)?;
        self.loops.run_server(numbers.clone())?;
        self.await_ready()?;
        self.check_landed(numbers)
    }

    fn longest_round(&self) -> u64 {
        match self.parameters.checked {
            true => self.payloads.buffers.incoming.count(),
            // The margin lets the loops count a window beyond the end without overflow.
            false => u64::MAX / 2 - self.next,
        }
    }

    /// Numbers a round's messages, writes them, and posts the first receives if it `receives`.
    fn prepare(&mut self, count: u64, receives: bool) -> Result<Range<u64>> {
        let numbers = self.next..self.next + count;
        self.next = numbers.end;
        // SAFETY: The last round's operations are over on both sides, and the next round's start
        // only after our `Ready`, or on this thread.
        unsafe { self.payloads.prepare(numbers.clone()) }?;
        if receives {
            self.loops.expect_first(numbers.clone())?;
        }
        Ok(numbers)
    }

    /// Checks the puts and atomics that nobody waited for, once the client has flushed them.
    fn check_landed(&self, numbers: Range<u64>) -> Result<()> {
        let Parameters { test, checked, .. } = *self.parameters;
        if checked && !test.is_awaited() && test.operation != Operation::Get {
            // SAFETY: The round is over.
            unsafe { self.payloads.check_round(numbers) }?;
        }
        Ok(())
    }

    fn send(&mut self, message: &Message) -> Result<()> {
        Ok(self.loops.control().send(message)?)
    }

    fn await_ready(&mut self) -> Result<()> {
        match self.loops.message()? {
            Message::Ready => Ok(()),
            _ => Err(self.loops.control().unexpected_message().into()),
        }
    }
}
