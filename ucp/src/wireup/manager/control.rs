//! The life of a control connection, whichever handshake makes it.

use std::sync::Arc;

use ucs::{Result, Status};

use super::{ConnectionManager, Dial, PeerProcess, Role, Timer};
use crate::journal::SharedJournal;
use crate::tls::Session;
use crate::wireup::channel::Channel;
use crate::wireup::message::Frame;
use crate::wireup::negotiation::Lanes;
use crate::wireup::proto::{self, Stage};
use crate::wireup::target::{self, Target};
use crate::wireup::{ControlEvent, ControlId, Origin, SocketId, WireupEvent, WorkerTimer};
use crate::{Address, Error};

pub(crate) struct ControlConnection {
    pub peer: Address,
    pub origin: Origin,
    /// The peer's id for the connection, once the handshake has brought that.
    pub their_id: u64,
    /// A number that grows from each connection of this worker to the next.
    pub sequence: u64,
    /// The address at which a dial of ours has reached the peer's worker.
    pub route: Option<Target>,
    /// The addresses that were still silent when another one answered, until the handshake is over.
    pub overtaken: Vec<Target>,
    /// The handshake that is under way, with its state.
    pub stage: Stage,
    /// Whether no new endpoint may take the connection over.
    pub is_claimed: bool,
    /// Whether the connection ends within `UCX_KEEPALIVE_INTERVAL` if the peer's host falls silent.
    /// Either side may ask for that.
    pub is_watched: bool,
    /// Whether the connection has a spare path. Its sockets are then watched in any case.
    pub has_spare_path: bool,
    /// Whether the worker has been given lanes.
    pub is_up: bool,
    /// An established connection usually has none.
    pub socket: Option<SocketId>,
    /// An earlier socket. The peer would take its closing for the end of the connection until it has
    /// heard of the change, so it stays open until the handshake is over.
    former_socket: Option<Channel>,
    pub(super) dial: Option<Box<Dial>>,
}

impl ControlConnection {
    /// Whether a silent host, or a cut link, should be noticed within `UCX_KEEPALIVE_INTERVAL`.
    pub(crate) fn watches_sockets(&self) -> bool {
        self.is_watched || self.has_spare_path
    }

    /// Whether the connection's dial has sent its first message, and waits for the answer.
    pub(crate) fn has_greeted(&self) -> bool {
        self.dial.as_ref().is_some_and(|dial| dial.has_greeted())
    }
}

impl ConnectionManager {
    /// Adds a connection that is claimed, and has no socket yet.
    pub(crate) fn add_control(
        &mut self,
        peer: &Address,
        stage: Stage,
        is_watched: bool,
    ) -> ControlId {
        self.next_sequence += 1;
        let id = self.controls.insert(ControlConnection {
            peer: peer.clone(),
            origin: Origin::default(),
            their_id: 0,
            sequence: self.next_sequence,
            route: None,
            overtaken: Vec::new(),
            stage,
            is_claimed: true,
            is_watched,
            has_spare_path: false,
            is_up: false,
            socket: None,
            former_socket: None,
            dial: None,
        });
        if let Some(time) = self.settings().connect_timeout.get() {
            self.set_timer(Timer::Connect(id), time);
        }
        id
    }

    /// Adds an entry of which the worker never hears, for a dial or a socket on behalf of the
    /// connection `of`.
    pub(crate) fn add_errand(&mut self, of: ControlId, stage: Stage) -> ControlId {
        let peer = self.controls[of].peer.clone();
        let id = self.add_control(&peer, stage, true);
        self.controls[id].is_claimed = false;
        self.timers.cancel(Timer::Connect(id));
        id
    }

    /// Makes `socket` carry the connection, in place of any earlier one. Says whether the socket can
    /// pass descriptors to a process of our own user.
    pub(crate) fn set_socket(&mut self, id: ControlId, socket: SocketId) -> bool {
        self.change_role(socket, Role::Control(id));
        let former = self.controls[id].socket.replace(socket);
        self.controls[id].former_socket = former.and_then(|former| self.remove_socket(former));
        target::is_local(self.sockets.fd(socket))
    }

    pub(crate) fn send(&mut self, id: ControlId, frame: impl Into<Frame>) -> Result<()> {
        self.sockets.send(self.controls[id].socket.ok_or_else(uct::transport::hung_up)?, frame)
    }

    /// Takes the session of the handshake's TCP socket, for the lane that inherits that. A client on
    /// this host has left the socket for a Unix one.
    pub(crate) fn take_session(&mut self, id: ControlId) -> Option<Session> {
        let control = &mut self.controls[id];
        let former = control.former_socket.as_mut().and_then(|it| it.session.take());
        control.socket.and_then(|socket| self.sockets.session(socket).take()).or(former)
    }

    /// Frees what only the handshake needs.
    pub(crate) fn end_handshake(&mut self, id: ControlId) {
        let control = &mut self.controls[id];
        (control.former_socket, control.overtaken, control.is_up) = (None, Vec::new(), true);
        self.timers.cancel(Timer::Connect(id));
    }

    /// Hands the first lanes to the worker.
    pub(crate) fn report_connected(
        &mut self,
        id: ControlId,
        lanes: Lanes,
        process: Option<Arc<PeerProcess>>,
        journal: Option<SharedJournal>,
    ) {
        let (peer, origin) = (self.controls[id].peer.clone(), self.controls[id].origin);
        self.mailbox.post(WireupEvent::Connected {
            control: id,
            peer,
            origin,
            lanes,
            process,
            journal,
        });
    }

    /// Ends a connection that never came up, and tells both the peer and the worker why.
    pub(crate) fn give_up(&mut self, id: ControlId, reason: &ucs::Error) {
        let Some(control) = self.controls.get_mut(id) else { return };
        let mut error = unreachable(&control.peer, reason);
        // UCX has a status of its own for a port at which nothing listens.
        let is_client = matches!(control.stage, Stage::Client);
        if self.local.context.0.is_drop_in && is_client && reason.status() == Status::NotConnected {
            error = ucs::error!(NotConnected, "{error}").into();
        }
        if let Some(socket) = control.socket.take() {
            self.refuse(socket, reason);
        }
        self.end_control(id, error);
    }

    /// Ends a connection, and tells the worker if that knows of it.
    pub(crate) fn end_control(&mut self, id: ControlId, error: Error) {
        self.end_dial(id);
        let Some(control) = self.controls.remove(id) else { return };
        control.socket.and_then(|socket| self.remove_socket(socket));
        self.timers.cancel(Timer::Connect(id));
        self.timers.cancel(Timer::Request(id));
        self.timers.cancel(Timer::Rewire(id));
        if control.is_claimed || control.is_up {
            self.mailbox.post(WireupEvent::Control(id, ControlEvent::Lost(error.clone())));
        }
        proto::on_control_ended(self, id, &control, error);
    }

    /// Ends a connection for the worker.
    pub(crate) fn release(&mut self, id: ControlId) {
        self.end_control(id, Error::Closed);
        self.timers.cancel(Timer::Worker(WorkerTimer::Close(id)));
    }
}

pub(crate) fn unreachable(peer: &Address, reason: &ucs::Error) -> Error {
    Error::Unreachable(format!("{peer}: {reason}").into())
}
