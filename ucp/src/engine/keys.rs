//! Unpacking a peer's key: which lane serves each kind of access to its region.

use std::sync::Arc;

use ucs::{Status, log_info};
use uct::{EndpointId, Extent, Parcel};

use super::lent_lane::Transport;
use super::{ConnectionId, Engine};
use crate::memory::{Native, PackedKey, Remote};
use crate::select::Role;
use crate::{Error, RemoteKey, Result};

impl Engine {
    pub(crate) fn unpack_key(&mut self, id: ConnectionId, packed: &PackedKey) -> Result<RemoteKey> {
        let peer = &self.connections[id].peer;
        if packed.context != peer.identity().context {
            return Err(Error::BadKey(
                format!("its region does not belong to the peer, {peer}").into(),
            ));
        }

        let connection = &self.connections[id];
        let layout = Arc::clone(connection.layout());
        let mut natives = Vec::<Arc<Native>>::new();
        for lane in [Role::Rma, Role::Atomics, Role::BulkRma]
            .into_iter()
            .filter_map(|role| layout.lane(role))
        {
            if natives.iter().all(|native| native.lane != lane) {
                natives.extend(self.unpack_part(id, lane, packed)?.map(Arc::new));
            }
        }
        let native =
            |role| natives.iter().find(|native| Some(native.lane) == layout.lane(role)).cloned();
        let atomics = connection.peer.identity().atomics;
        let is_allowed = |Native { lane, .. }: &Native| {
            atomics.allows(connection.lanes[*lane].remote, &layout.lanes[*lane].profile)
        };
        let (put, atomic) =
            (native(Role::Rma), native(Role::Atomics).filter(|native| is_allowed(native)));
        let get = put.clone().or_else(|| native(Role::BulkRma));
        let (connection, extent) = (connection.serial, Extent::from_words(packed.extent));
        Ok(RemoteKey(Arc::new(Remote {
            connection,
            region: packed.region,
            extent,
            put,
            get,
            atomic,
            layout,
        })))
    }

    /// The transport's key for `lane`, if it has one that works.
    fn unpack_part(
        &self,
        id: ConnectionId,
        lane: usize,
        packed: &PackedKey,
    ) -> Result<Option<Native>> {
        let connection = &self.connections[id];
        let (port, remote) = (connection.lanes[lane].port, connection.lanes[lane].remote);
        let Some(part) = packed.parts.iter().find(|part| part.resource == remote) else {
            return Ok(None);
        };
        let parcel = match &part.bytes {
            Some(bytes) => Ok(Parcel { bytes: bytes.clone(), descriptors: Vec::new() }),
            None => self.control().fetch_key(connection.link, packed.region, remote),
        };
        match parcel.and_then(|parcel| self.context.0.inventory.domains[port].unpack_key(parcel)) {
            Ok(key) => Ok(Some(Native { lane, key })),
            Err(error) if error.status() == Status::InvalidAddress => Err(Error::Revoked),
            Err(error) => {
                log_info!("emulating access to a region of {}: {error}", connection.peer);
                Ok(None)
            }
        }
    }

    /// The message lane, or the lane that serves `key`, for the program to drive by itself.
    pub(crate) fn transport<'a>(
        &'a mut self,
        id: ConnectionId,
        key: Option<&'a RemoteKey>,
    ) -> Result<Transport<'a>> {
        let native = key.map(|key| {
            self.check_key(id, &key.0)?;
            let Remote { put, atomic, get, .. } = &*key.0;
            let native = [put, atomic, get].into_iter().find_map(Option::as_deref);
            native.ok_or(Error::BadKey("no transport serves it natively".into()))
        });
        let native = native.transpose()?;
        let port = self.connections[id].lanes[native.map_or(0, |native| native.lane)].port;
        Ok(Transport {
            interface: &mut self.ports[port].interface,
            endpoint: EndpointId(id),
            key: native.map(|native| &native.key),
            capabilities: self.context.resources()[port].capabilities,
            resource: port,
        })
    }

    /// Whether mapped memory may be accessed at once, if the key is for this connection.
    #[inline(always)]
    pub(super) fn check_key(&mut self, id: ConnectionId, key: &Remote) -> Result<bool> {
        #[cold]
        fn foreign() -> Error {
            Error::BadKey("it was unpacked for another endpoint".into())
        }
        self.check_mail();
        let connection = &self.connections[id];
        if key.connection == connection.serial {
            Ok(connection.gate.is_direct)
        } else {
            Err(foreign())
        }
    }
}
