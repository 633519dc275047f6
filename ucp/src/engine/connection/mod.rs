//! What a worker keeps for each peer, and the services that protocols build on.
//!
//! | File | Service |
//! |---|---|
//! | [`connect`], [`teardown`] | The start and the end of a connection |
//! | [`unused`] | Endpoints that have no connection yet |
//! | [`queues`] | What is sent next, and what waits for room |
//! | [`fragments`], [`fast_path`] | Handing bytes to a transport |
//! | [`rails`] | Which lane takes the next part of a large transfer |
//! | [`redundancy`] | Keeping what has been sent until it has arrived, so that other lanes can take over |
//! | [`gpu_copies`] | Copies to and from the GPU memory of a peer on this host |
//! | [`completion`] | Reference counts, and the end of an operation |
//! | [`interfaces`], [`registrations`] | The worker's transports, and memory that they have registered |
//! | [`wireup_events`], [`keepalive`] | News from the service thread, and silent lanes |
//! | [`counters`], [`report`] | What a connection has done, and which lanes it has |

mod completion;
mod connect;
mod counters;
mod fast_path;
mod fragments;
mod gpu_copies;
mod id_list;
mod interfaces;
mod keepalive;
mod queues;
mod rails;
mod redundancy;
mod registrations;
mod report;
mod teardown;
mod unused;
mod waitlist;
mod wireup_events;

use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::mpool::Pool;

pub(crate) use self::counters::{EagerStats, EndpointStats, WorkerStats};
use self::fast_path::FastPathLimits;
pub(crate) use self::fast_path::{MessageHeader, SEND_BUDGET};
pub(crate) use self::fragments::Fragment;
use self::gpu_copies::GpuCopies;
pub(crate) use self::gpu_copies::Reached;
pub(crate) use self::id_list::IdList;
pub(crate) use self::interfaces::Interfaces;
pub(crate) use self::keepalive::GRACE_PERIOD;
use self::keepalive::Keepalive;
pub(crate) use self::queues::{ControlFrame, LaneError, Step, StepResult, remove_from};
pub(crate) use self::rails::{MIN_STRIPE, stripe_size};
pub(crate) use self::redundancy::{Redundancy, Repeatable, Transfer, is_path_fault};
pub(crate) use self::registrations::Registrations;
pub(crate) use self::teardown::Disconnect;
pub(crate) use self::unused::{UNUSED, UnusedEndpoints};
pub(crate) use self::waitlist::Waitlist;
use crate::counters::Tally;
use crate::engine::operation::FailureHandler;
use crate::engine::{ConnectionId, OperationId, proto};
use crate::report::Rejection;
use crate::select::EndpointConfig;
use crate::wireup::{ControlId, Origin, PeerProcess};
use crate::{Address, Error, Result};

/// A worker's connections, with lists of those that need attention.
#[derive(Default)]
pub(crate) struct Connections {
    pool: Pool<Connection>,
    by_control: HashMap<ControlId, ConnectionId>,
    /// The connections that have something to send, or to try again. Some may have been freed.
    scheduled: Vec<ConnectionId>,
    /// The connections that have failed, and whose lanes close once no payload is on loan.
    failed: Vec<ConnectionId>,
    /// The connections that the next flush of the worker, and its next fence, must visit.
    pub unflushed: IdList,
    pub unfenced: IdList,
    /// Whether the timer for the probes of idle lanes is running.
    is_probing: bool,
}

pub(crate) struct Connection {
    limits: FastPathLimits,
    pub stats: EndpointStats,
    pub state: State,
    /// Empty until the connection is up, and again after its end.
    pub lanes: Vec<Lane>,
    /// The lane that carries every frame but the data of a rendezvous, which keeps frames in order.
    pub message_lane: usize,
    config: Option<Arc<EndpointConfig>>,
    pub protocols: proto::ConnectionState,
    /// This is `None` until the peer's GPU memory is first used.
    pub gpu: Option<Box<GpuCopies>>,
    /// This is `None` unless the lanes may be replaced.
    pub redundancy: Option<Box<Redundancy>>,
    /// Whether nothing may be sent until other lanes have taken over.
    pub awaits_lanes: bool,

    /// Small frames that steer the protocols. They go before anything else.
    pub control_frames: VecDeque<ControlFrame>,
    /// The program's operations that have not been sent yet, in order.
    pub posted: VecDeque<OperationId>,
    /// Operations that were taken out of `posted` so that others can pass: stream sends that wait
    /// for the peer to read, and the flushes behind them.
    pub parked: VecDeque<OperationId>,
    /// Work that the peer waits for: replies, and the data of a rendezvous. No throttle holds it back.
    pub transfers: VecDeque<OperationId>,
    is_scheduled: bool,
    /// Whether `posted` has operations that were gathered, and have not been dispatched since.
    has_gathered: bool,

    /// Whether the peer's flow control holds back any kind of message.
    pub is_throttled: bool,
    /// Whether a fence must become a flush before the next access that does not go by message.
    pub is_fenced: bool,
    /// Whether `posted` waits for the flush of a fence.
    pub awaits_barrier: bool,
    /// Whether a message or a part of the stream has gone since the last flush.
    pub has_sent: bool,
    /// Whether the connection is known to be in both [`Connections::unflushed`] and [`Connections::unfenced`].
    pub is_unflushed: bool,

    /// The unfinished operations that the program has posted here.
    pub user_operations: usize,
    /// All unfinished operations, including those that serve the peer.
    pub operations: usize,
    /// Those operations but the stream's receives, among others that have ended.
    bound: Vec<OperationId>,
    /// The number of [`Endpoint`](crate::Endpoint)s that refer to the connection.
    pub handles: usize,
    /// Whether one of those is the program's own, which keeps the connection open.
    pub is_owned: bool,
    /// The number of further handles that are clones of that one. The last to be dropped closes.
    pub clones: usize,
    /// Whether the program has ever had an endpoint of its own here.
    pub was_owned: bool,
    pub on_failure: Option<FailureHandler>,
    /// Whether the connection fails once the peer has closed its endpoint.
    pub ends_with_peer: bool,
    /// Whether this side has begun an orderly close.
    pub is_closing: bool,
    /// Whether the peer has said that it has no endpoint here any more.
    pub peer_has_closed: bool,

    /// Whether the peer's service thread has let a brief wait run out, and has not answered since.
    pub is_slow: bool,
    /// Whether the peer's service thread has yet to answer a ping.
    pub is_pinged: bool,
    /// A number that, unlike the id, is unique in the process.
    pub serial: u64,
    pub control: ControlId,
    pub peer: Address,
    pub origin: Origin,
    process: Option<Arc<PeerProcess>>,
    rejections: Vec<Rejection>,
}

pub(crate) enum State {
    Connecting,
    Open,
    /// The peer is gone, and what has arrived is still being delivered.
    Draining(Error),
    /// The connection is over, but its lanes are still open and its operations pending.
    Failed(Error),
    Ended {
        error: Error,
        /// Whether the peer's side is known to hold all that was sent.
        lost_nothing: bool,
    },
}

#[derive(Default)]
pub(crate) struct Lane {
    /// The index of our interface.
    pub interface: usize,
    /// The index of the peer's interface.
    pub remote: usize,
    pub carries_messages: bool,
    /// The operations that wait for the transport's completions.
    pub in_flight: Waitlist,
    /// Whether the next flush must ask the transport.
    pub needs_flush: bool,
    /// Whether we have asked the peer to poll this lane for queued puts.
    pub has_asked_to_poll: bool,
    /// Whether the peer has asked us to poll this lane.
    pub is_polled: bool,
    /// Whether the transport has delivered all that it ever will.
    pub has_ended: bool,
    keepalive: Keepalive,
    /// As a rail: the seconds of work that the lane has been given, beyond the least loaded one.
    pub load: f64,
    /// The traffic on the lane, apart from what the fast paths count.
    pub sent: Tally,
    pub received: Tally,
}

pub(crate) fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    SERIAL.fetch_add(1, Ordering::Relaxed)
}

impl Connection {
    fn new(control: ControlId, peer: Address) -> Self {
        Self {
            limits: FastPathLimits::default(),
            stats: EndpointStats::default(),
            state: State::Connecting,
            lanes: Vec::new(),
            message_lane: 0,
            config: None,
            protocols: proto::ConnectionState::default(),
            gpu: None,
            redundancy: None,
            awaits_lanes: false,
            control_frames: VecDeque::new(),
            posted: VecDeque::new(),
            parked: VecDeque::new(),
            transfers: VecDeque::new(),
            is_scheduled: false,
            has_gathered: false,
            is_throttled: false,
            is_fenced: false,
            awaits_barrier: false,
            has_sent: false,
            is_unflushed: false,
            user_operations: 0,
            operations: 0,
            bound: Vec::new(),
            handles: 0,
            is_owned: false,
            clones: 0,
            was_owned: false,
            on_failure: None,
            ends_with_peer: false,
            is_closing: false,
            peer_has_closed: false,
            is_slow: false,
            is_pinged: false,
            serial: next_serial(),
            control,
            peer,
            origin: Origin::default(),
            process: None,
            rejections: Vec::new(),
        }
    }

    /// Fails if the connection takes no more operations.
    pub(crate) fn status(&self) -> Result<()> {
        match &self.state {
            State::Connecting | State::Open => Ok(()),
            State::Draining(error) | State::Failed(error) | State::Ended { error, .. } => {
                Err(error.clone())
            }
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub(crate) fn can_send(&self) -> bool {
        self.is_open() && !self.awaits_lanes
    }

    /// The number of times that the lanes have been replaced.
    #[inline]
    pub(crate) fn generation(&self) -> u32 {
        self.redundancy.as_ref().map_or(0, |it| it.generation)
    }

    /// Whether every lane has delivered all that it ever will.
    pub(crate) fn has_drained(&self) -> bool {
        self.lanes.iter().all(|lane| lane.has_ended || !lane.carries_messages)
    }

    /// The lanes and protocol tables. The connection must have come up.
    pub(crate) fn config(&self) -> &Arc<EndpointConfig> {
        self.config.as_ref().expect("only a connection that has come up has work to do")
    }

    /// The index of the message lane's interface.
    pub(crate) fn message_interface(&self) -> usize {
        self.config().lanes[self.message_lane].interface
    }

    /// Whether everything that was posted earlier has been sent.
    pub(crate) fn is_caught_up(&self) -> bool {
        self.can_send() && self.posted.is_empty() && !self.awaits_barrier
    }
}

impl Connections {
    /// The connection that has `control`, until it ends.
    pub(crate) fn find(&self, control: ControlId) -> Option<ConnectionId> {
        self.by_control.get(&control).copied()
    }

    /// Whether any connection is scheduled or has failed, as a number that is zero if none is.
    #[inline(always)]
    pub(crate) fn due(&self) -> usize {
        self.scheduled.len() | self.failed.len()
    }

    /// The number of connections that have failed and wait to be purged.
    #[inline(always)]
    pub(crate) fn failed_count(&self) -> usize {
        self.failed.len()
    }
}

impl Deref for Connections {
    type Target = Pool<Connection>;

    #[inline(always)]
    fn deref(&self) -> &Pool<Connection> {
        &self.pool
    }
}

impl DerefMut for Connections {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Pool<Connection> {
        &mut self.pool
    }
}
