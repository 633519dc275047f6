//! The course of a run: rounds of iterations, with the sides in step before and after each.
//!
//! | Client | | Server |
//! |---|---|---|
//! | | `Round` → | prepares its buffers and posts its receives |
//! | starts the clock | ← `Ready` | |
//! | runs, and stops the clock | the link | answers, or receives and confirms |
//! | | `Ready` → | checks what was put |
//!
//! The warm-up is several rounds. So is a run with `-V`, whose slots are filled between rounds.

mod loops;
mod waiter;

use std::ops::Range;
use std::time::{Duration, Instant};

use ucp::Result;
use ucs::clock::Clock;
use ucs::error;

use self::loops::Timer;
pub(crate) use self::waiter::Waiter;
use crate::catalog::{Operation, Pattern};
use crate::console;
use crate::control::Message;
use crate::link::Link;
use crate::meter::Meter;
use crate::parameters::{Parameters, Side};
use crate::payload::Buffers;
use crate::report::{self, Report, Route, Style};

const WARM_UP_TIME: Duration = Duration::from_millis(100);

/// How long the client runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub warm_up: u64,
    pub iterations: u64,
}

/// What a side does with a link.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    Lead(Schedule, Style),
    Follow,
}

/// One side of a test, ready to run over any link.
pub(crate) struct Driver<'a> {
    pub parameters: &'a Parameters,
    pub buffers: Buffers,
    pub waiter: Waiter<'a>,
    pub part: Part,
}

/// The driver with its link. `CHECKED` is `-V`, so that the loops without it hold no trace of it.
struct Run<'a, L, const CHECKED: bool> {
    link: L,
    waiter: Waiter<'a>,
    buffers: Buffers,
    parameters: &'a Parameters,
    side: Side,
    /// The number of the next round's first message.
    next: u64,
}

impl<'a> Driver<'a> {
    pub(crate) fn run(self, link: impl Link, route: &Route) -> Result<()> {
        match self.parameters.checked {
            true => self.run_as::<_, true>(link, route),
            false => self.run_as::<_, false>(link, route),
        }
    }

    fn run_as<L: Link, const CHECKED: bool>(self, link: L, route: &Route) -> Result<()> {
        let Self { parameters, buffers, waiter, part } = self;
        let side = waiter.control.side();
        let mut run = Run::<'a, L, CHECKED> { link, waiter, buffers, parameters, side, next: 1 };
        match part {
            Part::Lead(schedule, style) => run.lead(schedule, &Report { parameters, route, style }),
            Part::Follow => {
                console::note(format_args!("Serving {}", report::summary(parameters, route)));
                run.follow()
            }
        }
    }
}

impl<L: Link, const CHECKED: bool> Run<'_, L, CHECKED> {
    fn lead(&mut self, schedule: Schedule, report: &Report<'_>) -> Result<()> {
        report.print_heading()?;
        let clock = Clock::new();

        let mut timer = Timer { meter: Meter::new(clock.clone()), interim: None };
        let (start, mut done) = (Instant::now(), 0);
        while done < schedule.warm_up && start.elapsed() < WARM_UP_TIME {
            let doubled = (done + 1).min(schedule.warm_up - done);
            done += self.lead_round(doubled, &mut timer)?;
        }

        let interim = (!report.style.final_only).then_some(report);
        let mut timer = Timer { meter: Meter::new(clock), interim };
        let mut left = schedule.iterations;
        while left > 0 {
            left -= self.lead_round(left, &mut timer)?;
        }

        // No result is shown until the server has had its say on the last round.
        self.waiter.control.send(&Message::Finished)?;
        self.await_ready()?;
        self.waiter.control.send(&Message::Ready)?;
        Ok(report.print_row(timer.meter.read(report.style.rank), true)?)
    }

    /// Runs up to `wanted` iterations, and returns how many.
    fn lead_round(&mut self, wanted: u64, timer: &mut Timer<'_>) -> Result<u64> {
        let count = wanted.min(self.longest_round());
        self.waiter.control.send(&Message::Round(count))?;
        let numbers = self.prepare(count)?;
        self.await_ready()?;
        timer.meter.resume();
        match self.parameters.test.pattern {
            Pattern::PingPong => self.ping(numbers, timer)?,
            Pattern::RoundTrip | Pattern::OneWay => self.stream(numbers, timer)?,
        }
        timer.meter.pause();
        self.waiter.control.send(&Message::Ready)?;
        Ok(count)
    }

    fn follow(&mut self) -> Result<()> {
        loop {
            match self.waiter.message(&mut self.link)? {
                Message::Round(count) => self.follow_round(count)?,
                // The link must stay up until the client has stopped progressing it.
                Message::Finished => {
                    return Ok(self.waiter.control.exchange(&Message::Ready).map(drop)?);
                }
                _ => return Err(self.waiter.control.out_of_turn().into()),
            }
        }
    }

    fn follow_round(&mut self, count: u64) -> Result<()> {
        if !(1..=self.longest_round()).contains(&count) {
            return Err(error!(Io, "the client asked for a round of {count} iterations").into());
        }
        let mut numbers = self.prepare(count)?;
        self.waiter.control.send(&Message::Ready)?;
        let test = self.parameters.test;
        match (test.pattern, test.operation) {
            (Pattern::PingPong, _) => self.pong(numbers)?,
            (_, Operation::Get) => {}
            // A put's target learns of it only from the client, which has flushed.
            (_, Operation::Put) if CHECKED => {
                return self.await_ready().and_then(|()| numbers.try_for_each(|n| self.check(n)));
            }
            (_, Operation::Put) => {}
            (_, Operation::ActiveMessage | Operation::Tag) => self.sink(numbers)?,
        }
        self.await_ready()
    }

    fn longest_round(&self) -> u64 {
        // The margin lets the loops count a window beyond the end without overflow.
        if CHECKED { self.buffers.incoming.count() } else { u64::MAX / 2 - self.next }
    }

    /// Numbers a round's messages, writes them, and posts the first receives.
    fn prepare(&mut self, count: u64) -> Result<Range<u64>> {
        let numbers = self.next..self.next + count;
        self.next = numbers.end;
        let Parameters { test, corrupt, .. } = *self.parameters;
        let Buffers { outgoing, incoming } = self.buffers;
        if CHECKED {
            // SAFETY: The last round's operations are over on both sides, and the next round's
            // start only after our `Ready`, or on this thread.
            unsafe {
                outgoing.fill(numbers.clone(), self.side, corrupt[self.side as usize]);
                incoming.poison(numbers.clone(), self.side.other());
            }
        } else {
            outgoing.mark(numbers.start);
        }
        if test.pattern == Pattern::PingPong || self.side == Side::Server {
            let depth = self.receive_depth() as usize;
            numbers.clone().take(depth).try_for_each(|number| self.link.expect(number))?;
        }
        Ok(numbers)
    }

    fn await_ready(&mut self) -> Result<()> {
        match self.waiter.message(&mut self.link)? {
            Message::Ready => Ok(()),
            _ => Err(self.waiter.control.out_of_turn().into()),
        }
    }
}
