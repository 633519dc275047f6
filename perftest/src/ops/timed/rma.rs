//! Puts and gets through `ucp`, native or emulated.

use ucp::mode::Mode;
use ucp::{RemoteKey, Result};

use super::requests::{Connection, flush};
use super::{Completions, TimedOps};
use crate::ops::post::protocol::Post;
use crate::ops::waiter::Waiter;

pub(crate) struct Rma<'a, M: Mode, const GET: bool, const PLAIN: bool> {
    pub connection: Connection<'a, M, PLAIN>,
    pub key: &'a RemoteKey,
    pub lists: bool,
}

impl<M: Mode, const GET: bool, const PLAIN: bool> TimedOps for Rma<'_, M, GET, PLAIN> {
    const PLAIN: bool = PLAIN;
    const PUTS: bool = !GET;

    fn completions(&self) -> &impl Completions {
        &self.connection
    }

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        let Self { connection, key, lists } = &*self;
        let slots = if GET { connection.buffers.incoming } else { connection.buffers.outgoing };
        let offset = slots.offset(number) as u64;
        let local = if GET { connection.incoming(number) } else { connection.outgoing(number) };
        match (GET, !PLAIN && *lists) {
            (true, false) => connection.post(number, Post::Get(key, offset), local),
            (true, true) => connection.post(number, Post::GetList(key, offset), local),
            (false, false) => connection.post(number, Post::Put(key, offset), local),
            (false, true) => connection.post(number, Post::PutList(key, offset), local),
        }
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        let Connection { buffers, payloads, .. } = &self.connection;
        if PLAIN { buffers.incoming.has_landed(number) } else { payloads.has_landed(number) }
    }

    /// A get has nothing to confirm: its data is here once it is complete.
    fn await_confirmation(&mut self, _end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        if GET { Ok(()) } else { flush(self.connection.endpoint, self, waiter) }
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()
    }
}
