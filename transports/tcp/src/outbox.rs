//! Bytes that wait to be written to a socket: copies, and the caller's own buffers.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::AsFd;
use std::slice;

use rustix::io::{Errno, Result};
use rustix::net::{self, SendAncillaryBuffer, SendFlags};
use smallvec::SmallVec;
use uct::Buffer;

/// The most pieces in one system call.
const MAX_PIECES: usize = 64;

/// No more is taken in once the copies fill this many bytes.
const MAX_COPIES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    pieces: VecDeque<Piece>,
    /// The copied pieces lie end to end in `copies[start..end]`.
    copies: Vec<u8>,
    start: usize,
    end: usize,
    /// Bytes ever added.
    pub added: u64,
    /// Bytes ever written.
    pub written: u64,
}

enum Piece {
    Copied(usize),
    Lent(Buffer),
}

impl Outbox {
    /// The bytes that wait.
    pub(crate) fn len(&self) -> usize {
        (self.added - self.written) as usize
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.end >= MAX_COPIES || self.pieces.len() >= MAX_PIECES
    }

    /// Adds `length` bytes, which `fill` writes. If that panics, nothing is added.
    #[inline]
    pub(crate) fn copy(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) {
        let end = self.end + length;
        if self.copies.len() < end {
            self.copies.resize(end, 0);
        }
        fill(&mut self.copies[self.end..end]);
        self.end = end;
        self.added += length as u64;
        match self.pieces.back_mut() {
            Some(Piece::Copied(last)) => *last += length,
            _ => self.pieces.push_back(Piece::Copied(length)),
        }
    }

    /// Adds `buffer` without copying it.
    ///
    /// # Safety
    /// It must stay readable until it is written or the outbox is dropped.
    pub(crate) unsafe fn lend(&mut self, buffer: Buffer) {
        if buffer.length > 0 {
            self.added += buffer.length as u64;
            self.pieces.push_back(Piece::Lent(buffer));
        }
    }

    /// Takes out what waits, which must be copies only.
    pub(crate) fn take_copies(&mut self) -> &[u8] {
        self.added = self.written;
        self.pieces.clear();
        let range = self.start..self.end;
        (self.start, self.end) = (0, 0);
        &self.copies[range]
    }

    /// Writes as much as the socket takes in one call.
    pub(crate) fn write(&mut self, socket: impl AsFd) -> Result<()> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let result = match self.pieces.front() {
            None => return Ok(()),
            Some(Piece::Copied(_)) if self.pieces.len() == 1 => {
                net::send(socket, &self.copies[self.start..self.end], flags)
            }
            Some(_) => {
                net::sendmsg(socket, &self.slices(), &mut SendAncillaryBuffer::default(), flags)
            }
        };
        match result {
            Ok(count) => self.advance(count),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn slices(&self) -> SmallVec<[IoSlice<'_>; MAX_PIECES]> {
        let mut next = self.start;
        let slices = self.pieces.iter().take(MAX_PIECES).map(|piece| match *piece {
            Piece::Copied(length) => {
                next += length;
                &self.copies[next - length..next]
            }
            // SAFETY: The contract of `lend`.
            Piece::Lent(buffer) => unsafe { slice::from_raw_parts(buffer.pointer, buffer.length) },
        });
        slices.map(IoSlice::new).collect()
    }

    fn advance(&mut self, mut count: usize) {
        self.written += count as u64;
        while let Some(piece) = self.pieces.front_mut() {
            let length = match piece {
                Piece::Copied(length) => {
                    self.start += count.min(*length);
                    length
                }
                Piece::Lent(Buffer { pointer, length, .. }) => {
                    *pointer = pointer.wrapping_add(count.min(*length));
                    length
                }
            };
            if count < *length {
                *length -= count;
                return;
            }
            count -= *length;
            self.pieces.pop_front();
        }
        (self.start, self.end) = (0, 0);
    }
}
