//! The protocols, and the one table that leads to them.
//!
//! | Protocol | Job |
//! |---|---|
//! | [`failover`] | Changing to other lanes, with nothing lost or doubled |
//! | [`close`] | The orderly end of a connection |
//! | [`stream`] | Ordered bytes with no boundaries |
//! | [`eager`] | Sending tagged and active messages, and reassembling their fragments |
//! | [`am`] | Handing active messages to the program |
//! | [`tag`] | Tag matching: posted receives, and the unexpected queue |
//! | [`rma`] | Put, get, atomics, flush and fence |
//! | [`rndv`] | Rendezvous: the RTS, and the ways to move the data after a match |
//! | [`help`] | Having the peer copy a share of a large put or get |
//! | [`flow`] | Flow control |
//! | [`listener`], [`watch`] | Waiting clients, and operations that only wait for an event |
//!
//! A protocol may call those below it in this list. Its state is private to its folder, and is kept
//! in three places: [`WorkerState`], [`ConnectionState`], and the [`Work`] of each operation.
//!
//! The functions of this file are the table. Each is a static `match` that lower layers call when a
//! frame arrives, a queue can move or a connection ends.

pub(crate) mod am;
mod body;
pub(crate) mod close;
pub(crate) mod eager;
mod failover;
pub(crate) mod flow;
mod help;
pub(crate) mod listener;
pub(crate) mod rma;
pub(crate) mod rndv;
pub(crate) mod stream;
pub(crate) mod tag;
pub(crate) mod watch;

use std::time::Duration;

use uct::Message;

pub(crate) use self::body::{Bodies, Destination, read_bodies};
pub(crate) use self::failover::next_replayed;
use self::watch::Subject;
use crate::engine::connection::{Connection, Disconnect, Step, StepResult};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Delivery, Operation, Posting};
use crate::engine::{ConnectionId, Engine, OperationId, stats};
use crate::wireup::{ListenerId, SocketId, Switch, WaitingClient, WorkerTimer};
use crate::{Address, Awaited, Context, Error};

/// What each protocol keeps for a worker.
pub(crate) struct WorkerState {
    tag: tag::WorkerState,
    flow: flow::WorkerState,
    eager: eager::WorkerState,
    rndv: rndv::WorkerState,
    rma: rma::WorkerState,
    stream: stream::WorkerState,
    listener: listener::WorkerState,
    watch: watch::WorkerState,
    failover: failover::WorkerState,
    pub bodies: Bodies,
}

impl WorkerState {
    pub(crate) fn new(context: &Context) -> Self {
        let (eager, rndv, rma, stream, listener, watch, failover, bodies) = Default::default();
        let (tag, flow) = (tag::WorkerState::new(), flow::WorkerState::new(context));
        Self { tag, flow, eager, rndv, rma, stream, listener, watch, failover, bodies }
    }
}

/// What each protocol keeps for a connection.
#[derive(Default)]
pub(crate) struct ConnectionState {
    stream: stream::ConnectionState,
    flow: flow::ConnectionState,
    eager: eager::ConnectionState,
    rndv: rndv::ConnectionState,
    rma: rma::ConnectionState,
    help: help::ConnectionState,
    close: close::ConnectionState,
    failover: failover::ConnectionState,
}

/// What an operation is doing, with the state that its protocol keeps for that.
pub(crate) enum Work {
    /// A tagged or active message, or the RTS of one, is being sent.
    EagerSend(eager::EagerSend),
    /// A tagged receive has matched nothing yet.
    TagReceive(Posting),
    /// A tagged receive has matched an eager message, whose fragments are arriving.
    EagerReceive,
    /// A tagged receive has matched the message that is still arriving for this dropped one.
    Heir(Posting, OperationId),
    RndvSend(rndv::RndvSend),
    RndvReceive(rndv::RndvReceive),
    StreamSend,
    StreamReceive(stream::StreamReceive),
    /// A put, a get or an atomic operation of ours.
    RemoteAccess(rma::RemoteAccess),
    /// A list of blocks, each of which holds a reference to it.
    List,
    /// The notice at the end of a list, with its value.
    ListNotice(u32),
    /// The answer to a peer's get, fetch or flush.
    Reply(rma::Reply),
    Flush(rma::Flush),
    Close(close::Close),
    Watch(Subject),
    /// The accesses that a change of this connection's lanes has to repeat, and who waits for them.
    Recovery(ConnectionId, Box<[OperationId]>),
    /// Nothing is left to do but to wait for the operation's references to be released.
    Join,
    /// The operation waits for its result to be collected.
    Finished,
}

/// Gives each protocol the state of an operation that the table has handed to it.
macro_rules! states {
    ($($name:ident: $variant:ident($state:ty),)*) => {
        impl Work {$(
            #[inline]
            fn $name(&mut self) -> &mut $state {
                match self {
                    Self::$variant(state) => state,
                    _ => unreachable!(concat!("the operation is a ", stringify!($variant))),
                }
            }
        )*}
    };
}

states! {
    eager_send: EagerSend(eager::EagerSend),
    rndv_receive: RndvReceive(rndv::RndvReceive),
    remote_access: RemoteAccess(rma::RemoteAccess),
    reply: Reply(rma::Reply),
    flush: Flush(rma::Flush),
    close: Close(close::Close),
}

impl Work {
    #[inline]
    pub(crate) fn is_receive(&self) -> bool {
        use Work::{EagerReceive, Heir, RndvReceive, StreamReceive, TagReceive};
        matches!(self, TagReceive(_) | EagerReceive | Heir(..) | RndvReceive(_) | StreamReceive(_))
    }

    /// The bytes that are sent before the operation's data.
    #[inline]
    pub(crate) fn header(&self) -> &[u8] {
        if let Self::EagerSend(send) = self { send.header() } else { &[] }
    }

    /// Takes the buffer of those bytes, for reuse.
    #[inline]
    pub(crate) fn take_header(&mut self) -> Option<Vec<u8>> {
        if let Self::EagerSend(send) = self { Some(send.take_header()) } else { None }
    }
}

/// Hands a frame that has arrived on `lane` to its protocol.
pub(crate) fn on_frame(
    engine: &mut Engine,
    id: ConnectionId,
    lane: usize,
    message: Message<'_>,
) -> Result<Option<Delivery>, Violation> {
    let Message { word, payload, remaining, .. } = message;
    let (destination, bytes) = match message.id {
        ..frame::FIRST if remaining == 0 => {
            return eager::on_message(engine, id, message.id, word, payload);
        }
        ..=frame::MIDDLE => eager::on_fragment(engine, id, message)?,
        frame::RNDV_DATA => rndv::on_data(engine, id, message)?,
        frame::PUT => rma::on_put(engine, id, message)?,
        frame::REPLY => (rma::on_reply(engine, id, message)?, payload),
        frame::STREAM => (stream::on_frame(engine, id, message), payload),
        _ if remaining > 0 => return Err(Violation("an oversized frame")),
        frame::NOTICE => return rma::on_notice(engine, id, word, frame::split(payload)?.0),
        frame::LIST_NOTICE => return rma::on_list_notice(engine, id, word),
        _ => return on_control_frame(engine, id, message).map(|()| None),
    };
    body::begin(engine, id, lane, destination, bytes, remaining)
}

fn on_control_frame(
    engine: &mut Engine,
    id: ConnectionId,
    Message { id: kind, word, payload, .. }: Message<'_>,
) -> Result<(), Violation> {
    match kind {
        frame::RTR => rndv::on_rtr(engine, id, word, frame::split(payload)?)?,
        frame::WRITTEN => rndv::on_written(engine, id, word)?,
        frame::ATS => rndv::on_ats(engine, id, word, frame::split(payload)?.0),
        frame::RTS_CANCEL => tag::on_rts_cancel(engine, id, word, frame::split(payload)?.0),
        frame::RECALL => rndv::on_recall(engine, id, word)?,
        frame::RECALL_DATA => tag::on_recall_data(engine, id, word, payload),
        frame::COPY_REQUEST => rndv::on_copy_request(engine, id, word, frame::split(payload)?.0),
        frame::COPY_DONE => rndv::on_copy_done(engine, id, word),
        frame::GET => rma::on_get(engine, id, word, frame::split(payload)?.0)?,
        frame::ATOMIC => rma::on_atomic(engine, id, word, frame::split(payload)?.0)?,
        frame::FLUSH => rma::on_flush(engine, id)?,
        frame::POLL => rma::on_poll(engine, id, word),
        frame::HELP => help::on_help(engine, id, word, frame::split(payload)?.0),
        frame::HELPED => help::on_helped(engine, id, word),
        frame::THROTTLE => flow::on_throttle(engine, id, word),
        frame::STOP_SENDING => {
            stream::stop_sending(&mut engine.connections[id]);
            engine.schedule(id);
        }
        frame::BYE => close::on_bye(engine, id),
        _ => return Err(Violation("an unknown kind of frame")),
    }
    Ok(())
}

/// Takes the next step of the operation at the head of one of a connection's queues.
pub(crate) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> StepResult {
    match engine.operations[op].work {
        Work::EagerSend(_) => eager::advance(engine, id, op),
        Work::RndvSend(send) => rndv::advance_send(engine, id, op, send),
        Work::RndvReceive(_) => Ok(rndv::advance_receive(engine, id, op)),
        Work::StreamSend => stream::advance(engine, id, op),
        Work::RemoteAccess(_) => rma::advance_access(engine, id, op),
        Work::ListNotice(value) => rma::advance_list_notice(engine, id, op, value),
        Work::Reply(_) => rma::advance_reply(engine, id, op),
        Work::Flush(_) => rma::advance_flush(engine, id, op),
        Work::Close(_) => close::advance(engine, id, op),
        // These never enter a queue, since they have nothing to send.
        Work::TagReceive(_) | Work::EagerReceive | Work::Heir(..) | Work::StreamReceive(_) => {
            Ok(Step::Last)
        }
        Work::List | Work::Watch(_) | Work::Recovery(..) | Work::Join | Work::Finished => {
            Ok(Step::Last)
        }
    }
}

/// Says whether a protocol has found more to do for a connection whose queues cannot move.
pub(crate) fn on_idle(engine: &mut Engine, id: ConnectionId) -> bool {
    help::on_idle(engine, id) || close::on_idle(engine, id)
}

/// The program has posted an operation on a connection.
pub(crate) fn on_posted(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    rma::on_posted(engine, id, op);
}

/// An operation has lost its last reference. Says whether it should finish now.
#[inline]
pub(crate) fn on_last_release(engine: &mut Engine, op: OperationId) -> bool {
    match engine.operations[op] {
        Operation { work: Work::RndvReceive(_), connection: Some(id), .. } => {
            rndv::on_last_release(engine, id, op)
        }
        Operation { work: Work::Flush(_), connection: Some(id), .. } => {
            rma::on_flushed(engine, id, op);
            true
        }
        Operation { work: Work::Close(_), connection: Some(id), .. } => {
            close::on_flushed(engine, id, op)
        }
        Operation { work: Work::RndvSend(_), connection: Some(id), .. } => {
            rndv::on_sent(engine, id, op)
        }
        Operation { work: Work::Recovery(..), .. } => {
            failover::on_recovered(engine, op);
            true
        }
        _ => true,
    }
}

/// A tagged receive that the program has dropped is finishing.
pub(crate) fn on_returned(engine: &mut Engine, op: OperationId) {
    tag::on_returned(engine, op);
}

/// Lets a receive or a get go on without its buffer, if it waits for frames. Says whether it did.
pub(crate) fn withdraw_buffer(engine: &mut Engine, op: OperationId) -> bool {
    match &engine.operations[op].work {
        Work::EagerReceive => tag::withdraw_buffer(engine, op),
        Work::RndvReceive(receive) => receive.is_by_frames() && tag::withdraw_buffer(engine, op),
        Work::RemoteAccess(_) => rma::withdraw_buffer(engine, op),
        _ => false,
    }
}

/// An operation of a connection is finishing with an error.
pub(crate) fn on_failed(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    // A flush reports neither another flush nor a rendezvous that its receiver has refused.
    if !matches!(engine.operations[op].work, Work::Flush(_) | Work::Close(_) | Work::Join) {
        rma::report_to_flushes(engine, id, op);
    }
}

/// Ends an operation as cancelled, if it has had no effect yet.
pub(crate) fn cancel(engine: &mut Engine, op: OperationId) {
    match &engine.operations[op].work {
        Work::RndvSend(_) => rndv::cancel_send(engine, op),
        Work::Flush(flush) if flush.has_started() => {}
        Work::EagerSend(_) | Work::StreamSend | Work::RemoteAccess(_) | Work::Flush(_) => {
            engine.cancel_queued(op);
        }
        _ => stop_waiting(engine, op),
    }
}

/// Cancels an operation that only waits for what a peer may do, and leaves any other alone.
pub(crate) fn stop_waiting(engine: &mut Engine, op: OperationId) {
    match &mut engine.operations[op].work {
        &mut Work::TagReceive(posting) => tag::cancel(engine, op, posting),
        &mut Work::Heir(_, dropped) => tag::cancel_heir(engine, op, dropped),
        Work::RndvReceive(receive) => receive.forbid_repost(),
        Work::StreamReceive(_) => stream::cancel_receive(engine, op),
        &mut Work::Watch(subject) => watch::cancel(engine, op, subject),
        _ => {}
    }
}

/// What an operation is, and what it waits for if it is in none of its connection's queues.
pub(crate) fn describe(operation: &Operation) -> (String, Awaited) {
    let length = operation.data.len();
    let queued = |text: &str| (text.to_owned(), Awaited::Turn);
    let matched = || {
        let (done, total, tag) = (operation.done, operation.end, operation.summary.word);
        format!("matched receive with tag {tag:#x}, at {done} of {total} bytes")
    };
    match &operation.work {
        Work::EagerSend(send) => queued(&send.describe(length)),
        Work::TagReceive(posting) => (tag::describe(posting.filter, length), Awaited::Message),
        Work::EagerReceive | Work::Heir(..) => (matched(), Awaited::Data),
        Work::RndvSend(send) => send.describe(operation),
        Work::RndvReceive(receive) => (matched(), receive.awaits(operation)),
        Work::StreamSend => queued(&format!("stream send of {length} bytes")),
        Work::StreamReceive(_) => (format!("stream receive of {length} bytes"), Awaited::Data),
        Work::RemoteAccess(access) => queued(&access.describe(length)),
        Work::List => queued("list of blocks"),
        Work::ListNotice(_) => queued("notice of a list"),
        Work::Reply(_) => queued(&format!("reply of {} bytes", operation.end)),
        Work::Flush(flush) => queued(flush.describe()),
        Work::Close(_) => queued("close"),
        Work::Recovery(..) => queued("change of lanes"),
        Work::Watch(subject) => (subject.describe().to_owned(), Awaited::Event),
        Work::Join | Work::Finished if operation.connection.is_some() => queued("send"),
        Work::Join | Work::Finished => queued("flush of the worker"),
    }
}

/// A connection that `peer` has made, and that a new endpoint should take over although it has ended.
pub(crate) fn find_unclaimed(engine: &mut Engine, peer: &Address) -> Option<ConnectionId> {
    stream::find_unread(engine, peer)
}

/// Closes a connection for an endpoint that the program closed before it had one.
pub(crate) fn close_unowned(engine: &mut Engine, id: ConnectionId) {
    close::close_unowned(engine, id);
}

pub(crate) fn on_connected(engine: &mut Engine, id: ConnectionId) {
    watch::notify(engine, Subject::Connected(id), &engine.status(id));
}

/// The peer's service thread has answered a request for a key.
pub(crate) fn on_key_arrived(engine: &mut Engine, id: ConnectionId) {
    rndv::map_arrivals(engine, id);
}

/// The service thread has new lanes for a connection.
pub(crate) fn on_switch(engine: &mut Engine, id: ConnectionId, switch: Box<Switch>) {
    failover::on_switch(engine, id, switch);
}

/// The lanes of a connection that is still open have delivered all that they ever will.
pub(crate) fn on_drained(engine: &mut Engine, id: ConnectionId) {
    failover::on_drained(engine, id);
}

/// Whether earlier lanes have taken frames that may not have reached the peer.
pub(crate) fn awaits_replay(connection: &Connection) -> bool {
    failover::awaits_replay(connection)
}

/// The error with which a connection ends because of `error`.
pub(crate) fn final_error(connection: &Connection, error: Error) -> Error {
    close::final_error(connection, error)
}

/// Whether no protocol waits for the peer to take or confirm anything of the program's.
pub(crate) fn is_settled(connection: &Connection) -> bool {
    close::awaited_operations(connection) == 0 && rma::is_settled(connection)
}

/// A connection has ended, and its lanes are closed. Its operations are [aborted](abort) next.
pub(crate) fn on_disconnect(engine: &mut Engine, id: ConnectionId, disconnect: &Disconnect) {
    stream::end_receives_if_over(engine, id);
    for subject in [Subject::Connected(id), Subject::PeerClose(id)] {
        watch::notify(engine, subject, &Err(disconnect.error.clone()));
    }
}

/// Ends an operation because its connection has ended.
pub(crate) fn abort(engine: &mut Engine, op: OperationId, disconnect: &Disconnect) {
    let operation = &mut engine.operations[op];
    match &operation.work {
        Work::RndvSend(_) | Work::RndvReceive(_) => return rndv::abort(engine, op, disconnect),
        Work::Close(close) if close.survives(disconnect) => {}
        _ => operation.set_error(disconnect.error.clone()),
    }
    engine.finish(op);
}

/// Frees what the protocols hold for a connection whose operations have all ended.
pub(crate) fn clear(engine: &mut Engine, id: ConnectionId) {
    flow::clear(engine, id);
    eager::clear(engine, id);
    rma::clear(engine, id);
    for index in rndv::clear(engine, id) {
        tag::discard(engine, index);
    }
    engine.protocols.bodies.clear(id);
}

/// Says whether a connection that has ended, and has no handles, may be freed.
pub(crate) fn try_free(engine: &mut Engine, id: ConnectionId) -> bool {
    let is_free = stream::try_free(engine, id);
    if is_free {
        flow::on_freed(engine, id);
    }
    is_free
}

/// The worker has been dropped and its connections have ended. No buffer may be in use on return.
pub(crate) fn on_shut_down(engine: &mut Engine) {
    rndv::await_draining(engine, |_| true);
}

pub(crate) fn on_timer(engine: &mut Engine, timer: WorkerTimer) {
    match timer {
        WorkerTimer::Program => engine.expire_program_timers(),
        WorkerTimer::Memory => flow::on_memory_timer(engine),
        WorkerTimer::Draining => rndv::on_draining_timer(engine),
        WorkerTimer::Probe => engine.on_probe_timer(),
        WorkerTimer::Silence(control) => {
            engine.connections.find(control).into_iter().for_each(|id| engine.on_silence_timer(id));
        }
        WorkerTimer::Close(control) => {
            engine.connections.find(control).into_iter().for_each(|id| close::on_timer(engine, id));
        }
    }
}

pub(crate) fn on_client(engine: &mut Engine, listener: ListenerId, client: WaitingClient) {
    listener::on_client(engine, listener, client);
}

/// Another process has asked for the worker's counters on `socket`.
pub(crate) fn on_inspect(engine: &mut Engine, socket: SocketId) {
    let pending = stats::pending(engine, Duration::ZERO, 100);
    let answer = (stats::counters(engine), pending);
    if let Some(wireup) = &engine.wireup {
        wireup.answer_inspector(socket, answer);
    }
}

pub(crate) fn on_watchdog(engine: &mut Engine) {
    stats::warn_of_stalls(engine);
}
