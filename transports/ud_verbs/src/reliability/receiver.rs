//! The receiving half of a channel: it puts messages in order, and knows when to report on them.

use std::collections::VecDeque;

use super::header::{Malformed, Sequence};
use super::{CREDIT, Message, SPAN, Spares};

#[derive(Debug)]
pub(super) struct Receiver {
    /// From `undelivered` on, with a gap for each message that is missing.
    messages: VecDeque<Option<Message>>,
    undelivered: Sequence,
    /// The first that is missing.
    expected: Sequence,
    /// Bit `n` is set if message `expected + n` is here.
    early: u64,
    /// `undelivered` as the peer last heard of it.
    reported: Sequence,
    pub debt: Debt,
    pub has_received: bool,
}

/// When the peer must get a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Debt {
    None,
    /// It may wait for a message to ride on.
    Soon,
    Now,
}

impl Receiver {
    pub(super) fn new() -> Self {
        let first = Sequence::FIRST;
        Self {
            messages: VecDeque::new(),
            undelivered: first,
            expected: first,
            early: 0,
            reported: first,
            debt: Debt::None,
            has_received: false,
        }
    }

    pub(super) fn check(&self, sequence: Sequence) -> Result<(), Malformed> {
        let lead = sequence - self.expected;
        if lead >= SPAN.min(self.credit()) as isize {
            return Err(Malformed("it is beyond the window"));
        }
        Ok(())
    }

    /// Takes a message that has passed [`Self::check`], and says whether it is new.
    pub(super) fn insert(
        &mut self,
        sequence: Sequence,
        spares: &mut Spares,
        message: impl FnOnce(&mut Spares) -> Message,
    ) -> bool {
        let lead = usize::try_from(sequence - self.expected).ok();
        // Whatever is out of turn is a sign of loss, which the sender should hear of at once.
        self.owe(if lead == Some(0) && self.early == 0 { Debt::Soon } else { Debt::Now });
        let Some(lead) = lead.filter(|lead| self.early >> lead & 1 == 0) else { return false };

        let index = (sequence - self.undelivered) as usize;
        spares.incoming.lend(&mut self.messages);
        if self.messages.len() <= index {
            self.messages.resize_with(index + 1, || None);
        }
        self.messages[index] = Some(message(spares));
        self.has_received = true;
        self.early |= 1 << lead;
        let in_turn = self.early.trailing_ones();
        self.expected = self.expected + in_turn as usize;
        self.early = self.early.unbounded_shr(in_turn);
        true
    }

    /// How many messages are here and in turn.
    pub(super) fn ready(&self) -> usize {
        (self.expected - self.undelivered) as usize
    }

    pub(super) fn pop(&mut self, spares: &mut Spares) -> Option<Message> {
        let message = self.messages.pop_front_if(|message| message.is_some())??;
        spares.incoming.reclaim(&mut self.messages);
        self.undelivered = self.undelivered + 1;
        if self.undelivered - self.reported >= CREDIT as isize / 4 {
            self.owe(Debt::Now);
        }
        Some(message)
    }

    pub(super) fn owe(&mut self, debt: Debt) {
        self.debt = self.debt.max(debt);
    }

    pub(super) fn early(&self) -> u64 {
        self.early
    }

    /// The `expected` and `credit` of a header that is about to be sent. A message's header has no
    /// room for `early`, so it may leave the debt unpaid.
    pub(super) fn report(&mut self, is_whole: bool) -> (Sequence, u16) {
        self.reported = self.undelivered;
        if is_whole || self.early == 0 {
            self.debt = Debt::None;
        }
        (self.expected, self.credit() as u16)
    }

    fn credit(&self) -> usize {
        CREDIT - self.ready()
    }
}
