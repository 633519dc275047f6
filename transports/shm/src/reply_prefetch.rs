//! When to take the line for an answer.
//!
//! The peer polls that line, so it takes it back soon after we have it. The line should therefore
//! arrive just as the answer is written. From a distant processor that means asking as soon as the
//! question is seen; from a near one, only once the host has handled it.

use std::time::Instant;

use ucs::prefetch;
use uct::Events;

use crate::autotuner::Autotuner;
use crate::ring::Writer;

/// The fewest questions in one sample.
const SAMPLE: u32 = 32;

pub(crate) struct ReplyPrefetch {
    is_early: Autotuner,
    requests: u32,
    since: Instant,
}

impl ReplyPrefetch {
    pub(crate) fn new() -> Self {
        Self { is_early: Autotuner::new(), requests: 0, since: Instant::now() }
    }

    /// A lone record of one line has come, whose answer would go to `writer`.
    #[inline(always)]
    pub(crate) fn expect(&mut self, writer: &Writer, events: &mut Events) {
        let word = writer.next_word();
        // SAFETY: Only this end stores to the word, whatever record comes to lie there. The peer has
        // its own mapping, and ours lives as long as the endpoint.
        unsafe {
            if self.is_early.choice() {
                prefetch::claim(word);
            }
            events.expect_answer(word);
        }
        self.requests = self.requests.wrapping_add(1);
    }

    /// Called now and then, while nobody waits. The better way brings the next questions sooner.
    #[inline(always)]
    pub(crate) fn review(&mut self) {
        if self.requests >= SAMPLE {
            let now = Instant::now();
            self.is_early.record((now - self.since).as_secs_f32() / self.requests as f32);
            (self.requests, self.since) = (0, now);
        }
    }
}
