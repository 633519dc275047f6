//! The server's side of a connection by socket address.
//!
//! ```text
//! client                            listener
//!   Spare(ticket)             ->                  on a first socket, if it could use one as a lane
//!                             <-    LaneWelcome
//!   Knock(address, ticket)    ->                  on a second
//!                             <-    Accepted(address), or Rejection, when the program says
//!   (on one host: Shortcut and LaneWelcome on a Unix socket, which takes the second's place)
//!   (then offers and answers, as on any link)
//! ```
//!
//! Both sockets are there before the program is asked. So any worker can take them over, the
//! listener can close meanwhile, and no other address is ever dialled.

use std::net::SocketAddr;
use std::sync::Arc;

use socket2::SockRef;
use ucs::event::Interest;
use ucs::fork::{Fd, Process};
use ucs::{OsContext, Result};

use super::channel::Channel;
use super::links::{Link, Stage};
use super::message::{Message, printable};
use super::socket::Target;
use super::switchboard::{Door, LineId, Purpose, STRANGER_TIME, Switchboard, Timer};
use super::{DoorId, LinkId, Mail, Origin, Sockets};
use crate::Address;

/// The most clients that wait at one listener, and the most that are between their two sockets.
const MAX_WAITING: usize = 4096;

/// A client that waits for the program's answer.
pub(crate) struct Caller {
    pub sockets: Sockets,
    pub client_id: Option<u64>,
    pub peer: Address,
    /// `None` once it has been answered.
    control: Option<Fd>,
    spare: Option<Fd>,
    is_watched: bool,
    pub process: Process,
    _seat: Arc<()>,
}

impl Caller {
    pub(crate) fn reject(&mut self, reason: &str) {
        if let Some(socket) = self.control.take().filter(|_| self.process.is_current()) {
            // A client that cannot be told sees its socket close.
            let _ = Channel::new(socket).send(Message::Rejection { reason: printable(reason) });
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.reject("the server did not accept it");
    }
}

impl Switchboard {
    pub(super) fn open_door(&mut self, address: SocketAddr) -> Result<(DoorId, SocketAddr)> {
        let socket =
            Target::Tcp(address).listen().or_cannot(format_args!("listen on {address}"))?;
        let bound = SockRef::from(&socket).local_addr().or_cannot("read a listener's address")?;
        let door = self.add_door(Door { socket, seats: Some(Arc::new(())) })?;
        Ok((door, bound.as_socket().unwrap_or(address)))
    }

    /// The first message of a connection to one of the program's listeners.
    pub(super) fn on_visitor(
        &mut self,
        line: LineId,
        door: DoorId,
        message: Message,
    ) -> Result<()> {
        let seats = self.doors.get(&door).and_then(|door| door.seats.clone());
        let seat = seats.ok_or_else(|| ucs::error!(Rejected, "the listener has closed"))?;
        // The door has one reference, and this visitor another.
        if Arc::strong_count(&seat) - 2 >= MAX_WAITING || self.spares.len() >= MAX_WAITING {
            return Err(ucs::error!(ExceedsLimit, "{MAX_WAITING} clients are waiting already"));
        }
        let socket = &self.lines[line].channel.socket;
        self.tune(socket, matches!(message, Message::Knock { is_watched: true, .. }))?;
        match message {
            Message::Spare { ticket } if !self.spares.contains_key(&ticket) => {
                self.repurpose(line, Some(Purpose::Spare(ticket)));
                self.spares.insert(ticket, line);
                self.set_timer(Timer::Stranger(line), STRANGER_TIME);
                self.send(line, Message::LaneWelcome)
            }
            Message::Knock { from, client_id, ticket, is_watched } => {
                let sockets = Sockets::of(socket)?;
                let peer = Address::from_identity_bytes(&from)?;
                let spare = ticket.map(|ticket| self.take_spare(ticket)).transpose()?;
                let control = self.remove_line(line);
                let caller = Caller {
                    sockets,
                    client_id,
                    peer,
                    control,
                    spare,
                    is_watched,
                    process: Process::current(),
                    _seat: seat,
                };
                self.mailbox.post(Mail::Caller { door, caller });
                Ok(())
            }
            other => Err(other.into_error()),
        }
    }

    fn take_spare(&mut self, ticket: u64) -> Result<Fd> {
        let spare = self.spares.get(&ticket).copied().and_then(|line| self.remove_line(line));
        spare.ok_or_else(|| {
            ucs::error!(Rejected, "the first of the client's two sockets is not at this listener")
        })
    }

    pub(super) fn accept_caller(&mut self, mut caller: Caller, is_watched: bool) -> Result<LinkId> {
        let is_watched = is_watched || caller.is_watched;
        let socket = caller.control.take().ok_or_else(uct::transport::hung_up)?;
        let id = self.add_private_link(&caller.peer, is_watched);
        self.links[id].origin = Origin { sockets: Some(caller.sockets), twin: None };
        let address = self.local.address.identity_bytes();
        let answered =
            self.add_line(socket, Purpose::Control(id), Interest::READ).and_then(|line| {
                let mut negotiation = self.take_control(id, line);
                caller.spare.iter().try_for_each(|spare| self.tune(spare, is_watched))?;
                negotiation.set_spare(caller.spare.take());
                self.links[id].stage = Stage::Answering(negotiation);
                self.watch(line, is_watched)?;
                self.send(line, Message::Accepted { address, link: id.to_bits(), is_watched })
            });
        if let Err(error) = answered {
            self.give_up(id, &error);
        }
        Ok(id)
    }

    /// Moves an accepted client's link to a Unix socket, which can carry descriptors.
    pub(super) fn on_shortcut(&mut self, line: LineId, link: u64) -> Result<()> {
        let id = LinkId::from_bits(link).filter(|&id| {
            matches!(
                self.links.get(id),
                Some(Link { stage: Stage::Answering(_), is_private: true, .. })
            )
        });
        let id = id.ok_or_else(|| ucs::error!(Rejected, "no handshake expects this socket"))?;
        self.send(line, Message::LaneWelcome)?;
        self.move_control(id, line);
        Ok(())
    }
}
