//! Keys to a peer's regions: the form that travels, and the form that is used.
#![forbid(unsafe_code)]

use std::fmt;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uct::{Extent, Mapping, Parcel};

use crate::report::{Path, Protocol};
use crate::sealed::{seal, unseal};
use crate::select::EndpointConfig;
use crate::{Access, Error, Result};

const MAGIC: [u8; 4] = *b"UCRK";

#[derive(Serialize, Deserialize)]
pub(crate) struct PackedKey {
    pub context: u64,
    pub region: u64,
    pub extent: [u64; 3],
    pub parts: Vec<Part>,
    /// Whether an access may run on into the regions that follow, as UCX lets it. That holds for a C
    /// program's own memory: Open MPI uses one key for adjacent parts of a dynamic window.
    pub may_run_on: bool,
    pub gpu: Option<GpuKey>,
}

/// The part of a key that says that its region is on a GPU.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct GpuKey {
    /// How a peer on the owner's host maps the region, if it can.
    pub ticket: Option<uct_cuda::Ticket>,
}

/// A transport's own key.
#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    /// The index of the owner's resource.
    pub resource: usize,
    /// `None` if it has descriptors, and so must be fetched from the owner's service thread.
    pub bytes: Option<Vec<u8>>,
}

impl PackedKey {
    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(seal(MAGIC, self)?)
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        unseal(MAGIC, bytes).map(|(key, _)| key).map_err(|reason| Error::BadKey(reason.into()))
    }
}

/// A key to a peer's [`Region`](crate::Region), for use with the endpoint that unpacked it.
#[derive(Clone)]
pub struct RemoteKey(pub(crate) Arc<UnpackedKey>);

pub(crate) struct UnpackedKey {
    /// The serial number of the connection that the key is for.
    pub connection: u64,
    pub region: u64,
    pub extent: Extent,
    pub may_run_on: bool,
    pub gpu: Option<GpuKey>,
    /// The routes, once the key is resolved. The Rust API gives out only resolved keys.
    pub routes: OnceLock<Routes>,
    pub unresolved: Mutex<Unresolved>,
}

/// What is known of a key until it has its routes.
pub(crate) struct Unresolved {
    pub packed: PackedKey,
    /// The lanes that have been tried, each with its transport's key if that works.
    pub routes: Vec<(usize, Option<Arc<Route>>)>,
    /// The lane whose key the owner's service thread has been asked for, and where that will come.
    pub answer: Option<(usize, Receiver<ucs::Result<Parcel>>)>,
    /// The routes that were last found for lanes which have replaced those of the first ones.
    pub later: Option<Arc<Routes>>,
}

impl Unresolved {
    /// Does without the lane whose key has not come.
    pub(crate) fn give_up_answer(&mut self) {
        self.routes.extend(self.answer.take().map(|(lane, _)| (lane, None)));
    }
}

/// The route for each kind of access. An access that has none goes by message.
pub(crate) struct Routes {
    pub put: Option<Arc<Route>>,
    pub get: Option<Arc<Route>>,
    pub atomic: Option<Arc<Route>>,
    /// Whether that route also takes words of 32 bits.
    pub has_narrow_atomics: bool,
    /// The routes over which puts and gets are striped, if there are several.
    pub rails: Vec<Arc<Route>>,
    pub config: Arc<EndpointConfig>,
    /// The number of times that the connection's lanes had been replaced.
    pub generation: u32,
}

impl Routes {
    #[inline]
    pub(crate) fn atomic_of(&self, width: uct::Width) -> Option<&Arc<Route>> {
        self.atomic.as_ref().filter(|_| self.has_narrow_atomics || width == uct::Width::U64)
    }
}

/// A lane that serves a region natively, with its transport's key.
pub(crate) struct Route {
    pub lane: usize,
    pub key: uct::RemoteKey,
}

impl RemoteKey {
    /// The address of the region's first byte, in its owner's address space.
    pub fn address(&self) -> u64 {
        self.0.extent.address
    }

    /// The number of bytes in the region.
    pub fn len(&self) -> usize {
        self.0.extent.length as usize
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the region's owner permits.
    pub fn access(&self) -> Access {
        self.0.extent.access
    }

    /// Whether the region is in a GPU's memory.
    pub fn is_on_gpu(&self) -> bool {
        self.0.gpu.is_some()
    }

    /// The region's first byte in this process, if the region is mapped here.
    ///
    /// The pointer is valid for [`Self::len`] bytes while this key lives, and for writing only with
    /// [`Access::WRITE`]. Others may write the memory at any moment. After its owner has released
    /// it, what is read means nothing. Puts, gets and atomics are the safe way to the same bytes.
    pub fn pointer(&self) -> Result<Option<*mut u8>> {
        let mapping = Route::mapping(self.0.put()).or(Route::mapping(self.0.atomic()));
        let pointer = mapping.map(|map| map.locate(self.address(), self.len(), Access::empty()));
        pointer.transpose().map_err(Error::from_access)
    }

    /// How a put of `size` bytes travels.
    pub fn put_path(&self, size: usize) -> Path {
        self.path_by_gpu().unwrap_or_else(|| self.path(self.0.put(), size))
    }

    /// How a get of `size` bytes travels.
    pub fn get_path(&self, size: usize) -> Path {
        self.path_by_gpu().unwrap_or_else(|| self.path(self.0.get(), size))
    }

    /// How an atomic operation on 64 bits travels.
    pub fn atomic_path(&self) -> Path {
        self.path(self.0.atomic(), 0)
    }

    fn path_by_gpu(&self) -> Option<Path> {
        self.0.ticket().filter(|_| self.0.routes.get().is_some_and(|it| it.config.has_cuda_ipc))?;
        Some(Path::cuda_ipc())
    }

    fn path(&self, route: Option<&Arc<Route>>, size: usize) -> Path {
        let config = &self.0.routes.get().expect("the Rust API resolves its keys").config;
        match route.map(Arc::as_ref) {
            Some(Route { lane, key }) if key.mapping().is_some() => {
                config.path(*lane, Protocol::Direct)
            }
            Some(Route { lane, .. }) => config.path(*lane, Protocol::Native),
            None => config.emulation_path(size),
        }
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({:#x}, {} bytes)", self.address(), self.len())
    }
}

impl UnpackedKey {
    #[inline(always)]
    pub(crate) fn put(&self) -> Option<&Arc<Route>> {
        self.routes.get()?.put.as_ref()
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&Arc<Route>> {
        self.routes.get()?.get.as_ref()
    }

    #[inline(always)]
    pub(crate) fn atomic(&self) -> Option<&Arc<Route>> {
        self.routes.get()?.atomic.as_ref()
    }

    #[inline]
    pub(crate) fn atomic_of(&self, width: uct::Width) -> Option<&Arc<Route>> {
        self.routes.get()?.atomic_of(width)
    }

    /// How to map a region of GPU memory, if the key is resolved and the region's owner is on this host.
    pub(crate) fn ticket(&self) -> Option<uct_cuda::Ticket> {
        self.gpu?.ticket.filter(|_| self.routes.get().is_some_and(|it| it.config.is_same_host))
    }

    /// Locates a put or a get, and says whether it runs on beyond the region, so that only the owner
    /// can check it.
    pub(crate) fn reach(&self, offset: u64, length: usize, need: Access) -> Result<(u64, bool)> {
        let room = self.extent.length.saturating_sub(offset) as usize;
        let runs_on = self.may_run_on && (1..length).contains(&room);
        Ok((self.locate(offset, if runs_on { room } else { length }, need)?, runs_on))
    }

    /// The owner's address of `length` bytes at `offset`, if the key allows that access.
    #[inline]
    pub(crate) fn locate(&self, offset: u64, length: usize, need: Access) -> Result<u64> {
        check_range(offset, length, self.extent.length)?;
        if !self.extent.access.contains(need) {
            return Err(Error::AccessDenied);
        }
        Ok(self.extent.address.wrapping_add(offset))
    }
}

impl Route {
    /// The memory, if `route` maps it.
    #[inline]
    pub(crate) fn mapping(route: Option<&Arc<Self>>) -> Option<&Mapping> {
        route?.key.mapping()
    }
}

#[inline]
pub(crate) fn check_range(offset: u64, length: usize, size: u64) -> Result<()> {
    match size.checked_sub(offset) {
        Some(room) if length as u64 <= room => Ok(()),
        _ => Err(Error::OutOfRange { offset, length, size }),
    }
}
