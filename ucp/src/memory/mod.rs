//! Memory that peers can reach: the owner's [`Region`], and a peer's [`RemoteKey`] to it.

mod atomic_copy;
mod key;
mod region;
mod registry;
mod slice;
mod slow_path;

pub use self::key::RemoteKey;
pub(crate) use self::key::{PackedKey, Route, Routes, UnpackedKey, Unresolved, check_range};
pub use self::region::Region;
pub(crate) use self::registry::{Entry, RegionCache, Regions, Storage};
pub use self::slice::RegionSlice;
pub(crate) use self::slow_path::{SlowPath, warn_once};
