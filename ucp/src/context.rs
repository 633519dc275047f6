//! The context: open transports, settings and memory, shared by all of its workers.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use ucs::config::Config;
use ucs::fork::{PerProcess, Process};

use crate::discovery::{Inventory, discover};
use crate::memory::Regions;
use crate::report::{Rejection, Resource};
use crate::select::{Atomics, EndpointConfigs};
use crate::settings::Settings;
use crate::topology::GpuDistances;
use crate::{Access, Error, Region, Result};

bitflags::bitflags! {
    /// What a context will be used for. Lanes are connected only for what either side asks for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u64 {
        /// Tagged messages.
        const TAG = 1 << 0;
        /// Put and get.
        const RMA = 1 << 1;
        /// Atomic operations on remote words.
        const ATOMIC = 1 << 2;
        /// [`Worker::sleep`] and its family. Blocking waits then also sleep without a time-out.
        /// Each send to this context over shared memory costs a memory fence.
        const WAKEUP = 1 << 4;
        /// Streams.
        const STREAM = 1 << 5;
        /// Active messages.
        const AM = 1 << 6;
    }
}

impl Default for Features {
    /// Everything that costs nothing when it is not used.
    fn default() -> Self {
        Self::all() - Self::WAKEUP
    }
}

/// The library's state for one program, or one part of a program.
///
/// Clones are handles to the same context, and may go to any thread. A forked child can make workers
/// and regions of its own with it, but cannot use its parent's.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<ContextState>);

pub(crate) struct ContextState {
    pub id: u64,
    pub features: Features,
    pub expected_endpoints: usize,
    /// Whether it serves the C library, which behaves as UCX does.
    pub is_drop_in: bool,
    pub config: Config,
    pub settings: Settings,
    pub inventory: Inventory,
    pub atomics: Atomics,
    pub regions: Regions,
    pub endpoint_configs: EndpointConfigs,
    pub gpu_distances: GpuDistances,
    process: Process,
    /// In a forked child, the context that takes this one's place.
    successor: PerProcess<Mutex<Option<Context>>>,
}

impl Context {
    /// A context with the default features, and the settings of the environment and `ucx.conf`.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts to build a context with other features or settings.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// Allocates zeroed memory that peers can reach. Those on this host map it, which makes their
    /// puts, gets and atomics plain loads and stores.
    pub fn allocate(&self, length: usize, access: Access) -> Result<Region> {
        Region::allocate(&self.in_this_process()?, length, access, None)
    }

    /// Allocates as [`Self::allocate`] does, at a page-aligned `address` where nothing is mapped yet.
    pub fn allocate_at(
        &self,
        address: NonNull<u8>,
        length: usize,
        access: Access,
    ) -> Result<Region> {
        Region::allocate(&self.in_this_process()?, length, access, Some(address))
    }

    /// Registers `memory` for access by peers.
    pub fn register(&self, memory: Box<[u8]>, access: Access) -> Result<Region> {
        Region::adopt(&self.in_this_process()?, memory, access)
    }

    /// The devices in use.
    pub fn resources(&self) -> &[Resource] {
        &self.0.inventory.resources
    }

    /// The transports and devices that are not in use, and why.
    pub fn rejections(&self) -> &[Rejection] {
        &self.0.inventory.rejections
    }

    /// Fails with [`Error::Forked`] in a forked child, where the parent's workers and regions do not work.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.0.process.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    /// This context or, in a forked child, one like it with devices of its own.
    pub(crate) fn in_this_process(&self) -> Result<Self> {
        let ContextState { features, expected_endpoints, is_drop_in, .. } = *self.0;
        if self.0.process.is_current() {
            return Ok(self.clone());
        }
        let builder = ContextBuilder {
            config: Some(self.0.config.clone()),
            features,
            expected_endpoints,
            is_drop_in,
        };
        match &mut *self.0.successor.get().lock() {
            Some(context) => Ok(context.clone()),
            none => Ok(none.insert(builder.build()?).clone()),
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("features", &self.0.features).finish_non_exhaustive()
    }
}

/// The choices for a new [`Context`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ContextBuilder {
    config: Option<Config>,
    features: Features,
    expected_endpoints: usize,
    is_drop_in: bool,
}

impl ContextBuilder {
    /// Takes the settings from `config` instead of [`Config::from_env`].
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Says what the context is for.
    pub fn features(self, features: Features) -> Self {
        Self { features, ..self }
    }

    /// Says how many endpoints a worker will have, so that transports that scale are preferred.
    pub fn expected_endpoints(self, expected_endpoints: usize) -> Self {
        Self { expected_endpoints, ..self }
    }

    /// Makes the context for the C library: see [`raw::drop_in`](crate::raw::drop_in).
    #[doc(hidden)]
    pub fn drop_in(self) -> Self {
        Self { is_drop_in: true, ..self }
    }

    /// Loads the transports and opens their devices.
    ///
    /// A transport or device that the settings name but this host lacks draws a warning. It is an
    /// error if a setting cannot be parsed, or if nothing that carries messages is left.
    pub fn build(self) -> Result<Context> {
        self.build_with(discover)
    }

    /// Builds a context that has the devices which `discover` opens.
    pub(crate) fn build_with(
        self,
        discover: impl FnOnce(&Config, &Settings) -> Result<Inventory>,
    ) -> Result<Context> {
        let config = self.config.map_or_else(Config::from_env, Ok)?;
        ucs::logging::configure(&config)?;
        let settings = Settings::read(&config)?;
        let inventory = discover(&config, &settings)?;
        let expected_endpoints =
            settings.expected_endpoints.get().unwrap_or(self.expected_endpoints);
        // A Rust program may also use `Region::atomic`, which needs the processor.
        let sole_peers = self.is_drop_in.then_some(expected_endpoints);
        Ok(Context(Arc::new(ContextState {
            id: ucs::random_u64().max(1),
            features: self.features,
            is_drop_in: self.is_drop_in,
            expected_endpoints,
            atomics: Atomics::choose(settings.atomic_mode, &inventory.resources, sole_peers),
            inventory,
            config,
            settings,
            regions: Regions::default(),
            endpoint_configs: EndpointConfigs::default(),
            gpu_distances: GpuDistances::default(),
            process: Process::current(),
            successor: PerProcess::new(),
        })))
    }
}
