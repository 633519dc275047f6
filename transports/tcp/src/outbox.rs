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
const MAX_FRAGMENTS: usize = 64;

/// No more is taken in once the copies fill this many bytes.
const MAX_COPIES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    fragments: VecDeque<Fragment>,
    /// The copied pieces lie end to end in `copies[start..end]`.
    copies: Vec<u8>,
    start: usize,
    end: usize,
    /// Bytes ever added.
    pub added: u64,
    /// Bytes ever written.
    pub written: u64,
}

enum Fragment {
    Copied(usize),
    Lent(Buffer),
}

impl Outbox {
    /// The bytes that wait.
    pub(crate) fn len(&self) -> usize {
        (self.added - self.written) as usize
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.fragments.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.end >= MAX_COPIES || self.fragments.len() >= MAX_FRAGMENTS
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
        match self.fragments.back_mut() {
            Some(Fragment::Copied(last)) => *last += length,
            _ => self.fragments.push_back(Fragment::Copied(length)),
        }
    }

    /// Adds `buffer` without copying it.
    ///
    /// # Safety
    /// It must stay readable until it is written or the outbox is dropped.
    pub(crate) unsafe fn lend(&mut self, buffer: Buffer) {
        if buffer.length > 0 {
            self.added += buffer.length as u64;
            self.fragments.push_back(Fragment::Lent(buffer));
        }
    }

    /// Takes out what waits, which must be copies only.
    pub(crate) fn take_copies(&mut self) -> &[u8] {
        self.added = self.written;
        self.fragments.clear();
        let range = self.start..self.end;
        (self.start, self.end) = (0, 0);
        &self.copies[range]
    }

    /// Writes as much as the socket takes in one call.
    pub(crate) fn write(&mut self, socket: impl AsFd) -> Result<()> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let result = match self.fragments.front() {
            None => return Ok(()),
            Some(Fragment::Copied(_)) if self.fragments.len() == 1 => {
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

    fn slices(&self) -> SmallVec<[IoSlice<'_>; MAX_FRAGMENTS]> {
        let mut next = self.start;
        let slices = self.fragments.iter().take(MAX_FRAGMENTS).map(|fragment| match *fragment {
            Fragment::Copied(length) => {
                next += length;
                &self.copies[next - length..next]
            }
            // SAFETY: The contract of `lend`.
            Fragment::Lent(buffer) => unsafe {
                slice::from_raw_parts(buffer.pointer, buffer.length)
            },
        });
        slices.map(IoSlice::new).collect()
    }

    fn advance(&mut self, mut count: usize) {
        self.written += count as u64;
        while let Some(fragment) = self.fragments.front_mut() {
            let length = match fragment {
                Fragment::Copied(length) => {
                    self.start += count.min(*length);
                    length
                }
                Fragment::Lent(Buffer { pointer, length, .. }) => {
                    *pointer = pointer.wrapping_add(count.min(*length));
                    length
                }
            };
            if count < *length {
                *length -= count;
                return;
            }
            count -= *length;
            self.fragments.pop_front();
        }
        (self.start, self.end) = (0, 0);
    }
}
