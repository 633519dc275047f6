//! Moving a frame's bytes to their destination: first those that came with its event, and then the
//! rest of its body, which the transport reads straight into place.

use std::mem::MaybeUninit;

use uct::Buffer;

use super::{Work, eager, rma, rndv, stream};
use crate::engine::connection::State;
use crate::engine::frame::Violation;
use crate::engine::operation::{Data, Delivery, Operation};
use crate::engine::{ConnectionId, Engine, OperationId};

/// The size of the stack buffer for bytes that cannot be read into place.
const SCRATCH: usize = 16 << 10;

/// Where a protocol wants the bytes of a frame.
pub(crate) enum Destination {
    /// The buffer of a receive or a get. What does not fit is dropped.
    Operation {
        op: OperationId,
        offset: usize,
    },
    /// An operation's unpack callback, which gets the frame in one piece.
    Unpack {
        op: OperationId,
        offset: usize,
        bytes: Vec<u8>,
    },
    /// The buffer in which the connection's unexpected message is being reassembled.
    Assembly,
    Stream,
    Put(rma::Location),
    Nowhere,
}

/// The frames whose bodies are still arriving. A lane has at most one.
#[derive(Default)]
pub(crate) struct Bodies(Vec<Body>);

struct Body {
    id: ConnectionId,
    lane: usize,
    destination: Destination,
    remaining: usize,
}

impl Bodies {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn has_one_of(&self, id: ConnectionId) -> bool {
        self.0.iter().any(|body| body.id == id)
    }

    pub(super) fn clear(&mut self, id: ConnectionId) {
        self.0.retain(|body| body.id != id);
    }
}

/// Stores the first `bytes` of a frame, and arranges for the `remaining` ones to be read.
pub(super) fn begin(
    engine: &mut Engine,
    id: ConnectionId,
    lane: usize,
    mut destination: Destination,
    bytes: &[u8],
    remaining: usize,
) -> Result<Option<Delivery>, Violation> {
    if remaining > 0
        && let Destination::Operation { op, offset } = destination
        && engine.operations.get(op).is_some_and(|it| matches!(it.data, Data::Unpack(_)))
    {
        destination = Destination::Unpack { op, offset, bytes: Vec::new() };
    }
    store(engine, id, &mut destination, bytes, remaining);
    if remaining == 0 {
        return end(engine, id, destination);
    }
    engine.protocols.bodies.0.push(Body { id, lane, destination, remaining });
    Ok(None)
}

/// Ends the body that a lane has cut short, if there is one, with the rest of its frame's `payload`.
pub(super) fn complete(
    engine: &mut Engine,
    id: ConnectionId,
    lane: usize,
    payload: &[u8],
) -> Result<Option<Delivery>, Violation> {
    let mut found = engine.protocols.bodies.0.extract_if(.., |it| (it.id, it.lane) == (id, lane));
    let Some(Body { mut destination, remaining, .. }) = found.next() else { return Ok(None) };
    drop(found);
    let start =
        payload.len().checked_sub(remaining).ok_or(Violation("a replay of another frame"))?;
    store(engine, id, &mut destination, &payload[start..], 0);
    end(engine, id, destination)
}

/// Reads the bodies from the one at `next` on, until one has something for the program. Each read
/// that brings bytes adds one to `reads`.
pub(crate) fn read_bodies(
    engine: &mut Engine,
    next: &mut usize,
    reads: &mut usize,
) -> Option<Delivery> {
    while *next < engine.protocols.bodies.len() {
        let mut body = engine.protocols.bodies.0.swap_remove(*next);
        let id = body.id;
        while body.remaining > 0 && !matches!(engine.connections[id].state, State::Failed(_)) {
            match read_some(engine, &mut body) {
                Ok(0) => break,
                Ok(count) => (body.remaining, *reads) = (body.remaining - count, *reads + 1),
                Err(error) => engine.set_failed(id, error.into()),
            }
        }
        if body.remaining > 0 {
            if let Destination::Stream = body.destination {
                stream::end_partial_receive(engine, id);
            }
            let bodies = &mut engine.protocols.bodies.0;
            let last = bodies.len();
            bodies.push(body);
            bodies.swap(*next, last);
            *next += 1;
            continue;
        }
        match end(engine, id, body.destination) {
            Ok(None) => {}
            Ok(delivery) => return delivery,
            Err(violation) => engine.on_violation(id, violation),
        }
    }
    None
}

/// Reads what has arrived, into place if that is possible, and returns the count.
fn read_some(engine: &mut Engine, body: &mut Body) -> ucs::Result<usize> {
    let Body { id, lane, remaining, .. } = *body;
    let in_place = match &mut body.destination {
        Destination::Operation { op, offset } => {
            let room = bound(engine, *op, id).and_then(|it| match &mut it.data {
                Data::Gpu(data) => data.room(*offset, remaining, false),
                data => data.segment(*offset, remaining).filter(|_| data.suits_in_place()),
            });
            room.filter(|room| room.length > 0).map(|room| {
                // SAFETY: The operation's buffer is writable until the operation ends.
                let count = unsafe { engine.read_body(id, lane, room) }?;
                let operation = &mut engine.operations[*op];
                if let Data::Gpu(data) = &mut operation.data {
                    data.commit(count);
                }
                (operation.done, *offset) = (operation.done + count, *offset + count);
                Ok(count)
            })
        }
        Destination::Assembly => eager::read_fragment(engine, id, lane, remaining),
        Destination::Stream => stream::read(engine, id, lane, remaining),
        Destination::Put(location) => rma::read_put(engine, id, lane, location, remaining),
        Destination::Unpack { .. } | Destination::Nowhere => None,
    };
    in_place.unwrap_or_else(|| {
        let mut scratch = [MaybeUninit::<u8>::uninit(); SCRATCH];
        let room = Buffer::new(scratch.as_mut_ptr().cast(), remaining.min(SCRATCH));
        // SAFETY: The room is part of `scratch`.
        let count = unsafe { engine.read_body(id, lane, room) }?;
        // SAFETY: The transport has written that many bytes.
        let bytes = unsafe { scratch[..count].assume_init_ref() };
        store(engine, id, &mut body.destination, bytes, remaining - count);
        Ok(count)
    })
}

/// Copies `bytes` to the destination. The frame has `coming` more after them.
fn store(
    engine: &mut Engine,
    id: ConnectionId,
    destination: &mut Destination,
    bytes: &[u8],
    coming: usize,
) {
    match destination {
        _ if bytes.is_empty() => {}
        Destination::Operation { op, offset } => {
            if let Some(operation) = bound(engine, *op, id) {
                operation.data.write(*offset, bytes);
                (*offset, operation.done) = (*offset + bytes.len(), operation.done + bytes.len());
            }
        }
        Destination::Unpack { bytes: frame, .. } => match frame.try_reserve(bytes.len() + coming) {
            Ok(()) => frame.extend_from_slice(bytes),
            Err(_) => engine.set_failed(id, ucs::Error::out_of_memory(bytes.len() + coming).into()),
        },
        Destination::Assembly => eager::store_fragment(engine, id, bytes),
        Destination::Stream => stream::store(engine, id, bytes, coming),
        Destination::Put(location) => {
            if !rma::store_put(engine, id, location, bytes) {
                *destination = Destination::Nowhere;
            }
        }
        Destination::Nowhere => {}
    }
}

/// Tells the protocol that the last byte of a frame has been stored.
fn end(
    engine: &mut Engine,
    id: ConnectionId,
    destination: Destination,
) -> Result<Option<Delivery>, Violation> {
    match destination {
        Destination::Operation { op, .. } => {
            match bound(engine, op, id).filter(|it| it.done >= it.end).map(|it| &it.work) {
                Some(Work::EagerReceive) => eager::on_filled(engine, id, op),
                Some(Work::RndvReceive(_)) => rndv::on_filled(engine, id, op),
                Some(Work::RemoteAccess(_)) => rma::on_filled(engine, id, op),
                _ => {}
            }
        }
        Destination::Unpack { op, offset, bytes } => {
            let mut destination = Destination::Operation { op, offset };
            store(engine, id, &mut destination, &bytes, 0);
            return end(engine, id, destination);
        }
        Destination::Assembly => return eager::on_fragment_stored(engine, id),
        Destination::Stream => stream::end_partial_receive(engine, id),
        Destination::Put(_) | Destination::Nowhere => {}
    }
    Ok(None)
}

/// The operation, unless the peer has ended or cancelled it in the middle of its own frame.
fn bound(engine: &mut Engine, op: OperationId, id: ConnectionId) -> Option<&mut Operation> {
    engine.operations.get_mut(op).filter(|operation| operation.connection == Some(id))
}
