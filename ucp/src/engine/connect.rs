//! New connections, and the mail from the service thread.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use uct::EndpointId;

use super::connection::{Closing, Connection, Lane, State, Waitlist};
use super::{ConnectionId, Engine};
use crate::report::EndpointReport;
use crate::wireup::{Lanes, LinkId, Mail};
use crate::{Address, Error, Result};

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

    #[inline(always)]
    pub(super) fn has_mail(&self) -> bool {
        self.control.as_ref().is_some_and(|control| control.mailbox.has_mail())
    }

    /// For calls that can succeed with no help from the peer, which must still notice its death.
    #[inline(always)]
    pub(super) fn check_mail(&mut self) {
        if self.has_mail() {
            self.read_mail();
        }
    }

    /// Returns the number of letters.
    #[cold]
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
                        && !matches!(
                            self.connections[id].closing,
                            Closing::Flushed | Closing::SaidBye
                        )
                    {
                        self.on_close_expired(id);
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
