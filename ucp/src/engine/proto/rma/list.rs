//! Lists of blocks.
//!
//! Each block of a list is an access of its own in the connection's queue, as is each put or get
//! that the program has [batched](Options::batched). A transport that takes lists gets a run of such
//! accesses in one call. Any other gets them one by one, each marked as followed by more.

use std::sync::Arc;

use smallvec::SmallVec;
use uct::{Access, Block, Buffer, Flags, Outcome};
use uct_cuda::Place;

use super::{Kind, RemoteAccess, flush, keys, state};
use crate::engine::connection::{Connection, Step};
use crate::engine::operation::{Completion, Data, Operation, Options, Posted};
use crate::engine::proto::{Work, help, rndv};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::memory::{Route, UnpackedKey};
use crate::select::Protocol;
use crate::{Error, Features, Result};

/// A shorter put is not worth listing: the transport queues it, which also keeps its words whole.
pub(super) const MIN_LISTED_PUT: usize = 1 << 10;
/// A put that is not in a list promises that its last byte lands last. So this much of its end is not
/// shared with the peer or striped, and follows the rest.
pub(super) const TAIL: usize = 8 << 10;

/// The local bytes of a block, and its key and its offset in the key's region.
pub(crate) type ListEntry<'a> = (*mut [u8], &'a Arc<UnpackedKey>, u64);

/// Posts a put of each block if `need` is to write, and otherwise a get. If a block is outside its
/// key, nothing is posted. A `notice` follows once all have taken effect. With a `place`, that GPU
/// copies the blocks.
///
/// # Safety
/// The blocks must stay valid until the list ends.
pub(crate) unsafe fn post_list<'a>(
    engine: &mut Engine,
    id: ConnectionId,
    (blocks, place): (impl Iterator<Item = ListEntry<'a>> + Clone, Option<Place>),
    need: Access,
    notice: Option<u32>,
    options: Options,
) -> Result<Posted> {
    engine.require(Features::RMA)?;
    for (span, key, offset) in blocks.clone() {
        keys::check(engine, id, key)?;
        key.reach(offset, span.len(), need)?;
        if isize::try_from(span.len()).is_err() {
            return Err(ucs::error!(ExceedsLimit, "{} bytes are too many", span.len()).into());
        }
    }
    engine.status(id)?;
    let list = engine.operations.insert(Operation::new(Work::List, Data::NONE));
    let mut blocks = blocks.filter(|(span, ..)| !span.is_empty());
    // SAFETY: The caller keeps the blocks valid.
    let result =
        blocks.try_for_each(|block| unsafe { post_block(engine, id, list, block, place, need) });
    match (result.and_then(|()| notice.map_or(Ok(()), |_| flush::fence(engine, id))), notice) {
        (Err(error), _) => {
            // The program may free a pending list's request unread, and look only at a flush.
            if engine.operations[list].references > 1 {
                state(engine, id).failures.add_uncovered(error.clone());
            }
            engine.operations[list].set_error(error);
        }
        (Ok(()), Some(value)) => {
            add(engine, id, list, Operation::new(Work::ListNotice(value), Data::NONE))
        }
        (Ok(()), None) => {}
    }
    engine.dispatch(id);
    engine.release(list);
    engine.posted(list, options)
}

/// # Safety
/// The block must stay valid until the list ends.
unsafe fn post_block(
    engine: &mut Engine,
    id: ConnectionId,
    list: OperationId,
    (span, key, offset): ListEntry<'_>,
    place: Option<Place>,
    need: Access,
) -> Result<()> {
    let (is_put, (address, by_message)) =
        (need == Access::WRITE, key.reach(offset, span.len(), need)?);
    let connection = &mut engine.connections[id];
    if let Some(mapping) = Route::mapping(if is_put { key.put() } else { key.get() })
        && connection.allows_direct_access()
        && !by_message
        && place.is_none()
    {
        let local = Buffer::new(span.cast(), span.len());
        // SAFETY: The caller keeps the block valid.
        let result = unsafe {
            if is_put { mapping.put(local, address) } else { mapping.get(local, address) }
        };
        return result
            .map(|()| connection.stats.direct.count(span.len()))
            .map_err(Error::from_access);
    }
    engine.status(id).and_then(|()| engine.admit())?;
    let kind = if is_put { Kind::Put { notice: None } } else { Kind::Get };
    let access = RemoteAccess { key: Arc::clone(key), address, kind, fetches: !is_put, by_message };
    let mut operation = Operation::new(Work::RemoteAccess(access), Data::from(span).at(place));
    operation.flags = Options::new().batched().flags;
    add(engine, id, list, operation);
    Ok(())
}

fn add(engine: &mut Engine, id: ConnectionId, list: OperationId, mut operation: Operation) {
    engine.operations[list].references += 1;
    operation.completion = Completion::Parent(list);
    engine.gather(id, operation);
}

/// Whether the transport of `route` takes lists. A list has no room for local keys, and could not be
/// repeated on other lanes.
pub(super) fn takes_lists(connection: &Connection, route: &Route) -> bool {
    connection.redundancy.is_none() && {
        let attributes = connection.config().lanes[route.lane].attributes;
        attributes.has(uct::Features::LISTS) && !attributes.has(uct::Features::NEEDS_LOCAL_KEY)
    }
}

/// Hands the access at the head of the queue to a transport that takes lists, with as many of those
/// behind it as can join it. With `None` nothing has gone, and the access must go by itself.
pub(super) fn advance(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    route: &Route,
) -> Option<Step> {
    let (connection, head) = (&engine.connections[id], &engine.operations[op]);
    let Work::RemoteAccess(first @ RemoteAccess { kind: Kind::Put { .. } | Kind::Get, .. }) =
        &head.work
    else {
        return None;
    };
    let is_put = matches!(first.kind, Kind::Put { .. });
    let mut room = connection.config().lanes[route.lane].attributes.max_transfer;
    let run = connection.posted.iter().take(Block::MAX_LIST).map_while(|&op| {
        let block = listed_block(&engine.operations[op], first)?;
        room = room.checked_sub(block.local.length)?;
        Some(block)
    });
    let mut blocks: SmallVec<[Block; 1]> = run.collect();
    let is_alone = blocks.is_empty();
    if is_alone {
        let most = (head.end - head.done).checked_sub(if is_put { TAIL } else { 0 })?;
        let local = head.data.segment(head.done, most.min(room))?;
        if local.length < help::MIN_SHARED {
            return None;
        }
        blocks.push(Block { local, address: first.address.wrapping_add(head.done as u64) });
    }

    let is_busy = rndv::unmatched_sends(connection) > 0;
    // SAFETY: The key is from this lane's domain, and the operations wait for the completion.
    let Ok(outcome) =
        (unsafe { help::transfer(engine, id, (route.lane, &route.key), &blocks, is_put, is_busy) })
    else {
        // One by one, each access meets its own error.
        for &op in engine.connections[id].posted.iter().take(blocks.len()) {
            engine.operations[op].flags -= Flags::MORE;
        }
        return None;
    };
    let step = engine.record_sent(id, route.lane, op, outcome, blocks[0].local.length);
    if is_alone || outcome == Outcome::NoRoom {
        return Some(step);
    }
    for (index, Block { local, .. }) in blocks.iter().enumerate() {
        let connection = &mut engine.connections[id];
        let (op, lane) = (connection.posted.pop_front()?, &mut connection.lanes[route.lane]);
        if index > 0 {
            lane.sent.count(local.length);
            engine.operations[op].references += u32::from(lane.in_flight.follow(op));
        }
        engine.count_sent(id, op, Protocol::Native);
        engine.release(op);
    }
    Some(Step::Partial)
}

/// The block of an operation that may be in one list with `first`.
fn listed_block(operation: &Operation, first: &RemoteAccess) -> Option<Block> {
    let Work::RemoteAccess(access) = &operation.work else { return None };
    let is_alike = match (access.kind, first.kind) {
        (Kind::Put { notice: None }, Kind::Put { .. }) => operation.end >= MIN_LISTED_PUT,
        (Kind::Get, Kind::Get) => true,
        _ => false,
    };
    let is_listed =
        operation.flags.contains(Flags::MORE) && operation.done == 0 && !access.by_message;
    let local = operation.data.contiguous().filter(|_| is_alike && is_listed)?;
    Arc::ptr_eq(&access.key, &first.key).then_some(Block { local, address: access.address })
}
