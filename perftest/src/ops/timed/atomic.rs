//! Atomic operations on the peer's [`Word`], at either layer.

use std::ptr::NonNull;

use ucp::mode::Mode;
use ucp::{RemoteKey, Result};
use uct::Atomic;
use uct::transport::Target;

use super::requests::{Connection, Window, flush};
use super::transport::Lane;
use super::{Completions, TimedOps, transport};
use crate::base::Update;
use crate::ops::payload::{Payloads, Word};
use crate::ops::post::transport::Post;
use crate::ops::post::{LocalBuffer, protocol};
use crate::ops::waiter::Waiter;

pub(crate) struct Updates {
    update: Update,
    /// This side's word, which is as wide as the peer's.
    word: Word,
    corrupt: Option<u64>,
}

pub(crate) struct Protocol<'a, M: Mode, const PLAIN: bool> {
    pub connection: Connection<'a, M, PLAIN>,
    pub key: &'a RemoteKey,
    pub updates: Updates,
}

pub(crate) struct Transport<'a, const PLAIN: bool> {
    pub lane: Lane<'a>,
    pub key: &'a uct::RemoteKey,
    pub address: u64,
    pub updates: Updates,
    /// The destination of fetched values, which outlives the endpoint.
    pub results: &'a Window,
}

impl Updates {
    pub(crate) fn new(update: Update, payloads: &Payloads) -> Self {
        Self { update, word: Word::of(payloads.buffers.incoming), corrupt: payloads.corrupt }
    }

    #[inline(always)]
    fn operation<const PLAIN: bool>(&self, number: u64) -> Atomic {
        let mut atomic = self.word.operation(self.update, number);
        if !PLAIN && self.corrupt == Some(number) {
            atomic.value ^= 0x80;
        }
        atomic
    }

    #[inline(always)]
    fn fetches(&self) -> bool {
        self.update != Update::Add
    }
}

impl<M: Mode, const PLAIN: bool> TimedOps for Protocol<'_, M, PLAIN> {
    const PLAIN: bool = PLAIN;

    fn completions(&self) -> &impl Completions {
        &self.connection
    }

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        let Connection { endpoint, requests, .. } = self.connection;
        let (atomic, fetches) = (self.updates.operation::<PLAIN>(number), self.updates.fetches());
        let operation = protocol::Post::Atomic(self.key, 0, atomic, fetches);
        // SAFETY: The requests outlive the worker.
        requests.sends.track_word(
            number,
            #[inline(always)]
            |options| unsafe { protocol::post(endpoint, operation, LocalBuffer::EMPTY, options) },
        )
    }

    fn fetched(&self, number: u64) -> Option<u64> {
        self.updates.fetches().then(|| self.connection.requests.sends.word(number).get())
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.updates.word.has_landed(number)
    }

    fn await_confirmation(&mut self, _end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        if self.updates.fetches() { Ok(()) } else { flush(self.connection.endpoint, self, waiter) }
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()
    }
}

impl<const PLAIN: bool> TimedOps for Transport<'_, PLAIN> {
    const PLAIN: bool = PLAIN;

    fn completions(&self) -> &impl Completions {
        &self.lane
    }

    #[inline(always)]
    fn start(&mut self, number: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        let atomic = self.updates.operation::<PLAIN>(number);
        let result = NonNull::new(self.results.word(number).as_ptr());
        let result = result.filter(|_| self.updates.fetches());
        waiter.retry(self, |Self { lane, key, address, .. }| {
            let target = Target { key: *key, address: *address, flags: lane.flags };
            // SAFETY: The key came with the interface, and the result outlives the endpoint.
            unsafe { lane.post(number, Post::Atomic(target, &atomic, result), LocalBuffer::EMPTY) }
        })
    }

    fn fetched(&self, number: u64) -> Option<u64> {
        self.updates.fetches().then(|| self.results.word(number).get())
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.updates.word.has_landed(number)
    }

    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        transport::flush(self, |ops| &mut ops.lane, end, waiter)
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.lane.progress(|_, _| Ok(()))
    }
}
