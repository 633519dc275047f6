//! Spending a pause on the next send.
//!
//! Most of the time of a send of several lines goes on taking them from the reader, which has had
//! them since the last lap. A writer with nothing to do takes the lines of one more such payload.

use std::mem;

use crate::ring::{LINE_PAYLOAD, MOST_FETCHED_PAYLOAD, Writer};

#[derive(Default)]
pub(crate) struct SendPrefetch {
    /// The length of the last payload of several lines since the last pause, or zero.
    sent: usize,
    /// The length of the payload whose lines are taken, or zero.
    acquired: usize,
}

impl SendPrefetch {
    /// A payload of `length` bytes is about to be written. Says whether its lines are taken.
    #[inline(always)]
    pub(crate) fn on_send(&mut self, length: usize) -> bool {
        if length <= LINE_PAYLOAD {
            return false;
        }
        self.sent = length;
        length <= mem::take(&mut self.acquired)
    }

    /// Called while nobody waits.
    #[inline(always)]
    pub(crate) fn on_idle(&mut self, writer: &mut Writer) {
        let length = mem::take(&mut self.sent);
        if (1..=MOST_FETCHED_PAYLOAD).contains(&length) && writer.acquire_lines(length) {
            self.acquired = length;
        }
    }
}
