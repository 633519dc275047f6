//! Flow control for one connection: a state machine with no I/O.
//!
//! Three resources can run out, and each is replenished differently, so each has its own window.
//!
//! | Window | Spent by | Refilled by |
//! |---|---|---|
//! | Slots in our send queue | every operation | our polling a completion at or after it |
//! | Credits: the peer's receive buffers | messages and notices | the peer, after reposting |
//! | Slots for acknowledgements | each acknowledgement | our polling its completion |
//!
//! Credits are piggybacked on messages. When more than half a window is owed and no message has
//! carried it, an empty *acknowledgement* does. That needs no credit and no ordinary slot, and its
//! own slots free up without the peer's software, so two floods cannot deadlock.
//!
//! An acknowledgement does take a receive buffer. Since each returns more than half of all
//! credits, at most one waits unread while another is being reposted, and [`RESERVED`] covers them.
#![forbid(unsafe_code)]

use crate::injected_bug::InjectedBug;

/// The entries of each send and receive queue that are kept for acknowledgements.
pub(crate) const RESERVED: usize = 3;

/// The kind of a work request, by the resources that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// A put, a get or an atomic uses a send queue slot.
    OneSided,
    /// A put with a notice uses a slot and a credit. Its immediate has no room to return credits.
    Notice,
    /// A message uses a slot and a credit.
    Message,
    /// An acknowledgement uses a reserved slot.
    Acknowledgement,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TooManyCredits;

#[derive(Clone, Debug)]
pub(crate) struct Flow {
    depth: usize,
    /// The send queue slots in use by ordinary requests, and (below) by acknowledgements.
    requests: usize,
    acknowledgements: usize,
    /// The requests since the last signalled one.
    unsignalled: usize,
    signal_every: usize,
    peer_window: usize,
    /// Credits that we have spent, and the peer has not returned.
    spent: usize,
    window: usize,
    /// Buffers that we have reposted, and not told the peer of.
    owed: usize,
}

impl Flow {
    /// Takes the depths of our send queue, our receive queue and the peer's receive queue.
    pub(crate) fn new(sends: usize, receives: usize, peer_receives: usize) -> Self {
        Self {
            depth: sends - RESERVED,
            requests: 0,
            acknowledgements: 0,
            unsignalled: 0,
            signal_every: (sends - RESERVED) / 4,
            peer_window: peer_receives - RESERVED,
            spent: 0,
            window: receives - RESERVED,
            owed: 0,
        }
    }

    /// Makes at least one in every `count` requests signalled.
    pub(crate) fn signalling_every(self, count: usize) -> Self {
        Self { signal_every: self.signal_every.min(count), ..self }
    }

    /// Whether a request may be posted now. An acknowledgement is admitted only when one is due.
    #[inline]
    pub(crate) fn admits(&self, class: Class) -> bool {
        let has_slot = self.requests < self.depth || InjectedBug::OneWindow.is_present();
        match class {
            Class::OneSided => has_slot,
            Class::Notice | Class::Message => has_slot && self.spent < self.peer_window,
            Class::Acknowledgement => {
                let has_slot = self.acknowledgements < RESERVED
                    || InjectedBug::UncountedAcknowledgements.is_present();
                let is_held =
                    InjectedBug::WithheldCredits.is_present() && self.requests > self.unsignalled;
                has_slot && self.owed > self.window / 2 && !is_held
            }
        }
    }

    /// Counts an [admitted](Self::admits) request, and returns the credits to piggyback on it.
    #[inline]
    pub(crate) fn on_posted(&mut self, class: Class) -> u16 {
        match class {
            Class::Acknowledgement => self.acknowledgements += 1,
            _ => self.requests += 1,
        }
        self.unsignalled += 1;
        self.spent += usize::from(matches!(class, Class::Notice | Class::Message));
        match class {
            Class::Message | Class::Acknowledgement => std::mem::take(&mut self.owed) as u16,
            Class::OneSided | Class::Notice => 0,
        }
    }

    /// Whether the latest request must be signalled, so that a full queue has a completion coming.
    #[inline]
    pub(crate) fn needs_signal(&self, class: Class) -> bool {
        class == Class::Acknowledgement || self.unsignalled >= self.signal_every
    }

    #[inline]
    pub(crate) fn on_signalled(&mut self) {
        self.unsignalled = 0;
    }

    /// Whether the last request was signalled, so that its completion covers all outstanding ones.
    pub(crate) fn ends_in_signal(&self) -> bool {
        self.unsignalled == 0
    }

    /// Frees the slot of a request that a polled completion covers.
    #[inline]
    pub(crate) fn on_retired(&mut self, class: Class) {
        match class {
            Class::Acknowledgement => self.acknowledgements -= 1,
            _ => self.requests -= 1,
        }
    }

    #[inline]
    pub(crate) fn on_credits(&mut self, credits: u16) -> Result<(), TooManyCredits> {
        self.spent = self.spent.checked_sub(credits.into()).ok_or(TooManyCredits)?;
        Ok(())
    }

    /// Records that the buffer of a message or a notice has been reposted, which earns a credit.
    #[inline]
    pub(crate) fn on_reposted(&mut self) {
        // Only a peer that ignores its credits could be owed more.
        self.owed = self.window.min(self.owed + 1);
    }
}

#[cfg(test)]
mod tests;
