//! Tagged messages.

use std::ops::Range;

use ucp::mode::Mode;
use ucp::{Result, TagFilter};

use super::requests::Connection;
use super::{Completions, TimedOps};
use crate::base::Operation;
use crate::ops::post::LocalBuffer;
use crate::ops::post::protocol::{Post, receive_tagged};
use crate::ops::waiter::Waiter;
use crate::options::Parameters;

pub(super) const TAG: u64 = 0x7e57;

pub(super) fn filter(parameters: &Parameters) -> TagFilter {
    if parameters.wildcard { TagFilter::ANY } else { TagFilter::exact(TAG) }
}

pub(crate) struct Tagged<'a, M: Mode, const PLAIN: bool> {
    connection: Connection<'a, M, PLAIN>,
    filter: TagFilter,
    is_synchronous: bool,
    probes: bool,
    /// The expected messages that no probe has found yet.
    unprobed: Range<u64>,
}

impl<'a, M: Mode, const PLAIN: bool> Tagged<'a, M, PLAIN> {
    pub(crate) fn new(connection: Connection<'a, M, PLAIN>, parameters: &Parameters) -> Self {
        Self {
            connection,
            filter: filter(parameters),
            is_synchronous: parameters.test.operation == Operation::SynchronousTag,
            probes: parameters.probes,
            unprobed: 0..0,
        }
    }

    #[inline(always)]
    fn send(&self, number: u64, local: LocalBuffer<'_>) -> Result<()> {
        match !PLAIN && self.is_synchronous {
            true => self.connection.post(number, Post::SynchronousTag(TAG), local),
            false => self.connection.post(number, Post::Tag(TAG), local),
        }
    }

    #[inline(always)]
    fn receive(&self, number: u64) -> Result<()> {
        let connection = &self.connection;
        // SAFETY: The buffers and the requests outlive the worker.
        connection.requests.receives.track(
            number,
            #[inline(always)]
            |options| unsafe {
                receive_tagged(connection.worker, self.filter, connection.incoming(number), options)
            },
        )
    }

    /// Receives the expected messages that are in the unexpected queue.
    fn probe(&mut self) -> Result<()> {
        while !self.unprobed.is_empty() && self.connection.worker.tag_probe(self.filter)?.is_some()
        {
            self.receive(self.unprobed.start)?;
            self.unprobed.start += 1;
        }
        Ok(())
    }
}

impl<M: Mode, const PLAIN: bool> TimedOps for Tagged<'_, M, PLAIN> {
    const PLAIN: bool = PLAIN;

    fn completions(&self) -> &impl Completions {
        &self.connection
    }

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        self.send(number, self.connection.outgoing(number))
    }

    #[inline(always)]
    fn expect(&mut self, number: u64) -> Result<()> {
        if PLAIN || !self.probes {
            return self.receive(number);
        }
        self.unprobed =
            if self.unprobed.is_empty() { number } else { self.unprobed.start }..number + 1;
        // Progressing for each message would let the queue grow faster than it is emptied.
        self.probe()
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.connection.requests.receives.is_complete(number)
            && (PLAIN || !self.unprobed.contains(&number))
    }

    /// Sends an empty message, the only one in this direction in a one-way test.
    fn confirm(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.send(end, LocalBuffer::EMPTY)?;
        waiter.until(self, |ops| ops.is_complete(end))
    }

    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.receive(end)?;
        waiter.until(self, |ops| ops.has_arrived(end))
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()?;
        if PLAIN { Ok(()) } else { self.probe() }
    }
}
