//! Counting what a worker does, and making [snapshots](crate::counters) of the counts.
//!
//! A fast path adds to one tally. A snapshot then books that under both its protocol and its lane.

#![forbid(unsafe_code)]

use ucs::ptr_map::Key;

use super::connection::{Connection, State};
use super::operation::Work;
use super::{ConnectionId, Engine};
use crate::counters::{EndpointCounters, LaneCounters, Pools, Tally, Traffic, WorkerCounters};
use crate::select::{Protocol, Role};

/// One connection's counts.
#[derive(Default)]
pub(super) struct Ledger {
    /// What the fast paths have sent.
    pub short: Tally,
    pub copied: Tally,
    pub direct: Tally,
    /// The bytes of active messages' headers that went with those.
    pub headers: u64,
    /// What the fast path has received, unless this is the engine's last sender.
    pub whole: Whole,
    /// The same for the other paths.
    pub sent: [Tally; Protocol::ALL.len()],
    pub tagged: Tally,
    pub active: Tally,
    pub stream: Tally,
    /// The tagged messages, from either path, that found no receive.
    pub unexpected: Tally,
    pub failures: u64,
}

/// A tally for each kind of message. With their halves apart, counting is two additions: side by
/// side, the compiler makes six vector instructions of them.
#[derive(Clone, Copy, Default)]
pub(super) struct Whole {
    messages: [u64; 3],
    bytes: [u64; 3],
}

impl Whole {
    pub(super) const TAGGED: usize = 0;
    pub(super) const ACTIVE: usize = 1;
    pub(super) const STREAM: usize = 2;

    #[inline(always)]
    pub(super) fn count(&mut self, kind: usize, bytes: usize) {
        self.messages[kind] += 1;
        self.bytes[kind] += bytes as u64;
    }

    fn tallies(&self) -> [Tally; 3] {
        [Self::TAGGED, Self::ACTIVE, Self::STREAM]
            .map(|kind| Tally { messages: self.messages[kind], bytes: self.bytes[kind] })
    }
}

/// The last sender, while there is none. No pool has so many connections.
pub(super) const NOBODY: ConnectionId = ConnectionId::MAX;

/// What a worker keeps of connections that are gone, and about itself.
#[derive(Default)]
pub(super) struct Totals {
    pub id: u64,
    pub name: String,
    pub mode: &'static str,
    pub opened: u64,
    pub closed: u64,
    pub failed: u64,
    pub past: Traffic,
}

impl Ledger {
    fn traffic(&self, whole: Whole) -> Traffic {
        let (mut sent, [tagged, active, stream]) = (self.sent, whole.tallies());
        sent[Protocol::Short as usize] += self.short;
        sent[Protocol::Copied as usize] += self.copied;
        sent[Protocol::Direct as usize] += self.direct;
        let sent = Protocol::ALL.into_iter().zip(sent);
        Traffic {
            sent: sent.filter(|(_, tally)| tally.messages > 0).collect(),
            expected: tagged + self.tagged - self.unexpected,
            unexpected: self.unexpected,
            active: active + self.active,
            stream: stream + self.stream,
            failures: self.failures,
        }
    }
}

impl Engine {
    /// Where to count a whole message from `id`. The last sender's counts are kept at hand, since
    /// finding its connection would take longer than matching the message.
    #[inline(always)]
    pub(super) fn whole_from(&mut self, id: ConnectionId) -> &mut Whole {
        if self.last_sender.0 != id {
            self.change_sender(id);
        }
        &mut self.last_sender.1
    }

    #[cold]
    #[inline(never)]
    fn change_sender(&mut self, id: ConnectionId) {
        if let Some(earlier) = self.connections.get_mut(self.last_sender.0) {
            earlier.ledger.whole = self.last_sender.1;
        }
        let whole = self.connections.get(id).map(|connection| connection.ledger.whole);
        self.last_sender = (id, whole.unwrap_or_default());
    }

    fn whole(&self, id: ConnectionId) -> Whole {
        match self.last_sender {
            (sender, whole) if sender == id => whole,
            _ => self.connections[id].ledger.whole,
        }
    }

    /// Adds a connection that is about to be freed to the totals.
    pub(super) fn close_ledger(&mut self, id: ConnectionId) {
        self.change_sender(NOBODY);
        self.totals.past.merge(&self.connections[id].ledger.traffic(self.whole(id)));
    }

    /// The last of an operation has gone.
    pub(super) fn count_sent(&mut self, id: ConnectionId, key: Key, protocol: Protocol) {
        let operation = &self.operations[key];
        if !operation.has_failed() {
            self.connections[id].ledger.sent[protocol as usize].count(operation.data.len());
        }
    }

    pub(crate) fn counters(&self) -> WorkerCounters {
        let endpoints: Vec<_> =
            self.connections.iter().map(|(id, _)| self.endpoint_counters(id)).collect();
        let mut traffic = self.totals.past.clone();
        endpoints.iter().for_each(|endpoint| traffic.merge(&endpoint.traffic));
        let operations = self.operations.iter().map(|(_, operation)| &operation.work);
        let (waiting, uncollected) = self.recent.count();
        WorkerCounters {
            id: self.totals.id,
            name: self.totals.name.clone(),
            mode: self.totals.mode.to_owned(),
            endpoints_opened: self.totals.opened,
            endpoints_closed: self.totals.closed,
            endpoints_failed: self.totals.failed,
            traffic,
            pending: operations.filter(|work| !matches!(work, Work::Finished)).count() + waiting,
            pools: Pools {
                requests: self.operations.len() + waiting + uncollected,
                spare_bytes: self.buffers.spare_bytes(),
                unexpected_messages: self.unexpected.len(),
                unexpected_bytes: self.budget.load,
            },
            endpoints,
        }
    }

    pub(crate) fn endpoint_counters(&self, id: ConnectionId) -> EndpointCounters {
        let connection = &self.connections[id];
        EndpointCounters {
            id: self.endpoint_id(id),
            peer: connection.peer.to_string(),
            state: describe(connection),
            traffic: connection.ledger.traffic(self.whole(id)),
            pending: connection.operations,
            queued: connection.posted.len() + connection.parked.len() + connection.transfers.len(),
            unread_stream_bytes: connection.inbox.unread(),
            lanes: (0..connection.lanes.len()).map(|lane| self.lane(id, lane)).collect(),
        }
    }

    fn lane(&self, id: ConnectionId, index: usize) -> LaneCounters {
        let (connection, whole) = (&self.connections[id], self.whole(id));
        let (lane, ledger) = (&connection.lanes[index], &connection.ledger);
        let (mut sent, mut received) = (lane.sent, lane.received);
        if index == 0 {
            sent += ledger.short + ledger.copied + Tally { messages: 0, bytes: ledger.headers };
            whole.tallies().into_iter().for_each(|tally| received += tally);
        }
        let config = connection.config();
        if config.lane(Role::Rma).or(config.lane(Role::Atomics)) == Some(index) {
            sent += ledger.direct;
        }
        let resource = &self.context.resources()[lane.port];
        LaneCounters {
            transport: resource.transport.clone(),
            device: resource.device.clone(),
            sent,
            received,
            in_flight: lane.in_flight.len(),
        }
    }
}

fn describe(connection: &Connection) -> String {
    match &connection.state {
        State::Connecting => "connecting".to_owned(),
        State::Open if !connection.throttle.is_empty() => "paused by the peer".to_owned(),
        State::Open if connection.has_heard_bye => "closed by the peer".to_owned(),
        State::Open => "open".to_owned(),
        State::Draining(error) | State::Doomed(error) | State::Ended { error, .. } => {
            error.to_string()
        }
    }
}
