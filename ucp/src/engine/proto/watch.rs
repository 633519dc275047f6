//! Operations that move no data, and only wait for something to happen.
#![forbid(unsafe_code)]

use std::collections::HashMap;

use crate::engine::connection::State;
use crate::engine::operation::{Data, Operation, Options, Posted, Summary, Token};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::wireup::ListenerId;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct WorkerState {
    watchers: HashMap<Subject, Vec<OperationId>>,
}

/// What an operation waits for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    /// The connection comes up, or ends.
    Connected(ConnectionId),
    /// The peer closes its endpoint, or the connection ends.
    PeerClose(ConnectionId),
    /// A client arrives at a listener.
    Client(ListenerId),
    /// A tagged message or stream data arrives, and finds no receive.
    Unexpected,
    /// The program drops a trigger. A trigger knows its operation, so that is in no list.
    Trigger,
}

impl Subject {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Connected(_) => "wait for the connection",
            Self::PeerClose(_) => "wait for the peer's close",
            Self::Client(_) => "wait for a client",
            Self::Unexpected => "wait for any message",
            Self::Trigger => "wait for a trigger",
        }
    }
}

/// Posts an operation that ends at the next [`notify`] for `subject`.
pub(crate) fn post(engine: &mut Engine, subject: Subject, options: Options) -> Posted {
    let operation = Operation::with_callback(Work::Watch(subject), Data::NONE, options.callback);
    let op = engine.operations.insert(operation);
    engine.protocols.watch.watchers.entry(subject).or_default().push(op);
    Posted::Pending(Token(op))
}

pub(crate) fn connected(engine: &mut Engine, id: ConnectionId) -> Result<Posted> {
    engine.poll_wireup();
    match engine.connections[id].state {
        State::Connecting => Ok(post(engine, Subject::Connected(id), Options::new())),
        _ => engine.status(id).map(|()| Posted::Done(Summary::default())),
    }
}

pub(crate) fn peer_close(
    engine: &mut Engine,
    id: ConnectionId,
    options: Options,
) -> Result<Posted> {
    let connection = &engine.connections[id];
    match &connection.state {
        _ if connection.peer_has_closed => Ok(Posted::Done(Summary::default())),
        State::Ended { error, .. } => Err(error.clone()),
        _ => Ok(post(engine, Subject::PeerClose(id), options)),
    }
}

/// Posts an operation that ends at [`pull_trigger`].
pub(crate) fn trigger(engine: &mut Engine) -> Result<OperationId> {
    engine.live_wireup()?;
    Ok(engine.operations.insert(Operation::new(Work::Watch(Subject::Trigger), Data::NONE)))
}

pub(crate) fn pull_trigger(engine: &mut Engine, op: OperationId) {
    if !engine.is_finished(op) {
        engine.release(op);
    }
}

/// Ends the operations that wait for `subject`.
#[inline]
pub(super) fn notify(engine: &mut Engine, subject: Subject, result: &Result<()>) {
    let watchers = &mut engine.protocols.watch.watchers;
    if watchers.is_empty() {
        return;
    }
    for op in watchers.remove(&subject).unwrap_or_default() {
        match result {
            Ok(()) => engine.release(op),
            Err(error) => engine.fail(op, error.clone()),
        }
    }
}

pub(super) fn cancel(engine: &mut Engine, op: OperationId, subject: Subject) {
    let all = &mut engine.protocols.watch.watchers;
    let watchers = all.entry(subject).or_default();
    watchers.retain(|&other| other != op);
    if watchers.is_empty() {
        all.remove(&subject);
    }
    engine.fail(op, Error::Cancelled);
}
