//! The variant in which the RTS holds a key, and the receiver reads the data with gets.

use std::mem;

use ucs::{Status, log_debug};
use uct::transport::Target;
use uct::{Block, Buffer, EndpointId, Features, Flags, Parcel};

use super::receive::{self, Stage};
use super::rts::Source;
use super::{am, mapped, unmatched_sends};
use crate::engine::connection::Step;
use crate::engine::proto::help;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::select::Role;
use crate::settings::Scheme;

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
    let memory = engine.operations[op].data.spans().contiguous()?;
    // On one host a send can be cancelled without the receiver. The C library cancels no send.
    let control =
        match engine.connections[id].config().tunes_rendezvous && !engine.context.0.is_drop_in {
            true => Some(mapped::offer_control(engine, op)?),
            false => None,
        };
    *key = engine.register_for_peer(id, lane, op, memory)?;
    let (address, interface) =
        (memory.pointer.addr() as u64, engine.connections[id].lanes[lane].interface);
    (!key.is_empty()).then_some(Source::Readable { address, interface, key, control })
}

impl Read {
    /// Returns `None` unless the bulk get lane leads to the sender's `interface`, the key can be
    /// unpacked, and the receive's buffer can be written in place.
    pub(super) fn new(
        engine: &mut Engine,
        id: ConnectionId,
        op: OperationId,
        send: u64,
        (interface, key): (usize, &[u8]),
        address: u64,
    ) -> Option<Box<Self>> {
        let connection = &engine.connections[id];
        let lane = connection.config().lane(Role::BulkRma)?;
        let (local, data) = (connection.lanes[lane].interface, &engine.operations[op].data);
        let is_reached = match data.place() {
            _ if connection.lanes[lane].remote != interface => false,
            None => data.suits_in_place(),
            Some(_) => {
                connection.config().has_gpu_direct
                    && engine.gpu_transfer_in_place(id, lane, op, 0).is_some()
            }
        };
        let domain = is_reached.then(|| &engine.context.0.inventory.domains[local])?;
        let key =
            domain.unpack_key(Parcel { bytes: key.to_vec(), descriptors: Vec::new() }).ok()?;
        Some(Box::new(Self { send, address, lane, key, failure: None }))
    }
}

/// Starts the next get of a receive.
pub(super) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> Step {
    let Stage::Get(read) = receive::stage(engine, op) else { return Step::Last };
    let lane = read.lane;
    let attributes = engine.connections[id].config().lanes[lane].attributes;
    let part = match engine.operations[op].data.place() {
        None => engine.next_transfer(id, lane, op, attributes.max_packed),
        Some(_) => {
            let rest = engine.gpu_transfer_in_place(id, lane, op, 0).expect("the read has its key");
            Buffer { length: rest.length.min(attributes.max_transfer), ..rest }
        }
    };
    let operation = &mut engine.operations[op];
    let Stage::Get(mut read) =
        mem::replace(&mut operation.work.rndv_receive().stage, Stage::Acknowledging)
    else {
        return Step::Last;
    };
    let address = read.address.wrapping_add(operation.done as u64);
    let connection = &engine.connections[id];
    let (interface, is_busy) = (connection.lanes[lane].interface, unmatched_sends(connection) > 0);
    // SAFETY: The key is from this lane's domain, and the operation keeps its buffer until the get
    // has completed.
    let result = unsafe {
        if attributes.has(Features::SHARED_COPY) {
            help::transfer(
                engine,
                id,
                (lane, &read.key),
                &[Block { local: part, address }],
                false,
                is_busy,
            )
        } else {
            let target = Target { key: &read.key, address, flags: Flags::empty() };
            engine.interfaces[interface].get(EndpointId(id), part, target)
        }
    };
    let step = match result {
        Ok(outcome) => engine.record_sent(id, lane, op, outcome, part.length),
        Err(error) => {
            read.failure = Some(error);
            Step::Last
        }
    };
    *receive::stage(engine, op) = Stage::Get(read);
    step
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
        // The sender's buffer may be invalid, and an RTR would then crash the sender. But the kernel
        // also refuses to read a device's memory, which the sender can send, so the default asks.
        Some(error)
            if error.status() == Status::OutOfRange
                && engine.context.0.settings.rendezvous_scheme == Scheme::Get =>
        {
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
