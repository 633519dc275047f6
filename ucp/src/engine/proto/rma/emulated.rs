//! Accesses that go by message, as their initiator sees them. The peer's
//! [`responder`](super::responder) carries them out.
#![forbid(unsafe_code)]

use std::sync::Arc;

use ucs::Status;
use uct::{Atomic, Envelope, Flags, Message, Outcome};

use super::{Kind, RemoteAccess, state};
use crate::engine::connection::{Fragment, LaneError, Step, StepResult};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{
    Completion, Data, Delivery, Operation, Options, Posted, Summary, Token,
};
use crate::engine::proto::{Destination, Work};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::memory::UnpackedKey;
use crate::select::Protocol;
use crate::{Error, Result};

/// Sends the next frame of an access. A put's data is sent `in_place`, or copied.
pub(super) fn advance(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    in_place: bool,
) -> StepResult {
    let operation = &mut engine.operations[op];
    let &mut RemoteAccess { ref key, address, kind, fetches, .. } = operation.work.remote_access();
    let region = key.region;
    let (frame, numbers) = match kind {
        Kind::Put { notice } => {
            // The data waits for its notice, so that the two share a system call.
            let is_followed = notice.is_some() && !operation.flags.contains(Flags::UNTRACKED);
            operation.flags |= if is_followed { Flags::MORE } else { Flags::empty() };
            let word = address.wrapping_add(operation.done as u64);
            let put = Fragment::new(engine.connections[id].message_lane, frame::PUT, word);
            state(engine, id).add_unconfirmed();
            return engine.send_fragment(
                id,
                op,
                Fragment { numbers: &[region], in_place, is_awaited: false, ..put },
            );
        }
        Kind::Get => (frame::GET, [region, operation.end as u64, 0, 0]),
        Kind::Atomic(atomic) => {
            let [kind, value, compare] = frame::encode_atomic(&atomic, fetches);
            (frame::ATOMIC, [region, kind, value, compare])
        }
        Kind::Notice(_) => return Ok(Step::Last),
    };
    if fetches {
        return send_request(engine, id, op, frame, address, &numbers);
    }
    state(engine, id).add_unconfirmed();
    let outcome = engine.send_numbers(id, untracked(frame, address), &numbers)?;
    Ok(if outcome == Outcome::NoRoom { Step::NoRoom } else { Step::Last })
}

/// Sends an atomic operation at once, or returns `None` and does nothing. Only a fetch becomes an
/// [`Operation`].
#[inline(always)]
pub(super) fn try_send_atomic(
    engine: &mut Engine,
    id: ConnectionId,
    (atomic, fetches): (Atomic, bool),
    (key, address): (&Arc<UnpackedKey>, u64),
    options: Options,
) -> Option<Posted> {
    let [kind, value, compare] = frame::encode_atomic(&atomic, fetches);
    if super::is_at_reply_limit(&engine.connections[id])
        || !engine.try_send_numbers(
            id,
            (frame::ATOMIC, address),
            [key.region, kind, value, compare],
        )
    {
        return None;
    }
    engine.connections[id].stats.sent[Protocol::EmulatedCopy as usize].count(0);
    engine.mark_unflushed(id);
    if !fetches {
        state(engine, id).add_unconfirmed();
        return Some(Posted::Done(Summary::default()));
    }
    let (key, kind) = (Arc::clone(key), Kind::Atomic(atomic));
    let work = Work::RemoteAccess(RemoteAccess { key, address, kind, fetches, by_message: false });
    let mut operation = Operation::with_callback(work, Data::NONE, options.callback);
    operation.is_user = true;
    let op = engine.add_operation(id, operation);
    super::on_posted(engine, id, op);
    let state = state(engine, id);
    state.awaiting_reply.push(op);
    state.confirming = Some(op);
    Some(Posted::Pending(Token(op)))
}

/// Sends a put of `bytes` as one frame and says so, or does nothing.
pub(super) fn try_put(
    engine: &mut Engine,
    id: ConnectionId,
    bytes: &[u8],
    region: u64,
    address: u64,
) -> Result<bool> {
    let sent =
        engine.send_packed(id, untracked(frame::PUT, address), 8 + bytes.len(), |_, room| {
            frame::write(&[region], room).copy_from_slice(bytes);
        });
    match sent {
        Ok(Outcome::NoRoom) => return Ok(false),
        Ok(_) => {
            state(engine, id).add_unconfirmed();
            engine.connections[id].stats.sent[Protocol::EmulatedCopy as usize].count(bytes.len());
        }
        Err(LaneError { lane, error }) => engine.on_lane_error(id, lane, &error),
    }
    engine.mark_unflushed(id);
    engine.status(id).map(|()| true)
}

/// Sends a frame, and makes the operation wait for the peer's reply.
pub(super) fn send_request(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    frame: u8,
    word: u64,
    numbers: &[u64],
) -> StepResult {
    if super::is_at_reply_limit(&engine.connections[id]) {
        return Ok(Step::Blocked);
    }
    // The gets of a burst share a system call, as sends do.
    let flags = if frame == frame::GET { engine.operations[op].flags } else { Flags::UNTRACKED };
    match engine.send_numbers(id, Envelope { id: frame, word, flags }, numbers)? {
        Outcome::NoRoom => return Ok(Step::NoRoom),
        Outcome::Later => engine.await_completion(id, engine.connections[id].message_lane, op),
        Outcome::Done => {}
    }
    let state = state(engine, id);
    state.awaiting_reply.push(op);
    match frame {
        frame::ATOMIC => state.confirming = Some(op),
        _ => state.last_unordered = state.awaiting_reply.awaited(),
    }
    engine.operations[op].references += 1;
    Ok(Step::Last)
}

/// Has the reply to a get that only waits for that dropped, and says whether `op` is such a get.
pub(crate) fn withdraw_buffer(engine: &mut Engine, op: OperationId) -> bool {
    let operation = &engine.operations[op];
    let Some(id) = operation.connection.filter(|_| !operation.is_on_loan()) else { return false };
    let is_requested = state(engine, id).awaiting_reply.iter().any(|other| other == op);
    if is_requested {
        let operation = &mut engine.operations[op];
        (operation.data, operation.completion) = (Data::NONE, Completion::Detached(None));
    }
    is_requested
}

fn untracked(id: u8, word: u64) -> Envelope {
    Envelope { id, word, flags: Flags::UNTRACKED }
}

/// Returns the destination of the bytes of a reply, which is for the oldest request.
pub(crate) fn on_reply(
    engine: &mut Engine,
    id: ConnectionId,
    reply: Message<'_>,
) -> Result<Destination, Violation> {
    let op = state(engine, id).awaiting_reply.front().ok_or(Violation("a reply to nothing"))?;
    let operation = &mut engine.operations[op];
    let kind =
        if let Work::RemoteAccess(access) = &operation.work { Some(access.kind) } else { None };
    match (reply.word, kind) {
        (0, Some(Kind::Get)) => {
            if reply.payload.len() + reply.remaining > operation.end.saturating_sub(operation.done)
            {
                return Err(Violation("more data than a get asked for"));
            }
            return Ok(Destination::Operation { op, offset: operation.done });
        }
        (0, Some(Kind::Atomic(_))) => {
            let ([word], refusal) = frame::split(reply.payload)?;
            operation.summary.word = word;
            state(engine, id).has_unconfirmed &=
                !refusal.is_empty() || state(engine, id).confirming != Some(op);
        }
        (0, _) => {}
        (code, _) => {
            let status = Status::from_code(code as i32);
            let refusal = ucs::Error::new(status, format!("the peer refused an access: {status}"));
            operation.set_error(Error::from_access(refusal));
        }
    }
    on_filled(engine, id, op);
    Ok(Destination::Nowhere)
}

/// The fast path of a reply: ends a fetch whose callback can run now, and returns that with the word.
#[inline(always)]
pub(crate) fn try_end_fetch(
    engine: &mut Engine,
    id: ConnectionId,
    reply: Message<'_>,
) -> Option<Delivery> {
    let state = &mut engine.connections[id].protocols.rma;
    let (op, word) = (state.awaiting_reply.front()?, reply.payload.try_into().ok()?);
    let Operation {
        work: Work::RemoteAccess(RemoteAccess { kind: Kind::Atomic(_), .. }),
        completion: Completion::Callback(callback),
        references: 1,
        ..
    } = engine.operations[op]
    else {
        return None;
    };
    if reply.word != 0 || !engine.upcalls.is_empty() {
        return None;
    }
    state.has_unconfirmed &= state.confirming != Some(op);
    end_oldest(engine, id, |engine| {
        engine.unbind(op);
        engine.operations.delete(op);
    });
    Some(Delivery::Received(callback, Summary { word: u64::from_le_bytes(word), length: 0 }))
}

/// Ends the oldest request, which has all of its reply.
pub(crate) fn on_filled(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    if state(engine, id).awaiting_reply.front() == Some(op) {
        end_oldest(engine, id, |engine| engine.release(op));
    }
}

/// Has `end` finish the oldest request, and then releases the flushes that only waited for that.
#[inline(always)]
fn end_oldest(engine: &mut Engine, id: ConnectionId, end: impl FnOnce(&mut Engine)) {
    if super::is_at_reply_limit(&engine.connections[id]) {
        engine.schedule(id);
    }
    state(engine, id).awaiting_reply.pop(&mut 1);
    end(engine);
    while let Some(flush) = state(engine, id).awaiting_reply.pop(&mut 0) {
        engine.release(flush);
    }
    // A fence has nothing left to order once the peer has confirmed everything.
    let connection = &mut engine.connections[id];
    if connection.is_fenced && super::is_settled(connection) {
        connection.is_fenced = false;
        connection.update_limits();
    }
}
