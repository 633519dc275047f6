//! Fair shares of something that all connections draw on, for when it runs out.
//!
//! Without this, whichever endpoint the host tries first would take all that comes free. A shortage
//! starts a *round*, in which each connection is served once. The round ends at the first progress
//! before which nobody went short, so it never waits for one that has stopped asking.
#![forbid(unsafe_code)]

#[derive(Debug, Default)]
pub(crate) struct Arbiter {
    round: u32,
    is_contended: bool,
    was_short: bool,
}

/// The round in which a connection was last served.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Round(u32);

impl Arbiter {
    /// Whether the holder of `last_served` may take one now.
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

    /// The ticket of a connection that has just taken one.
    #[inline]
    pub(crate) fn round(&self) -> Round {
        Round(self.round)
    }

    /// Marks a progress, and says whether that ends a round.
    #[inline]
    pub(crate) fn on_progress(&mut self) -> bool {
        let was_contended = self.is_contended;
        self.is_contended = std::mem::take(&mut self.was_short);
        was_contended && !self.is_contended
    }
}
