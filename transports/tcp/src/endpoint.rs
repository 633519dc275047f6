//! One socket: when to write, what counts as complete, and how it ends.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use ucs::event::Interest;
use ucs::fork::Fd;
use uct::transport::{Cipher, hung_up};
use uct::{Buffer, EndpointId, Error, Events, Flags, Outcome, Result};

use crate::deferred_write::DeferredWrite;
use crate::encrypted::Encrypted;
use crate::frame::ACK_REQUEST;
use crate::inbox::Inbox;
use crate::outbox::{Outbox, byte_count};
use crate::socket::Socket;

/// A burst is written as soon as it has this many bytes. Each write ends in a short segment, which
/// costs almost as much as a full one of 64 KiB.
const BATCH_BYTES: usize = 256 << 10;

/// A burst that is slow to make is written after this long, so that the peer works on one part while the
/// next is made. That is a few times what a write takes. The clock is read once in so many frames.
const BATCH_TIME: Duration = Duration::from_micros(25);
const CLOCK_PERIOD: u32 = 4;

/// The first send of a burst goes at once, unless the last write took this many frames.
const LONG_BURST: u32 = 8;

/// A read of a body takes this much more, so that the next header costs no call of its own.
const LOOKAHEAD: usize = 256;

/// After a hang-up, how long a silent socket is given to deliver its last bytes and its FIN.
const DRAIN_TIME: Duration = Duration::from_millis(500);

/// The end of a send whose frame has not been encrypted yet, and so has no place in the stream.
const UNSEALED: u64 = u64::MAX;

pub(crate) struct Endpoint {
    pub socket: Arc<Socket>,
    inbox: Inbox,
    outbox: Outbox,
    encrypted: Option<Box<Encrypted>>,
    deferred: Option<DeferredWrite>,
    /// The operations that answered `Later`, oldest first.
    unfinished: VecDeque<Unfinished>,
    /// The last [`ACK_REQUEST`], as a range of the outgoing stream.
    ack_request: Range<u64>,
    /// Whether a send has happened since the last progress that found nothing to write.
    in_burst: bool,
    /// The frames that have been held since the last write, and when the clock was first read for them.
    batch: (u32, Option<Instant>),
    /// Whether the last write took a [`LONG_BURST`].
    was_long_burst: bool,
    /// Whether the last write left bytes behind. Sends then only queue.
    stalled: bool,
    /// Whether a send was refused, and its sender has not been told of room since.
    refused: bool,
    /// Why nothing more can be written. What has arrived is still delivered.
    write_error: Option<Error>,
    read_error: Option<Error>,
    /// When to stop draining the socket. A hang-up sets this, and each read extends it.
    drain_deadline: Option<Instant>,
    has_failed: bool,
    /// Whether bytes may be waiting that no event will announce. Only a read that finds their end
    /// clears this, and until then the worker does not sleep.
    pub readable: bool,
    /// Whether the endpoint is in the interface's `active` list.
    pub is_active: bool,
    /// What the interface's event set watches the socket for.
    pub watched: Interest,
    /// Whether the peer's keepalive time is no longer than ours.
    pub peer_probes: bool,
}

struct Unfinished {
    /// The operation is complete once the stream has reached this offset.
    end: u64,
    /// Whether the peer's kernel must hold the bytes, and not only ours.
    is_flush: bool,
}

impl Endpoint {
    pub(crate) fn new(socket: Fd) -> Self {
        Self {
            socket: Socket::new(socket),
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            encrypted: None,
            deferred: None,
            unfinished: VecDeque::new(),
            ack_request: 0..0,
            in_burst: false,
            batch: (0, None),
            was_long_burst: false,
            stalled: false,
            refused: false,
            write_error: None,
            read_error: None,
            drain_deadline: None,
            has_failed: false,
            readable: true,
            is_active: false,
            watched: Interest::empty(),
            peer_probes: false,
        }
    }

    pub(crate) fn encrypt(&mut self, cipher: Cipher) {
        self.encrypted = Some(Box::new(Encrypted::new(cipher)));
    }

    /// Sends the one frame that `add` puts into the outbox.
    #[inline]
    pub(crate) fn send(&mut self, flags: Flags, add: impl FnOnce(&mut Outbox)) -> Result<Outcome> {
        let untracked = flags.contains(Flags::UNTRACKED);
        let blocked =
            |outbox: &Outbox| if untracked { !outbox.is_empty() } else { outbox.is_full() };
        if blocked(&self.outbox) {
            self.write();
        }
        if !self.may_write()? || blocked(&self.outbox) {
            return Ok(self.refuse());
        }

        let start = self.outbox.added;
        add(self.frames());
        let may_batch = flags.contains(Flags::MORE)
            || flags.contains(Flags::MAY_WAIT) && (self.in_burst || self.was_long_burst);
        let hold = self.stalled || may_batch && self.batch_has_room();
        if untracked || !hold {
            self.write();
            self.may_write()?;
        } else if self.encrypted.as_ref().is_some_and(|it| it.is_full() || self.outbox.is_empty()) {
            self.seal();
            self.may_write()?;
        }
        self.in_burst = true;

        if self.outbox.is_empty() {
            self.refused = false;
            return Ok(Outcome::Done);
        }
        if untracked {
            return self.take_back_or_defer(start);
        }
        let is_sealed = self.encrypted.as_ref().is_none_or(|it| it.frames.is_empty());
        let end = if is_sealed { self.outbox.added } else { UNSEALED };
        self.unfinished.push_back(Unfinished { end, is_flush: false });
        Ok(Outcome::Later)
    }

    fn batch_has_room(&mut self) -> bool {
        let (count, since) = &mut self.batch;
        *count += 1;
        let is_late = count.is_multiple_of(CLOCK_PERIOD) && {
            let now = Instant::now();
            now - *since.get_or_insert(now) >= BATCH_TIME
        };
        !is_late && self.outbox.len() < BATCH_BYTES
    }

    pub(crate) fn flush(&mut self) -> Result<Outcome> {
        self.write();
        if self.deferred.take_if(|deferred| deferred.is_done()).is_none() && self.deferred.is_some()
        {
            return Ok(self.refuse());
        }
        let has_asked = self.ack_request.end == self.outbox.added;
        let end = if has_asked { self.ack_request.start } else { self.outbox.added };
        // This succeeds even after the peer has left, if it took everything first.
        if self.is_acknowledged(end) {
            return Ok(Outcome::Done);
        }
        self.may_write()?;
        if !has_asked {
            self.request_ack();
        }
        self.unfinished.push_back(Unfinished { end, is_flush: true });
        Ok(Outcome::Later)
    }

    /// The peer's kernel delays an acknowledgement for 40 ms. A peer that progresses ends that delay
    /// when it reads the request. For one that does not, the request is a second unacknowledged segment,
    /// so our kernel sends a tail loss probe after two round trips, which is answered at once.
    fn request_ack(&mut self) {
        let start = self.outbox.added;
        self.frames().append(&ACK_REQUEST);
        self.write();
        self.ack_request = start..self.outbox.added;
    }

    /// Where a new frame goes.
    #[inline]
    fn frames(&mut self) -> &mut Outbox {
        self.encrypted.as_mut().map_or(&mut self.outbox, |it| &mut it.frames)
    }

    /// Encrypts the frames that wait. After an error their buffers may be gone, and none is read.
    #[inline]
    fn seal(&mut self) {
        let (Some(encrypted), None) = (&mut self.encrypted, &self.write_error) else { return };
        self.write_error = encrypted.seal(&mut self.outbox).err();
        if self.write_error.is_none() {
            let waiting = self.unfinished.iter_mut().rev().take_while(|it| it.end == UNSEALED);
            waiting.for_each(|it| it.end = self.outbox.added);
        }
    }

    #[inline]
    fn may_write(&mut self) -> Result<bool> {
        if let Some(error) = &self.write_error {
            return Err(error.clone());
        }
        self.deferred.take_if(|deferred| deferred.is_done());
        Ok(self.deferred.is_none())
    }

    fn write(&mut self) {
        self.was_long_burst = mem::take(&mut self.batch).0 >= LONG_BURST;
        self.seal();
        if self.write_error.is_none() {
            let written = self.outbox.write(&*self.socket);
            self.write_error = written.err().map(|error| self.socket.to_error(error.into()));
            self.stalled = !self.outbox.is_empty();
        }
    }

    fn refuse(&mut self) -> Outcome {
        self.refused = true;
        Outcome::NoRoom
    }

    /// Withdraws an untracked frame at `start` if none of it was written, or else defers the rest.
    /// Records are numbered, so an encrypted frame is never withdrawn.
    #[cold]
    fn take_back_or_defer(&mut self, start: u64) -> Result<Outcome> {
        let untouched = self.outbox.written == start && self.encrypted.is_none();
        let rest = self.outbox.take_copies();
        self.stalled = false;
        if untouched {
            return Ok(self.refuse());
        }
        let deferred = DeferredWrite::start(&self.socket, rest);
        self.deferred = Some(deferred.inspect_err(|error| self.write_error = Some(error.clone()))?);
        Ok(Outcome::Done)
    }

    fn take_finished(&mut self) -> u64 {
        let mut count = 0;
        while self.oldest_is_finished() {
            self.unfinished.pop_front();
            count += 1;
        }
        count
    }

    fn oldest_is_finished(&self) -> bool {
        self.unfinished.front().is_some_and(|&Unfinished { end, is_flush }| {
            if is_flush { self.is_acknowledged(end) } else { end <= self.outbox.written }
        })
    }

    /// Whether the peer's kernel holds the stream up to `end`.
    fn is_acknowledged(&self, end: u64) -> bool {
        end <= self.outbox.written
            && end.saturating_add(self.unacknowledged()) <= self.outbox.written
    }

    /// The written bytes that the peer's kernel has not confirmed.
    fn unacknowledged(&self) -> u64 {
        let mut bytes: libc::c_int = 0;
        // SAFETY: This request writes one `int`.
        match unsafe { libc::ioctl(self.socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) } {
            0 => bytes as u64,
            _ => u64::MAX,
        }
    }
}

impl Endpoint {
    /// Does what is due, and reports to `events`, which must have room.
    #[inline]
    pub(crate) fn progress(&mut self, id: EndpointId, events: &mut Events) {
        if self.has_failed {
            return;
        }
        self.in_burst = !self.outbox.is_empty();
        if self.in_burst {
            self.write();
        }
        match self.take_finished() {
            0 => {}
            count => events.completed(id, count),
        }

        while self.readable
            && self.inbox.body() == 0
            && !self.inbox.has_message()
            && self.read_error.is_none()
        {
            self.inbox.compact();
            // SAFETY: An empty buffer is writable.
            let count =
                unsafe { self.read(Buffer::new(NonNull::dangling().as_ptr(), 0), usize::MAX) };
            self.inbox.filled(count);
        }
        while !events.is_full() {
            if self.inbox.take_ack_request() {
                // If this fails, the acknowledgement only comes later.
                let _ = net::sockopt::set_tcp_quickack(&*self.socket, true);
                continue;
            }
            match self.inbox.next() {
                // SAFETY: Only `compact` moves the payload, and that runs in a later progress.
                Ok(Some(message)) => unsafe { events.message(id, message) },
                Ok(None) => return self.check_end(id, events),
                Err(error) => return self.fail(id, events, error),
            }
        }
    }

    /// # Safety
    /// `into` must be writable.
    pub(crate) unsafe fn read_body(&mut self, into: Buffer) -> usize {
        let waiting = self.inbox.take_body(into.length);
        let (done, rest) = (waiting.len(), into.pointer.wrapping_add(waiting.len()));
        // SAFETY: `into` is writable, is at least that long, and is not part of the inbox.
        unsafe { into.pointer.copy_from_nonoverlapping(waiting.as_ptr(), done) };
        let wanted = (into.length - done).min(self.inbox.body());
        if wanted == 0 || self.read_error.is_some() {
            return done;
        }

        // SAFETY: The buffer is a part of `into`.
        let count = unsafe { self.read(Buffer::new(rest, wanted), LOOKAHEAD) };
        let direct = count.min(wanted);
        self.inbox.skip_body(direct);
        self.inbox.filled(count - direct);
        done + direct
    }

    /// Reads into `first`, and then up to `more` bytes into the inbox's space.
    ///
    /// # Safety
    /// `first` must be writable.
    #[inline(always)]
    unsafe fn read(&mut self, first: Buffer, more: usize) -> usize {
        let space = self.inbox.space();
        let more = more.min(space.len());
        let spans = [first, Buffer::new(space.as_mut_ptr(), more)];
        if let Some(encrypted) = &mut self.encrypted {
            // SAFETY: Both spans are writable.
            let result = unsafe { encrypted.read(&*self.socket, spans) };
            self.readable = result.is_ok() && encrypted.has_more();
            let result = result.inspect_err(|error| self.read_error = Some(error.clone()));
            return result.map_or(0, |result| self.count_read(result));
        }
        let result = if first.length == 0 {
            net::recv(&*self.socket, space, RecvFlags::DONTWAIT).map(|(count, _)| count)
        } else {
            let spans =
                spans.map(|it| libc::iovec { iov_base: it.pointer.cast(), iov_len: it.length });
            // SAFETY: Both spans are writable.
            byte_count(unsafe { libc::readv(self.socket.as_fd().as_raw_fd(), spans.as_ptr(), 2) })
        };
        self.readable = result == Ok(first.length + more);
        self.count_read(result)
    }

    /// Has the next progress try a read. Within a body, the host's own calls do that.
    #[inline]
    pub(crate) fn expect_input(&mut self) {
        self.readable |= self.inbox.body() == 0;
    }

    pub(crate) fn hang_up(&mut self) {
        self.write_error.get_or_insert_with(hung_up);
        self.drain_deadline.get_or_insert_with(|| Instant::now() + DRAIN_TIME);
        // A peer that is itself waiting for the end of the stream need wait no longer.
        self.socket.finish();
    }

    /// Closing a socket that has unread bytes sends a reset, which acknowledges nothing. So a FIN goes
    /// first, or the peer would take for lost what has arrived since the last acknowledgement.
    pub(crate) fn close(self) {
        if self.deferred.as_ref().is_none_or(DeferredWrite::is_done) {
            let _ = net::shutdown(&*self.socket, net::Shutdown::Write);
        }
    }

    /// Whether progress must visit this endpoint even if its socket stays silent.
    pub(crate) fn needs_visit(&self) -> bool {
        let sending = self.in_burst || self.refused || !self.unfinished.is_empty();
        let receiving = self.readable || self.inbox.body() > 0 || self.inbox.has_message();
        let ending = self.drain_deadline.is_some() || self.read_error.is_some();
        !self.has_failed && (sending || receiving || ending)
    }

    /// What the event set must watch for before progress stops visiting this endpoint. A failed
    /// socket stays readable, and would keep a sleeper awake.
    pub(crate) fn interest_at_rest(&self) -> Interest {
        if self.has_failed { Interest::empty() } else { Interest::READ }
    }

    /// Returns what must wake a sleeping worker, or `None` if there is work now.
    pub(crate) fn arm(&mut self) -> Option<Sleep> {
        if self.has_failed {
            return Some(Sleep { interest: Interest::empty(), timer: false });
        }
        if !self.outbox.is_empty() {
            self.write();
        }
        let may_write = self.may_write();
        if self.refused && (may_write.is_err() || matches!(may_write, Ok(true)) && self.has_room())
        {
            self.refused = false;
            return None;
        }
        let arrived = self.readable || self.inbox.has_message() || self.inbox.has_body_bytes();
        if arrived || self.read_error.is_some() || self.oldest_is_finished() {
            return None;
        }

        let mut interest = Interest::READ;
        let wants_room = self.refused || !self.outbox.is_empty();
        interest.set(Interest::WRITE, wants_room && matches!(may_write, Ok(true)));
        // A write may have stopped before the socket was full. That raises no edge for an event loop.
        if interest.contains(Interest::WRITE) && self.is_writable() {
            return None;
        }
        // No descriptor signals a TCP acknowledgement, or the end of a deferred write.
        let flushing = self.unfinished.front().is_some_and(|oldest| oldest.is_flush);
        let timer =
            flushing || self.drain_deadline.is_some() || self.refused && self.deferred.is_some();
        Some(Sleep { interest, timer })
    }

    pub(crate) fn is_connected(&self) -> bool {
        poll(&mut [PollFd::new(&*self.socket, PollFlags::RDHUP)], Some(&Timespec::default()))
            != Ok(1)
    }

    fn has_room(&self) -> bool {
        self.outbox.is_empty() && self.is_writable()
    }

    fn is_writable(&self) -> bool {
        poll(&mut [PollFd::new(&*self.socket, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
    }

    fn count_read(&mut self, result: rustix::io::Result<usize>) -> usize {
        match result {
            Ok(0) => self.stop_reading(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => {
                if let Some(time) = &mut self.drain_deadline {
                    *time = Instant::now() + DRAIN_TIME;
                }
                return count;
            }
            Err(Errno::AGAIN | Errno::INTR) => {
                if self.drain_deadline.is_some_and(|time| time <= Instant::now()) {
                    self.stop_reading(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Err(error) => self.stop_reading(error.into()),
        }
        0
    }

    #[cold]
    fn stop_reading(&mut self, cause: io::Error) {
        self.read_error.get_or_insert_with(|| self.socket.to_error(cause));
    }

    #[inline]
    fn check_end(&mut self, id: EndpointId, events: &mut Events) {
        if let Some(error) = self.read_error.clone()
            && !self.inbox.has_body_bytes()
        {
            self.fail(id, events, error);
        } else if self.write_error.is_some() && self.drain_deadline.is_none() {
            self.hang_up();
        }
    }

    #[cold]
    fn fail(&mut self, id: EndpointId, events: &mut Events, error: Error) {
        events.failed(id, self.write_error.get_or_insert(error));
        self.has_failed = true;
    }

    /// Whether the socket should be read without waiting to be told that it is readable.
    pub(crate) fn is_draining(&self) -> bool {
        self.drain_deadline.is_some()
    }
}

/// The events of one endpoint that must wake a sleeping worker.
pub(crate) struct Sleep {
    pub interest: Interest,
    pub timer: bool,
}
