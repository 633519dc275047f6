//! The messages of receives that the program has dropped, which go to the next receive.
//!
//! A message that is whole is copied back into the unexpected queue, at the place that its arrival gives
//! it. One that is still arriving goes on into the dropped buffer, and has a placeholder there. A receive
//! that matches the placeholder is its *heir*, and gets the message once that is whole.
#![forbid(unsafe_code)]

use std::any::Any;
use std::{mem, ptr};

use ucs::Status;

use super::queues::MessageIndex;
use super::unexpected::{self, Bytes, Contents};
use super::{fill, repost, take_receive};
use crate::Error;
use crate::engine::operation::{Completion, Data, Summary, Upcall};
use crate::engine::proto::watch::{self, Subject};
use crate::engine::proto::{self, Work};
use crate::engine::{Engine, OperationId};

/// A dropped receive whose message is still arriving.
pub(super) struct Returned {
    /// The value that owns the receive's buffer.
    owner: Box<dyn Any>,
    claim: Claim,
}

#[derive(Clone, Copy)]
enum Claim {
    None,
    Placeholder(MessageIndex),
    Heir(OperationId),
}

/// Takes over a receive that nobody will collect. Returns the `owner` of its buffer if that is free.
pub(crate) fn give_back(
    engine: &mut Engine,
    op: OperationId,
    owner: Box<dyn Any>,
) -> Option<Box<dyn Any>> {
    proto::stop_waiting(engine, op);
    if engine.operations[op].is_finished() {
        pass_on(engine, op, Claim::None);
        engine.operations.delete(op);
        return Some(owner);
    }
    engine.protocols.tag.returned.insert(op, Returned { owner, claim: Claim::None });
    engine.operations[op].completion = Completion::Returned;
    offer(engine, op);
    None
}

/// Moves what a receive has got so far into a buffer of ours, and gives the receive back. Says whether it did.
pub(crate) fn withdraw_buffer(engine: &mut Engine, op: OperationId) -> bool {
    let operation = &mut engine.operations[op];
    let length = operation.end.min(operation.data.len());
    let Some(mut copy) = operation.data.read_back(length) else { return false };
    operation.data = ptr::slice_from_raw_parts_mut(copy.as_mut_ptr(), length).into();
    give_back(engine, op, Box::new(copy));
    true
}

/// Finds the arriving message of `dropped` an heir, or else a place in the unexpected queue.
fn offer(engine: &mut Engine, dropped: OperationId) {
    let Summary { word: tag, length } = engine.operations[dropped].summary;
    match take_receive(engine, tag) {
        Some(heir) => inherit(engine, heir, dropped),
        None => {
            let (bytes, arrival) = (Bytes::placeholder(dropped, length), arrival(engine, dropped));
            let index = unexpected::restore(engine, tag, bytes, Contents::Arriving, arrival);
            set_claim(engine, dropped, Claim::Placeholder(index));
        }
    }
}

/// Makes the receive `heir`, which is in no queue, wait for the message of `dropped`.
pub(super) fn inherit(engine: &mut Engine, heir: OperationId, dropped: OperationId) {
    let Work::TagReceive(posting) = engine.operations[heir].work else { return };
    engine.operations[heir].work = Work::Heir(posting, dropped);
    engine.operations[heir].summary = engine.operations[dropped].summary;
    set_claim(engine, dropped, Claim::Heir(heir));
}

pub(crate) fn cancel_heir(engine: &mut Engine, heir: OperationId, dropped: OperationId) {
    engine.fail(heir, Error::Cancelled);
    offer(engine, dropped);
}

/// The sender has cancelled the message of `op`. If that has an heir, the heir waits for another.
pub(super) fn on_cancelled(engine: &mut Engine, op: OperationId) {
    if let Some(&Returned { claim: Claim::Heir(heir), .. }) = engine.protocols.tag.returned.get(&op)
        && let Work::Heir(posting, _) = engine.operations[heir].work
    {
        set_claim(engine, op, Claim::None);
        repost(engine, heir, posting);
    }
}

pub(crate) fn on_returned(engine: &mut Engine, op: OperationId) {
    let Some(Returned { owner, claim }) = engine.protocols.tag.returned.remove(&op) else { return };
    pass_on(engine, op, claim);
    engine.upcalls.push_back(Upcall::Drop(owner));
}

/// Passes on the outcome of a dropped receive that has finished.
fn pass_on(engine: &mut Engine, op: OperationId, claim: Claim) {
    let (arrival, operation) = (arrival(engine, op), &mut engine.operations[op]);
    let Summary { word: tag, length } = operation.summary;
    let mut data = mem::replace(&mut operation.data, Data::NONE);
    let result = operation.take_result();
    let bytes = result.as_ref().ok().and_then(|_| data.read_back(length));
    let never_came = result.err().filter(|error| {
        !matches!(error.status(), Status::Truncated) && *error != Error::CallbackPanicked
    });
    if let Claim::Placeholder(index) = claim {
        unexpected::discard(engine, index);
    }
    let heir = match claim {
        Claim::Heir(heir) => Some(heir),
        _ if never_came.is_some() => None,
        _ => take_receive(engine, tag),
    };
    if let Some(heir) = heir {
        engine.protocols.tag.arrivals.set(heir, arrival);
        engine.operations[heir].summary = Summary { word: tag, length };
        match bytes {
            Some(bytes) => fill(engine, heir, tag, &bytes),
            None => engine.fail(heir, never_came.unwrap_or_else(spoilt)),
        }
        return;
    }
    match bytes {
        Some(bytes) => {
            _ = unexpected::restore(engine, tag, Bytes::Pooled(bytes), Contents::Data, arrival)
        }
        None if never_came.is_some() => {}
        None => {
            _ = unexpected::restore(
                engine,
                tag,
                Bytes::placeholder(op, length),
                Contents::Spoilt,
                arrival,
            )
        }
    }
    // A message that was behind the placeholder may be the first now.
    watch::notify(engine, Subject::Unexpected, &Ok(()));
}

/// The error in place of a message that cannot be given back.
pub(super) fn spoilt() -> Error {
    ucs::error!(Truncated, "a receive that was dropped has cut this message short").into()
}

fn arrival(engine: &Engine, op: OperationId) -> u64 {
    engine.protocols.tag.arrivals.get(op)
}

fn set_claim(engine: &mut Engine, dropped: OperationId, claim: Claim) {
    engine.protocols.tag.returned.entry(dropped).and_modify(|it| it.claim = claim);
}
