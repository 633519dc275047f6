//! A transport's interface, driven directly, and its puts and gets.

use std::collections::VecDeque;

use ucp::Result;
use uct::transport::Target;
use uct::{EndpointId, Event, Events, Flags, Interface, Message, Outcome, RemoteKey};

use super::{Completions, TimedOps};
use crate::ops::payload::Buffers;
use crate::ops::post::LocalBuffer;
use crate::ops::post::transport::{Post, post};
use crate::ops::waiter::Waiter;

/// A transport's endpoint that `ucp` has connected, with its unfinished operations.
pub(crate) struct Lane<'a> {
    pub(super) interface: &'a mut Interface,
    pub(super) endpoint: EndpointId,
    pub(super) buffers: Buffers,
    /// The device's keys to the outgoing and the incoming buffer.
    pub(super) local_keys: [u64; 2],
    pub(super) flags: Flags,
    /// The numbers of the operations that answered `Later`, oldest first.
    unfinished: VecDeque<u64>,
    events: Events,
}

pub(crate) struct Rma<'a, const GET: bool, const PLAIN: bool> {
    pub lane: Lane<'a>,
    pub key: &'a RemoteKey,
    pub address: u64,
}

impl<'a> Lane<'a> {
    pub(crate) fn new(
        interface: &'a mut Interface,
        endpoint: EndpointId,
        buffers: Buffers,
        local_keys: [u64; 2],
        window: u64,
    ) -> Self {
        // The transport may delay an operation to batch it only if another can follow.
        let flags = if window > 1 { Flags::MAY_WAIT } else { Flags::empty() };
        let unfinished = VecDeque::with_capacity(window as usize + 1);
        let events = Events::default();
        Self { interface, endpoint, buffers, local_keys, flags, unfinished, events }
    }

    /// Posts an operation and tracks it as `number`. Says whether the transport had room for it.
    ///
    /// # Safety
    /// The conditions of [`post`] must hold.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        number: u64,
        operation: Post<'_>,
        local: LocalBuffer<'_>,
    ) -> Result<bool> {
        // SAFETY: The caller vouches for the memory and the key.
        let outcome = unsafe { post(self.interface, self.endpoint, operation, local) }?;
        Ok(self.track(number, outcome))
    }

    /// Records an operation's outcome, and says whether the transport accepted it.
    #[inline(always)]
    fn track(&mut self, number: u64, outcome: Outcome) -> bool {
        if outcome == Outcome::Later {
            self.unfinished.push_back(number);
        }
        outcome != Outcome::NoRoom
    }

    #[inline(always)]
    pub(super) fn progress(
        &mut self,
        mut receive: impl FnMut(EndpointId, Message<'_>) -> Result<()>,
    ) -> Result<()> {
        self.interface.progress(&mut self.events)?;

        let mut index = 0;
        // SAFETY: `receive` cannot keep a payload, and the interface is not called meanwhile.
        while let Some((source, event)) = unsafe { self.events.get(index) } {
            match event {
                Event::Message(message) => receive(source, message)?,
                Event::Completed(count) => {
                    self.unfinished.drain(..self.unfinished.len().min(count as usize));
                }
                Event::Failed(error) => return Err(error.into()),
                _ => {}
            }
            index += 1;
        }
        Ok(())
    }
}

/// Waits until the operations before `end` on the `lane` of `ops` have taken effect at the peer.
pub(super) fn flush<'a, L: TimedOps>(
    ops: &mut L,
    lane: impl Fn(&mut L) -> &mut Lane<'a>,
    end: u64,
    waiter: &mut Waiter<'_>,
) -> Result<()> {
    waiter.retry(ops, |ops| {
        let lane = lane(ops);
        let outcome = lane.interface.flush(lane.endpoint)?;
        Ok(lane.track(end, outcome))
    })?;
    waiter.until(ops, |ops| ops.is_complete(end))
}

impl Completions for Lane<'_> {
    #[inline(always)]
    fn is_complete(&self, number: u64) -> bool {
        self.unfinished.front().is_none_or(|&oldest| oldest > number)
    }
}

impl<const GET: bool, const PLAIN: bool> TimedOps for Rma<'_, GET, PLAIN> {
    const PLAIN: bool = PLAIN;
    const PUTS: bool = !GET;

    fn completions(&self) -> &impl Completions {
        &self.lane
    }

    #[inline(always)]
    fn start(&mut self, number: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        let slots = if GET { self.lane.buffers.incoming } else { self.lane.buffers.outgoing };
        let local_key = self.lane.local_keys[usize::from(GET)];
        let local = LocalBuffer { local_key, ..slots.buffer(number, None) };
        let address = self.address.wrapping_add(slots.offset(number) as u64);
        waiter.retry(self, |Self { lane, key, .. }| {
            let target = Target { key: *key, address, flags: lane.flags };
            let operation = if GET { Post::Get(target) } else { Post::Put(target, None) };
            // SAFETY: The key came with the interface, and the buffers outlive the endpoint.
            unsafe { lane.post(number, operation, local) }
        })
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.lane.buffers.incoming.lands_soon(number)
    }

    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        flush(self, |ops| &mut ops.lane, end, waiter)
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.lane.progress(|_, _| Ok(()))
    }
}
