//! The notice that follows a put or a list.
//!
//! A transport that has notices of its own sends one with the last part of the put. Otherwise the
//! notice is a frame on the message lane. That cannot overtake stores to mapped memory, or puts that
//! went by message. After any other put it waits for a flush. A list's notice follows a fence.
#![forbid(unsafe_code)]

use uct::{Access, Envelope, Flags, Outcome};

use super::{Kind, flush, responder, state};
use crate::engine::connection::{Step, StepResult};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Completion, Delivery};
use crate::engine::{ConnectionId, Engine, OperationId};

/// Follows the last part of an access. If a notice is still to go, the operation becomes that
/// notice, and stays at the head of the queue.
pub(super) fn after_put(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    must_flush: bool,
) -> Step {
    let operation = &mut engine.operations[op];
    let has_failed = operation.error().is_some();
    let kind = &mut operation.work.remote_access().kind;
    let (Kind::Put { notice: Some(value) }, false) = (*kind, has_failed) else { return Step::Last };
    *kind = Kind::Notice(value);
    if must_flush {
        engine.connections[id].is_fenced = true;
        flush::honour_fence(engine, id);
    }
    Step::Partial
}

pub(super) fn advance(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    value: u32,
) -> StepResult {
    let operation = &mut engine.operations[op];
    // The put may have failed during the flush, or on its way to the GPU.
    if operation.error().is_some() {
        return Ok(Step::Last);
    }
    let access = operation.work.remote_access();
    let numbers = [access.key.region, operation.end as u64, value.into()];
    // An untracked frame could not join the put's data, which the transport may be holding.
    let flags = operation.flags & Flags::UNTRACKED;
    let envelope = Envelope { id: frame::NOTICE, word: access.address, flags };
    state(engine, id).add_unconfirmed();
    match engine.send_numbers(id, envelope, &numbers)? {
        Outcome::NoRoom => return Ok(Step::NoRoom),
        Outcome::Done => {}
        Outcome::Later => engine.await_completion(id, engine.connections[id].message_lane, op),
    }
    Ok(Step::Last)
}

/// Sends the notice of a list, unless a block has failed or the fence has come upon a refusal.
pub(crate) fn advance_list_notice(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    value: u32,
) -> StepResult {
    let has_failed = matches!(engine.operations[op].completion,
        Completion::Parent(list) if engine.operations[list].error().is_some());
    if has_failed || state(engine, id).unreported.is_some() {
        return Ok(Step::Last);
    }
    let envelope = Envelope { id: frame::LIST_NOTICE, word: value.into(), flags: Flags::UNTRACKED };
    let outcome = engine.send_numbers(id, envelope, &[])?;
    engine.mark_sent(id);
    Ok(if outcome == Outcome::NoRoom { Step::NoRoom } else { Step::Last })
}

/// Delivers the notice of a list, unless a put has been refused since the peer's last flush.
pub(crate) fn on_list_notice(
    engine: &mut Engine,
    id: ConnectionId,
    value: u64,
) -> Result<Option<Delivery>, Violation> {
    let value = value.try_into().map_err(|_| Violation("an oversized notice"))?;
    Ok((state(engine, id).refusal == 0).then_some(Delivery::Notice(id, value, None)))
}

/// Delivers a notice, unless the region would refuse its put now: it may then have refused a part.
pub(crate) fn on_notice(
    engine: &mut Engine,
    id: ConnectionId,
    address: u64,
    [region, length, value]: [u64; 3],
) -> Result<Option<Delivery>, Violation> {
    let value = value.try_into().map_err(|_| Violation("an oversized notice"))?;
    let length = usize::try_from(length).unwrap_or(usize::MAX);
    if let Err(error) = responder::locate(engine, id, region, address, length, Access::WRITE) {
        responder::refuse_put(engine, id, &error);
        return Ok(None);
    }
    Ok(Some(Delivery::Notice(id, value, Some(length))))
}
