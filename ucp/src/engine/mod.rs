//! The state of a worker, and everything that changes it.
//!
//! The engine has layers, and each imports only those below it. `layers.rs` tests that.
//!
//! | Layer | Job |
//! |---|---|
//! | [`progress`], [`owner`] | Polling and sleeping; collecting and cancelling operations |
//! | [`stats`] | Counters and stall reports, which only read |
//! | [`proto`] | The protocols, each with a folder and private state, behind one table |
//! | [`connection`] | Lanes, queues and fragments, and the end of an operation or a connection |
//! | [`operation`], [`frame`] | A pending operation and its buffer; the wire format |
//!
//! Only `connection` adds methods to [`Engine`]. They are the services that protocols build on. A
//! protocol is a set of functions that take the engine, and the table in [`proto`] is the only way
//! from a lower layer up to one.
//!
//! The engine never runs the program's handlers or callbacks. It returns them to
//! [`Worker`](crate::Worker), which releases the engine first, so that they may call it again.
//!
//! # Who owns a buffer
//!
//! An operation keeps its buffer until its reference count falls to zero. The count starts at one,
//! for the operation's place in a queue, and rises by one for each thing that it then waits for,
//! such as a transport's completion or a peer's reply. Only the end of a connection finishes an
//! operation sooner, and that closes the lanes first.
//!
//! **One send**, of 8 tagged bytes over shm:
//!
//! 1. `raw::fast_path` calls `eager::try_send_tag_short`, which checks two limits and makes one indirect call, into the ring.
//!    That takes no allocation, system call or clock reading.
//! 2. Whatever must hold sends back (wire-up, a queue, a throttle, a fence) sets the connection's limit to zero. The send then
//!    becomes an `Operation` in the connection's queue, and `eager::advance` sends it later.
//! 3. The receiver's `progress` takes a batch of events from each interface that has endpoints. `tag` matches the message with the
//!    oldest receive in its `PostedRing`, and copies the payload. A message that matches nothing joins the `UnexpectedQueue`.
//! 4. The worker releases the engine before it runs the callback, which may therefore send and close.
//!
//! **One rendezvous**, of 1 MiB over tcp:
//!
//! 1. `eager::select_protocol` looks up the kind of memory, datatype, flags and size in `select::sends`. `rndv::append_rts` puts a
//!    request to send (RTS) in place of the data, and the operation leaves the queue.
//! 2. `tag` matches the RTS like any message, and calls `rndv::start_receive`. With no key to read by, that answers with an RTR.
//! 3. The sender's `rndv::on_rtr` queues the data, which `rndv::am` stripes over the rails. The send ends when they have taken it.
//! 4. `rndv::on_data` has the transport read each frame into the receive's buffer.
//!
//! With a key or a region in the RTS, the receiver reads the data itself and answers with an ATS.
//!
//! A worker's state is behind one flag, and in the multi-threaded mode a re-entrant lock. Transports never call up.

pub(crate) mod connection;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod operation;
pub(crate) mod owner;
pub(crate) mod progress;
pub(crate) mod proto;
pub(crate) mod stats;
#[cfg(test)]
mod testing;

use std::collections::VecDeque;
use std::ops::Range;

use ucs::HugePages;
use ucs::mpool::BufferPool;
use ucs::ptr_map::PtrMap;
use uct::Events;

use self::connection::{
    Connections, Interfaces, Registrations, SEND_BUDGET, UnusedEndpoints, WorkerStats,
};
use self::operation::{MemoryGuard, Operation, Timers, Upcall};
use self::progress::Round;
use crate::memory::RegionCache;
use crate::wireup::{PortOpener, Wireup};
use crate::{Address, Context, Features, Result};

/// A connection's index in the engine's pool, and its id on the interface of each of its lanes.
pub(crate) type ConnectionId = u32;

/// An operation's key in the engine's pool. A stale or forged one finds nothing.
pub(crate) type OperationId = ucs::ptr_map::Key;

pub(crate) struct Engine {
    connections: Connections,
    unused: UnusedEndpoints,
    operations: PtrMap<Operation>,
    interfaces: Interfaces,
    protocols: proto::WorkerState,
    round: Round,
    events: Events,
    /// While this is set, payloads are on loan from a transport, and no lane may close.
    is_progressing: bool,
    /// The context's features, or none once the worker has been dropped.
    features: Features,
    /// The bytes of new messages that may go before the next progress. A sender that never polled
    /// its lanes would never learn that its peer has throttled it.
    send_budget: isize,
    upcalls: VecDeque<Upcall>,
    timers: Timers,
    /// The addresses of the buffers that blocking calls with a deadline are filling.
    withdrawable: Vec<Range<usize>>,
    memory_guard: MemoryGuard,
    buffers: BufferPool,
    regions: RegionCache,
    huge_pages: Option<HugePages>,
    registrations: Registrations,
    /// `None` once the worker has been dropped and its connections have ended.
    wireup: Option<Wireup>,
    is_shut_down: bool,
    stats: WorkerStats,
    context: Context,
}

impl Engine {
    /// Opens the context's interfaces and starts to listen. `mode` names the worker's thread mode.
    pub(crate) fn start(
        context: Context,
        name: Option<String>,
        client_id: Option<u64>,
        mode: &'static str,
    ) -> Result<(Self, Address, PortOpener)> {
        let (interfaces, connectors) = Interfaces::open(&context)?;
        let wireup = Wireup::start(&context, connectors, client_id)?;
        let (address, port) = (wireup.address().clone(), wireup.port_opener());
        let name = name.unwrap_or_else(|| address.to_string());
        let stats = WorkerStats::new(address.worker_id(), name, mode);
        Ok((Self::new(context, interfaces, Some(wireup), stats), address, port))
    }

    fn new(
        context: Context,
        interfaces: Interfaces,
        wireup: Option<Wireup>,
        stats: WorkerStats,
    ) -> Self {
        Self {
            connections: Connections::default(),
            unused: UnusedEndpoints::default(),
            operations: PtrMap::new(),
            interfaces,
            protocols: proto::WorkerState::new(&context),
            round: Round::default(),
            events: Events::default(),
            is_progressing: false,
            features: context.0.features,
            send_budget: SEND_BUDGET,
            upcalls: VecDeque::new(),
            timers: Timers::default(),
            withdrawable: Vec::new(),
            memory_guard: MemoryGuard::default(),
            buffers: BufferPool::default(),
            regions: RegionCache::default(),
            huge_pages: context.0.settings.collapses_pages.then(HugePages::new).flatten(),
            registrations: Registrations::default(),
            wireup,
            is_shut_down: false,
            stats,
            context,
        }
    }
}

/// A worker that a pack callback drops cannot shut its engine down, so operations may remain.
/// Transports and peers must lose access to their buffers before those are freed.
impl Drop for Engine {
    fn drop(&mut self) {
        proto::rndv::abort_shared_copies(self);
        self.interfaces.close();
        self.registrations = Registrations::default();
    }
}
