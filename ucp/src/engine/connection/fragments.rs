//! Handing frames to a lane, reading their bodies from it, and tracking its completions.

use ucs::ptr_map::PtrMap;
use uct::{Buffer, EndpointId, Envelope, Features, Flags, Outcome};

use super::{LaneError, MIN_STRIPE, Step, StepResult};
use crate::Error;
use crate::engine::operation::{Data, Operation};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId, frame};

/// A message of several copied frames is cut into at least four, down to this size.
const MIN_PIPELINED: usize = 16 << 10;

/// The frame in which the next of an operation's bytes are to go.
#[derive(Clone, Copy)]
pub(crate) struct Fragment<'a> {
    pub lane: usize,
    pub id: u8,
    pub word: u64,
    /// The numbers that go before the bytes.
    pub numbers: &'a [u64],
    /// Whether the transport reads the bytes from the operation's buffer.
    pub in_place: bool,
    /// A limit on the bytes, besides the transport's.
    pub most: usize,
    /// Whether the frame must hold all of the operation.
    pub is_whole: bool,
    /// Whether the peer waits for these bytes, so that the connection fails if they cannot be packed.
    pub is_awaited: bool,
}

impl Fragment<'_> {
    /// A fragment of as many bytes as fit, copied.
    pub(crate) fn new(lane: usize, id: u8, word: u64) -> Self {
        let (in_place, is_whole, is_awaited) = (false, false, true);
        Self { lane, id, word, numbers: &[], in_place, most: usize::MAX, is_whole, is_awaited }
    }
}

impl Engine {
    /// Sends a frame of `length` bytes, which `pack` writes, on the message lane.
    pub(crate) fn send_packed(
        &mut self,
        id: ConnectionId,
        envelope: Envelope,
        length: usize,
        mut pack: impl FnMut(&PtrMap<Operation>, &mut [u8]),
    ) -> Result<Outcome, LaneError> {
        let connection = &mut self.connections[id];
        let index = connection.message_lane;
        let lane = &mut connection.lanes[index];
        let (interface, pack) =
            (&mut self.interfaces[lane.interface], |room: &mut _| pack(&self.operations, room));
        let outcome = match &mut connection.redundancy {
            None => interface.send_packed(EndpointId(id), envelope, length, pack),
            Some(it) => it.send_packed((interface, EndpointId(id), index), envelope, length, pack),
        };
        let outcome = outcome.map_err(|error| LaneError { lane: index, error })?;
        if outcome != Outcome::NoRoom {
            lane.sent.count(length);
            self.on_kept(id, index);
        }
        Ok(outcome)
    }

    /// Sends a frame whose payload is `numbers` on the message lane.
    pub(crate) fn send_numbers(
        &mut self,
        id: ConnectionId,
        envelope: Envelope,
        numbers: &[u64],
    ) -> Result<Outcome, LaneError> {
        self.send_packed(id, envelope, 8 * numbers.len(), |_, room| _ = frame::write(numbers, room))
    }

    /// Sends a frame whose payload is all the data of `op` on the message lane.
    #[cold]
    pub(super) fn send_data(
        &mut self,
        id: ConnectionId,
        envelope: Envelope,
        op: OperationId,
    ) -> Result<Outcome, LaneError> {
        let length = self.operations[op].data.len();
        self.send_packed(id, envelope, length, |operations, room| operations[op].data.read(0, room))
    }

    /// How many of an operation's bytes fit into `fragment`.
    pub(crate) fn room(&self, id: ConnectionId, fragment: &Fragment<'_>) -> usize {
        let lane = &self.connections[id].config().lanes[fragment.lane].attributes;
        // The protocol may have been chosen for an earlier lane.
        let is_gathered = fragment.in_place && lane.has(Features::GATHER);
        let limit = if is_gathered { lane.max_gathered } else { lane.max_packed };
        (limit - 8 * fragment.numbers.len()).min(fragment.most)
    }

    /// Whether data whose destination is known should be sent in place on `lane`.
    pub(crate) fn suits_zero_copy(&self, id: ConnectionId, lane: usize, op: OperationId) -> bool {
        let operation = &self.operations[op];
        (operation.data.suits_in_place() || operation.data.place().is_some())
            && operation.end >= self.connections[id].config().zero_copy_from[lane]
            && !self.has_withdrawable_data(op)
    }

    /// Sends as many of an operation's remaining bytes as fit: a message's header, then its data.
    pub(crate) fn send_fragment(
        &mut self,
        id: ConnectionId,
        op: OperationId,
        fragment: Fragment<'_>,
    ) -> StepResult {
        let Fragment { lane, numbers, .. } = fragment;
        let room = self.room(id, &fragment);
        let index = self.connections[id].lanes[lane].interface;
        // A transport that cannot gather is still given the buffer, since it knows best how to copy
        // into its own memory. The lane's attributes would lack a feature that only the peer lacks.
        let features = self.context.resources()[index].capabilities.features;
        let copies = !features.contains(Features::GATHER);
        let needs_key = features.contains(Features::GATHER | Features::NEEDS_LOCAL_KEY)
            && !self.has_withdrawable_data(op);
        let local_key = if needs_key { self.key_of_region(op, index) } else { None };
        let redundancy = self.connections[id].redundancy.as_deref_mut();
        let interface = &mut self.interfaces[index];
        let operation = &mut self.operations[op];
        let (on_loan, Operation { work, data, done, end, flags, .. }) =
            (operation.is_on_loan(), operation);

        // The receiver's copies overlap the sender's once the first fragment is there.
        let most = if copies && *end > room { room.min(MIN_PIPELINED.max(*end / 4)) } else { room };
        // Whole cache lines keep the copies of the later fragments aligned.
        let count =
            if *end - *done <= most { *end - *done } else { (most & !63).max(most.min(64)) };
        let header = work.header();
        let (offset, header) =
            (done.saturating_sub(header.len()), &header[header.len().min(*done)..]);
        let header = &header[..header.len().min(count)];
        let is_all = |part: &Buffer| part.length > 0 && header.len() + part.length == count;
        let part = data.segment(offset, count - header.len());
        let part = match local_key {
            Some(local_key) => part.filter(is_all).map(|part| Buffer { local_key, ..part }),
            None => part.filter(|part| fragment.in_place || copies && is_all(part)),
        };
        let count = part.map_or(count, |part| header.len() + part.length);
        let count = match data.stage(offset, count - header.len(), fragment.is_whole, on_loan) {
            Ok(0) if count > header.len() => return Ok(Step::NoRoom),
            Ok(staged) => header.len() + staged,
            Err(error) => return Ok(self.on_pack_failed(id, op, fragment.is_awaited, error)),
        };
        let staged = || data.staged(offset, count - header.len());
        let part = part.or_else(|| staged().filter(|_| copies || fragment.in_place));
        let flags = match *done + count == *end {
            true => *flags,
            // The next fragment may take another lane, or be held back.
            false if room == fragment.most => Flags::empty(),
            false => Flags::MORE,
        };
        let envelope = Envelope { id: fragment.id, word: fragment.word, flags };
        // A journal copies what the transport copies, and a part that is not worth waiting for.
        let is_worth_lending =
            |part: Buffer| !copies && (local_key.is_some() || part.length >= MIN_STRIPE);
        let is_lent = redundancy.is_some() && part.is_some_and(is_worth_lending);
        let endpoint = EndpointId(id);
        let outcome = match part {
            Some(part) => {
                let mut prefix = [0; 32];
                let prefix = &mut prefix[..8 * numbers.len()];
                frame::write(numbers, prefix);
                let parts = [Buffer::new(header.as_ptr(), header.len()), part];
                let parts = &parts[usize::from(header.is_empty())..];
                // SAFETY: The operation keeps both parts until it ends, and that waits for the
                // transport's completion, and for a mark if it lends them.
                unsafe {
                    match redundancy {
                        None => interface.send_gathered(endpoint, envelope, prefix, parts),
                        Some(it) => it.send_gathered(
                            (interface, endpoint, lane),
                            envelope,
                            (prefix, parts),
                            is_lent.then_some(op),
                        ),
                    }
                }
            }
            None => {
                let length = 8 * numbers.len() + count;
                let pack = |room: &mut [u8]| {
                    let (start, rest) = frame::write(numbers, room).split_at_mut(header.len());
                    start.copy_from_slice(header);
                    data.read(offset, rest);
                };
                match redundancy {
                    None => interface.send_packed(endpoint, envelope, length, pack),
                    Some(it) => it.send_packed((interface, endpoint, lane), envelope, length, pack),
                }
            }
        };
        let outcome = outcome.map_err(|error| LaneError { lane, error })?;
        if let (Data::Gpu(data), None, false) = (data, part, on_loan)
            && *done + count == *end
            && outcome != Outcome::NoRoom
        {
            data.unstage();
        }
        let step = self.record_sent(id, lane, op, outcome, count);
        if step != Step::NoRoom {
            self.operations[op].references += u32::from(is_lent);
            self.connections[id].lanes[lane].sent.bytes += 8 * numbers.len() as u64;
        }
        Ok(step)
    }

    #[cold]
    fn on_pack_failed(
        &mut self,
        id: ConnectionId,
        op: OperationId,
        is_awaited: bool,
        error: Error,
    ) -> Step {
        if is_awaited {
            self.set_failed(id, error.clone());
        }
        self.fail_step(op, error)
    }

    /// Records the `outcome` of handing `count` more bytes of an operation to a transport.
    pub(crate) fn record_sent(
        &mut self,
        id: ConnectionId,
        lane: usize,
        op: OperationId,
        outcome: Outcome,
        count: usize,
    ) -> Step {
        match outcome {
            Outcome::NoRoom => return Step::NoRoom,
            Outcome::Later => self.await_completion(id, lane, op),
            Outcome::Done => {}
        }
        self.connections[id].lanes[lane].sent.count(count);
        let operation = &mut self.operations[op];
        operation.done += count;
        if operation.done == operation.end { Step::Last } else { Step::Partial }
    }

    /// Moves what has arrived of a frame's body into `room`, and returns the count.
    ///
    /// # Safety
    /// `room` must be writable.
    pub(crate) unsafe fn read_body(
        &mut self,
        id: ConnectionId,
        lane: usize,
        room: Buffer,
    ) -> ucs::Result<usize> {
        let interface = &mut self.interfaces[self.connections[id].lanes[lane].interface];
        // SAFETY: The caller promises that the room is writable.
        unsafe { interface.read_body_into(EndpointId(id), room) }
    }

    /// Makes an operation wait for the lane's next unclaimed completion.
    pub(crate) fn await_completion(&mut self, id: ConnectionId, lane: usize, op: OperationId) {
        self.operations[op].references += 1;
        let lane = &mut self.connections[id].lanes[lane];
        if lane.in_flight.is_empty() && !lane.carries_messages {
            self.interfaces.add_user(lane.interface);
        }
        lane.in_flight.push(op);
    }

    /// Accounts for a completion that no operation waits for. Completions are only counted, so it
    /// would otherwise be taken for that of a later operation.
    pub(crate) fn ignore_completion(&mut self, id: ConnectionId, lane: usize) {
        let op = self.add_operation(id, Operation::internal(Work::Join));
        self.await_completion(id, lane, op);
        self.release(op);
    }

    pub(crate) fn on_completed(&mut self, id: ConnectionId, index: usize, mut count: u64) {
        while let Some(op) = self.connections[id].lanes[index].in_flight.pop(&mut count) {
            let lane = &self.connections[id].lanes[index];
            if lane.in_flight.is_empty() && !lane.carries_messages {
                self.interfaces.remove_user(lane.interface);
            }
            if self.connections[id].redundancy.is_some() {
                self.reach_marks(id, index);
            }
            self.release(op);
        }
    }
}
