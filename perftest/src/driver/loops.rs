//! The timed loops. Each is compiled for one link, and neither allocates nor calls the system.

use std::ops::Range;

use ucp::Result;

use super::Run;
use crate::catalog::{Operation, Pattern};
use crate::control::Control;
use crate::link::{Link, PING_PONG_DEPTH};
use crate::meter::Meter;
use crate::report::Report;

/// The client's meter, and where its interim readings go.
pub(super) struct Timer<'a> {
    pub meter: Meter,
    pub interim: Option<&'a Report<'a>>,
}

impl<L: Link, const CHECKED: bool> Run<'_, L, CHECKED> {
    /// The client's half of a ping-pong. Only the send lies between an arrival and the answer to
    /// it: the clock is read and the next receive is posted while the message is on its way.
    #[inline(never)]
    pub(super) fn ping(&mut self, numbers: Range<u64>, timer: &mut Timer<'_>) -> Result<()> {
        self.link.start(numbers.start, &mut self.waiter)?;
        for number in numbers.clone() {
            self.reuse_buffer(number)?;
            self.await_arrival(number)?;
            if number + 1 < numbers.end {
                self.link.start(number + 1, &mut self.waiter)?;
            }
            timer.lap(self.waiter.control)?;
            self.expect(number + PING_PONG_DEPTH, &numbers)?;
        }
        Ok(())
    }

    /// The server's half of a ping-pong.
    #[inline(never)]
    pub(super) fn pong(&mut self, numbers: Range<u64>) -> Result<()> {
        for number in numbers.clone() {
            self.await_arrival(number)?;
            self.link.start(number, &mut self.waiter)?;

            self.expect(number + PING_PONG_DEPTH, &numbers)?;
            self.reuse_buffer(number)?;
        }
        Ok(())
    }

    /// The client's half of a one-way test. It ends when the server has all of the data.
    #[inline(never)]
    pub(super) fn stream(&mut self, numbers: Range<u64>, timer: &mut Timer<'_>) -> Result<()> {
        let window = self.parameters.window;
        for number in numbers.clone() {
            self.link.start(number, &mut self.waiter)?;
            if number + 1 - numbers.start >= window {
                self.await_completion(number + 1 - window)?;
            }
            timer.lap(self.waiter.control)?;
        }
        for number in (numbers.end + 1).saturating_sub(window).max(numbers.start)..numbers.end {
            self.await_completion(number)?;
        }
        self.link.await_confirmation(numbers.end, &mut self.waiter)
    }

    /// The server's half of a one-way test of messages.
    #[inline(never)]
    pub(super) fn sink(&mut self, numbers: Range<u64>) -> Result<()> {
        let depth = self.receive_depth();
        for number in numbers.clone() {
            self.await_arrival(number)?;
            self.expect(number + depth, &numbers)?;
        }
        self.link.confirm(numbers.end, &mut self.waiter)
    }

    /// The number of receives that are kept posted.
    pub(super) fn receive_depth(&self) -> u64 {
        match self.parameters.test.pattern {
            Pattern::PingPong => PING_PONG_DEPTH,
            Pattern::RoundTrip | Pattern::OneWay => self.parameters.window,
        }
    }

    #[inline(always)]
    fn expect(&mut self, number: u64, round: &Range<u64>) -> Result<()> {
        if number < round.end { self.link.expect(number) } else { Ok(()) }
    }

    #[inline(always)]
    fn await_arrival(&mut self, number: u64) -> Result<()> {
        self.waiter.until(&mut self.link, |link| link.has_arrived(number))?;
        if CHECKED { self.check(number) } else { Ok(()) }
    }

    #[inline(always)]
    fn await_completion(&mut self, number: u64) -> Result<()> {
        self.waiter.until(&mut self.link, |link| link.is_complete(number))?;
        if CHECKED && L::OPERATION == Operation::Get { self.check(number) } else { Ok(()) }
    }

    /// Waits until a ping-pong's message has left its buffer, and makes the next one there.
    #[inline(always)]
    fn reuse_buffer(&mut self, number: u64) -> Result<()> {
        self.await_completion(number)?;
        if !CHECKED && L::OPERATION == Operation::Put {
            self.buffers.outgoing.mark(number + 1);
        }
        Ok(())
    }

    /// For a message that has arrived.
    pub(super) fn check(&self, number: u64) -> Result<()> {
        // SAFETY: It has arrived, and its slot is not used again in this round.
        Ok(unsafe { self.buffers.incoming.check(number, self.side.other()) }?)
    }
}

impl Timer<'_> {
    #[inline(always)]
    fn lap(&mut self, control: &mut Control) -> Result<()> {
        if self.meter.lap() { self.every_second(control) } else { Ok(()) }
    }

    /// A client that puts into mapped memory never waits, so it looks for the server's end here.
    #[cold]
    fn every_second(&mut self, control: &mut Control) -> Result<()> {
        control.watch()?;
        self.meter.postpone();
        let Some(report) = self.interim else { return Ok(()) };
        Ok(report.print_row(self.meter.read(report.style.rank), false)?)
    }
}
