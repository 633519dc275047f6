//! Flush and fence.
//!
//! A flush takes its turn in the queue, and then waits for whatever went before it: the transports'
//! completions, and the peer's reply that it has acted on the puts that went by message. Puts are
//! acknowledged only then or by a fetch's reply, never one by one. Eager messages, and the data of a
//! matched rendezvous, must have reached the peer's kernel, ring or adapter. A flush never waits for a match.
//!
//! Frames on one lane keep their order. So a fence between accesses that go by message costs
//! nothing, and it becomes a flush, a *barrier*, only where the accesses take different ways.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::atomic::{self, Ordering};

use uct::Outcome;

use super::{emulated, state};
use crate::engine::connection::{Connection, State, Step, StepResult};
use crate::engine::operation::{Completion, Data, Operation, Options, Posted, Summary};
use crate::engine::proto::{Work, rndv};
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Flush {
    purpose: Purpose,
    has_started: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// The program has asked for the flush.
    Request,
    /// A fence has yet to find out whether it needs a barrier.
    Fence,
    /// The operations behind the flush wait for it.
    Barrier,
}

impl Flush {
    /// The program's flush, before it has started.
    pub(super) const REQUEST: Self = Self { purpose: Purpose::Request, has_started: false };
    const FENCE: Self = Self { purpose: Purpose::Fence, has_started: false };
    const BARRIER: Self = Self { purpose: Purpose::Barrier, has_started: false };

    pub(crate) fn has_started(&self) -> bool {
        self.has_started
    }

    pub(crate) fn describe(&self) -> &'static str {
        if self.purpose == Purpose::Request { "flush" } else { "fence" }
    }
}

/// Whether a flush would have any operation to wait for, or any loss to report.
fn has_work(connection: &Connection) -> bool {
    let state = &connection.protocols.rma;
    match connection.state {
        State::Connecting => connection.is_owned || connection.user_operations > 0,
        State::Draining(Error::Closed) | State::Failed(Error::Closed) if !connection.is_owned => {
            false
        }
        State::Ended { lost_nothing, .. } => !lost_nothing && connection.is_owned,
        _ => {
            connection.user_operations + state.flushes > 0
                || state.has_unconfirmed
                || state.unreported.is_some()
                || state.failures.has_uncovered()
                || connection.lanes.iter().any(|lane| lane.needs_flush)
        }
    }
}

pub(crate) fn flush(engine: &mut Engine, id: ConnectionId, options: Options) -> Result<Posted> {
    // Direct accesses need no more than this.
    atomic::fence(Ordering::SeqCst);
    engine.poll_wireup();
    flush_without_fence(engine, id, options)
}

fn flush_without_fence(engine: &mut Engine, id: ConnectionId, options: Options) -> Result<Posted> {
    let connection = &engine.connections[id];
    if connection.is_open() && !has_work(connection) && !connection.has_sent {
        return Ok(Posted::Done(Summary::default()));
    }
    let flush =
        engine.check_post(id, Operation::new(Work::Flush(Flush::REQUEST), Data::NONE), options)?;
    let op = engine.enqueue(id, flush);
    posted(engine, op, options)
}

/// The result of the call that made a flush. The flush may have completed batched accesses, and its
/// callback then comes after theirs.
fn posted(engine: &mut Engine, op: OperationId, options: Options) -> Result<Posted> {
    match engine.upcalls.is_empty() {
        true => engine.posted(op, options),
        false => engine.posted_for_progress(op, options),
    }
}

/// Flushes the connections that have been used since the last time, so idle ones cost nothing.
pub(crate) fn flush_worker(engine: &mut Engine, options: Options) -> Result<Posted> {
    engine.live_wireup()?;
    atomic::fence(Ordering::SeqCst);
    engine.poll_wireup();
    // A lone connection needs no operation to join its flush with others.
    if engine.connections.unflushed.len() <= 1 && engine.upcalls.is_empty() {
        let Some(id) = engine.connections.unflushed.pop() else {
            return Ok(Posted::Done(Summary::default()));
        };
        if let Some(connection) = engine.connections.get_mut(id).filter(|it| it.is_open()) {
            connection.is_unflushed = false;
            return flush_without_fence(engine, id, options)
                .inspect_err(|_| engine.mark_unflushed(id));
        }
        engine.connections.unflushed.insert(id);
    }
    let join = engine.operations.insert(Operation::new(Work::Join, Data::NONE));
    for _ in 0..engine.connections.unflushed.len() {
        let id = engine.connections.unflushed.pop();
        let Some((id, connection)) = id.and_then(|id| Some((id, engine.connections.get_mut(id)?)))
        else {
            continue;
        };
        connection.is_unflushed = false;
        let (has_work, has_sent) = (has_work(connection), connection.has_sent);
        match connection.status() {
            Ok(()) if !has_work && !has_sent => {}
            Err(error)
                if !has_work
                    && (!has_sent || error == Error::Closed || engine.has_all_arrived(id)) => {}
            Err(error) => engine.operations[join].set_error(error),
            Ok(()) => {
                engine.operations[join].references += 1;
                let mut flush = Operation::new(Work::Flush(Flush::REQUEST), Data::NONE);
                flush.completion = Completion::Parent(join);
                engine.enqueue(id, flush);
            }
        }
    }
    engine.release(join);
    posted(engine, join, options)
}

pub(crate) fn fence(engine: &mut Engine, id: ConnectionId) -> Result<()> {
    atomic::fence(Ordering::SeqCst);
    order(engine, id)
}

fn order(engine: &mut Engine, id: ConnectionId) -> Result<()> {
    engine.status(id)?;
    let connection = &mut engine.connections[id];
    if has_work(connection) && !(connection.is_caught_up() && fence_without_barrier(connection)) {
        engine.enqueue(id, Operation::internal(Work::Flush(Flush::FENCE)));
    }
    Ok(())
}

/// Takes a fence whose turn it is, unless that needs a barrier, and says whether it did.
fn fence_without_barrier(connection: &mut Connection) -> bool {
    let state = &connection.protocols.rma;
    let has_native =
        connection.lanes.iter().any(|lane| lane.needs_flush) || connection.has_gpu_copies();
    if has_native || state.flushes > 0 || state.awaiting_reply.ended() < state.last_unordered {
        return false;
    }
    if !super::is_settled(connection) && !mem::replace(&mut connection.is_fenced, true) {
        connection.update_limits();
    }
    true
}

/// Fences the connections that have been used since the last time.
pub(crate) fn fence_worker(engine: &mut Engine) {
    atomic::fence(Ordering::SeqCst);
    for _ in 0..engine.connections.unfenced.len() {
        let Some(id) = engine.connections.unfenced.pop() else { break };
        // The flag keeps the fence's own operation from listing the connection again.
        let Some(connection) = engine.connections.get_mut(id) else { continue };
        connection.is_unflushed = true;
        // A connection that has failed has nothing left to order.
        let _ = order(engine, id);
        engine.connections[id].is_unflushed = false;
    }
}

/// Comes before an access that does not go by message. If a fence calls for a barrier, this puts
/// one at the head of the queue, and says so.
pub(super) fn honour_fence(engine: &mut Engine, id: ConnectionId) -> bool {
    if !mem::take(&mut engine.connections[id].is_fenced) {
        return false;
    }
    let op = engine.add_operation(id, barrier());
    engine.connections[id].posted.push_front(op);
    engine.schedule(id);
    true
}

/// A flush for which the operations behind it wait.
pub(super) fn barrier() -> Operation {
    let mut barrier = Operation::internal(Work::Flush(Flush::BARRIER));
    barrier.is_user = true;
    barrier
}

/// Takes the next step of the flush or the fence at the head of the queue.
pub(crate) fn advance_flush(engine: &mut Engine, id: ConnectionId, op: OperationId) -> StepResult {
    let (flush, connection) = (engine.operations[op].work.flush(), &mut engine.connections[id]);
    let state = &connection.protocols.rma;
    match *flush {
        Flush::FENCE => {
            if fence_without_barrier(connection) {
                return Ok(Step::Last);
            }
            *flush = Flush::BARRIER;
            return Ok(Step::Partial);
        }
        Flush::REQUEST if !connection.parked.is_empty() => return Ok(engine.park(id)),
        Flush::REQUEST if rndv::has_data_to_send(connection) => return Ok(Step::Blocked),
        Flush::REQUEST if mem::take(&mut connection.has_sent) => {
            // The peer's reply to a `FLUSH` confirms the message lane, so that need not be asked.
            let confirmed = state.has_unconfirmed.then_some(connection.message_lane);
            for (index, lane) in connection.lanes.iter_mut().enumerate() {
                lane.needs_flush |= lane.carries_messages && Some(index) != confirmed;
            }
        }
        _ => {}
    }
    let is_barrier = flush.purpose == Purpose::Barrier;
    if !mem::replace(&mut flush.has_started, true) {
        begin_flush(connection);
    }
    let step = drain_lanes(engine, id, op)?;
    engine.connections[id].awaits_barrier = is_barrier && step == Step::Last;
    Ok(step)
}

/// Counts a flush as started. [`drain_lanes`] and [`end_flush`] must follow.
pub(crate) fn begin_flush(connection: &mut Connection) {
    connection.protocols.rma.flushes += 1;
}

/// Makes `op` wait for everything that has been sent. This may take several steps, each of which
/// goes on where the last had no room.
pub(crate) fn drain_lanes(engine: &mut Engine, id: ConnectionId, op: OperationId) -> StepResult {
    if state(engine, id).has_unconfirmed {
        match emulated::send_request(engine, id, op, frame::FLUSH, 0, &[])? {
            Step::Last => state(engine, id).has_unconfirmed = false,
            stuck => return Ok(stuck),
        }
    }
    for index in 0..engine.connections[id].lanes.len() {
        let Connection { lanes, redundancy, .. } = &engine.connections[id];
        if lanes[index].needs_flush || redundancy.as_ref().is_some_and(|it| it.has_loans(index)) {
            if engine.flush_lane(id, index, op)? == Outcome::NoRoom {
                return Ok(Step::NoRoom);
            }
            engine.connections[id].lanes[index].needs_flush = false;
        }
    }
    let connection = &mut engine.connections[id];
    let in_flight = connection.lanes.iter_mut().map(|lane| &mut lane.in_flight);
    let copies = connection.gpu.as_mut().map(|gpu| &mut gpu.in_flight);
    let waitlists = in_flight.chain(copies).chain([&mut connection.protocols.rma.awaiting_reply]);
    engine.operations[op].references += waitlists.map(|it| u32::from(it.follow(op))).sum::<u32>();
    Ok(Step::Last)
}

/// Counts a flush as complete, and gives it any refusal that a barrier has kept.
pub(crate) fn end_flush(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    state(engine, id).flushes -= 1;
    if let Some(error) = state(engine, id).unreported.take() {
        engine.operations[op].set_error(error);
    }
}

/// A flush or a fence has lost its last reference.
pub(crate) fn on_flushed(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    let flush = *engine.operations[op].work.flush();
    if !flush.has_started {
        return;
    }
    end_flush(engine, id, op);
    if flush.purpose == Purpose::Barrier {
        state(engine, id).unreported = engine.operations[op].take_result().err();
        engine.connections[id].awaits_barrier = false;
        engine.schedule(id);
    }
}
