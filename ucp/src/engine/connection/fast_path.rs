//! Sending a message of one frame at once, with no operation and no queue.
//!
//! A fast path compares the message's length with one limit of its connection. Whatever must hold
//! sends back, such as wire-up, a queue, a throttle or a fence, sets the limits to zero.

use uct::{EndpointId, Envelope, Flags, Outcome};

use super::{Connection, LaneError};
use crate::engine::operation::{Callback, Data, Operation, Options, Posted, Token};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine};
use crate::select::{EndpointConfig, Protocol};

/// The bytes of new messages that may go between two progresses. This is far more than a ring
/// holds, so a sender that keeps up with its receiver rarely waits.
pub(crate) const SEND_BUDGET: isize = 4 << 20;

/// All that the fast paths look at.
#[derive(Clone, Copy, Default)]
pub(super) struct FastPathLimits {
    /// A message below this size is short, and gains nothing from being batched.
    unbatched_below: usize,
    /// A message below this size may go at once, as a short one.
    short_below: usize,
    /// A message below this size may go at once, as one packed frame.
    copied_below: usize,
    /// On a connection that keeps a journal, this takes the place of the other limits.
    kept_below: usize,
    /// The interface of the message lane.
    interface: usize,
    /// Whether mapped memory may be accessed at once.
    allows_direct_access: bool,
}

/// The id and the word of a message's first frame, and the bytes that go before its data.
#[derive(Clone, Copy)]
pub(crate) struct MessageHeader<'a> {
    pub id: u8,
    pub word: u64,
    pub bytes: &'a [u8],
}

impl Connection {
    /// Brings the limits up to date with the connection's state.
    pub(crate) fn update_limits(&mut self) {
        self.limits = FastPathLimits::default();
        if !self.is_caught_up() {
            return;
        }
        self.limits.allows_direct_access = !self.is_fenced;
        if self.control_frames.is_empty() && !self.is_throttled {
            let EndpointConfig { unbatched_below, short_below, copied_below, .. } = **self.config();
            if self.redundancy.is_some() {
                return self.limits.kept_below = copied_below;
            }
            self.limits = FastPathLimits {
                // The shortest path does not record that there is something to flush.
                unbatched_below: if self.has_sent { unbatched_below } else { 0 },
                short_below,
                copied_below,
                interface: self.lanes[self.message_lane].interface,
                ..self.limits
            };
        }
    }

    #[inline(always)]
    pub(crate) fn allows_direct_access(&self) -> bool {
        self.limits.allows_direct_access
    }

    /// Whether a message of `length` bytes could go at once.
    #[inline(always)]
    pub(crate) fn fits_fast_path(&self, length: usize) -> bool {
        length < self.limits.copied_below | self.limits.kept_below
    }

    /// Whether a message of `length` bytes is known to need more than one copied frame.
    pub(crate) fn exceeds_one_frame(&self, length: usize) -> bool {
        self.config.as_ref().is_some_and(|config| length >= config.copied_below)
    }
}

/// # Safety
/// `payload` must be readable, and `room` as long as both parts.
#[inline(always)]
unsafe fn pack(header: &[u8], payload: *const [u8], room: &mut [u8]) {
    let (start, rest) = room.split_at_mut(header.len());
    start.copy_from_slice(header);
    // SAFETY: The rest of the room is as long as the payload, which is readable.
    unsafe { rest.as_mut_ptr().copy_from_nonoverlapping(payload.cast(), rest.len()) };
}

impl Engine {
    /// The shortest path: sends a short message and says so, or does nothing. It builds no error
    /// and calls nothing but the transport, so that its caller needs no stack frame.
    #[inline(always)]
    pub(crate) fn try_send_short(
        &mut self,
        id: ConnectionId,
        frame: u8,
        word: u64,
        bytes: &[u8],
    ) -> bool {
        if let Some(Connection { limits, stats, .. }) = self.connections.get_mut(id)
            && bytes.len() < limits.unbatched_below
            && self.send_budget >= 0
            && let Some(interface) = self.interfaces.get_mut(limits.interface)
            && let envelope = (Envelope { id: frame, word, flags: Flags::UNTRACKED })
            && interface.try_send_short(EndpointId(id), envelope, bytes)
        {
            stats.short.count(bytes.len());
            self.spend_send_budget(bytes.len());
            return true;
        }
        false
    }

    /// Sends a frame of `numbers` on the message lane and says so, or does nothing if a queue comes first.
    #[inline(always)]
    pub(crate) fn try_send_numbers<const N: usize>(
        &mut self,
        id: ConnectionId,
        (frame, word): (u8, u64),
        numbers: [u64; N],
    ) -> bool {
        let Connection { limits, lanes, message_lane, .. } = &mut self.connections[id];
        let (envelope, bytes) =
            (Envelope { id: frame, word, flags: Flags::UNTRACKED }, numbers.map(u64::to_le_bytes));
        let has_gone = 8 * N < limits.short_below
            && self.interfaces[limits.interface].try_send_short(
                EndpointId(id),
                envelope,
                bytes.as_flattened(),
            );
        if has_gone {
            lanes[*message_lane].sent.count(8 * N);
        }
        has_gone
    }

    /// Sends a message as one frame, if the limits allow that. A broken lane is reported as
    /// [`Outcome::NoRoom`], and the slow path then finds the connection's error.
    ///
    /// # Safety
    /// `payload` must be readable and, unless the options call it volatile, must not change.
    #[inline(always)]
    pub(crate) unsafe fn send_at_once(
        &mut self,
        id: ConnectionId,
        header: MessageHeader<'_>,
        payload: *const [u8],
        Options { flags, is_volatile, .. }: Options,
    ) -> Outcome {
        let Connection { limits, stats, .. } = &mut self.connections[id];
        let (envelope, header) =
            (Envelope { id: header.id, word: header.word, flags }, header.bytes);
        let length = header.len() + payload.len();
        let (result, tally) = if self.send_budget < 0 {
            return Outcome::NoRoom;
        } else if header.is_empty() && length < limits.short_below && !is_volatile {
            let interface = &mut self.interfaces[limits.interface];
            // SAFETY: The caller promises that the payload is readable and does not change.
            (interface.send_short(EndpointId(id), envelope, unsafe { &*payload }), &mut stats.short)
        } else if length < limits.copied_below {
            // SAFETY: The caller promises that the payload is readable.
            let pack = |room: &mut [u8]| unsafe { pack(header, payload, room) };
            let interface = &mut self.interfaces[limits.interface];
            (interface.send_packed(EndpointId(id), envelope, length, pack), &mut stats.copied)
        } else if length < limits.kept_below {
            // SAFETY: The caller promises that the payload is readable.
            return unsafe { self.send_kept(id, envelope, header, payload) };
        } else {
            return Outcome::NoRoom;
        };
        match result {
            Ok(Outcome::NoRoom) => Outcome::NoRoom,
            Ok(outcome) => {
                tally.count(payload.len());
                if !header.is_empty() {
                    stats.headers += header.len() as u64;
                }
                self.spend_send_budget(length);
                self.mark_sent(id);
                outcome
            }
            Err(error) => {
                self.on_lane_error(id, self.connections[id].message_lane, &error);
                Outcome::NoRoom
            }
        }
    }

    /// Does what [`Self::send_at_once`] does, on a connection that keeps a journal.
    ///
    /// # Safety
    /// `payload` must be readable.
    #[inline(never)]
    unsafe fn send_kept(
        &mut self,
        id: ConnectionId,
        envelope: Envelope,
        header: &[u8],
        payload: *const [u8],
    ) -> Outcome {
        let length = header.len() + payload.len();
        // SAFETY: The caller promises that the payload is readable.
        let fill = |room: &mut [u8]| unsafe { pack(header, payload, room) };
        match self.send_packed(id, envelope, length, |_, room| fill(room)) {
            Ok(Outcome::NoRoom) => return Outcome::NoRoom,
            Ok(outcome) => {
                let connection = &mut self.connections[id];
                let is_short = header.is_empty() && length < connection.config().short_below;
                let protocol = if is_short { Protocol::Short } else { Protocol::Copied };
                connection.stats.sent[protocol as usize].count(payload.len());
                self.spend_send_budget(length);
                self.mark_sent(id);
                return outcome;
            }
            Err(LaneError { lane, error }) => self.on_lane_error(id, lane, &error),
        }
        Outcome::NoRoom
    }

    /// Makes the operation for a message that the transport has copied into a batch. The send is
    /// complete only once the batch has left.
    pub(crate) fn await_batch(&mut self, id: ConnectionId, callback: Option<Callback>) -> Posted {
        let mut operation = Operation::with_callback(Work::Join, Data::NONE, callback);
        (operation.references, operation.is_user) = (0, true);
        let op = self.add_operation(id, operation);
        self.await_completion(id, self.connections[id].message_lane, op);
        self.mark_unflushed(id);
        Posted::Pending(Token(op))
    }

    /// Takes from the budget about what a receiver needs to keep a frame of `length` bytes.
    #[inline(always)]
    pub(crate) fn spend_send_budget(&mut self, length: usize) {
        self.send_budget -= length as isize + 64;
    }

    /// Records that a message, or part of one, has gone to a transport since the last flush.
    #[inline(always)]
    pub(crate) fn mark_sent(&mut self, id: ConnectionId) {
        #[cold]
        fn first(engine: &mut Engine, id: ConnectionId) {
            engine.connections[id].has_sent = true;
            engine.connections[id].update_limits();
            engine.mark_unflushed(id);
        }
        if !self.connections[id].has_sent {
            first(self, id);
        }
    }
}
