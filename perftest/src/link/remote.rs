//! Puts and gets through `ucp`, native or emulated.

use ucp::raw::{self, Sink, Source};
use ucp::{RemoteKey, Result};

use super::Link;
use super::requests::Connection;
use crate::catalog::Operation;
use crate::driver::Waiter;
use crate::payload::Buffers;

pub(crate) struct Remote<'a, const GET: bool> {
    pub connection: Connection<'a>,
    pub key: &'a RemoteKey,
}

impl<const GET: bool> Link for Remote<'_, GET> {
    const OPERATION: Operation = if GET { Operation::Get } else { Operation::Put };

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        let Connection { endpoint, requests, buffers, .. } = self.connection;
        let Buffers { outgoing, incoming } = buffers;
        // SAFETY: The buffers and the requests outlive the worker.
        requests.sends.track(
            number,
            #[inline(always)]
            |options| unsafe {
                if GET {
                    let sink = Sink::new(incoming.pointer(number), incoming.size());
                    raw::get(endpoint, sink, self.key, incoming.offset(number) as u64, options)
                } else {
                    let source = Source::new(outgoing.pointer(number), outgoing.size());
                    raw::put(endpoint, source, self.key, outgoing.offset(number) as u64, options)
                }
            },
        )
    }

    #[inline(always)]
    fn is_complete(&self, number: u64) -> bool {
        self.connection.requests.sends.is_complete(number)
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.connection.buffers.incoming.has_landed(number)
    }

    /// A get has nothing to confirm: its data is here once it is complete.
    fn await_confirmation(&mut self, _end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        if !GET {
            let mut flush = self.connection.endpoint.flush();
            waiter.retry(self, |_| Ok(flush.test()))?;
            flush.wait()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()
    }

    fn health(&self) -> Result<()> {
        self.connection.health()
    }
}
