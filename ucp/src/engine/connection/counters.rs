//! Counting traffic. A fast path adds to one tally, and a snapshot later books that under both its
//! protocol and its lane.
#![forbid(unsafe_code)]

use ucs::clock::Moment;

use crate::counters::{Tally, Traffic};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::select::Protocol;

/// One connection's counts.
#[derive(Default)]
pub(crate) struct EndpointStats {
    /// What the fast paths have sent, by protocol.
    pub short: Tally,
    pub copied: Tally,
    pub direct: Tally,
    /// The bytes of the active messages' headers that the fast paths have sent.
    pub headers: u64,
    /// What the fast path has received. It is stale while this connection is the last sender.
    eager: EagerStats,
    /// What the other paths have sent, by protocol.
    pub sent: [Tally; Protocol::ALL.len()],
    /// What the other paths have received, by kind of message.
    pub tagged: Tally,
    pub active: Tally,
    pub stream: Tally,
    /// The tagged messages, from any path, that found no receive.
    pub unexpected: Tally,
    pub failures: u64,
}

/// Counts of single-frame eager messages, by kind. Messages and bytes are in separate arrays so that
/// counting is two additions: side by side, the compiler makes six vector instructions of them.
#[derive(Clone, Copy, Default)]
pub(crate) struct EagerStats {
    messages: [u64; 3],
    bytes: [u64; 3],
}

impl EagerStats {
    pub(crate) const TAGGED: usize = 0;
    pub(crate) const ACTIVE: usize = 1;
    pub(crate) const STREAM: usize = 2;

    #[inline(always)]
    pub(crate) fn count(&mut self, kind: usize, bytes: usize) {
        self.messages[kind] += 1;
        self.bytes[kind] += bytes as u64;
    }

    pub(crate) fn tallies(&self) -> [Tally; 3] {
        [Self::TAGGED, Self::ACTIVE, Self::STREAM]
            .map(|kind| Tally { messages: self.messages[kind], bytes: self.bytes[kind] })
    }
}

/// An id that no connection has.
const NO_CONNECTION: ConnectionId = ConnectionId::MAX;

/// What a worker counts of itself, and of its connections that are gone.
pub(crate) struct WorkerStats {
    pub id: u64,
    pub name: String,
    pub mode: &'static str,
    pub opened: u64,
    pub closed: u64,
    pub failed: u64,
    pub dropped_messages: u64,
    pub past: Traffic,
    /// When the watchdog last looked for stalls.
    pub last_stall_check: Moment,
    /// The last sender and its counts. Finding its connection would take longer than matching a
    /// message.
    last_sender: (ConnectionId, EagerStats),
}

impl WorkerStats {
    pub(crate) fn new(id: u64, name: String, mode: &'static str) -> Self {
        Self {
            id,
            name,
            mode,
            opened: 0,
            closed: 0,
            failed: 0,
            dropped_messages: 0,
            past: Traffic::default(),
            last_stall_check: Moment::now(),
            last_sender: (NO_CONNECTION, EagerStats::default()),
        }
    }
}

impl Engine {
    /// Counts a single-frame eager message from `id`.
    #[inline(always)]
    pub(crate) fn count_eager(&mut self, id: ConnectionId, kind: usize, bytes: usize) {
        if self.stats.last_sender.0 != id {
            self.change_sender(id);
        }
        self.stats.last_sender.1.count(kind, bytes);
    }

    #[cold]
    #[inline(never)]
    fn change_sender(&mut self, id: ConnectionId) {
        if let Some(earlier) = self.connections.get_mut(self.stats.last_sender.0) {
            earlier.stats.eager = self.stats.last_sender.1;
        }
        let eager = self.connections.get(id).map(|connection| connection.stats.eager);
        self.stats.last_sender = (id, eager.unwrap_or_default());
    }

    /// Counts an operation whose last frame has gone.
    pub(crate) fn count_sent(&mut self, id: ConnectionId, op: OperationId, protocol: Protocol) {
        let operation = &self.operations[op];
        if operation.error().is_none() {
            self.connections[id].stats.sent[protocol as usize].count(operation.data.len());
        }
        if protocol >= Protocol::Rendezvous && self.connections[id].redundancy.is_some() {
            self.count_bulk(id, operation.data.len());
        }
    }

    pub(crate) fn eager_stats(&self, id: ConnectionId) -> EagerStats {
        match self.stats.last_sender {
            (sender, eager) if sender == id => eager,
            _ => self.connections[id].stats.eager,
        }
    }

    /// All that a connection has sent and received.
    pub(crate) fn traffic(&self, id: ConnectionId) -> Traffic {
        let stats = &self.connections[id].stats;
        let (mut sent, [tagged, active, stream]) = (stats.sent, self.eager_stats(id).tallies());
        sent[Protocol::Short as usize] += stats.short;
        sent[Protocol::Copied as usize] += stats.copied;
        sent[Protocol::Direct as usize] += stats.direct;
        let sent = Protocol::ALL.into_iter().zip(sent);
        Traffic {
            sent: sent.filter(|(_, tally)| tally.messages > 0).collect(),
            expected: tagged + stats.tagged - stats.unexpected,
            unexpected: stats.unexpected,
            active: active + stats.active,
            stream: stream + stats.stream,
            failures: stats.failures,
        }
    }

    /// Adds a connection that is about to be freed to the worker's totals.
    pub(super) fn retire_stats(&mut self, id: ConnectionId) {
        self.change_sender(NO_CONNECTION);
        let traffic = self.traffic(id);
        self.stats.past.merge(&traffic);
    }
}
