//! The timed loops. Each is compiled for one [`TimedOps`], and makes no allocation or system call.

use std::ops::Range;

use ucp::Result;

use crate::base::{Layer, Meter, Operation, Pattern};
use crate::control::{Control, Message};
use crate::ops::payload::{Buffers, Payloads};
use crate::ops::timed::{PING_PONG_DEPTH, TimedOps};
use crate::ops::waiter::Waiter;
use crate::options::Parameters;
use crate::report::Report;

/// The loops behind a trait object, so that the code between rounds is compiled only once.
pub(super) trait RoundLoops {
    fn expect_first(&mut self, numbers: Range<u64>) -> Result<()>;

    fn run_client(&mut self, numbers: Range<u64>, timer: &mut Timer<'_>) -> Result<()>;

    fn run_server(&mut self, numbers: Range<u64>) -> Result<()>;

    fn message(&mut self) -> Result<Message>;

    fn control(&mut self) -> &mut Control;
}

pub(super) struct Loops<'a, L> {
    pub ops: L,
    pub waiter: Waiter<'a>,
    /// A copy of `payloads.buffers`, which saves a load in the loops.
    pub buffers: Buffers,
    pub payloads: &'a Payloads,
    pub parameters: &'a Parameters,
}

/// The client's meter, and the report and thread that its interim readings are for.
pub(super) struct Timer<'a> {
    pub meter: Meter,
    pub interim: Option<(&'a Report<'a>, usize)>,
}

impl<L: TimedOps> RoundLoops for Loops<'_, L> {
    fn expect_first(&mut self, numbers: Range<u64>) -> Result<()> {
        numbers.take(self.receive_depth() as usize).try_for_each(|it| self.ops.expect(it))
    }

    fn run_client(&mut self, numbers: Range<u64>, timer: &mut Timer<'_>) -> Result<()> {
        match self.parameters.test.pattern {
            _ if !L::PLAIN && self.parameters.loopback => self.loopback(numbers, timer),
            Pattern::PingPong => self.ping(numbers, timer),
            Pattern::RoundTrip | Pattern::OneWay => self.source(numbers, timer),
        }
    }

    fn run_server(&mut self, numbers: Range<u64>) -> Result<()> {
        match self.parameters.test.pattern {
            Pattern::PingPong => self.pong(numbers),
            _ if self.parameters.test.is_one_sided() => Ok(()),
            _ => self.sink(numbers),
        }
    }

    fn message(&mut self) -> Result<Message> {
        self.waiter.message(&mut self.ops)
    }

    fn control(&mut self) -> &mut Control {
        self.waiter.control
    }
}

impl<L: TimedOps> Loops<'_, L> {
    /// The client's half of a ping-pong. Only the send lies between an arrival and the answer to
    /// it: the clock is read and the next receive is posted while the message is on its way.
    #[inline(never)]
    fn ping(&mut self, numbers: Range<u64>, timer: &mut Timer<'_>) -> Result<()> {
        self.ops.start(numbers.start, &mut self.waiter)?;
        for number in numbers.clone() {
            self.reuse_buffer(number)?;
            self.await_arrival(number)?;
            if number + 1 < numbers.end {
                self.ops.start(number + 1, &mut self.waiter)?;
            }
            timer.lap(self.waiter.control)?;
            self.expect(number + PING_PONG_DEPTH, &numbers)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn pong(&mut self, numbers: Range<u64>) -> Result<()> {
        for number in numbers.clone() {
            self.await_arrival(number)?;
            self.ops.start(number, &mut self.waiter)?;

            self.expect(number + PING_PONG_DEPTH, &numbers)?;
            self.reuse_buffer(number)?;
        }
        Ok(())
    }

    /// The client's half of a one-way test. It ends when the server has all of the data.
    #[inline(never)]
    fn source(&mut self, numbers: Range<u64>, timer: &mut Timer<'_>) -> Result<()> {
        self.run_window(
            &numbers,
            timer,
            #[inline(always)]
            |loops, number| loops.await_completion(number),
        )?;
        self.ops.await_confirmation(numbers.end, &mut self.waiter)
    }

    /// The server's half of a one-way test of messages.
    #[inline(never)]
    fn sink(&mut self, numbers: Range<u64>) -> Result<()> {
        let depth = self.receive_depth();
        for number in numbers.clone() {
            self.await_arrival(number)?;
            self.expect(number + depth, &numbers)?;
        }
        self.ops.confirm(numbers.end, &mut self.waiter)
    }

    /// Both halves of any test, on a connection to itself. An iteration is one operation.
    #[inline(never)]
    fn loopback(&mut self, numbers: Range<u64>, timer: &mut Timer<'_>) -> Result<()> {
        let (test, depth) = (self.parameters.test, self.receive_depth());
        let (is_awaited, is_ping_pong) = (test.is_awaited(), test.pattern == Pattern::PingPong);
        self.run_window(&numbers, timer, |loops, number| {
            if is_ping_pong { loops.reuse_buffer(number) } else { loops.await_completion(number) }?;
            if is_awaited {
                loops.await_arrival(number)?;
                loops.expect(number + depth, &numbers)?;
            }
            Ok(())
        })?;
        // The messages have all arrived, but a transport must not be left with an unread ack.
        if test.is_one_sided() || test.layer == Layer::Transport {
            self.ops.confirm(numbers.end, &mut self.waiter)?;
            self.ops.await_confirmation(numbers.end, &mut self.waiter)?;
        }
        Ok(())
    }

    /// Starts each operation, and has `finish` wait for each as it leaves the window.
    #[inline(always)]
    fn run_window(
        &mut self,
        numbers: &Range<u64>,
        timer: &mut Timer<'_>,
        finish: impl Fn(&mut Self, u64) -> Result<()>,
    ) -> Result<()> {
        let (window, Range { start, end }) = (self.parameters.window, numbers.clone());
        for number in start..end {
            self.ops.start(number, &mut self.waiter)?;
            if number + 1 - start >= window {
                finish(self, number + 1 - window)?;
            }
            timer.lap(self.waiter.control)?;
        }
        for number in (end + 1).saturating_sub(window).max(start)..end {
            finish(self, number)?;
        }
        Ok(())
    }

    fn receive_depth(&self) -> u64 {
        match self.parameters.test.pattern {
            Pattern::PingPong => PING_PONG_DEPTH,
            Pattern::RoundTrip | Pattern::OneWay => self.parameters.window,
        }
    }

    #[inline(always)]
    fn expect(&mut self, number: u64, round: &Range<u64>) -> Result<()> {
        if number < round.end { self.ops.expect(number) } else { Ok(()) }
    }

    #[inline(always)]
    fn await_arrival(&mut self, number: u64) -> Result<()> {
        self.waiter.arrival(&mut self.ops, number)?;
        // SAFETY: The message has arrived, and a checked round has a slot for each one.
        if self.is_checked() { Ok(unsafe { self.payloads.check(number) }?) } else { Ok(()) }
    }

    #[inline(always)]
    fn await_completion(&mut self, number: u64) -> Result<()> {
        self.waiter.until(
            &mut self.ops,
            #[inline(always)]
            |ops| ops.is_complete(number),
        )?;
        if self.is_checked() { self.check_answer(number) } else { Ok(()) }
    }

    /// Waits until a ping-pong's message has left its buffer, and makes the next one there.
    #[inline(always)]
    fn reuse_buffer(&mut self, number: u64) -> Result<()> {
        self.await_completion(number)?;
        if L::PUTS && L::PLAIN {
            self.buffers.outgoing.mark(number + 1);
        } else if L::PUTS && !self.is_checked() {
            self.payloads.mark(number + 1)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn is_checked(&self) -> bool {
        !L::PLAIN && self.parameters.checked
    }

    /// Checks the data of a completed get, or the value that an atomic operation fetched.
    fn check_answer(&self, number: u64) -> Result<()> {
        if let Some(word) = self.ops.fetched(number) {
            self.payloads.check_fetched(word, number)?;
        } else if self.parameters.test.operation == Operation::Get {
            // SAFETY: The data has arrived, and a checked round has a slot for each message.
            unsafe { self.payloads.check(number) }?;
        }
        Ok(())
    }
}

impl Timer<'_> {
    #[inline(always)]
    fn lap(&mut self, control: &mut Control) -> Result<()> {
        if self.meter.lap() { self.every_second(control) } else { Ok(()) }
    }

    /// Prints an interim row, and checks that the server lives. A client that puts into mapped
    /// memory never waits, and so would not notice the server's exit anywhere else.
    #[cold]
    fn every_second(&mut self, control: &mut Control) -> Result<()> {
        control.watch()?;
        self.meter.postpone();
        let Some((report, thread)) = self.interim else { return Ok(()) };
        Ok(report.interim(thread, &mut self.meter)?)
    }
}
