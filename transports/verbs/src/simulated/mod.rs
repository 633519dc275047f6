//! An RDMA adapter in software, behind the same table of functions as libibverbs, for tests.
//!
//! The adapter is as strict as hardware: a send queue's slots come free only when a signalled
//! completion is polled, keys and permissions are checked, completion queues overflow, and
//! destroying a queue pair discards its completions. It can also misbehave on request: see
//! [`Faults`].
//!
//! Once a thread has [plugged one in](Adapter::plug_in), it sees its own adapters instead of the
//! system's. So tests are kept apart, and a program that plugs none in is unaffected.
//!
//! ```
//! use uct_verbs::simulated::{Adapter, Model};
//!
//! let adapter = Adapter::plug_in(Model::default());
//! let port = uct_verbs::Port::open(&adapter.port(), &ucs::config::Config::default(), &uct_verbs::RC)?;
//! let _pool = uct_verbs::BufferPool::new(&port, 4096, 8)?;
//! assert_eq!(adapter.counters().registrations, 1);
//! # Ok::<(), ucs::Error>(())
//! ```

mod control;
mod data;
mod dmabuf;
mod fabric;
mod model;
mod objects;
mod wire;

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard};

pub use model::{Counters, Faults, Model, Verb};

use self::fabric::{Fabric, Hardware};
use crate::sys;

type SharedFabric = Arc<Mutex<Fabric>>;

thread_local! {
    static FABRIC: RefCell<Option<SharedFabric>> = const { RefCell::new(None) };
}

/// The simulated library, if this thread has an adapter.
pub(crate) fn functions() -> Option<&'static sys::Functions> {
    FABRIC.with_borrow(Option::is_some).then_some(&control::FUNCTIONS)
}

/// Locks the fabric. The mutex is the standard one, which never allocates: tests count allocations.
fn lock(fabric: &SharedFabric) -> MutexGuard<'_, Fabric> {
    fabric.lock().expect("a simulated verb panicked")
}

/// The controls of one simulated adapter, which has one port.
#[derive(Clone)]
pub struct Adapter {
    fabric: SharedFabric,
    index: usize,
}

impl Adapter {
    /// Adds an adapter to those of this thread, which are all on one network.
    pub fn plug_in(model: Model) -> Self {
        let fabric = FABRIC.with_borrow_mut(|fabric| fabric.get_or_insert_default().clone());
        let mut state = lock(&fabric);
        let index = state.adapters.len();
        state.adapters.push(Hardware::new(model, index));
        drop(state);
        Self { fabric, index }
    }

    /// Returns the name of the adapter's port: `sim0:1` for a thread's first adapter.
    pub fn port(&self) -> String {
        format!("sim{}:1", self.index)
    }

    /// Returns what the adapter has done so far.
    pub fn counters(&self) -> Counters {
        lock(&self.fabric).adapters[self.index].counters
    }

    /// Replaces the adapter's faults, and releases whatever the new ones do not hold back.
    pub fn set_faults(&self, faults: Faults) -> &Self {
        let mut fabric = lock(&self.fabric);
        fabric.adapters[self.index].faults = faults;
        fabric.settle();
        self
    }

    /// Shows up to `count` of the oldest send completions that each of its queues holds back.
    pub fn release_completions(&self, count: usize) {
        lock(&self.fabric).release_completions(self.index, count);
    }

    /// Brings the link up or down, and raises the port's event.
    pub fn set_link(&self, is_up: bool) {
        let mut fabric = lock(&self.fabric);
        fabric.adapters[self.index].is_up = is_up;
        let kind = if is_up { sys::IBV_EVENT_PORT_ACTIVE } else { sys::IBV_EVENT_PORT_ERR };
        fabric.announce(self.index, kind);
        fabric.settle();
    }

    /// Changes every GID of the port, and raises the port's event.
    pub fn renumber(&self) {
        let mut fabric = lock(&self.fabric);
        fabric.adapters[self.index]
            .gids
            .iter_mut()
            .for_each(|(gid, _)| *gid = (gid.to_bits() ^ 0x80).into());
        fabric.announce(self.index, sys::IBV_EVENT_GID_CHANGE);
    }

    /// Raises an `IBV_EVENT_*` of the port or the device.
    pub fn announce(&self, event_type: u32) {
        lock(&self.fabric).announce(self.index, event_type);
    }
}
