//! The sending half of a channel: it keeps each message until that has arrived, and works out
//! which ones were lost.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use super::congestion::Window;
use super::header::{Malformed, Sequence};
use super::{CREDIT, FreeLists, MAX_UNACKED, Message};

/// A message is lost once one that left this many transmissions after it has arrived.
const REORDERING: i32 = 3;

#[derive(Debug)]
pub(super) struct Sender {
    /// The messages from `oldest` on. The first `started` of them have been transmitted.
    messages: VecDeque<Outgoing>,
    oldest: Sequence,
    started: u8,
    in_flight: u8,
    lost: u8,
    /// The first message for which the peer has no room.
    limit: Sequence,
    /// The number of the next transmission. Retransmissions count too.
    transmission: u32,
    /// Transmissions before this one have already shrunk the window, and do not change it again.
    recovery: u32,
    /// The count of transmissions since the last one that requested an ACK.
    since_ack_request: u8,
    window: Window,
}

#[derive(Debug)]
pub(super) struct Outgoing {
    message: Message,
    state: State,
    /// How many flushes are complete once this and all before it have arrived.
    flushes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Waiting,
    /// A retransmission has no send time, since an ACK does not say which copy arrived.
    InFlight {
        transmission: u32,
        since: Option<Instant>,
    },
    Lost,
    Arrived,
}

pub(super) struct Transmission<'a> {
    pub sequence: Sequence,
    pub message: &'a Message,
    pub is_retransmit: bool,
    pub wants_ack: bool,
}

#[derive(Default)]
pub(super) struct AckOutcome {
    pub is_progress: bool,
    pub round_trip: Option<Duration>,
    pub flushes: u64,
    /// The latest transmission that has arrived.
    latest: Option<u32>,
}

impl Default for Sender {
    fn default() -> Self {
        Self {
            messages: VecDeque::new(),
            oldest: Sequence::FIRST,
            started: 0,
            in_flight: 0,
            lost: 0,
            limit: Sequence::FIRST + CREDIT,
            transmission: 0,
            recovery: 0,
            since_ack_request: 0,
            window: Window::new(),
        }
    }
}

impl Sender {
    pub(super) fn has_room(&self) -> bool {
        self.messages.len() < MAX_UNACKED && self.oldest + self.messages.len() != self.limit
    }

    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(super) fn has_started_all(&self) -> bool {
        usize::from(self.started) == self.messages.len()
    }

    /// Whether nothing more can happen until the peer sends an ACK.
    pub(super) fn awaits_ack(&self) -> bool {
        self.started > 0 || self.oldest == self.limit
    }

    pub(super) fn push(&mut self, message: Message, free_lists: &mut FreeLists) {
        debug_assert!(self.has_room());
        free_lists.outgoing.lend(&mut self.messages);
        self.messages.push_back(Outgoing { message, state: State::Waiting, flushes: 0 });
    }

    /// Adds a flush behind the last message. Returns false if there is none to wait for.
    pub(super) fn push_flush(&mut self) -> bool {
        self.messages.back_mut().map(|last| last.flushes += 1).is_some()
    }

    pub(super) fn can_transmit(&self) -> bool {
        usize::from(self.in_flight) < self.window.size()
            && (self.lost > 0 || !self.has_started_all())
    }

    /// Returns the next message to transmit. Retransmissions go first.
    pub(super) fn transmit(&mut self, now: Instant) -> Option<Transmission<'_>> {
        if !self.can_transmit() {
            return None;
        }
        let is_retransmit = self.lost > 0;
        let index = if is_retransmit {
            self.lost -= 1;
            self.messages.iter().position(|outgoing| outgoing.state == State::Lost)?
        } else {
            self.started += 1;
            usize::from(self.started) - 1
        };
        let since = (!is_retransmit).then_some(now);
        self.messages[index].state = State::InFlight { transmission: self.transmission, since };
        self.transmission = self.transmission.wrapping_add(1);
        self.in_flight += 1;

        // With four ACKs in each window, the window keeps moving although some are lost.
        self.since_ack_request += 1;
        let wants_ack =
            is_retransmit || 4 * usize::from(self.since_ack_request) >= self.window.size();
        if wants_ack {
            self.since_ack_request = 0;
        }
        let (sequence, message) = (self.oldest + index, &self.messages[index].message);
        Some(Transmission { sequence, message, is_retransmit, wants_ack })
    }

    pub(super) fn check(
        &self,
        expected: Sequence,
        sack: u64,
        credit: u16,
    ) -> Result<(), Malformed> {
        let reach = (expected - self.oldest) + (u64::BITS - sack.leading_zeros()) as isize;
        if reach > self.started.into() {
            Err(Malformed("it reports a message that was not sent"))
        } else if sack & 1 != 0 {
            Err(Malformed("it reports a message as both missing and present"))
        } else if usize::from(credit) > CREDIT {
            Err(Malformed("it grants more credit than there is"))
        } else {
            Ok(())
        }
    }

    /// Handles an ACK that has passed [`Self::check`].
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        (expected, sack, credit): (Sequence, u64, u16),
        free_lists: &mut FreeLists,
    ) -> AckOutcome {
        let mut outcome = AckOutcome::default();
        // An ACK that a later one has overtaken says nothing new.
        let Ok(arrived) = usize::try_from(expected - self.oldest) else { return outcome };
        let limit = expected + credit.into();
        if limit - self.limit > 0 {
            outcome.is_progress = self.oldest == self.limit;
            self.limit = limit;
        }

        (0..arrived).for_each(|index| self.on_arrival(now, index, &mut outcome));
        for outgoing in self.messages.drain(..arrived) {
            outcome.flushes += u64::from(outgoing.flushes);
            free_lists.recycle(outgoing.message);
        }
        (self.oldest, self.started) = (expected, self.started - arrived as u8);
        let mut sack = sack;
        while sack != 0 {
            self.on_arrival(now, sack.trailing_zeros() as usize, &mut outcome);
            sack &= sack - 1;
        }

        if let Some(latest) = outcome.latest {
            self.detect_losses(latest);
        }
        if self.messages.is_empty() {
            free_lists.outgoing.reclaim(&mut self.messages);
            self.since_ack_request = 0;
        }
        outcome
    }

    /// Marks everything in flight as lost.
    pub(super) fn on_timeout(&mut self) {
        if self.in_flight > 0 {
            self.window.on_timeout();
            self.recovery = self.transmission;
            self.mark_lost(|_| true);
        }
    }

    fn on_arrival(&mut self, now: Instant, index: usize, outcome: &mut AckOutcome) {
        match mem::replace(&mut self.messages[index].state, State::Arrived) {
            State::InFlight { transmission, since } => {
                self.in_flight -= 1;
                if lead(transmission, self.recovery) >= 0 {
                    self.window.on_arrival();
                }
                if outcome.latest.is_none_or(|latest| lead(transmission, latest) > 0) {
                    outcome.latest = Some(transmission);
                    outcome.round_trip = since.map(|since| now.saturating_duration_since(since));
                }
            }
            State::Lost => self.lost -= 1,
            State::Waiting | State::Arrived => return,
        }
        outcome.is_progress = true;
    }

    fn detect_losses(&mut self, latest: u32) {
        let recovery = self.recovery;
        let mut is_fresh = false;
        self.mark_lost(|transmission| {
            let is_lost = lead(latest, transmission) >= REORDERING;
            is_fresh |= is_lost && lead(transmission, recovery) >= 0;
            is_lost
        });
        if is_fresh {
            self.window.on_loss();
            self.recovery = self.transmission;
        } else if lead(latest, recovery) > 2 * MAX_UNACKED as i32 {
            // `recovery` must stay near enough for the wrapping comparison in `lead`.
            self.recovery = latest.wrapping_sub(2 * MAX_UNACKED as u32);
        }
    }

    fn mark_lost(&mut self, mut is_lost: impl FnMut(u32) -> bool) {
        for outgoing in &mut self.messages {
            if let State::InFlight { transmission, .. } = outgoing.state
                && is_lost(transmission)
            {
                outgoing.state = State::Lost;
                self.in_flight -= 1;
                self.lost += 1;
            }
        }
    }

    #[cfg(test)]
    pub(super) fn window(&self) -> usize {
        self.window.size()
    }
}

/// How many transmissions lie from `earlier` to `later`.
fn lead(later: u32, earlier: u32) -> i32 {
    later.wrapping_sub(earlier) as i32
}
