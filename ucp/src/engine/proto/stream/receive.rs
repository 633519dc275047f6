//! The program's receives on a stream.

use std::mem;
use std::num::NonZeroUsize;

use super::{end_of_stream, has_data, is_abandoned, returned, state};
use crate::engine::connection::remove_from;
use crate::engine::operation::{Callback, Data, Operation, Options, Posted, Summary, Token};
use crate::engine::proto::{Work, flow};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::{Address, Error, Features, Result};

/// When a receive may end before its buffer is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamReceive {
    /// The receive may end at any multiple of this many bytes.
    unit: usize,
}

impl StreamReceive {
    /// A receive that takes whatever is there. With no buffer, it waits for there to be something.
    pub(super) const ANY: Self = Self { unit: 1 };
    const ALL: Self = Self { unit: usize::MAX };

    #[inline(always)]
    pub(crate) fn new(wait_all: bool) -> Self {
        if wait_all { Self::ALL } else { Self::ANY }
    }

    /// A receive that takes no part of an element of `size` bytes, unless the stream ends there.
    pub(crate) fn elements(size: NonZeroUsize) -> Self {
        Self { unit: size.get() }
    }

    pub(super) fn may_end_at(self, count: usize) -> bool {
        count.is_multiple_of(self.unit)
    }
}

/// Posts a receive that must wait, or does nothing.
///
/// # Safety
/// The buffer must stay writable until the receive ends.
#[inline(always)]
pub(crate) unsafe fn try_post(
    engine: &mut Engine,
    id: ConnectionId,
    buffer: *mut [u8],
    receive: StreamReceive,
    callback: Option<Callback>,
) -> Option<Token> {
    let connection = engine.connections.get_mut(id)?;
    let must_wait = connection.is_open() && !connection.peer_has_closed && !buffer.is_empty();
    if !engine.features.contains(Features::STREAM) || !must_wait || has_data(connection) {
        return None;
    }
    let op = engine.operations.try_insert_with(
        #[inline(always)]
        || {
            let mut operation =
                Operation::with_callback(Work::StreamReceive(receive), buffer.into(), callback);
            operation.connection = Some(id);
            operation
        },
    )?;
    connection.protocols.stream.receives.push_back(op);
    connection.operations += 1;
    Some(Token(op))
}

/// # Safety
/// The data must stay writable until the receive ends.
#[inline]
pub(crate) unsafe fn receive(
    engine: &mut Engine,
    id: ConnectionId,
    mut data: Data,
    receive: StreamReceive,
    options: Options,
) -> Result<Posted> {
    engine.require(Features::STREAM)?;
    let (had_data, place) =
        (has_data(&engine.connections[id]), returned::next_place(engine, id, data.len()));
    let length = if had_data { copy_out(engine, id, &mut data) } else { 0 };
    let is_satisfied = match receive {
        StreamReceive::ALL => length == data.len(),
        _ => had_data && (length == data.len() || receive.may_end_at(length)),
    };
    match end_of_stream(&engine.connections[id]) {
        Some(Err(error)) if !is_satisfied && length == 0 => Err(error),
        None if !is_satisfied => {
            if length == 0 {
                engine.admit()?;
            }
            let operation =
                Operation::with_callback(Work::StreamReceive(receive), data, options.callback);
            let op = engine.add_operation(id, operation);
            engine.operations[op].done = length;
            engine.protocols.stream.places.set(op, place);
            state(engine, id).receives.push_back(op);
            Ok(Posted::Pending(Token(op)))
        }
        _ if options.is_returnable && length > 0 => {
            let operation = Operation::new(Work::StreamReceive(receive), data);
            let op = engine.operations.insert(operation);
            engine.operations[op].done = length;
            engine.protocols.stream.places.set(op, place);
            end(engine, op, Ok(()));
            Ok(Posted::Pending(Token(op)))
        }
        _ => data.settle().map(|()| Posted::Done(Summary { word: 0, length })),
    }
}

/// Copies out bytes that are here already. Returns `None` if a receive would have to wait.
pub(crate) fn try_receive(
    engine: &mut Engine,
    id: ConnectionId,
    buffer: &mut [u8],
) -> Result<Option<usize>> {
    engine.require(Features::STREAM)?;
    if has_data(&engine.connections[id]) {
        return Ok(Some(copy_out(engine, id, &mut (&raw mut *buffer).into())));
    }
    Ok(end_of_stream(&engine.connections[id]).transpose()?.map(|()| 0))
}

/// Takes the oldest chunk, or returns an empty one at the end of the stream.
pub(crate) fn take_chunk(engine: &mut Engine, id: ConnectionId) -> Result<Option<Vec<u8>>> {
    engine.require(Features::STREAM)?;
    let start = state(engine, id).start;
    let Some(mut chunk) = pop_chunk(engine, id) else {
        return Ok(end_of_stream(&engine.connections[id]).transpose()?.map(|()| Vec::new()));
    };
    chunk.drain(..start);
    Ok(Some(chunk))
}

/// The connections whose streams have unread bytes.
pub(crate) fn ready(engine: &mut Engine) -> Result<Vec<ConnectionId>> {
    engine.require(Features::STREAM)?;
    let (readable, mut ready) = (&mut engine.protocols.stream.readable, Vec::new());
    while let Some(id) = readable.pop() {
        ready.extend(engine.connections.get(id).is_some_and(has_data).then_some(id));
    }
    ready.iter().for_each(|&id| readable.insert(id));
    Ok(ready)
}

/// The serial number of the next connection that has unread bytes, of which some are new since it was last returned.
pub(crate) fn next_arrival(engine: &mut Engine) -> Result<Option<u64>> {
    engine.require(Features::STREAM)?;
    let mut arrivals = std::iter::from_fn(|| engine.protocols.stream.arrivals.pop());
    Ok(arrivals
        .find_map(|id| engine.connections.get(id).filter(|it| has_data(it)))
        .map(|it| it.serial))
}

/// Has [`next_arrival`] return the connection of a new endpoint, if that has unread bytes.
pub(crate) fn list_if_unread(engine: &mut Engine, id: ConnectionId) {
    if engine.connections.get(id).is_some_and(has_data) {
        engine.protocols.stream.arrivals.insert(id);
    }
}

/// A connection that `peer` made, wrote to and closed before the program made its endpoint.
pub(crate) fn find_unread(engine: &mut Engine, peer: &Address) -> Option<ConnectionId> {
    let of_peer = (peer.worker_id(), 0, 0)..=(peer.worker_id(), u64::MAX, 0);
    let mut orphans =
        engine.protocols.stream.orphans.extract_if(of_peer, |_| true).map(|(.., id)| id);
    orphans.find(|&id| !engine.connections[id].was_owned && has_data(&engine.connections[id]))
}

/// Cancels a receive. If that has bytes already, it succeeds with those, so that none is lost.
pub(crate) fn cancel_receive(engine: &mut Engine, op: OperationId) {
    if let Some(id) = engine.operations[op].connection {
        remove_from(&mut state(engine, id).receives, op);
        end(engine, op, Err(Error::Cancelled));
    }
}

/// Frees the stream if nobody is left to read it.
pub(crate) fn discard_if_abandoned(engine: &mut Engine, id: ConnectionId) {
    if is_abandoned(&engine.connections[id]) {
        end_all(engine, id, &Err(Error::Cancelled));
        while pop_chunk(engine, id).is_some() {}
        // A peer that has no endpoint keeps the connection for as long as we might read an answer.
        if engine.features.contains(Features::STREAM) && engine.connections[id].status().is_ok() {
            super::incoming::refuse(engine, id);
            engine.dispatch(id);
        }
    }
}

/// Ends the receives that wait, if nothing more can come.
pub(crate) fn end_receives_if_over(engine: &mut Engine, id: ConnectionId) {
    let connection = &engine.connections[id];
    if !connection.was_owned && has_data(connection) && end_of_stream(connection).is_some() {
        let key = super::orphan_key(engine, id);
        engine.protocols.stream.orphans.insert(key);
    }
    match end_of_stream(&engine.connections[id]) {
        Some(Err(Error::Closed)) => end_all(engine, id, &Err(Error::Cancelled)),
        Some(result) => end_all(engine, id, &result),
        None => {}
    }
}

fn end_all(engine: &mut Engine, id: ConnectionId, otherwise: &Result<()>) {
    for op in mem::take(&mut state(engine, id).receives) {
        end(engine, op, otherwise.clone());
    }
}

/// Ends a receive with the bytes that it has or, if there are none, with `otherwise`.
pub(super) fn end(engine: &mut Engine, op: OperationId, otherwise: Result<()>) {
    let operation = &mut engine.operations[op];
    operation.summary.length = operation.done;
    if let (0, Err(error)) = (operation.done, otherwise) {
        operation.set_error(error);
    }
    engine.finish(op);
}

/// Copies as many unread bytes as `data` takes, and returns the count.
pub(super) fn copy_out(engine: &mut Engine, id: ConnectionId, data: &mut Data) -> usize {
    let mut done = 0;
    while done < data.len()
        && let state = state(engine, id)
        && let Some(chunk) = state.chunks.front()
    {
        let count = (chunk.len() - state.start).min(data.len() - done);
        data.write(done, &chunk[state.start..][..count]);
        (done, state.start) = (done + count, state.start + count);
        if state.start == chunk.len() {
            pop_chunk(engine, id).into_iter().for_each(|chunk| engine.buffers.give(chunk));
        }
    }
    done
}

fn pop_chunk(engine: &mut Engine, id: ConnectionId) -> Option<Vec<u8>> {
    let chunk = state(engine, id).chunks.pop_front()?;
    state(engine, id).start = 0;
    state(engine, id).returned.pop_front();
    flow::discharge_stream(engine, id, chunk.capacity());
    Some(chunk)
}
