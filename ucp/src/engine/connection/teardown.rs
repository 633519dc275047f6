//! Ending a connection: its lanes deliver what has arrived and are closed, and then each of its
//! operations fails.

use std::mem;
use std::sync::Arc;

use ucs::fork::Fd;
use ucs::{Status, log_info};
use uct::EndpointId;

use super::connection::{Connection, State};
use super::flush::Purpose;
use super::frame::Violation;
use super::operation::{FailureHandler, Work};
use super::rendezvous::Claim;
use super::tags::{Receive, Stage};
use super::ticket::Ticket;
use super::watch::Subject;
use super::{ConnectionId, Engine, Upcall};
use crate::{Error, Features};

impl Connection {
    /// After our `BYE` the peer may leave. That cancels any late reply, and is no failure unless the
    /// program still waits for the end of its stream.
    pub(super) fn excuse(&self, error: Error) -> Error {
        let is_expected = self.has_said_bye() && (self.has_heard_bye || self.handles == 0);
        if is_expected && matches!(error, Error::ConnectionLost(_)) { Error::Closed } else { error }
    }
}

/// A worker that is dropped from inside its own engine cannot shut that down, so operations may
/// remain. Transports and peers must lose their buffers before those are freed.
impl Drop for Engine {
    fn drop(&mut self) {
        let copying = self.operations.iter().filter(|(_, operation)| operation.copying().is_some());
        for id in copying.filter_map(|(_, operation)| operation.connection).collect::<Vec<_>>() {
            self.doom(id, Error::Closed);
            self.reap();
        }
        self.await_stragglers(|_| true);
        self.ports.clear();
        self.pins = Default::default();
    }
}

impl Engine {
    /// Closes by force.
    pub(crate) fn abort(&mut self, id: ConnectionId) {
        self.doom(id, Error::Closed);
        self.settle();
    }

    /// Ends everything, for a worker that is dropped.
    pub(crate) fn shut_down(&mut self) {
        (self.is_shut_down, self.features) = (true, Features::empty());
        let connections: Vec<_> = self.connections.iter().map(|(id, _)| id).collect();
        connections.into_iter().for_each(|id| self.doom(id, Error::Closed));
        while self.promote_oldest() {}
        let operations: Vec<_> = self.operations.iter().map(|(key, _)| key).collect();
        operations.into_iter().for_each(|key| self.stop_waiting(key));
        self.callers.clear();
        self.discard_timers();
        self.settle();
    }

    pub(crate) fn set_failure_handler(&mut self, id: ConnectionId, handler: FailureHandler) {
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

    /// A lane has refused to send.
    #[cold]
    pub(super) fn on_lane_error(&mut self, id: ConnectionId, error: &ucs::Error) {
        let error = Error::ConnectionLost(format!("{}: {error}", self.connections[id].peer).into());
        self.hang_up(id, error);
    }

    /// A lane has delivered all that it ever will.
    #[cold]
    pub(super) fn on_lane_failed(&mut self, id: ConnectionId, lane: usize, error: &ucs::Error) {
        self.on_lane_error(id, error);
        let connection = &mut self.connections[id];
        connection.lanes[lane].has_failed = true;
        if connection.lanes.iter().all(|lane| lane.has_failed || !lane.carries_messages)
            && let Err(error) = connection.status()
        {
            self.doom(id, error);
        }
    }

    /// A transport has panicked, and none of its endpoints can be trusted.
    #[cold]
    pub(super) fn on_port_error(&mut self, port: usize, error: &ucs::Error) {
        let users =
            self.connections.iter().filter(|(_, c)| c.lanes.iter().any(|lane| lane.port == port));
        for id in users.map(|(id, _)| id).collect::<Vec<_>>() {
            self.doom(id, error.clone().into());
        }
    }

    #[cold]
    pub(super) fn on_violation(&mut self, id: ConnectionId, Violation(what): Violation) {
        let connection = &self.connections[id];
        if !matches!(connection.state, State::Doomed(_) | State::Ended { .. }) {
            let error = Error::PeerMisbehaved(format!("{}: {what}", connection.peer).into());
            ucs::log_warn!("{error}");
            self.doom(id, error);
        }
    }

    /// Nothing more is sent. The connection ends when its lanes have delivered what has arrived.
    pub(super) fn hang_up(&mut self, id: ConnectionId, error: Error) {
        let connection = &mut self.connections[id];
        match connection.state {
            State::Connecting => self.doom(id, error),
            State::Open => {
                let error = connection.excuse(error);
                connection.state = State::Draining(error.clone());
                connection.update_gate();
                let mut lanes = connection.lanes.iter().filter(|lane| lane.carries_messages);
                if lanes
                    .any(|lane| self.ports[lane.port].interface.hang_up(EndpointId(id)).is_err())
                {
                    self.doom(id, error);
                }
                self.control().retire(self.connections[id].link);
            }
            State::Draining(_) | State::Doomed(_) | State::Ended { .. } => {}
        }
    }

    /// Ends the connection as soon as no payload is on loan.
    #[cold]
    pub(super) fn doom(&mut self, id: ConnectionId, error: Error) {
        let connection = &mut self.connections[id];
        if !matches!(connection.state, State::Doomed(_) | State::Ended { .. }) {
            connection.state = State::Doomed(error);
            connection.update_gate();
            self.doomed.push(id);
        }
    }

    /// Does what had to wait for the end of a round, unless one is running.
    #[cold]
    pub(super) fn settle(&mut self) {
        if self.is_progressing() {
            return;
        }
        self.reap();
        if self.is_shut_down {
            self.await_stragglers(|_| true);
            self.control = None;
            self.polled.clear();
            self.events.forget_answer();
            self.ports.clear();
        }
    }

    #[cold]
    pub(super) fn reap(&mut self) {
        while let Some(id) = self.doomed.pop() {
            let Err(error) = self.status(id) else { continue };
            // The peer's `BYE` may have been among the last frames.
            let error = self.connections[id].excuse(error);
            let lost_nothing = self.close_lanes(id)
                && match &error {
                    Error::System(refusal) => refusal.status() == Status::NotConnected,
                    error => matches!(error, Error::ConnectionLost(_) | Error::Unreachable(_)),
                };
            let socket = self.control().release(self.connections[id].link).map(Arc::new);
            let connection = &mut self.connections[id];
            if connection.is_owned && !connection.has_heard_bye && error != Error::Closed {
                log_info!("{error}");
            }
            connection.state = State::Ended { error: error.clone(), lost_nothing };
            match error == Error::Closed || lost_nothing && connection.has_heard_bye {
                true => self.totals.closed += 1,
                false => self.totals.failed += 1,
            }
            self.end_stream(id);
            self.fail_operations(id, &error, lost_nothing, socket.as_ref());
            self.call_failure_handler(id, error);
            self.forget(id);
        }
    }

    pub(crate) fn has_failed_idle(&self, id: ConnectionId) -> bool {
        matches!(self.connections[id].state, State::Ended { lost_nothing: true, .. })
    }

    /// Makes the transports let go of every buffer, and says whether all that was sent had arrived.
    fn close_lanes(&mut self, id: ConnectionId) -> bool {
        self.events.forget_answer();
        let connection = &self.connections[id];
        let all_arrived = connection.awaited_operations() == 0
            && !connection.has_unconfirmed
            && connection.requests.is_empty()
            && self.has_all_arrived(id);
        for lane in mem::take(&mut self.connections[id].lanes) {
            let interface = &mut self.ports[lane.port].interface;
            if let Err(error) = interface.close(EndpointId(id)) {
                ucs::log_error!("closing a lane: {error}");
            }
            let listeners = isize::from(lane.carries_messages || !lane.in_flight.is_empty())
                + isize::from(lane.is_polled);
            if listeners > 0 {
                self.listen(lane.port, -listeners);
            }
        }
        all_arrived
    }

    fn fail_operations(
        &mut self,
        id: ConnectionId,
        error: &Error,
        lost_nothing: bool,
        socket: Option<&Arc<Fd>>,
    ) {
        let error = if *error == Error::Closed { &Error::Cancelled } else { error };
        self.tell_watchers(Subject::Departure(id), &Err(error.clone()));
        if self.connections[id].operations == 0 {
            return;
        }
        let bound =
            self.operations.iter().filter(|(_, operation)| operation.connection == Some(id));
        for key in bound.map(|(key, _)| key).collect::<Vec<_>>() {
            let operation = &mut self.operations[key];
            match operation.work {
                Work::Flush { purpose: Purpose::Close, .. } if lost_nothing => {}
                // A peer that has gone needs no `BYE`.
                Work::Flush { purpose: Purpose::Farewell, .. }
                    if *error != Error::CloseTimedOut => {}
                Work::Receive(Receive { stage: Stage::Filled, .. }) => {}
                Work::Announced { .. } => {
                    self.board.ticket(key).into_iter().for_each(Ticket::void);
                    operation.set_error(error.clone())
                }
                _ => operation.set_error(error.clone()),
            }
            if !self.set_aside_if_written(key, socket) {
                self.finish(key);
            }
        }
    }

    /// Takes a connection that has ended out of every list, and frees what it held.
    fn forget(&mut self, id: ConnectionId) {
        self.budget.throttled.retain(|&other| other != id);
        let connection = &mut self.connections[id];
        let link = connection.link;
        (connection.parked, connection.unmatched) = Default::default();
        (connection.posted, connection.notices, connection.transfers) = Default::default();
        (connection.requests, connection.assembly, connection.stripes) = Default::default();
        for claim in mem::take(&mut connection.claims).into_values() {
            if let Claim::Unexpected(place) = claim {
                self.take_unexpected(place, |_, _, _| {});
            }
        }
        self.reading.retain(|&(other, _)| other != id);
        self.links.remove(&link);
        self.views.forget(id);
        self.free_if_unused(id);
    }

    pub(super) fn free_if_unused(&mut self, id: ConnectionId) {
        let connection = &self.connections[id];
        let has_ended = matches!(connection.state, State::Ended { .. });
        if has_ended && connection.handles == 0 && !connection.inbox.has_data() {
            self.close_ledger(id);
            for list in [&mut self.scheduled, &mut self.unflushed, &mut self.streams] {
                list.retain(|&other| other != id);
            }
            self.connections.remove(id);
        }
    }
}
