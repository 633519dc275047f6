//! Posting puts, gets and atomic operations. Those on mapped memory complete during the call.

use std::sync::Arc;
use std::time::Duration;

use uct::{Access, Atomic, Buffer, Flags, Mapping};

use super::{Kind, RemoteAccess, emulated, flush, keys, list, native};
use crate::engine::operation::{Data, Operation, Options, Posted, Summary};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine};
use crate::memory::{Route, UnpackedKey};
use crate::{Error, Features, Result};

/// # Safety
/// The data must stay readable until the put ends.
#[inline(always)]
pub(crate) unsafe fn put(
    engine: &mut Engine,
    id: ConnectionId,
    data: Data,
    key: &Arc<UnpackedKey>,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    engine.require(Features::RMA)?;
    let data = match data.into_span() {
        Ok(span) => match direct(engine, id, key, key.put())? {
            Some(mapping) => {
                let address = key.locate(offset, span.len(), Access::WRITE)?;
                // SAFETY: The caller promises that the data is readable.
                unsafe { mapping.put(Buffer::new(span.cast(), span.len()), address) }
                    .map_err(Error::from_access)?;
                return Ok(done_directly(engine, id, span.len(), 0));
            }
            None => span.into(),
        },
        Err(data) => keys::check(engine, id, key).map(|_| data)?,
    };
    let (address, by_message) = key.reach(offset, data.len(), Access::WRITE)?;
    let (key, kind) = (Arc::clone(key), Kind::Put { notice: None });
    post(engine, id, RemoteAccess { key, address, kind, fetches: false, by_message }, data, options)
}

/// # Safety
/// The data must stay readable until the put ends.
pub(crate) unsafe fn put_and_notify(
    engine: &mut Engine,
    id: ConnectionId,
    data: Data,
    (key, offset): (&Arc<UnpackedKey>, u64),
    notice: u32,
    options: Options,
) -> Result<Posted> {
    engine.require(Features::RMA)?;
    let address = key.locate(offset, data.len(), Access::WRITE)?;
    keys::check(engine, id, key)?;
    let (key, kind) = (Arc::clone(key), Kind::Put { notice: Some(notice) });
    post(
        engine,
        id,
        RemoteAccess { key, address, kind, fetches: false, by_message: false },
        data,
        options,
    )
}

/// Puts a copy of `bytes` now, or returns `false` and does nothing.
pub(crate) fn try_put(
    engine: &mut Engine,
    id: ConnectionId,
    bytes: &[u8],
    key: &UnpackedKey,
    offset: u64,
) -> Result<bool> {
    engine.require(Features::RMA)?;
    let address = key.locate(offset, bytes.len(), Access::WRITE)?;
    let is_direct = keys::check(engine, id, key)?;
    engine.status(id)?;
    if !keys::resolve(engine, id, key, Duration::ZERO)? {
        return Ok(false);
    }
    if let Some(mapping) = Route::mapping(key.put()) {
        if is_direct {
            // SAFETY: The source is a slice.
            unsafe { mapping.put(Buffer::new(bytes.as_ptr(), bytes.len()), address) }
                .map_err(Error::from_access)?;
            engine.connections[id].stats.direct.count(bytes.len());
        } else {
            flush::honour_fence(engine, id);
        }
        return Ok(is_direct);
    }

    let connection = &engine.connections[id];
    let lanes = &connection.config().lanes;
    if size_of_val(&key.region) + bytes.len() > lanes[connection.message_lane].attributes.max_packed
    {
        return Err(Error::TooLargeToTry { length: bytes.len() });
    }
    if !connection.is_caught_up() {
        return Ok(false);
    }
    // Only a queued put copies its source. Any other native put may keep the caller's buffer.
    let queued = key.put().filter(|it| {
        connection.redundancy.is_none() && lanes[it.lane].attributes.has(uct::Features::QUEUED_PUT)
    });
    match queued.and_then(|route| native::try_queued_put(engine, id, bytes, route, address)) {
        Some(has_gone) => Ok(has_gone),
        None => emulated::try_put(engine, id, bytes, key.region, address),
    }
}

/// # Safety
/// The data must stay writable until the get ends.
#[inline(always)]
pub(crate) unsafe fn get(
    engine: &mut Engine,
    id: ConnectionId,
    data: Data,
    key: &Arc<UnpackedKey>,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    engine.require(Features::RMA)?;
    let data = match data.into_span() {
        Ok(span) => match direct(engine, id, key, key.get())? {
            Some(mapping) => {
                let address = key.locate(offset, span.len(), Access::READ)?;
                // SAFETY: The caller promises that the data is writable.
                unsafe { mapping.get(Buffer::new(span.cast(), span.len()), address) }
                    .map_err(Error::from_access)?;
                return Ok(done_directly(engine, id, span.len(), 0));
            }
            None => span.into(),
        },
        Err(data) => keys::check(engine, id, key).map(|_| data)?,
    };
    let (address, by_message) = key.reach(offset, data.len(), Access::READ)?;
    let access =
        RemoteAccess { key: Arc::clone(key), address, kind: Kind::Get, fetches: true, by_message };
    post(engine, id, access, data, options)
}

/// If the operation `fetches`, `Summary::word` gets the earlier value of the remote word.
pub(crate) fn atomic(
    engine: &mut Engine,
    id: ConnectionId,
    (atomic, fetches): (Atomic, bool),
    key: &Arc<UnpackedKey>,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    engine.require(Features::ATOMIC)?;
    let width = atomic.width as usize;
    let address = key.locate(offset, width, Access::all())?;
    if !address.is_multiple_of(width as u64) {
        return Err(Error::Misaligned { offset, width });
    }
    if let Some(mapping) = direct(engine, id, key, key.atomic_of(atomic.width))? {
        let word = mapping.atomic(&atomic, address).map_err(Error::from_access)?;
        return Ok(done_directly(engine, id, width, word));
    }
    let has_no_route = key.routes.get().is_some_and(|it| it.atomic.is_none());
    if has_no_route && !engine.connections[id].peer.identity().atomics.needs_device(atomic.width) {
        engine.admit()?;
        let posted =
            emulated::try_send_atomic(engine, id, (atomic, fetches), (key, address), options);
        if let Some(posted) = posted {
            return Ok(posted);
        }
    }
    let (key, kind) = (Arc::clone(key), Kind::Atomic(atomic));
    post(
        engine,
        id,
        RemoteAccess { key, address, kind, fetches, by_message: false },
        Data::NONE,
        options,
    )
}

/// The memory that `route` maps, if that may be accessed at once.
#[inline(always)]
fn direct<'a>(
    engine: &mut Engine,
    id: ConnectionId,
    key: &UnpackedKey,
    route: Option<&'a Arc<Route>>,
) -> Result<Option<&'a Mapping>> {
    Ok(if keys::check(engine, id, key)? { Route::mapping(route) } else { None })
}

#[inline(always)]
fn done_directly(engine: &mut Engine, id: ConnectionId, length: usize, word: u64) -> Posted {
    engine.connections[id].stats.direct.count(length);
    Posted::Done(Summary { word, length: 0 })
}

#[inline(never)]
fn post(
    engine: &mut Engine,
    id: ConnectionId,
    access: RemoteAccess,
    data: Data,
    options: Options,
) -> Result<Posted> {
    let route = match access.kind {
        _ if !options.flags.contains(Flags::MORE) => None,
        Kind::Put { .. } if data.len() < list::MIN_LISTED_PUT => None,
        Kind::Put { .. } => access.key.put(),
        _ => access.key.get(),
    };
    let is_gathered = route.is_some_and(|route| list::takes_lists(&engine.connections[id], route))
        || options.flags.contains(Flags::MORE) && access.key.ticket().is_some();
    let operation = Operation::new(Work::RemoteAccess(access), data);
    if !is_gathered {
        return engine.post(id, operation, options);
    }
    let operation = engine.check_post(id, operation, options)?;
    let op = engine.gather(id, operation);
    engine.posted(op, options)
}
