//! The atomic operations that verbs lacks, as a loop of compare-swaps on the device.
//!
//! Verbs has only addition and compare-swap. Every other operation guesses the word, swaps in the
//! result, and starts again from what it found if the guess was wrong.
#![forbid(unsafe_code)]

use uct::{Atomic, AtomicOperation};

/// One attempt at an operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Emulation {
    atomic: Atomic,
    pub address: u64,
    pub rkey: u32,
    pub expected: u64,
}

impl Emulation {
    pub(crate) fn new(atomic: Atomic, address: u64, rkey: u32, guess: u64) -> Self {
        Self { atomic, address, rkey, expected: guess }
    }

    /// Returns the word's new value, assuming that it holds `expected`.
    pub(crate) fn replacement(&self) -> u64 {
        let (Atomic { operation, value, compare, .. }, old) = (self.atomic, self.expected);
        match operation {
            AtomicOperation::Add => old.wrapping_add(value),
            AtomicOperation::And => old & value,
            AtomicOperation::Or => old | value,
            AtomicOperation::Xor => old ^ value,
            AtomicOperation::CompareSwap if old != compare => old,
            AtomicOperation::Swap | AtomicOperation::CompareSwap => value,
        }
    }

    /// Takes the word that the attempt found, and returns it if no further attempt is needed. An
    /// operation that changes nothing took effect when the word was read.
    pub(crate) fn on_found(&mut self, found: u64) -> Option<u64> {
        let was_right = std::mem::replace(&mut self.expected, found) == found;
        (was_right || self.replacement() == found).then_some(found)
    }
}
