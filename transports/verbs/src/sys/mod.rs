//! The part of `<infiniband/verbs.h>` that we use, under C's own names.
//!
//! The manual pages of libibverbs document every item. An enumeration is a plain integer, since the
//! library may know more values than we do. Where C has an anonymous union of two 32-bit words, the
//! member that we use stands for it.
#![allow(non_camel_case_types, missing_docs)]

mod constants;
mod functions;
mod objects;
mod values;

pub use constants::*;
pub use functions::Functions;
pub use objects::*;
pub use values::*;

/// Implements `Default` as C's `memset` to zero.
macro_rules! zeroed_by_default {
    ($($name:ident)*) => {$(
        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: The type holds only integers, raw pointers, optional functions and
                // pthread objects, for all of which zero is valid.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}
use zeroed_by_default;
