//! Decisions that are made once, so that a send only looks them up: which lanes, and which protocol
//! for each size. Nothing here does I/O or knows a transport by name.
#![forbid(unsafe_code)]

mod atomics;
mod lanes;
mod layout;
mod protocols;

pub(crate) use self::atomics::Atomics;
pub use self::lanes::Role;
pub(crate) use self::lanes::{Pair, Plan, Selector};
pub(crate) use self::layout::{Lane, Layout, Layouts};
pub use self::protocols::Protocol;

#[cfg(test)]
pub(crate) mod fixtures;
