//! Sending on a stream. A send that fits one frame takes the fast path of eager messages.
#![forbid(unsafe_code)]

use super::MAX_FRAME;
use crate::engine::connection::{Connection, Fragment, MessageHeader, Step, StepResult};
use crate::engine::proto::flow::{self, Throttle};
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::select::Protocol;
use crate::{Error, Features, Result};

/// The long frames that may wait for room in a socket. A throttle cannot hold those back.
const MAX_QUEUED: usize = 4;

/// Sends a few bytes and says so, or does nothing.
#[inline(always)]
pub(crate) fn try_send_short(engine: &mut Engine, id: ConnectionId, bytes: &[u8]) -> bool {
    engine.features.contains(Features::STREAM)
        && engine.connections.get(id).is_some_and(|it| !it.protocols.stream.is_send_closed)
        && engine.try_send_short(id, frame::STREAM, 0, bytes)
}

/// The header with which an eager send becomes a part of the stream.
#[inline(always)]
pub(crate) fn header(engine: &Engine, id: ConnectionId) -> Result<MessageHeader<'static>> {
    #[cold]
    fn refusal(Connection { is_closing, peer, .. }: &Connection) -> Error {
        match is_closing {
            true => Error::Closed,
            false => ucs::error!(ConnectionReset, "{peer} no longer reads the stream").into(),
        }
    }
    engine.require(Features::STREAM)?;
    let connection = &engine.connections[id];
    if connection.protocols.stream.is_send_closed {
        return Err(refusal(connection));
    }
    Ok(MessageHeader { id: frame::STREAM, word: 0, bytes: &[] })
}

/// Makes later sends fail.
pub(crate) fn stop_sending(connection: &mut Connection) {
    connection.protocols.stream.is_send_closed = true;
}

/// Sends the next frame of the stream send at the head of the queue.
pub(crate) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> StepResult {
    if flow::throttle(&engine.connections[id]).contains(Throttle::STREAM) {
        return Ok(engine.park(id));
    }
    if let Some(step) = flow::hold_back(engine, id) {
        return Ok(step);
    }
    let (lane, done) = (engine.connections[id].message_lane, engine.operations[op].done);
    let in_place = engine.suits_zero_copy(id, lane, op);
    let (connection, left) = (&engine.connections[id], engine.operations[op].end - done);
    if connection.lanes[lane].in_flight.len() >= MAX_QUEUED
        && left >= MAX_FRAME / 4
        && connection.config().lanes[lane].attributes.has(uct::Features::SOCKET)
    {
        return Ok(Step::NoRoom);
    }
    let fragment = Fragment::new(lane, frame::STREAM, 0);
    let step = engine.send_fragment(
        id,
        op,
        Fragment { in_place, most: MAX_FRAME, is_awaited: done > 0, ..fragment },
    )?;
    engine.spend_send_budget(engine.operations[op].done - done);
    engine.mark_sent(id);
    if step == Step::Last {
        let protocol = match done {
            _ if in_place => Protocol::ZeroCopy,
            0 => Protocol::Copied,
            _ => Protocol::Fragmented,
        };
        engine.count_sent(id, op, protocol);
    }
    Ok(step)
}
