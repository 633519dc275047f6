//! Ending a connection.
//!
//! When the peer is gone, the connection is [draining](State::Draining): its lanes deliver what has
//! arrived. It is then [failed](State::Failed) until no payload is on loan. Purging closes its lanes
//! and fails its operations, which leaves it [ended](State::Ended) until its last handle is dropped.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;

use ucs::{Status, log_debug, log_info, log_warn};
use uct::{EndpointId, Outcome};

use super::{Lane, State, is_path_fault};
use crate::Error;
use crate::engine::frame::Violation;
use crate::engine::operation::{FailureHandler, Upcall};
use crate::engine::{ConnectionId, Engine, proto};
use crate::wireup::PeerProcess;

/// How a connection has ended, for the protocols whose operations end with it.
pub(crate) struct Disconnect {
    /// The error for its operations.
    pub error: Error,
    /// Whether the peer's side is known to hold all that was sent.
    pub lost_nothing: bool,
    /// The peer's process, if it is on this host.
    pub process: Option<Arc<PeerProcess>>,
}

impl Engine {
    /// Closes a connection by force.
    pub(crate) fn abort(&mut self, id: ConnectionId) {
        self.set_failed(id, Error::Closed);
        self.purge_unless_progressing();
    }

    pub(crate) fn set_failure_handler(&mut self, id: ConnectionId, handler: FailureHandler) {
        if let Some(place) = self.unused_handler(id) {
            let earlier = place.replace(handler);
            return self.upcalls.extend(earlier.map(Upcall::discard));
        }
        let connection = &mut self.connections[id];
        self.upcalls.extend(connection.on_failure.replace(handler).map(Upcall::discard));
        if let State::Ended { error, .. } = &connection.state {
            let error = error.clone();
            self.call_failure_handler(id, error);
        }
    }

    fn call_failure_handler(&mut self, id: ConnectionId, error: Error) {
        self.upcalls.extend(self.connections[id].on_failure.take().map(|handler| match error {
            Error::Closed => Upcall::discard(handler),
            error => Upcall::Failure(handler, error),
        }));
    }

    /// Whether the connection has ended with nothing that the program sent lost.
    pub(crate) fn has_ended_without_loss(&self, id: ConnectionId) -> bool {
        self.connections
            .get(id)
            .is_some_and(|it| matches!(it.state, State::Ended { lost_nothing: true, .. }))
    }

    /// Every failure of a lane comes here, with the lane's number. Unless other lanes can take over, the
    /// connection ends.
    #[cold]
    pub(crate) fn on_lane_error(&mut self, id: ConnectionId, lane: usize, error: &ucs::Error) {
        let connection = &mut self.connections[id];
        log_debug!("lane {lane} to {} has failed: {error}", connection.peer);
        let loss = Error::ConnectionLost(format!("{}: {error}", connection.peer).into());
        let is_orderly = error.status() == Status::ConnectionReset
            && connection.peer_has_closed
            && connection.user_operations == 0
            && proto::final_error(connection, loss.clone()) == Error::Closed;
        match (&connection.redundancy, &self.wireup) {
            (Some(redundancy), Some(wireup))
                if connection.is_open() && is_path_fault(error) && !is_orderly =>
            {
                wireup.replace_lanes(
                    connection.control,
                    redundancy.generation,
                    lane,
                    error.clone(),
                );
                connection.awaits_lanes = true;
                connection.update_limits();
            }
            _ => self.hang_up(id, loss),
        }
    }

    /// A lane has failed, and has delivered all that it ever will.
    #[cold]
    pub(crate) fn on_lane_ended(&mut self, id: ConnectionId, lane: usize, error: &ucs::Error) {
        self.on_lane_error(id, lane, error);
        let connection = &mut self.connections[id];
        connection.lanes[lane].has_ended = true;
        match connection.status() {
            _ if !connection.has_drained() => {}
            Ok(()) => proto::on_drained(self, id),
            Err(error) => self.set_failed(id, error),
        }
    }

    /// A transport has panicked, so none of the interface's lanes can be trusted.
    #[cold]
    pub(crate) fn on_interface_error(&mut self, interface: usize, error: &ucs::Error) {
        let users = (self.connections.iter())
            .filter(|(_, it)| it.lanes.iter().any(|lane| lane.interface == interface));
        for id in users.map(|(id, _)| id).collect::<Vec<_>>() {
            self.set_failed(id, error.clone().into());
        }
    }

    #[cold]
    pub(crate) fn on_violation(&mut self, id: ConnectionId, Violation(what): Violation) {
        let connection = &self.connections[id];
        if !matches!(connection.state, State::Failed(_) | State::Ended { .. }) {
            let error = Error::PeerMisbehaved(format!("{}: {what}", connection.peer).into());
            log_warn!("{error}");
            self.set_failed(id, error);
        }
    }

    /// Stops sending. The connection fails once its lanes have delivered what has arrived.
    pub(crate) fn hang_up(&mut self, id: ConnectionId, error: Error) {
        let connection = &mut self.connections[id];
        match connection.state {
            State::Connecting => self.set_failed(id, error),
            State::Open
                if let Some(it) =
                    connection.redundancy.as_mut().filter(|it| !it.switches.is_empty()) =>
            {
                it.loss.get_or_insert(error);
            }
            State::Open => {
                let error = proto::final_error(connection, error);
                connection.state = State::Draining(error.clone());
                connection.update_limits();
                if connection.has_drained() || self.hang_up_lanes(id).is_err() {
                    self.set_failed(id, error);
                }
                self.retire(id);
            }
            State::Draining(_) | State::Failed(_) | State::Ended { .. } => {}
        }
    }

    /// Has the lanes deliver what has arrived, and then end.
    pub(crate) fn hang_up_lanes(&mut self, id: ConnectionId) -> ucs::Result<()> {
        let mut lanes = self.connections[id].lanes.iter().filter(|lane| lane.carries_messages);
        lanes.try_for_each(|lane| self.interfaces[lane.interface].hang_up(EndpointId(id)))
    }

    /// Has the connection purged as soon as no payload is on loan.
    #[cold]
    pub(crate) fn set_failed(&mut self, id: ConnectionId, error: Error) {
        let connection = &mut self.connections[id];
        if !matches!(connection.state, State::Failed(_) | State::Ended { .. }) {
            connection.state = State::Failed(error);
            connection.update_limits();
            self.connections.failed.push(id);
        }
    }

    /// Purges the failed connections and, after a shut-down, closes the transports. During a round
    /// of progress this does nothing, since the end of the round does both.
    #[cold]
    pub(crate) fn purge_unless_progressing(&mut self) {
        if self.is_progressing {
            return;
        }
        self.purge();
        if self.is_shut_down {
            proto::on_shut_down(self);
            self.wireup = None;
            self.events.forget_answer();
            self.interfaces.close();
        }
    }

    /// Ends the failed connections. No payload may be on loan.
    #[cold]
    pub(crate) fn purge(&mut self) {
        while let Some(id) = self.connections.failed.pop() {
            let Err(error) = self.status(id) else { continue };
            // The peer's `BYE` may have been among the last frames.
            let error = proto::final_error(&self.connections[id], error);
            let lost_nothing = self.release_buffers(id)
                && match &error {
                    Error::System(refusal) => refusal.status() == Status::NotConnected,
                    error => matches!(error, Error::ConnectionLost(_) | Error::Unreachable(_)),
                };
            let connection = &mut self.connections[id];
            self.wireup.iter().for_each(|wireup| wireup.release(connection.control));
            if connection.is_owned && !connection.peer_has_closed && error != Error::Closed {
                log_info!("{error}");
            }
            connection.state = State::Ended { error: error.clone(), lost_nothing };
            match error == Error::Closed || lost_nothing && connection.peer_has_closed {
                true => self.stats.closed += 1,
                false => self.stats.failed += 1,
            }
            let disconnect = Disconnect {
                error: if error == Error::Closed { Error::Cancelled } else { error.clone() },
                lost_nothing,
                process: connection.process.take(),
            };
            proto::on_disconnect(self, id, &disconnect);
            self.abort_operations(id, &disconnect);
            self.call_failure_handler(id, error);
            self.clear(id);
        }
    }

    /// Whether the peer's side holds all that the lanes have taken. Ask this only of a connection
    /// that is ending, since a transport may count the question as an operation.
    pub(crate) fn has_all_arrived(&mut self, id: ConnectionId) -> bool {
        let mut lanes = self.connections[id].lanes.iter();
        !proto::awaits_replay(&self.connections[id])
            && lanes
                .all(|it| self.interfaces[it.interface].flush(EndpointId(id)) == Ok(Outcome::Done))
    }

    /// Makes the transports and the GPU release every buffer, and says whether all that was sent had arrived.
    fn release_buffers(&mut self, id: ConnectionId) -> bool {
        let had_copies = self.connections[id].gpu.take().is_some_and(|it| !it.in_flight.is_empty());
        let all_arrived =
            !had_copies && proto::is_settled(&self.connections[id]) && self.has_all_arrived(id);
        self.close_lanes(id);
        self.connections[id].redundancy = None;
        all_arrived
    }

    /// Closes the lanes, and returns what was known of them. No payload may be on loan.
    pub(crate) fn close_lanes(&mut self, id: ConnectionId) -> Vec<Lane> {
        self.events.forget_answer();
        let lanes = mem::take(&mut self.connections[id].lanes);
        for lane in &lanes {
            if let Err(error) = self.interfaces[lane.interface].close(EndpointId(id)) {
                ucs::log_error!("closing a lane: {error}");
            }
            if lane.carries_messages || !lane.in_flight.is_empty() {
                self.interfaces.remove_user(lane.interface);
            }
            if lane.is_polled {
                self.interfaces.remove_user(lane.interface);
            }
        }
        lanes
    }

    fn abort_operations(&mut self, id: ConnectionId, disconnect: &Disconnect) {
        for op in mem::take(&mut self.connections[id].bound) {
            if self.operations.get(op).is_some_and(|it| it.connection == Some(id)) {
                proto::abort(self, op, disconnect);
            }
        }
    }

    /// Empties the queues of a connection that has ended, and frees what its protocols hold.
    fn clear(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        (connection.control_frames, connection.posted) = Default::default();
        (connection.parked, connection.transfers) = Default::default();
        let control = connection.control;
        proto::clear(self, id);
        self.connections.by_control.remove(&control);
        self.free_if_unused(id);
    }

    pub(crate) fn free_if_unused(&mut self, id: ConnectionId) {
        let connection = &self.connections[id];
        let has_ended = matches!(connection.state, State::Ended { .. });
        if has_ended && connection.handles == 0 && proto::try_free(self, id) {
            self.retire_stats(id);

            self.connections.remove(id);
        }
    }
}
