//! Explaining a stall: what each pending operation is, and what it waits for.
//!
//! All of that is worked out from the queues when somebody asks, so an operation keeps only the time
//! of its posting.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use ucs::clock::Moment;
use ucs::log_warn;

use crate::engine::connection::{Connection, State};
use crate::engine::operation::Operation;
use crate::engine::proto::flow::{self, Throttle};
use crate::engine::proto::watch::Subject;
use crate::engine::proto::{self, Work, rma, tag};
use crate::engine::{Engine, OperationId};
use crate::{Awaited, Pending};

/// The most operations that the watchdog lists at a time.
const MAX_LISTED: usize = 10;

/// What an operation in one of a connection's queues waits for, and on which lane.
type Obstacle = (Awaited, usize);

/// The `most` operations that have been pending longest, of those that are `old` or older.
pub(crate) fn pending(engine: &mut Engine, old: Duration, most: usize) -> Vec<Pending> {
    tag::stamp(engine);
    let (engine, now) = (&*engine, Moment::now());
    let mut operations: Vec<_> = unfinished(engine, now).filter(|(age, _)| *age >= old).collect();
    operations.sort_by_key(|(age, _)| Reverse(*age));
    operations.truncate(most);

    let obstacles = engine.connections.iter().flat_map(|(_, it)| obstacles(engine, it));
    let obstacles: HashMap<_, _> = obstacles.collect();
    let operations =
        operations.into_iter().map(|(age, op)| explain(engine, op, age, obstacles.get(&op)));
    let receives = tag::waiting_in_ring(engine).map(|(filter, length, posted)| Pending {
        operation: tag::describe(filter, length),
        awaits: Awaited::Message,
        peer: None,
        endpoint: None,
        lane: None,
        age: now.since(posted),
    });
    let mut all: Vec<_> = operations.chain(receives.filter(|it| it.age >= old)).collect();
    all.sort_by_key(|pending| Reverse(pending.age));
    all.truncate(most);
    all
}

/// Warns if an operation has reached the age of `UCX_WATCHDOG` since the last call.
pub(crate) fn warn_of_stalls(engine: &mut Engine) {
    tag::stamp(engine);
    let (now, limit) = (Moment::now(), engine.context.0.settings.watchdog);
    let interval = now.since(mem::replace(&mut engine.stats.last_stall_check, now));
    let moves_data = |op| !matches!(engine.operations[op].work, Work::Watch(_));
    let ages = unfinished(engine, now).filter(|&(_, op)| moves_data(op)).map(|(age, _)| age);
    let ages = ages.chain(tag::waiting_in_ring(engine).map(|(.., posted)| now.since(posted)));
    let overdue: Vec<_> = ages.filter_map(|age| age.checked_sub(limit)).collect();
    if overdue.iter().any(|&time| time < interval) {
        let (name, count) = (&engine.stats.name, overdue.len());
        log_warn!("worker {name:?} has operations older than UCX_WATCHDOG={limit:?}: {count}");
        pending(engine, limit, MAX_LISTED).iter().for_each(|pending| log_warn!("  {pending}"));
    }
}

fn unfinished(engine: &Engine, now: Moment) -> impl Iterator<Item = (Duration, OperationId)> {
    let operations = engine.operations.iter().filter(|(_, it)| !it.is_finished());
    operations.map(move |(op, operation)| (now.since(operation.posted), op))
}

fn explain(
    engine: &Engine,
    op: OperationId,
    age: Duration,
    obstacle: Option<&Obstacle>,
) -> Pending {
    let operation = &engine.operations[op];
    let id = match operation.work {
        Work::Watch(Subject::PeerClose(id)) => Some(id),
        _ => operation.connection,
    };
    let connection = id.map(|id| &engine.connections[id]);
    let (text, otherwise) = proto::describe(operation);
    let awaits = match connection {
        Some(Connection { state: State::Connecting, .. }) => Awaited::Connection,
        _ => obstacle.map_or(otherwise, |obstacle| obstacle.0),
    };
    let lane = connection
        .and_then(|it| it.lanes.get(obstacle.map_or(it.message_lane, |obstacle| obstacle.1)));
    Pending {
        operation: text,
        awaits,
        peer: connection.map(|connection| connection.peer.to_string()),
        endpoint: id.map(|id| engine.endpoint_id(id)),
        lane: lane.map(|lane| engine.context.resources()[lane.interface].to_string()),
        age,
    }
}

/// The operations in a connection's queues. If one is listed twice, the later obstacle is the one
/// that holds it up.
fn obstacles(
    engine: &Engine,
    connection: &Connection,
) -> impl Iterator<Item = (OperationId, Obstacle)> {
    let in_flight = connection.lanes.iter().enumerate().flat_map(|(index, lane)| {
        lane.in_flight.iter().map(move |op| (op, (Awaited::Transport, index)))
    });
    let delayed = connection.control_frames.iter().filter_map(|frame| frame.op);
    let queued = connection.transfers.iter().chain(&connection.posted);
    let is_paused = flow::throttle(connection).contains(Throttle::ALL);
    let first_posted =
        connection.posted.front().filter(|_| !connection.awaits_barrier).map(|&op| {
            let Operation { work, done, .. } = &engine.operations[op];
            match (work, done) {
                (Work::EagerSend(_), 0) | (Work::StreamSend, _) if is_paused => {
                    (op, Awaited::Resumption)
                }
                _ if rma::is_at_reply_limit(connection) => (op, Awaited::Reply),
                _ => (op, Awaited::Room),
            }
        });
    let on_message_lane = (rma::awaiting_reply(connection).map(|op| (op, Awaited::Reply)))
        .chain(queued.map(|&op| (op, Awaited::Turn)))
        .chain(delayed.chain(connection.transfers.front().copied()).map(|op| (op, Awaited::Room)))
        .chain(connection.parked.iter().map(|&op| (op, Awaited::Resumption)))
        .chain(first_posted);
    in_flight.chain(on_message_lane.map(|(op, awaits)| (op, (awaits, connection.message_lane))))
}
