//! Snapshots of a worker's [counters](crate::counters), and reports of what is pending.
#![forbid(unsafe_code)]

mod stalls;

pub(crate) use self::stalls::{pending, warn_of_stalls};
use crate::counters::{EndpointCounters, LaneCounters, Pools, Tally, WorkerCounters};
use crate::engine::connection::{Connection, State};
use crate::engine::proto::{flow, stream, tag};
use crate::engine::{ConnectionId, Engine};
use crate::select::Role;

pub(crate) fn counters(engine: &Engine) -> WorkerCounters {
    let endpoints: Vec<_> =
        engine.connections.iter().map(|(id, _)| endpoint_counters(engine, id)).collect();
    let mut traffic = engine.stats.past.clone();
    endpoints.iter().for_each(|endpoint| traffic.merge(&endpoint.traffic));
    let unfinished = engine.operations.iter().filter(|(_, it)| !it.is_finished()).count();
    let (waiting, uncollected) = tag::ring_counts(engine);
    WorkerCounters {
        id: engine.stats.id,
        name: engine.stats.name.clone(),
        mode: engine.stats.mode.to_owned(),
        endpoints_opened: engine.stats.opened,
        endpoints_closed: engine.stats.closed,
        endpoints_failed: engine.stats.failed,
        dropped_messages: engine.stats.dropped_messages,
        traffic,
        pending: unfinished + waiting,
        pools: Pools {
            requests: engine.operations.len() + waiting + uncollected,
            spare_bytes: engine.buffers.spare_bytes(),
            unexpected_messages: tag::unexpected_count(engine),
            unexpected_bytes: flow::load(engine),
        },
        endpoints,
    }
}

pub(crate) fn endpoint_counters(engine: &Engine, id: ConnectionId) -> EndpointCounters {
    let connection = &engine.connections[id];
    EndpointCounters {
        id: engine.endpoint_id(id),
        peer: connection.peer.to_string(),
        state: describe(connection),
        traffic: engine.traffic(id),
        pending: connection.operations,
        queued: connection.posted.len() + connection.parked.len() + connection.transfers.len(),
        unread_stream_bytes: stream::unread_bytes(connection),
        lanes: (0..connection.lanes.len()).map(|lane| lane_counters(engine, id, lane)).collect(),
    }
}

/// The counters of one lane, with the traffic of the fast paths that use it.
fn lane_counters(engine: &Engine, id: ConnectionId, index: usize) -> LaneCounters {
    let connection = &engine.connections[id];
    let (lane, stats, config) = (&connection.lanes[index], &connection.stats, connection.config());
    let (mut sent, mut received) = (lane.sent, lane.received);
    if index == connection.message_lane {
        sent += stats.short + stats.copied + Tally { messages: 0, bytes: stats.headers };
        engine.eager_stats(id).tallies().into_iter().for_each(|tally| received += tally);
    }
    if config.lane(Role::Rma).or(config.lane(Role::Atomics)) == Some(index) {
        sent += stats.direct;
    }
    let resource = &engine.context.resources()[lane.interface];
    LaneCounters {
        transport: resource.transport.clone(),
        device: resource.device.clone(),
        sent,
        received,
        in_flight: lane.in_flight.len(),
    }
}

fn describe(connection: &Connection) -> String {
    match &connection.state {
        State::Connecting => "connecting".to_owned(),
        State::Open if connection.is_throttled => "paused by the peer".to_owned(),
        State::Open if connection.peer_has_closed => "closed by the peer".to_owned(),
        State::Open => "open".to_owned(),
        State::Draining(error) | State::Failed(error) | State::Ended { error, .. } => {
            error.to_string()
        }
    }
}
