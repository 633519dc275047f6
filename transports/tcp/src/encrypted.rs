//! The step between an encrypted endpoint's frames and its socket.
//!
//! A frame is encrypted as it is sent, so the outbox holds only records, and its offsets are those of
//! the socket.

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
    /// The frame that is being encrypted.
    frame: Outbox,
    /// Holds a part of that frame, or what has just been read.
    scratch: Vec<u8>,
    /// What was decrypted beyond a reader's room is `surplus[taken..]`.
    surplus: Vec<u8>,
    taken: usize,
    /// Whether the last call of [`Self::read`] has seen the end of what the socket holds.
    is_drained: bool,
}

impl Encrypted {
    pub(crate) fn new(cipher: Cipher) -> Self {
        let (frame, scratch, surplus) = (Outbox::default(), vec![0; FIRST_READ], Vec::new());
        Self { cipher, frame, scratch, surplus, taken: 0, is_drained: false }
    }

    /// Adds to `outbox` the records of the frame that `add` makes.
    pub(crate) fn seal(
        &mut self,
        add: impl FnOnce(&mut Outbox),
        outbox: &mut Outbox,
    ) -> Result<()> {
        add(&mut self.frame);
        while !self.frame.is_empty() {
            let length = self.frame.len().min(RECORD);
            if self.scratch.len() < length {
                self.scratch.resize(RECORD, 0);
            }
            self.frame.move_to(&mut self.scratch[..length]);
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
