//! Atomic operations, typed by the width of their word.
#![forbid(unsafe_code)]

use uct::{Atomic, Width};

/// What to do to a remote word of type `W`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOperation<W> {
    /// Add, wrapping round.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Replace.
    Swap(W),
    /// Replace, if the word holds what is expected.
    CompareSwap {
        /// What the word must hold.
        expected: W,
        /// What it then gets.
        new: W,
    },
}

/// `u32` or `u64`.
pub trait Word: private::Word {}

impl Word for u32 {}
impl Word for u64 {}

mod private {
    use uct::Width;

    pub trait Word: Copy + Into<u64> {
        const WIDTH: Width;
        fn truncate(word: u64) -> Self;
    }
}

impl private::Word for u32 {
    const WIDTH: Width = Width::U32;

    fn truncate(word: u64) -> Self {
        word as Self
    }
}

impl private::Word for u64 {
    const WIDTH: Width = Width::U64;

    fn truncate(word: u64) -> Self {
        word
    }
}

impl<W: Word> From<AtomicOperation<W>> for Atomic {
    fn from(operation: AtomicOperation<W>) -> Self {
        use uct::AtomicOperation as Kind;
        let (operation, value, compare) = match operation {
            AtomicOperation::Add(value) => (Kind::Add, value, 0),
            AtomicOperation::And(value) => (Kind::And, value, 0),
            AtomicOperation::Or(value) => (Kind::Or, value, 0),
            AtomicOperation::Xor(value) => (Kind::Xor, value, 0),
            AtomicOperation::Swap(value) => (Kind::Swap, value, 0),
            AtomicOperation::CompareSwap { expected, new } => {
                (Kind::CompareSwap, new, expected.into())
            }
        };
        Self { operation, width: W::WIDTH, value: value.into(), compare }
    }
}
