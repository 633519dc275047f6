//! When to fetch the line for an answer.
//!
//! The peer polls that line, so it takes it back soon after we have it. The line should therefore
//! arrive just as the answer is written. From a distant processor that means asking as soon as the
//! question is seen; from a near one, only once the host has handled it.

use std::time::Instant;

use ucs::prefetch;
use uct::Events;

use crate::trial::Trial;

/// The fewest questions in one sample.
const SAMPLE: u32 = 32;

pub(crate) struct Answers {
    is_early: Trial,
    questions: u32,
    since: Instant,
}

impl Answers {
    pub(crate) fn new() -> Self {
        Self { is_early: Trial::new(), questions: 0, since: Instant::now() }
    }

    /// A lone record has come, whose answer would go to `line`.
    #[inline(always)]
    pub(crate) fn expect(&mut self, line: *const u8, events: &mut Events) {
        if self.is_early.choice() {
            prefetch::to_write(line);
        }
        events.expect_answer(line);
        self.questions = self.questions.wrapping_add(1);
    }

    /// Called now and then, while nobody waits. The better way brings the next questions sooner.
    #[inline(always)]
    pub(crate) fn review(&mut self) {
        if self.questions >= SAMPLE {
            let now = Instant::now();
            self.is_early.record((now - self.since).as_secs_f32() / self.questions as f32);
            (self.questions, self.since) = (0, now);
        }
    }
}
