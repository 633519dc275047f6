//! Lending a lane to a program that drives the transport itself, in order to measure it.
#![forbid(unsafe_code)]

use super::keys;
use crate::engine::{ConnectionId, Engine};
use crate::{Error, Region, RemoteKey, Result};

/// One of an endpoint's lanes, with nothing of this layer in the way.
#[derive(Debug)]
#[non_exhaustive]
pub struct Transport<'a> {
    /// The worker's interface.
    pub interface: &'a mut uct::Interface,
    /// The lane's endpoint on that interface.
    pub endpoint: uct::EndpointId,
    /// The transport's form of the key, if one was given.
    pub key: Option<&'a uct::RemoteKey>,
    /// What the device can do.
    pub capabilities: uct::Capabilities,
    resource: usize,
}

impl Transport<'_> {
    /// The [`uct::Buffer::local_key`] for memory in `region`, which is of the endpoint's context.
    /// `None` if the device has not registered it.
    pub fn local_key(&self, region: &Region) -> Option<u64> {
        region.local_key(self.resource)
    }
}

/// Lends the message lane or, with a key, the first lane that serves that natively.
pub(crate) fn lend_transport<'a>(
    engine: &'a mut Engine,
    id: ConnectionId,
    key: Option<&'a RemoteKey>,
) -> Result<Transport<'a>> {
    let route = key.map(|RemoteKey(key)| {
        keys::check(engine, id, key)?;
        if keys::later_routes(engine, id, key).is_some() {
            return Err(Error::BadKey("the lanes have changed since it was unpacked".into()));
        }
        let route =
            [key.put(), key.atomic(), key.get()].into_iter().flatten().min_by_key(|it| it.lane);
        route.ok_or(Error::BadKey("no transport serves it natively".into()))
    });
    let (route, connection) = (route.transpose()?, &engine.connections[id]);
    let resource = connection.lanes[route.map_or(connection.message_lane, |it| it.lane)].interface;
    Ok(Transport {
        interface: &mut engine.interfaces[resource],
        endpoint: uct::EndpointId(id),
        key: route.map(|route| &route.key),
        capabilities: engine.context.resources()[resource].capabilities,
        resource,
    })
}
