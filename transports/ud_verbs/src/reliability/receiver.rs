//! The receiving half of a channel: it puts messages in order, and decides when to send an ACK.

use std::collections::VecDeque;

use super::header::{Malformed, Sequence};
use super::{CREDIT, FreeLists, MAX_UNACKED, Message};

#[derive(Debug, Default)]
pub(super) struct Receiver {
    /// The messages from `undelivered` on, with a gap for each that is missing.
    messages: VecDeque<Option<Message>>,
    undelivered: Sequence,
    /// The first message that is missing.
    expected: Sequence,
    /// Bit `n` is set if message `expected + n` is here.
    sack: u64,
    /// The value of `undelivered` when the last ACK was sent.
    acked: Sequence,
    pub ack_state: AckState,
    pub has_received: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum AckState {
    #[default]
    None,
    /// The ACK may wait to be piggybacked on a message.
    Delayed,
    Now,
}

impl Receiver {
    pub(super) fn check(&self, sequence: Sequence) -> Result<(), Malformed> {
        let lead = sequence - self.expected;
        if lead >= MAX_UNACKED.min(self.credit()) as isize {
            return Err(Malformed("it is beyond the window"));
        }
        Ok(())
    }

    /// Takes a message that has passed [`Self::check`], and says whether it is new.
    pub(super) fn insert(
        &mut self,
        sequence: Sequence,
        free_lists: &mut FreeLists,
        message: impl FnOnce(&mut FreeLists) -> Message,
    ) -> bool {
        let lead = usize::try_from(sequence - self.expected).ok();
        // A message out of order is a sign of loss, which the sender should hear of at once.
        self.schedule_ack(if lead == Some(0) && self.sack == 0 {
            AckState::Delayed
        } else {
            AckState::Now
        });
        let Some(lead) = lead.filter(|lead| self.sack >> lead & 1 == 0) else { return false };

        let index = (sequence - self.undelivered) as usize;
        free_lists.incoming.lend(&mut self.messages);
        if self.messages.len() <= index {
            self.messages.resize_with(index + 1, || None);
        }
        self.messages[index] = Some(message(free_lists));
        self.has_received = true;
        self.sack |= 1 << lead;
        let in_order = self.sack.trailing_ones();
        self.expected = self.expected + in_order as usize;
        self.sack = self.sack.unbounded_shr(in_order);
        true
    }

    /// Returns the number of messages that can be delivered in order.
    pub(super) fn ready(&self) -> usize {
        (self.expected - self.undelivered) as usize
    }

    pub(super) fn pop(&mut self, free_lists: &mut FreeLists) -> Option<Message> {
        let message = self.messages.pop_front_if(|message| message.is_some())??;
        free_lists.incoming.reclaim(&mut self.messages);
        self.undelivered = self.undelivered + 1;
        if self.undelivered - self.acked >= CREDIT as isize / 4 {
            self.schedule_ack(AckState::Now);
        }
        Some(message)
    }

    pub(super) fn schedule_ack(&mut self, ack_state: AckState) {
        self.ack_state = self.ack_state.max(ack_state);
    }

    pub(super) fn sack(&self) -> u64 {
        self.sack
    }

    /// Returns the `expected` and `credit` for an outgoing header. A message's header has no room
    /// for `sack`, so a bare ACK may still be due afterwards.
    pub(super) fn ack(&mut self, is_whole: bool) -> (Sequence, u16) {
        self.acked = self.undelivered;
        if is_whole || self.sack == 0 {
            self.ack_state = AckState::None;
        }
        (self.expected, self.credit() as u16)
    }

    fn credit(&self) -> usize {
        CREDIT - self.ready()
    }
}
