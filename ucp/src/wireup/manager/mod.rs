//! The connection manager: a worker's event loop on the service thread, and the services that the
//! [handshakes](super::proto) build on.

mod accept;
mod control;
mod dial;
mod keepalive;
mod process;
mod sockets;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::event::{Mailbox, Timers, Wait};
use ucs::fork::Fd;
use ucs::ptr_map::PtrMap;
use ucs::{Error, Result, log_info};
use uct::keepalive::Watch;

pub(super) use self::control::ControlConnection;
pub(super) use self::control::unreachable;
pub(super) use self::dial::{Dial, DialPurpose};
pub(crate) use self::process::PeerProcess;
pub(super) use self::sockets::Role;
use self::sockets::{Ready, Sockets};
use crate::settings::Settings;
use crate::wireup::channel::Channel;
use crate::wireup::message::{Frame, Message};
use crate::wireup::negotiation::LocalWorker;
use crate::wireup::{ControlId, SocketId, WireupEvent, WorkerTimer, proto};

/// How often descriptors are sent again while this user has too many in flight.
const RESEND_PERIOD: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    ResumeAccepting,
    QueuedDials,
    Resend,
    /// The socket has been in its present role for too long.
    Socket(SocketId),
    /// The connection's dial should try again, or move on to its next target.
    Dial(ControlId),
    /// The connection has taken too long to come up.
    Connect(ControlId),
    /// The established connection should ask its peer something again.
    Request(ControlId),
    /// The connection should take the next step towards other lanes, or a trial should look for its answer.
    Rewire(ControlId),
    Keepalive,
    Liveness,
    Watchdog,
    Worker(WorkerTimer),
}

pub(super) struct ConnectionManager {
    pub local: Arc<LocalWorker>,
    pub mailbox: Arc<Mailbox<WireupEvent>>,
    pub sockets: Sockets,
    pub controls: PtrMap<ControlConnection>,
    next_sequence: u64,
    pub protocols: proto::State,
    /// The connections whose dials wait for other handshakes to end.
    queued_dials: VecDeque<ControlId>,
    /// Whether callers are being refused, and that has been logged.
    is_out_of_descriptors: bool,
    /// The TCP sockets that are watched for a silent host.
    watches: HashMap<SocketId, Watch>,
    timers: Timers<Timer>,
}

impl ConnectionManager {
    /// Makes the manager of the `local` worker, which listens on `listening` and has reserved `ports`.
    pub(super) fn new(local: Arc<LocalWorker>, listening: Vec<Fd>, ports: Vec<Fd>) -> Result<Self> {
        let mut manager = Self {
            local,
            mailbox: Arc::new(Mailbox::new()?),
            sockets: Sockets::new(ports)?,
            controls: PtrMap::new(),
            next_sequence: 0,
            protocols: proto::State::default(),
            queued_dials: VecDeque::new(),
            is_out_of_descriptors: false,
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
                Ready::Socket(socket) => self.serve(socket),
            }
        }
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::ResumeAccepting if self.sockets.resume_accepting() => {}
                Timer::ResumeAccepting => self.pause_accepting(),
                // The end of this run sees to these two.
                Timer::QueuedDials | Timer::Resend => {}
                Timer::Request(control) => proto::on_request_timer(self, control),
                Timer::Rewire(control) => proto::on_rewire_timer(self, control),
                Timer::Liveness => proto::on_liveness_timer(self),
                Timer::Socket(socket) => proto::on_socket_timer(self, socket),
                Timer::Dial(control) => self.on_dial_timer(control),
                Timer::Connect(control) => self.on_connect_timer(control),
                Timer::Keepalive => self.on_keepalive_timer(now),
                Timer::Watchdog => proto::on_watchdog_timer(self),
                Timer::Worker(timer) => self.mailbox.post(WireupEvent::Timer(timer)),
            }
        }
        self.start_queued_dials();
        if self.sockets.resend() {
            self.set_timer(Timer::Resend, RESEND_PERIOD);
        }
        Wait { descriptor: Some(self.sockets.descriptor()), deadline: self.timers.next() }
    }

    /// Sets `timer`, unless the time is infinite.
    pub(super) fn set_timer(&mut self, timer: Timer, time: Duration) {
        if let Some(deadline) = Instant::now().checked_add(time) {
            self.timers.set(timer, deadline);
        }
    }

    pub(super) fn cancel_timer(&mut self, timer: Timer) {
        self.timers.cancel(timer);
    }

    /// Handles at most one frame of a socket, so that no peer can keep the thread to itself.
    fn serve(&mut self, socket: SocketId) {
        let Some(role) = self.sockets.role(socket) else { return };
        let mut serve = || {
            if let Role::Dialling(control) = role {
                self.greet(control, socket)?;
            }
            if let Some(frame) = self.sockets.receive(socket)? {
                proto::on_frame(self, socket, role, frame)?;
            }
            self.sockets.update_interest(socket)
        };
        if let Err(error) = serve() {
            self.on_socket_failed(socket, &error);
        }
    }

    fn on_socket_failed(&mut self, socket: SocketId, error: &Error) {
        match self.sockets.role(socket) {
            Some(Role::Dialling(control)) => self.on_attempt_failed(control, socket, error),
            Some(Role::Closing) => drop(self.remove_socket(socket)),
            Some(Role::Control(control)) => proto::on_control_failed(self, control, error),
            Some(_) => {
                log_info!("dropped a connection: {error}");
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
    pub(super) fn remove_socket(&mut self, socket: SocketId) -> Option<Channel> {
        let (channel, role) = self.sockets.remove(socket)?;
        self.timers.cancel(Timer::Socket(socket));
        self.watches.remove(&socket);
        proto::on_role_ended(self, socket, role);
        Some(channel)
    }

    /// Sends a socket's last frame. The socket is closed once the kernel has taken that, or refused it.
    pub(super) fn answer_and_close(&mut self, socket: SocketId, frame: impl Into<Frame>) {
        match self.sockets.send(socket, frame) {
            Ok(()) if self.sockets.has_backlog(socket) => self.change_role(socket, Role::Closing),
            _ => drop(self.remove_socket(socket)),
        }
    }

    pub(super) fn refuse(&mut self, socket: SocketId, reason: &Error) {
        self.answer_and_close(socket, Message::Refusal { reason: reason.to_string() });
    }
}
