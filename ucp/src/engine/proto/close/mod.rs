//! The orderly end of a connection.
//!
//! A connection serves the endpoints of both sides, so it lasts until both have sent `BYE`. A side
//! that closes waits for its operations, flushes, sends `BYE`, and flushes again. The program may
//! exit after the close, and without the `BYE` its peer could not tell that from a crash.
//!
//! A side that has no endpoint closes by itself when the peer has, unless the program may still answer
//! on the stream. Unread bytes outlive the connection.
#![forbid(unsafe_code)]

#[cfg(test)]
mod tests;

use std::time::Duration;

use std::mem;

use crate::engine::connection::{
    Connection, ControlFrame, Disconnect, GRACE_PERIOD, State, StepResult,
};
use crate::engine::operation::{Data, Operation, Options, Posted, Summary, Upcall};
use crate::engine::proto::watch::{self, Subject};
use crate::engine::proto::{Work, eager, rma, rndv, stream};
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::wireup::WorkerTimer;
use crate::{Error, Result};

/// Whether a close waits for the program's sends to be matched.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ClosePolicy {
    #[default]
    AwaitAll,
    /// The connection lasts until the sends have been matched, or either worker ends.
    LeaveUnmatched,
}

#[derive(Default)]
pub(crate) struct ConnectionState {
    phase: Phase,
    policy: ClosePolicy,
    /// Whether the close has passed its time-out, and is in its grace period.
    is_overdue: bool,
}

/// How far this side is with its close.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Open,
    /// This close starts its first flush once the program's operations have ended.
    AwaitingOperations(OperationId),
    Flushing,
    /// This close sends `BYE` once the operations that were posted during its flush have ended.
    Flushed(OperationId),
    /// `BYE` has been queued, and may not have arrived.
    SendingBye,
    ByeDelivered,
}

/// The state of the operation that closes.
#[derive(Default)]
pub(crate) struct Close {
    /// Whether the first flush is over, and the operation only waits for `BYE` to arrive.
    has_flushed: bool,
    /// Whether the present flush has started.
    has_started: bool,
}

impl Close {
    /// Whether the close succeeds although its connection has ended. A peer that is gone needs no `BYE`.
    pub(super) fn survives(&self, disconnect: &Disconnect) -> bool {
        match self.has_flushed {
            true => disconnect.error != Error::CloseTimedOut,
            false => disconnect.lost_nothing,
        }
    }
}

/// Closes the program's own endpoint. With `has_time_limit`, `UCX_CLOSE_TIMEOUT` applies.
pub(crate) fn close(
    engine: &mut Engine,
    id: ConnectionId,
    policy: ClosePolicy,
    has_time_limit: bool,
    options: Options,
) -> Result<Posted> {
    let connection = &mut engine.connections[id];
    (connection.is_owned, connection.protocols.close.policy) = (false, policy);
    engine.upcalls.extend(connection.on_failure.take().map(Upcall::discard));
    match &connection.state {
        State::Ended { lost_nothing: true, .. } => return Ok(Posted::Done(Summary::default())),
        State::Ended { error, .. } => return Err(error.clone()),
        _ => {}
    }
    let op = begin(engine, id, Operation::new(Work::Close(Close::default()), Data::NONE));
    engine.dispatch(id);
    engine.purge_unless_progressing();
    let timeout = engine.context.0.settings.close_timeout;
    if has_time_limit && timeout != Duration::MAX && !engine.is_finished(op) {
        engine.start_timer(WorkerTimer::Close(engine.connections[id].control), timeout);
    }
    engine.posted(op, options)
}

pub(super) fn close_unowned(engine: &mut Engine, id: ConnectionId) {
    engine.connections[id].was_owned = true;
    engine.retire(id);
    begin(engine, id, Operation::internal(Work::Close(Close::default())));
}

/// Closes a handle that does not own the connection, or no longer does. That only flushes.
pub(crate) fn close_handle(
    engine: &mut Engine,
    id: ConnectionId,
    options: Options,
) -> Result<Posted> {
    let connection = &engine.connections[id];
    match connection.status() {
        Err(Error::Closed) if connection.peer_has_closed => Ok(Posted::Done(Summary::default())),
        _ => rma::flush(engine, id, options),
    }
}

pub(crate) fn drop_handle(engine: &mut Engine, id: ConnectionId) {
    engine.connections[id].handles -= 1;
    stream::discard_if_abandoned(engine, id);
    if engine.connections[id].peer_has_closed {
        engine.schedule(id);
    }
    engine.free_if_unused(id);
}

fn begin(engine: &mut Engine, id: ConnectionId, close: Operation) -> OperationId {
    let op = engine.add_operation(id, close);
    let connection = &mut engine.connections[id];
    (connection.is_closing, connection.protocols.close.phase) =
        (true, Phase::AwaitingOperations(op));
    stream::stop_sending(connection);
    engine.expect_end(id);
    op
}

/// The number of the program's operations that a close waits for.
pub(super) fn awaited_operations(connection: &Connection) -> usize {
    match connection.protocols.close.policy {
        ClosePolicy::AwaitAll => connection.user_operations,
        ClosePolicy::LeaveUnmatched => {
            connection.user_operations - rndv::unmatched_sends(connection)
        }
    }
}

/// Moves to the next phase if that is due, and says whether it did.
pub(super) fn on_idle(engine: &mut Engine, id: ConnectionId) -> bool {
    let connection = &mut engine.connections[id];
    match connection.protocols.close.phase {
        Phase::Open
            if connection.peer_has_closed
                && !connection.is_owned
                && !stream::is_in_use(connection) =>
        {
            begin(engine, id, Operation::internal(Work::Close(Close::default())));
        }
        Phase::AwaitingOperations(op) if awaited_operations(connection) == 0 => {
            connection.protocols.close.phase = Phase::Flushing;
            connection.lanes.iter_mut().for_each(|lane| lane.needs_flush = true);
            connection.posted.push_back(op);
        }
        Phase::Flushed(op) if awaited_operations(connection) == 0 => {
            connection.protocols.close.phase = Phase::SendingBye;
            connection.lanes[connection.message_lane].needs_flush = true;
            connection.posted.push_back(op);
            engine.send_control(id, ControlFrame::new(frame::BYE, 0, [0; 2]));
        }
        Phase::ByeDelivered
            if connection.peer_has_closed
                && connection.operations == 0
                && !eager::is_assembling(connection)
                && !rndv::has_waiting_rts(connection) =>
        {
            engine.set_failed(id, Error::Closed);
        }
        _ => return false,
    }
    true
}

/// Takes the next step of either of a close's two flushes.
pub(super) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> StepResult {
    if !mem::replace(&mut engine.operations[op].work.close().has_started, true) {
        rma::begin_flush(&mut engine.connections[id]);
    }
    rma::drain_lanes(engine, id, op)
}

/// One of a close's two flushes has ended. Says whether the close is complete.
pub(super) fn on_flushed(engine: &mut Engine, id: ConnectionId, op: OperationId) -> bool {
    rma::end_flush(engine, id, op);
    let (operation, state) =
        (&mut engine.operations[op], &mut engine.connections[id].protocols.close);
    if operation.work.close().has_flushed {
        state.phase = Phase::ByeDelivered;
        return true;
    }
    *operation.work.close() = Close { has_flushed: true, has_started: false };
    (operation.references, state.phase) = (1, Phase::Flushed(op));
    engine.schedule(id);
    false
}

pub(super) fn on_timer(engine: &mut Engine, id: ConnectionId) {
    let connection = &mut engine.connections[id];
    let (control, state) = (connection.control, &mut connection.protocols.close);
    match state.phase {
        Phase::ByeDelivered => {}
        _ if mem::replace(&mut state.is_overdue, true) => {
            engine.set_failed(id, Error::CloseTimedOut)
        }
        _ => engine.start_timer(WorkerTimer::Close(control), GRACE_PERIOD),
    }
}

pub(super) fn on_bye(engine: &mut Engine, id: ConnectionId) {
    let connection = &mut engine.connections[id];
    connection.peer_has_closed = true;
    // The news of the peer's exit takes another way, and may have overtaken the `BYE`.
    if let State::Draining(error) = &connection.state {
        connection.state = State::Draining(final_error(connection, error.clone()));
    }
    engine.retire(id);
    stream::end_receives_if_over(engine, id);
    engine.expect_end(id);
    watch::notify(engine, Subject::PeerClose(id), &Ok(()));
    if let Connection { ends_with_peer: true, is_closing: false, peer, .. } =
        &engine.connections[id]
    {
        engine.hang_up(id, Error::ConnectionLost(format!("{peer}: it closed its endpoint").into()));
    }
    engine.schedule(id);
}

/// The peer may exit once it has our `BYE`. Losing it then is an orderly end, unless the program
/// still waits for the end of the peer's stream.
pub(super) fn final_error(connection: &Connection, error: Error) -> Error {
    let has_sent_bye =
        matches!(connection.protocols.close.phase, Phase::SendingBye | Phase::ByeDelivered);
    let is_expected = has_sent_bye && (connection.peer_has_closed || connection.handles == 0);
    if is_expected && matches!(error, Error::ConnectionLost(_)) { Error::Closed } else { error }
}
