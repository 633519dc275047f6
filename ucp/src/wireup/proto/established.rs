//! A connection that is up: how it does without its socket, and how it learns of its peer's end.
//!
//! | The lanes | The socket | The peer's close | The peer's death |
//! |---|---|---|---|
//! | One has a socket | becomes that lane's, or is closed | The lane reports it | The lane reports it |
//! | Others, on this host | is closed | The lane reports it, or a `Hangup` comes | The liveness page |
//! | Others, to another host | is closed once each side has dialled the other | A `Hangup` comes | Pings |
//! | The same, if one side cannot dial, as a server cannot | stays open | The socket | The socket |
//!
//! A connection without a socket is *detached*. It dials the peer's worker for each request:
//!
//! ```text
//! Request(key, ping or hangup)  ->
//!                               <-  Reply, or Gone
//! ```
//!
//! The kernel of a stopped peer still accepts, and the request then waits on that socket. If the peer's
//! host is silent and the lanes can be probed, the worker decides: RDMA may work while IP does not.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use ucs::{Result, Status};
use uct::keepalive::LONG_SILENCE;
use uct::socket::Keepalive;
use uct::transport::hung_up;
use uct::{Features, Parcel};

use crate::Error;
use crate::memory::{SlowPath, warn_once};
use crate::select::LanePlan;
use crate::wireup::channel::silent_host;
use crate::wireup::manager::{
    ConnectionManager, ControlConnection, Dial, DialPurpose, PeerProcess, Role, Timer,
};
use crate::wireup::message::{Credentials, Frame, Message, Request};
use crate::wireup::target::{Target, is_local, reset_on_close};
use crate::wireup::{ControlEvent, ControlId, SocketId, WireupEvent, proto};

/// How often the liveness pages of this host's peers are read.
const LIVENESS_PERIOD: Duration = Duration::from_millis(200);

/// The time to the first ping of a peer that may be exiting. It doubles from there.
const FIRST_PING: Duration = Duration::from_millis(20);

/// Connections that nobody watches share one ping in this time, however many there are.
const UNWATCHED_PING_GAP: Duration = Duration::from_millis(30);

/// How long a host has to answer a dial that is not repeated.
const SINGLE_DIAL_TIME: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub(crate) struct State {
    /// The peers on this host that have a liveness page.
    processes: HashMap<ControlId, Arc<PeerProcess>>,
}

pub(crate) struct Stage {
    /// Our requests, each with the place for its key. The first is under way, or waits for a timer.
    requests: VecDeque<(Request, Option<Sender<Result<Parcel>>>)>,
    /// Whether the worker waits for the answer to a ping.
    is_pinged: bool,
    /// Whether the lanes tell each side of the other's close.
    reports_close: bool,
    /// Whether a lane has a socket that is not watched for a silent host.
    has_unwatched_socket: bool,
    /// Whether the worker can probe the message lane.
    can_probe: bool,
    pings: Pings,
    /// The time to the next ping, while that is less than the usual period.
    hurry: Option<Duration>,
    /// For how long dials have gone unanswered.
    silence: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pings {
    Off,
    /// One ping is trying whether the route works. If it does not, that says nothing of the peer.
    Trial,
    Periodic,
}

/// How a handshake has ended.
pub(crate) struct Outcome {
    pub process: Option<Arc<PeerProcess>>,
    /// Whether both sides close the socket now.
    pub detaches: bool,
    /// Whether this side should find out if the socket can be closed later.
    pub may_detach: bool,
    /// Whether the lanes' sockets were set up to be watched.
    pub was_watched: bool,
}

fn stage(manager: &mut ConnectionManager, id: ControlId) -> Option<&mut Stage> {
    let proto::Stage::Established(stage) = &mut manager.controls.get_mut(id)?.stage else {
        return None;
    };
    Some(stage)
}

/// Whether any lane of `plan` has `feature`.
pub(super) fn any_lane(manager: &ConnectionManager, plan: &LanePlan, feature: Features) -> bool {
    let interfaces = &manager.local.address.identity().interfaces;
    plan.lanes.iter().any(|lane| interfaces[lane.local].attributes.has(feature))
}

/// Ends a handshake that has led to `plan`. `report` gives the worker its lanes.
pub(super) fn begin(
    manager: &mut ConnectionManager,
    id: ControlId,
    plan: &LanePlan,
    outcome: Outcome,
    report: impl FnOnce(&mut ConnectionManager),
) {
    let Outcome { process, detaches, may_detach, was_watched } = outcome;
    let has_socket = any_lane(manager, plan, Features::SOCKET);
    let reports_close = has_socket || any_lane(manager, plan, Features::REPORTS_CLOSE);
    let first = &manager.local.address.identity().interfaces[plan.lanes[0].local];
    let can_probe = first.attributes.has(Features::PROBE);
    manager.controls[id].stage = proto::Stage::Established(Stage {
        requests: VecDeque::new(),
        is_pinged: false,
        reports_close,
        has_unwatched_socket: has_socket && !was_watched,
        can_probe,
        pings: Pings::Off,
        hurry: None,
        silence: Duration::ZERO,
    });
    if let Some(process) = process.as_ref().filter(|it| it.liveness.is_some()) {
        if manager.protocols.established.processes.is_empty() {
            manager.set_timer(Timer::Liveness, LIVENESS_PERIOD);
        }
        manager.protocols.established.processes.insert(id, Arc::clone(process));
    }
    if detaches {
        detach(manager, id).and_then(|socket| manager.remove_socket(socket));
    } else {
        manager.controls[id].socket.into_iter().for_each(|socket| manager.sockets.keep(socket));
    }
    manager.end_handshake(id);
    report(manager);
    if !detaches && may_detach {
        try_route(manager, id);
    }
    on_watched(manager, id);
}

/// Takes the connection's socket away, and starts the pings if nothing else would report the peer's end.
fn detach(manager: &mut ConnectionManager, id: ControlId) -> Option<SocketId> {
    let is_own = manager.controls[id].peer.worker_id() == manager.local.address.worker_id();
    let stage = stage(manager, id)?;
    stage.pings = if stage.reports_close || is_own { Pings::Off } else { Pings::Periodic };
    schedule_ping(manager, id);
    manager.controls[id].socket.take()
}

/// An endpoint that wants to hear of a silent host may have taken over a lane that is not watched.
pub(super) fn on_watched(manager: &mut ConnectionManager, id: ControlId) {
    let is_wanted =
        |it: &ControlConnection| it.is_watched && matches!(it.route, Some(Target::Tcp(_)));
    if manager.controls.get(id).is_some_and(is_wanted)
        && stage(manager, id).is_some_and(|it| mem::take(&mut it.has_unwatched_socket))
    {
        try_route(manager, id);
    }
}

fn try_route(manager: &mut ConnectionManager, id: ControlId) {
    stage(manager, id).into_iter().for_each(|stage| stage.pings = Pings::Trial);
    enqueue(manager, id, Request::Ping, None);
}

pub(crate) fn ping(manager: &mut ConnectionManager, id: ControlId) {
    if stage(manager, id).is_some_and(|stage| !mem::replace(&mut stage.is_pinged, true)) {
        enqueue(manager, id, Request::Ping, None);
    }
}

/// Pings the peer sooner from now on, if it is pinged at all, and says whether it is.
pub(crate) fn expect_end(manager: &mut ConnectionManager, id: ControlId) -> bool {
    let Some(stage @ Stage { pings: Pings::Periodic, .. }) = stage(manager, id) else {
        return false;
    };
    stage.hurry = Some(FIRST_PING);
    schedule_ping(manager, id);
    true
}

/// Whether neither a lane nor a socket would tell one side of the other's close.
pub(super) fn ends_by_hangup(manager: &mut ConnectionManager, id: ControlId) -> bool {
    stage(manager, id).is_some_and(|stage| !stage.reports_close)
        && manager.controls[id].socket.is_none()
}

/// Tells the peer that the connection is ending, unless the lanes or the socket do. The request
/// outlives the connection, so it gets an entry of its own.
pub(crate) fn hang_up(manager: &mut ConnectionManager, id: ControlId) {
    if !ends_by_hangup(manager, id) {
        return;
    }
    let mut dial = dial_for(manager, id, Request::Hangup);
    dial.timeout = Some(SINGLE_DIAL_TIME);
    let entry = manager.add_errand(id, proto::Stage::HangingUp);
    manager.set_timer(Timer::Connect(entry), 4 * SINGLE_DIAL_TIME);
    manager.start_dial(entry, dial);
}

/// Sends `request` after the earlier ones. If the connection ends, `answer` is dropped.
pub(in crate::wireup) fn enqueue(
    manager: &mut ConnectionManager,
    id: ControlId,
    request: Request,
    answer: Option<Sender<Result<Parcel>>>,
) {
    let Some(stage) = stage(manager, id) else { return };
    stage.requests.push_back((request, answer));
    if stage.requests.len() == 1 {
        send_next(manager, id);
    }
}

/// Sends the first request or, if there is none, waits for the next ping.
fn send_next(manager: &mut ConnectionManager, id: ControlId) {
    let Some(stage) = stage(manager, id) else { return };
    let Some(&(request, _)) = stage.requests.front() else { return schedule_ping(manager, id) };
    let is_trial = stage.pings == Pings::Trial;
    manager.cancel_timer(Timer::Request(id));
    if manager.controls[id].socket.is_none() || is_trial {
        let mut dial = dial_for(manager, id, request);
        dial.timeout = Some(if is_trial { SINGLE_DIAL_TIME } else { dial_times(manager, id).0 });
        manager.start_dial(id, dial);
    } else if let Err(error) = manager.send(id, message_for(manager, id, request)) {
        // The peer may have closed the socket after a `Detach` that has yet to be read.
        ucs::log_debug!("a request was not sent: {error}");
    }
}

fn message_for(manager: &ConnectionManager, id: ControlId, request: Request) -> Message {
    let (control, from) = (&manager.controls[id], manager.local.address.worker_id());
    Message::Request {
        to: Credentials::of(&control.peer),
        from,
        control: control.their_id,
        request,
    }
}

fn dial_for(manager: &ConnectionManager, id: ControlId, request: Request) -> Dial {
    let route = manager.controls[id].route.iter().cloned().collect();
    Dial::new(DialPurpose::Request, message_for(manager, id, request), route)
}

pub(super) fn keepalive_step(manager: &ConnectionManager) -> Duration {
    manager.settings().keepalive.map_or(Duration::from_secs(4), |keepalive| keepalive.step)
}

/// How long one dial may stay unanswered, and how long dials may go on like that. Many short dials
/// survive packet loss better than the kernel's backing off would. The wait for the ping and this
/// silence each take half of the keepalive time-out.
fn dial_times(manager: &ConnectionManager, id: ControlId) -> (Duration, Duration) {
    match manager.settings().keepalive {
        Some(Keepalive { step }) if manager.controls[id].is_watched => {
            (step / 8, Keepalive::STEPS / 2 * step)
        }
        Some(_) => (SINGLE_DIAL_TIME, LONG_SILENCE),
        None => (SINGLE_DIAL_TIME, Duration::MAX),
    }
}

fn schedule_ping(manager: &mut ConnectionManager, id: ControlId) {
    let mut period = Keepalive::STEPS / 2 * keepalive_step(manager);
    if !manager.controls[id].is_watched {
        period = period.max(UNWATCHED_PING_GAP * manager.controls.len() as u32);
    }
    let Some(stage) = stage(manager, id) else { return };
    if stage.pings == Pings::Periodic && stage.requests.is_empty() {
        let time = stage.hurry.take().unwrap_or(period);
        stage.hurry = Some(2 * time).filter(|&next| next < period);
        manager.set_timer(Timer::Request(id), time);
    }
}

/// It is time to ping, or to repeat a request that found no answer.
pub(super) fn on_timer(manager: &mut ConnectionManager, id: ControlId) {
    match stage(manager, id) {
        Some(stage) if stage.requests.is_empty() => enqueue(manager, id, Request::Ping, None),
        _ => send_next(manager, id),
    }
}

pub(super) fn on_liveness_timer(manager: &mut ConnectionManager) {
    let processes = &mut manager.protocols.established.processes;
    let dead: Vec<_> = processes.extract_if(|_, process| process.is_dying()).collect();
    if !processes.is_empty() {
        manager.set_timer(Timer::Liveness, LIVENESS_PERIOD);
    }
    dead.into_iter().for_each(|(id, _)| proto::on_control_failed(manager, id, &hung_up()));
}

/// Whether the peer of a connection is on this host, and known to have died.
pub(super) fn is_dying(manager: &ConnectionManager, id: ControlId) -> bool {
    manager.protocols.established.processes.get(&id).is_some_and(|process| process.is_dying())
}

pub(super) fn on_ended(manager: &mut ConnectionManager, id: ControlId) {
    manager.protocols.established.processes.remove(&id);
}

/// The dial for the first request has been answered on `socket`.
pub(super) fn on_answer(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    frame: Frame,
) {
    reset_on_close(manager.sockets.fd(socket));
    manager.end_dial(id);
    match frame.message {
        Message::Reply { .. } => on_reply(manager, id, frame),
        // The peer has no descriptor to accept with, so it runs.
        Message::Refusal { .. } => {
            on_reply(manager, id, Message::Reply { status: Status::ExceedsLimit.code() }.into())
        }
        _ => on_dial_failed(manager, id, &ucs::error!(NotConnected, "the connection is gone")),
    }
}

/// The first request has not reached the peer.
pub(super) fn on_dial_failed(manager: &mut ConnectionManager, id: ControlId, error: &ucs::Error) {
    let (dial_time, limit) = dial_times(manager, id);
    let Some(stage) = stage(manager, id) else { return manager.release(id) };
    match error.status() {
        _ if stage.pings == Pings::Trial => {
            stage.pings = Pings::Off;
            stage.requests.pop_front();
            send_next(manager, id);
        }
        Status::NotConnected | Status::Rejected => {
            proto::on_control_failed(manager, id, &hung_up())
        }
        // This process has run out of descriptors or ports, and can do without a key.
        Status::ExceedsLimit | Status::NoMemory
            if let Some((_, Some(_))) = stage.requests.front() =>
        {
            on_reply(manager, id, Message::Reply { status: error.status().code() }.into());
        }
        Status::ExceedsLimit | Status::NoMemory => manager.set_timer(Timer::Request(id), dial_time),
        Status::EndpointTimeout => on_failed(manager, id, error),
        status => {
            stage.silence += dial_time;
            if stage.silence >= limit {
                return on_failed(manager, id, &silent_host());
            }
            let pause = match status {
                Status::TimedOut => Duration::ZERO,
                // The peer has exited, or will answer the next dial.
                Status::ConnectionReset => FIRST_PING,
                _ => dial_time,
            };
            manager.set_timer(Timer::Request(id), pause);
        }
    }
}

/// The connection's socket has failed, or its peer has been found to be gone or silent.
pub(super) fn on_failed(manager: &mut ConnectionManager, id: ControlId, error: &ucs::Error) {
    let is_silent = error.status() == Status::EndpointTimeout;
    let Some(stage) = stage(manager, id).filter(|it| it.can_probe && is_silent) else {
        let peer = &manager.controls[id].peer;
        return manager.end_control(id, Error::ConnectionLost(format!("{peer}: {error}").into()));
    };
    stage.silence = Duration::ZERO;
    detach(manager, id).and_then(|socket| manager.remove_socket(socket));
    manager.mailbox.post(WireupEvent::Control(id, ControlEvent::Silent(error.clone())));
    manager.set_timer(Timer::Request(id), Keepalive::STEPS / 2 * keepalive_step(manager));
}

fn on_reply(manager: &mut ConnectionManager, id: ControlId, mut frame: Frame) {
    let Some(stage) = stage(manager, id) else { return manager.release(id) };
    let (Message::Reply { status }, Some((_, answer))) =
        (frame.message, stage.requests.pop_front())
    else {
        return;
    };
    let (status, is_trial) = (Status::from_code(status), stage.pings == Pings::Trial);
    stage.silence = Duration::ZERO;
    let event = match answer {
        Some(answer) => {
            // Whoever asked may have given up.
            let _ = answer.send(
                frame.parcels.pop().ok_or_else(|| ucs::Error::new(status, status.to_string())),
            );
            Some(ControlEvent::KeyArrived)
        }
        None => mem::take(&mut stage.is_pinged).then_some(ControlEvent::Pong),
    };
    if is_trial {
        stage.pings = Pings::Periodic;
    }
    event.into_iter().for_each(|event| manager.mailbox.post(WireupEvent::Control(id, event)));
    if is_trial
        && manager.controls[id].socket.is_some()
        && let Some(socket) = detach(manager, id)
    {
        // A request of the peer's may be on its way here, and closing first would reset the socket.
        manager.change_role(socket, Role::Closing);
        let _ = manager.sockets.send(socket, Message::Detach);
    }
    send_next(manager, id);
}

/// Handles a frame on the socket that the connection has kept.
pub(super) fn on_frame(manager: &mut ConnectionManager, id: ControlId, frame: Frame) -> Result<()> {
    let is_awaited = manager.dial_purpose(id).is_none();
    match frame.message {
        Message::Request { request, .. } => {
            let socket = manager.controls[id].socket.ok_or_else(hung_up)?;
            manager.send(id, reply(manager, socket, request))?;
        }
        Message::Reply { .. } if is_awaited => on_reply(manager, id, frame),
        Message::Detach if is_awaited && manager.controls[id].route.is_some() => {
            detach(manager, id).and_then(|socket| manager.remove_socket(socket));
            send_next(manager, id);
        }
        other => return Err(other.into_error()),
    }
    Ok(())
}

/// Answers a `request` that the peer has dialled `socket` for.
pub(super) fn on_request(
    manager: &mut ConnectionManager,
    socket: SocketId,
    id: ControlId,
    request: Request,
) {
    // The request may have overtaken the end of the handshake.
    let Some(stage) = stage(manager, id) else { return manager.evict(socket) };
    let is_hurried = stage.hurry.is_some();
    manager.answer_and_close(socket, reply(manager, socket, request));
    match request {
        Request::Hangup => proto::on_control_failed(manager, id, &hung_up()),
        // The peer has shown that it is alive, which saves a ping of ours.
        _ if !is_hurried => schedule_ping(manager, id),
        _ => {}
    }
}

fn reply(manager: &ConnectionManager, socket: SocketId, request: Request) -> Frame {
    let key = match request {
        Request::Key { region, resource } => {
            let entry = manager.local.context.0.regions.find(region);
            entry.and_then(|entry| entry.with(|storage| storage.pack_key(resource)))
        }
        Request::Export(request) => serve_export(manager, socket, request),
        Request::Ping | Request::Hangup => return Message::Reply { status: 0 }.into(),
    };
    let status = key.as_ref().map_or_else(|error| error.status().code(), |_| 0);
    Frame { message: Message::Reply { status }, parcels: key.into_iter().collect() }
}

fn serve_export(
    manager: &ConnectionManager,
    socket: SocketId,
    request: uct_cuda::Request,
) -> Result<Parcel> {
    let parcel = match is_local(manager.sockets.fd(socket)) {
        true => uct_cuda::serve(request),
        false => Err(ucs::error!(Unreachable, "no Unix socket of our user leads to the peer")),
    };
    if let Some(error) = parcel.as_ref().err().filter(|it| it.status() != Status::InvalidAddress) {
        warn_once(SlowPath::Export, error);
    }
    parcel
}
