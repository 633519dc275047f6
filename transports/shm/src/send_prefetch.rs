//! While idle, acquire the cache lines that the next send will write.
//!
//! A send of several lines spends most of its time taking them from the reader's cache, where they
//! have been since the last lap of the ring. So an idle writer acquires them in advance.

use std::mem;

use crate::ring::{LINE_PAYLOAD, MOST_FETCHED_PAYLOAD, PAIR_PAYLOAD, Writer};

#[derive(Default)]
pub(crate) struct SendPrefetch {
    /// The length of the last payload of more than two lines since the last idle poll, or zero.
    sent: usize,
    /// The length of the payload whose lines have been acquired, or zero.
    acquired: usize,
}

impl SendPrefetch {
    /// Records a send of `length` bytes, and says whether its lines have been acquired.
    #[inline(always)]
    pub(crate) fn on_send(&mut self, length: usize) -> bool {
        if length <= LINE_PAYLOAD {
            return false;
        }
        // The reader polls both lines of a short record, and would take them back.
        self.sent = if length > PAIR_PAYLOAD { length } else { 0 };
        length <= mem::take(&mut self.acquired)
    }

    /// Records that the lines for a reply of two have been seen to.
    pub(crate) fn on_pair_prefetched(&mut self) {
        self.acquired = PAIR_PAYLOAD;
    }

    /// Acquires the lines for another payload like the last one.
    #[inline(always)]
    pub(crate) fn on_idle(&mut self, writer: &mut Writer) {
        let length = mem::take(&mut self.sent);
        if (1..=MOST_FETCHED_PAYLOAD).contains(&length) && writer.acquire_lines(length) {
            self.acquired = length;
        }
    }
}
