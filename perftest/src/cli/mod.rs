//! The entry points of the two programs.
#![forbid(unsafe_code)]

pub mod benchmark;
pub mod info;
