//! The state of a worker, and everything that changes it.
//!
//! The engine never runs the program's handlers or callbacks. It hands them back to
//! [`Worker`](crate::Worker), which lets go of the engine first, so that they may call it again.
//!
//! | On the way out | | On the way in | |
//! |---|---|---|---|
//! | [`posting`], [`instant`], [`send`] | options, fast paths | [`progress`] | polling, events |
//! | [`dispatch`] | queues, fragments | [`receive`], [`body`] | frames, reassembly |
//! | [`keys`], [`rma`], [`pins`] | put, get, atomics | [`responder`] | the same, for a peer |
//! | [`sleep`] | arming | [`held`] | messages that the program keeps |
//! | [`flush`], [`failures`] | flush, fence | [`tags`], [`recent`], [`matching`], [`unexpected`] | tag matching |
//!
//! [`rendezvous`], [`stream`] and [`notify`] have both sides of their protocols, and [`rails`]
//! stripes the first. [`mapped`] is its form for shared memory, with [`views`], a [`ticket`] and
//! [`stragglers`]. [`listen`], [`connect`], [`close`] and [`teardown`] are a connection's life,
//! [`silence`] doubts its lanes, [`watch`] waits for its turns, and [`ledger`] counts. [`operation`]
//! and [`owner`] are the two sides of what is pending; [`headroom`] limits that, and [`stalls`]
//! explains it. [`throttle`] is flow control.
//! [`grants`] and [`timers`] keep those of the program.
//!
//! # Who owns a buffer
//!
//! An operation has its buffer until its last *hold* is released. It starts with one, for being in
//! a queue, and gains one for each thing that it then waits for: a transport's completion, a
//! peer's reply. The only shortcut is the end of its connection, which closes the lanes first.

#[path = "proto/body.rs"]
mod body;
#[path = "proto/close/mod.rs"]
mod close;
#[path = "connection/connect.rs"]
mod connect;
#[path = "connection/mod.rs"]
mod connection;
#[path = "operation/data.rs"]
mod data;
#[path = "connection/queues.rs"]
mod dispatch;
#[path = "proto/rma/failures.rs"]
mod failures;
#[path = "proto/rma/flush.rs"]
mod flush;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
#[path = "proto/rma/grants.rs"]
mod grants;
#[path = "operation/memory_guard.rs"]
mod headroom;
#[path = "proto/tag/held.rs"]
mod held;
#[path = "connection/fast_path.rs"]
mod instant;
#[path = "proto/rma/keys.rs"]
mod keys;
#[path = "stats/mod.rs"]
mod ledger;
#[path = "proto/rma/transport.rs"]
mod lent_lane;
#[path = "proto/listener.rs"]
mod listen;
#[path = "proto/rndv/mapped/mod.rs"]
mod mapped;
#[path = "proto/tag/queues.rs"]
mod matching;
#[path = "proto/rma/notice.rs"]
mod notify;
#[path = "operation/mod.rs"]
mod operation;
mod owner;
#[path = "connection/registrations.rs"]
mod pins;
#[path = "operation/options.rs"]
mod posting;
#[path = "progress/mod.rs"]
mod progress;
#[path = "proto/rndv/rails.rs"]
mod rails;
#[path = "proto/rndv/recall.rs"]
mod recall;
#[path = "proto/eager/assembly.rs"]
mod receive;
#[path = "proto/tag/ring.rs"]
mod recent;
#[path = "proto/rndv/mod.rs"]
mod rendezvous;
#[path = "proto/rma/responder.rs"]
mod responder;
#[path = "proto/rma/post.rs"]
mod rma;
#[path = "proto/eager/send.rs"]
mod send;
#[path = "connection/keepalive.rs"]
mod silence;
#[path = "progress/sleep.rs"]
mod sleep;
#[path = "stats/stalls.rs"]
mod stalls;
#[path = "proto/rndv/mapped/draining.rs"]
mod stragglers;
#[path = "proto/stream/mod.rs"]
mod stream;
#[path = "proto/tag/mod.rs"]
mod tags;
#[path = "connection/teardown.rs"]
mod teardown;
#[path = "proto/flow/mod.rs"]
mod throttle;
#[path = "proto/rndv/mapped/control.rs"]
mod ticket;
#[path = "operation/timers.rs"]
mod timers;
#[path = "proto/tag/unexpected.rs"]
mod unexpected;
#[path = "proto/rndv/mapped/cache.rs"]
mod views;
#[path = "proto/watch.rs"]
mod watch;

use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};

use ucs::clock::Moment;
use ucs::mpool::{BufferPool, Pool};
use ucs::ptr_map::{Key, PtrMap};
use uct::{Events, Interface};

pub(crate) use self::close::ClosePolicy;
use self::connection::Connection;
pub(crate) use self::connection::ConnectionId;
pub(crate) use self::data::{Callbacks, Data};
pub(crate) use self::grants::GrantId;
use self::grants::Grants;
use self::headroom::Headroom;
pub(crate) use self::held::Held;
pub(crate) use self::keys::Wait;
use self::ledger::{NOBODY, Totals, Whole};
pub use self::lent_lane::Transport;
use self::mapped::Board;
use self::matching::{Expected, Unexpected};
use self::operation::Operation;
pub(crate) use self::operation::Upcall;
use self::pins::Pins;
pub use self::posting::{Manner, Options, Posted, Summary, Token};
use self::progress::Round;
pub(crate) use self::receive::{Arrival, Delivery};
pub(crate) use self::recent::Glance;
use self::recent::Recent;
pub(crate) use self::rendezvous::Announcement;
use self::stragglers::Straggler;
pub(crate) use self::stream::unit as stream_unit;
pub(crate) use self::tags::copy_whole;
use self::throttle::Budget;
pub(crate) use self::timers::TimerId;
use self::timers::Timers;
use self::unexpected::Waiting;
use self::views::Views;
use self::watch::Subject;
use crate::memory::RegionCache;
use crate::wireup::{Caller, Control, DoorId, LinkId};
use crate::{Address, Context, Error, Features, Result, WorkerBuilder};

/// Far more than a ring holds, so that a sender which keeps up with its receiver rarely waits.
const ALLOWANCE: isize = 4 << 20;

pub(crate) struct Engine {
    connections: Pool<Connection>,
    operations: PtrMap<Operation>,
    /// One for each of the context's resources.
    ports: Vec<Port>,
    /// The ports from which something can come.
    polled: Vec<usize>,
    round: Round,
    events: Events,
    expected: Expected<Key>,
    recent: Recent,
    unexpected: Unexpected<Waiting>,
    budget: Budget,
    features: Features,
    /// The bytes of new messages that may go before the next progress. A sender that never looked
    /// at its lanes would never hear that it must pause.
    allowance: isize,

    /// Connections that have something to send, or to try again.
    scheduled: Vec<ConnectionId>,
    /// Lanes, as a connection and an index, on which a frame's body is arriving.
    reading: Vec<(ConnectionId, usize)>,
    /// Connections that have ended, and whose lanes close once no payload is on loan.
    doomed: Vec<ConnectionId>,
    /// Connections that a flush of the worker must look at.
    unflushed: Vec<ConnectionId>,
    /// Connections whose streams may have unread bytes.
    streams: Vec<ConnectionId>,
    watchers: HashMap<Subject, Vec<Key>>,
    /// The clients that wait at each listener.
    callers: HashMap<DoorId, VecDeque<Caller>>,
    upcalls: VecDeque<Upcall>,
    timers: Timers,

    headroom: Headroom,
    buffers: BufferPool,
    regions: RegionCache,
    grants: Grants,
    pins: Pins,
    views: Views,
    board: Board,
    stragglers: Vec<Straggler>,
    links: HashMap<LinkId, ConnectionId>,
    /// Gone, with the ports, once the worker has been dropped.
    control: Option<Control>,
    is_shut_down: bool,
    totals: Totals,
    /// When the watchdog last looked for stalls.
    last_look: Moment,
    last_sender: (ConnectionId, Whole),
    context: Context,
}

struct Port {
    interface: Slot,
    /// The lanes that carry messages, or wait for completions. Without any it is not polled.
    listeners: usize,
}

/// Empty for an adapter that had no room for this worker. No lane is then ever on it.
struct Slot(Option<Interface>);

impl Deref for Slot {
    type Target = Interface;

    #[inline(always)]
    fn deref(&self) -> &Interface {
        self.0.as_ref().expect("a lane's port is open")
    }
}

impl DerefMut for Slot {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Interface {
        self.0.as_mut().expect("a lane's port is open")
    }
}

impl Engine {
    pub(crate) fn new(choices: WorkerBuilder, mode: &'static str) -> Result<(Self, Address)> {
        let WorkerBuilder { context, name, client_id } = choices;
        let shared = &context.0;
        let wakeup = shared.features.contains(Features::WAKEUP);
        let (mut ports, mut connectors) = (Vec::new(), Vec::new());
        for (domain, resource) in shared.inventory.domains.iter().zip(context.resources()) {
            let (interface, connector) = match domain.open_interface(wakeup, &shared.config) {
                Ok((interface, connector)) => (Some(interface), Ok(connector)),
                Err(error) if resource.is_adapter() => (None, Err(error)),
                Err(error) => return Err(error.context(resource).into()),
            };
            ports.push(Port { interface: Slot(interface), listeners: 0 });
            connectors.push(connector);
        }
        let control = Control::start(&context, connectors, client_id)?;
        let address = control.address().clone();
        let engine = Self {
            connections: Pool::new(),
            operations: PtrMap::new(),
            ports,
            polled: Vec::new(),
            round: Round::default(),
            events: Events::default(),
            expected: Expected::new(),
            recent: Recent::new(),
            unexpected: Unexpected::new(),
            budget: Budget::new(shared),
            features: shared.features,
            allowance: ALLOWANCE,
            scheduled: Vec::new(),
            reading: Vec::new(),
            doomed: Vec::new(),
            unflushed: Vec::new(),
            streams: Vec::new(),
            watchers: HashMap::new(),
            callers: HashMap::new(),
            upcalls: VecDeque::new(),
            timers: Timers::default(),
            headroom: Headroom::default(),
            buffers: BufferPool::default(),
            regions: RegionCache::default(),
            grants: Grants::default(),
            pins: Pins::default(),
            views: Views::default(),
            board: Board::default(),
            stragglers: Vec::new(),
            links: HashMap::new(),
            control: Some(control),
            is_shut_down: false,
            totals: Totals {
                id: address.worker_id(),
                name: name.unwrap_or_else(|| address.to_string()),
                mode,
                ..Totals::default()
            },
            last_look: Moment::now(),
            last_sender: (NOBODY, Whole::default()),
            context,
        };
        Ok((engine, address))
    }

    #[inline(always)]
    pub(crate) fn require(&self, feature: Features) -> Result<()> {
        if self.features.contains(feature) { Ok(()) } else { Err(self.lacks(feature)) }
    }

    #[cold]
    fn lacks(&self, feature: Features) -> Error {
        if self.is_shut_down { Error::Closed } else { Error::FeatureMissing(feature) }
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn is_shut_down(&self) -> bool {
        self.is_shut_down
    }

    /// The control plane, unless the worker has been dropped.
    fn live_control(&self) -> Result<&Control> {
        self.control.as_ref().filter(|_| !self.is_shut_down).ok_or(Error::Closed)
    }

    fn control(&self) -> &Control {
        self.control.as_ref().expect("every connection ends before the control plane does")
    }

    /// Counts a lane in or out of those that listen to `port`.
    fn listen(&mut self, port: usize, change: isize) {
        let listeners = &mut self.ports[port].listeners;
        *listeners = listeners.wrapping_add_signed(change);
        if !self.polled.contains(&port) {
            self.polled.push(port);
        }
        // A round may be walking the list, so it is pruned when the next one begins.
        self.round.must_prune |= *listeners == 0;
    }
}
