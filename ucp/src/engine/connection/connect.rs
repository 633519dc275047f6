//! New connections, and the mail from the service thread.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ucs::event::Mailbox;
use uct::EndpointId;

use super::connection::{Closing, Connection, Lane, State};
use super::{ConnectionId, Engine};
use crate::raw::drop_in::EndpointOptions;
use crate::report::{EndpointReport, Rejection};
use crate::select::EndpointConfig;
use crate::settings::ProtocolInfo;
use crate::wireup::{Caller, Lanes, LinkId, Mail, Origin};
use crate::{Address, Result};

impl Engine {
    pub(crate) fn connect(
        &mut self,
        peer: &Address,
        options: EndpointOptions,
    ) -> Result<ConnectionId> {
        self.check_mail();
        let control = self.live_control()?;
        if let Some(id) = self.find_unread_stream(peer) {
            return Ok(id);
        }
        let link = control.connect(peer, options)?;
        Ok(self.connection_of(link, peer))
    }

    pub(crate) fn dial(
        &mut self,
        address: SocketAddr,
        options: EndpointOptions,
    ) -> Result<ConnectionId> {
        let placeholder = Address::placeholder(address);
        let link = self.live_control()?.dial(address, &placeholder, options);
        let id = self.connection_of(link, &placeholder);
        self.connections[id].ends_with_peer = options.ends_with_peer;
        Ok(id)
    }

    pub(crate) fn accept(
        &mut self,
        caller: Caller,
        options: EndpointOptions,
    ) -> Result<ConnectionId> {
        let (peer, sockets) = (caller.peer.clone(), caller.sockets);
        let link = self.live_control()?.accept(caller, options)?;
        let id = self.connection_of(link, &peer);
        self.connections[id].origin.sockets = Some(sockets);
        self.connections[id].ends_with_peer = options.ends_with_peer;
        Ok(id)
    }

    /// The program has an endpoint of its own here, which keeps the connection open.
    pub(crate) fn take_ownership(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        (connection.is_owned, connection.was_owned) = (true, true);
        self.list_for_flush(id);
    }

    /// Takes ownership in order to close, unless there is an owner or a close already.
    pub(crate) fn adopt(&mut self, id: ConnectionId) -> bool {
        let connection = &self.connections[id];
        let is_free = connection.is_open()
            && !connection.is_owned
            && matches!(connection.closing, Closing::No);
        if is_free {
            self.control().retire(connection.link);
            self.take_ownership(id);
        }
        is_free
    }

    /// Returns the [id](Self::endpoint_id) for the handle.
    pub(crate) fn add_handle(&mut self, id: ConnectionId) -> u64 {
        self.connections[id].handles += 1;
        self.endpoint_id(id)
    }

    /// The serial number that the program knows the connection by.
    pub(crate) fn endpoint_id(&self, id: ConnectionId) -> u64 {
        self.connections[self.near_end(id).unwrap_or(id)].serial
    }

    /// The connection itself, unless it is the far end of a worker's call to itself: then the
    /// calling end, while that lasts.
    #[inline]
    pub(super) fn near_end(&self, id: ConnectionId) -> Option<ConnectionId> {
        self.connections[id].origin.twin.map_or(Some(id), |twin| self.links.get(&twin).copied())
    }

    pub(crate) fn status(&self, id: ConnectionId) -> Result<()> {
        self.connections[id].status()
    }

    pub(crate) fn socket_addresses(
        &mut self,
        id: ConnectionId,
    ) -> Option<(SocketAddr, SocketAddr)> {
        self.check_mail();
        self.connections[id].origin.sockets.map(|sockets| (sockets.local, sockets.peer))
    }

    /// The connection must have come up.
    pub(crate) fn report(&self, id: ConnectionId) -> EndpointReport {
        let connection = &self.connections[id];
        let remotes = connection.lanes.iter().map(|lane| lane.remote);
        self.describe(id, connection.config(), remotes, &connection.rejections)
    }

    /// The report of the connection or, until it has come up, of the lanes that it will ask for.
    pub(crate) fn expected_report(&mut self, id: ConnectionId) -> Result<Option<EndpointReport>> {
        self.check_mail();
        let Connection { state, peer, .. } = &self.connections[id];
        if !matches!(state, State::Connecting) {
            return self.status(id).map(|()| Some(self.report(id)));
        }
        let Ok(plan) = self.control().foresee(peer) else { return Ok(None) };
        let (shared, local) = (&self.context.0, self.control().address().identity());
        let (config, _) = shared.endpoint_configs.get(
            &plan,
            local,
            &peer.identity().completed_like(local),
            &shared.settings,
        );
        Ok(Some(self.describe(id, &config, plan.lanes.iter().map(|pair| pair.remote), &[])))
    }

    /// `remotes` are the peer's ports at which the lanes end.
    fn describe(
        &self,
        id: ConnectionId,
        config: &EndpointConfig,
        remotes: impl Iterator<Item = usize>,
        rejections: &[Rejection],
    ) -> EndpointReport {
        let connection = &self.connections[id];
        let ports = &connection.peer.identity().interfaces;
        EndpointReport {
            peer: connection.peer.to_string(),
            peer_worker: connection.peer.worker_id(),
            local_address: connection.origin.sockets.map(|sockets| sockets.local),
            peer_address: connection.origin.sockets.map(|sockets| sockets.peer),
            lanes: remotes
                .enumerate()
                .map(|(index, remote)| config.describe_lane(index, &ports[remote].device))
                .collect(),
            messages: config.message_paths(),
            allocated_messages: config.mapped_paths(),
            emulation: config.emulation_paths(),
            rejections: [rejections, self.context.rejections()].concat(),
        }
    }

    /// Where word of the connection will come, if it has neither come up nor failed yet.
    pub(crate) fn awaited_mailbox(&mut self, id: ConnectionId) -> Option<Arc<Mailbox<Mail>>> {
        self.check_mail();
        self.settle();
        let is_connecting = matches!(self.connections[id].state, State::Connecting);
        is_connecting.then(|| Arc::clone(&self.control().mailbox))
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
        while let Some(mail) = self.live_control().ok().and_then(|control| control.mailbox.take()) {
            count += 1;
            match mail {
                Mail::Connected { link, peer, origin, lanes } => {
                    self.on_connected(link, &peer, origin, lanes)
                }
                Mail::Caller { door, caller } => self.on_caller(door, caller),
                Mail::Inspect { line } => {
                    let pending = self.pending(Duration::ZERO, 100);
                    self.control().answer_inspector(line, (self.counters(), pending));
                }
                Mail::Watchdog { receipt } => {
                    self.look_for_stalls();
                    drop(receipt);
                }
                Mail::Pong { link } => {
                    if let Some(&id) = self.links.get(&link) {
                        self.on_pong(id);
                    }
                }
                Mail::MemoryTimer => self.on_memory_timer(),
                Mail::ProgramTimer => self.review_timers(),
                Mail::StragglerTimer => self.review_stragglers(),
                Mail::Key { link } => {
                    if let Some(&id) = self.links.get(&link) {
                        self.connections[id].is_slow = false;
                        self.schedule(id);
                    }
                }
                Mail::Lost { link, error } => {
                    if let Some(&id) = self.links.get(&link) {
                        self.hang_up(id, error);
                    }
                }
                Mail::CloseExpired { link } => {
                    if let Some(&id) = self.links.get(&link)
                        && self.connections[id].closing != Closing::SaidBye
                    {
                        self.on_close_expired(id);
                    }
                }
            }
        }
        count
    }

    fn connection_of(&mut self, link: LinkId, peer: &Address) -> ConnectionId {
        *self.links.entry(link).or_insert_with(|| {
            self.totals.opened += 1;
            self.connections.insert(Connection::new(link, peer.clone()))
        })
    }

    fn on_connected(
        &mut self,
        link: LinkId,
        peer: &Address,
        origin: Origin,
        Lanes { plan, endpoints, rejections }: Lanes,
    ) {
        let id = self.connection_of(link, peer);
        if !matches!(self.connections[id].state, State::Connecting) {
            return;
        }
        let (shared, local) = (&self.context.0, self.control().address().identity());
        let (config, is_new) =
            shared.endpoint_configs.get(&plan, local, peer.identity(), &shared.settings);
        let connection = &mut self.connections[id];
        (connection.state, connection.config, connection.rejections) =
            (State::Open, Some(Arc::clone(&config)), rejections);
        (connection.peer, connection.origin, connection.is_slow) = (peer.clone(), origin, false);

        for ((pair, endpoint), lane) in plan.lanes.iter().zip(endpoints).zip(&config.lanes) {
            if let Err(error) = self.ports[pair.local].interface.attach(EndpointId(id), endpoint) {
                return self.doom(id, error.into());
            }
            let carries_messages = lane.attributes.has(uct::Features::MESSAGES);
            self.connections[id].lanes.push(Lane {
                port: pair.local,
                remote: pair.remote,
                carries_messages,
                ..Lane::default()
            });
            if carries_messages {
                self.listen(pair.local, 1);
            }
        }
        if is_new && self.context.0.settings.protocol_info == ProtocolInfo::Yes {
            // One write, so that processes do not interleave. A closed stream is no failure here.
            let _ = std::io::stderr().write_all(self.report(id).to_string().as_bytes());
        }
        self.schedule(id);
    }
}
