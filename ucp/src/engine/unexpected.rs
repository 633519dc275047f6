//! Keeping unexpected messages, and pausing their senders when there are too many.

use std::mem;
use std::ops::Deref;

use ucs::config::Size;
use ucs::log_warn;

use super::connection::Notice;
use super::frame;
use super::matching::{Place, Unexpected};
use super::{Announcement, ConnectionId, Engine};

pub(super) struct Backlog {
    pub messages: Unexpected<Waiting>,
    /// The memory that they and unread streams take, and the most that they should.
    pub load: usize,
    limit: usize,
    /// The connections whose peers have been told to pause.
    pub paused: Vec<ConnectionId>,
    has_warned: bool,
}

impl Backlog {
    pub(super) fn new(limit: usize) -> Self {
        Self { messages: Unexpected::new(), load: 0, limit, paused: Vec::new(), has_warned: false }
    }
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
        self.charge(id, waiting.bytes.load());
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
    pub(super) fn charge(&mut self, id: ConnectionId, load: usize) {
        self.backlog.load += load;
        if self.backlog.load > self.backlog.limit && !self.connections[id].has_paused_peer {
            self.pause_peer(id);
        }
    }

    pub(super) fn discharge(&mut self, load: usize) {
        self.backlog.load -= load;
        if !self.backlog.paused.is_empty() && self.backlog.load <= self.backlog.limit / 4 * 3 {
            self.resume_peers();
        }
    }

    #[cold]
    fn pause_peer(&mut self, id: ConnectionId) {
        if !mem::replace(&mut self.backlog.has_warned, true) {
            log_warn!(
                "messages with no posted receive have reached UCX_MAX_UNEXPECTED={}; {} and others \
                 will pause until some are received",
                Size(self.backlog.limit),
                self.connections[id].peer
            );
        }
        self.connections[id].has_paused_peer = true;
        self.backlog.paused.push(id);
        self.notify_peer(id, Notice::new(frame::PAUSE, 0, [0; 2]));
    }

    #[cold]
    fn resume_peers(&mut self) {
        for id in mem::take(&mut self.backlog.paused) {
            self.connections[id].has_paused_peer = false;
            self.notify_peer(id, Notice::new(frame::RESUME, 0, [0; 2]));
            // The program may go on receiving from what it has, with no progress in between.
            if !self.is_progressing() {
                self.dispatch(id);
            }
        }
    }
}
