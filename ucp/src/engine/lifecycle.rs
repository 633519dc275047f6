//! How connections begin and end.
//!
//! A connection serves both sides' endpoints, so it lasts until both have said `BYE`. A side says
//! that once it has no endpoint and has flushed; one that never had an endpoint answers by itself.
//! Any other end first lets the lanes deliver what has arrived, and then fails each operation.

use std::mem;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use ucs::log_info;
use ucs::ptr_map::Key;
use uct::{EndpointId, Outcome};

use super::connection::{Closing, Connection, Lane, Notice, State, Waitlist};
use super::flush::Purpose;
use super::frame::{self, Violation};
use super::operation::{Operation, Work};
use super::rendezvous::Claim;
use super::tags::{Receive, Stage};
use super::{ConnectionId, Data, Engine};
use crate::raw::{Options, Posted, Summary};
use crate::report::EndpointReport;
use crate::wireup::{Lanes, LinkId, Mail};
use crate::{Address, Error, Features, Result};

/// Beginning.
impl Engine {
    /// The connection for a new endpoint, which has one handle to it.
    pub(crate) fn connect(&mut self, peer: &Address) -> Result<ConnectionId> {
        let link = self
            .control
            .as_ref()
            .filter(|_| !self.is_shut_down)
            .ok_or(Error::Closed)?
            .connect(peer)?;
        let id = self.connection_of(link, peer);
        self.connections[id].is_owned = true;
        self.add_handle(id);
        self.list_for_flush(id);
        Ok(id)
    }

    pub(crate) fn add_handle(&mut self, id: ConnectionId) {
        self.connections[id].handles += 1;
    }

    pub(crate) fn status(&self, id: ConnectionId) -> Result<()> {
        self.connections[id].status()
    }

    pub(crate) fn report(&mut self, id: ConnectionId) -> Result<EndpointReport> {
        self.await_wire_up(id)?;
        let connection = &self.connections[id];
        let (layout, ports) = (connection.layout(), &connection.peer.identity().ports);
        let lanes = connection.lanes.iter().enumerate();
        Ok(EndpointReport {
            peer: connection.peer.to_string(),
            lanes: lanes
                .map(|(index, lane)| layout.describe_lane(index, &ports[lane.remote].device))
                .collect(),
            messages: layout.message_paths(),
            emulation: layout.emulation_paths(),
            rejections: [&connection.rejections, self.context.rejections()].concat(),
        })
    }

    /// Blocks until the connection has lanes. That needs no progress on either side, and the
    /// service thread ends it one way or the other within the time-out.
    pub(super) fn await_wire_up(&mut self, id: ConnectionId) -> Result<()> {
        while matches!(self.connections[id].state, State::Connecting) {
            // Whatever ends the wait, the loop looks again.
            let _ = poll(
                &mut [PollFd::from_borrowed_fd(self.control().mailbox.as_fd(), PollFlags::IN)],
                None,
            );
            self.read_mail();
        }
        self.settle();
        self.status(id)
    }

    /// Returns the number of letters.
    pub(super) fn read_mail(&mut self) -> usize {
        let mut count = 0;
        while let Some(mail) =
            self.control.as_ref().filter(|_| !self.is_shut_down).and_then(|c| c.mailbox.take())
        {
            count += 1;
            match mail {
                Mail::Connected { link, peer, lanes } => self.on_connected(link, &peer, lanes),
                Mail::Lost { link, error } => {
                    if let Some(&id) = self.links.get(&link) {
                        self.hang_up(id, error);
                    }
                }
                Mail::CloseExpired { link } => {
                    if let Some(&id) = self.links.get(&link)
                        && self.connections[id].closing != Closing::SaidBye
                    {
                        self.doom(id, Error::CloseTimedOut);
                    }
                }
            }
        }
        count
    }

    fn connection_of(&mut self, link: LinkId, peer: &Address) -> ConnectionId {
        *self
            .links
            .entry(link)
            .or_insert_with(|| self.connections.insert(Connection::new(link, peer.clone())))
    }

    fn on_connected(
        &mut self,
        link: LinkId,
        peer: &Address,
        Lanes { plan, endpoints, rejections }: Lanes,
    ) {
        let id = self.connection_of(link, peer);
        if !matches!(self.connections[id].state, State::Connecting) {
            return;
        }
        let (shared, local) = (&self.context.0, self.control().address().identity());
        let layout = shared.layouts.get(&plan, local, peer.identity(), &shared.settings);
        let connection = &mut self.connections[id];
        (connection.state, connection.layout, connection.rejections) =
            (State::Open, Some(Arc::clone(&layout)), rejections);

        for ((pair, endpoint), lane) in plan.lanes.iter().zip(endpoints).zip(&layout.lanes) {
            if let Err(error) = self.ports[pair.local].interface.attach(EndpointId(id), endpoint) {
                return self.doom(id, error.into());
            }
            let carries_messages = lane.profile.has(uct::Features::MESSAGES);
            self.connections[id].lanes.push(Lane {
                port: pair.local,
                remote: pair.remote,
                carries_messages,
                in_flight: Waitlist::default(),
                needs_flush: false,
                body: None,
                has_failed: false,
            });
            if carries_messages {
                self.listen(pair.local, 1);
            }
        }
        self.schedule(id);
    }
}

/// The orderly end.
impl Engine {
    /// Ends the program's ownership. The close waits for the program's operations, and flushes.
    pub(crate) fn close(
        &mut self,
        id: ConnectionId,
        has_time_limit: bool,
        options: Options,
    ) -> Result<Posted> {
        let connection = &mut self.connections[id];
        connection.is_owned = false;
        match &connection.state {
            State::Ended { lost_nothing: true, .. } => return Ok(Posted::Done(Summary::default())),
            State::Ended { error, .. } => return Err(error.clone()),
            _ => {}
        }
        let key = self.begin_close(id, Operation::new(Work::flush(Purpose::Close), Data::NONE));
        self.dispatch(id);
        self.settle();
        if has_time_limit && !self.has_finished(key) {
            self.control().start_close_timer(self.connections[id].link);
        }
        self.hand_over(key, options)
    }

    pub(crate) fn drop_handle(&mut self, id: ConnectionId) {
        self.connections[id].handles -= 1;
        self.free_if_unused(id);
    }

    fn begin_close(&mut self, id: ConnectionId, flush: Operation) -> Key {
        let key = self.add_operation(id, flush);
        self.connections[id].closing = Closing::Waiting(key);
        key
    }

    /// Takes the next step of a close, if one is due, when the queues can do no more.
    pub(super) fn advance_close(&mut self, id: ConnectionId) -> bool {
        let connection = &mut self.connections[id];
        let is_idle = connection.operations == 0 && connection.assembly.is_none();
        match connection.closing {
            Closing::No if connection.has_heard_bye && !connection.is_owned => {
                self.begin_close(id, Operation::internal(Work::flush(Purpose::Close)));
            }
            Closing::Waiting(key) if connection.own_operations == 0 => {
                connection.lanes.iter_mut().for_each(|lane| lane.needs_flush = true);
                connection.posted.push_back(key);
                connection.closing = Closing::Flushing(key);
            }
            Closing::SaidBye if connection.has_heard_bye && is_idle => self.doom(id, Error::Closed),
            _ => return false,
        }
        true
    }

    pub(super) fn say_bye(&mut self, id: ConnectionId) {
        self.connections[id].closing = Closing::SaidBye;
        self.notify_peer(id, Notice::new(frame::BYE, 0, [0; 2]));
    }

    pub(super) fn on_bye(&mut self, id: ConnectionId) {
        self.connections[id].has_heard_bye = true;
        self.control().retire(self.connections[id].link);
        self.schedule(id);
    }
}

/// Every other end.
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
        let operations: Vec<_> = self.operations.iter().map(|(key, _)| key).collect();
        operations.into_iter().for_each(|key| self.cancel_receive(key));
        self.settle();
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
        let error = Error::PeerMisbehaved(format!("{}: {what}", self.connections[id].peer).into());
        ucs::log_warn!("{error}");
        self.doom(id, error);
    }

    /// Nothing more is sent. The connection ends when its lanes have delivered what has arrived.
    fn hang_up(&mut self, id: ConnectionId, error: Error) {
        let connection = &mut self.connections[id];
        match connection.state {
            State::Connecting => self.doom(id, error),
            State::Open => {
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
            self.control = None;
            self.polled.clear();
            self.ports.clear();
        }
    }

    #[cold]
    pub(super) fn reap(&mut self) {
        while let Some(id) = self.doomed.pop() {
            let Err(error) = self.status(id) else { continue };
            let lost_nothing = self.close_lanes(id)
                && matches!(error, Error::ConnectionLost(_) | Error::Unreachable(_));
            let connection = &mut self.connections[id];
            if connection.is_owned && !connection.has_heard_bye && error != Error::Closed {
                log_info!("{error}");
            }
            connection.state = State::Ended { error: error.clone(), lost_nothing };
            self.fail_operations(id, &error, lost_nothing);
            self.forget(id);
        }
    }

    /// Makes the transports let go of every buffer, and says whether all that was sent had arrived.
    fn close_lanes(&mut self, id: ConnectionId) -> bool {
        let connection = &mut self.connections[id];
        let mut all_arrived = connection.own_operations == 0 && !connection.has_unconfirmed;
        for lane in mem::take(&mut connection.lanes) {
            let interface = &mut self.ports[lane.port].interface;
            all_arrived &= interface.flush(EndpointId(id)) == Ok(Outcome::Done);
            if let Err(error) = interface.close(EndpointId(id)) {
                ucs::log_error!("closing a lane: {error}");
            }
            if lane.carries_messages || !lane.in_flight.is_empty() {
                self.listen(lane.port, -1);
            }
        }
        all_arrived && self.connections[id].requests.is_empty()
    }

    fn fail_operations(&mut self, id: ConnectionId, error: &Error, lost_nothing: bool) {
        let error = if *error == Error::Closed { &Error::Cancelled } else { error };
        if self.connections[id].operations == 0 {
            return;
        }
        let bound =
            self.operations.iter().filter(|(_, operation)| operation.connection == Some(id));
        for key in bound.map(|(key, _)| key).collect::<Vec<_>>() {
            let operation = &mut self.operations[key];
            match operation.work {
                Work::Flush { purpose: Purpose::Close, .. } if lost_nothing => {}
                Work::Receive(Receive { stage: Stage::Filled, .. }) => {}
                _ => operation.set_error(error.clone()),
            }
            self.finish(key);
        }
    }

    /// Takes a connection that has ended out of every list, and frees what it held.
    fn forget(&mut self, id: ConnectionId) {
        self.tags.paused.retain(|&other| other != id);
        let connection = &mut self.connections[id];
        let link = connection.link;
        (connection.posted, connection.notices, connection.transfers) = Default::default();
        (connection.requests, connection.assembly) = Default::default();
        for claim in mem::take(&mut connection.claims).into_values() {
            if let Claim::Unexpected(place) = claim {
                self.take_unexpected(place, |_, _, _| {});
            }
        }
        self.reading.retain(|&(other, _)| other != id);
        self.links.remove(&link);
        self.control().release(link);
        self.free_if_unused(id);
    }

    fn free_if_unused(&mut self, id: ConnectionId) {
        let connection = &self.connections[id];
        if connection.handles == 0 && matches!(connection.state, State::Ended { .. }) {
            self.scheduled.retain(|&other| other != id);
            self.unflushed.retain(|&other| other != id);
            self.connections.remove(id);
        }
    }
}
