//! The variant in which the RTS holds a key, and the receiver reads the data with gets.

use std::mem;

use smallvec::SmallVec;
use ucs::{Status, log_debug};
use uct::transport::Target;
use uct::{Access, Block, Buffer, EndpointId, Features, Flags, Outcome, Parcel};

use super::receive::{self, RndvReceive, Stage};
use super::rts::{Interfaces, Source};
use super::{am, mapped, unmatched_sends};
use crate::engine::connection::{MIN_STRIPE, Step, stripe_size};
use crate::engine::proto::{Work, help};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::select::Role;
use crate::settings::Scheme;

pub(super) struct Read {
    send: u64,
    address: u64,
    /// The lanes that the gets take turns on, each with its key.
    keys: SmallVec<[(usize, uct::RemoteKey); 1]>,
    /// The generation of those lanes. If they are replaced, the sender is asked for the data.
    generation: u32,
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
    let mut lanes = engine.rails_for(id, op, engine.connections[id].config().one_sided_rails());
    if lanes.is_empty() || memory.length < 2 * MIN_STRIPE && lanes.contains(&lane) {
        lanes = [lane][..].into();
    }
    lanes.sort_by_key(|&lane| engine.connections[id].lanes[lane].interface);
    *key = engine.register_for_peer(id, lanes[0], op, memory, Access::READ)?;
    let length = key.len();
    let mut further: SmallVec<[usize; 4]> = lanes[1..].into();
    further.retain(|lane| {
        let more = engine.register_for_peer(id, *lane, op, memory, Access::READ);
        more.filter(|more| more.len() == length).map(|more| key.extend(more)).is_some()
    });
    let interface = |lane: usize| engine.connections[id].lanes[lane].interface;
    let interfaces = Interfaces::new(interface(lanes[0]), further.into_iter().map(interface));
    let address = memory.pointer.addr() as u64;
    (length > 0).then_some(Source::Readable { address, interfaces, key, control })
}

impl Read {
    /// Returns `None` unless a lane that reads leads to one of the sender's `interfaces`, its key can be
    /// unpacked, and the receive's buffer can be written in place.
    pub(super) fn new<'a>(
        engine: &mut Engine,
        id: ConnectionId,
        op: OperationId,
        send: u64,
        interfaces: impl Iterator<Item = (usize, &'a [u8])>,
        address: u64,
    ) -> Option<Box<Self>> {
        let usable = |(interface, key): (usize, &[u8])| {
            let connection = &engine.connections[id];
            let mut readers = connection
                .config()
                .lane(Role::BulkRma)
                .into_iter()
                .chain(connection.config().one_sided_rails());
            let lane = readers.find(|&lane| connection.lanes[lane].remote == interface)?;
            drop(readers);
            let (local, data) = (connection.lanes[lane].interface, &engine.operations[op].data);
            let is_reached = match data.place() {
                None => data.suits_in_place(),
                Some(_) => {
                    connection.config().has_gpu_direct
                        && engine.gpu_transfer_in_place(id, lane, op, 0).is_some()
                }
            };
            let domain = is_reached.then(|| &engine.context.0.inventory.domains[local])?;
            Some((
                lane,
                domain.unpack_key(Parcel { bytes: key.to_vec(), descriptors: Vec::new() }).ok()?,
            ))
        };
        let (keys, generation) = (
            interfaces.filter_map(usable).collect::<SmallVec<_>>(),
            engine.connections[id].generation(),
        );
        (!keys.is_empty())
            .then(|| Box::new(Self { send, address, keys, generation, failure: None }))
    }
}

/// Starts the next get of a receive.
pub(super) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> Step {
    let operation = &engine.operations[op];
    let Work::RndvReceive(RndvReceive { stage: Stage::Get(read), .. }) = &operation.work else {
        return Step::Last;
    };
    let (lane, most) = match read.keys[..] {
        _ if read.generation != engine.connections[id].generation() => return Step::Last,
        [(lane, _)] => (lane, usize::MAX),
        _ => {
            let lanes = engine.rails_for(id, op, read.keys.iter().map(|(lane, _)| *lane));
            (lanes[0], stripe_size(operation.end, lanes.len()))
        }
    };
    let attributes = engine.connections[id].config().lanes[lane].attributes;
    let part = match engine.operations[op].data.place() {
        None => engine.next_transfer(id, lane, op, attributes.max_packed),
        Some(_) => {
            let rest = engine.gpu_transfer_in_place(id, lane, op, 0).expect("the read has its key");
            Buffer { length: rest.length.min(attributes.max_transfer), ..rest }
        }
    };
    let part = Buffer { length: part.length.min(most), ..part };
    let operation = &mut engine.operations[op];
    let Stage::Get(mut read) =
        mem::replace(&mut operation.work.rndv_receive().stage, Stage::Acknowledging)
    else {
        return Step::Last;
    };
    let address = read.address.wrapping_add(operation.done as u64);
    let key = &read
        .keys
        .iter()
        .find(|(other, _)| *other == lane)
        .expect("the lane is one of the read's")
        .1;
    let connection = &engine.connections[id];
    let (interface, is_busy) = (connection.lanes[lane].interface, unmatched_sends(connection) > 0);
    // SAFETY: The key is from this lane's domain, and the operation keeps its buffer until the get
    // has completed.
    let result = unsafe {
        if attributes.has(Features::SHARED_COPY) {
            help::transfer(
                engine,
                id,
                (lane, key),
                &[Block { local: part, address }],
                false,
                is_busy,
            )
        } else {
            let target = Target { key, address, flags: Flags::empty() };
            engine.interfaces[interface].get(EndpointId(id), part, target)
        }
    };
    let step = match result {
        Ok(outcome) => {
            if read.keys.len() > 1 && outcome != Outcome::NoRoom {
                engine.connections[id].add_load(lane, part.length);
            }
            engine.record_sent(id, lane, op, outcome, part.length)
        }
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
    let is_stale = read.generation != engine.connections[id].generation();
    match read.failure.or_else(|| is_stale.then(uct::transport::hung_up)) {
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
