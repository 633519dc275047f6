//! Decisions that are made once, so that a send only looks them up: which lanes, and which protocol
//! for each size. Nothing here does I/O or knows a transport by name.
#![forbid(unsafe_code)]

mod atomics;
mod config;
mod lanes;
mod paths;
mod protocols;
mod sends;

pub(crate) use self::atomics::Atomics;
pub(crate) use self::config::{EndpointConfig, EndpointConfigs, LaneConfig};
pub use self::lanes::Role;
pub(crate) use self::lanes::{InterfacePair, LanePlan, Selector};
pub(crate) use self::paths::Paths;
pub use self::protocols::Protocol;
pub(crate) use self::sends::{
    DatatypeClass, MemoryKind, RndvVariant, SendKey, SendMode, SendProtocol,
};

#[cfg(test)]
pub(crate) mod fixtures;
