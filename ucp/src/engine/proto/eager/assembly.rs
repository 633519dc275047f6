//! Incoming frames: which protocol each belongs to, and putting fragments together.

use std::mem;

use ucs::Status;
use ucs::ptr_map::Key;
use uct::Message;

use super::body::Destination;
use super::frame::{self, Violation};
use super::posting::{Callback, Summary};
use super::{ConnectionId, Engine};

/// Memory is set aside for a fragmented message as it arrives, and this much on the peer's word.
const FIRST_RESERVATION: usize = 1 << 20;

/// Something for the program, which a round stops to hand over.
pub(crate) enum Delivery {
    Message(Arrival),
    /// A put with this notice has landed.
    Notice(ConnectionId, u32),
    /// A receive has succeeded.
    Received(Callback, Summary),
}

/// An active message, for its handler. The bytes are on loan until the round goes on.
pub(crate) struct Arrival {
    pub connection: ConnectionId,
    pub id: u16,
    pub header: *const [u8],
    /// The data, or its announcement.
    pub body: *const [u8],
    pub is_announced: bool,
    pub wants_reply: bool,
}

/// Where the fragments of a message are going. One message is under way at a time.
pub(super) enum Assembly {
    /// Into the receive that it matched.
    Matched(Key),
    /// Into memory of ours. It is matched when it is whole, which keeps the order of messages.
    Buffered { id: u8, word: u64, length: usize, bytes: Vec<u8> },
}

impl Engine {
    pub(super) fn on_frame(
        &mut self,
        id: ConnectionId,
        message: Message<'_>,
    ) -> Result<Option<Delivery>, Violation> {
        let Message { word, payload, remaining, .. } = message;
        let (destination, bytes) = match message.id {
            ..frame::FIRST if remaining == 0 => {
                return self.on_whole(id, message.id, word, payload);
            }
            ..frame::FIRST => {
                (self.begin_assembly(id, message, payload.len() + remaining)?, payload)
            }
            frame::FIRST..frame::MORE => {
                let ([length], bytes) = frame::split(payload)?;
                self.begin_assembly(id, message, length as usize)?;
                (self.continue_assembly(id, bytes.len() + remaining)?, bytes)
            }
            frame::MORE => (self.continue_assembly(id, payload.len() + remaining)?, payload),
            frame::DATA => {
                let ([offset], bytes) = frame::split(payload)?;
                (self.on_data(id, word, offset as usize, bytes.len() + remaining)?, bytes)
            }
            frame::PUT => {
                let ([region], bytes) = frame::split(payload)?;
                (self.on_put(id, region, word, bytes.len() + remaining), bytes)
            }
            frame::REPLY => (self.on_reply(id, message)?, payload),
            frame::STREAM => {
                self.connections[id].ledger.stream.count(payload.len() + remaining);
                (Destination::Stream, payload)
            }
            _ if remaining > 0 => return Err(Violation("an oversized frame")),
            frame::NOTICE => return self.on_put_notice(id, word, frame::split(payload)?.0),
            _ => return self.on_signal(id, message).map(|()| None),
        };
        self.receive_body(id, destination, bytes, remaining)
    }

    fn on_signal(&mut self, id: ConnectionId, message: Message<'_>) -> Result<(), Violation> {
        let Message { word, payload, .. } = message;
        match message.id {
            frame::READY => self.on_ready(id, word, frame::split(payload)?.0)?,
            frame::DONE => {
                let [code] = frame::split(payload)?.0;
                self.on_done(id, word, (code != 0).then(|| Status::from_code(code as i32)))
            }
            frame::WITHDRAW => self.on_withdraw(id, word, frame::split(payload)?.0 == [1]),
            frame::RECALL => self.on_recall(id, word)?,
            frame::RECALLED => self.on_recalled(id, word, payload),
            frame::HELP => self.on_help(id, word, frame::split(payload)?.0),
            frame::HELPED => self.on_helped(id, word),
            frame::GET => self.on_get(id, word, frame::split(payload)?.0)?,
            frame::ATOMIC => self.on_atomic(id, word, frame::split(payload)?.0)?,
            frame::FLUSH => self.on_flush(id)?,
            frame::THROTTLE => self.on_throttle(id, word),
            frame::POLL => self.on_poll(id, word),
            frame::UNREAD => self.connections[id].may_stream = false,
            frame::BYE => self.on_bye(id),
            _ => return Err(Violation("an unknown kind of frame")),
        }
        Ok(())
    }

    /// A tagged or active message, or an announcement, of which every byte is here.
    fn on_whole(
        &mut self,
        id: ConnectionId,
        kind: u8,
        word: u64,
        bytes: &[u8],
    ) -> Result<Option<Delivery>, Violation> {
        let is_announced = kind & frame::RENDEZVOUS != 0;
        if kind & frame::AM != 0 {
            let arrival = arrival(id, word, bytes, is_announced)?;
            let (header, mut length) = (arrival.header.len(), arrival.body.len());
            if is_announced {
                length = self.check_announcement(id, &bytes[header..])?.length;
            }
            self.connections[id].ledger.active.count(length.saturating_add(header));
            return Ok(Some(Delivery::Message(arrival)));
        }
        match is_announced {
            true => self.on_tag_announced(id, word, bytes).map(|()| None),
            false => {
                self.connections[id].ledger.tagged.count(bytes.len());
                Ok(self.on_tagged(id, word, bytes))
            }
        }
    }

    fn begin_assembly(
        &mut self,
        id: ConnectionId,
        first: Message<'_>,
        length: usize,
    ) -> Result<Destination, Violation> {
        if self.connections[id].assembly.is_some() {
            return Err(Violation("a message began inside another"));
        }
        let (kind, word) = (first.id & !frame::FIRST, first.word);
        let receive =
            if kind == frame::TAG { self.match_fragments(id, word, length) } else { None };
        if receive.is_none() && length > self.budget.longest_message() {
            return Err(Violation("an eager message with no receive is above UCX_MAX_OVERRUN"));
        }
        let assembly = receive.map(Assembly::Matched).unwrap_or_else(|| {
            let bytes = self.buffers.take(length.min(FIRST_RESERVATION)).unwrap_or_default();
            Assembly::Buffered { id: kind, word, length, bytes }
        });
        self.connections[id].assembly = Some(assembly);
        self.continue_assembly(id, 0)
    }

    /// Where the next `count` bytes of the message go.
    fn continue_assembly(
        &mut self,
        id: ConnectionId,
        count: usize,
    ) -> Result<Destination, Violation> {
        let (missing, destination) = match &self.connections[id].assembly {
            None => return Err(Violation("a fragment of no message")),
            Some(Assembly::Buffered { length, bytes, .. }) => {
                (length.saturating_sub(bytes.len()), Destination::Assembly)
            }
            &Some(Assembly::Matched(key)) => {
                let operation = &self.operations[key];
                (
                    operation.end.saturating_sub(operation.done),
                    Destination::Operation { key, offset: operation.done },
                )
            }
        };
        if count > missing {
            Err(Violation("a message outgrew its length"))
        } else {
            Ok(destination)
        }
    }

    /// Takes up a buffered message if all of it has arrived.
    pub(super) fn end_assembly(&mut self, id: ConnectionId) -> Result<Option<Delivery>, Violation> {
        let is_whole = |assembly: &mut Assembly| matches!(assembly, Assembly::Buffered { length, bytes, .. } if bytes.len() >= *length);
        let Some(Assembly::Buffered { id: kind, word, bytes, .. }) =
            self.connections[id].assembly.take_if(is_whole)
        else {
            return Ok(None);
        };
        if kind == frame::TAG {
            self.on_tagged_buffer(id, word, bytes);
            return Ok(None);
        }
        let delivery = self.on_whole(id, kind, word, &bytes);
        self.buffers.give(mem::replace(&mut self.round.message, bytes));
        delivery
    }

    /// Frees the memory of the active message whose handler has just run, if it was ours.
    pub(crate) fn end_delivery(&mut self) {
        if self.round.message.capacity() > 0 {
            self.buffers.give(mem::take(&mut self.round.message));
        }
    }
}

#[inline(always)]
pub(super) fn arrival(
    connection: ConnectionId,
    word: u64,
    bytes: &[u8],
    is_announced: bool,
) -> Result<Arrival, Violation> {
    let (id, header_length) = frame::split_am_word(word);
    let (header, body) =
        bytes.split_at_checked(header_length).ok_or(Violation("a header outgrew its message"))?;

    Ok(Arrival {
        connection,
        id,
        header,
        body,
        is_announced,
        wants_reply: word & frame::WANTS_REPLY != 0,
    })
}
