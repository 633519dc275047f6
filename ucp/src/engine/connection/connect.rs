//! Making connections, and the program's handles to them.
#![forbid(unsafe_code)]

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use uct::{EndpointId, Reach};

use super::{Connection, Lane, Redundancy, Repeatable, State};
use crate::engine::{ConnectionId, Engine, proto};
use crate::journal::SharedJournal;
use crate::select::{Paths, Role};
use crate::settings::ProtocolInfo;
use crate::wireup::{ControlId, EndpointOptions, Lanes, Origin, WaitingClient};
use crate::{Address, Result};

impl Engine {
    /// Finds a connection that the worker at `peer` has made, and else adds an [unused](super::unused)
    /// endpoint. This fails at once if the addresses show that no transport leads there.
    pub(crate) fn connect(
        &mut self,
        peer: &Address,
        options: EndpointOptions,
    ) -> Result<ConnectionId> {
        self.poll_wireup();
        self.live_wireup()?.expected_plan(peer)?;
        self.unused.forget_close(peer.worker_id());
        if let Some(id) = proto::find_unclaimed(self, peer) {
            return Ok(id);
        }
        while let Some(control) = self.live_wireup()?.claim(peer, options) {
            let id = self.connection_of(control, peer);
            // The program may know of a close that no progress has come to yet.
            let mut lanes = self.connections[id].lanes.iter();
            if lanes.all(|lane| self.interfaces[lane.interface].is_connected(EndpointId(id))) {
                return Ok(id);
            }
        }
        let wireup = self.live_wireup()?;
        if options.is_paired && peer.worker_id() == wireup.address().worker_id() {
            let control = wireup.connect(peer, options, Instant::now());
            return Ok(self.connection_of(control, peer));
        }
        let is_on_this_host =
            peer.identity().location.host == wireup.address().identity().location.host;
        Ok(self.unused.add(peer, options, is_on_this_host))
    }

    /// Records the program's new endpoint `id`, and returns its serial number.
    pub(crate) fn add_owner(&mut self, id: ConnectionId) -> u64 {
        if let Some(serial) = self.unused_serial(id) {
            return serial;
        }
        self.take_ownership(id);
        self.add_handle(id)
    }

    /// Makes a connection to the listener at `address`, which the program may have given by `name`.
    pub(crate) fn dial(
        &mut self,
        address: SocketAddr,
        name: Option<&str>,
        options: EndpointOptions,
    ) -> Result<ConnectionId> {
        let placeholder =
            Address::placeholder(name.map_or_else(|| address.to_string(), str::to_owned));
        let control = self.live_wireup()?.dial(address, &placeholder, options);
        let id = self.connection_of(control, &placeholder);
        self.connections[id].ends_with_peer = options.ends_with_peer;
        Ok(id)
    }

    /// The connection gets the `serial` number that has been reserved for the client.
    pub(crate) fn accept(
        &mut self,
        (client, serial): (WaitingClient, u64),
        options: EndpointOptions,
    ) -> Result<ConnectionId> {
        let (peer, addresses) = (client.peer.clone(), client.addresses);
        let control = self.live_wireup()?.accept(client, options)?;
        let id = self.connection_of(control, &peer);
        self.connections[id].serial = serial;
        self.connections[id].origin.addresses = Some(addresses);
        self.connections[id].ends_with_peer = options.ends_with_peer;
        Ok(id)
    }

    /// Records that the program has an endpoint of its own here, which keeps the connection open.
    pub(crate) fn take_ownership(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        (connection.is_owned, connection.was_owned) = (true, true);
        self.mark_unflushed(id);
    }

    /// Counts a clone of a handle, and of the program's own endpoint if that `is_owner`.
    pub(crate) fn add_clone(&mut self, id: ConnectionId, is_owner: bool) {
        self.add_handle(id);
        self.connections[id].clones += usize::from(is_owner);
    }

    /// Whether the program's endpoint must close the connection now. If it is only dropped, clones keep that open.
    pub(crate) fn gives_up_ownership(&mut self, id: ConnectionId, is_dropped: bool) -> bool {
        let connection = &mut self.connections[id];
        let has_clones = connection.clones > 0;
        connection.clones -= usize::from(has_clones);
        connection.is_owned && !(is_dropped && has_clones)
    }

    /// Takes ownership in order to close, unless there is an owner or a close already.
    pub(crate) fn adopt(&mut self, id: ConnectionId) -> bool {
        let connection = &self.connections[id];
        let is_free = connection.is_open() && !connection.is_owned && !connection.is_closing;
        if is_free {
            self.retire(id);
            self.take_ownership(id);
        }
        is_free
    }

    /// Whether UCX would have this connection at once, over shared memory. C programs count on a first
    /// message there leaving with no progress.
    pub(crate) fn expects_instant_connection(&self, id: ConnectionId) -> bool {
        let theirs = &self.connections[id].peer.identity().interfaces;
        let mut shared =
            self.context.resources().iter().filter(|it| it.capabilities.reach == Reach::Host);
        self.context.0.is_drop_in
            && shared.any(|ours| theirs.iter().any(|it| it.transport == ours.transport))
    }

    /// Keeps new endpoints from taking the connection over.
    pub(crate) fn retire(&self, id: ConnectionId) {
        self.wireup.iter().for_each(|wireup| wireup.retire(self.connections[id].control));
    }

    /// Has the service thread look out for the peer's exit, which may come at any moment now.
    pub(crate) fn expect_end(&self, id: ConnectionId) {
        self.wireup.iter().for_each(|wireup| wireup.expect_end(self.connections[id].control));
    }

    /// Counts a new handle, and returns its [id](Self::endpoint_id).
    pub(crate) fn add_handle(&mut self, id: ConnectionId) -> u64 {
        self.connections[id].handles += 1;
        self.endpoint_id(id)
    }

    /// The serial number by which the program knows the connection.
    pub(crate) fn endpoint_id(&self, id: ConnectionId) -> u64 {
        self.connections[self.near_end(id).unwrap_or(id)].serial
    }

    /// The connection that the program sees. That is `id` itself, except for the accepting end of a
    /// worker's connection to itself: then it is the connecting end, for as long as that lasts.
    #[inline]
    pub(crate) fn near_end(&self, id: ConnectionId) -> Option<ConnectionId> {
        let near_end = self.connections[id].origin.near_end;
        near_end.map_or(Some(id), |control| self.connections.find(control))
    }

    pub(crate) fn status(&self, id: ConnectionId) -> Result<()> {
        self.connections[id].status()
    }

    /// The connection that has `control`, which is made now if it is new.
    pub(crate) fn connection_of(&mut self, control: ControlId, peer: &Address) -> ConnectionId {
        *self.connections.by_control.entry(control).or_insert_with(|| {
            self.stats.opened += 1;
            self.connections.pool.insert(Connection::new(control, peer.clone()))
        })
    }

    /// Opens a connection whose handshake has finished. `local` is this worker's address.
    pub(crate) fn on_connected(
        &mut self,
        id: ConnectionId,
        (local, peer): (&Address, &Address),
        origin: Origin,
        (lanes, journal): (Lanes, Option<SharedJournal>),
    ) {
        let connection = &mut self.connections[id];
        if matches!(connection.state, State::Connecting) {
            let paths = Paths { local: local.identity(), remote: peer.identity() };
            connection.redundancy =
                journal.map(|journal| Box::new(Redundancy::new(journal, &paths)));
            (connection.state, connection.is_slow) = (State::Open, false);
            (connection.peer, connection.origin) = (peer.clone(), origin);
            self.attach_lanes(id, local, lanes);
            proto::on_connected(self, id);
        }
    }

    /// Puts lanes into service on a connection that has none. Returns what earlier ones have left
    /// unconfirmed.
    pub(crate) fn attach_lanes(
        &mut self,
        id: ConnectionId,
        local: &Address,
        Lanes { plan, endpoints, rejections }: Lanes,
    ) -> Vec<Repeatable> {
        let (shared, connection) = (&self.context.0, &mut self.connections[id]);
        let (config, is_new) = shared.endpoint_configs.get(
            &plan,
            local.identity(),
            connection.peer.identity(),
            &shared.settings,
        );
        (connection.config, connection.rejections) = (Some(Arc::clone(&config)), rejections);
        connection.message_lane = config.lane(Role::Messages).expect("every plan has that role");
        let unconfirmed = connection.redundancy.as_mut().map(|it| it.restart(plan.lanes.len()));

        for ((pair, endpoint), lane) in plan.lanes.iter().zip(endpoints).zip(&config.lanes) {
            if let Err(error) = self.interfaces[pair.local].attach(EndpointId(id), endpoint) {
                self.set_failed(id, error.into());
                return Vec::new();
            }
            let carries_messages = lane.attributes.has(uct::Features::MESSAGES);
            self.connections[id].lanes.push(Lane {
                interface: pair.local,
                remote: pair.remote,
                carries_messages,
                ..Lane::default()
            });
            if carries_messages {
                self.interfaces.add_user(pair.local);
            }
        }
        let is_first = self.connections[id].generation() == 0;
        if is_first && !config.is_same_host && config.lanes[0].attributes.has(uct::Features::SOCKET)
        {
            self.warn_of_lost_rdma(id);
        }
        if is_new && self.context.0.settings.protocol_info == ProtocolInfo::Yes {
            // One write keeps the reports of several processes apart. A closed stream is no failure.
            let _ = std::io::stderr().write_all(self.report(id).to_string().as_bytes());
        }
        self.start_probes(id);
        self.schedule(id);
        unconfirmed.unwrap_or_default()
    }

    /// Says once why a connection to another host has sockets, if this host has an RDMA adapter.
    fn warn_of_lost_rdma(&self, id: ConnectionId) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let (inventory, Connection { peer, rejections, .. }) =
            (&self.context.0.inventory, &self.connections[id]);
        let mut adapters = inventory.resources.iter().filter(|resource| resource.is_adapter());
        let refused = adapters
            .find_map(|adapter| rejections.iter().find(|it| it.transport == adapter.transport));
        if let Some(reason) = refused.or(inventory.unusable_adapter.as_ref())
            && !HAS_WARNED.swap(true, Ordering::Relaxed)
        {
            ucs::log_warn!("the connection to {peer} does not use RDMA: {reason}");
        }
    }
}
