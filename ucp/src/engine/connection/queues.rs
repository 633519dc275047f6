//! A connection's queues: what goes next, in which pieces, and what waits for room.

use ucs::ptr_map::Key;
use uct::{Buffer, EndpointId, Envelope, Features, Flags, Outcome};

use super::connection::Notice;
use super::flush::Purpose;
use super::frame::Violation;
use super::operation::{Operation, Work};
use super::posting::{Options, Posted};
use super::tags::{Receive, Stage};
use super::{ConnectionId, Engine, frame};
use crate::{Error, Result};

/// What came of one attempt to move a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Part of the operation at its head has gone.
    Part,
    /// The last of it has gone.
    Last,
    /// The transport is full, so the attempt is repeated at each progress.
    NoRoom,
    /// It is empty, or waits for an event that will schedule the connection again.
    Held,
}

/// The frame in which the next of an operation's bytes go.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub lane: usize,
    pub id: u8,
    pub word: u64,
    /// They go before the bytes.
    pub numbers: &'a [u64],
    /// Whether the transport reads the bytes from where they are.
    pub in_place: bool,
    /// A limit on them, besides the transport's.
    pub most: usize,
}

impl Piece<'_> {
    /// As many bytes as fit, copied, on the message lane.
    pub(super) fn new(id: u8, word: u64) -> Self {
        Self { lane: 0, id, word, numbers: &[], in_place: false, most: usize::MAX }
    }
}

impl Engine {
    /// Queues an operation of the program's behind its earlier ones.
    pub(super) fn post(
        &mut self,
        id: ConnectionId,
        mut operation: Operation,
        options: Options,
    ) -> Result<Posted> {
        self.check_mail();
        self.connections[id].status()?;
        if isize::try_from(operation.end).is_err() {
            return Err(ucs::error!(ExceedsLimit, "{} bytes are too many", operation.end).into());
        }
        self.admit()?;
        (operation.is_own, operation.flags) = (true, options.flags);
        let key = self.enqueue(id, operation);
        self.hand_over(key, options)
    }

    pub(super) fn enqueue(&mut self, id: ConnectionId, mut operation: Operation) -> Key {
        operation.epoch = self.connections[id].failures.epoch;
        let is_flush = matches!(operation.work, Work::Flush { purpose: Purpose::Request, .. });
        let key = self.add_operation(id, operation);
        if is_flush {
            self.cover_failures(id, key);
        }
        self.list_for_flush(id);
        let posted = &mut self.connections[id].posted;
        posted.push_back(key);
        if posted.len() == 1 {
            self.dispatch(id);
        }
        key
    }

    pub(super) fn notify_peer(&mut self, id: ConnectionId, notice: Notice) {
        if let Some(key) = notice.holds {
            self.operations[key].holds += 1;
        }
        let notices = &mut self.connections[id].notices;
        notices.push_back(notice);
        if notices.len() * size_of::<Notice>() > self.budget.overrun_limit {
            self.on_violation(
                id,
                Violation("the answers that it leaves unread fill UCX_MAX_OVERRUN"),
            );
        }
        self.schedule(id);
    }

    /// Has the connection's queues looked at before the present call, or the next progress, ends.
    pub(super) fn schedule(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.update_gate();
        if !connection.is_scheduled {
            connection.is_scheduled = true;
            self.scheduled.push(id);
        }
    }

    /// Moves every scheduled connection, and returns the number of steps.
    pub(super) fn dispatch_scheduled(&mut self) -> usize {
        let (count, mut steps) = (self.scheduled.len(), 0);
        for index in 0..count {
            let id = self.scheduled[index];
            self.connections[id].is_scheduled = false;
            steps += self.dispatch(id);
        }
        self.scheduled.drain(..count);
        steps
    }

    /// Sends what the connection's lanes will take, and returns the number of steps.
    pub(super) fn dispatch(&mut self, id: ConnectionId) -> usize {
        let mut steps = 0;
        while self.connections[id].is_open() {
            match self.step(id) {
                Ok(Step::Part | Step::Last) => steps += 1,
                Ok(Step::NoRoom) => {
                    self.schedule(id);
                    break;
                }
                Ok(Step::Held) if self.advance_close(id) => steps += 1,
                Ok(Step::Held) => break,
                Err(error) => self.on_lane_error(id, &error),
            }
        }
        self.connections[id].update_gate();
        steps
    }

    /// Notices go first. The other two queues take turns, so that neither a long transfer nor a
    /// stream of new messages starves the other.
    fn step(&mut self, id: ConnectionId) -> ucs::Result<Step> {
        if !self.connections[id].notices.is_empty() {
            return self.step_notices(id);
        }
        let posted = self.step_posted(id)?;
        if !self.connections[id].is_open() {
            return Ok(posted);
        }
        Ok(match (posted, self.step_transfers(id)?) {
            (Step::Held, step) | (step, Step::Held) => step,
            (Step::NoRoom, Step::NoRoom) => Step::NoRoom,
            _ => Step::Part,
        })
    }

    fn step_notices(&mut self, id: ConnectionId) -> ucs::Result<Step> {
        let Notice { id: frame, word, numbers, holds } = self.connections[id].notices[0];
        let has_gone = match holds {
            Some(send) if frame == frame::RECALLED => self.send_recalled(id, send)?,
            _ => self.send_numbers(id, frame, word, &numbers)?,
        };
        if !has_gone {
            return Ok(Step::NoRoom);
        }
        self.connections[id].notices.pop_front();
        holds.into_iter().for_each(|key| self.release(key));
        Ok(Step::Last)
    }

    fn step_posted(&mut self, id: ConnectionId) -> ucs::Result<Step> {
        let connection = &self.connections[id];
        let Some(&key) = connection.posted.front().filter(|_| !connection.is_barred) else {
            return Ok(Step::Held);
        };
        if self.is_progressing() && connection.posted.len() == 1 {
            // The burst ends here, and has had the progress that it was waiting for.
            self.operations[key].flags -= Flags::MAY_WAIT;
        }
        let step = match self.operations[key].work {
            Work::Message(_) => self.step_message(id, key)?,
            Work::StreamSend => self.step_stream(id, key)?,
            Work::Notice { .. } => self.step_notice(id, key)?,
            Work::Fence => self.step_fence(id, key),
            Work::Flush { purpose, .. } => self.step_flush(id, key, purpose)?,
            _ => self.step_access(id, key)?,
        };
        if step == Step::Last {
            self.connections[id].posted.pop_front();
            self.release(key);
        }
        Ok(step)
    }

    fn step_transfers(&mut self, id: ConnectionId) -> ucs::Result<Step> {
        let Some(&key) = self.connections[id].transfers.front() else { return Ok(Step::Held) };
        let step = match self.operations[key].work {
            Work::Supply { receive } => {
                let step = self.step_supply(id, key, receive)?;
                self.connections[id].supplies -= usize::from(step == Step::Last);
                self.note_sent(id);
                step
            }
            Work::Reply(_) => self.step_reply(id, key)?,
            Work::Receive(Receive { stage: Stage::Copying(_), .. }) => self.step_copy(id, key),
            _ => self.step_fetch(id, key),
        };
        if step == Step::Last {
            self.connections[id].transfers.pop_front();
            self.release(key);
        }
        Ok(step)
    }

    /// Has an operation leave its queue with an error.
    #[cold]
    pub(super) fn give_up(&mut self, key: Key, error: Error) -> Step {
        self.operations[key].set_error(error);
        Step::Last
    }

    /// Sends a frame of numbers on the message lane at once, and says whether there was room.
    pub(super) fn send_numbers(
        &mut self,
        id: ConnectionId,
        frame: u8,
        word: u64,
        numbers: &[u64],
    ) -> ucs::Result<bool> {
        let envelope = Envelope { id: frame, word, flags: Flags::UNTRACKED };
        Ok(self.send_numbers_as(id, envelope, numbers)? != Outcome::NoRoom)
    }

    /// The same with the flags of `envelope`.
    pub(super) fn send_numbers_as(
        &mut self,
        id: ConnectionId,
        envelope: Envelope,
        numbers: &[u64],
    ) -> ucs::Result<Outcome> {
        let lane = &mut self.connections[id].lanes[0];
        let (interface, length) = (&mut self.ports[lane.port].interface, 8 * numbers.len());
        let pack = |room: &mut [u8]| _ = frame::write(numbers, room);
        let outcome = interface.send_packed(EndpointId(id), envelope, length, pack)?;
        if outcome != Outcome::NoRoom {
            lane.sent.count(length);
        }
        Ok(outcome)
    }

    /// How many of an operation's bytes fit into `piece`.
    pub(super) fn room(&self, id: ConnectionId, piece: &Piece<'_>) -> usize {
        let attributes = &self.connections[id].config().lanes[piece.lane].attributes;
        let limit = if piece.in_place { attributes.max_gathered } else { attributes.max_packed };
        (limit - 8 * piece.numbers.len()).min(piece.most)
    }

    /// Whether the data of an operation, whose destination is known, should be sent in place.
    pub(super) fn suits_zero_copy(&self, id: ConnectionId, lane: usize, key: Key) -> bool {
        let operation = &self.operations[key];
        operation.data.is_coarse()
            && operation.end >= self.connections[id].config().zero_copy_from[lane]
    }

    /// Sends as many of an operation's remaining bytes as fit: a message's header, then its data.
    pub(super) fn send_piece(
        &mut self,
        id: ConnectionId,
        key: Key,
        piece: Piece<'_>,
    ) -> ucs::Result<Step> {
        let room = self.room(id, &piece);
        let port = self.connections[id].lanes[piece.lane].port;
        // Such a transport knows best how to copy into its own memory. The lane's attributes cannot
        // tell, since it lacks whatever the peer has denied.
        let copies =
            !self.context.resources()[port].capabilities.features.contains(Features::GATHER);
        let interface = &mut self.ports[port].interface;
        let Operation { work, data, done, end, flags, .. } = &mut self.operations[key];

        // Whole cache lines keep the copies of the later pieces aligned.
        let count =
            if *end - *done <= room { *end - *done } else { (room & !63).max(room.min(64)) };
        let header = if let Work::Message(message) = work { &message.header[..] } else { &[] };
        let (offset, header) =
            (done.saturating_sub(header.len()), &header[header.len().min(*done)..]);
        let header = &header[..header.len().min(count)];
        let is_all = |part: &Buffer| part.length > 0 && header.len() + part.length == count;
        let part = data.run(offset, count - header.len());
        let part = part.filter(|part| piece.in_place || copies && is_all(part));
        let count = part.map_or(count, |part| header.len() + part.length);
        // A frame is what one call of a pack callback gives, unless it must be the whole message.
        let count = match data.stage(offset, count - header.len(), piece.id < frame::FIRST) {
            Ok(staged) => header.len() + staged,
            Err(error) => return Ok(self.on_pack_failed(id, key, error)),
        };
        let flags = match *done + count == *end {
            true => *flags,
            // The next piece may take another lane, or be held back.
            false if room == piece.most => Flags::empty(),
            false => Flags::MORE,
        };
        let envelope = Envelope { id: piece.id, word: piece.word, flags };
        let outcome = match part {
            Some(part) => {
                let mut numbers = [0; 32];
                let numbers = &mut numbers[..8 * piece.numbers.len()];
                frame::write(piece.numbers, numbers);
                let parts = [Buffer::new(header.as_ptr(), header.len()), part];
                let parts = &parts[usize::from(header.is_empty())..];
                // SAFETY: The operation keeps both until it ends, and a hold delays that.
                unsafe { interface.send_gathered(EndpointId(id), envelope, numbers, parts) }
            }
            None => interface.send_packed(
                EndpointId(id),
                envelope,
                8 * piece.numbers.len() + count,
                |room| {
                    let (start, rest) =
                        frame::write(piece.numbers, room).split_at_mut(header.len());
                    start.copy_from_slice(header);
                    data.read(offset, rest);
                },
            ),
        };
        let step = self.account(id, piece.lane, key, outcome?, count);
        if step != Step::NoRoom {
            self.connections[id].lanes[piece.lane].sent.bytes += 8 * piece.numbers.len() as u64;
        }
        Ok(step)
    }

    /// The connection ends too if the peer is expecting bytes that will now never come.
    #[cold]
    fn on_pack_failed(&mut self, id: ConnectionId, key: Key, error: Error) -> Step {
        let Operation { work, done, .. } = &self.operations[key];
        match work {
            Work::Message(_) | Work::StreamSend if *done == 0 => {}
            Work::Put { .. } => {}
            _ => self.doom(id, error.clone()),
        }
        self.give_up(key, error)
    }

    /// Records what a transport said to `count` more bytes of an operation.
    pub(super) fn account(
        &mut self,
        id: ConnectionId,
        lane: usize,
        key: Key,
        outcome: Outcome,
        count: usize,
    ) -> Step {
        match outcome {
            Outcome::NoRoom => return Step::NoRoom,
            Outcome::Later => self.await_completion(id, lane, key),
            Outcome::Done => {}
        }
        self.connections[id].lanes[lane].sent.count(count);
        let operation = &mut self.operations[key];
        operation.done += count;
        if operation.done == operation.end { Step::Last } else { Step::Part }
    }

    pub(super) fn await_completion(&mut self, id: ConnectionId, lane: usize, key: Key) {
        self.operations[key].holds += 1;
        let lane = &mut self.connections[id].lanes[lane];
        let is_news = lane.in_flight.is_empty() && !lane.carries_messages;
        lane.in_flight.push(key);
        if let (true, port) = (is_news, lane.port) {
            self.listen(port, 1);
        }
    }

    pub(super) fn on_completed(&mut self, id: ConnectionId, lane: usize, mut count: u64) {
        while let Some(key) = self.connections[id].lanes[lane].in_flight.pop(&mut count) {
            let lane = &self.connections[id].lanes[lane];
            if lane.in_flight.is_empty() && !lane.carries_messages {
                self.listen(lane.port, -1);
            }
            self.release(key);
        }
    }
}
