//! Carrying out the puts, gets, atomic operations and flushes that a peer asks for by message.
//!
//! The peer has checked each access against its key, but nothing from the wire is trusted. The
//! region, the range and the permission are all checked again here.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use parking_lot::Mutex;
use ucs::fork::PerProcess;
use uct::{Access, Atomic, Buffer, Flags, Mapping, Message};
use uct_cuda::Place;

use super::{GrantId, state};
use crate::engine::connection::{Fragment, LaneError, Step, StepResult};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Data, GpuData, Operation};
use crate::engine::proto::{Destination, Work};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::memory::{Entry, Storage};

/// The current position of a peer's access in a local region.
pub(crate) struct Location {
    entry: Arc<Entry>,
    address: u64,
    /// The grant that the access needs, if the region is guarded.
    grant: Option<GrantId>,
}

pub(crate) struct Reply(Contents);

enum Contents {
    /// The operation's `end` bytes from `address`.
    Bytes {
        entry: Arc<Entry>,
        address: u64,
        /// Keeps the memory allocated while a transport reads it in place.
        in_use: Option<Arc<Storage>>,
        grant: Option<Box<GrantId>>,
    },
    Word(u64),
    /// Zero, or the status code with which the request was refused.
    Status(i32),
}

/// Checks that the peer may access `length` bytes from `address` of `region`.
pub(super) fn locate(
    engine: &mut Engine,
    id: ConnectionId,
    region: u64,
    address: u64,
    length: usize,
    need: Access,
) -> ucs::Result<Location> {
    let entry = Arc::clone(engine.regions.find(&engine.context.0.regions, region)?);
    let is_guarded = entry.with(|storage| {
        storage.mapping.locate(address, length, need)?;
        Ok(storage.is_guarded.load(Ordering::Relaxed))
    });
    match is_guarded {
        Ok(false) => Ok(Location { entry, address, grant: None }),
        Ok(true) => {
            let grant =
                engine.protocols.rma.grants.find(engine.endpoint_id(id), address, length, need);
            let grant = grant.ok_or_else(no_grant)?;
            Ok(Location { entry, address, grant: Some(grant) })
        }
        Err(error) if engine.context.0.is_drop_in => {
            let entry =
                locate_across_regions(engine, entry, address, length, need).map_err(|_| error)?;
            Ok(Location { entry, address, grant: None })
        }
        Err(error) => Err(error),
    }
}

/// Checks a range that spans adjacent regions, as the C library allows. Returns the first region.
#[cold]
fn locate_across_regions(
    engine: &Engine,
    entry: Arc<Entry>,
    mut address: u64,
    mut length: usize,
    need: Access,
) -> ucs::Result<Arc<Entry>> {
    let first = region_at(engine, entry, address)?;
    let mut entry = Arc::clone(&first);
    while length > 0 {
        entry = region_at(engine, entry, address)?;
        let count = entry.with(|storage| {
            let count = storage.room_from(address).min(length);
            storage.mapping.locate(address, count, need).map(|_| count)
        })?;
        (address, length) = (address + count as u64, length - count);
    }
    Ok(first)
}

/// Follows the regions that adjoin `entry`, up to the one that has `address`.
fn region_at(engine: &Engine, mut entry: Arc<Entry>, address: u64) -> ucs::Result<Arc<Entry>> {
    while entry.with(|storage| Ok(storage.room_from(address)))? == 0 {
        entry = engine.context.0.regions.after(&entry).ok_or_else(Mapping::revoked)?;
    }
    Ok(entry)
}

#[cold]
fn no_grant() -> ucs::Error {
    ucs::error!(Rejected, "the peer has no grant for that part of the region")
}

/// Returns the destination and the first bytes of a put.
pub(crate) fn on_put<'a>(
    engine: &mut Engine,
    id: ConnectionId,
    put: Message<'a>,
) -> Result<(Destination, &'a [u8]), Violation> {
    let ([region], bytes) = frame::split(put.payload)?;
    let location = locate(engine, id, region, put.word, bytes.len() + put.remaining, Access::WRITE);
    let location = location.inspect_err(|error| refuse_put(engine, id, error));
    Ok((location.map_or(Destination::Nowhere, Destination::Put), bytes))
}

/// Stores some `bytes` of a put and advances `location`. Returns `false` if the put is refused.
pub(crate) fn store_put(
    engine: &mut Engine,
    id: ConnectionId,
    location: &mut Location,
    mut bytes: &[u8],
) -> bool {
    let mut store = || {
        check_grant(engine, location)?;
        while !bytes.is_empty() {
            let Location { entry, address, .. } = location;
            *entry = region_at(engine, Arc::clone(entry), *address)?;
            let count = entry.with(|storage| {
                let source =
                    Buffer::new(bytes.as_ptr(), storage.room_from(*address).min(bytes.len()));
                if let Some(place) = storage.place {
                    let mut data =
                        gpu_data(storage, place, *address, source.length, Access::WRITE)?;
                    data.write(0, &bytes[..source.length]);
                    return data.settle().map(|()| source.length);
                }
                // SAFETY: The source is part of a slice.
                unsafe { storage.mapping.put(source, *address) }.map(|()| source.length)
            })?;
            (*address, bytes) = (*address + count as u64, &bytes[count..]);
        }
        Ok(())
    };
    store().inspect_err(|error| refuse_put(engine, id, error)).is_ok()
}

/// Reads what has arrived of a put's `remaining` bytes straight into its region, if that is possible.
/// The kernel copies in any order, so the last word is left for [`store_put`], which stores it last.
pub(crate) fn read_put(
    engine: &mut Engine,
    id: ConnectionId,
    lane: usize,
    location: &mut Location,
    remaining: usize,
) -> Option<ucs::Result<usize>> {
    let most = remaining.checked_sub(8).filter(|&most| most > 0)?;
    check_grant(engine, location).ok()?;
    let read = location.entry.with(|storage| {
        if let Some(place) = storage.place {
            let data = gpu_data(storage, place, location.address, remaining, Access::WRITE)?;
            return Ok(read_to_gpu(engine, id, lane, data));
        }
        let pointer = storage.mapping.locate(location.address, remaining, Access::WRITE)?;
        // SAFETY: The region is valid while its entry is locked.
        Ok(unsafe { engine.read_body(id, lane, Buffer::new(pointer, most)) })
    });
    Some(read.ok()?.inspect(|&count| location.address += count as u64))
}

/// A part of a region that is on a GPU. It must have settled before the region's entry is unlocked.
fn gpu_data(
    storage: &Storage,
    place: Place,
    address: u64,
    length: usize,
    need: Access,
) -> ucs::Result<GpuData> {
    let span =
        ptr::slice_from_raw_parts_mut(storage.mapping.locate(address, length, need)?, length);
    let mut data = GpuData::new(place, span.into());
    data.reads_ahead = false;
    Ok(data)
}

/// Fills `data` with what has arrived on `lane`, and returns the count.
fn read_to_gpu(
    engine: &mut Engine,
    id: ConnectionId,
    lane: usize,
    mut data: GpuData,
) -> ucs::Result<usize> {
    let mut done = 0;
    while let Some(room @ Buffer { length: 1.., .. }) = data.room(done, usize::MAX, false)
        // SAFETY: The room is part of a fragment.
        && let count @ 1.. = unsafe { engine.read_body(id, lane, room) }?
    {
        data.commit(count);
        done += count;
    }
    data.settle().map(|()| done)
}

/// Applies `atomic` to a copy of the GPU's word, under a lock that all of this process's workers share.
#[cold]
fn apply_on_gpu(
    storage: &Storage,
    place: Place,
    atomic: &Atomic,
    address: u64,
) -> ucs::Result<u64> {
    static LOCK: PerProcess<Mutex<()>> = PerProcess::new();
    let (width, _guard) = (atomic.width as usize, LOCK.get().lock());
    let mut data = gpu_data(storage, place, address, width, Access::all())?;
    let word = data.stage(0, width, false).map(|_| data.staged(0, width))?.expect("it is staged");
    let mut bytes = [0; 8];
    // SAFETY: The word is at the start of a fragment, which is aligned and not on loan.
    let earlier = unsafe {
        let earlier = atomic.apply(word.pointer);
        uct::copy(word.pointer, bytes.as_mut_ptr(), width);
        earlier
    };
    data.write(0, &bytes[..width]);
    data.settle().map(|()| earlier)
}

fn check_grant(engine: &Engine, location: &Location) -> ucs::Result<()> {
    let is_allowed = location.grant.is_none_or(|grant| engine.protocols.rma.grants.is_live(grant));
    if is_allowed { Ok(()) } else { Err(no_grant()) }
}

/// Records a refusal. A put has no reply, so the peer learns of this at its next flush.
#[cold]
pub(super) fn refuse_put(engine: &mut Engine, id: ConnectionId, error: &ucs::Error) {
    let refusal = &mut state(engine, id).refusal;
    if *refusal == 0 {
        *refusal = error.status().code();
    }
}

pub(crate) fn on_get(
    engine: &mut Engine,
    id: ConnectionId,
    address: u64,
    [region, length]: [u64; 2],
) -> Result<(), Violation> {
    let length = usize::try_from(length).unwrap_or(usize::MAX);
    match locate(engine, id, region, address, length, Access::READ) {
        Ok(Location { entry, grant, .. }) => {
            let grant = grant.map(Box::new);
            reply(engine, id, Contents::Bytes { entry, address, in_use: None, grant }, length)
        }
        Err(error) => reply(engine, id, Contents::Status(error.status().code()), 0),
    }
}

/// The fast path of [`on_atomic`], for a word in an unguarded region of the host's memory. It says whether
/// it has acted on the frame.
#[inline(always)]
pub(crate) fn try_atomic(engine: &mut Engine, id: ConnectionId, message: Message<'_>) -> bool {
    let Ok(([region, rest @ ..], _)) = frame::split::<4>(message.payload) else { return false };
    let Ok((atomic, fetches)) = frame::decode_atomic(rest) else { return false };
    let context = &engine.context.0;
    let apply = |storage: &Arc<Storage>| {
        let is_plain = storage.place.is_none()
            && !storage.is_guarded.load(Ordering::Relaxed)
            && !context.atomics.needs_device(atomic.width);
        is_plain.then(|| storage.mapping.atomic(&atomic, message.word)).transpose()
    };
    let Ok(Some(word)) =
        engine.regions.find(&context.regions, region).and_then(|it| it.with(apply))
    else {
        return false;
    };
    if fetches && let Err(violation) = reply(engine, id, Contents::Word(word), 0) {
        engine.on_violation(id, violation);
    }
    true
}

pub(crate) fn on_atomic(
    engine: &mut Engine,
    id: ConnectionId,
    address: u64,
    [region, rest @ ..]: [u64; 4],
) -> Result<(), Violation> {
    let (atomic, fetches) = frame::decode_atomic(rest)?;
    let location = locate(engine, id, region, address, atomic.width as usize, Access::all());
    let apply = |storage: &Arc<Storage>| match (
        storage.place,
        engine.context.0.atomics.needs_device(atomic.width),
    ) {
        (Some(place), _) => apply_on_gpu(storage, place, &atomic, address).map(Some),
        (None, true) => Ok(None),
        (None, false) => storage.mapping.atomic(&atomic, address).map(Some),
    };
    let word = location.and_then(|it| it.entry.with(apply)).transpose();
    let word = word.ok_or(Violation("an atomic operation that bypassed the device"))?;
    match (word, fetches) {
        (Ok(word), true) => return reply(engine, id, Contents::Word(word), 0),
        (Err(error), true) => return reply(engine, id, Contents::Status(error.status().code()), 0),
        (Err(error), false) => refuse_put(engine, id, &error),
        (Ok(_), false) => {}
    }
    Ok(())
}

/// Answers a flush. Every earlier frame has been acted on, and earlier replies are sent first.
pub(crate) fn on_flush(engine: &mut Engine, id: ConnectionId) -> Result<(), Violation> {
    let refusal = mem::take(&mut state(engine, id).refusal);
    reply(engine, id, Contents::Status(refusal), 0)
}

/// Sends a short reply at once, unless it is behind others or may share a system call with later ones.
#[inline(always)]
fn reply(
    engine: &mut Engine,
    id: ConnectionId,
    contents: Contents,
    length: usize,
) -> Result<(), Violation> {
    let connection = &engine.connections[id];
    let state = &connection.protocols.rma;
    let has_gone = state.replies == 0
        && connection.config().unbatched_below > 0
        && match contents {
            Contents::Word(word) if state.refusal == 0 => {
                engine.try_send_numbers(id, (frame::REPLY, 0), [word])
            }
            Contents::Status(code) => engine.try_send_numbers(id, (frame::REPLY, code as u64), []),
            _ => false,
        };
    if has_gone { Ok(()) } else { queue_reply(engine, id, contents, length) }
}

fn queue_reply(
    engine: &mut Engine,
    id: ConnectionId,
    contents: Contents,
    length: usize,
) -> Result<(), Violation> {
    if state(engine, id).replies == frame::MAX_AWAITING_REPLY {
        return Err(Violation("too many requests at once"));
    }
    state(engine, id).replies += 1;
    let mut operation = Operation::internal(Work::Reply(Reply(contents)));
    operation.end = length;
    let op = engine.add_operation(id, operation);
    engine.enqueue_transfer(id, op);
    Ok(())
}

pub(crate) fn advance_reply(engine: &mut Engine, id: ConnectionId, op: OperationId) -> StepResult {
    let connection = &engine.connections[id];
    let fragment = Fragment::new(connection.message_lane, frame::REPLY, 0);
    let is_reply = |&next: &OperationId| matches!(engine.operations[next].work, Work::Reply(_));
    let is_followed = connection.transfers.get(1).is_some_and(is_reply);
    let operation = &mut engine.operations[op];
    operation.flags.set(Flags::MORE, is_followed);

    let step = match operation.work.reply().0 {
        Contents::Bytes { grant: Some(ref grant), .. }
            if !engine.protocols.rma.grants.is_live(**grant) =>
        {
            send_status(engine, id, op, no_grant().status().code(), fragment)?
        }
        Contents::Bytes { ref entry, address, .. } => {
            let (entry, next) = (Arc::clone(entry), address + operation.done as u64);
            let entry = if operation.end > 0 { region_at(engine, entry, next) } else { Ok(entry) };
            let send = |storage: &Arc<Storage>| send_bytes(engine, id, op, storage, next, fragment);
            match entry.and_then(|entry| entry.with(send)) {
                Ok(step) => step?,
                Err(revoked) => send_status(engine, id, op, revoked.status().code(), fragment)?,
            }
        }
        Contents::Word(word) => {
            // A second number tells the peer that only a flush can confirm its puts.
            let numbers = &[word, 0][..1 + usize::from(state(engine, id).refusal != 0)];
            engine.send_fragment(id, op, Fragment { numbers, ..fragment })?
        }
        Contents::Status(code) => send_status(engine, id, op, code, fragment)?,
    };
    state(engine, id).replies -= usize::from(step == Step::Last);
    Ok(step)
}

/// Sends a reply's bytes from `next` up to the end of `storage`, whose entry must stay locked.
fn send_bytes(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    storage: &Arc<Storage>,
    next: u64,
    fragment: Fragment<'_>,
) -> ucs::Result<Result<Step, LaneError>> {
    let operation = &mut engine.operations[op];
    let left = operation.end - operation.done;
    if let Some(place) = storage.place {
        if operation.data.place().is_none() {
            operation.data = Data::Gpu(gpu_data(storage, place, next, left, Access::READ)?.into());
        }
        let in_place = engine.suits_zero_copy(id, fragment.lane, op);
        return Ok(engine.send_fragment(id, op, Fragment { in_place, ..fragment }));
    }
    let here = storage.room_from(next).min(left);
    let pointer = storage.mapping.locate(next, here, Access::READ)?.wrapping_sub(operation.done);
    operation.data = Data::Contiguous { pointer, length: operation.end };
    let most = if here < left { here } else { fragment.most };
    // A transport that read in place could do so after a grant has ended.
    let in_place = storage.is_owned
        && !storage.is_guarded.load(Ordering::Relaxed)
        && engine.suits_zero_copy(id, fragment.lane, op);
    if in_place && let Contents::Bytes { in_use, .. } = &mut engine.operations[op].work.reply().0 {
        in_use.get_or_insert_with(|| Arc::clone(storage));
    }
    Ok(engine.send_fragment(id, op, Fragment { in_place, most, ..fragment }))
}

fn send_status(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    code: i32,
    fragment: Fragment<'_>,
) -> StepResult {
    let operation = &mut engine.operations[op];
    // The data stays, since a transport may still be reading its fragments.
    (operation.done, operation.end) = (0, 0);
    engine.send_fragment(id, op, Fragment { word: code as u64, ..fragment })
}
