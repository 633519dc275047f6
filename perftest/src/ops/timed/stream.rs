//! A stream of bytes, which the receiver cuts into messages by counting.

use std::ptr;

use ucp::Result;
use ucp::mode::Mode;

use super::requests::Connection;
use super::{Completions, TimedOps};
use crate::ops::post::LocalBuffer;
use crate::ops::post::protocol::Post;
use crate::ops::waiter::Waiter;
use crate::options::Parameters;

pub(crate) struct Stream<'a, M: Mode, const PLAIN: bool> {
    connection: Connection<'a, M, PLAIN>,
    /// The reader for `-r recv_data`, which posts no receives.
    reader: Option<DataReader>,
}

/// The position in a stream that is read from the library's own buffers.
struct DataReader {
    wanted: u64,
    /// The message that the next byte belongs to, and how many of its bytes have come.
    number: u64,
    filled: usize,
    /// Whether the bytes are copied to their slots.
    copies: bool,
}

impl<'a, M: Mode, const PLAIN: bool> Stream<'a, M, PLAIN> {
    pub(crate) fn new(connection: Connection<'a, M, PLAIN>, parameters: &Parameters) -> Self {
        let reader = DataReader { wanted: 0, number: 1, filled: 0, copies: parameters.checked };
        Self { connection, reader: parameters.takes_data.then_some(reader) }
    }

    /// Takes what has come, until the expected messages are whole.
    fn take(&mut self) -> Result<()> {
        let (Some(reader), slots) = (&mut self.reader, self.connection.buffers.incoming) else {
            return Ok(());
        };
        while reader.number <= reader.wanted
            && let Some(bytes) = self.connection.endpoint.stream_take()?
        {
            if bytes.is_empty() {
                return Err(ucs::error!(ConnectionReset, "the peer's stream ended early").into());
            }
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let count = rest.len().min(slots.size() - reader.filled);
                if reader.copies {
                    // SAFETY: The slot has room for these bytes, and is not read until it is full.
                    unsafe {
                        slots.buffer(reader.number, None).write(reader.filled, &rest[..count])
                    };
                }
                (rest, reader.filled) = (&rest[count..], reader.filled + count);
                if reader.filled == slots.size() {
                    (reader.number, reader.filled) = (reader.number + 1, 0);
                }
            }
        }
        Ok(())
    }
}

impl<M: Mode, const PLAIN: bool> TimedOps for Stream<'_, M, PLAIN> {
    const PLAIN: bool = PLAIN;

    fn completions(&self) -> &impl Completions {
        &self.connection
    }

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        self.connection.post(number, Post::Stream, self.connection.outgoing(number))
    }

    #[inline(always)]
    fn expect(&mut self, number: u64) -> Result<()> {
        match &mut self.reader {
            Some(reader) if !PLAIN => reader.wanted = number,
            _ => {
                return self.connection.post(
                    number,
                    Post::StreamReceive,
                    self.connection.incoming(number),
                );
            }
        }
        self.take()
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        match &self.reader {
            Some(reader) if !PLAIN => reader.number > number,
            _ => self.connection.requests.receives.is_complete(number),
        }
    }

    /// Sends one byte, the only one in this direction in a one-way test.
    fn confirm(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.connection.post(
            end,
            Post::Stream,
            LocalBuffer::new(ptr::from_ref(&0).cast_mut(), 1),
        )?;
        waiter.until(self, |ops| ops.is_complete(end))
    }

    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        let byte = LocalBuffer::new(self.connection.buffers.incoming.pointer(end), 1);
        self.connection.post(end, Post::StreamReceive, byte)?;
        waiter.until(self, |ops| ops.connection.requests.receives.is_complete(end))
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()?;
        if PLAIN { Ok(()) } else { self.take() }
    }
}
