//! Access to the structures that start with a mask of their valid fields.
//!
//! UCX appends fields to these structures, so a program that was built against an older header
//! passes a shorter one. A Rust reference would claim that the whole structure exists, and would
//! let the compiler read any of it. So a structure stays behind a raw pointer, and the macros here
//! touch a field only if its bit is in the mask.

use std::marker::PhantomData;
use std::ptr::NonNull;

use ucp::Result;

use crate::entry::{Bits, null};

/// A pointer to a `T` that starts with a mask of type `M`, and may end after any of its fields.
#[derive(Clone, Copy)]
pub(crate) struct Masked<T, M = u64>(NonNull<T>, PhantomData<M>);

impl<T: Copy, M: Bits> Masked<T, M> {
    /// Returns `None` for a null pointer.
    ///
    /// # Safety
    /// The mask, and each field whose bit it has, must be valid for as long as the result is used.
    #[inline(always)]
    pub(crate) unsafe fn new(pointer: *const T) -> Option<Self> {
        Some(Self(NonNull::new(pointer.cast_mut())?, PhantomData))
    }

    #[inline(always)]
    pub(crate) fn mask(self) -> M {
        // SAFETY: The caller of `new` promised a valid mask.
        unsafe { self.0.cast().read() }
    }

    /// The structure's address, if the mask has any of `bits`.
    #[inline(always)]
    pub(crate) fn with_field(self, bits: M) -> Option<*mut T> {
        if self.mask().has(bits) { Some(self.0.as_ptr()) } else { None }
    }
}

/// Checks that the argument `name`, whose mask has 64 bits, is not null.
pub(crate) unsafe fn masked<T: Copy>(pointer: *const T, name: &str) -> Result<Masked<T>> {
    Masked::new(pointer).ok_or_else(|| null(name))
}

/// Reads a field if the mask has its bit, and otherwise gives `None`.
macro_rules! field {
    ($structure:ident.$field:ident, $bit:expr) => {
        match $structure.with_field($bit) {
            Some(pointer) => Some((*pointer).$field),
            None => None,
        }
    };
}

/// Reads a field, or gives an error if the mask lacks its bit.
macro_rules! required {
    ($structure:ident.$field:ident, $bit:expr) => {
        $crate::masked::field!($structure.$field, $bit).ok_or_else(|| {
            $crate::entry::invalid(concat!("the field ", stringify!($field), " is required"))
        })
    };
}

/// Writes a field if the mask has its bit. Otherwise the value is not evaluated.
macro_rules! fill {
    ($structure:ident.$field:ident, $bit:expr, $value:expr) => {
        if let Some(pointer) = $structure.with_field($bit) {
            (*pointer).$field = $value;
        }
    };
}

pub(crate) use {field, fill, required};
