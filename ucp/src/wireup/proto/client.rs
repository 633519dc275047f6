//! The client's side of a connection by socket address. The server's module shows the handshake.

use std::net::SocketAddr;

use ucs::Result;
use uct::Reach;

use crate::wireup::manager::{ConnectionManager, Dial, DialPurpose};
use crate::wireup::message::{Credentials, Message, printable};
use crate::wireup::proto::{self, lanes};
use crate::wireup::target::{SocketAddresses, Target};
use crate::wireup::{ControlId, EndpointOptions, SocketId};
use crate::{Address, Error};

/// Connects to the listener at `address`. `placeholder` names the server until that answers.
pub(crate) fn connect(
    manager: &mut ConnectionManager,
    address: SocketAddr,
    placeholder: &Address,
    options: EndpointOptions,
) -> ControlId {
    let is_watched = !options.rides_out_outages;
    let id = manager.add_control(placeholder, proto::Stage::Client, is_watched);
    let greeting = Message::Connect {
        from: manager.local.address.identity_bytes(),
        client_id: manager.local.client_id.filter(|_| !options.hides_client_id),
        control: id.to_bits(),
        is_watched,
    };
    let mut dial = Dial::new(DialPurpose::Client, greeting, vec![Target::Tcp(address)]);
    dial.local_address = options.local_address;
    manager.start_dial(id, dial);
    id
}

pub(super) fn on_accepted(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    identity: &[u8],
    their_id: u64,
) -> Result<()> {
    let peer = manager.local.read_peer(identity)?;
    let ends = SocketAddresses::of(manager.sockets.fd(socket))?;
    let control = &mut manager.controls[id];
    (control.peer, control.their_id, control.origin.addresses) =
        (peer.clone(), their_id, Some(ends));
    manager.complete_dial(id);
    lanes::begin(manager, id, socket, true)?;
    lanes::with_negotiation(manager, id, |negotiation, local| {
        negotiation.restrict_to_socket(local)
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
    manager.controls[id].route = manager.complete_dial(id);
    lanes::move_to(manager, id, socket);
    lanes::offer(manager, id);
}

pub(super) fn on_rejection(manager: &mut ConnectionManager, id: ControlId, reason: &str) {
    let error = format!("{}: {}", manager.controls[id].peer, printable(reason));
    manager.end_control(id, Error::Rejected(error.into()));
}
