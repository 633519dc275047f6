//! What the holder of an operation's token can do: collect it, wait for it, cancel it or detach it.
//!
//! A token may name a receive that is still in the [posted ring](tag), so each function here first
//! looks there.
#![forbid(unsafe_code)]

use std::any::Any;
use std::task::Waker;

use crate::engine::operation::{Completion, Summary, Upcall};
use crate::engine::proto::tag::{self, RingStatus};
use crate::engine::proto::{self, Work, listener, rndv, stream};
use crate::engine::{Engine, OperationId};
use crate::{Error, Features, Result};

/// Whether the operation has ended.
#[inline]
pub(crate) fn has_ended(engine: &Engine, op: OperationId) -> bool {
    tag::has_ended_in_ring(engine, op)
        .unwrap_or_else(|| engine.is_finished(tag::resolve(engine, op)))
}

/// Takes the result of an operation that has ended, which frees its token.
#[inline(always)]
pub(crate) fn collect(engine: &mut Engine, op: OperationId) -> Option<Result<Summary>> {
    match tag::try_complete(engine, op) {
        RingStatus::Collected(summary) => Some(Ok(summary)),
        RingStatus::Waiting => None,
        RingStatus::Unknown => engine.take_result(tag::resolve(engine, op)),
    }
}

/// Has `waker` woken at the end of a pending operation.
pub(crate) fn wake_at_end(engine: &mut Engine, op: OperationId, waker: &Waker) {
    let op = tag::materialize(engine, op);
    match &mut engine.operations[op].completion {
        Completion::Waker(earlier) => earlier.clone_from(waker),
        completion => *completion = Completion::Waker(waker.clone()),
    }
}

/// Undoes every [`wake_at_end`], and takes the wake-ups that are due.
#[cfg(feature = "tokio")]
pub(crate) fn take_wakers(engine: &mut Engine) -> Vec<Waker> {
    let all = operations(engine).into_iter();
    let mut wakers: Vec<_> = all.filter_map(|op| engine.operations[op].take_waker()).collect();
    for upcall in std::mem::take(&mut engine.upcalls) {
        match upcall {
            Upcall::Wake(waker) => wakers.push(waker),
            other => engine.upcalls.push_back(other),
        }
    }
    wakers
}

/// Lets an operation go on with nobody to be told of its end, which then drops `buffer`.
pub(crate) fn detach(engine: &mut Engine, op: OperationId, buffer: Option<Box<dyn Any>>) {
    let op = tag::materialize(engine, op);
    if engine.take_result(op).is_none()
        && let Some(operation) = engine.operations.get_mut(op)
    {
        operation.completion = Completion::Detached(buffer);
    } else {
        engine.upcalls.extend(buffer.map(Upcall::Drop));
    }
}

/// What dropping a request does to an operation that has not been collected.
#[derive(Clone, Copy)]
pub(crate) enum OnDrop {
    Detach,
    Cancel,
    ReturnMessage,
    ReturnBytes,
}

/// Takes over an operation whose request has been dropped. `buffer` is dropped once it is not in use.
pub(crate) fn abandon(
    engine: &mut Engine,
    op: OperationId,
    buffer: Box<dyn Any>,
    action: OnDrop,
) -> Option<Box<dyn Any>> {
    let op = tag::materialize(engine, op);
    if !engine.operations.contains(op) {
        return Some(buffer);
    }
    engine.operations[op]
        .take_waker()
        .into_iter()
        .for_each(|waker| engine.upcalls.push_back(Upcall::Drop(Box::new(waker))));
    match action {
        OnDrop::Detach => proto::stop_waiting(engine, op),
        OnDrop::Cancel => proto::cancel(engine, op),
        OnDrop::ReturnMessage => return tag::give_back(engine, op, buffer),
        OnDrop::ReturnBytes => stream::give_back(engine, op),
    }
    if engine.take_result(op).is_some() {
        return Some(buffer);
    }
    detach(engine, op, Some(buffer));
    None
}

/// Sets whether `buffer` is that of a blocking call with a deadline.
pub(crate) fn set_withdrawable(engine: &mut Engine, buffer: *const [u8], is_withdrawable: bool) {
    let range = buffer.addr()..buffer.addr() + buffer.len();
    if is_withdrawable {
        engine.withdrawable.push(range);
    } else if let Some(index) = engine.withdrawable.iter().position(|other| *other == range) {
        // Other threads may be sending the same bytes.
        engine.withdrawable.swap_remove(index);
    }
}

/// Detaches a pending receive or get from its buffer, if that is possible now, and says whether it did.
pub(crate) fn withdraw_buffer(engine: &mut Engine, op: OperationId) -> bool {
    let op = tag::materialize(engine, op);
    engine.operations.contains(op) && proto::withdraw_buffer(engine, op)
}

/// Detaches a send or a put that has begun, and has it go on from a copy of its withdrawable data. Says
/// whether it did. A transport's own put is left to end, for which it needs nothing of the peer's process.
pub(crate) fn withdraw_source(engine: &mut Engine, op: OperationId) -> bool {
    let operation = &mut engine.operations[op];
    if operation.is_native {
        return false;
    }
    let Some(mut copy) = operation.data.read_back(operation.data.len()) else { return false };
    operation.data = (&raw mut copy[..]).into();
    operation.completion = Completion::Detached(Some(Box::new(copy)));
    true
}

/// Ends an operation as cancelled, if it has had no effect yet. Any other operation goes on.
pub(crate) fn cancel(engine: &mut Engine, op: OperationId) {
    let op = tag::materialize(engine, op);
    if engine.operations.contains(op) {
        proto::cancel(engine, op);
    }
}

/// Cancels an operation, unless the peer's program would then have seen a part of it.
pub(crate) fn cancel_unseen(engine: &mut Engine, op: OperationId) {
    let work = engine.operations.get(tag::resolve(engine, op)).map(|it| &it.work);
    if !matches!(work, Some(Work::RndvSend(send)) if send.has_run_handler()) {
        cancel(engine, op);
    }
}

/// Where an operation's buffer is, if that is on a GPU.
pub(crate) fn place(engine: &mut Engine, op: OperationId) -> Option<uct_cuda::Place> {
    let op = tag::materialize(engine, op);
    engine.operations.get(op)?.data.place()
}

/// Cancels an operation that only waits for what a peer may do. Any other operation goes on.
pub(crate) fn stop_waiting(engine: &mut Engine, op: OperationId) {
    let op = tag::materialize(engine, op);
    if engine.operations.contains(op) {
        proto::stop_waiting(engine, op);
    }
}

/// Cancels and detaches a tagged receive that has matched nothing, and says whether it did.
pub(crate) fn withdraw_receive(engine: &mut Engine, op: OperationId) -> bool {
    let op = tag::materialize(engine, op);
    let work = engine.operations.get(op).map(|operation| &operation.work);
    let (is_unmatched, is_matched) =
        (matches!(work, Some(Work::TagReceive(_))), matches!(work, Some(Work::RndvReceive(_))));
    if is_unmatched {
        detach(engine, op, None);
    }
    if is_unmatched || is_matched {
        proto::stop_waiting(engine, op);
    }
    is_unmatched
}

/// Ends and detaches an operation now, by aborting its connection if there is no other way.
pub(crate) fn force(engine: &mut Engine, op: OperationId) {
    let op = tag::materialize(engine, op);
    cancel(engine, op);
    if let Some(id) = engine.operations.get(op).and_then(|operation| operation.connection) {
        engine.abort(id);
    }
    rndv::await_draining(engine, |draining| draining == op);
    detach(engine, op, None);
}

/// Ends every connection and every operation, for a worker that is dropped.
pub(crate) fn shut_down(engine: &mut Engine) {
    (engine.is_shut_down, engine.features) = (true, Features::empty());
    for id in engine.connections.iter().map(|(id, _)| id).collect::<Vec<_>>() {
        engine.set_failed(id, Error::Closed);
    }
    tag::materialize_all(engine);
    operations(engine).into_iter().for_each(|op| stop_waiting(engine, op));
    listener::reject_all(engine);
    engine.upcalls.extend(engine.timers.discard());
    engine.purge_unless_progressing();
}

fn operations(engine: &Engine) -> Vec<OperationId> {
    engine.operations.iter().map(|(op, _)| op).collect()
}
