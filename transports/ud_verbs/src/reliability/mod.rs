//! Reliable, ordered messages over datagrams that may be lost, duplicated and reordered.
//!
//! A [`Channel`] does no I/O and reads no clock: datagrams and time go in through `handle_*`, and
//! datagrams and messages come out of `poll_*`. Three limits hold its sender back:
//!
//! | Limit | Protects | Lifted by |
//! |---|---|---|
//! | [`CREDIT`] | the receiver's memory | delivery to the peer's worker |
//! | [`MAX_UNACKED`] | the sender's memory | arrival of the oldest message |
//! | The window | the network | any arrival; a loss shrinks it |
#![forbid(unsafe_code)]

mod congestion;
mod free_lists;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod header;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

use std::mem;
use std::time::{Duration, Instant};

use self::congestion::RetransmitTimeout;
pub(crate) use self::free_lists::FreeLists;
use self::header::Body;
pub(crate) use self::header::{Header, Malformed};
use self::receiver::{AckState, Receiver};
use self::sender::Sender;

/// The most messages that a sender keeps. A selective ACK has a bit for each.
const MAX_UNACKED: usize = u64::BITS as usize;

/// The most messages that a receiver holds for a worker that does not take them.
const CREDIT: usize = 256;

/// A peer is unreachable if we hear from it between this many time-outs, and it acknowledges no
/// retransmission. That takes over 20 seconds.
const MAX_UNACKED_TIMEOUTS: u8 = 30;

/// The silence after which a warning is logged.
pub(crate) const LONG_SILENCE: Duration = Duration::from_secs(20);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub id: u8,
    pub word: u64,
    pub payload: Vec<u8>,
}

/// What the channels of one interface share.
pub(crate) struct Common {
    /// The least retransmit time-out. ACKs must be delayed for less than this.
    pub min_rto: Duration,
    /// The silence after which a channel gives up.
    pub timeout: Duration,
    pub free_lists: FreeLists,
    pub counters: Counters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counters {
    /// The messages transmitted, not counting retransmissions.
    pub sent: u64,
    pub retransmitted: u64,
    /// The ACKs sent without a message.
    pub acks: u64,
    /// The messages received, not counting duplicates.
    pub received: u64,
    pub duplicates: u64,
}

/// What a time-out has shown. All but `LongSilence` end the channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alarm {
    /// The silence has reached [`LONG_SILENCE`]. The peer may only be stopped.
    LongSilence,
    /// The silence has reached [`Common::timeout`].
    TimedOut,
    /// The peer runs, and our messages do not reach it.
    Unacknowledged,
}

/// One end of a connection.
#[derive(Debug, Default)]
pub(crate) struct Channel {
    sender: Sender,
    receiver: Receiver,
    rto: RetransmitTimeout,
    /// When the retransmit timer expires. Only an ACK of something new restarts the timer, so it
    /// runs from the oldest message however many follow.
    deadline: Option<Instant>,
    /// The sum of the waits that have ended in silence. Unlike the time since the peer was last
    /// heard, it does not grow while this process is stopped.
    silence: Duration,
    /// The count of `Event::Silent` in this silence, and whether another second has passed since.
    silence_events: u32,
    silence_is_due: bool,
    /// The time-outs since the last new ACK, counting only those before which the peer was heard.
    unacked_timeouts: u8,
    has_heard: bool,
    /// Whether to request an ACK once every message has been transmitted.
    must_request_ack: bool,
    /// Whether to request an ACK at once.
    must_probe: bool,
    /// While the channel only waits to hear from the peer: the flushes that are complete once it has.
    probes: Option<u32>,
    flushed: u64,
}

impl Channel {
    pub(crate) fn has_room(&self) -> bool {
        self.sender.has_room()
    }

    /// Takes a message, for which there must be [room](Self::has_room).
    pub(crate) fn send(&mut self, message: Message, common: &mut Common) {
        self.sender.push(message, &mut common.free_lists);
    }

    /// Whether the peer holds every message.
    pub(crate) fn is_flushed(&self) -> bool {
        self.sender.is_empty()
    }

    /// Starts a flush, unless the channel [is flushed](Self::is_flushed).
    pub(crate) fn flush(&mut self) {
        self.must_request_ack |= self.sender.push_flush();
    }

    /// Asks the peer for an ACK until it is heard. If this `is_tracked`, that counts as a flush.
    pub(crate) fn probe(&mut self, now: Instant, is_tracked: bool, common: &Common) {
        if self.is_flushed() {
            *self.probes.get_or_insert(0) += u32::from(is_tracked);
            self.must_probe = true;
            self.deadline = self.deadline.or(Some(now + self.interval(common)));
        } else if is_tracked {
            self.flush();
        }
    }

    /// Handles a datagram. A malformed one changes nothing.
    pub(crate) fn handle_datagram(
        &mut self,
        now: Instant,
        header: Header,
        payload: &[u8],
        common: &mut Common,
    ) -> Result<(), Malformed> {
        let sack = match header.body {
            Body::Message { sequence, .. } => self.receiver.check(sequence).map(|()| 0)?,
            Body::Ack { sack } => sack,
        };
        self.sender.check(header.expected, sack, header.credit)?;
        (self.has_heard, self.silence) = (true, Duration::ZERO);
        (self.silence_events, self.silence_is_due) = (0, false);
        if let Some(flushes) = self.probes.take() {
            self.flushed += u64::from(flushes);
            self.deadline = self.deadline.filter(|_| self.sender.awaits_ack());
        }

        if let Body::Message { sequence, id, word } = header.body {
            let is_new = self.receiver.insert(sequence, &mut common.free_lists, |free_lists| {
                let mut message = Message { id, word, payload: free_lists.payload() };
                message.payload.extend_from_slice(payload);
                message
            });
            let counters = &mut common.counters;
            *(if is_new { &mut counters.received } else { &mut counters.duplicates }) += 1;
        }
        if header.wants_ack {
            self.receiver.schedule_ack(AckState::Now);
        }

        let ack = (header.expected, sack, header.credit);
        let outcome = self.sender.on_ack(now, ack, &mut common.free_lists);
        self.flushed += outcome.flushes;
        if let Some(round_trip) = outcome.round_trip {
            self.rto.measure(round_trip);
        }
        if outcome.is_progress {
            (self.unacked_timeouts, self.has_heard, self.must_probe) = (0, false, false);
            self.must_request_ack &= !self.sender.is_empty();
            self.deadline = self.sender.awaits_ack().then(|| now + self.interval(common));
        }
        Ok(())
    }

    /// Makes a delayed ACK due, and acts on the [deadline](Self::deadline) if that has come.
    pub(crate) fn handle_tick(&mut self, now: Instant, common: &Common) -> Option<Alarm> {
        if self.receiver.ack_state == AckState::Delayed {
            self.receiver.schedule_ack(AckState::Now);
        }
        self.deadline.filter(|&deadline| deadline <= now)?;

        let before = self.silence;
        if mem::take(&mut self.has_heard) {
            // A peer that has every message, and only grants no credit, is not at fault.
            self.unacked_timeouts += u8::from(!self.sender.is_empty());
        } else {
            self.silence += self.interval(common);
            self.silence_is_due |= self.silence.as_secs() > before.as_secs();
        }
        // A probe is small, so it passes where the path's MTU stops a retransmission.
        self.must_probe = true;
        self.sender.on_timeout();
        self.rto.on_timeout();
        self.deadline = Some(now + self.interval(common));

        if self.unacked_timeouts >= MAX_UNACKED_TIMEOUTS {
            Some(Alarm::Unacknowledged)
        } else if self.silence >= common.timeout {
            Some(Alarm::TimedOut)
        } else {
            (before < LONG_SILENCE && self.silence >= LONG_SILENCE).then_some(Alarm::LongSilence)
        }
    }

    /// When [`Self::handle_tick`] is due, apart from an ACK that [is owed](Self::owes_report).
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(crate) fn owes_ack(&self) -> bool {
        self.receiver.ack_state != AckState::None
    }

    /// Whether any message has arrived, so that the peer may be waiting for an ACK.
    pub(crate) fn has_received(&self) -> bool {
        self.receiver.has_received
    }

    /// Makes an ACK due although the peer has not asked for one.
    pub(crate) fn force_ack(&mut self) {
        self.receiver.schedule_ack(AckState::Now);
    }

    pub(crate) fn can_transmit(&self) -> bool {
        self.sender.can_transmit() || self.receiver.ack_state == AckState::Now || self.wants_ack()
    }

    /// The next datagram to send, as its header and payload.
    pub(crate) fn poll_transmit(
        &mut self,
        now: Instant,
        common: &mut Common,
    ) -> Option<(Header, &[u8])> {
        if self.sender.can_transmit() {
            if self.deadline.is_none() {
                self.deadline = Some(now + self.interval(common));
            }
            let sent = self.sender.transmit(now)?;
            let counters = &mut common.counters;
            *(if sent.is_retransmit { &mut counters.retransmitted } else { &mut counters.sent }) +=
                1;
            let (expected, credit) = self.receiver.ack(false);
            let &Message { id, word, ref payload } = sent.message;
            let body = Body::Message { sequence: sent.sequence, id, word };
            return Some((Header { expected, credit, wants_ack: sent.wants_ack, body }, payload));
        }
        self.can_transmit().then(|| {
            let wants_ack = self.wants_ack();
            self.must_probe = false;
            self.must_request_ack &= !self.sender.has_started_all();
            common.counters.acks += 1;
            let (expected, credit) = self.receiver.ack(true);
            let body = Body::Ack { sack: self.receiver.sack() };
            (Header { expected, credit, wants_ack, body }, &[][..])
        })
    }

    /// Whether `poll_message`, `poll_flushed` or `poll_silence` has something.
    pub(crate) fn has_events(&self) -> bool {
        self.receiver.ready() > 0 || self.flushed > 0 || self.silence_is_due
    }

    pub(crate) fn poll_message(&mut self, common: &mut Common) -> Option<Message> {
        self.receiver.pop(&mut common.free_lists)
    }

    /// How many flushes have been completed since the last call.
    pub(crate) fn poll_flushed(&mut self) -> u64 {
        mem::take(&mut self.flushed)
    }

    /// The number of an [`Event::Silent`](uct::Event::Silent), if one is due.
    pub(crate) fn poll_silence(&mut self) -> Option<u32> {
        mem::take(&mut self.silence_is_due).then(|| {
            self.silence_events = self.silence_events.saturating_add(1);
            self.silence_events
        })
    }

    fn wants_ack(&self) -> bool {
        self.must_probe || self.must_request_ack && self.sender.has_started_all()
    }

    fn interval(&self, common: &Common) -> Duration {
        self.rto.interval(common.min_rto)
    }
}
