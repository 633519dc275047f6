//! The entry points of the two programs.

pub mod benchmark;
pub mod info;
