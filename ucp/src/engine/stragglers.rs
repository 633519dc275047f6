//! Receives that outlive their connection, because the sender is in the middle of a chunk of a
//! [mapped](super::mapped) message and cannot be stopped.
//!
//! That takes microseconds, unless the sender is stopped. The receive then keeps its buffer until
//! the chunk has landed or the sender has died, and keeps the link in order to hear of that.
#![forbid(unsafe_code)]

use std::thread;
use std::time::{Duration, Instant};

use ucs::log_warn;
use ucs::ptr_map::Key;

use super::{ConnectionId, Engine};
use crate::wireup::LinkId;

/// How long a forced close waits on the spot, and then how often it looks again.
const PATIENCE: Duration = Duration::from_millis(20);
/// How long a worker that is dropped waits, since it cannot look again.
const LAST_PATIENCE: Duration = Duration::from_secs(1);

impl Engine {
    /// Keeps the sender out of the buffer of an operation whose connection has ended. If that cannot
    /// be done yet, the operation is set aside, and this says so.
    pub(super) fn set_aside_if_written(&mut self, id: ConnectionId, key: Key) -> bool {
        let Some(copying) = self.operations[key].copying() else { return false };
        copying.ticket().close();
        let (link, is_lost) = (self.connections[id].link, self.connections[id].is_link_lost);
        if self.is_shut_down && !is_lost {
            self.await_sender_for_the_last_time(key);
            return false;
        }
        // A link is also lost when our end of it fails, so a lost sender is given its time too.
        if self.await_sender(key, PATIENCE) || is_lost {
            return false;
        }
        self.unbind(key);
        self.stragglers.push((link, key));
        self.control().retire(link);
        self.control().start_close_timer(link, PATIENCE);
        true
    }

    pub(super) fn has_straggler(&self, link: LinkId) -> bool {
        self.stragglers.iter().any(|&(other, _)| other == link)
    }

    /// For a link whose connection has ended: its timer has expired, or it `is_lost`.
    pub(super) fn review_stragglers(&mut self, link: LinkId, is_lost: bool) {
        let mut stragglers = std::mem::take(&mut self.stragglers);
        let is_over = |&mut (other, key): &mut (LinkId, Key)| {
            other == link && (is_lost || !self.is_sender_copying(key))
        };
        let over: Vec<_> = stragglers.extract_if(.., is_over).collect();
        self.stragglers = stragglers;
        over.into_iter().for_each(|(_, key)| self.finish(key));
        match self.has_straggler(link) {
            true => self.control().start_close_timer(link, PATIENCE),
            false => self.control().release(link),
        }
    }

    /// For a worker that is dropped.
    pub(super) fn abandon_stragglers(&mut self) {
        for (_, key) in std::mem::take(&mut self.stragglers) {
            self.await_sender_for_the_last_time(key);
            self.finish(key);
        }
    }

    fn await_sender_for_the_last_time(&self, key: Key) {
        if !self.await_sender(key, LAST_PATIENCE) {
            log_warn!("a stopped peer may yet write to the region of a cancelled receive");
        }
    }

    /// Says whether the sender has finished its chunk within `time`.
    fn await_sender(&self, key: Key, time: Duration) -> bool {
        let deadline = Instant::now() + time;
        while self.is_sender_copying(key) && Instant::now() < deadline {
            thread::yield_now();
        }
        !self.is_sender_copying(key)
    }

    fn is_sender_copying(&self, key: Key) -> bool {
        self.operations[key].copying().is_some_and(|copying| copying.ticket().is_sender_copying())
    }
}
