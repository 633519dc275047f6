//! One connection: its queue pair, its outstanding requests, and its health.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use uct::{EndpointId, Error};
use uct_verbs::QueuePair;

use crate::arbiter::Round;
use crate::atomic::Emulation;
use crate::flow::{Class, Flow};
use crate::receiver::Ring;
use crate::sender::{MAX_INLINE, PerResource};

pub(crate) struct Connection {
    /// First, so that it is destroyed before the ring's memory is freed.
    pub pair: QueuePair,
    /// Its own receive buffers, unless it shares the interface's.
    pub ring: Option<Ring>,
    /// None before it is attached, and once it is closed.
    pub id: Option<EndpointId>,
    pub failure: Option<Box<Failure>>,
    pub flow: Flow,
    pub last_served: PerResource<Round>,
    pub max_payload: usize,
    pub max_inline: usize,
    /// The requests that hold a slot in the send queue, oldest first.
    pub records: VecDeque<Record>,
    /// The `wr_id` of the oldest; the others count up from it. It starts at random, so that a
    /// completion left over from an earlier queue pair with this number is not taken for ours.
    pub oldest: u64,
    /// Operations that answered `Later`, by what they wait for: being posted, a completion, and
    /// being reported. The first kind exists only ahead of any of the second, to keep the order.
    pub unposted: u64,
    pub awaited: u64,
    pub completed: u64,
    /// Whether the next operation must wait for the reads before it.
    pub is_fenced: bool,
    /// While this loop runs, the connection takes no other operation.
    pub emulation: Option<Emulation>,
    /// The address of the last emulated operation's word, and the value that it left there.
    pub last_word: (u64, u64),
    /// False once the device has refused a post or the error state: no flush can be waited for.
    pub will_flush: bool,
    /// Whether the device has said that it takes no more from the shared receive queue.
    pub is_drained: bool,
    /// Whether an operation is known not to have arrived.
    pub lost_operation: bool,
    /// The `wr_id` of the empty request that was posted in the error state, and is no loss.
    pub drain_wr_id: Option<u64>,
    /// Whether it is on the [`PendingQueue`].
    is_scheduled: bool,
    _ref_count: Arc<()>,
}

/// A request in the send queue.
pub(crate) struct Record {
    pub class: Class,
    /// From the send pool.
    pub buffer: Option<u32>,
    /// The operations that complete with it: its own, and flushes.
    pub operations: u32,
    pub finish: Finish,
}

/// What to do with a record's buffer when its request has succeeded.
#[derive(Clone, Copy)]
pub(crate) enum Finish {
    Nothing,
    /// Copy this many bytes to the caller.
    CopyOut(NonNull<u8>, u32),
    /// Take the next step of the connection's emulation, and in the end store its result.
    Emulate(Option<NonNull<u64>>),
}

// SAFETY: The host lends this memory to the interface, whichever thread drives that.
unsafe impl Send for Finish {}

/// Why a connection is broken, and how far its end has come.
pub(crate) struct Failure {
    pub error: Error,
    pub cause: Cause,
    /// The receiver's sweep by which all that had arrived is delivered.
    pub cq_pass: Option<u64>,
    pub is_reported: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// Requests were flushed. The reason may still be on its way, in another queue.
    Unknown,
    Known,
    /// The peer broke the protocol, so nothing more of what it sent is delivered.
    ProtocolError,
}

impl Connection {
    pub(crate) fn new(
        pair: QueuePair,
        ring: Option<Ring>,
        flow: Flow,
        max_payload: usize,
        depth: usize,
        ref_count: Arc<()>,
    ) -> Self {
        Self {
            max_inline: pair.max_inline().min(MAX_INLINE),
            pair,
            ring,
            id: None,
            failure: None,
            lost_operation: false,
            drain_wr_id: None,
            flow,
            last_served: PerResource::default(),
            max_payload,
            records: VecDeque::with_capacity(depth),
            oldest: ucs::random_u64() >> 1,
            unposted: 0,
            awaited: 0,
            completed: 0,
            is_fenced: false,
            emulation: None,
            last_word: (0, 0),
            will_flush: true,
            is_drained: false,
            is_scheduled: false,
            _ref_count: ref_count,
        }
    }

    /// Where what arrives is reported, if it still is.
    #[inline]
    pub(crate) fn reporting_id(&self) -> Option<EndpointId> {
        let is_muted =
            |failure: &Failure| failure.is_reported || failure.cause == Cause::ProtocolError;
        self.id.filter(|_| !self.failure.as_deref().is_some_and(is_muted))
    }

    #[inline]
    pub(crate) fn owes_acknowledgement(&self) -> bool {
        self.flow.admits(Class::Acknowledgement) && self.failure.is_none()
    }

    /// Whether the host has yet to hear of a completion or of the failure.
    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        let is_unreported = |failure: &Failure| !failure.is_reported;
        self.id.is_some() && self.failure.as_deref().map_or(self.completed > 0, is_unreported)
    }

    /// Stops the queue pair, and has the failure reported after what has arrived.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error, cause: Cause, pending: &mut PendingQueue) {
        match &mut self.failure {
            Some(first) if first.cause == Cause::Unknown => {
                (first.error, first.cause) = (error, cause)
            }
            Some(first) if cause == Cause::ProtocolError => first.cause = cause,
            Some(_) => {}
            None => {
                self.will_flush &= self.pair.stop().is_ok();
                self.failure =
                    Some(Box::new(Failure { error, cause, cq_pass: None, is_reported: false }));
            }
        }
        pending.schedule(self);
    }
}

/// The numbers of the connections that the next progress must visit.
#[derive(Default)]
pub(crate) struct PendingQueue(pub VecDeque<u32>);

impl PendingQueue {
    /// Lists the connection if it has anything to report or to send.
    #[inline]
    pub(crate) fn schedule(&mut self, connection: &mut Connection) {
        if !connection.is_scheduled
            && (connection.has_events() || connection.owes_acknowledgement())
        {
            connection.is_scheduled = true;
            self.0.push_back(connection.pair.number());
        }
    }

    /// The same, for one whose number was taken from the list and that has had its visit.
    #[inline]
    pub(crate) fn reschedule(&mut self, connection: &mut Connection) {
        connection.is_scheduled = false;
        self.schedule(connection);
    }
}
