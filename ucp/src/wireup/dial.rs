//! The client's side of a connection by socket address. [`doors`](super::doors) has the protocol.

use std::net::SocketAddr;

use ucs::Result;
use ucs::fork::Fd;
use uct::{Features, Reach};

use super::calls::{Aim, Call};
use super::links::{Stage, credentials};
use super::message::{Message, printable};
use super::socket::Target;
use super::switchboard::{LineId, Switchboard};
use super::{LinkId, Sockets};
use crate::{Address, Error};

/// A link that the server has not accepted yet.
pub(super) struct Visit {
    address: SocketAddr,
    ticket: u64,
    spare: Option<Fd>,
}

impl Switchboard {
    /// `stand_in` names the server until it has said who it is.
    pub(super) fn dial(&mut self, address: SocketAddr, stand_in: &Address) -> LinkId {
        let (id, ticket) = (self.add_private_link(stand_in), ucs::random_u64());
        self.links[id].stage = Stage::Visiting(Visit { address, ticket, spare: None });
        let mut ports = self.local.address.identity().ports.iter();
        if ports.any(|port| port.profile.has(Features::SOCKET)) {
            let targets = vec![Target::Tcp(address)];
            self.start_call(id, Call::new(Aim::Spare, Message::Spare { ticket }, targets));
        } else {
            self.knock(id, None);
        }
        id
    }

    pub(super) fn knock(&mut self, id: LinkId, spare: Option<Fd>) {
        let Stage::Visiting(visit) = &mut self.links[id].stage else { return };
        let hello = Message::Knock {
            from: self.local.address.as_bytes().to_vec(),
            client_id: self.local.client_id,
            ticket: spare.is_some().then_some(visit.ticket),
        };
        visit.spare = spare;
        let targets = vec![Target::Tcp(visit.address)];
        self.start_call(id, Call::new(Aim::Knock, hello, targets));
    }

    pub(super) fn on_accepted(
        &mut self,
        id: LinkId,
        line: LineId,
        address: &[u8],
        their_name: u64,
    ) -> Result<()> {
        let peer = Address::from_bytes(address).map_err(|e| ucs::error!(Rejected, "{e}"))?;
        let sockets = Sockets::of(&self.lines[line].channel.socket)?;
        let link = &mut self.links[id];
        let Stage::Visiting(visit) = &mut link.stage else { return Ok(()) };
        let spare = visit.spare.take();
        (link.call, link.peer, link.origin.sockets) = (None, peer.clone(), Some(sockets));
        let mut negotiation = self.take_control(id, line);
        negotiation.confine(&self.local, spare, sockets);
        self.links[id].stage = Stage::Offering(negotiation, their_name);

        let ports = &self.local.address.identity().ports;
        let is_for_host = ports.iter().any(|port| port.profile.reaches(Reach::Host));
        if let Some(target) = self.local.unix_socket_of(&peer).filter(|_| is_for_host) {
            let hello = Message::Shortcut { to: credentials(&peer), link: their_name };
            self.start_call(id, Call::new(Aim::Shortcut, hello, vec![target]));
        } else {
            self.make_offer(id);
        }
        Ok(())
    }

    pub(super) fn on_rejected(&mut self, id: LinkId, reason: &str) {
        let error = format!("{}: {}", self.links[id].peer, printable(reason));
        self.end_link(id, Error::Rejected(error.into()));
    }
}
