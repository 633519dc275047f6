//! Sending tagged and active messages, and the fast path that streams share with them.

use ucs::ptr_map::Key;
use uct::{EndpointId, Envelope, Flags, Outcome};

use super::connection::{Closing, Connection};
use super::dispatch::{Piece, Step};
use super::operation::{Operation, Work};
use super::posting::{Callback, Manner, Options, Posted, Summary, Token};
use super::rendezvous::Offer;
use super::throttle::Throttle;
use super::{ConnectionId, Data, Engine, frame};
use crate::select::Protocol;
use crate::{Error, Features, Result};

/// A message that could not go at once.
pub(super) struct Outgoing {
    /// The id and the word of its first frame.
    pub id: u8,
    pub word: u64,
    /// What goes before the data. For a rendezvous, all that goes.
    pub header: Vec<u8>,
    /// Chosen when its turn comes, since there may be no lanes yet when it is posted.
    pub protocol: Option<Protocol>,
    /// Whether its announcement holds a key to the data.
    pub is_readable: bool,
    /// Whether it completes only once it has been matched.
    pub is_synchronous: bool,
    /// Whether it must, or must not, be a rendezvous.
    pub is_announced: Option<bool>,
    /// Whether its announcement holds the data.
    pub is_enclosed: bool,
}

impl Outgoing {
    fn new(id: u8, word: u64, header: Vec<u8>) -> Self {
        Self {
            id,
            word,
            header,
            protocol: None,
            is_readable: false,
            is_synchronous: false,
            is_announced: None,
            is_enclosed: false,
        }
    }
}

/// The first frame of a message, and what goes before its data.
#[derive(Clone, Copy)]
pub(crate) struct Heading<'a> {
    id: u8,
    word: u64,
    header: &'a [u8],
}

impl Engine {
    #[inline(always)]
    pub(crate) fn tag_heading(&self, tag: u64) -> Result<Heading<'static>> {
        self.require(Features::TAG)?;
        Ok(Heading { id: frame::TAG, word: tag, header: &[] })
    }

    #[inline(always)]
    pub(crate) fn am_heading<'a>(&self, id: u16, header: &'a [u8]) -> Result<Heading<'a>> {
        self.require(Features::AM)?;
        if header.len() > frame::MAX_AM_HEADER {
            return Err(Error::HeaderTooLong { length: header.len(), limit: frame::MAX_AM_HEADER });
        }
        Ok(Heading { id: frame::AM, word: frame::am_word(id, header.len()), header })
    }

    #[inline(always)]
    pub(crate) fn stream_heading(&self, id: ConnectionId) -> Result<Heading<'static>> {
        self.require(Features::STREAM)?;
        if !self.connections[id].may_stream {
            return Err(self.refuse_stream(id));
        }
        Ok(Heading { id: frame::STREAM, word: 0, header: &[] })
    }

    #[cold]
    fn refuse_stream(&self, id: ConnectionId) -> Error {
        match &self.connections[id] {
            Connection { closing: Closing::No, peer, .. } => {
                ucs::error!(ConnectionReset, "{peer} no longer reads the stream").into()
            }
            _ => Error::Closed,
        }
    }

    /// # Safety
    /// The data must stay readable until the send ends.
    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        id: ConnectionId,
        heading: Heading<'_>,
        data: Data,
        options: Options,
    ) -> Result<Posted> {
        let data = match data.into_span() {
            // SAFETY: The caller's promise.
            Ok(span) => match self.send_at_once(id, heading, unsafe { &*span }, options.flags) {
                Outcome::Done => return Ok(Posted::Done(Summary::default())),
                Outcome::Later => return Ok(self.await_batch(id, options.callback)),
                Outcome::NoRoom => span.into(),
            },
            Err(data) => data,
        };
        // Made anew, they need be in memory only on this path.
        let (Heading { id: kind, word, header }, Options { callback, flags }) = (heading, options);
        self.post_message(id, Heading { id: kind, word, header }, data, Options { callback, flags })
    }

    /// # Safety
    /// As for [`Self::send`].
    #[inline(always)]
    pub(crate) unsafe fn send_active(
        &mut self,
        id: ConnectionId,
        mut heading: Heading<'_>,
        (data, manner): (Data, Manner),
        options: Options,
    ) -> Result<Posted> {
        heading.word |= if manner.wants_reply { frame::WANTS_REPLY } else { 0 };
        let is_small = || {
            heading.header.len().saturating_add(data.len()) < self.connections[id].gate.copied_below
        };
        if manner.is_announced.is_none_or(|is_announced| !is_announced && is_small()) {
            // SAFETY: The caller's promise.
            return unsafe { self.send(id, heading, data, options) };
        }
        let message = Outgoing { is_announced: manner.is_announced, ..self.outgoing(heading)? };
        self.post(id, Operation::new(Work::Message(message), data), options)
    }

    /// # Safety
    /// As for [`Self::send`].
    pub(crate) unsafe fn send_synchronously(
        &mut self,
        id: ConnectionId,
        tag: u64,
        data: Data,
        options: Options,
    ) -> Result<Posted> {
        self.require(Features::TAG)?;
        let message =
            Outgoing { is_synchronous: true, ..Outgoing::new(frame::TAG, tag, Vec::new()) };
        self.post(id, Operation::new(Work::Message(message), data), options)
    }

    /// Sends a copy of `payload` now, or does nothing.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        id: ConnectionId,
        heading: Heading<'_>,
        payload: &[u8],
    ) -> Result<bool> {
        if self.send_at_once(id, heading, payload, Flags::UNTRACKED) == Outcome::Done {
            return Ok(true);
        }
        self.try_send_slowly(id, heading, payload)
    }

    /// The fast path. A failure of the lane comes back as no room, and the slow path finds it.
    #[inline(always)]
    fn send_at_once(
        &mut self,
        id: ConnectionId,
        heading: Heading<'_>,
        payload: &[u8],
        flags: Flags,
    ) -> Outcome {
        let (Connection { gate, ledger, .. }, header) = (&mut self.connections[id], heading.header);
        let envelope = Envelope { id: heading.id, word: heading.word, flags };
        let length = header.len() + payload.len();
        let (result, tally) = if self.allowance < 0 {
            return Outcome::NoRoom;
        } else if header.is_empty() && length < gate.short_below {
            let interface = &mut self.ports[gate.port].interface;
            (interface.send_short(EndpointId(id), envelope, payload), &mut ledger.short)
        } else if length < gate.copied_below {
            let pack = |room: &mut [u8]| {
                let (start, rest) = room.split_at_mut(header.len());
                start.copy_from_slice(header);
                rest.copy_from_slice(payload);
            };
            let interface = &mut self.ports[gate.port].interface;
            (interface.send_packed(EndpointId(id), envelope, length, pack), &mut ledger.copied)
        } else {
            return Outcome::NoRoom;
        };
        match result {
            Ok(Outcome::NoRoom) => Outcome::NoRoom,
            Ok(outcome) => {
                tally.count(payload.len());
                if !header.is_empty() {
                    ledger.headers += header.len() as u64;
                }
                self.spend_allowance(length);
                self.note_sent(id);
                outcome
            }
            Err(error) => {
                self.on_lane_error(id, &error);
                Outcome::NoRoom
            }
        }
    }

    /// Takes about what a receiver needs to keep a frame of `length` bytes.
    #[inline(always)]
    pub(super) fn spend_allowance(&mut self, length: usize) {
        self.allowance -= length as isize + 64;
    }

    /// Why nothing that the peer may have to keep can start now, if that is so.
    pub(super) fn hold_back(&self, id: ConnectionId) -> Option<Step> {
        match self.connections[id].throttle.contains(Throttle::ALL) {
            true => Some(Step::Held),
            false => (self.allowance < 0).then_some(Step::NoRoom),
        }
    }

    /// The transport has a copy of the message, which is not complete until it has left the batch.
    fn await_batch(&mut self, id: ConnectionId, callback: Option<Callback>) -> Posted {
        let mut operation = Operation::notifying(Work::Join, Data::NONE, callback);
        (operation.holds, operation.is_own) = (0, true);
        let key = self.add_operation(id, operation);
        self.await_completion(id, 0, key);
        self.list_for_flush(id);
        Posted::Pending(Token(key))
    }

    #[cold]
    fn try_send_slowly(
        &mut self,
        id: ConnectionId,
        heading: Heading<'_>,
        payload: &[u8],
    ) -> Result<bool> {
        let connection = &mut self.connections[id];
        // Any throttle shuts the gate, also one that does not concern this kind of message.
        if !connection.throttle.is_empty() && !connection.is_throttled(heading.id) {
            connection.set_gate(true);
            let outcome = self.send_at_once(id, heading, payload, Flags::UNTRACKED);
            self.connections[id].update_gate();
            if outcome == Outcome::Done {
                return Ok(true);
            }
        }
        let (connection, length) = (&self.connections[id], heading.header.len() + payload.len());
        connection.status()?;
        match &connection.config {
            Some(config) if length >= config.copied_below => Err(Error::TooLargeToTry { length }),
            _ => Ok(false),
        }
    }

    #[inline(never)]
    fn post_message(
        &mut self,
        id: ConnectionId,
        heading: Heading<'_>,
        data: Data,
        options: Options,
    ) -> Result<Posted> {
        if heading.id == frame::STREAM {
            return self.post(id, Operation::new(Work::StreamSend, data), options);
        }
        let message = self.outgoing(heading)?;
        self.post(id, Operation::new(Work::Message(message), data), options)
    }

    fn outgoing(&mut self, heading: Heading<'_>) -> Result<Outgoing> {
        let mut header = Vec::new();
        if !heading.header.is_empty() {
            header = self.buffers.take(heading.header.len())?;
            header.extend_from_slice(heading.header);
        }
        Ok(Outgoing::new(heading.id, heading.word, header))
    }

    /// Sends the next frame of the message at the head of the queue.
    pub(super) fn step_message(&mut self, id: ConnectionId, key: Key) -> ucs::Result<Step> {
        let done = self.operations[key].done;
        if done == 0
            && let Some(step) = self.hold_back(id)
        {
            return Ok(step);
        }
        let protocol = match self.choose_protocol(id, key) {
            Ok(protocol) => protocol,
            Err(error) => return Ok(self.give_up(key, error)),
        };
        let operation = &self.operations[key];
        let Work::Message(message) = &operation.work else { unreachable!("it is a message") };
        let in_place = protocol == Protocol::ZeroCopy;
        let piece = Piece { in_place, ..Piece::new(message.id, message.word) };
        // In place, each of several buffers takes a frame of its own.
        let is_one_piece = operation.end <= self.room(id, &piece)
            && (!in_place || operation.data.whole().is_some());
        let total = [operation.end as u64];
        let piece = match operation.done {
            0 if is_one_piece => piece,
            0 => Piece { id: piece.id | frame::FIRST, numbers: &total, ..piece },
            _ => Piece { id: frame::MORE, ..piece },
        };
        let step = self.send_piece(id, key, piece)?;
        self.spend_allowance(self.operations[key].done - done);
        self.note_sent(id);
        if step == Step::Last {
            self.count_sent(id, key, protocol);
            if protocol.is_rendezvous() {
                self.on_announced(id, key);
            }
        }
        Ok(step)
    }

    fn choose_protocol(&mut self, id: ConnectionId, key: Key) -> Result<Protocol> {
        let Operation { work, data, .. } = &self.operations[key];
        let Work::Message(message) = work else { unreachable!("it is a message") };
        if let Some(protocol) = message.protocol {
            return Ok(protocol);
        }
        let must_keep_data = self.connections[id].is_throttled(message.id);
        let length = data.len();
        let may_map = length >= self.connections[id].config().mapped_from
            && message.is_announced != Some(false);
        let mapping = may_map.then(|| self.offer_for_mapping(id, key)).flatten();

        let (config, operation) = (self.connections[id].config(), &mut self.operations[key]);
        let Work::Message(message) = &mut operation.work else { unreachable!("it is a message") };
        let table = if operation.data.is_coarse() { &config.contiguous } else { &config.packed };
        let mut protocol = table.lookup(length);
        let is_one_frame = matches!(protocol, Protocol::Short | Protocol::Copied);
        let is_recallable = is_one_frame
            && must_keep_data
            && !message.is_synchronous
            && !matches!(operation.data, Data::Pack(_));
        if mapping.is_some() {
            protocol = Protocol::RendezvousMapped;
        } else if protocol.is_rendezvous() && message.is_announced == Some(false) {
            protocol = if operation.data.is_coarse() && length >= config.zero_copy_from[0] {
                Protocol::ZeroCopy
            } else {
                Protocol::Fragmented
            };
        } else if !protocol.is_rendezvous()
            && (message.is_synchronous || message.is_announced == Some(true) || must_keep_data)
        {
            // What would have been one copied frame saves the round trip of asking for it.
            message.is_enclosed = is_one_frame && !must_keep_data;
            protocol = Protocol::Rendezvous;
        }
        message.protocol = Some(protocol);
        operation.end = message.header.len() + length;
        if protocol.is_rendezvous() {
            let other = match protocol {
                Protocol::RendezvousGet => Offer::Reading,
                _ if is_recallable => Offer::Recall,
                _ => Offer::Nothing,
            };
            self.announce(id, key, mapping.map_or(other, Offer::Mapping))?;
        }
        Ok(protocol)
    }
}
