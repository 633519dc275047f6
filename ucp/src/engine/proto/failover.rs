//! Changing a connection's lanes, once the service threads have agreed on new ones.
//!
//! 1. The old lanes stop, and deliver what has arrived.
//! 2. The peer's [replay](crate::journal) supplies the frames that have not.
//! 3. The new lanes are attached. The accesses to remote memory that were unconfirmed are done again,
//!    and the operations that waited for the old lanes then go on.
#![forbid(unsafe_code)]

use std::mem;

use super::{Work, body, rma};
use crate::address::MAX_INTERFACES;
use crate::engine::connection::{Connection, Redundancy, Repeatable};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Delivery, Operation, Upcall};
use crate::engine::{ConnectionId, Engine, OperationId, proto};
use crate::journal::Replayed;
use crate::wireup::Switch;

#[derive(Default)]
pub(crate) struct WorkerState {
    /// The connections that may be ready for their next switch.
    drained: Vec<ConnectionId>,
}

#[derive(Default)]
pub(crate) struct ConnectionState(Option<Box<History>>);

/// What earlier lanes have left behind.
#[derive(Default)]
struct History {
    /// For each lane's index, the frames that have come on earlier lanes, or in replays.
    received: [u64; MAX_INTERFACES],
    /// How much of the next switch's replay has been read.
    position: usize,
    unconfirmed: Vec<Repeatable>,
    /// The operations that waited for their completions.
    stranded: Vec<OperationId>,
    /// Whether they have sent frames that the peer has had no replay of.
    awaits_replay: bool,
}

fn history(engine: &mut Engine, id: ConnectionId) -> &mut History {
    engine.connections[id].protocols.failover.0.get_or_insert_default()
}

fn redundancy(engine: &mut Engine, id: ConnectionId) -> &mut Redundancy {
    engine.connections[id].redundancy.as_mut().expect("only such a connection has a switch")
}

pub(super) fn awaits_replay(connection: &Connection) -> bool {
    connection.protocols.failover.0.as_ref().is_some_and(|it| it.awaits_replay)
}

pub(super) fn on_switch(engine: &mut Engine, id: ConnectionId, switch: Box<Switch>) {
    if engine.connections[id].is_open() {
        redundancy(engine, id).switches.push_back(switch);
        stop_lanes(engine, id);
    }
}

fn stop_lanes(engine: &mut Engine, id: ConnectionId) {
    engine.connections[id].awaits_lanes = true;
    engine.connections[id].update_limits();
    match engine.hang_up_lanes(id) {
        Ok(()) => on_drained(engine, id),
        Err(error) => engine.set_failed(id, error.into()),
    }
}

pub(super) fn on_drained(engine: &mut Engine, id: ConnectionId) {
    engine.protocols.failover.drained.push(id);
    // An upcall that does nothing makes sure of a whole round of progress.
    engine.upcalls.push_back(Upcall::Drop(Box::new(())));
}

/// Goes on with the switches whose old lanes have ended, until a replay has something for the program.
/// No payload may be on loan, and the delivery's is valid until the next call.
#[inline]
pub(crate) fn next_replayed(engine: &mut Engine) -> Option<Delivery> {
    while let Some(&id) = engine.protocols.failover.drained.last() {
        let is_ready = |it: &Connection| {
            it.is_open()
                && it.has_drained()
                && it.redundancy.as_ref().is_some_and(|it| !it.switches.is_empty())
        };
        if !engine.connections.get(id).is_some_and(is_ready) {
            engine.protocols.failover.drained.pop();
            continue;
        }
        match step(engine, id) {
            Ok(None) => {}
            Ok(delivery) => return delivery,
            Err(violation) => engine.on_violation(id, violation),
        }
    }
    None
}

#[cold]
fn step(engine: &mut Engine, id: ConnectionId) -> Result<Option<Delivery>, Violation> {
    let position = history(engine, id).position;
    if position == redundancy(engine, id).switches[0].replay.len() {
        return replace_lanes(engine, id).map(|()| None);
    }
    let replay = mem::take(&mut redundancy(engine, id).switches[0].replay);
    let mut rest = &replay[position..];
    let frame = Replayed::take(&mut rest).filter(|frame| frame.lane < MAX_INTERFACES);
    history(engine, id).position = replay.len() - rest.len();
    let result = frame.map_or(Err(Violation("a damaged replay")), |it| deliver(engine, id, it));
    redundancy(engine, id).switches[0].replay = replay;
    result
}

fn deliver(
    engine: &mut Engine,
    id: ConnectionId,
    Replayed { lane, number, message }: Replayed<'_>,
) -> Result<Option<Delivery>, Violation> {
    let connection = &engine.connections[id];
    let is_message_lane = lane == connection.message_lane;
    let mut received = connection.lanes.get(lane).map_or(0, |lane| lane.received.messages);
    if is_message_lane {
        received += engine.eager_stats(id).tallies().iter().map(|it| it.messages).sum::<u64>();
    }
    match (received + history(engine, id).received[lane]).checked_sub(number) {
        Some(0) if is_message_lane || message.id == frame::RNDV_DATA => {
            history(engine, id).received[lane] += 1;
            proto::on_frame(engine, id, lane, message)
        }
        // The lane may have ended in the middle of this frame.
        Some(1) => body::complete(engine, id, lane, message.payload),
        Some(2..) => Ok(None),
        _ => Err(Violation("a replay with a frame out of place")),
    }
}

fn replace_lanes(engine: &mut Engine, id: ConnectionId) -> Result<(), Violation> {
    if engine.protocols.bodies.has_one_of(id) {
        return Err(Violation("a replay without the frame that was cut short"));
    }
    let local =
        engine.live_wireup().map_err(|_| Violation("a switch after the end"))?.address().clone();
    let Some(switch) = redundancy(engine, id).switches.pop_front() else { return Ok(()) };
    let old = engine.close_lanes(id);
    redundancy(engine, id).generation += 1;
    engine.connections[id].is_pinged = false;
    let unconfirmed = engine.attach_lanes(id, &local, switch.lanes);

    let history = history(engine, id);
    (history.position, history.awaits_replay) = (0, !switch.may_send);
    history.unconfirmed.extend(unconfirmed);
    for (lane, received) in old.iter().zip(&mut history.received) {
        *received += lane.received.messages;
        history.stranded.extend(lane.in_flight.iter());
    }
    if !engine.connections[id].is_open() {
        return Ok(());
    } else if !redundancy(engine, id).switches.is_empty() {
        stop_lanes(engine, id);
        return Ok(());
    }
    if switch.may_send {
        resume(engine, id);
    }
    if let Some(error) = redundancy(engine, id).loss.take() {
        engine.hang_up(id, error);
    }
    Ok(())
}

/// The peer has every frame. Once it also has every access, the stranded operations go on.
fn resume(engine: &mut Engine, id: ConnectionId) {
    let History { unconfirmed, stranded, .. } = history(engine, id);
    let (unconfirmed, stranded) = (mem::take(unconfirmed), mem::take(stranded));
    let waiting = unconfirmed.iter().filter_map(|it| it.op).chain(stranded).collect();
    let recovery = engine.operations.insert(Operation::internal(Work::Recovery(id, waiting)));
    rma::repeat(engine, id, unconfirmed, recovery);
    engine.connections[id].awaits_lanes = false;
    engine.release(recovery);
    engine.schedule(id);
}

/// Releases the operations that have waited for `recovery`. The end of the connection sees to them otherwise.
#[cold]
pub(super) fn on_recovered(engine: &mut Engine, recovery: OperationId) {
    let operation = &mut engine.operations[recovery];
    let error = operation.error().cloned();
    let Work::Recovery(id, waiting) = mem::replace(&mut operation.work, Work::Join) else { return };
    if engine.status(id).is_err() {
        return;
    }
    for op in waiting {
        match &error {
            Some(error) if matches!(engine.operations[op].work, Work::RemoteAccess(_)) => {
                engine.fail(op, error.clone());
            }
            _ => engine.release(op),
        }
    }
}
