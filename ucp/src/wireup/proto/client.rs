//! The client's side of a connection by socket address. [`doors`](super::doors) has the protocol.

use std::net::SocketAddr;
use std::time::Instant;

use ucs::Result;
use ucs::fork::Fd;
use uct::{Features, Reach};

use super::calls::{Aim, Call};
use super::links::{Stage, credentials};
use super::message::{Message, printable};
use super::socket::Target;
use super::switchboard::{LineId, Switchboard};
use super::{LinkId, Sockets};
use crate::raw::drop_in::EndpointOptions;
use crate::{Address, Error};

/// A link that the server has not accepted yet.
pub(super) struct Visit {
    address: SocketAddr,
    ticket: u64,
    options: EndpointOptions,
    started: Instant,
    spare: Option<Fd>,
}

impl Switchboard {
    /// `placeholder` names the server until it has said who it is.
    pub(super) fn dial(
        &mut self,
        address: SocketAddr,
        placeholder: &Address,
        options: EndpointOptions,
    ) -> LinkId {
        let (id, started) =
            (self.add_private_link(placeholder, !options.rides_out_outages), Instant::now());
        self.links[id].stage =
            Stage::Visiting(Visit { address, ticket: 0, options, started, spare: None });
        self.start_visit(id);
        id
    }

    pub(super) fn start_visit(&mut self, id: LinkId) {
        let Stage::Visiting(visit) = &mut self.links[id].stage else { return };
        (visit.ticket, visit.started, visit.spare) = (ucs::random_u64(), Instant::now(), None);
        let mut interfaces = self.local.address.identity().interfaces.iter();
        if !interfaces.any(|interface| interface.attributes.has(Features::SOCKET)) {
            return self.knock(id, None);
        }
        let hello = Message::Spare { ticket: visit.ticket };
        let mut call = Call::new(Aim::Spare, hello, vec![Target::Tcp(visit.address)]);
        // Only one socket can have the program's interface, and the server sees that of the second.
        call.local_address = visit.options.local_address;
        call.local_address.iter_mut().for_each(|address| address.set_port(0));
        self.start_call(id, call);
    }

    pub(super) fn knock(&mut self, id: LinkId, spare: Option<Fd>) {
        let Stage::Visiting(visit) = &mut self.links[id].stage else { return };
        let hello = Message::Knock {
            from: self.local.address.identity_bytes(),
            client_id: self.local.client_id.filter(|_| !visit.options.hides_client_id),
            ticket: spare.is_some().then_some(visit.ticket),
            is_watched: !visit.options.rides_out_outages,
        };
        visit.spare = spare;
        let mut call = Call::new(Aim::Knock, hello, vec![Target::Tcp(visit.address)]);
        (call.local_address, call.started) = (visit.options.local_address, visit.started);
        self.start_call(id, call);
    }

    pub(super) fn on_accepted(
        &mut self,
        id: LinkId,
        line: LineId,
        address: &[u8],
        their_name: u64,
    ) -> Result<()> {
        let peer = Address::from_identity_bytes(address)?;
        let sockets = Sockets::of(&self.lines[line].channel.socket)?;
        let link = &mut self.links[id];
        let Stage::Visiting(visit) = &mut link.stage else { return Ok(()) };
        let spare = visit.spare.take();
        (link.call, link.peer, link.origin.sockets) = (None, peer.clone(), Some(sockets));
        spare.iter().try_for_each(|spare| self.tune(spare, self.links[id].is_watched))?;
        let mut negotiation = self.take_control(id, line);
        negotiation.confine(&self.local, spare, sockets);
        self.links[id].stage = Stage::Offering(negotiation, their_name);

        let interfaces = &self.local.address.identity().interfaces;
        let is_for_host =
            interfaces.iter().any(|interface| interface.attributes.reaches(Reach::Host));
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
