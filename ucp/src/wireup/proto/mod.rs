//! The handshakes, and the one table that leads to them.
//!
//! | Handshake | Job |
//! |---|---|
//! | [`peer`] | Connecting two workers that have each other's addresses |
//! | [`client`], [`server`] | Connecting by socket address |
//! | [`failover`], [`trial`] | Replacing the lanes of a connection; trying whether a path has come back |
//! | [`lanes`] | The negotiation that follows any of those, and the sockets of lanes |
//! | [`established`] | A connection that is up: its requests, and noticing its peer's end |
//! | [`inspection`], [`watchdog`] | Showing a worker's counters, and noticing that it has stalled |
//!
//! A handshake may call those below it in this list. Its state is private to it, and is kept in
//! [`State`] and in the [`Stage`] of each connection. The functions of this file are the table,
//! which the manager calls.

pub(super) mod client;
pub(super) mod established;
pub(super) mod failover;
pub(super) mod inspection;
mod lanes;
pub(super) mod peer;
pub(super) mod server;
#[cfg(test)]
mod tests;
mod trial;
mod watchdog;

use ucs::Result;

use crate::Error;
use crate::wireup::manager::{ConnectionManager, ControlConnection, DialPurpose, Role};
use crate::wireup::message::{Credentials, Frame, Message};
use crate::wireup::negotiation::Lanes;
use crate::wireup::{ControlId, SocketId};

/// What each handshake keeps for a worker.
#[derive(Default)]
pub(crate) struct State {
    peer: peer::State,
    server: server::State,
    established: established::State,
    failover: failover::State,
    watchdog: watchdog::State,
}

/// Which handshake a control connection is in, with the state that it keeps for that.
pub(crate) enum Stage {
    /// The connection waits to dial a worker's address, or for that to answer.
    Peer,
    /// The server has not accepted yet.
    Client,
    /// A client has been accepted, and its socket is being taken over.
    Accepting,
    Negotiating(Box<lanes::Stage>),
    Established(established::Stage),
    /// The entry only carries the dial that tells a peer of an earlier connection's end.
    HangingUp,
    /// The entry only carries the dial for new lanes of this other connection.
    Calling(ControlId),
    /// The entry only carries the trial of a path.
    Trying(Box<trial::Stage>),
    /// New lanes have been negotiated, and the two sides are exchanging their replays.
    Replaying(Box<failover::Stage>),
    /// A handshake for new lanes has failed, and another is needed.
    Interrupted,
}

pub(super) fn on_start(manager: &mut ConnectionManager) {
    watchdog::start(manager);
}

/// Hands a frame that has arrived on `socket` to its handshake.
pub(super) fn on_frame(
    manager: &mut ConnectionManager,
    socket: SocketId,
    role: Role,
    frame: Frame,
) -> Result<()> {
    match role {
        Role::PendingAccept(None) => on_greeting(manager, socket, frame.message),
        Role::PendingAccept(Some(listener)) => {
            server::on_greeting(manager, socket, listener, frame.message)
        }
        Role::Dialling(id) => on_answer(manager, id, socket, frame),
        Role::Control(id) => match manager.controls[id].stage {
            Stage::Established(_) => established::on_frame(manager, id, frame),
            Stage::Replaying(_) => failover::on_frame(manager, id, frame.message),
            _ => lanes::on_frame(manager, id, frame),
        },
        Role::Closing => Ok(()),
        Role::Crossed | Role::Inspector => Err(frame.message.into_error()),
    }
}

/// Handles the first message of a socket that has connected to the worker itself.
fn on_greeting(manager: &mut ConnectionManager, socket: SocketId, message: Message) -> Result<()> {
    match message {
        Message::Hello { to, .. }
        | Message::LaneHello { to, .. }
        | Message::MoveToUnix { to, .. }
            if to != Credentials::of(&manager.local.address) =>
        {
            Err(ucs::error!(Rejected, "this is not the worker that the address names"))
        }
        Message::Hello { from, control, is_watched, age, .. } => {
            peer::on_hello(manager, socket, &from, control, is_watched, age)
        }
        Message::Request { to, from, control, request } => {
            let id = find_connection(manager, socket, (to, from, control));
            id.into_iter().for_each(|id| established::on_request(manager, socket, id, request));
            Ok(())
        }
        Message::Rewire { to, from, control, errand } => {
            let id = find_connection(manager, socket, (to, from, control));
            id.map_or(Ok(()), |id| failover::on_greeting(manager, socket, id, errand))
        }
        Message::LaneHello { control, interface, .. } => {
            lanes::on_lane_hello(manager, socket, control, interface)
        }
        Message::MoveToUnix { control, .. } => server::on_move_to_unix(manager, socket, control),
        Message::Inspect => inspection::on_inspect(manager, socket),
        Message::Connect { .. } => {
            Err(ucs::error!(Rejected, "this is a worker's own port, not a listener"))
        }
        _ => Err(message.into_error()),
    }
}

/// The connection that a greeting from the worker `from` names. If there is none, the caller is told.
fn find_connection(
    manager: &mut ConnectionManager,
    socket: SocketId,
    (to, from, control): (Credentials, u64, u64),
) -> Option<ControlId> {
    let is_its = |&id: &ControlId| {
        to == Credentials::of(&manager.local.address)
            && manager.controls.get(id).is_some_and(|it| it.peer.worker_id() == from)
    };
    let id = ControlId::from_bits(control).filter(is_its);
    if id.is_none() {
        manager.answer_and_close(socket, Message::Gone);
    }
    id
}

/// Handles the answer to the greeting of a connection's dial.
fn on_answer(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    answer: Frame,
) -> Result<()> {
    let Some(purpose) = manager.dial_purpose(id) else { return Ok(()) };
    if purpose == DialPurpose::Request && answer.message != Message::Busy {
        established::on_answer(manager, id, socket, answer);
        return Ok(());
    }
    match (purpose, answer.message) {
        (_, Message::Busy) => manager.on_busy(id, socket),
        (DialPurpose::Rewire, answer) => failover::on_answer(manager, id, socket, answer),
        (DialPurpose::Peer, Message::Welcome { address, control, is_watched }) => {
            manager.watch(id, socket, is_watched)?;
            peer::on_welcome(manager, id, socket, &address, control)?;
        }
        (DialPurpose::Lane(pair), Message::LaneWelcome) => {
            manager.complete_dial(id);
            let socket = manager.remove_socket(socket).ok_or_else(uct::transport::hung_up);
            lanes::on_dialled(manager, id, pair, socket);
        }

        (DialPurpose::Client, Message::Accepted { address, control, is_watched }) => {
            manager.watch(id, socket, is_watched)?;
            client::on_accepted(manager, id, socket, &address, control)?;
        }
        (DialPurpose::Client, Message::Rejection { reason }) => {
            client::on_rejection(manager, id, &reason)
        }
        (DialPurpose::ClientUnix, Message::LaneWelcome) => {
            client::on_unix_welcome(manager, id, socket)
        }
        (_, other) => return Err(other.into_error()),
    }
    Ok(())
}

/// A dial has no address left to try.
pub(super) fn on_dial_failed(
    manager: &mut ConnectionManager,
    id: ControlId,
    purpose: DialPurpose,
    error: ucs::Error,
) {
    match purpose {
        DialPurpose::Lane(pair) => lanes::on_dialled(manager, id, pair, Err(error)),
        // The client goes on over TCP.
        DialPurpose::ClientUnix => lanes::offer(manager, id),
        DialPurpose::Peer | DialPurpose::Client => manager.give_up(id, &error),
        DialPurpose::Request => established::on_dial_failed(manager, id, &error),
        DialPurpose::Rewire => failover::on_errand_failed(manager, id, &error),
    }
}

/// Both sides have their lanes.
pub(super) fn on_negotiated(
    manager: &mut ConnectionManager,
    id: ControlId,
    lanes: Lanes,
    outcome: established::Outcome,
) {
    if manager.controls[id].is_up {
        return failover::begin_replay(manager, id, lanes, outcome);
    }
    let (plan, journal) = (lanes.plan.clone(), failover::protect(manager, id, &lanes.plan));
    let process = outcome.process.clone();
    established::begin(manager, id, &plan, outcome, |manager| {
        manager.report_connected(id, lanes, process, journal);
    });
}

/// The trial of the entry `id` has found that its path works, or has not.
pub(super) fn on_tried(manager: &mut ConnectionManager, id: ControlId, result: Result<()>) {
    failover::on_tried(manager, id, result);
}

/// The socket of a control connection has failed, or its peer has been found to be gone.
pub(super) fn on_control_failed(
    manager: &mut ConnectionManager,
    id: ControlId,
    error: &ucs::Error,
) {
    let Some(control) = manager.controls.get(id) else { return };
    match control.stage {
        Stage::Established(_) => established::on_failed(manager, id, error),
        Stage::Trying(_) => failover::on_errand_failed(manager, id, error),
        _ if control.is_up => failover::on_handshake_failed(manager, id, error),
        _ => {
            if !peer::dial_back(manager, id, error) {
                manager.give_up(id, error);
            }
        }
    }
}

/// The connection `id` has been removed.
pub(super) fn on_control_ended(
    manager: &mut ConnectionManager,
    id: ControlId,
    control: &ControlConnection,
    error: Error,
) {
    established::on_ended(manager, id);
    failover::on_ended(manager, id);
    peer::on_ended(manager, id, control, error);
}

/// A socket has been given another role, or has been removed.
pub(super) fn on_role_ended(manager: &mut ConnectionManager, socket: SocketId, role: Role) {
    if let Role::Crossed = role {
        peer::forget_crossed(manager, socket);
    }
}

pub(super) fn on_socket_timer(manager: &mut ConnectionManager, socket: SocketId) {
    match manager.sockets.role(socket) {
        Some(Role::Inspector) => inspection::answer(manager, socket, None),
        Some(_) => manager.evict(socket),
        None => {}
    }
}

pub(super) fn on_request_timer(manager: &mut ConnectionManager, id: ControlId) {
    established::on_timer(manager, id);
}

pub(super) fn on_rewire_timer(manager: &mut ConnectionManager, id: ControlId) {
    match manager.controls.get(id).map(|control| &control.stage) {
        Some(Stage::Trying(_)) => trial::on_timer(manager, id),
        _ => failover::on_timer(manager, id),
    }
}

pub(super) fn on_liveness_timer(manager: &mut ConnectionManager) {
    established::on_liveness_timer(manager);
}

pub(super) fn on_watchdog_timer(manager: &mut ConnectionManager) {
    watchdog::on_timer(manager);
}
