//! The client's side of a connection by socket address. The server's module shows the handshake.

use std::net::SocketAddr;
use std::time::Instant;

use ucs::Result;
use ucs::fork::Fd;
use uct::{Features, Reach};

use crate::wireup::manager::{ConnectionManager, Dial, DialPurpose};
use crate::wireup::message::{Credentials, Message, printable};
use crate::wireup::proto::{self, lanes};
use crate::wireup::target::{SocketAddresses, Target};
use crate::wireup::{ControlId, EndpointOptions, SocketId};
use crate::{Address, Error};

/// The state of a connection that the server has not accepted yet.
pub(crate) struct Stage {
    address: SocketAddr,
    options: EndpointOptions,
    /// The number by which the server pairs the two sockets.
    cookie: u64,
    /// When the first socket was dialled.
    started: Instant,
    lane_socket: Option<Fd>,
}

/// Connects to the listener at `address`. `placeholder` names the server until that answers.
pub(crate) fn connect(
    manager: &mut ConnectionManager,
    address: SocketAddr,
    placeholder: &Address,
    options: EndpointOptions,
) -> ControlId {
    let stage = Stage { address, options, cookie: 0, started: Instant::now(), lane_socket: None };
    let id =
        manager.add_control(placeholder, proto::Stage::Client(stage), !options.rides_out_outages);
    start(manager, id);
    id
}

/// Dials the lane's socket or, if no transport could use one, the control connection's.
pub(super) fn start(manager: &mut ConnectionManager, id: ControlId) {
    let proto::Stage::Client(stage) = &mut manager.controls[id].stage else { return };
    (stage.cookie, stage.started, stage.lane_socket) = (ucs::random_u64(), Instant::now(), None);
    let mut interfaces = manager.local.address.identity().interfaces.iter();
    if !interfaces.any(|interface| interface.attributes.has(Features::SOCKET)) {
        return send_connect(manager, id, None);
    }
    // Only one socket can have the program's port, and the server sees that of the second.
    let mut local_address = stage.options.local_address;
    local_address.iter_mut().for_each(|address| address.set_port(0));
    let greeting = Message::LaneSocket { cookie: stage.cookie };
    let dial = Dial::new(DialPurpose::ClientLane, greeting, vec![Target::Tcp(stage.address)]);
    let dial = dial.of_client(local_address, stage.started);
    manager.start_dial(id, dial);
}

pub(super) fn on_lane_welcome(manager: &mut ConnectionManager, id: ControlId, socket: SocketId) {
    manager.complete_dial(id);
    let lane_socket = manager.remove_socket(socket);
    send_connect(manager, id, lane_socket);
}

fn send_connect(manager: &mut ConnectionManager, id: ControlId, lane_socket: Option<Fd>) {
    let proto::Stage::Client(stage) = &mut manager.controls[id].stage else { return };
    let greeting = Message::Connect {
        from: manager.local.address.identity_bytes(),
        client_id: manager.local.client_id.filter(|_| !stage.options.hides_client_id),
        cookie: lane_socket.is_some().then_some(stage.cookie),
        is_watched: !stage.options.rides_out_outages,
    };
    stage.lane_socket = lane_socket;
    let dial = Dial::new(DialPurpose::Client, greeting, vec![Target::Tcp(stage.address)]);
    let dial = dial.of_client(stage.options.local_address, stage.started);
    manager.start_dial(id, dial);
}

pub(super) fn on_accepted(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    identity: &[u8],
    their_id: u64,
) -> Result<()> {
    let peer = Address::from_identity_bytes(identity)?;
    let ends = SocketAddresses::of(manager.sockets.fd(socket))?;
    let control = &mut manager.controls[id];
    let proto::Stage::Client(stage) = &mut control.stage else { return Ok(()) };
    let (lane_socket, is_watched) = (stage.lane_socket.take(), control.is_watched);
    (control.peer, control.origin.addresses) = (peer.clone(), Some(ends));
    lane_socket.iter().try_for_each(|socket| manager.set_options(socket, is_watched))?;
    manager.complete_dial(id);
    lanes::begin(manager, id, socket, Some(their_id));
    lanes::with_negotiation(manager, id, |negotiation, local| {
        negotiation.restrict_to(local, lane_socket, ends)
    });

    let mut interfaces = manager.local.address.identity().interfaces.iter();
    let needs_descriptors = interfaces.any(|interface| interface.attributes.reaches(Reach::Host));
    match manager.local.unix_socket_of(&peer).filter(|_| needs_descriptors) {
        Some(target) => {
            let greeting = Message::MoveToUnix { to: Credentials::of(&peer), control: their_id };
            manager.start_dial(id, Dial::new(DialPurpose::ClientUnix, greeting, vec![target]));
        }
        None => lanes::offer(manager, id),
    }
    Ok(())
}

pub(super) fn on_unix_welcome(manager: &mut ConnectionManager, id: ControlId, socket: SocketId) {
    manager.complete_dial(id);
    lanes::move_to(manager, id, socket);
    lanes::offer(manager, id);
}

pub(super) fn on_rejection(manager: &mut ConnectionManager, id: ControlId, reason: &str) {
    let error = format!("{}: {}", manager.controls[id].peer, printable(reason));
    manager.end_control(id, Error::Rejected(error.into()));
}
