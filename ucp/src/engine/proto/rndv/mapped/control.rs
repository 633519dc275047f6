//! The atomic word in shared memory with which the two sides of a [mapped](super) message divide
//! the copying, and with which the sender revokes the message.
//!
//! The receiver claims chunks from the front and the sender from the back, until they meet. So
//! either side can finish alone, and when a buffer is reused each side keeps its half in its cache.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::engine::OperationId;

/// Sharing the copy of a smaller message is not worth two more frames.
pub(super) const MIN_SHARED: usize = 128 << 10;
/// Small chunks cost more claims, each a cache miss. Large ones idle the side that finishes first.
const MIN_CHUNK: usize = 32 << 10;
const MAX_CHUNKS: usize = 32;

// The high half is the send's generation. The low half has two counts of claims, and two flags.
const FRONT: u64 = 1;
const BACK: u64 = 1 << 8;
const SENDER_IS_COPYING: u64 = 1 << 16;
const IS_MATCHED: u64 = 1 << 17;
const GENERATION: u64 = !0 << 32;

#[derive(Clone, Copy)]
pub(super) struct CopyControl<'a> {
    word: &'a AtomicU64,
    generation: u64,
}

impl<'a> CopyControl<'a> {
    /// `send` is the bits of the sender's [`OperationId`].
    pub(super) fn new(word: &'a AtomicU64, send: u64) -> Self {
        Self { word, generation: send & GENERATION }
    }

    /// Claims the sender's next chunk. [`Self::end_copying`] must follow the last one.
    pub(super) fn claim_back(self, length: usize) -> Option<Range<usize>> {
        let (_, back) = self.claim(length, |word| (word + BACK) | SENDER_IS_COPYING)?;
        Some(chunk(length, chunks(length) - 1 - back))
    }

    pub(super) fn claim_front(self, length: usize) -> Option<Range<usize>> {
        self.claim(length, |word| word + FRONT).map(|(front, _)| chunk(length, front))
    }

    /// Applies `change` if a chunk is left, and returns the earlier front and back counts.
    fn claim(self, length: usize, change: impl Fn(u64) -> u64) -> Option<(usize, usize)> {
        let counts = |word: u64| (usize::from(word as u8), usize::from((word >> 8) as u8));
        let update = |word| {
            let (front, back) = counts(word);
            (self.is_current(word) && front + back < chunks(length)).then(|| change(word))
        };
        self.word.fetch_update(Ordering::AcqRel, Ordering::Acquire, update).ok().map(counts)
    }

    fn is_current(self, word: u64) -> bool {
        word & GENERATION == self.generation
    }
}

/// The sender's side.
impl<'a> CopyControl<'a> {
    pub(super) fn reset(word: &'a AtomicU64, send: OperationId) {
        word.store(send.to_bits() & GENERATION, Ordering::Release);
    }

    pub(super) fn end_copying(self) {
        self.word.fetch_and(!SENDER_IS_COPYING, Ordering::Release);
    }

    /// Invalidates the message unless a receive has matched it, and says whether it did.
    pub(super) fn withdraw(self) -> bool {
        self.word.compare_exchange(self.generation, 0, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }

    /// Invalidates the message, because its buffer is about to return to the program.
    pub(super) fn revoke(self) {
        self.word.store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

/// The receiver's side.
impl CopyControl<'_> {
    /// Keeps the sender from withdrawing the message, unless it has already, and says whether it did.
    pub(super) fn mark_matched(self) -> bool {
        let (unmatched, matched) = (self.generation, self.generation | IS_MATCHED);
        self.word.compare_exchange(unmatched, matched, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }

    /// Whether the send was still unrevoked during every read that came before this call.
    pub(super) fn is_valid(self) -> bool {
        fence(Ordering::Acquire);
        self.is_current(self.word.load(Ordering::Relaxed))
    }

    pub(super) fn is_sender_copying(self) -> bool {
        let word = self.word.load(Ordering::Acquire);
        self.is_current(word) && word & SENDER_IS_COPYING != 0
    }

    /// Stops the sender's claims, by setting the front count to its maximum.
    pub(super) fn close(self) {
        let update = |word| self.is_current(word).then_some(word | (BACK - FRONT));
        let _ = self.word.fetch_update(Ordering::AcqRel, Ordering::Acquire, update);
    }
}

fn chunk_size(length: usize) -> usize {
    length.div_ceil(MAX_CHUNKS).next_multiple_of(4096).max(MIN_CHUNK)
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

    fn issued(word: &AtomicU64, send: u64) -> CopyControl<'_> {
        CopyControl::reset(word, OperationId::from_bits(send).unwrap());
        CopyControl::new(word, send)
    }

    proptest! {
        #[test]
        fn claims_in_any_order_cover_each_byte_once(length in 1..1usize << 33, mut turns: u64) {
            let word = AtomicU64::new(0);
            let control = issued(&word, 7 << 32 | 3);
            let (mut front, mut back) = (0, length);
            while front < back {
                if turns & 1 == 0 {
                    let claim = control.claim_front(length).unwrap();
                    prop_assert_eq!(claim.start, std::mem::replace(&mut front, claim.end));
                } else {
                    let claim = control.claim_back(length).unwrap();
                    prop_assert_eq!(claim.end, std::mem::replace(&mut back, claim.start));
                }
                turns >>= 1;
            }
            prop_assert_eq!(front, back);
            prop_assert_eq!((control.claim_front(length), control.claim_back(length)), (None, None));
            prop_assert_eq!(control.is_sender_copying(), back < length);
        }
    }

    #[test]
    fn a_message_is_withdrawn_or_matched_but_never_both() {
        let word = AtomicU64::new(0);
        let control = issued(&word, 1 << 32);
        assert!(control.withdraw() && !control.mark_matched());
        let control = issued(&word, 2 << 32);
        assert!(control.mark_matched() && !control.withdraw() && control.is_valid());
    }

    #[test]
    fn closing_stops_the_sender_after_its_chunk() {
        let word = AtomicU64::new(0);
        let control = issued(&word, 1 << 32);
        assert!(control.claim_back(MIN_SHARED).is_some());
        control.close();
        assert!(control.claim_back(MIN_SHARED).is_none() && control.is_sender_copying());
        control.end_copying();
        assert!(!control.is_sender_copying() && control.is_valid());
    }

    #[test]
    fn an_old_control_leaves_the_next_send_alone() {
        let word = AtomicU64::new(0);
        let old = issued(&word, 1 << 32);
        old.revoke();
        assert!(!old.is_valid());
        let new = issued(&word, 2 << 32);
        new.claim_back(MIN_SHARED).unwrap();
        old.close();
        assert!(!old.is_valid() && !old.is_sender_copying());
        assert_eq!(old.claim_front(MIN_SHARED), None);
        assert_eq!(new.claim_front(MIN_SHARED), Some(0..MIN_CHUNK));
    }
}
