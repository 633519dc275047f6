//! Dialling a peer: its addresses are tried in turn, until one answers our first message.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::SockRef;
use ucs::event::Interest;
use ucs::{Error, Result, Status};
use uct::keepalive::LONG_SILENCE;

use super::{ConnectionManager, GREETING_TIME, Role, Timer};
use crate::select::InterfacePair;
use crate::wireup::message::Message;
use crate::wireup::target::{SocketAddresses, Target};
use crate::wireup::{ControlId, SocketId, proto};

/// How long an address may stay silent while there are others to try. This covers one lost SYN.
const ATTEMPT_TIME: Duration = Duration::from_millis(2500);
/// How long a host has to answer for a watched connection, unless a setting says otherwise.
const ANSWER_TIME: Duration = Duration::from_secs(30);
/// How often a dial is repeated after the peer has given up waiting for our first message.
const MAX_REDIALS: u32 = 3;
/// How long to wait when a Unix socket's queue is full. TCP would wait by itself.
const BUSY_PAUSE: Duration = Duration::from_millis(20);

/// What the socket of a dial is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DialPurpose {
    /// The control connection to a worker's address.
    Peer,
    /// The lane between these interfaces.
    Lane(InterfacePair),
    /// A client's first socket, for its lane.
    ClientLane,
    /// A client's second socket, for its control connection.
    Client,
    /// The Unix socket to which a client moves its control connection.
    ClientUnix,
}

pub(crate) struct Dial {
    purpose: DialPurpose,
    greeting: Message,
    /// The addresses that are left. The first is being tried.
    targets: VecDeque<Target>,
    /// The addresses that did not answer in this round, and that the next round tries again.
    silent: Vec<Target>,
    local_address: Option<SocketAddr>,
    /// When the peer may have begun to wait for our greeting.
    started: Instant,
    socket: Option<SocketId>,
    /// Whether the greeting has been sent on that socket.
    has_greeted: bool,
    failures: Vec<String>,
    /// Whether the last attempt found nothing listening.
    was_refused: bool,
}

impl Dial {
    pub(crate) fn new(purpose: DialPurpose, greeting: Message, targets: Vec<Target>) -> Self {
        Self {
            purpose,
            greeting,
            targets: targets.into(),
            silent: Vec::new(),
            local_address: None,
            started: Instant::now(),
            socket: None,
            has_greeted: false,
            failures: Vec::new(),
            was_refused: false,
        }
    }

    /// Dials from `local_address`, for a client whose first socket was dialled at `started`.
    pub(crate) fn of_client(self, local_address: Option<SocketAddr>, started: Instant) -> Self {
        Self { local_address, started, ..self }
    }

    pub(super) fn has_greeted(&self) -> bool {
        self.has_greeted
    }

    /// Says what has been tried, and how each attempt went.
    fn describe_attempts(&self) -> String {
        let waiting = self.targets.front().map(|target| format!("{target}: no answer"));
        let waiting = waiting.filter(|attempt| !self.failures.contains(attempt));
        let attempts: Vec<_> = self.failures.iter().cloned().chain(waiting).collect();
        if attempts.is_empty() {
            return "it has no IP address that can be reached from ours".to_owned();
        }
        attempts.join("; ")
    }

    /// Records the failure of the first target, and moves on. A worker's address that was only
    /// silent is tried again after the others.
    fn skip_target(&mut self, error: &Error, had_greeted: bool) {
        let Some(target) = self.targets.pop_front() else { return };
        let failure = format!("{target}: {error}");
        self.failures.extend(Some(failure).filter(|failure| !self.failures.contains(failure)));
        if self.purpose == DialPurpose::Peer && !had_greeted && error.status() == Status::TimedOut {
            self.silent.push(target);
            if self.targets.is_empty() {
                self.targets.extend(self.silent.drain(..));
            }
        }
    }
}

impl ConnectionManager {
    pub(crate) fn start_dial(&mut self, id: ControlId, dial: Dial) {
        let is_first_contact = matches!(
            dial.purpose,
            DialPurpose::Peer | DialPurpose::ClientLane | DialPurpose::Client
        );
        if is_first_contact && self.settings().connect_timeout.get().is_none() {
            self.set_timer(Timer::Connect(id), self.connect_timeout(id));
        }
        self.controls[id].dial = Some(dial);
        self.attempt(id);
    }

    /// The purpose of the connection's dial, if it has one.
    pub(crate) fn dial_purpose(&self, id: ControlId) -> Option<DialPurpose> {
        self.controls[id].dial.as_ref().map(|dial| dial.purpose)
    }

    /// Ends a dial that has been answered. Its socket stays open.
    pub(crate) fn complete_dial(&mut self, id: ControlId) {
        self.controls[id].dial = None;
    }

    /// Ends the connection's dial, if it has one, and closes the socket that it was trying.
    pub(crate) fn end_dial(&mut self, id: ControlId) -> Option<Dial> {
        let mut dial = self.controls.get_mut(id)?.dial.take()?;
        self.timers.cancel(Timer::Dial(id));
        dial.socket.take().and_then(|socket| self.remove_socket(socket));
        Some(dial)
    }

    /// The time for the whole handshake if a setting gives one, and else for the peer's host to answer.
    fn connect_timeout(&self, id: ControlId) -> Duration {
        let is_watched = self.controls.get(id).is_some_and(|control| control.is_watched);
        let default = if is_watched { ANSWER_TIME } else { LONG_SILENCE };
        self.settings().connect_timeout.get().unwrap_or(default)
    }

    /// The peer's kernel has answered. From here on only its silence, or a setting, ends the wait.
    pub(crate) fn on_host_answered(&mut self, id: ControlId) {
        if self.settings().connect_timeout.get().is_none() {
            self.timers.cancel(Timer::Connect(id));
        }
    }

    pub(super) fn on_connect_timer(&mut self, id: ControlId) {
        let time = self.connect_timeout(id);
        let dial = self.controls.get(id).and_then(|control| control.dial.as_ref());
        let attempts =
            dial.map_or_else(|| "the handshake stalled".to_owned(), Dial::describe_attempts);
        self.give_up(id, &ucs::error!(TimedOut, "{attempts} (UCX_CONNECT_TIMEOUT is {time:?})"));
    }

    /// Sends the greeting if the socket has just connected, and says whether it has.
    pub(super) fn send_greeting(&mut self, id: ControlId, socket: SocketId) -> Result<bool> {
        let Some(dial @ Dial { has_greeted: false, .. }) = &mut self.controls[id].dial else {
            return Ok(false);
        };
        let error = SockRef::from(self.sockets.fd(socket)).take_error();
        error.and_then(|error| error.map_or(Ok(()), Err)).map_err(connect_error)?;
        dial.has_greeted = true;
        let greeting = dial.greeting.clone();
        self.watch(id, socket, false)?;
        self.timers.cancel(Timer::Dial(id));
        self.on_host_answered(id);
        self.sockets.send(socket, greeting).map(|()| true)
    }

    pub(super) fn on_dial_timer(&mut self, id: ControlId) {
        match self.controls.get(id).and_then(|control| control.dial.as_ref()) {
            Some(Dial { socket: None, .. }) => self.attempt(id),
            Some(_) => self.on_attempt_failed(id, &ucs::error!(TimedOut, "no answer")),
            None => {}
        }
    }

    pub(super) fn on_attempt_failed(&mut self, id: ControlId, error: &Error) {
        let Some(mut dial) = self.end_dial(id) else { return };
        dial.was_refused = error.status() == Status::NotConnected;
        let had_greeted = mem::take(&mut dial.has_greeted);
        // A peer drops a socket that sends nothing, as ours does while this process is stopped.
        let was_dropped = had_greeted
            && dial.started.elapsed() >= GREETING_TIME
            && matches!(error.status(), Status::ConnectionReset | Status::Rejected);
        if was_dropped && self.controls[id].redials < MAX_REDIALS {
            self.controls[id].redials += 1;
            if proto::restart(self, id, dial.purpose) {
                return;
            }
        } else {
            dial.skip_target(error, had_greeted);
        }
        dial.started = Instant::now();
        if had_greeted {
            return self.start_dial(id, dial);
        }
        self.controls[id].dial = Some(dial);
        self.attempt(id);
    }

    /// Whether the control connection has reached the address of `target`, which is thus known to work.
    fn has_reached(&self, id: ControlId, target: &Target) -> bool {
        let ends =
            self.controls[id].socket.map(|socket| SocketAddresses::of(self.sockets.fd(socket)));
        matches!((ends, target), (Some(Ok(ends)), Target::Tcp(address)) if ends.peer.ip() == address.ip())
    }

    /// Starts to connect to the dial's first target, or fails the dial if none is left.
    fn attempt(&mut self, id: ControlId) {
        let Some(dial) = &self.controls[id].dial else { return };
        let purpose = dial.purpose;
        let Some(target) = dial.targets.front() else {
            let is_refused = dial.was_refused
                && matches!(purpose, DialPurpose::ClientLane | DialPurpose::Client);
            let status = if is_refused { Status::NotConnected } else { Status::Unreachable };
            let error = Error::new(status, dial.describe_attempts());
            self.end_dial(id);
            return proto::on_dial_failed(self, id, purpose, error);
        };
        let has_alternative =
            dial.targets.len() + dial.silent.len() > 1 || matches!(purpose, DialPurpose::Lane(_));
        let may_move_on =
            has_alternative && matches!(target, Target::Tcp(_)) && !self.has_reached(id, target);
        let socket = match target.dial_from(dial.local_address) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.on_host_answered(id);
                return self.set_timer(Timer::Dial(id), BUSY_PAUSE);
            }
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => Err(ucs::error!(
                ExceedsLimit,
                "cannot connect: no address of ours suits it, or every port of \
                 net.ipv4.ip_local_port_range is in use"
            )),
            socket => socket.map_err(connect_error),
        };
        match socket
            .and_then(|socket| self.sockets.add(socket, Role::Dialling(id), Interest::WRITE))
        {
            Ok(socket) => {
                self.controls[id].dial.iter_mut().for_each(|dial| dial.socket = Some(socket));
                if may_move_on {
                    self.set_timer(Timer::Dial(id), ATTEMPT_TIME);
                }
            }
            Err(error) => self.on_attempt_failed(id, &error),
        }
    }
}

/// Converts the error of a `connect`. A port at which nothing listens has a status of its own.
fn connect_error(error: std::io::Error) -> Error {
    let is_refused = error.kind() == ErrorKind::ConnectionRefused;
    let error = Error::os("connect", error);
    if is_refused { Error::new(Status::NotConnected, error.message()) } else { error }
}
