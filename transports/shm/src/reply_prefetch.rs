//! When to acquire the cache line that a reply will be written to.
//!
//! The peer polls that line, and so takes it back soon after we acquire it. The line should arrive
//! just as the reply is written. From a distant processor that means acquiring it as soon as the
//! request is seen; from a near one, only once the host has handled the request. An EPYC needs a
//! store for this, where a Xeon does better with a prefetch. And when both sides send at once, no
//! reply follows, so that it is best to do nothing.

use std::time::Instant;

use ucs::prefetch;
use uct::Events;

use crate::ring::Writer;
use ucs::autotuner::Autotuner;

/// The fewest requests in one timing sample.
const SAMPLE: u32 = 32;

// The autotuner's methods, besides doing nothing.
const PREFETCH: u8 = 0;
const EARLY_STORE: u8 = 1;
const LATE_STORE: u8 = 2;

pub(crate) struct ReplyPrefetch {
    method: Autotuner<4>,
    requests: u32,
    since: Instant,
}

impl ReplyPrefetch {
    pub(crate) fn new() -> Self {
        Self { method: Autotuner::default(), requests: 0, since: Instant::now() }
    }

    /// Prepares for a reply through `writer`, after a single record of one cache line has arrived, or
    /// of two if it `is_pair`.
    #[inline(always)]
    pub(crate) fn expect(&mut self, writer: &Writer, events: &mut Events, is_pair: bool) {
        let (word, method) = (writer.next_word(), self.method.choice());
        // SAFETY: Only this end stores to the word, whatever record comes to lie there. The peer has
        // its own mapping, and ours lives as long as the endpoint.
        unsafe {
            if method == PREFETCH {
                prefetch::to_write(word.cast());
            } else if method <= LATE_STORE {
                if method == EARLY_STORE {
                    prefetch::claim(word);
                }
                events.expect_answer(word);
            }
        }
        if is_pair && method <= LATE_STORE {
            prefetch::to_write(word.wrapping_add(8).cast());
        }
        self.requests = self.requests.wrapping_add(1);
    }

    /// Gives the autotuner the mean time between requests. The interface calls this while idle.
    #[inline(always)]
    pub(crate) fn review(&mut self) {
        if self.requests >= SAMPLE {
            let now = Instant::now();
            self.method.record((now - self.since).as_secs_f32() / self.requests as f32);
            (self.requests, self.since) = (0, now);
        }
    }
}
