//! The atomic operations that verbs lacks, as a loop of 64-bit compare-swaps on the device.
//!
//! Verbs has only addition and compare-swap, on 64 bits. Every other operation guesses the aligned
//! 64-bit word, swaps in the result, and starts again from what it found if the guess was wrong.
#![forbid(unsafe_code)]

use uct::{Atomic, AtomicOperation, Width};

/// One attempt at an operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Emulation {
    atomic: Atomic,
    /// The operand's bit offset in the word.
    shift: u32,
    /// The remote address of the aligned 64-bit word.
    pub address: u64,
    pub rkey: u32,
    pub expected: u64,
}

impl Emulation {
    /// Prepares the first attempt on the operand at `address`, which is aligned to its width.
    pub(crate) fn new(atomic: Atomic, address: u64, rkey: u32, guess: u64) -> Self {
        let is_second_half = !address.is_multiple_of(8);
        let is_high =
            atomic.width == Width::U32 && is_second_half == cfg!(target_endian = "little");
        Self {
            atomic,
            shift: 32 * u32::from(is_high),
            address: address & !7,
            rkey,
            expected: guess,
        }
    }

    /// Returns the word's new value, assuming that it holds `expected`.
    pub(crate) fn replacement(&self) -> u64 {
        let (Atomic { operation, value, compare, .. }, old) = (self.atomic, self.operand());
        let new = match operation {
            AtomicOperation::Add => old.wrapping_add(value),
            AtomicOperation::And => old & value,
            AtomicOperation::Or => old | value,
            AtomicOperation::Xor => old ^ value,
            AtomicOperation::CompareSwap if old != compare & self.mask() => old,
            AtomicOperation::Swap | AtomicOperation::CompareSwap => value,
        };
        self.expected ^ (((old ^ new) & self.mask()) << self.shift)
    }

    /// Takes the word that the attempt found, and returns the operand's earlier value if no further
    /// attempt is needed. An operation that changes nothing took effect when the word was read.
    pub(crate) fn on_found(&mut self, found: u64) -> Option<u64> {
        let was_right = std::mem::replace(&mut self.expected, found) == found;
        (was_right || self.replacement() == found).then(|| self.operand())
    }

    fn operand(&self) -> u64 {
        self.expected >> self.shift & self.mask()
    }

    fn mask(&self) -> u64 {
        u64::MAX >> (64 - 8 * self.atomic.width as u32)
    }
}
