//! The variant in which the sender sends the data in frames, once an RTR has asked for it.
#![forbid(unsafe_code)]

use uct::{Flags, Message};

use super::receive::{self, RndvReceive, Stage};
use super::send::{self, RndvSend};
use super::{put, rails, state};
use crate::engine::connection::{ControlFrame, Step, StepResult};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::Operation;
use crate::engine::proto::{Destination, Work};
use crate::engine::{ConnectionId, Engine, OperationId};

/// Asks the sender for as much of the data as the receive has room for.
pub(super) fn send_rtr(engine: &mut Engine, id: ConnectionId, op: OperationId, send: u64) {
    *receive::stage(engine, op) = Stage::Am { send, is_writable: false };
    let length = engine.operations[op].end as u64;
    engine.send_control(id, ControlFrame::new(frame::RTR, send, [op.to_bits(), length]));
}

pub(crate) fn on_rtr(
    engine: &mut Engine,
    id: ConnectionId,
    send: u64,
    ([receive, length], offer): ([u64; 2], &[u8]),
) -> Result<(), Violation> {
    let Some(op) = send::find_unmatched(engine, id, send) else { return Ok(()) };
    let operation = &mut engine.operations[op];
    if length > operation.data.len() as u64 {
        return Err(Violation("an RTR for more data than the RTS has"));
    }
    operation.work = Work::RndvSend(RndvSend(send::Stage::Sending { receive }));
    (operation.done, operation.end, operation.flags) = (0, length as usize, Flags::empty());
    let state = state(engine, id);
    (state.unmatched_sends, state.matched_sends) =
        (state.unmatched_sends - 1, state.matched_sends + 1);
    put::accept(engine, id, op, offer);
    engine.mark_unflushed(id);
    engine.enqueue_transfer(id, op);
    Ok(())
}

/// Sends the next frame of a matched send's data.
pub(crate) fn advance_send(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    send: RndvSend,
) -> StepResult {
    let send::Stage::Sending { receive } = send.0 else { return Ok(Step::Blocked) };
    if let Some(step) = put::advance(engine, id, op) {
        return step;
    }
    let step = rails::send_stripe(engine, id, op, receive)?;
    state(engine, id).matched_sends -= usize::from(step == Step::Last);
    engine.mark_sent(id);
    Ok(step)
}

/// Returns the destination and the first bytes of a frame of data.
pub(crate) fn on_data<'a>(
    engine: &mut Engine,
    id: ConnectionId,
    message: Message<'a>,
) -> Result<(Destination, &'a [u8]), Violation> {
    let ([offset], bytes) = frame::split(message.payload)?;
    let (offset, count) = (offset as usize, bytes.len() + message.remaining);
    let is_awaited = |operation: &Operation| {
        matches!(operation.work, Work::RndvReceive(RndvReceive { stage: Stage::Am { .. }, .. }))
            && operation.connection == Some(id)
            && operation.end.checked_sub(offset).is_some_and(|room| count <= room)
    };
    let op = OperationId::from_bits(message.word)
        .filter(|&op| engine.operations.get(op).is_some_and(is_awaited))
        .ok_or(Violation("data that was not asked for"))?;
    // A receive ends by its count of bytes, so any byte that came twice would leave a hole.
    let connection = &engine.connections[id];
    let is_new = match connection.lanes.iter().filter(|it| it.carries_messages).count() {
        1 if connection.redundancy.is_none() => offset == engine.operations[op].done,
        _ => state(engine, id).stripes.entry(op).or_default().add(offset..offset + count),
    };
    is_new
        .then_some((Destination::Operation { op, offset }, bytes))
        .ok_or(Violation("data out of place"))
}

/// Ends a receive whose last byte has arrived. The sender needs no ATS, since it has sent them all.
pub(crate) fn on_filled(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    let &mut Stage::Am { send, .. } = receive::stage(engine, op) else { return };
    *receive::stage(engine, op) = Stage::Acknowledging;
    state(engine, id).waiting.remove(&send);
    state(engine, id).stripes.remove(&op);
    engine.operations[op].check_received();
    engine.release(op);
}
