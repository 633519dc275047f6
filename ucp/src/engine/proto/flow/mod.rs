//! Flow control: what a worker asks of a peer whose messages or stream it holds too much of.
//!
//! Each connection's share is an equal part of `UCX_MAX_UNEXPECTED`. Once the worker is past that
//! limit, a peer that is past its share sends only the headers of tagged messages and keeps their
//! data, so order and matching go on. Its stream pauses, and nothing else waits behind that. It
//! pauses altogether only if the headers fill half of `UCX_MAX_OVERRUN`, or the host's memory ends.
#![forbid(unsafe_code)]

use std::mem;
use std::time::Duration;

use ucs::config::Size;
use ucs::log_warn;

use super::connection::Notice;
use super::frame::{self, Violation};
use super::headroom::Headroom;
use super::{ConnectionId, Engine};
use crate::context::Shared;

/// How often a worker that is short of memory looks again.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(20);
const DEFAULT_LIMIT: usize = 256 << 20;

bitflags::bitflags! {
    /// What a peer is asked to hold back. It is the word of a [`frame::THROTTLE`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Throttle: u8 {
        /// The data of tagged messages, until they are matched.
        const TAGGED_DATA = 1 << 0;
        const STREAM = 1 << 1;
        /// Every new message.
        const ALL = 1 << 2;
    }
}

/// The memory that a worker holds for unexpected messages and unread streams.
pub(super) struct Budget {
    pub load: usize,
    limit: usize,
    pub overrun_limit: usize,
    headroom: Headroom,
    /// The connections whose peers are throttled.
    pub throttled: Vec<ConnectionId>,
    has_warned: bool,
    /// Whether the host is short of memory, and whether it has ever been.
    is_short: bool,
    was_short: bool,
}

/// One connection's part of the budget.
#[derive(Default)]
pub(super) struct Share {
    /// The memory for its unexpected messages.
    pub messages: usize,
    /// What its peer has been told.
    told: Throttle,
    /// What it held when its peer was first told.
    baseline: usize,
}

impl Budget {
    /// C programs count on UCX to buffer small sends without limit, so the C library does too.
    pub(super) fn new(context: &Shared) -> Self {
        let default = if context.is_drop_in { usize::MAX } else { DEFAULT_LIMIT };
        Self {
            load: 0,
            limit: context.settings.unexpected_limit.get().map_or(default, |Size(bytes)| bytes),
            overrun_limit: context.settings.overrun_limit.0,
            headroom: Headroom::default(),
            throttled: Vec::new(),
            has_warned: false,
            is_short: false,
            was_short: false,
        }
    }

    /// The longest eager message that may be kept.
    pub(super) fn longest_message(&self) -> usize {
        self.limit.saturating_add(self.overrun_limit)
    }

    /// Fails if there may be no memory for what comes before a pause has taken hold.
    fn check_memory(&mut self) -> ucs::Result<()> {
        const STEP: usize = 4 << 20;
        self.headroom.check(self.load, STEP, 16 * STEP + self.load)
    }

    fn has_room(&self) -> bool {
        self.load <= self.limit / 4 * 3
    }
}

/// The receiver.
impl Engine {
    /// Counts memory that is now kept for what came on `id`. `remedy` would stop more of it.
    pub(super) fn charge(&mut self, id: ConnectionId, load: usize, remedy: Throttle) {
        self.budget.load += load;
        if !self.budget.is_short
            && let Err(error) = self.budget.check_memory()
        {
            self.on_shortage(&error);
        }
        if !self.budget.has_room() || self.budget.is_short {
            self.review_throttle(id, remedy);
        }
    }

    /// Counts memory that is free again. It was kept for `sender`, if that connection is known.
    pub(super) fn discharge(&mut self, sender: Option<ConnectionId>, load: usize) {
        let had_room = self.budget.has_room();
        self.budget.load -= load;
        if self.budget.throttled.is_empty() {
            return;
        }
        match sender {
            _ if self.budget.has_room() && !had_room => self.review_throttles(),
            Some(id) => self.review_throttle(id, Throttle::empty()),
            None => {}
        }
    }

    pub(super) fn review_throttles(&mut self) {
        self.budget
            .throttled
            .clone()
            .into_iter()
            .for_each(|id| self.review_throttle(id, Throttle::empty()));
    }

    /// Tells the peer if what it should hold back has changed. `remedy` is empty unless its load
    /// has just grown.
    #[cold]
    fn review_throttle(&mut self, id: ConnectionId, remedy: Throttle) {
        let stream = self.near_end(id).map_or(0, |reader| self.connections[reader].inbox.load);
        let (budget, fair) = (&self.budget, self.budget.limit / self.connections.len());
        let share = &mut self.connections[id].share;
        let (held, was_paused) = (share.messages + stream, share.told.contains(Throttle::ALL));
        if share.told.is_empty() {
            share.baseline = held;
        }
        let overrun = held.saturating_sub(share.baseline);
        if overrun > budget.overrun_limit {
            return self
                .on_violation(id, Violation("it sent more than UCX_MAX_OVERRUN after a pause"));
        }

        let mut wanted = share.told - Throttle::ALL;
        if budget.load > budget.limit && held > fair {
            wanted |= remedy;
        } else if budget.has_room() || held <= fair / 2 {
            wanted = Throttle::empty();
        }
        if stream == 0 {
            wanted -= Throttle::STREAM;
        }
        let is_flooding =
            !wanted.is_empty() && overrun > budget.overrun_limit / if was_paused { 4 } else { 2 };
        let adds_to_shortage = budget.is_short && held > 0 && (was_paused || !remedy.is_empty());
        wanted.set(Throttle::ALL, is_flooding || adds_to_shortage);
        self.throttle_peer(id, wanted);
    }

    fn throttle_peer(&mut self, id: ConnectionId, wanted: Throttle) {
        let connection = &mut self.connections[id];
        if connection.share.told == wanted || !connection.is_open() {
            return;
        }
        if mem::replace(&mut connection.share.told, wanted).is_empty() {
            self.budget.throttled.push(id);
            if !self.budget.is_short && !mem::replace(&mut self.budget.has_warned, true) {
                log_warn!(
                    "messages with no posted receive have reached UCX_MAX_UNEXPECTED={}; {} and \
                     others will keep their data until it is received",
                    Size(self.budget.limit),
                    connection.peer
                );
            }
        } else if wanted.is_empty() {
            self.budget.throttled.retain(|&other| other != id);
        }
        self.notify_peer(id, Notice::new(frame::THROTTLE, wanted.bits().into(), [0; 2]));
        // The program may go on receiving from what it has, with no progress in between.
        if !self.is_progressing() {
            self.dispatch(id);
        }
    }

    #[cold]
    fn on_shortage(&mut self, error: &ucs::Error) {
        self.budget.is_short = true;
        if !mem::replace(&mut self.budget.was_short, true) {
            log_warn!("senders of messages with no posted receive will pause: {error}");
        }
        self.control().start_memory_timer(SHORTAGE_PAUSE);
    }

    /// The shortage is over once memory has been freed, or enough messages have been received.
    pub(super) fn on_memory_timer(&mut self) {
        match self.budget.check_memory() {
            Err(error) => self.on_shortage(&error),
            Ok(()) => {
                self.budget.is_short = false;
                self.review_throttles();
            }
        }
    }
}

/// The sender.
impl Engine {
    pub(super) fn on_throttle(&mut self, id: ConnectionId, word: u64) {
        let connection = &mut self.connections[id];
        connection.throttle = Throttle::from_bits_truncate(word as u8);
        if !connection.throttle.contains(Throttle::STREAM) {
            // The parked operations are older than any that is still posted.
            connection.parked.append(&mut connection.posted);
            mem::swap(&mut connection.parked, &mut connection.posted);
        }
        self.schedule(id);
    }
}
