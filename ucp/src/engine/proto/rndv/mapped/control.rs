//! The word of shared memory through which the two sides of a [mapped](super::mapped) message
//! divide the copying, and through which the sender takes the message back.
//!
//! The receiver claims chunks from the front and the sender from the back, until they meet. So
//! either can finish alone, and with one buffer used again and again each keeps its half in its cache.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use ucs::ptr_map::Key;

/// A smaller message is not worth two more frames.
pub(super) const MIN_SHARED: usize = 128 << 10;
/// A claim costs a cache miss, and the side that runs out first idles for half a chunk.
const MIN_CHUNK: usize = 32 << 10;
const MOST_CHUNKS: usize = 32;

// The high half is the send's generation. The low half has two counts of claims, and a flag.
const FRONT: u64 = 1;
const BACK: u64 = 1 << 8;
const SENDER_IS_COPYING: u64 = 1 << 16;
const GENERATION: u64 = !0 << 32;

#[derive(Clone, Copy)]
pub(super) struct Ticket<'a> {
    word: &'a AtomicU64,
    generation: u64,
}

impl<'a> Ticket<'a> {
    /// `send` is the bits of the sender's [`Key`].
    pub(super) fn new(word: &'a AtomicU64, send: u64) -> Self {
        Self { word, generation: send & GENERATION }
    }

    /// The sender's next chunk of a message of `length` bytes. [`Self::rest`] must follow the last.
    pub(super) fn claim_back(self, length: usize) -> Option<Range<usize>> {
        let (_, back) = self.claim(length, |word| (word + BACK) | SENDER_IS_COPYING)?;
        Some(chunk(length, chunks(length) - 1 - back))
    }

    /// The receiver's next chunk.
    pub(super) fn claim_front(self, length: usize) -> Option<Range<usize>> {
        self.claim(length, |word| word + FRONT).map(|(front, _)| chunk(length, front))
    }

    /// Gives the earlier counts.
    fn claim(self, length: usize, change: impl Fn(u64) -> u64) -> Option<(usize, usize)> {
        let counts = |word: u64| (usize::from(word as u8), usize::from((word >> 8) as u8));
        let update = |word| {
            let (front, back) = counts(word);
            (self.is_in(word) && front + back < chunks(length)).then(|| change(word))
        };
        self.word.fetch_update(Ordering::AcqRel, Ordering::Acquire, update).ok().map(counts)
    }

    fn is_in(self, word: u64) -> bool {
        word & GENERATION == self.generation
    }
}

/// For the sender.
impl<'a> Ticket<'a> {
    pub(super) fn issue(word: &'a AtomicU64, send: Key) {
        word.store(send.to_bits() & GENERATION, Ordering::Release);
    }

    /// Its chunks have landed.
    pub(super) fn rest(self) {
        self.word.fetch_and(!SENDER_IS_COPYING, Ordering::Release);
    }

    /// The buffer is about to be the program's again.
    pub(super) fn void(self) {
        self.word.store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

/// For the receiver.
impl Ticket<'_> {
    /// Whether all that was read before this call was still the message.
    pub(super) fn is_valid(self) -> bool {
        fence(Ordering::Acquire);
        self.is_in(self.word.load(Ordering::Relaxed))
    }

    pub(super) fn is_sender_copying(self) -> bool {
        let word = self.word.load(Ordering::Acquire);
        self.is_in(word) && word & SENDER_IS_COPYING != 0
    }

    /// Leaves nothing for the sender to claim.
    pub(super) fn close(self) {
        let update = |word| self.is_in(word).then_some(word | (BACK - FRONT));
        let _ = self.word.fetch_update(Ordering::AcqRel, Ordering::Acquire, update);
    }
}

fn chunk_size(length: usize) -> usize {
    length.div_ceil(MOST_CHUNKS).next_multiple_of(4096).max(MIN_CHUNK)
}

fn chunks(length: usize) -> usize {
    length.div_ceil(chunk_size(length))
}

fn chunk(length: usize, index: usize) -> Range<usize> {
    let size = chunk_size(length);
    index * size..length.min((index + 1) * size)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn issued(word: &AtomicU64, send: u64) -> Ticket<'_> {
        Ticket::issue(word, Key::from_bits(send).unwrap());
        Ticket::new(word, send)
    }

    proptest! {
        #[test]
        fn claims_in_any_order_cover_each_byte_once(length in 1..1usize << 33, mut turns: u64) {
            let word = AtomicU64::new(0);
            let ticket = issued(&word, 7 << 32 | 3);
            let (mut front, mut back) = (0, length);
            while front < back {
                if turns & 1 == 0 {
                    let claim = ticket.claim_front(length).unwrap();
                    prop_assert_eq!(claim.start, std::mem::replace(&mut front, claim.end));
                } else {
                    let claim = ticket.claim_back(length).unwrap();
                    prop_assert_eq!(claim.end, std::mem::replace(&mut back, claim.start));
                }
                turns >>= 1;
            }
            prop_assert_eq!(front, back);
            prop_assert_eq!((ticket.claim_front(length), ticket.claim_back(length)), (None, None));
            prop_assert_eq!(ticket.is_sender_copying(), back < length);
        }
    }

    #[test]
    fn closing_stops_the_sender_after_its_chunk() {
        let word = AtomicU64::new(0);
        let ticket = issued(&word, 1 << 32);
        assert!(ticket.claim_back(MIN_SHARED).is_some());
        ticket.close();
        assert!(ticket.claim_back(MIN_SHARED).is_none() && ticket.is_sender_copying());
        ticket.rest();
        assert!(!ticket.is_sender_copying() && ticket.is_valid());
    }

    #[test]
    fn an_old_ticket_leaves_the_next_send_alone() {
        let word = AtomicU64::new(0);
        let old = issued(&word, 1 << 32);
        old.void();
        assert!(!old.is_valid());
        let new = issued(&word, 2 << 32);
        new.claim_back(MIN_SHARED).unwrap();
        old.close();
        assert!(!old.is_valid() && !old.is_sender_copying());
        assert_eq!(old.claim_front(MIN_SHARED), None);
        assert_eq!(new.claim_front(MIN_SHARED), Some(0..MIN_CHUNK));
    }
}
