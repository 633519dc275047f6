//! Tagged messages.

use ucp::raw::{self, Sink, Source};
use ucp::{Result, TagFilter};

use super::Link;
use super::requests::Connection;
use crate::catalog::Operation;
use crate::driver::Waiter;

const TAG: u64 = 0x7e57;

pub(crate) struct Tagged<'a> {
    connection: Connection<'a>,
    filter: TagFilter,
}

impl<'a> Tagged<'a> {
    pub(crate) fn new(connection: Connection<'a>, wildcard: bool) -> Self {
        Self { connection, filter: if wildcard { TagFilter::ANY } else { TagFilter::exact(TAG) } }
    }

    #[inline(always)]
    fn send(&self, number: u64, size: usize) -> Result<()> {
        let Connection { endpoint, requests, buffers, .. } = self.connection;
        // SAFETY: The buffers and the requests outlive the worker.
        requests.sends.track(
            number,
            #[inline(always)]
            |options| unsafe {
                raw::tag_send(
                    endpoint,
                    Source::new(buffers.outgoing.pointer(number), size),
                    TAG,
                    options,
                )
            },
        )
    }
}

impl Link for Tagged<'_> {
    const OPERATION: Operation = Operation::Tag;

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        self.send(number, self.connection.buffers.outgoing.size())
    }

    #[inline(always)]
    fn is_complete(&self, number: u64) -> bool {
        self.connection.requests.sends.is_complete(number)
    }

    #[inline(always)]
    fn expect(&mut self, number: u64) -> Result<()> {
        let Connection { worker, requests, buffers, .. } = self.connection;
        // SAFETY: The buffers and the requests outlive the worker.
        requests.receives.track(
            number,
            #[inline(always)]
            |options| unsafe {
                let sink = Sink::new(buffers.incoming.pointer(number), buffers.incoming.size());
                raw::tag_receive(worker, sink, self.filter, options)
            },
        )
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.connection.requests.receives.is_complete(number)
    }

    /// An empty message, the only one that goes this way in a one-way test.
    fn confirm(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.send(end, 0)?;
        waiter.until(self, |link| link.is_complete(end))
    }

    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.expect(end)?;
        waiter.until(self, |link| link.has_arrived(end))
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()
    }

    fn health(&self) -> Result<()> {
        self.connection.health()
    }
}
