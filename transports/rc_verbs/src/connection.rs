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
    /// This field comes first, so that the queue pair is destroyed before the ring is freed.
    pub pair: QueuePair,
    /// The connection's own receive buffers, or `None` with a shared receive queue.
    pub ring: Option<Ring>,
    /// This is `None` before the connection is attached, and after it is closed.
    pub id: Option<EndpointId>,
    pub failure: Option<Box<Failure>>,
    pub flow: Flow,
    pub last_served: PerResource<Round>,
    pub max_payload: usize,
    pub max_inline: usize,
    /// The requests that hold a slot in the send queue, oldest first.
    pub records: VecDeque<Record>,
    /// The `wr_id` of the oldest record; the others count up from it. The first is random, so that
    /// a stale completion of an earlier queue pair with the same number is ignored.
    pub oldest: u64,
    /// These three count the operations that answered `Later` and wait to be posted, to complete,
    /// and to be reported. To keep their order, an unposted one never follows an awaited one.
    pub unposted: u64,
    pub awaited: u64,
    pub completed: u64,
    /// Whether the next operation must wait for the reads before it.
    pub is_fenced: bool,
    /// The emulated atomic in progress, during which the connection takes no other operation.
    pub emulation: Option<Emulation>,
    /// The address of the last emulated operation's word, and the value that it left there.
    pub last_word: (u64, u64),
    /// This is false once a post or the move to the error state has failed: no flush will come.
    pub will_flush: bool,
    /// Whether `IBV_EVENT_QP_LAST_WQE_REACHED` has come, so no more shared buffers are taken.
    pub is_drained: bool,
    pub lost_operation: bool,
    /// The `wr_id` of the empty request posted in the error state, whose flush loses no operation.
    pub drain_wr_id: Option<u64>,
    is_scheduled: bool,
    _ref_count: Arc<()>,
}

/// A request in the send queue.
pub(crate) struct Record {
    pub class: Class,
    /// The index of its buffer in the send pool.
    pub buffer: Option<u32>,
    /// The number of operations that complete with this request: its own, and flushes.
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

/// Why a connection has failed, and whether the host has been told.
pub(crate) struct Failure {
    pub error: Error,
    pub cause: Cause,
    /// The pass over the completion queue by which all earlier messages have been delivered.
    pub cq_pass: Option<u64>,
    pub is_reported: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// Requests were flushed. The completion with the cause may still be in another queue.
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

    /// Returns the endpoint to report arrivals on, or `None` if they are now discarded.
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

    /// Moves the queue pair to the error state. The failure is reported after earlier arrivals.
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

/// The queue pair numbers of the connections that the next progress must visit.
#[derive(Default)]
pub(crate) struct PendingQueue(pub VecDeque<u32>);

impl PendingQueue {
    /// Queues the connection if it has an event to report or an acknowledgement to send.
    #[inline]
    pub(crate) fn schedule(&mut self, connection: &mut Connection) {
        if !connection.is_scheduled
            && (connection.has_events() || connection.owes_acknowledgement())
        {
            connection.is_scheduled = true;
            self.0.push_back(connection.pair.number());
        }
    }

    /// Schedules again a connection that was popped from the queue and has been processed.
    #[inline]
    pub(crate) fn reschedule(&mut self, connection: &mut Connection) {
        connection.is_scheduled = false;
        self.schedule(connection);
    }
}
