//! While idle, acquire the cache lines that the next sends will write.
//!
//! A send spends most of its time taking lines from the reader's cache, where they have been since the
//! last lap of the ring. In a burst the reader then catches up, and takes each line back as it is
//! being written. So an idle writer acquires the lines for another burst like the last one.

use crate::ring::{LINE_PAYLOAD, MOST_FETCHED_PAYLOAD, PAIR_PAYLOAD, Writer};
use crate::stores;

/// Short records have their lines acquired once this many have been sent, in one burst or in several.
/// They then fill a page, which makes the set-up small beside the stores.
const SHORT_RUN: u32 = 64;

#[derive(Default)]
pub(crate) struct SendPrefetch {
    /// The number of records of one line since lines were last acquired.
    lines_sent: u32,
    /// The number of longer ones, and the length of the last one's payload.
    sent: (u32, usize),
    /// The number of payloads of more than one line whose lines have been acquired, and their length.
    acquired: (u32, usize),
}

impl SendPrefetch {
    /// Records a send of `length` bytes, and says whether its lines have been acquired.
    #[inline(always)]
    pub(crate) fn on_send(&mut self, length: usize) -> bool {
        if length <= LINE_PAYLOAD {
            self.lines_sent = self.lines_sent.wrapping_add(1);
            return false;
        }
        self.sent = (self.sent.0.wrapping_add(1), length);
        let (count, acquired) = self.acquired;
        self.acquired.0 = count.saturating_sub(1);
        count > 0 && length <= acquired
    }

    /// Whether short payloads like one of `length` bytes make a run, so that [`Self::on_idle`] has work.
    #[inline(always)]
    pub(crate) fn has_completed_run(&self, length: usize) -> bool {
        SHORT_RUN == if length <= LINE_PAYLOAD { self.lines_sent } else { self.sent.0 }
    }

    /// Records that both lines of a two-line reply have been prefetched.
    pub(crate) fn on_pair_prefetched(&mut self) {
        self.acquired = (1, PAIR_PAYLOAD);
    }

    /// Acquires the lines for as many payloads as have just been sent. A few short records beside longer
    /// ones, such as those of a barrier, are left out.
    #[inline(always)]
    pub(crate) fn on_idle(&mut self, writer: &mut Writer) {
        let (count, length) =
            if self.lines_sent >= SHORT_RUN { (self.lines_sent, LINE_PAYLOAD) } else { self.sent };
        if length <= PAIR_PAYLOAD && count < SHORT_RUN {
            return;
        }
        (self.lines_sent, self.sent) = (0, (0, 0));
        if length <= MOST_FETCHED_PAYLOAD {
            // Streaming may serve a burst of long payloads better.
            let count = if length < stores::LONG { count } else { 1 };
            self.acquired = (writer.acquire_lines(length, count), length);
        }
    }
}
