//! The variant in which the RTR holds a key, and the sender's adapter writes the data.
//!
//! ```text
//! RTS      ->
//!          <-  RTR, with a key
//! (puts, and a flush)
//! WRITTEN  ->
//! ```
//!
//! A sender that cannot write, or whose lanes are replaced meanwhile, sends frames instead.

use uct::transport::Target;
use uct::{Access, EndpointId, Features, Flags, Outcome, Parcel};

use super::receive::{self, RndvReceive, Stage};
use super::send::{self, RndvSend};
use super::{am, state};
use crate::engine::connection::{ControlFrame, Step, StepResult};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Completion, Operation};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::select::Role;
use crate::settings::Scheme;

pub(super) struct Write {
    key: uct::RemoteKey,
    lane: usize,
    address: u64,
    /// The generation of the lanes that have taken every put so far, or `None` after a failure.
    generation: Option<u32>,
}

/// The bulk lane, if that is an adapter which can put.
fn lane(engine: &Engine, id: ConnectionId) -> Option<usize> {
    let config = engine.connections[id].config();
    config
        .lane(Role::BulkRma)
        .filter(|&lane| config.lanes[lane].attributes.has(Features::PUT | Features::PROBE))
}

/// Sends an RTR with a key to the receive's buffer, if the settings ask for that and it is possible.
pub(super) fn offer(engine: &mut Engine, id: ConnectionId, op: OperationId, send: u64) -> bool {
    let operation = &engine.operations[op];
    let (memory, length) = (operation.data.contiguous(), operation.end);
    if engine.context.0.settings.rendezvous_scheme == Scheme::Put
        && let Some((lane, memory)) = lane(engine, id).zip(memory)
        && !engine.is_withdrawable(memory.pointer)
        && let memory = (uct::Buffer { length, ..memory })
        && let Some(key) = engine.register_for_peer(id, lane, op, memory, Access::WRITE)
    {
        let interface = engine.connections[id].lanes[lane].interface;
        let numbers = [op.to_bits(), length as u64, memory.pointer.addr() as u64, interface as u64];
        let mut payload = [numbers.map(u64::to_le_bytes).as_flattened(), &key].concat();
        let mut rtr = Operation::new(Work::Join, std::ptr::from_mut(&mut payload[..]).into());
        rtr.completion = Completion::Detached(Some(Box::new(payload)));
        let rtr = engine.add_operation(id, rtr);
        *receive::stage(engine, op) = Stage::Am { send, is_writable: true };
        engine.send_control(id, ControlFrame::with_data(frame::RTR, send, rtr));
        engine.release(rtr);
        return true;
    }
    false
}

/// Prepares to write the data of `op`, if its RTR has made an `offer` that the bulk lane can take.
pub(super) fn accept(engine: &mut Engine, id: ConnectionId, op: OperationId, offer: &[u8]) {
    let connection = &engine.connections[id];
    if let Ok(([address, interface], key)) = frame::split(offer)
        && let Some(lane) =
            lane(engine, id).filter(|&lane| connection.lanes[lane].remote as u64 == interface)
        && engine.operations[op].data.suits_in_place()
        && !engine.has_withdrawable_data(op)
        && let domain = &engine.context.0.inventory.domains[connection.lanes[lane].interface]
        && let Ok(key) = domain.unpack_key(Parcel { bytes: key.to_vec(), descriptors: Vec::new() })
    {
        let write = Write { key, lane, address, generation: Some(connection.generation()) };
        state(engine, id).writes.insert(op, write);
    }
}

/// Starts the next put of a send or, after the last, its flush. Returns `None` if its data goes in frames.
pub(super) fn advance(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
) -> Option<StepResult> {
    let connection = &engine.connections[id];
    let &Write { lane, generation, .. } = connection.protocols.rndv.writes.get(&op)?;
    let Operation { done, end, .. } = engine.operations[op];
    if generation != Some(connection.generation()) {
        return Some(Ok(Step::Last));
    } else if done == end {
        let flushed = engine.flush_lane(id, lane, op);
        return Some(
            flushed.map(|it| if it == Outcome::NoRoom { Step::NoRoom } else { Step::Last }),
        );
    }
    let part =
        engine.next_transfer(id, lane, op, connection.config().lanes[lane].attributes.max_short);
    let connection = &mut engine.connections[id];
    let write = connection.protocols.rndv.writes.get_mut(&op)?;
    let target = Target {
        key: &write.key,
        address: write.address.wrapping_add(done as u64),
        flags: Flags::empty(),
    };
    // SAFETY: The key is from this lane's domain, and the operation keeps its buffer until the put has
    // completed.
    let result = unsafe {
        engine.interfaces[connection.lanes[lane].interface].put(EndpointId(id), part, target, None)
    };
    Some(Ok(match result {
        Ok(outcome) if engine.record_sent(id, lane, op, outcome, part.length) == Step::NoRoom => {
            Step::NoRoom
        }
        Ok(_) => Step::Partial,
        Err(_) => {
            state(engine, id).writes.get_mut(&op)?.generation = None;
            Step::Last
        }
    }))
}

/// A matched send has lost its last reference. Says whether it should finish now.
pub(crate) fn on_sent(engine: &mut Engine, id: ConnectionId, op: OperationId) -> bool {
    let (Work::RndvSend(RndvSend(send::Stage::Sending { receive })), Some(write)) =
        (&engine.operations[op].work, engine.connections[id].protocols.rndv.writes.remove(&op))
    else {
        return true;
    };
    let written = ControlFrame::new(frame::WRITTEN, *receive, [0; 2]).delaying(op);
    if write.generation == Some(engine.connections[id].generation()) {
        engine.operations[op].work = Work::Join;
        state(engine, id).matched_sends -= 1;
        engine.send_control(id, written);
        engine.mark_sent(id);
    } else {
        let operation = &mut engine.operations[op];
        (operation.done, operation.references) = (0, 1);
        engine.enqueue_transfer(id, op);
    }
    false
}

pub(crate) fn on_written(
    engine: &mut Engine,
    id: ConnectionId,
    receive: u64,
) -> Result<(), Violation> {
    let is_awaited = |it: &Operation| {
        matches!(
            it.work,
            Work::RndvReceive(RndvReceive { stage: Stage::Am { is_writable: true, .. }, .. })
        ) && (it.connection, it.done) == (Some(id), 0)
    };
    let op = OperationId::from_bits(receive)
        .filter(|&op| engine.operations.get(op).is_some_and(is_awaited));
    op.map(|op| am::on_filled(engine, id, op)).ok_or(Violation("a put that was not asked for"))
}
