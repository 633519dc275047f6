//! Fair sharing of a resource that all connections use, for when it runs out.
//!
//! Without an arbiter, the endpoint that the host tries first would take all that comes free. A
//! shortage starts a *round*, in which each connection is served once. The round ends at the first
//! progress with no shortage since the last, so it never waits for an idle connection.
#![forbid(unsafe_code)]

#[derive(Debug, Default)]
pub(crate) struct Arbiter {
    round: u32,
    is_contended: bool,
    was_short: bool,
}

/// The number of a round. Each connection keeps the one in which it was last served.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Round(u32);

impl Arbiter {
    /// Whether a connection may take one unit of the resource now.
    #[inline]
    pub(crate) fn admits(&mut self, last_served: Round, is_available: bool) -> bool {
        if self.is_contended && last_served.0 == self.round {
            return false;
        }
        if !is_available {
            if !self.is_contended {
                self.round = self.round.wrapping_add(1).max(1);
            }
            (self.is_contended, self.was_short) = (true, true);
        }
        is_available
    }

    /// Returns the current round, for a connection that has just been served.
    #[inline]
    pub(crate) fn round(&self) -> Round {
        Round(self.round)
    }

    /// Records a call of `progress`, and says whether that ends a round.
    #[inline]
    pub(crate) fn on_progress(&mut self) -> bool {
        let was_contended = self.is_contended;
        self.is_contended = std::mem::take(&mut self.was_short);
        was_contended && !self.is_contended
    }
}
