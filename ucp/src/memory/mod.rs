//! Memory that peers can reach: the owner's [`Region`], and a peer's [`RemoteKey`] to it.

mod grant;
mod key;
mod pages;
mod region;
mod registry;

pub use self::grant::Grant;
pub use self::key::RemoteKey;
pub(crate) use self::key::{Native, PackedKey, Remote};
pub(crate) use self::pages::Pages;
pub use self::region::Region;
pub(crate) use self::registry::{Entry, RegionCache, Regions, Storage};
