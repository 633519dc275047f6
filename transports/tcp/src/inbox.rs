//! The receive buffer, which cuts a socket's bytes into messages. It does no I/O itself.
#![forbid(unsafe_code)]

use uct::{Message, Result};

use crate::frame::{ACK_REQUEST, Header, MAX_COPIED};

/// The buffer has the first size until a read fills it, so that a quiet peer costs little.
const FIRST_CAPACITY: usize = 1 << 10;
const CAPACITY: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Inbox {
    /// The bytes move only in [`Self::compact`], since messages are lent from here.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// What the host has yet to fetch of the message that was delivered in part.
    body: usize,
}

impl Inbox {
    /// The bytes that remain of a message that was delivered in part.
    pub(crate) fn body(&self) -> usize {
        self.body
    }

    /// Whether [`Self::next`] would return a message or an error.
    pub(crate) fn has_message(&self) -> bool {
        !matches!(self.peek(), Ok(None))
    }

    /// Whether bytes are waiting that belong to a message's body.
    pub(crate) fn has_body_bytes(&self) -> bool {
        self.body > 0 && self.start < self.end
    }

    /// Takes an [`ACK_REQUEST`] if one is next, and says whether it did.
    #[inline]
    pub(crate) fn take_ack_request(&mut self) -> bool {
        let is_next = self.body == 0 && self.buffer[self.start..self.end].starts_with(&ACK_REQUEST);
        self.start += if is_next { ACK_REQUEST.len() } else { 0 };
        is_next
    }

    /// Takes the next message, or the start of a large one.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Message<'_>>> {
        let Some((Header { length, id, padding, word }, present)) = self.peek()? else {
            return Ok(None);
        };
        self.start += Header::SIZE + padding + present;
        let payload = &self.buffer[self.start - present..self.start];
        self.body = length - present;
        Ok(Some(Message { id, word, payload, remaining: self.body }))
    }

    /// Takes up to `most` waiting bytes of a message's body.
    pub(crate) fn take_body(&mut self, most: usize) -> &[u8] {
        let count = most.min(self.body).min(self.end - self.start);
        self.body -= count;
        self.start += count;
        &self.buffer[self.start - count..self.start]
    }

    /// Counts bytes of the body that went straight to their destination.
    pub(crate) fn skip_body(&mut self, count: usize) {
        self.body -= count;
    }

    /// Reclaims the space of the messages that were taken, which ends their loan.
    pub(crate) fn compact(&mut self) {
        if self.end == self.buffer.len() {
            self.buffer.resize(if self.end == 0 { FIRST_CAPACITY } else { CAPACITY }, 0);
        }
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
    }

    /// Returns the free space to read into, which holds no lent message.
    pub(crate) fn space(&mut self) -> &mut [u8] {
        &mut self.buffer[self.end..]
    }

    /// Counts bytes that were read into [`Self::space`].
    pub(crate) fn filled(&mut self, count: usize) {
        self.end += count;
    }

    /// The next header, and how much of its payload is here, if that is enough to deliver.
    #[inline]
    fn peek(&self) -> Result<Option<(Header, usize)>> {
        let waiting = &self.buffer[self.start..self.end];
        let (0, Some((&header, rest))) = (self.body, waiting.split_first_chunk()) else {
            return Ok(None);
        };
        let header = Header::decode(header)?;
        let Some(rest) = rest.get(header.padding..) else { return Ok(None) };
        let needed = if header.length > MAX_COPIED { Message::MIN_START } else { header.length };
        Ok((rest.len() >= needed).then_some((header, rest.len().min(header.length))))
    }
}
