//! Unpacking a peer's key, and finding the lane that serves each kind of access to its region.
//!
//! A key is *resolved* once the connection is up and the peer's service thread has sent any
//! descriptor that the key needs. An operation whose key is not resolved waits in its queue.
#![forbid(unsafe_code)]

use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucs::{Status, log_info};
use uct::{Extent, Parcel};

use crate::engine::connection::Connection;
use crate::engine::{ConnectionId, Engine};
use crate::memory::{PackedKey, Route, Routes, UnpackedKey, Unresolved};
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
    Key(&'a UnpackedKey),
}

/// Makes a key that is not resolved yet.
pub(crate) fn unpack_key(
    engine: &mut Engine,
    id: ConnectionId,
    packed: PackedKey,
) -> Result<RemoteKey> {
    if let Some(connection) =
        engine.connections.get(id).filter(|it| it.peer.identity().is_complete())
    {
        check_owner(connection, &packed)?;
    }
    Ok(RemoteKey(Arc::new(UnpackedKey {
        connection: engine.unused_serial(id).unwrap_or_else(|| engine.connections[id].serial),
        region: packed.region,
        extent: Extent::from_words(packed.extent),
        may_run_on: packed.may_run_on,
        gpu: packed.gpu,
        routes: OnceLock::new(),
        unresolved: Mutex::new(Unresolved {
            packed,
            routes: Vec::new(),
            answer: None,
            later: None,
        }),
    })))
}

/// Resolves a key of a connection that is up. If the peer does not answer, access goes by message.
pub(crate) fn await_key(engine: &Engine, id: ConnectionId, key: &UnpackedKey) -> Result<()> {
    let limit = engine.context.0.settings.connect_timeout.get().unwrap_or(LONG_WAIT);
    while !resolve(engine, id, key, limit)? {
        key.unresolved.lock().give_up_answer();
    }
    Ok(())
}

/// Waits a moment for a peer on this host, unless the last such wait was in vain.
pub(crate) fn await_briefly(engine: &mut Engine, id: ConnectionId, wait: Wait<'_>) {
    engine.poll_wireup();
    let (connection, Ok(wireup)) = (&engine.connections[id], engine.live_wireup()) else { return };
    if connection.is_slow {
        return;
    }
    let is_near =
        connection.peer.identity().location.host == wireup.address().identity().location.host;
    let deadline = Instant::now() + if is_near { BRIEF_WAIT } else { Duration::ZERO };
    let left = || deadline.saturating_duration_since(Instant::now());
    while let Some(mailbox) = engine.awaited_mailbox(id) {
        if left().is_zero() {
            return engine.connections[id].is_slow = true;
        }
        // Whatever ends the wait, the loop checks again.
        let _ = poll(
            &mut [PollFd::new(&mailbox, PollFlags::IN)],
            Timespec::try_from(left()).ok().as_ref(),
        );
    }
    if let Wait::Key(key) = wait {
        engine.connections[id].is_slow = resolve(engine, id, key, left()) == Ok(false);
    }
}

/// Fails if the key is for another connection. Otherwise says whether mapped memory may be accessed
/// at once.
#[inline(always)]
pub(super) fn check(engine: &mut Engine, id: ConnectionId, key: &UnpackedKey) -> Result<bool> {
    #[cold]
    fn foreign() -> Error {
        Error::BadKey("it was unpacked for another endpoint".into())
    }
    engine.poll_wireup();
    let connection = &engine.connections[id];
    if key.connection == connection.serial {
        Ok(connection.allows_direct_access())
    } else {
        Err(foreign())
    }
}

/// Says whether the key is resolved, after waiting up to `limit` for the peer's service thread.
#[inline]
pub(super) fn resolve(
    engine: &Engine,
    id: ConnectionId,
    key: &UnpackedKey,
    limit: Duration,
) -> Result<bool> {
    if key.routes.get().is_some() { Ok(true) } else { resolve_now(engine, id, key, limit) }
}

#[cold]
fn resolve_now(
    engine: &Engine,
    id: ConnectionId,
    key: &UnpackedKey,
    limit: Duration,
) -> Result<bool> {
    let connection = &engine.connections[id];
    if !connection.is_open() {
        return connection.status().map(|()| false);
    }
    let routes = find_routes(engine, connection, key, &mut key.unresolved.lock(), limit)?;
    Ok(routes.map(|routes| key.routes.get_or_init(|| routes)).is_some())
}

/// The routes of a resolved key, if the connection's lanes have been replaced since.
#[inline]
pub(super) fn later_routes(
    engine: &Engine,
    id: ConnectionId,
    key: &UnpackedKey,
) -> Option<Arc<Routes>> {
    let connection = &engine.connections[id];
    key.routes.get().filter(|it| it.generation != connection.generation())?;
    let mut unresolved = key.unresolved.lock();
    if unresolved.later.as_ref().is_none_or(|it| it.generation != connection.generation()) {
        let found = find_routes(engine, connection, key, &mut unresolved, Duration::ZERO);
        unresolved.later =
            Some(Arc::new(found.ok().flatten().unwrap_or_else(|| by_message(connection))));
    }
    unresolved.later.clone()
}

fn by_message(connection: &Connection) -> Routes {
    let (put, get, atomic, has_narrow_atomics, rails) = Default::default();
    let (config, generation) = (Arc::clone(connection.config()), connection.generation());
    Routes { put, get, atomic, has_narrow_atomics, rails, config, generation }
}

/// Returns `None` if the peer has yet to send a descriptor.
fn find_routes(
    engine: &Engine,
    connection: &Connection,
    key: &UnpackedKey,
    unresolved: &mut Unresolved,
    limit: Duration,
) -> Result<Option<Routes>> {
    let config = connection.config();
    check_owner(connection, &unresolved.packed)?;
    let roles =
        [Role::Rma, Role::Atomics, Role::BulkRma].into_iter().filter_map(|role| config.lane(role));
    for lane in roles.chain(config.one_sided_rails()) {
        let is_new = unresolved.routes.iter().all(|(other, _)| *other != lane);
        if is_new && !unpack_for_lane(engine, connection, lane, unresolved, limit)? {
            return Ok(None);
        }
    }
    let on_lane = |lane| unresolved.routes.iter().find(|(other, _)| *other == lane)?.1.clone();
    let route = |role| on_lane(config.lane(role)?);
    let attributes = |route: &Route| &config.lanes[route.lane].attributes;
    let atomics = connection.peer.identity().atomics;
    let get = route(Role::Rma).or_else(|| route(Role::BulkRma));
    let put = get.clone().filter(|route| attributes(route).has(uct::Features::PUT));
    // All atomic operations on GPU memory go through its owner, since not every peer has an adapter.
    let atomic = route(Role::Atomics)
        .filter(|_| key.gpu.is_none())
        .filter(|route| atomics.allows(connection.lanes[route.lane].remote, attributes(route)));
    let has_narrow_atomics = !atomics.needs_device(uct::Width::U64)
        && atomic.as_ref().is_some_and(|route| attributes(route).has(uct::Features::ATOMIC32));
    let mut rails: Vec<_> = config.one_sided_rails().filter_map(on_lane).collect();
    if rails.len() < 2 {
        rails = Vec::new();
    }
    unresolved.routes = Vec::new();
    if connection.redundancy.is_none() {
        unresolved.packed.parts = Vec::new();
    }
    Ok(Some(Routes { put, get, atomic, has_narrow_atomics, rails, ..by_message(connection) }))
}

fn check_owner(Connection { peer, .. }: &Connection, packed: &PackedKey) -> Result<()> {
    if packed.context == peer.identity().context {
        return Ok(());
    }
    Err(Error::BadKey(format!("its region does not belong to the peer, {peer}").into()))
}

/// Records the transport's key for `lane`, or that there is none that works. Returns `false` if the
/// peer has yet to send the key's descriptor.
fn unpack_for_lane(
    engine: &Engine,
    connection: &Connection,
    lane: usize,
    Unresolved { packed, routes, answer, .. }: &mut Unresolved,
    limit: Duration,
) -> Result<bool> {
    let remote = connection.lanes[lane].remote;
    let parcel = match packed.parts.iter().find(|part| part.resource == remote).map(|it| &it.bytes)
    {
        None => None,
        Some(Some(bytes)) => Some(Ok(Parcel { bytes: bytes.clone(), descriptors: Vec::new() })),
        Some(None) => {
            let wireup = engine.live_wireup()?;
            let request = || (lane, wireup.request_key(connection.control, packed.region, remote));
            match answer.get_or_insert_with(request).1.recv_timeout(limit) {
                Err(RecvTimeoutError::Timeout) => return Ok(false),
                parcel => parcel.ok(),
            }
        }
    };
    answer.take_if(|(asked, _)| *asked == lane);
    let domain = &engine.context.0.inventory.domains[connection.lanes[lane].interface];
    let key = match parcel.map(|parcel| domain.unpack_key(parcel?)).transpose() {
        Ok(key) => key,
        Err(error) if error.status() == Status::InvalidAddress => return Err(Error::Revoked),
        Err(error) => {
            log_info!("emulating access to a region of {}: {error}", connection.peer);
            None
        }
    };
    routes.push((lane, key.map(|key| Arc::new(Route { lane, key }))));
    Ok(true)
}
