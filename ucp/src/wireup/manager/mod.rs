//! The connection manager: a worker's event loop on the service thread, and the services that the
//! [handshakes](super::proto) build on.

mod control;
mod dial;
mod keepalive;
mod sockets;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::event::{Mailbox, Timers, Wait};
use ucs::fork::Fd;
use ucs::ptr_map::PtrMap;
use ucs::{Error, Result, log_debug};
use uct::keepalive::Watch;

use self::control::ControlConnection;
pub(super) use self::control::unreachable;
pub(super) use self::dial::{Dial, DialPurpose};
pub(super) use self::sockets::Role;
use self::sockets::{Ready, Sockets};
use crate::settings::Settings;
use crate::wireup::message::Message;
use crate::wireup::negotiation::LocalWorker;
use crate::wireup::{ControlId, ListenerId, SocketId, WireupEvent, WorkerTimer, proto};

/// How long an accepted socket has to send its first message.
pub(super) const GREETING_TIME: Duration = Duration::from_secs(10);

/// How long accepting pauses when too many sockets are pending, or descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    ResumeAccepting,
    /// The socket has been in its present role for too long.
    Socket(SocketId),
    /// The connection's dial should try again, or move on to its next target.
    Dial(ControlId),
    /// The connection has taken too long to come up.
    Connect(ControlId),
    Keepalive,
    Watchdog,
    Worker(WorkerTimer),
}

pub(super) struct ConnectionManager {
    pub local: Arc<LocalWorker>,
    pub mailbox: Arc<Mailbox<WireupEvent>>,
    pub sockets: Sockets,
    pub controls: PtrMap<ControlConnection>,
    pub protocols: proto::State,
    /// The Unix sockets of connections that have failed on our side. Each stays open until the worker
    /// releases its connection, so a peer that sees one close knows that we are done with its memory.
    unreleased: HashMap<ControlId, Fd>,
    /// The TCP sockets that are watched for a silent host.
    watches: HashMap<SocketId, Watch>,
    timers: Timers<Timer>,
}

impl ConnectionManager {
    /// Makes the manager of the `local` worker, which listens on `listening`.
    pub(super) fn new(local: Arc<LocalWorker>, listening: Vec<Fd>) -> Result<Self> {
        let mut manager = Self {
            local,
            mailbox: Arc::new(Mailbox::new()?),
            sockets: Sockets::new()?,
            controls: PtrMap::new(),
            protocols: proto::State::default(),
            unreleased: HashMap::new(),
            watches: HashMap::new(),
            timers: Timers::default(),
        };
        for socket in listening {
            manager.sockets.add_listener(socket, false)?;
        }
        proto::on_start(&mut manager);
        Ok(manager)
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.local.context.0.settings
    }

    /// Handles the sockets that are ready and the timers that are due, and says what to wait for.
    pub(super) fn run(&mut self, now: Instant) -> Wait {
        for ready in self.sockets.poll() {
            match ready {
                Ready::Listener(listener) => self.accept(listener),
                Ready::Socket(socket) => {
                    if let Err(error) = self.serve(socket) {
                        self.on_socket_failed(socket, &error);
                    }
                }
            }
        }
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::ResumeAccepting if self.sockets.resume_accepting() => {}
                Timer::ResumeAccepting => self.pause_accepting(),
                Timer::Socket(socket) => proto::on_socket_timer(self, socket),
                Timer::Dial(control) => self.on_dial_timer(control),
                Timer::Connect(control) => self.on_connect_timer(control),
                Timer::Keepalive => self.on_keepalive_timer(now),
                Timer::Watchdog => proto::on_watchdog_timer(self),
                Timer::Worker(timer) => self.mailbox.post(WireupEvent::Timer(timer)),
            }
        }
        Wait { descriptor: Some(self.sockets.descriptor()), deadline: self.timers.next() }
    }

    /// Sets `timer`, unless the time is infinite.
    pub(super) fn set_timer(&mut self, timer: Timer, time: Duration) {
        if let Some(deadline) = Instant::now().checked_add(time) {
            self.timers.set(timer, deadline);
        }
    }

    fn accept(&mut self, listener: ListenerId) {
        loop {
            match self.sockets.accept(listener) {
                Ok(Some(socket)) => self.set_timer(Timer::Socket(socket), GREETING_TIME),
                Ok(None) => return,
                Err(sockets::MustPause) => return self.pause_accepting(),
            }
        }
    }

    fn pause_accepting(&mut self) {
        self.sockets.pause_accepting();
        self.set_timer(Timer::ResumeAccepting, ACCEPT_PAUSE);
    }

    /// Handles at most one frame of a socket, so that no peer can keep the thread to itself.
    fn serve(&mut self, socket: SocketId) -> Result<()> {
        let Some(role) = self.sockets.role(socket) else { return Ok(()) };
        if let Role::Dialling(control) = role
            && self.send_greeting(control, socket)?
        {
            return Ok(());
        }
        if let Some(frame) = self.sockets.receive(socket)? {
            proto::on_frame(self, socket, role, frame)?;
        }
        self.sockets.update_interest(socket)
    }

    fn on_socket_failed(&mut self, socket: SocketId, error: &Error) {
        match self.sockets.role(socket) {
            Some(Role::Dialling(control)) => self.on_attempt_failed(control, error),
            Some(Role::Control(control)) => proto::on_control_failed(self, control, error),
            Some(_) => {
                log_debug!("dropped a connection: {error}");
                self.refuse(socket, error);
            }
            None => {}
        }
    }

    /// Gives a socket a new role, which ends the time limit of its last one.
    pub(super) fn change_role(&mut self, socket: SocketId, role: Role) {
        let earlier = self.sockets.set_role(socket, role);
        self.timers.cancel(Timer::Socket(socket));
        proto::on_role_ended(self, socket, earlier);
    }

    /// Takes a socket out of the event loop. Dropping the result closes it.
    pub(super) fn remove_socket(&mut self, socket: SocketId) -> Option<Fd> {
        let (fd, role) = self.sockets.remove(socket)?;
        self.timers.cancel(Timer::Socket(socket));
        self.watches.remove(&socket);
        proto::on_role_ended(self, socket, role);
        Some(fd)
    }

    /// Tells the peer the `reason`, if the socket will take that, and closes the socket.
    pub(super) fn refuse(&mut self, socket: SocketId, reason: &Error) {
        let _ = self.sockets.send(socket, Message::Refusal { reason: reason.to_string() });
        self.remove_socket(socket);
    }
}
