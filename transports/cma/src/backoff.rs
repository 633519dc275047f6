//! When to stop sharing lists with a peer that is too busy to help.
//!
//! A shared list is copied in chunks, with a system call for each. And a helper that takes only the
//! last one leaves its cache lines where neither program wants them.
#![forbid(unsafe_code)]

/// The most lists that are copied alone before sharing is tried again.
const MAX_PAUSE: u8 = 8;

#[derive(Default)]
pub(crate) struct Backoff {
    pause: u8,
    left: u8,
}

impl Backoff {
    /// Says whether to share the next list.
    pub(crate) fn shares(&mut self) -> bool {
        self.left.checked_sub(1).map(|left| self.left = left).is_none()
    }

    /// Records that of a shared list of `length` bytes, the peer has copied `helped`.
    pub(crate) fn record(&mut self, helped: u64, length: u64) {
        self.pause = if helped > length / 4 { 0 } else { MAX_PAUSE.min(2 * self.pause + 1) };
        // One list without help is no reason to pause.
        self.left = self.pause.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_peer_is_seldom_asked_and_a_helpful_one_soon_again() {
        let mut backoff = Backoff::default();
        let mut shared = |count, helped| {
            let mut run = || backoff.shares().then(|| backoff.record(helped, 100));
            (0..count).filter_map(|_| run()).count()
        };
        assert_eq!([shared(1, 0), shared(10, 50)], [1, 10]);
        assert!(shared(160, 25) < 25);
        assert!(shared(100, 50) >= 85);
    }
}
