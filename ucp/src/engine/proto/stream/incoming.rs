//! Storing the bytes of a stream as they arrive.
//!
//! The *carrier* is the connection on which the bytes come, and the *reader* is the one whose
//! receives get them. They differ only for a worker's endpoint to itself, which has two connections
//! and reads what it writes.

use std::hint::cold_path;
use std::mem;

use uct::{Buffer, Message};

use super::{MAX_FRAME, StreamReceive, is_abandoned, receive, state};
use crate::Features;
use crate::engine::connection::ControlFrame;
use crate::engine::operation::{Completion, Data, Delivery, Operation, Summary};
use crate::engine::proto::watch::{self, Subject};
use crate::engine::proto::{Destination, Work, flow};
use crate::engine::{ConnectionId, Engine, OperationId, frame};

/// The chunks for small arrivals double up to this size, so that each holds many.
const SHARED_CHUNK: usize = 64 << 10;

/// Takes a whole frame. If that is just what a receive with a callback waits for, the receive ends
/// here, and the callback is returned.
#[inline(always)]
pub(crate) fn on_whole_frame(
    engine: &mut Engine,
    carrier: ConnectionId,
    bytes: &[u8],
) -> Option<Delivery> {
    let connection = &mut engine.connections[carrier];
    if let Some(&op) = connection.protocols.stream.receives.front()
        && let Some(&mut Operation {
            work: Work::StreamReceive(receive),
            data: Data::Contiguous { pointer, length },
            completion: Completion::Callback(callback),
            done: 0,
            ..
        }) = engine.operations.get_mut(op)
        && !bytes.is_empty()
        && (bytes.len() == length || bytes.len() < length && receive == StreamReceive::ANY)
        && connection.origin.near_end.is_none()
        && !connection.is_closing
        && engine.upcalls.is_empty()
    {
        connection.protocols.stream.receives.pop_front();
        connection.protocols.stream.is_used = true;
        connection.operations -= 1;
        engine.operations.forget(op);
        // SAFETY: The receive's buffer is writable until its callback runs.
        unsafe { uct::copy(bytes.as_ptr(), pointer, bytes.len()) };
        return Some(Delivery::Received(callback, Summary { word: 0, length: bytes.len() }));
    }
    cold_path();
    store_whole_frame(engine, carrier, bytes);
    None
}

#[inline(never)]
fn store_whole_frame(engine: &mut Engine, carrier: ConnectionId, bytes: &[u8]) {
    store(engine, carrier, bytes, 0);
    end_partial_receive(engine, carrier);
}

/// Counts a frame that has not taken the fast path, and returns its destination.
pub(crate) fn on_frame(
    engine: &mut Engine,
    carrier: ConnectionId,
    message: Message<'_>,
) -> Destination {
    engine.connections[carrier].stats.stream.count(message.payload.len() + message.remaining);
    Destination::Stream
}

/// Gives `bytes` to the receives that wait, and keeps the rest. `coming` more are known to follow.
pub(crate) fn store(engine: &mut Engine, carrier: ConnectionId, mut bytes: &[u8], coming: usize) {
    let Some(id) = reader(engine, carrier) else {
        return refuse(engine, carrier);
    };
    state(engine, id).is_used = true;
    while !bytes.is_empty()
        && let Some(&op) = state(engine, id).receives.front()
    {
        let operation = &mut engine.operations[op];
        let count = (operation.end - operation.done).min(bytes.len());
        operation.data.write(operation.done, &bytes[..count]);
        bytes = &bytes[count..];
        advance_receive(engine, id, op, count);
    }
    if !bytes.is_empty()
        && let Err(error) = keep(engine, carrier, id, bytes, coming)
    {
        engine.set_failed(carrier, error.into());
    }
}

/// Tells the peer that nobody reads its stream, unless it has been told.
pub(super) fn refuse(engine: &mut Engine, carrier: ConnectionId) {
    if !mem::replace(&mut state(engine, carrier).has_refused, true) {
        engine.send_control(carrier, ControlFrame::new(frame::STOP_SENDING, 0, [0; 2]));
    }
}

/// Reads up to `most` bytes from `lane` straight into a receive's buffer or the last chunk, if
/// either has room, and returns the count.
pub(crate) fn read(
    engine: &mut Engine,
    carrier: ConnectionId,
    lane: usize,
    most: usize,
) -> Option<ucs::Result<usize>> {
    let id = reader(engine, carrier)?;
    if let Some(&op) = state(engine, id).receives.front() {
        let Operation { data, done, .. } = &engine.operations[op];
        let room = data.segment(*done, most).filter(|it| it.length > 0 && data.suits_in_place())?;
        // SAFETY: The receive's buffer is writable until the receive ends.
        let count = unsafe { engine.read_body(carrier, lane, room) };
        return Some(count.inspect(|&count| advance_receive(engine, id, op, count)));
    }
    let room = state(engine, id).chunks.back_mut()?.spare_capacity_mut();
    let room = Buffer::new(room.as_mut_ptr().cast(), room.len().min(most));
    (room.length > 0).then(|| {
        // SAFETY: The room is the unused part of a chunk.
        let count = unsafe { engine.read_body(carrier, lane, room) }?;
        if count > 0 {
            engine.protocols.stream.arrivals.insert(id);
        }
        let chunk = state(engine, id).chunks.back_mut().expect("the chunk has just been read into");
        // SAFETY: The transport has written that many bytes.
        unsafe { chunk.set_len(chunk.len() + count) };
        Ok(count)
    })
}

/// Nothing more has arrived for now. Ends the first receive if it has some bytes and may end there.
pub(crate) fn end_partial_receive(engine: &mut Engine, carrier: ConnectionId) {
    let Some(id) = reader(engine, carrier) else { return };
    let may_end = |op: &mut OperationId| {
        let Operation { work, done, .. } = &engine.operations[*op];
        matches!(*work, Work::StreamReceive(receive) if *done > 0 && receive.may_end_at(*done))
    };
    if let Some(op) = engine.connections[id].protocols.stream.receives.pop_front_if(may_end) {
        receive::end(engine, op, Ok(()));
    }
}

/// The reader of what comes on `carrier`, unless nobody will ever read that.
fn reader(engine: &Engine, carrier: ConnectionId) -> Option<ConnectionId> {
    let id = engine.near_end(carrier)?;
    let is_read =
        engine.features.contains(Features::STREAM) && !is_abandoned(&engine.connections[id]);
    is_read.then_some(id)
}

/// Appends bytes that no receive waits for to the chunks of the reader `id`.
fn keep(
    engine: &mut Engine,
    carrier: ConnectionId,
    id: ConnectionId,
    bytes: &[u8],
    coming: usize,
) -> ucs::Result<()> {
    engine.protocols.stream.arrivals.insert(id);
    let state = &mut engine.connections[id].protocols.stream;
    let last_size = match state.chunks.back_mut() {
        Some(last) if bytes.len() <= last.capacity() - last.len() => {
            last.extend_from_slice(bytes);
            return Ok(());
        }
        last => last.map_or(0, |last| last.capacity()),
    };
    let expected = (bytes.len() + coming).min(MAX_FRAME).max(bytes.len());
    let mut chunk = engine.buffers.take(expected.max(SHARED_CHUNK.min(2 * last_size)))?;
    chunk.extend_from_slice(bytes);
    let load = chunk.capacity();
    state.chunks.push_back(chunk);
    engine.protocols.stream.readable.insert(id);
    flow::charge_stream(engine, carrier, id, load);
    watch::notify(engine, Subject::Unexpected, &Ok(()));
    Ok(())
}

/// Records that the first receive has been given `count` more bytes.
fn advance_receive(engine: &mut Engine, id: ConnectionId, op: OperationId, count: usize) {
    let operation = &mut engine.operations[op];
    operation.done += count;
    if operation.done == operation.end {
        state(engine, id).receives.pop_front();
        receive::end(engine, op, Ok(()));
    }
}
