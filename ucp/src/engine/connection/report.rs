//! Describing a connection's addresses, lanes and thresholds to the program.
#![forbid(unsafe_code)]

use std::net::SocketAddr;

use super::{Connection, State};
use crate::Result;
use crate::engine::{ConnectionId, Engine};
use crate::report::{EndpointReport, Rejection};
use crate::select::EndpointConfig;

impl Engine {
    /// This side's socket address and the peer's, if the connection was dialled or accepted.
    pub(crate) fn socket_addresses(
        &mut self,
        id: ConnectionId,
    ) -> Option<(SocketAddr, SocketAddr)> {
        self.poll_wireup();
        self.connections[id].origin.addresses.map(|ends| (ends.local, ends.peer))
    }

    /// The report of a connection that has come up.
    pub(crate) fn report(&self, id: ConnectionId) -> EndpointReport {
        let connection = &self.connections[id];
        let remotes = connection.lanes.iter().map(|lane| lane.remote);
        self.describe(id, connection.config(), remotes, &connection.rejections)
    }

    /// The report of the connection or, until that is up, of the lanes that it will ask for.
    pub(crate) fn expected_report(&mut self, id: ConnectionId) -> Result<Option<EndpointReport>> {
        self.poll_wireup();
        let Connection { state, peer, .. } = &self.connections[id];
        if !matches!(state, State::Connecting) {
            return self.status(id).map(|()| Some(self.report(id)));
        }
        let (shared, wireup) = (&self.context.0, self.live_wireup()?);
        let Ok(plan) = wireup.expected_plan(peer) else { return Ok(None) };
        let local = wireup.address().identity();
        let remote = peer.identity().completed_like(local);
        let (config, _) = shared.endpoint_configs.get(&plan, local, &remote, &shared.settings);
        Ok(Some(self.describe(id, &config, plan.lanes.iter().map(|pair| pair.remote), &[])))
    }

    /// `remotes` are the peer's interfaces at which the lanes end.
    fn describe(
        &self,
        id: ConnectionId,
        config: &EndpointConfig,
        remotes: impl Iterator<Item = usize>,
        rejections: &[Rejection],
    ) -> EndpointReport {
        let Connection { peer, origin, .. } = &self.connections[id];
        let lane = |(index, remote): (usize, usize)| {
            config.describe_lane(
                index,
                &peer.identity().interfaces[remote].device,
                peer.identity().pin.is_some(),
            )
        };
        EndpointReport {
            peer: peer.to_string(),
            peer_worker: peer.worker_id(),
            local_address: origin.addresses.map(|ends| ends.local),
            peer_address: origin.addresses.map(|ends| ends.peer),
            lanes: remotes.enumerate().map(lane).collect(),
            messages: config.message_paths(),
            active_messages: config.active_paths(),
            allocated_messages: config.mapped_paths(),
            gpu_messages: if uct_cuda::has_driver() { config.gpu_paths() } else { Vec::new() },
            emulation: config.emulation_paths(),
            rejections: [rejections, self.context.rejections()].concat(),
        }
    }
}
