//! The transport layer of ucx-rs: what a transport is, and how one is found and driven.
//!
//! * To **write** a transport, implement the traits of [`transport`] and call [`export_plugin!`].
//! * To **use** one, get a [`Plugin`] from [`loader`] and go down from there: [`Domain`],
//!   [`Interface`], endpoints.
//!
//! The two sides meet at a table of C functions ([`abi`]), whether the transport was loaded from a
//! file or linked in. The types that both sides use are at the root of this crate.

pub mod abi;
#[cfg(feature = "conformance")]
pub mod conformance;
pub mod filter;
#[doc(hidden)]
pub mod keepalive;
pub mod loader;
pub mod socket;
pub mod transport;

mod capabilities;
mod copy;
mod endpoints;
mod event;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod memory;
mod operation;
mod plugin;

pub use capabilities::{Capabilities, Device, Features, Reach};
pub use copy::{copy, copy_in_order};
pub use event::{Event, Events, Message};
pub use memory::{Access, Atomic, AtomicOperation, Extent, Mapping, Width};
pub use operation::{Block, Buffer, DmaBuffer, EndpointId, Envelope, Flags, Outcome, Parcel};
pub use plugin::{
    Connector, Domain, Endpoint, Interface, Offer, Origin, Plugin, Registration, RemoteKey,
};
pub use ucs::{self, Error, Result, Status};

#[cfg(fuzzing)]
pub use crate::fuzz::fuzz_filters;
