//! A connection manager's listening and connected sockets, in one event set.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::mem;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use ucs::event::{EventSet, Interest, Signal};
use ucs::fork::Fd;
use ucs::ptr_map::PtrMap;
use ucs::{Error, OsContext, Result, log_error};

use crate::tls::Session;
use crate::wireup::channel::Channel;
use crate::wireup::message::{Frame, Message};
use crate::wireup::target::start_listening;
use crate::wireup::{ControlId, ListenerId, SocketId};

/// A handshake that takes longer than this waits for a stopped peer, and holds no other back.
pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(1);

/// What a connected socket is being used for.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// The socket was accepted, and has not sent its first message. The listener is given if it is
    /// one of the program's, and not one of the worker's own.
    PendingAccept(Option<ListenerId>),
    /// The socket waits for the worker's counters.
    Inspector,
    /// The socket's `Hello` has crossed ours, and waits until we know what became of that.
    Crossed,
    /// The socket is one attempt of this connection's dial.
    Dialling(ControlId),
    /// The socket carries this control connection.
    Control(ControlId),
    /// The socket's last frame has been queued, and the peer closes it on reading that.
    Closing,
}

pub(crate) enum Ready {
    Listener(ListenerId),
    Socket(SocketId),
}

pub(crate) struct Sockets {
    events: EventSet,
    connected: PtrMap<Socket>,
    /// Each listening socket, with whether it is one of the program's listeners.
    listeners: HashMap<ListenerId, (Fd, bool)>,
    next_listener: ListenerId,
    /// The worker's TCP sockets, until they start to listen.
    reserved: Vec<Fd>,
    is_accepting: bool,
    /// The sockets whose role is [`Role::PendingAccept`], oldest first.
    pending: BTreeSet<(Instant, SocketId)>,
    /// The sockets of the handshakes and requests that are under way, oldest first.
    temporary: BTreeSet<(Instant, SocketId)>,
    /// The sockets whose channels are congested, in the order in which they are tried again.
    congested: VecDeque<SocketId>,
    /// A descriptor that is given up in order to tell a caller that there are no others.
    spare: Option<Signal>,
}

struct Socket {
    channel: Channel,
    role: Role,
    interest: Interest,
    opened: Instant,
    /// Whether the socket is in [`Sockets::congested`].
    is_listed: bool,
}

impl Sockets {
    pub(super) fn new(reserved: Vec<Fd>) -> Result<Self> {
        Ok(Self {
            events: EventSet::new()?,
            connected: PtrMap::new(),
            listeners: HashMap::new(),
            next_listener: 0,
            reserved,
            is_accepting: true,
            pending: BTreeSet::new(),
            temporary: BTreeSet::new(),
            congested: VecDeque::new(),
            spare: Some(Signal::new()?),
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

    pub(crate) fn has_ready(&self) -> bool {
        self.poll().next().is_some()
    }

    pub(crate) fn open_ports(&mut self) {
        for socket in mem::take(&mut self.reserved) {
            let listening = start_listening(&socket).or_cannot("listen on the worker's TCP port");
            if let Err(error) = listening.and_then(|()| self.add_listener(socket, false)) {
                log_error!("{error}");
            }
        }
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
    pub(super) fn accept(&mut self, listener: ListenerId) -> Result<Option<SocketId>> {
        let Some((socket, is_programs)) = self.listeners.get(&listener) else { return Ok(None) };
        if self.spare.is_none() {
            self.spare = Signal::new().ok();
        }
        let role = Role::PendingAccept(is_programs.then_some(listener));
        match accept_with(socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) => self.add(Channel::new(socket.into()), role, Interest::READ).map(Some),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            Err(error) => Err(Error::os("accept a connection", error)),
        }
    }

    /// Tells the next caller at `listener` the `reason` why it cannot be accepted, and says whether it could.
    pub(super) fn turn_away(&mut self, listener: ListenerId, reason: &Error) -> bool {
        let Some((listener, _)) = self.listeners.get(&listener) else { return true };
        self.spare = None;
        let accepted = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let refusal = Message::Refusal { reason: reason.to_string() };
        let refused = accepted.map(|socket| Channel::new(socket.into()).send(refusal));
        self.spare = Signal::new().ok();
        refused.is_ok()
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

    /// The socket that has waited longest for its first message, if more than `keep` are waiting.
    pub(super) fn oldest_pending(&self, keep: usize) -> Option<SocketId> {
        self.pending.first().filter(|_| self.pending.len() > keep).map(|&(_, id)| id)
    }

    /// The number of sockets that should soon be closed, or handed to a lane.
    pub(super) fn temporary_count(&mut self) -> usize {
        while self.temporary.first().is_some_and(|(opened, _)| opened.elapsed() > HANDSHAKE_TIME) {
            self.temporary.pop_first();
        }
        self.temporary.len()
    }

    /// Records that a socket stays open for as long as its connection.
    pub(crate) fn keep(&mut self, id: SocketId) {
        self.temporary.remove(&(self.connected[id].opened, id));
    }

    pub(crate) fn add(
        &mut self,
        channel: Channel,
        role: Role,
        interest: Interest,
    ) -> Result<SocketId> {
        let opened = Instant::now();
        let id =
            self.connected.insert(Socket { channel, role, interest, opened, is_listed: false });
        if let Err(error) = self.events.add(self.fd(id), id.to_bits(), interest) {
            self.connected.remove(id);
            return Err(error);
        }
        let is_pending = matches!(role, Role::PendingAccept(_));
        if is_pending { &mut self.pending } else { &mut self.temporary }.insert((opened, id));
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: SocketId) -> Option<(Channel, Role)> {
        let Socket { channel, role, opened, .. } = self.connected.remove(id)?;
        self.pending.remove(&(opened, id));
        self.temporary.remove(&(opened, id));
        self.events.remove(&channel.socket);
        Some((channel, role))
    }

    /// The socket's role, unless it has been removed.
    pub(crate) fn role(&self, id: SocketId) -> Option<Role> {
        self.connected.get(id).map(|socket| socket.role)
    }

    /// Returns the earlier role. The new one must not be [`Role::PendingAccept`].
    pub(super) fn set_role(&mut self, id: SocketId, role: Role) -> Role {
        let socket = &mut self.connected[id];
        self.temporary.extend(self.pending.take(&(socket.opened, id)));
        mem::replace(&mut socket.role, role)
    }

    pub(crate) fn fd(&self, id: SocketId) -> &Fd {
        &self.connected[id].channel.socket
    }

    pub(crate) fn session(&mut self, id: SocketId) -> &mut Option<Session> {
        &mut self.connected[id].channel.session
    }

    pub(crate) fn send(&mut self, id: SocketId, frame: impl Into<Frame>) -> Result<()> {
        self.connected[id].channel.send(frame)?;
        self.update_interest(id)
    }

    /// Whether the kernel has yet to take some of the socket's frames.
    pub(crate) fn has_backlog(&self, id: SocketId) -> bool {
        self.connected[id].channel.has_backlog()
    }

    /// Writes what is waiting, and returns the next frame if all of that has arrived. A peer that has
    /// closed may have said why, so its frames come before the error of the write.
    pub(super) fn receive(&mut self, id: SocketId) -> Result<Option<Frame>> {
        let channel = &mut self.connected[id].channel;
        let written = channel.flush();
        channel.receive()?.map_or(written.map(|()| None), |frame| Ok(Some(frame)))
    }

    /// Watches the socket for room if it has frames to write, and otherwise only for input.
    pub(super) fn update_interest(&mut self, id: SocketId) -> Result<()> {
        let Some(socket) = self.connected.get_mut(id) else { return Ok(()) };
        if socket.channel.is_congested && !mem::replace(&mut socket.is_listed, true) {
            self.congested.push_back(id);
        }
        let mut interest = Interest::READ;
        interest.set(Interest::WRITE, socket.channel.has_backlog() && !socket.channel.is_congested);
        if interest != socket.interest {
            self.events.modify(&socket.channel.socket, id.to_bits(), interest)?;
            socket.interest = interest;
        }
        Ok(())
    }

    /// Tries the congested sockets in order, up to the first that is still congested, and says
    /// whether there is one. Any other error comes back when its socket is next served.
    pub(super) fn resend(&mut self) -> bool {
        while let Some(&id) = self.congested.front() {
            if let Some(socket) = self.connected.get_mut(id) {
                let _ = socket.channel.flush();
                if socket.channel.is_congested {
                    return true;
                }
                socket.is_listed = false;
                let _ = self.update_interest(id);
            }
            self.congested.pop_front();
        }
        false
    }
}
