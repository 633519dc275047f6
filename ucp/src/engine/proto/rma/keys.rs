//! Unpacking a peer's key: which lane serves each kind of access to its region.

//!
//! A key is *resolved* once the connection is up and the peer's service thread has sent any
//! descriptor that the key needs. An operation whose key is not resolved waits in its queue.

use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucs::{Status, log_info};
use uct::{EndpointId, Extent, Parcel};

use super::lent_lane::Transport;
use super::{ConnectionId, Engine};
use crate::memory::{Native, PackedKey, Remote, Routes, Unresolved};
use crate::select::Role;
use crate::{Error, RemoteKey, Result};

/// Within a host UCX has an endpoint or a key ready at once, and programs count on that. A peer's
/// service thread answers well within this time, unless the peer is stopped.
const BRIEF_WAIT: Duration = Duration::from_millis(100);
/// How long the Rust API waits for a descriptor, before it settles for access by message.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// What a brief wait is for.
#[derive(Clone, Copy)]
pub(crate) enum Wait<'a> {
    Connection,
    Key(&'a Remote),
}

impl Engine {
    /// Makes a key that is not resolved yet.
    pub(crate) fn unpack_key(&self, id: ConnectionId, packed: PackedKey) -> Result<RemoteKey> {
        let connection = &self.connections[id];
        if connection.peer.identity().is_complete() {
            self.check_owner(id, &packed)?;
        }
        Ok(RemoteKey(Arc::new(Remote {
            connection: connection.serial,
            region: packed.region,
            extent: Extent::from_words(packed.extent),
            may_run_on: packed.may_run_on,
            routes: OnceLock::new(),
            unresolved: Mutex::new(Unresolved { packed, natives: Vec::new(), answer: None }),
        })))
    }

    /// Resolves a key of a connection that is up, by message where the peer does not answer.
    pub(crate) fn await_key(&self, id: ConnectionId, key: &Remote) -> Result<()> {
        let limit = self.context.0.settings.connect_timeout.get().unwrap_or(LONG_WAIT);
        while !self.resolve_key(id, key, limit)? {
            key.unresolved.lock().give_up_answer();
        }
        Ok(())
    }

    /// Waits a moment for a peer on this host, unless the last such wait was in vain.
    pub(crate) fn await_briefly(&mut self, id: ConnectionId, wait: Wait<'_>) {
        self.check_mail();
        let (connection, Ok(control)) = (&self.connections[id], self.live_control()) else {
            return;
        };
        if connection.is_slow {
            return;
        }
        let is_near =
            connection.peer.identity().location.host == control.address().identity().location.host;
        let deadline = Instant::now() + if is_near { BRIEF_WAIT } else { Duration::ZERO };
        let left = || deadline.saturating_duration_since(Instant::now());
        while let Some(mailbox) = self.awaited_mailbox(id) {
            if left().is_zero() {
                return self.connections[id].is_slow = true;
            }
            // Whatever ends the wait, the loop looks again.
            let _ = poll(
                &mut [PollFd::new(&mailbox, PollFlags::IN)],
                Timespec::try_from(left()).ok().as_ref(),
            );
        }
        if let Wait::Key(key) = wait {
            self.connections[id].is_slow = self.resolve_key(id, key, left()) == Ok(false);
        }
    }

    /// Says whether the key is resolved, after waiting up to `limit` for the peer's service thread.
    #[inline]
    pub(super) fn resolve_key(
        &self,
        id: ConnectionId,
        key: &Remote,
        limit: Duration,
    ) -> Result<bool> {
        if key.routes.get().is_some() { Ok(true) } else { self.find_routes(id, key, limit) }
    }

    #[cold]
    fn find_routes(&self, id: ConnectionId, key: &Remote, limit: Duration) -> Result<bool> {
        let connection = &self.connections[id];
        if !connection.is_open() {
            return connection.status().map(|()| false);
        }
        let (config, mut unresolved) = (Arc::clone(connection.config()), key.unresolved.lock());
        self.check_owner(id, &unresolved.packed)?;
        for lane in [Role::Rma, Role::Atomics, Role::BulkRma]
            .into_iter()
            .filter_map(|role| config.lane(role))
        {
            if unresolved.natives.iter().all(|(other, _)| *other != lane)
                && !self.unpack_part(id, lane, &mut unresolved, limit)?
            {
                return Ok(false);
            }
        }
        let native = |role| {
            unresolved.natives.iter().find(|(lane, _)| Some(*lane) == config.lane(role))?.1.clone()
        };
        let attributes = |native: &Native| &config.lanes[native.lane].attributes;
        let atomics = connection.peer.identity().atomics;
        let get = native(Role::Rma).or_else(|| native(Role::BulkRma));
        let put = get.clone().filter(|native| attributes(native).has(uct::Features::PUT));
        let atomic = native(Role::Atomics).filter(|native| {
            atomics.allows(connection.lanes[native.lane].remote, attributes(native))
        });
        key.routes.get_or_init(|| Routes { put, get, atomic, config });
        (unresolved.natives, unresolved.packed.parts) = Default::default();
        Ok(true)
    }

    fn check_owner(&self, id: ConnectionId, packed: &PackedKey) -> Result<()> {
        let peer = &self.connections[id].peer;
        if packed.context == peer.identity().context {
            return Ok(());
        }
        Err(Error::BadKey(format!("its region does not belong to the peer, {peer}").into()))
    }

    /// Records the transport's key for `lane`, or that it has none that works. Says whether it did:
    /// otherwise the peer has yet to answer.
    fn unpack_part(
        &self,
        id: ConnectionId,
        lane: usize,
        unresolved: &mut Unresolved,
        limit: Duration,
    ) -> Result<bool> {
        let (connection, Unresolved { packed, natives, answer }) =
            (&self.connections[id], unresolved);
        let (port, remote) = (connection.lanes[lane].port, connection.lanes[lane].remote);
        let parcel = match packed
            .parts
            .iter()
            .find(|part| part.resource == remote)
            .map(|part| &part.bytes)
        {
            None => None,
            Some(Some(bytes)) => Some(Ok(Parcel { bytes: bytes.clone(), descriptors: Vec::new() })),
            Some(None) => {
                let ask =
                    || (lane, self.control().ask_for_key(connection.link, packed.region, remote));
                match answer.get_or_insert_with(ask).1.recv_timeout(limit) {
                    Err(RecvTimeoutError::Timeout) => return Ok(false),
                    parcel => parcel.ok(),
                }
            }
        };
        answer.take_if(|(asked, _)| *asked == lane);
        let domain = &self.context.0.inventory.domains[port];
        let key = match parcel.map(|parcel| domain.unpack_key(parcel?)).transpose() {
            Ok(key) => key,
            Err(error) if error.status() == Status::InvalidAddress => return Err(Error::Revoked),
            Err(error) => {
                log_info!("emulating access to a region of {}: {error}", connection.peer);
                None
            }
        };
        natives.push((lane, key.map(|key| Arc::new(Native { lane, key }))));
        Ok(true)
    }

    /// The message lane, or the lane that serves `key`, for the program to drive by itself.
    pub(crate) fn transport<'a>(
        &'a mut self,
        id: ConnectionId,
        key: Option<&'a RemoteKey>,
    ) -> Result<Transport<'a>> {
        let native = key.map(|key| {
            self.check_key(id, &key.0)?;
            let routes = [key.0.put(), key.0.atomic(), key.0.get()];
            let native = routes.into_iter().flatten().min_by_key(|native| native.lane);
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
