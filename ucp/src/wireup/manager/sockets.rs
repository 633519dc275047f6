//! A connection manager's listening and connected sockets, in one event set.

use std::collections::HashMap;
use std::mem;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use ucs::event::{EventSet, Interest};
use ucs::fork::Fd;
use ucs::ptr_map::PtrMap;
use ucs::{Error, Result, log_warn};

use crate::wireup::channel::Channel;
use crate::wireup::message::Frame;
use crate::wireup::{ControlId, ListenerId, SocketId};

/// Accepting pauses while this many accepted sockets have not sent their first message.
const MAX_PENDING: usize = 256;

/// What a connected socket is being used for.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// The socket was accepted, and has not sent its first message. The listener is given if it is
    /// one of the program's, and not one of the worker's own.
    PendingAccept(Option<ListenerId>),
    /// A client has left the socket for its lane, and will name it by this cookie.
    LaneSocket(u64),
    /// The socket waits for the worker's counters.
    Inspector,
    /// The socket's `Hello` has crossed ours, and waits until we know what became of that.
    Crossed,
    /// The socket is the present attempt of this connection's dial.
    Dialling(ControlId),
    /// The socket carries this control connection.
    Control(ControlId),
}

pub(crate) enum Ready {
    Listener(ListenerId),
    Socket(SocketId),
}

/// No more sockets can be accepted for now.
pub(super) struct MustPause;

pub(crate) struct Sockets {
    events: EventSet,
    connected: PtrMap<Socket>,
    /// Each listening socket, with whether it is one of the program's listeners.
    listeners: HashMap<ListenerId, (Fd, bool)>,
    next_listener: ListenerId,
    is_accepting: bool,
    /// The number of sockets whose role is [`Role::PendingAccept`].
    pending: usize,
    is_out_of_descriptors: bool,
}

struct Socket {
    channel: Channel,
    role: Role,
    interest: Interest,
}

impl Sockets {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            events: EventSet::new()?,
            connected: PtrMap::new(),
            listeners: HashMap::new(),
            next_listener: 0,
            is_accepting: true,
            pending: 0,
            is_out_of_descriptors: false,
        })
    }

    /// The descriptor that turns readable when [`Self::poll`] has something.
    pub(super) fn descriptor(&self) -> (RawFd, Interest) {
        (self.events.as_fd().as_raw_fd(), Interest::READ)
    }

    /// The sockets that are ready. A listener's token is its id, which is never the id of a socket.
    pub(super) fn poll(&self) -> impl Iterator<Item = Ready> + use<> {
        // Waiting on a set that we own cannot fail.
        self.events.wait(Some(Duration::ZERO)).into_iter().flatten().map(|event| {
            SocketId::from_bits(event.token)
                .map_or(Ready::Listener(event.token as ListenerId), Ready::Socket)
        })
    }

    pub(crate) fn add_listener(&mut self, socket: Fd, is_programs: bool) -> Result<ListenerId> {
        let id = self.next_listener;
        if self.is_accepting {
            self.events.add(&socket, id.into(), Interest::READ)?;
        }
        self.listeners.insert(id, (socket, is_programs));
        self.next_listener += 1;
        Ok(id)
    }

    pub(crate) fn remove_listener(&mut self, id: ListenerId) {
        self.listeners.remove(&id).into_iter().for_each(|(socket, _)| self.events.remove(&socket));
    }

    /// Accepts one socket, if any is waiting.
    pub(super) fn accept(&mut self, listener: ListenerId) -> Result<Option<SocketId>, MustPause> {
        if self.pending >= MAX_PENDING {
            return Err(MustPause);
        }
        let Some((socket, is_programs)) = self.listeners.get(&listener) else { return Ok(None) };
        let role = Role::PendingAccept(is_programs.then_some(listener));
        let accepted = match accept_with(socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) => self.add(socket.into(), role, Interest::READ),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return Ok(None),
            Err(error) => Err(Error::os("accept a connection", error)),
        };
        let has_warned = mem::replace(&mut self.is_out_of_descriptors, accepted.is_err());
        accepted.map(Some).map_err(|error| {
            if !has_warned {
                log_warn!("{error}; trying again");
            }
            MustPause
        })
    }

    pub(super) fn pause_accepting(&mut self) {
        self.is_accepting = false;
        self.listeners.values().for_each(|(socket, _)| self.events.remove(socket));
    }

    /// Says whether every listener is being watched again.
    pub(super) fn resume_accepting(&mut self) -> bool {
        self.is_accepting = true;
        self.listeners
            .iter()
            .all(|(&id, (socket, _))| self.events.add(socket, id.into(), Interest::READ).is_ok())
    }

    pub(crate) fn add(&mut self, socket: Fd, role: Role, interest: Interest) -> Result<SocketId> {
        let id = self.connected.insert(Socket { channel: Channel::new(socket), role, interest });
        if let Err(error) = self.events.add(self.fd(id), id.to_bits(), interest) {
            self.connected.remove(id);
            return Err(error);
        }
        self.pending += usize::from(matches!(role, Role::PendingAccept(_)));
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: SocketId) -> Option<(Fd, Role)> {
        let Socket { channel, role, .. } = self.connected.remove(id)?;
        self.pending -= usize::from(matches!(role, Role::PendingAccept(_)));
        self.events.remove(&channel.socket);
        Some((channel.socket, role))
    }

    /// The socket's role, unless it has been removed.
    pub(crate) fn role(&self, id: SocketId) -> Option<Role> {
        self.connected.get(id).map(|socket| socket.role)
    }

    /// Returns the earlier role. The new one must not be [`Role::PendingAccept`].
    pub(super) fn set_role(&mut self, id: SocketId, role: Role) -> Role {
        let earlier = mem::replace(&mut self.connected[id].role, role);
        self.pending -= usize::from(matches!(earlier, Role::PendingAccept(_)));
        earlier
    }

    pub(crate) fn fd(&self, id: SocketId) -> &Fd {
        &self.connected[id].channel.socket
    }

    pub(crate) fn send(&mut self, id: SocketId, frame: impl Into<Frame>) -> Result<()> {
        self.connected[id].channel.send(frame)?;
        self.update_interest(id)
    }

    /// Writes what is waiting, and returns the next frame if all of that has arrived.
    pub(super) fn receive(&mut self, id: SocketId) -> Result<Option<Frame>> {
        let channel = &mut self.connected[id].channel;
        channel.flush()?;
        channel.receive()
    }

    /// Watches the socket for room if it has frames to write, and otherwise only for input.
    pub(super) fn update_interest(&mut self, id: SocketId) -> Result<()> {
        let Some(socket) = self.connected.get_mut(id) else { return Ok(()) };
        let mut interest = Interest::READ;
        interest.set(Interest::WRITE, socket.channel.has_backlog());
        if interest != socket.interest {
            self.events.modify(&socket.channel.socket, id.to_bits(), interest)?;
            socket.interest = interest;
        }
        Ok(())
    }
}
