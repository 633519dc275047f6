//! The handshakes, and the one table that leads to them.
//!
//! | Handshake | Job |
//! |---|---|
//! | [`peer`] | Connecting two workers that have each other's addresses |
//! | [`client`], [`server`] | Connecting by socket address |
//! | [`lanes`] | The negotiation that follows either of those, and the sockets of lanes |
//! | [`established`] | Requests for keys, and pings, on a connection that is up |
//! | [`inspection`], [`watchdog`] | Showing a worker's counters, and noticing that it has stalled |
//!
//! A handshake may call those below it in this list. Its state is private to it, and is kept in
//! [`State`] and in the [`Stage`] of each connection. The functions of this file are the table,
//! which the manager calls.

pub(super) mod client;
pub(super) mod established;
pub(super) mod inspection;
mod lanes;
pub(super) mod peer;
pub(super) mod server;
#[cfg(test)]
mod tests;
mod watchdog;

use ucs::Result;

use crate::wireup::manager::{ConnectionManager, DialPurpose, Role};
use crate::wireup::message::{Credentials, Frame, Message};
use crate::wireup::{ControlId, SocketId};
use crate::{Address, Error};

/// What each handshake keeps for a worker.
#[derive(Default)]
pub(crate) struct State {
    peer: peer::State,
    server: server::State,
    watchdog: watchdog::State,
}

/// Which handshake a control connection is in, with the state that it keeps for that.
pub(crate) enum Stage {
    Peer(peer::Stage),
    Client(client::Stage),
    /// A client has been accepted, and its socket is being taken over.
    Accepting,
    Negotiating(Box<lanes::Stage>),
    Established(established::Stage),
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
        Role::Dialling(id) => on_answer(manager, id, socket, frame.message),
        Role::Control(id) => match manager.controls[id].stage {
            Stage::Established(_) => established::on_frame(manager, id, frame),
            _ => lanes::on_frame(manager, id, frame),
        },
        Role::Crossed | Role::LaneSocket(_) | Role::Inspector => Err(frame.message.into_error()),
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
        Message::Hello { from, control, is_watched, .. } => {
            peer::on_hello(manager, socket, &from, control, is_watched)
        }
        Message::LaneHello { control, interface, .. } => {
            lanes::on_lane_hello(manager, socket, control, interface)
        }
        Message::MoveToUnix { control, .. } => server::on_move_to_unix(manager, socket, control),
        Message::Inspect => inspection::on_inspect(manager, socket),
        Message::LaneSocket { .. } | Message::Connect { .. } => {
            Err(ucs::error!(Rejected, "this is a worker's own port, not a listener"))
        }
        _ => Err(message.into_error()),
    }
}

/// Handles the answer to the greeting of a connection's dial.
fn on_answer(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    answer: Message,
) -> Result<()> {
    let Some(purpose) = manager.dial_purpose(id) else { return Ok(()) };
    match (purpose, answer) {
        (DialPurpose::Peer, Message::Welcome { address, control, is_watched }) => {
            manager.watch(id, socket, is_watched)?;
            peer::on_welcome(manager, id, socket, &address, control)?;
        }
        (DialPurpose::Lane(pair), Message::LaneWelcome) => {
            manager.complete_dial(id);
            let socket = manager.remove_socket(socket).ok_or_else(uct::transport::hung_up);
            lanes::on_dialled(manager, id, pair, socket);
        }
        (DialPurpose::ClientLane, Message::LaneWelcome) => {
            client::on_lane_welcome(manager, id, socket)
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
        DialPurpose::Peer | DialPurpose::ClientLane | DialPurpose::Client => {
            manager.give_up(id, &error)
        }
    }
}

/// The peer has dropped a dial's socket for being late. Says whether the handshake has started
/// again, in place of repeating only that dial.
pub(super) fn restart(
    manager: &mut ConnectionManager,
    id: ControlId,
    purpose: DialPurpose,
) -> bool {
    // The server has dropped the client's lane socket too.
    if purpose == DialPurpose::Client {
        client::start(manager, id);
    }
    purpose == DialPurpose::Client
}

/// The socket of a control connection has failed.
pub(super) fn on_control_failed(
    manager: &mut ConnectionManager,
    id: ControlId,
    error: &ucs::Error,
) {
    let control = &manager.controls[id];
    if let Stage::Established(_) = control.stage {
        manager.end_control(id, Error::ConnectionLost(format!("{}: {error}", control.peer).into()));
    } else if !peer::dial_back(manager, id) {
        manager.give_up(id, error);
    }
}

/// The connection `id` to `peer` has been removed.
pub(super) fn on_control_ended(
    manager: &mut ConnectionManager,
    id: ControlId,
    peer: &Address,
    error: Error,
) {
    peer::on_ended(manager, id, peer.worker_id(), error);
}

/// A socket has been given another role, or has been removed.
pub(super) fn on_role_ended(manager: &mut ConnectionManager, socket: SocketId, role: Role) {
    match role {
        Role::LaneSocket(cookie) => server::forget_lane_socket(manager, cookie),
        Role::Crossed => peer::forget_crossed(manager, socket),
        _ => {}
    }
}

pub(super) fn on_socket_timer(manager: &mut ConnectionManager, socket: SocketId) {
    match manager.sockets.role(socket) {
        Some(Role::Inspector) => inspection::answer(manager, socket, None),
        _ => drop(manager.remove_socket(socket)),
    }
}

pub(super) fn on_watchdog_timer(manager: &mut ConnectionManager) {
    watchdog::on_timer(manager);
}
