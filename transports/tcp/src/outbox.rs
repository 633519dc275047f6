//! Bytes that wait to be written to a socket: copies, and the caller's own buffers.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, mem};

use rustix::io::{Errno, Result};
use rustix::net::{self, SendFlags};
use smallvec::SmallVec;
use uct::Buffer;

/// The most fragments in one system call.
const MAX_FRAGMENTS: usize = 64;

/// The outbox is full once its copies take this many bytes.
const MAX_COPIES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    fragments: VecDeque<Fragment>,
    /// The copied fragments lie end to end in `copies[start..end]`.
    copies: Vec<u8>,
    start: usize,
    end: usize,
    /// The count of bytes ever added.
    pub added: u64,
    /// The count of bytes ever written.
    pub written: u64,
}

enum Fragment {
    Copied(usize),
    Lent(Buffer),
}

impl Outbox {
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

    pub(crate) fn append(&mut self, bytes: &[u8]) {
        self.copy(bytes.len(), |room| room.copy_from_slice(bytes));
    }

    /// Adds `buffer` without copying it.
    ///
    /// # Safety
    /// `buffer` must stay readable until it is written or the outbox is dropped.
    pub(crate) unsafe fn lend(&mut self, buffer: Buffer) {
        if buffer.length > 0 {
            self.added += buffer.length as u64;
            self.fragments.push_back(Fragment::Lent(buffer));
        }
    }

    /// Removes and returns the unwritten bytes, which must all be copies.
    pub(crate) fn take_copies(&mut self) -> &[u8] {
        self.added = self.written;
        self.fragments.clear();
        let range = self.start..self.end;
        (self.start, self.end) = (0, 0);
        &self.copies[range]
    }

    /// Fills `room` with the first unwritten bytes, and counts those as written.
    pub(crate) fn move_to(&mut self, room: &mut [u8]) {
        let mut filled = 0;
        for (pointer, length) in self.spans() {
            let part = &mut room[filled..];
            let count = length.min(part.len());
            // SAFETY: The span lies in `copies`, or in a buffer that a caller of `lend` keeps readable.
            unsafe { part.as_mut_ptr().copy_from_nonoverlapping(pointer, count) };
            filled += count;
            if filled == room.len() {
                break;
            }
        }
        self.advance(filled);
    }

    /// Writes as much as the socket takes in one call.
    pub(crate) fn write(&mut self, socket: impl AsFd) -> Result<()> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let result = match self.fragments.front() {
            None => return Ok(()),
            Some(Fragment::Copied(_)) if self.fragments.len() == 1 => {
                net::send(socket, &self.copies[self.start..self.end], flags)
            }
            Some(_) => self.send_fragments(socket, flags),
        };
        match result {
            Ok(count) => self.advance(count),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The fragments as raw pointers, not slices: a peer may be writing to a caller's buffer.
    fn spans(&self) -> impl Iterator<Item = (*mut u8, usize)> {
        let mut next = self.start;
        self.fragments.iter().map(move |fragment| match *fragment {
            Fragment::Copied(length) => {
                next += length;
                (self.copies[next - length..next].as_ptr().cast_mut(), length)
            }
            Fragment::Lent(buffer) => (buffer.pointer, buffer.length),
        })
    }

    fn send_fragments(&self, socket: impl AsFd, flags: SendFlags) -> Result<usize> {
        let spans = self.spans().take(MAX_FRAGMENTS);
        let mut spans: SmallVec<[_; MAX_FRAGMENTS]> =
            spans.map(|(base, iov_len)| libc::iovec { iov_base: base.cast(), iov_len }).collect();
        // SAFETY: Zeros are a valid `msghdr`. The kernel only reads the spans, which lie in
        // `copies` or in buffers that the callers of `lend` keep readable.
        let count = unsafe {
            let mut message: libc::msghdr = mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (spans.as_mut_ptr(), spans.len() as _);
            libc::sendmsg(socket.as_fd().as_raw_fd(), &message, flags.bits() as _)
        };
        byte_count(count)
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

/// Converts what a system call has just returned into its byte count or its `errno`.
#[inline]
pub(crate) fn byte_count(result: isize) -> Result<usize> {
    let last_error = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(result).map_err(last_error)
}
