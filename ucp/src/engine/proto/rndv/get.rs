//! The variant in which the RTS holds a key, and the receiver reads the data with gets.

use std::mem;

use ucs::{Status, log_debug};
use uct::transport::Target;
use uct::{EndpointId, Flags, Parcel};

use super::am;
use super::receive::{self, Stage};
use super::rts::Source;
use crate::engine::connection::Step;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::select::Role;

pub(super) struct Read {
    send: u64,
    address: u64,
    lane: usize,
    key: uct::RemoteKey,
    failure: Option<ucs::Error>,
}

/// Registers the data of a send for the peer to read, and stores the packed key in `key`.
pub(super) fn offer<'a>(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    key: &'a mut Vec<u8>,
) -> Option<Source<'a>> {
    let lane = engine.connections[id].config().lane(Role::BulkRma)?;
    let memory = engine.operations[op].data.contiguous()?;
    *key = engine.register_for_peer(id, lane, op, memory)?;
    let (address, interface) =
        (memory.pointer.addr() as u64, engine.connections[id].lanes[lane].interface);
    (!key.is_empty()).then_some(Source::Readable { address, interface, key })
}

impl Read {
    /// Returns `None` unless the bulk get lane leads to the sender's `interface`, the key can be
    /// unpacked, and the receive's buffer can be written in place.
    pub(super) fn new(
        engine: &Engine,
        id: ConnectionId,
        op: OperationId,
        send: u64,
        (interface, key): (usize, &[u8]),
        address: u64,
    ) -> Option<Box<Self>> {
        let connection = &engine.connections[id];
        let lane = connection.config().lane(Role::BulkRma)?;
        if connection.lanes[lane].remote != interface
            || !engine.operations[op].data.suits_in_place()
        {
            return None;
        }
        let domain = &engine.context.0.inventory.domains[connection.lanes[lane].interface];
        let key =
            domain.unpack_key(Parcel { bytes: key.to_vec(), descriptors: Vec::new() }).ok()?;
        Some(Box::new(Self { send, address, lane, key, failure: None }))
    }
}

/// Starts the next get of a receive.
pub(super) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> Step {
    let Stage::Get(read) = receive::stage(engine, op) else { return Step::Last };
    let lane = read.lane;
    let keyless = engine.connections[id].config().lanes[lane].attributes.max_packed;
    let part = engine.next_transfer(id, lane, op, keyless);
    let operation = &mut engine.operations[op];
    let Stage::Get(read) = &mut operation.work.rndv_receive().stage else { return Step::Last };
    let address = read.address.wrapping_add(operation.done as u64);
    let target = Target { key: &read.key, address, flags: Flags::empty() };
    let interface = &mut engine.interfaces[engine.connections[id].lanes[lane].interface];
    // SAFETY: The key is from this lane's domain, and the operation keeps its buffer until the get
    // has completed.
    match unsafe { interface.get(EndpointId(id), part, target) } {
        Ok(outcome) => engine.record_sent(id, lane, op, outcome, part.length),
        Err(error) => {
            read.failure = Some(error);
            Step::Last
        }
    }
}

/// Sends the ATS after a receive's last get has completed, or an RTR if a get has failed.
#[inline(never)]
pub(super) fn on_read(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    let Stage::Get(read) = mem::replace(receive::stage(engine, op), Stage::Acknowledging) else {
        return;
    };
    let operation = &mut engine.operations[op];
    match read.failure {
        None => receive::send_ats(engine, id, op, read.send),
        // The sender's buffer is invalid, so the sender would crash if an RTR made it read that.
        Some(error) if error.status() == Status::OutOfRange => {
            operation.set_error(error.into());
            let refusal = receive::ats(engine, id, read.send, Some(Status::InvalidAddress));
            engine.send_control(id, refusal.delaying(op));
        }
        Some(error) => {
            log_debug!("asking for data that could not be read: {error}");
            // The gets have released every reference. The new one is for the data that is asked for.
            (operation.done, operation.references) = (0, 1);
            am::send_rtr(engine, id, op, read.send);
        }
    }
}
