//! The bytes of receives that the program has dropped, which go back to the head of the stream.
//!
//! Each receive has an offset for its first byte. Offsets ascend along the stream, with gaps, so several
//! receives may be dropped in any order.
#![forbid(unsafe_code)]

use std::mem;

use super::{has_data, is_abandoned, receive, state};
use crate::engine::operation::{Data, Operation};
use crate::engine::proto::watch::{self, Subject};
use crate::engine::proto::{self, Work, flow};
use crate::engine::{ConnectionId, Engine, OperationId};

#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    connection: ConnectionId,
    serial: u64,
    offset: u64,
}

/// The place of the next bytes that are read, of which there are up to `length`.
pub(super) fn next_place(engine: &mut Engine, id: ConnectionId, length: usize) -> Place {
    let (connection, next) = (&engine.connections[id], &mut engine.protocols.stream.next_offset);
    let state = &connection.protocols.stream;
    let offset = state.returned.front().map_or(*next, |first| first + state.start as u64);
    *next = next.wrapping_add(length.min(u32::MAX as usize) as u64);
    Place { connection: id, serial: connection.serial, offset }
}

/// Ends a receive that nobody will collect, and puts its bytes back for the receives after it.
pub(crate) fn give_back(engine: &mut Engine, op: OperationId) {
    proto::stop_waiting(engine, op);
    let Place { connection: id, serial, .. } = engine.protocols.stream.places.get(op);
    let is_read =
        engine.connections.get(id).is_some_and(|it| it.serial == serial && !is_abandoned(it));
    let length = engine.operations[op].summary.length;
    if !is_read || !restore(engine, id, op, length) {
        return;
    }
    for op in mem::take(&mut state(engine, id).receives) {
        // A value that has been unpacked into cannot start again.
        let Operation { done, ref data, .. } = engine.operations[op];
        if done > 0 && (matches!(data, Data::Unpack(_)) || !restore(engine, id, op, done)) {
            receive::end(engine, op, Ok(()));
            continue;
        }
        engine.operations[op].done = 0;
        if !serve(engine, id, op) {
            state(engine, id).receives.push_back(op);
        }
    }
    watch::notify(engine, Subject::Unexpected, &Ok(()));
}

/// Makes a chunk of the first `length` bytes of a receive, and says whether there is one.
fn restore(engine: &mut Engine, id: ConnectionId, op: OperationId, length: usize) -> bool {
    let bytes = engine.operations[op].data.read_back(length);
    let Some(chunk) = bytes.filter(|bytes| !bytes.is_empty()) else { return false };
    let (offset, load) = (engine.protocols.stream.places.get(op).offset, chunk.capacity());
    let state = state(engine, id);
    let start = mem::take(&mut state.start);
    state.chunks.iter_mut().take(1).for_each(|first| drop(first.drain(..start)));
    state.returned.iter_mut().take(1).for_each(|first| *first += start as u64);
    let index = state.returned.partition_point(|&other| other < offset);
    state.returned.insert(index, offset);
    state.chunks.insert(index, chunk);
    engine.protocols.stream.readable.insert(id);
    engine.protocols.stream.arrivals.insert(id);
    flow::charge_returned_stream(engine, id, load);
    true
}

/// Gives the unread bytes to a receive that has none, and says whether that has ended it.
fn serve(engine: &mut Engine, id: ConnectionId, op: OperationId) -> bool {
    let Operation { work: Work::StreamReceive(receive), end, .. } = engine.operations[op] else {
        return false;
    };
    let place = next_place(engine, id, end);
    engine.protocols.stream.places.set(op, place);
    if !has_data(&engine.connections[id]) {
        return false;
    }
    let mut data = mem::replace(&mut engine.operations[op].data, Data::NONE);
    let done = receive::copy_out(engine, id, &mut data);
    (engine.operations[op].data, engine.operations[op].done) = (data, done);
    let is_satisfied = done == end || receive.may_end_at(done);
    if is_satisfied {
        receive::end(engine, op, Ok(()));
    }
    is_satisfied
}
