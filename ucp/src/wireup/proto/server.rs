//! The server's side of a connection by socket address.
//!
//! ```text
//! client                            listener
//!   Connect(identity)   ->
//!                       <-    Accepted(identity), or Rejection, when the program has decided
//!   MoveToUnix          ->                  on one host: on a Unix socket
//!                       <-    LaneWelcome
//!   (then the negotiation of lanes)
//! ```
//!
//! The one TCP socket becomes the tcp lane, and no other address is dialled. So any worker can accept
//! the client, the listener can close meanwhile, and a load balancer may stand between the two.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use socket2::SockRef;
use ucs::event::Interest;
use ucs::fork::Process;
use ucs::{OsContext, Result};

use crate::Address;
use crate::tls::Encryption;
use crate::wireup::channel::Channel;
use crate::wireup::manager::{ConnectionManager, Role};
use crate::wireup::message::{Message, printable};
use crate::wireup::proto::{self, lanes};
use crate::wireup::target::{SocketAddresses, Target};
use crate::wireup::{ControlId, ListenerId, SocketId, WireupEvent};

/// The most clients that wait at one listener.
const MAX_WAITING: usize = 4096;

#[derive(Default)]
pub(crate) struct State {
    /// For each of the program's listeners, a reference that its waiting clients share. Its count
    /// tells how many of them there are.
    backlogs: HashMap<ListenerId, Arc<()>>,
}

/// A client that waits for the program's answer.
pub(crate) struct WaitingClient {
    pub addresses: SocketAddresses,
    pub client_id: Option<u64>,
    pub peer: Address,
    pub process: Process,
    /// The client's socket, until it has been answered.
    socket: Option<Channel>,
    /// The client's id for the connection.
    control: u64,
    is_watched: bool,
    _backlog: Arc<()>,
}

impl WaitingClient {
    pub(crate) fn reject(&mut self, reason: &str) {
        if let Some(mut socket) = self.socket.take().filter(|_| self.process.is_current()) {
            // A client that cannot be told sees its socket close.
            let _ = socket.send(Message::Rejection { reason: printable(reason) });
        }
    }
}

impl Drop for WaitingClient {
    fn drop(&mut self) {
        self.reject("the server did not accept it");
    }
}

/// Opens a listener, and returns it with the address that it has been given.
pub(crate) fn open(
    manager: &mut ConnectionManager,
    address: SocketAddr,
) -> Result<(ListenerId, SocketAddr)> {
    manager.settings().encryption.as_ref().map(Encryption::as_listener).transpose()?;
    let socket = Target::Tcp(address).listen().or_cannot(format_args!("listen on {address}"))?;
    let bound = SockRef::from(&socket).local_addr().or_cannot("read a listener's address")?;
    let listener = manager.sockets.add_listener(socket, true)?;
    manager.protocols.server.backlogs.insert(listener, Arc::new(()));
    Ok((listener, bound.as_socket().unwrap_or(address)))
}

pub(crate) fn close(manager: &mut ConnectionManager, listener: ListenerId) {
    manager.sockets.remove_listener(listener);
    manager.protocols.server.backlogs.remove(&listener);
}

/// Handles the first message of a socket that has connected to one of the program's listeners.
pub(super) fn on_greeting(
    manager: &mut ConnectionManager,
    socket: SocketId,
    listener: ListenerId,
    message: Message,
) -> Result<()> {
    let Message::Connect { from, client_id, control, is_watched } = message else {
        return Err(message.into_error());
    };
    let backlog = manager.protocols.server.backlogs.get(&listener);
    let backlog = backlog.ok_or_else(|| ucs::error!(Rejected, "the listener has closed"))?;
    if Arc::strong_count(backlog) > MAX_WAITING {
        return Err(ucs::error!(ExceedsLimit, "{MAX_WAITING} clients are waiting already"));
    }
    manager.set_options(manager.sockets.fd(socket), is_watched)?;
    let client = WaitingClient {
        addresses: SocketAddresses::of(manager.sockets.fd(socket))?,
        client_id,
        peer: manager.local.read_peer(&from)?,
        process: Process::current(),
        control,
        is_watched,
        _backlog: Arc::clone(backlog),
        socket: manager.remove_socket(socket),
    };
    manager.mailbox.post(WireupEvent::Client(listener, client));
    Ok(())
}

/// Accepts a client, which may have come to another worker's listener.
pub(crate) fn accept(
    manager: &mut ConnectionManager,
    mut client: WaitingClient,
    is_watched: bool,
) -> Result<ControlId> {
    let is_watched = is_watched || client.is_watched;
    let socket = client.socket.take().ok_or_else(uct::transport::hung_up)?;
    let id = manager.add_control(&client.peer, proto::Stage::Accepting, is_watched);
    manager.controls[id].origin.addresses = Some(client.addresses);
    manager.controls[id].their_id = client.control;
    let answered =
        manager.sockets.add(socket, Role::Control(id), Interest::READ).and_then(|socket| {
            lanes::begin(manager, id, socket, false)?;
            manager.watch(id, socket, is_watched)?;
            let address = manager.local.address.identity_bytes();
            manager.send(id, Message::Accepted { address, control: id.to_bits(), is_watched })
        });
    if let Err(error) = answered {
        manager.give_up(id, &error);
    }
    Ok(id)
}

/// Moves an accepted client's handshake to a Unix socket, which can carry descriptors.
pub(super) fn on_move_to_unix(
    manager: &mut ConnectionManager,
    socket: SocketId,
    id: u64,
) -> Result<()> {
    let is_accepted = |&id: &ControlId| {
        lanes::is_callee(manager, id) && manager.controls[id].origin.addresses.is_some()
    };
    let id = ControlId::from_bits(id).filter(is_accepted);
    let id = id.ok_or_else(|| ucs::error!(Rejected, "no handshake expects this socket"))?;
    manager.sockets.send(socket, Message::LaneWelcome)?;
    lanes::move_to(manager, id, socket);
    Ok(())
}
