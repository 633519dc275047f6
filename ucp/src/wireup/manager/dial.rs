//! Dialling a peer. Its addresses are tried side by side, each a moment after the one before, and
//! our first message goes to the first that answers.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::io::Errno;
use socket2::SockRef;
use ucs::event::Interest;
use ucs::{Error, Result, Status};
use uct::keepalive::LONG_SILENCE;

use super::sockets::HANDSHAKE_TIME;
use super::{ConnectionManager, Role, Timer};
use crate::select::InterfacePair;
use crate::tls::{Encryption, Session};
use crate::wireup::channel::Channel;
use crate::wireup::message::Message;
use crate::wireup::target::{Target, is_unix};
use crate::wireup::{ControlId, SocketId, proto};

/// How long an address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(25);

/// How long a host has to answer for a watched connection, unless a setting says otherwise.
const ANSWER_TIME: Duration = Duration::from_secs(30);

/// How long to wait for a peer that has no room for us, or for a descriptor of our own.
const BUSY_PAUSE: Duration = Duration::from_millis(20);

/// Dials wait in a queue while this many handshakes are under way.
const MAX_HANDSHAKES: usize = 64;

/// What the socket of a dial is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DialPurpose {
    /// The handshake with a worker's address.
    Peer,
    /// The lane between these interfaces.
    Lane(InterfacePair),
    /// The handshake with a listener.
    Client,
    /// The Unix socket to which a client moves its handshake.
    ClientUnix,
    /// One request of an established connection.
    Request,
    /// The trial of a path, or the handshake for new lanes.
    Rewire,
}

pub(crate) struct Dial {
    purpose: DialPurpose,
    greeting: Message,
    /// The addresses that have not been tried yet.
    targets: VecDeque<Target>,
    /// The sockets that are connecting, or else the one that has been greeted.
    attempts: Vec<(SocketId, Target)>,
    /// The addresses that the kernel has given up on, which are tried again after the others.
    silent: Vec<Target>,
    pub local_address: Option<SocketAddr>,
    /// How long the last address may stay silent, if the dial has a limit of its own.
    pub timeout: Option<Duration>,
    is_queued: bool,
    has_greeted: bool,
    failures: Vec<String>,
    /// The status of the last failure. For [`DialPurpose::Rewire`] a refusal outweighs later ones.
    status: Status,
}

impl Dial {
    pub(crate) fn new(purpose: DialPurpose, greeting: Message, targets: Vec<Target>) -> Self {
        Self {
            purpose,
            greeting,
            targets: targets.into(),
            attempts: Vec::new(),
            silent: Vec::new(),
            local_address: None,
            timeout: None,
            is_queued: false,
            has_greeted: false,
            failures: Vec::new(),
            status: Status::Unreachable,
        }
    }

    pub(super) fn has_greeted(&self) -> bool {
        self.has_greeted
    }

    fn is_first_contact(&self) -> bool {
        matches!(self.purpose, DialPurpose::Peer | DialPurpose::Client)
    }

    /// Says what has been tried, and how each attempt went.
    fn describe_attempts(&self) -> String {
        let waiting = self.attempts.iter().map(|(_, target)| format!("{target}: no answer"));
        let attempts: Vec<_> = self.failures.iter().cloned().chain(waiting).collect();
        match (attempts.is_empty(), self.targets.front()) {
            (true, None) => "it has no IP address that can be reached from ours".to_owned(),
            (true, Some(target)) => format!("{target}: no answer"),
            (false, _) => attempts.join("; "),
        }
    }

    fn record_failure(&mut self, target: Target, error: &Error) {
        let failure = format!("{target}: {error}");
        self.failures.extend(Some(failure).filter(|failure| !self.failures.contains(failure)));
        if (self.purpose, self.status) != (DialPurpose::Rewire, Status::NotConnected) {
            self.status = error.status();
        }
        if self.purpose == DialPurpose::Peer && !self.has_greeted && self.status == Status::TimedOut
        {
            self.silent.push(target);
        }
    }

    fn take_attempt(&mut self, socket: SocketId) -> Option<Target> {
        self.attempts.extract_if(.., |(other, _)| *other == socket).next().map(|(_, target)| target)
    }
}

impl ConnectionManager {
    /// Starts a dial, or queues it for [`Self::start_queued_dials`]. A dial within a handshake does
    /// not wait, and a request goes before the handshakes that have not begun.
    pub(crate) fn start_dial(&mut self, id: ControlId, dial: Dial) {
        let dial = self.controls[id].dial.insert(Box::new(Dial { is_queued: true, ..dial }));
        match dial.purpose {
            DialPurpose::Peer | DialPurpose::Client => self.queued_dials.push_back(id),
            DialPurpose::Request | DialPurpose::Rewire => self.queued_dials.push_front(id),
            DialPurpose::Lane(_) | DialPurpose::ClientUnix => self.begin_dial(id),
        }
    }

    /// Starts as many of the queued dials as there is room for.
    pub(crate) fn start_queued_dials(&mut self) {
        while let Some(id) =
            self.queued_dials.pop_front_if(|_| self.sockets.temporary_count() < MAX_HANDSHAKES)
        {
            self.begin_dial(id);
        }
        if !self.queued_dials.is_empty() {
            self.set_timer(Timer::QueuedDials, HANDSHAKE_TIME / 8);
        }
    }

    fn begin_dial(&mut self, id: ControlId) {
        if self.dial_mut(id).is_some_and(|dial| mem::take(&mut dial.is_queued)) {
            self.await_host(id);
            self.attempt(id);
        }
    }

    fn dial_mut(&mut self, id: ControlId) -> Option<&mut Dial> {
        self.controls.get_mut(id)?.dial.as_deref_mut()
    }

    /// The purpose of the connection's dial, if it has one.
    pub(crate) fn dial_purpose(&self, id: ControlId) -> Option<DialPurpose> {
        self.controls[id].dial.as_ref().map(|dial| dial.purpose)
    }

    /// Ends a dial that has been answered, and returns the address that did. Its socket stays open.
    pub(crate) fn complete_dial(&mut self, id: ControlId) -> Option<Target> {
        self.controls[id].dial.take()?.attempts.pop().map(|(_, target)| target)
    }

    /// Ends the connection's dial, if it has one, and closes its sockets.
    pub(crate) fn end_dial(&mut self, id: ControlId) {
        self.timers.cancel(Timer::Dial(id));
        let dial = self.controls.get_mut(id).and_then(|control| control.dial.take());
        for (socket, _) in dial.into_iter().flat_map(|dial| dial.attempts) {
            self.remove_socket(socket);
        }
    }

    /// The time for the whole handshake if a setting gives one, and else for the peer's host to answer.
    fn connect_timeout(&self, id: ControlId) -> Duration {
        let is_watched = self.controls.get(id).is_some_and(|control| control.is_watched);
        let default = if is_watched { ANSWER_TIME } else { LONG_SILENCE };
        self.settings().connect_timeout.get().unwrap_or(default)
    }

    fn await_host(&mut self, id: ControlId) {
        let is_first_contact = self.dial_mut(id).is_some_and(|dial| dial.is_first_contact());
        if is_first_contact && self.settings().connect_timeout.get().is_none() {
            self.set_timer(Timer::Connect(id), self.connect_timeout(id));
        }
    }

    /// The peer's kernel has answered. From here on only its silence, or a setting, ends the wait.
    pub(crate) fn on_host_answered(&mut self, id: ControlId) {
        if self.settings().connect_timeout.get().is_none() {
            self.timers.cancel(Timer::Connect(id));
        }
    }

    pub(super) fn on_connect_timer(&mut self, id: ControlId) {
        let time = self.connect_timeout(id);
        let attempts = self
            .dial_mut(id)
            .map_or_else(|| "the handshake stalled".to_owned(), |it| it.describe_attempts());
        self.give_up(id, &ucs::error!(TimedOut, "{attempts} (UCX_CONNECT_TIMEOUT is {time:?})"));
    }

    /// Sends the greeting if `socket` has just connected. The other attempts then wait for its answer.
    pub(super) fn greet(&mut self, id: ControlId, socket: SocketId) -> Result<()> {
        let Some(dial @ Dial { has_greeted: false, .. }) = self.controls[id].dial.as_deref_mut()
        else {
            return Ok(());
        };
        // A peer that has closed the socket already may have left its reason there.
        let error = SockRef::from(self.sockets.fd(socket)).take_error();
        let is_closed = |error: &std::io::Error| {
            matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
        };
        error
            .and_then(|error| error.filter(|it| !is_closed(it)).map_or(Ok(()), Err))
            .map_err(connect_error)?;
        dial.has_greeted = true;
        let others: Vec<_> = dial.attempts.extract_if(.., |(other, _)| *other != socket).collect();
        others.iter().rev().for_each(|(_, target)| dial.targets.push_front(target.clone()));
        let (greeting, is_first_contact) = (dial.greeting.clone(), dial.is_first_contact());
        self.controls[id].overtaken.extend(others.iter().map(|(_, target)| target.clone()));
        others.into_iter().for_each(|(other, _)| drop(self.remove_socket(other)));
        self.timers.cancel(Timer::Dial(id));
        if is_first_contact {
            self.on_host_answered(id);
        }
        self.watch(id, socket, false)?;
        *self.sockets.session(socket) = self.session_for(id, socket)?;
        self.sockets.send(socket, greeting).or_else(|_| self.sockets.update_interest(socket))
    }

    /// The session for a `socket` of the connection's dial, if that needs one.
    fn session_for(&self, id: ControlId, socket: SocketId) -> Result<Option<Session>> {
        let peer = &self.controls[id].peer;
        if self.dial_purpose(id) == Some(DialPurpose::Client) {
            let name = &peer.identity().name;
            let host = name.rsplit_once(':').map_or(&**name, |(host, _)| host);
            return self.settings().encryption.as_ref().map(|it| it.to_listener(host)).transpose();
        }
        self.local.check_encryption(peer)?;
        let pin = peer.identity().pin.filter(|_| !is_unix(self.sockets.fd(socket)));
        pin.map(Encryption::to_worker).transpose()
    }

    pub(super) fn on_dial_timer(&mut self, id: ControlId) {
        let Some(dial) = self.dial_mut(id) else { return };
        if !dial.targets.is_empty() {
            return self.attempt(id);
        }
        if (dial.purpose, dial.status) != (DialPurpose::Rewire, Status::NotConnected) {
            dial.status = Status::TimedOut;
        }
        self.fail_dial(id);
    }

    /// The peer has asked us to dial again.
    pub(crate) fn on_busy(&mut self, id: ControlId, socket: SocketId) {
        self.remove_socket(socket);
        let Some(dial) = self.dial_mut(id) else { return };
        dial.has_greeted = false;
        dial.take_attempt(socket).into_iter().for_each(|target| dial.targets.push_front(target));
        self.await_host(id);
        self.set_timer(Timer::Dial(id), BUSY_PAUSE);
    }

    pub(super) fn on_attempt_failed(&mut self, id: ControlId, socket: SocketId, error: &Error) {
        self.remove_socket(socket);
        let Some(dial) = self.dial_mut(id) else { return };
        dial.take_attempt(socket).into_iter().for_each(|target| dial.record_failure(target, error));
        if mem::take(&mut dial.has_greeted) {
            self.await_host(id);
        }
        self.attempt(id);
    }

    fn fail_dial(&mut self, id: ControlId) {
        let Some(dial) = self.dial_mut(id) else { return };
        let (purpose, error) = (dial.purpose, Error::new(dial.status, dial.describe_attempts()));
        self.end_dial(id);
        proto::on_dial_failed(self, id, purpose, error);
    }

    /// Starts to connect to the dial's next address, or fails the dial if nothing is left to wait for.
    fn attempt(&mut self, id: ControlId) {
        let Some(dial) = self.controls[id].dial.as_deref_mut() else { return };
        if dial.targets.is_empty() && dial.attempts.is_empty() {
            dial.targets.extend(dial.silent.drain(..));
        }
        let Some(target) = dial.targets.pop_front() else {
            return match (dial.attempts.is_empty(), dial.timeout) {
                (true, _) => self.fail_dial(id),
                (false, Some(time)) => self.set_timer(Timer::Dial(id), time),
                (false, None) => self.timers.cancel(Timer::Dial(id)),
            };
        };
        let socket = match target.dial_from(dial.local_address) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                // The queue of a Unix socket is full. TCP would wait by itself.
                dial.targets.push_front(target);
                if dial.is_first_contact() {
                    self.on_host_answered(id);
                }
                return self.set_timer(Timer::Dial(id), BUSY_PAUSE);
            }
            // A handshake that has no socket yet can wait for one that is ending to free its descriptors.
            Err(error)
                if Errno::from_io_error(&error) == Some(Errno::MFILE)
                    && !matches!(dial.purpose, DialPurpose::Lane(_) | DialPurpose::ClientUnix)
                    && self.sockets.temporary_count() > 0 =>
            {
                dial.targets.push_front(target);
                return self.set_timer(Timer::Dial(id), BUSY_PAUSE);
            }
            socket => socket.map_err(connect_error),
        };
        match socket.and_then(|socket| {
            self.sockets.add(Channel::new(socket), Role::Dialling(id), Interest::WRITE)
        }) {
            Ok(socket) => {
                dial.attempts.push((socket, target));
                let wait = if dial.targets.is_empty() { dial.timeout } else { Some(HEAD_START) };
                match wait {
                    Some(time) => self.set_timer(Timer::Dial(id), time),
                    None => self.timers.cancel(Timer::Dial(id)),
                }
                // Within a host the connection is there at once.
                if SockRef::from(self.sockets.fd(socket)).peer_addr().is_ok()
                    && let Err(error) = self.greet(id, socket)
                {
                    self.on_attempt_failed(id, socket, &error);
                }
            }
            Err(error) => {
                dial.record_failure(target, &error);
                self.attempt(id);
            }
        }
    }
}

/// Converts the error of a `connect`. An address at which nothing listens has a status of its own.
fn connect_error(error: std::io::Error) -> Error {
    match error.kind() {
        ErrorKind::ConnectionRefused | ErrorKind::NotFound => {
            Error::new(Status::NotConnected, Error::os("connect", error).message())
        }
        ErrorKind::AddrNotAvailable => ucs::error!(
            ExceedsLimit,
            "cannot connect: no address of ours suits it, or every port of \
             net.ipv4.ip_local_port_range is in use"
        ),
        _ => Error::os("connect", error),
    }
}
