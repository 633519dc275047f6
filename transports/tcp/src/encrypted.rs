//! The step between an encrypted endpoint's frames and its socket.
//!
//! The outbox holds only records, so its offsets are those of the socket. The frames of a burst wait here
//! to share a record, but only behind bytes in the outbox, whose next write takes them along.

use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use uct::transport::{Cipher, Records};
use uct::{Buffer, Result};

use crate::outbox::Outbox;

/// The most that one TLS record carries.
const RECORD: usize = 16 << 10;

/// The buffer for reads has the first size until one fills it, so that a quiet peer costs little.
const FIRST_READ: usize = 1 << 10;
const FULL_READ: usize = 128 << 10;

pub(crate) struct Encrypted {
    cipher: Cipher,
    /// The frames that have yet to be encrypted.
    pub frames: Outbox,
    /// Holds a part of those, or what has just been read.
    scratch: Vec<u8>,
    /// What was decrypted beyond a reader's room is `surplus[taken..]`.
    surplus: Vec<u8>,
    taken: usize,
    /// Whether the last call of [`Self::read`] has seen the end of what the socket holds.
    is_drained: bool,
}

impl Encrypted {
    pub(crate) fn new(cipher: Cipher) -> Self {
        let (frames, scratch, surplus) = (Outbox::default(), vec![0; FIRST_READ], Vec::new());
        Self { cipher, frames, scratch, surplus, taken: 0, is_drained: false }
    }

    /// Whether the waiting frames would fill a record.
    pub(crate) fn is_full(&self) -> bool {
        self.frames.len() >= RECORD
    }

    /// Adds the records of the waiting frames to `outbox`.
    pub(crate) fn seal(&mut self, outbox: &mut Outbox) -> Result<()> {
        while !self.frames.is_empty() {
            let length = self.frames.len().min(RECORD);
            if self.scratch.len() < length {
                self.scratch.resize(RECORD, 0);
            }
            self.frames.move_to(&mut self.scratch[..length]);
            self.cipher.seal(&self.scratch[..length], &mut |records| outbox.append(records))?;
        }
        Ok(())
    }

    /// Whether another read may give more, even though the socket reports nothing new.
    pub(crate) fn has_more(&self) -> bool {
        self.taken < self.surplus.len() || !self.is_drained
    }

    /// Reads as `readv` does. The outer error is that of a record which cannot be decrypted.
    ///
    /// # Safety
    /// The spans must be writable.
    pub(crate) unsafe fn read(
        &mut self,
        socket: impl AsFd,
        mut spans: [Buffer; 2],
    ) -> Result<Result<usize, Errno>> {
        let mut scatter = |mut bytes: &[u8]| {
            let whole = bytes.len();
            for span in &mut spans {
                let (part, rest) = bytes.split_at(span.length.min(bytes.len()));
                // SAFETY: The span is writable, and has room for the part.
                unsafe { span.pointer.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
                *span =
                    Buffer::new(span.pointer.wrapping_add(part.len()), span.length - part.len());
                bytes = rest;
            }
            whole - bytes.len()
        };
        let mut count = scatter(&self.surplus[self.taken..]);
        (self.taken, self.is_drained) = (self.taken + count, false);
        while count == 0 {
            self.surplus.clear();
            self.taken = 0;
            let received = net::recv(&socket, &mut self.scratch[..], RecvFlags::DONTWAIT);
            let received = received.map(|(length, _)| length);
            self.is_drained = received != Ok(self.scratch.len());
            let Ok(length @ 1..) = received else { return Ok(received) };
            self.cipher.open(&self.scratch[..length], &mut |plain| {
                let placed = scatter(plain);
                self.surplus.extend_from_slice(&plain[placed..]);
                count += placed;
            })?;
            if !self.is_drained {
                self.scratch.resize(FULL_READ, 0);
            }
        }
        Ok(Ok(count))
    }
}
