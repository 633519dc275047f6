//! Keeping unexpected messages, and pausing their senders when there are too many.

use std::mem;
use std::ops::Deref;
use std::time::Duration;

use ucs::config::Size;
use ucs::log_warn;

use super::connection::Notice;
use super::frame::{self, Violation};
use super::headroom::Headroom;
use super::matching::{Place, Unexpected};
use super::{Announcement, ConnectionId, Engine};
use crate::settings::Settings;

/// How often a worker that is short of memory looks again.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Backlog {
    pub messages: Unexpected<Waiting>,
    /// The memory that they and unread streams take.
    pub load: usize,
    limit: usize,
    pub overrun_limit: usize,
    headroom: Headroom,
    /// The connections whose peers have been told to pause.
    pub paused: Vec<ConnectionId>,
    has_warned: bool,
    /// Whether they have been for want of memory, and whether that has ever been so.
    is_short: bool,
    was_short: bool,
}

impl Backlog {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            messages: Unexpected::new(),
            load: 0,
            limit: settings.unexpected_limit.0,
            overrun_limit: settings.overrun_limit.0,
            headroom: Headroom::default(),
            paused: Vec::new(),
            has_warned: false,
            is_short: false,
            was_short: false,
        }
    }

    /// Fails if there may be no memory for what comes before a pause has taken hold.
    fn check_memory(&mut self) -> ucs::Result<()> {
        const STEP: usize = 4 << 20;
        self.headroom.check(self.load, STEP, 16 * STEP + self.load)
    }
}

/// What a peer has been told to pause for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pause {
    Messages,
    /// Only for bytes in this connection's inbox.
    Stream(ConnectionId),
}

/// An unexpected message.
pub(super) struct Waiting {
    pub bytes: Bytes,
    /// Its sender, if the bytes are an announcement rather than the data.
    pub announcer: Option<ConnectionId>,
}

impl Waiting {
    /// The length of the message's data.
    pub(super) fn length(&self) -> usize {
        self.announcer.map_or(self.bytes.len(), |_| Announcement::checked(&self.bytes).length)
    }
}

pub(super) enum Bytes {
    Inline(u8, [u8; Self::INLINE]),
    Pooled(Vec<u8>),
}

impl Bytes {
    const INLINE: usize = 23;

    fn load(&self) -> usize {
        Unexpected::<Waiting>::OVERHEAD
            + if let Self::Pooled(bytes) = self { bytes.capacity() } else { 0 }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(length, bytes) => &bytes[..usize::from(*length)],
            Self::Pooled(bytes) => bytes,
        }
    }
}

impl Engine {
    #[inline(never)]
    pub(super) fn keep_copy(
        &mut self,
        id: ConnectionId,
        tag: u64,
        payload: &[u8],
        announcer: Option<ConnectionId>,
    ) -> Option<Place> {
        let bytes = if payload.len() <= Bytes::INLINE {
            let mut bytes = [0; Bytes::INLINE];
            bytes[..payload.len()].copy_from_slice(payload);
            Bytes::Inline(payload.len() as u8, bytes)
        } else {
            let taken = self.buffers.take(payload.len());
            let mut bytes = taken.map_err(|error| self.doom(id, error.into())).ok()?;
            bytes.extend_from_slice(payload);
            Bytes::Pooled(bytes)
        };
        Some(self.keep(id, tag, Waiting { bytes, announcer }))
    }

    pub(super) fn keep(&mut self, id: ConnectionId, tag: u64, waiting: Waiting) -> Place {
        self.charge(id, waiting.bytes.load(), Pause::Messages);
        self.tell_of_unexpected();
        self.connections[id].ledger.unexpected.count(waiting.length());
        self.backlog.messages.push(tag, waiting)
    }

    /// Removes an unexpected message, and lets `consume` see its tag and bytes.
    pub(super) fn take_unexpected<R>(
        &mut self,
        place: Place,
        consume: impl FnOnce(&mut Self, u64, &[u8]) -> R,
    ) -> R {
        let (tag, Waiting { bytes, .. }) = self.backlog.messages.remove(place);
        let (result, load) = (consume(self, tag, &bytes), bytes.load());
        if let Bytes::Pooled(bytes) = bytes {
            self.buffers.give(bytes);
        }
        self.discharge(load);
        result
    }

    /// Counts memory that is kept for what came on `id`.
    pub(super) fn charge(&mut self, id: ConnectionId, load: usize, cause: Pause) {
        self.backlog.load += load;
        if !self.backlog.is_short
            && let Err(error) = self.backlog.check_memory()
        {
            self.on_shortage(&error);
        }
        if self.backlog.load <= self.backlog.limit && !self.backlog.is_short {
            return;
        }
        let connection = &mut self.connections[id];
        let Some(pause) = &mut connection.pause else { return self.pause_peer(id, cause) };
        if cause == Pause::Messages {
            *pause = cause;
        }
        connection.overrun += load;
        if connection.overrun > self.backlog.overrun_limit {
            self.on_violation(id, Violation("it sent more than UCX_MAX_OVERRUN after a pause"));
        }
    }

    /// A stream that has been read to its end flows again, however much others have left unread.
    pub(super) fn resume_stream(&mut self, reader: ConnectionId) {
        let is_for_it =
            |&id: &ConnectionId| self.connections[id].pause == Some(Pause::Stream(reader));
        if let Some(place) = self.backlog.paused.iter().position(is_for_it) {
            let id = self.backlog.paused.swap_remove(place);
            self.resume_peer(id);
        }
    }

    pub(super) fn discharge(&mut self, load: usize) {
        self.backlog.load -= load;
        let Backlog { load, limit, ref paused, is_short, .. } = self.backlog;
        if !paused.is_empty() && load <= limit / 4 * 3 && !is_short {
            mem::take(&mut self.backlog.paused).into_iter().for_each(|id| self.resume_peer(id));
        }
    }

    #[cold]
    fn on_shortage(&mut self, error: &ucs::Error) {
        self.backlog.is_short = true;
        if !mem::replace(&mut self.backlog.was_short, true) {
            log_warn!("senders of messages with no posted receive will pause: {error}");
        }
        self.control().start_memory_timer(SHORTAGE_PAUSE);
    }

    /// The shortage is over once memory has been freed, or enough messages have been received.
    pub(super) fn on_memory_timer(&mut self) {
        match self.backlog.check_memory() {
            Err(error) => self.on_shortage(&error),
            Ok(()) => {
                self.backlog.is_short = false;
                self.discharge(0);
            }
        }
    }

    #[cold]
    fn pause_peer(&mut self, id: ConnectionId, cause: Pause) {
        if !self.backlog.is_short && !mem::replace(&mut self.backlog.has_warned, true) {
            log_warn!(
                "messages with no posted receive have reached UCX_MAX_UNEXPECTED={}; {} and others \
                 will pause until some are received",
                Size(self.backlog.limit),
                self.connections[id].peer
            );
        }
        self.connections[id].pause = Some(cause);
        self.backlog.paused.push(id);
        self.notify_peer(id, Notice::new(frame::PAUSE, 0, [0; 2]));
    }

    #[cold]
    fn resume_peer(&mut self, id: ConnectionId) {
        (self.connections[id].pause, self.connections[id].overrun) = (None, 0);
        self.notify_peer(id, Notice::new(frame::RESUME, 0, [0; 2]));
        // The program may go on receiving from what it has, with no progress in between.
        if !self.is_progressing() {
            self.dispatch(id);
        }
    }
}
