//! The word on which an atomic test works.
//!
//! For every kind of update, operation `n` changes the word from `n - 1` to `n`. So the target can
//! see an operation arrive, and both the fetched and the remaining value can be checked.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use ucs::{Result, error};
use uct::{Atomic, AtomicOperation, Width};

use super::Slots;
use crate::base::Update;
use crate::options::Side;

/// The first bytes of a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Word {
    pointer: *mut u8,
    width: Width,
}

impl Word {
    /// `slots` must be for messages of 4 or 8 bytes.
    #[inline(always)]
    pub(crate) fn of(slots: Slots) -> Self {
        Self { pointer: slots.base, width: if slots.size() == 4 { Width::U32 } else { Width::U64 } }
    }

    #[inline(always)]
    pub(crate) fn operation(self, update: Update, number: u64) -> Atomic {
        let (operation, value) = match update {
            Update::Add | Update::FetchAdd => (AtomicOperation::Add, 1),
            Update::Swap => (AtomicOperation::Swap, self.wrap(number)),
            Update::CompareSwap => (AtomicOperation::CompareSwap, self.wrap(number)),
        };
        Atomic { operation, width: self.width, value, compare: self.wrap(number - 1) }
    }

    /// Sets the word to the value that operation `number` expects.
    pub(crate) fn reset(self, number: u64) {
        let Self { pointer, width } = self;
        let swap = AtomicOperation::Swap;
        // SAFETY: A buffer is aligned, and no shorter than a cache line.
        unsafe { Atomic { operation: swap, width, value: number - 1, compare: 0 }.apply(pointer) };
    }

    /// Whether an operation has changed the word. Any change counts; `check` reports a wrong one.
    #[inline(always)]
    pub(crate) fn has_landed(self, number: u64) -> bool {
        self.load() != self.wrap(number - 1)
    }

    #[inline(always)]
    pub(crate) fn load(self) -> u64 {
        // SAFETY: A buffer is aligned, and no shorter than a cache line.
        unsafe {
            match self.width {
                Width::U32 => {
                    AtomicU32::from_ptr(self.pointer.cast()).load(Ordering::Acquire).into()
                }
                Width::U64 => AtomicU64::from_ptr(self.pointer.cast()).load(Ordering::Acquire),
            }
        }
    }

    /// Compares `found` with what `sender`'s operation `number` should have left.
    pub(crate) fn check(self, found: u64, number: u64, sender: Side) -> Result<()> {
        match self.wrap(number) {
            expected if expected == found => Ok(()),
            expected => Err(error!(
                Io,
                "wrong word: after the {sender}'s operation {number} it is {found}, not {expected}"
            )),
        }
    }

    #[inline(always)]
    fn wrap(self, number: u64) -> u64 {
        if self.width == Width::U32 { u64::from(number as u32) } else { number }
    }
}
