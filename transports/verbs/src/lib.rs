//! What the RDMA transports share: a binding to libibverbs, and safe owners of its objects.
//!
//! The library is opened at run time, so a build needs no headers and runs on a host without it.
//! Start from [`list`] or [`Port::open`]. Each owner keeps alive what it was made from, so they may
//! be dropped in any order, and in a forked child they do nothing.

#[cfg(feature = "simulated")]
pub mod simulated;
pub mod sys;

mod address;
mod cache;
mod completion;
mod device;
mod events;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod memory;
mod object;
mod pool;
mod port;
mod queue_pair;
mod receive;
mod region;
mod routing;
mod settings;
mod unmaps;

pub use address::{Path, PortAddress};
pub use completion::{CompletionChannel, CompletionQueue, completion_error};
pub use device::{Device, ProtectionDomain};
pub use events::{DeviceEvent, Subscription};
pub use memory::{Memory, Registration, RemoteKey, is_on_gpu, lkey};
pub use pool::BufferPool;
pub use port::{Port, list};
pub use queue_pair::{AddressHandle, ConnectParams, Kind, QpInitAttr, QueuePair, Receives};
pub use receive::{ReceiveQueue, SharedReceiveQueue};
pub use region::MemoryRegion;
pub use settings::{Overrides, RC, SETTINGS_COUNT, UD, with_settings};

#[cfg(fuzzing)]
pub use crate::fuzz::fuzz_verbs;

/// The first two numbers of the running kernel's release.
fn kernel_version() -> (u32, u32) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
