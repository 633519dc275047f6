//! Snapshots of what a worker has done. They print as `ucx-info --pid` shows them, and serialize.
//!
//! Counting is always on.

#![forbid(unsafe_code)]

mod prometheus;

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::ops::{Add, AddAssign, Sub};

use serde::{Deserialize, Serialize};

pub use self::prometheus::prometheus;
use crate::Pending;
use crate::report::Protocol;
pub use crate::wireup::inspect;

/// A number of messages, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// How many there were.
    pub messages: u64,
    /// Their total size.
    pub bytes: u64,
}

/// What has gone and come on one endpoint, or on all of a worker's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Sends, puts, gets and atomic operations that have gone, by protocol. A rendezvous counts
    /// once its RTS has gone.
    pub sent: BTreeMap<Protocol, Tally>,
    /// Tagged messages that found a receive waiting.
    pub expected: Tally,
    /// Tagged messages that had to wait for one.
    pub unexpected: Tally,
    /// Active messages that have come, their headers counted too.
    pub active: Tally,
    /// Pieces of streams that have come.
    pub stream: Tally,
    /// Pending operations that failed, other than by being cancelled.
    pub failures: u64,
}

/// From [`Worker::counters`](crate::Worker::counters).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerCounters {
    /// The worker's random id.
    pub id: u64,
    /// Its name.
    pub name: String,
    /// Its thread mode: `single`, `serialized` or `multi`.
    pub mode: String,
    /// The connections that it has had, whichever side made them.
    pub endpoints_opened: u64,
    /// Those that were closed.
    pub endpoints_closed: u64,
    /// Those that failed.
    pub endpoints_failed: u64,
    /// The active messages that had no handler, or whose handler left the data of a rendezvous; and
    /// the tagged messages of ended connections that were discarded past `UCX_MAX_UNEXPECTED`.
    #[serde(default)]
    pub dropped_messages: u64,
    /// The traffic of them all, past and present.
    pub traffic: Traffic,
    /// The operations that have not ended, posted receives among them.
    pub pending: usize,
    /// Its memory.
    pub pools: Pools,
    /// Its present connections. One to the worker itself has an entry for each end, with one id.
    pub endpoints: Vec<EndpointCounters>,
}

/// What a worker's pools hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pools {
    /// Operations that are pending, or whose results have not been collected.
    pub requests: usize,
    /// The memory of buffers that are kept for reuse.
    pub spare_bytes: usize,
    /// Tagged messages that wait for a receive.
    pub unexpected_messages: usize,
    /// The memory of those, of unread streams and of kept active messages, which `UCX_MAX_UNEXPECTED` limits.
    pub unexpected_bytes: usize,
}

/// From [`Endpoint::counters`](crate::Endpoint::counters).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EndpointCounters {
    /// Its [id](crate::Endpoint::id).
    pub id: u64,
    /// The peer's host and process.
    pub peer: String,
    /// `connecting`, `open`, `paused by the peer`, `closed by the peer`, or why it has ended.
    pub state: String,
    /// What has gone and come.
    pub traffic: Traffic,
    /// Its operations that have not ended.
    pub pending: usize,
    /// Those of them that wait for their turn, or for room.
    pub queued: usize,
    /// The bytes of its stream that wait for a receive.
    pub unread_stream_bytes: usize,
    /// Its lanes, while it has any.
    pub lanes: Vec<LaneCounters>,
}

/// One lane of an endpoint. A message here is a frame or a transfer, the protocols' own included.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneCounters {
    /// The transport's name.
    pub transport: String,
    /// The device on this side.
    pub device: String,
    /// What this side has started on it: frames, puts, gets and atomic operations.
    pub sent: Tally,
    /// The frames that have come.
    pub received: Tally,
    /// The operations that wait for the transport to complete them.
    pub in_flight: usize,
}

/// What [`inspect`] finds of one worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The worker's random id.
    pub id: u64,
    /// The hosts and processes that it has connections to.
    pub peers: Vec<String>,
    /// Only a worker can read its own counters, so one that did not progress in time has none.
    pub counters: Option<WorkerCounters>,
    /// The 100 operations that have been pending longest, if it gave its counters.
    pub pending: Vec<Pending>,
}

impl Tally {
    /// Sizes can come from a peer, so the sums wrap.
    #[inline(always)]
    pub(crate) fn count(&mut self, bytes: usize) {
        *self += Self { messages: 1, bytes: bytes as u64 };
    }
}

impl Add for Tally {
    type Output = Self;

    #[inline(always)]
    fn add(self, Self { messages, bytes }: Self) -> Self {
        Self {
            messages: self.messages.wrapping_add(messages),
            bytes: self.bytes.wrapping_add(bytes),
        }
    }
}

impl Sub for Tally {
    type Output = Self;

    fn sub(self, Self { messages, bytes }: Self) -> Self {
        Self {
            messages: self.messages.wrapping_sub(messages),
            bytes: self.bytes.wrapping_sub(bytes),
        }
    }
}

impl AddAssign for Tally {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Traffic {
    /// All that has gone, whatever the protocol.
    pub fn total_sent(&self) -> Tally {
        self.sent.values().fold(Tally::default(), |sum, &tally| sum + tally)
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for (&protocol, &tally) in &other.sent {
            *self.sent.entry(protocol).or_default() += tally;
        }
        self.expected += other.expected;
        self.unexpected += other.unexpected;
        self.active += other.active;
        self.stream += other.stream;
        self.failures += other.failures;
    }

    fn print(&self, f: &mut Formatter<'_>, indent: &str) -> fmt::Result {
        for (protocol, tally) in &self.sent {
            writeln!(f, "{indent}sent, {protocol}: {tally}")?;
        }
        let received = [
            ("tagged and expected", self.expected),
            ("tagged and unexpected", self.unexpected),
            ("active", self.active),
            ("stream", self.stream),
        ];
        for (kind, tally) in received.into_iter().filter(|(_, tally)| tally.messages > 0) {
            writeln!(f, "{indent}received, {kind}: {tally}")?;
        }
        Ok(())
    }
}

impl Display for Tally {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} bytes)", self.messages, self.bytes)
    }
}

impl Display for WorkerCounters {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { id, name, mode, traffic, pending, pools, .. } = self;
        writeln!(f, "Worker {id:016x} {name:?}, thread mode {mode}")?;
        writeln!(
            f,
            "  endpoints: {} opened, {} closed, {} failed",
            self.endpoints_opened, self.endpoints_closed, self.endpoints_failed
        )?;
        writeln!(f, "  operations: {pending} pending, {} failed", traffic.failures)?;
        writeln!(
            f,
            "  pools: {} requests, {} spare bytes, {} unexpected messages, {} unexpected bytes",
            pools.requests, pools.spare_bytes, pools.unexpected_messages, pools.unexpected_bytes
        )?;
        traffic.print(f, "  ")?;
        self.endpoints.iter().try_for_each(|endpoint| endpoint.fmt(f))
    }
}

impl Display for EndpointCounters {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { id, peer, state, traffic, pending, queued, .. } = self;
        writeln!(f, "  Endpoint {id} to {peer}: {state}")?;
        let failed = traffic.failures;
        writeln!(f, "    operations: {pending} pending, {queued} queued, {failed} failed")?;
        if self.unread_stream_bytes > 0 {
            writeln!(f, "    stream: {} bytes unread", self.unread_stream_bytes)?;
        }
        traffic.print(f, "    ")?;
        for (index, lane) in self.lanes.iter().enumerate() {
            let LaneCounters { transport, device, sent, received, in_flight } = lane;
            writeln!(
                f,
                "    lane[{index}] {transport}/{device}: sent {sent}, received {received}, \
                 {in_flight} in flight"
            )?;
        }
        Ok(())
    }
}

impl Display for Inspection {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(counters) = &self.counters {
            counters.fmt(f)?;
            return self.pending.iter().try_for_each(|pending| writeln!(f, "  Pending: {pending}"));
        }
        writeln!(f, "Worker {:016x} is not progressing, so it cannot give its counters", self.id)?;
        self.peers.iter().try_for_each(|peer| writeln!(f, "  Endpoint to {peer}"))
    }
}
