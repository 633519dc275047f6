//! Accesses that a transport carries out with its own put, get or atomic operation.

use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::Status;
use uct::transport::Target;
use uct::{Block, Buffer, EndpointId, Features, Flags, Outcome};

use super::{Kind, flush, list};
use crate::Error;
use crate::engine::connection::{
    ControlFrame, LaneError, MIN_STRIPE, Repeatable, Step, Transfer, is_path_fault, stripe_size,
};
use crate::engine::operation::{Data, Operation};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::memory::Route;
use crate::select::{LaneConfig, Protocol};

/// A put that is not in a list is striped from this size, since its tail then waits for a round trip.
const MIN_STRIPED_PUT: usize = 512 << 10;
/// The blocks of a list take turns on the rails from this size.
const MIN_SPREAD: usize = 4 << 10;

/// Hands the next part of an access to the transport of `route`, or of one of its key's `rails`.
pub(super) fn advance(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    route: &Route,
    rails: &[Arc<Route>],
) -> Step {
    let Operation { work: Work::RemoteAccess(access), done, end, flags, .. } =
        &engine.operations[op]
    else {
        return Step::Last;
    };
    let is_listed =
        flags.contains(Flags::MORE) && !matches!(access.kind, Kind::Put { notice: Some(_) });
    let tail = match access.kind {
        _ if rails.is_empty() || *end < MIN_SPREAD => {
            return advance_on(engine, id, op, route, usize::MAX);
        }
        Kind::Put { .. } | Kind::Get if is_listed => 0,
        Kind::Get if *end >= 2 * MIN_STRIPE => 0,
        Kind::Put { .. } if *end >= MIN_STRIPED_PUT => list::TAIL,
        _ => return advance_on(engine, id, op, route, usize::MAX),
    };
    let (done, left) = (*done, end - done);
    if left <= tail {
        let step = await_stripes(engine, id, op, route, rails);
        return step.unwrap_or_else(|| advance_on(engine, id, op, route, usize::MAX));
    }
    let lanes = engine.rails_for(id, op, rails.iter().map(|rail| rail.lane));
    let most = stripe_size(end - tail, lanes.len()).min(left - tail);
    let rail =
        rails.iter().find(|rail| rail.lane == lanes[0]).expect("the lane is one of the rails'");
    let step = advance_on(engine, id, op, rail, most);
    if let count @ 1.. = engine.operations[op].done - done {
        engine.connections[id].add_load(rail.lane, count);
    }
    step
}

/// Returns the step to take in place of a put's tail, until its stripes on the other rails have landed.
fn await_stripes(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    route: &Route,
    rails: &[Arc<Route>],
) -> Option<Step> {
    for lane in rails.iter().map(|rail| rail.lane).filter(|&lane| lane != route.lane) {
        if engine.connections[id].lanes[lane].needs_flush {
            match engine.flush_lane(id, lane, op) {
                Ok(Outcome::NoRoom) => return Some(Step::NoRoom),
                Ok(_) => engine.connections[id].lanes[lane].needs_flush = false,
                Err(LaneError { lane, error }) => {
                    engine.on_lane_error(id, lane, &error);
                    return Some(Step::Blocked);
                }
            }
        }
    }
    engine.operations[op].is_on_loan().then_some(Step::NoRoom)
}

/// Hands up to `most` bytes of an access to the transport of `route`.
fn advance_on(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    route: &Route,
    most: usize,
) -> Step {
    let connection = &mut engine.connections[id];
    let kind = engine.operations[op].work.remote_access().kind;
    let is_kept = connection.redundancy.is_some();
    if connection
        .redundancy
        .as_mut()
        .is_some_and(|it| !it.admits_access(route.lane, matches!(kind, Kind::Atomic(_))))
    {
        return Step::NoRoom;
    }
    connection.lanes[route.lane].needs_flush = true;
    let LaneConfig { interface, attributes, .. } = connection.config().lanes[route.lane];
    if list::takes_lists(connection, route)
        && let Some(step) = list::advance(engine, id, op, route)
    {
        return step;
    }
    let connection = &engine.connections[id];
    // Only on the message lane would a transport's own notice keep its place among the messages. It
    // could not be replayed.
    let can_notify =
        route.lane == connection.message_lane && attributes.has(Features::PUT_NOTIFY) && !is_kept;
    let is_put = matches!(kind, Kind::Put { .. });
    let is_queued = is_put && attributes.has(Features::QUEUED_PUT);
    if is_queued {
        ask_to_poll(engine, id, route.lane);
    }
    let keyless = if is_put { attributes.max_short } else { attributes.max_packed };
    let part = match engine.operations[op].data.place() {
        None => engine.next_transfer(id, route.lane, op, keyless),
        Some(_) => match engine.next_gpu_transfer(id, route.lane, op, (keyless, is_put)) {
            Ok(Some(part)) => part,
            Ok(None) => return Step::NoRoom,
            Err(error) => return engine.fail_step(op, error.into()),
        },
    };
    let part = Buffer { length: part.length.min(most), ..part };
    let (interface, endpoint) = (&mut engine.interfaces[interface], EndpointId(id));
    let Operation { work, data, done, end, flags, summary, .. } = &mut engine.operations[op];
    let access = work.remote_access();
    let notifies = can_notify && *done + part.length == *end;
    let address = access.address.wrapping_add(*done as u64);
    let target = Target { key: &route.key, address, flags: *flags };

    // SAFETY: The key is from this lane's domain. The operation keeps its buffer until the transport
    // has completed, and its pool never moves it.
    let result = unsafe {
        match &access.kind {
            Kind::Put { notice } => {
                interface.put(endpoint, part, target, notice.filter(|_| notifies))
            }
            Kind::Get => interface.get(endpoint, part, target),
            Kind::Atomic(atomic) => {
                let fetched = access.fetches.then(|| NonNull::from(&mut summary.word));
                interface.atomic(endpoint, atomic, target, fetched)
            }
            Kind::Notice(_) => return Step::Last,
        }
    };
    let error = match result {
        Ok(outcome) => {
            if is_put && notifies && outcome != Outcome::NoRoom {
                access.kind = Kind::Put { notice: None };
            }
            if let (Data::Gpu(data), false, Outcome::Done | Outcome::Later) =
                (data, is_put, outcome)
            {
                data.commit(part.length);
            }
            let step = engine.record_sent(id, route.lane, op, outcome, part.length);
            if is_kept && step != Step::NoRoom {
                // SAFETY: The part is the operation's, or its staging's.
                unsafe {
                    keep(engine, id, op, route.lane, Block { local: part, address }, keyless)
                };
            }
            return step;
        }
        Err(error) if is_kept && is_path_fault(&error) => {
            engine.on_lane_error(id, route.lane, &error);
            return Step::Blocked;
        }
        Err(error) => error,
    };
    access.by_message = match (access.kind, error.status()) {
        // Reading another process can be forbidden at any time, by a seccomp filter say. And a process
        // whose first thread has ended looks dead, which only its liveness page can tell.
        (Kind::Get, Status::Unsupported | Status::ConnectionReset) => *done == 0,
        // A key to a region that has been guarded looks revoked to a transport that queues puts.
        (Kind::Get, Status::InvalidAddress) => *done == 0 && attributes.has(Features::QUEUED_PUT),
        // The region's owner decides on a put that could not be queued, as for a guarded region.
        (_, status) => is_queued && status != Status::OutOfRange,
    };
    match error.status() {
        _ if access.by_message => Step::Partial,
        // The lane can be the first to find that the peer is gone.
        Status::ConnectionReset | Status::EndpointTimeout => {
            engine.on_lane_error(id, route.lane, &error);
            Step::Blocked
        }
        _ => engine.fail_step(op, Error::from_access(error)),
    }
}

/// Keeps what is needed to repeat `block` of an access. A put that the transport has copied, which is
/// one of up to `keyless` bytes with no key, is copied here too so that it can complete at once.
///
/// # Safety
/// Unless it has a key, the block's local bytes must be readable.
#[inline(never)]
unsafe fn keep(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    lane: usize,
    block: Block,
    keyless: usize,
) {
    let (Block { local, address }, operation) = (block, &mut engine.operations[op]);
    // A part with no key is in the host's memory, even if it is being staged for a GPU.
    let place = operation.data.place().filter(|_| local.local_key != 0);
    let access = operation.work.remote_access();
    let (op, transfer) = match access.kind {
        Kind::Put { .. } if local.local_key == 0 && local.length <= keyless => {
            let mut bytes = SmallVec::from_elem(0, local.length);
            // SAFETY: The caller keeps the source readable, and the vector has its length.
            unsafe { uct::copy(local.pointer, bytes.as_mut_ptr(), local.length) };
            (None, Transfer::CopiedPut(bytes))
        }
        Kind::Put { .. } => (Some(op), Transfer::Put(local, place)),
        Kind::Get => (Some(op), Transfer::Get(local, place)),
        Kind::Atomic(_) | Kind::Notice(_) => (Some(op), Transfer::Atomic),
    };
    let access = Some((Arc::clone(&access.key), address, transfer));
    engine.keep_access(id, lane, Repeatable { op, access });
}

/// Says whether a transport that queues puts has taken this one. `None` means that the put must go
/// by message.
pub(super) fn try_queued_put(
    engine: &mut Engine,
    id: ConnectionId,
    bytes: &[u8],
    route: &Route,
    address: u64,
) -> Option<bool> {
    if flush::honour_fence(engine, id) {
        return Some(false);
    }
    let interface = &mut engine.interfaces[engine.connections[id].lanes[route.lane].interface];
    let source = Buffer::new(bytes.as_ptr(), bytes.len());
    let target = Target { key: &route.key, address, flags: Flags::empty() };
    // SAFETY: The key is from this lane's domain, and a queued put does not keep its source.
    match unsafe { interface.put(EndpointId(id), source, target, None) }.ok()? {
        Outcome::NoRoom => return Some(false),
        Outcome::Done => {}
        Outcome::Later => engine.ignore_completion(id, route.lane),
    }
    let connection = &mut engine.connections[id];
    connection.lanes[route.lane].needs_flush = true;
    connection.lanes[route.lane].sent.count(bytes.len());
    connection.stats.sent[Protocol::Native as usize].count(bytes.len());
    engine.mark_unflushed(id);
    ask_to_poll(engine, id, route.lane);
    engine.dispatch(id);
    Some(true)
}

/// Asks the peer, once, to poll a lane on which puts are queued for it.
fn ask_to_poll(engine: &mut Engine, id: ConnectionId, lane: usize) {
    if !mem::replace(&mut engine.connections[id].lanes[lane].has_asked_to_poll, true) {
        engine.send_control(id, ControlFrame::new(frame::POLL, lane as u64, [0; 2]));
    }
}

pub(crate) fn on_poll(engine: &mut Engine, id: ConnectionId, lane: u64) {
    if let Some(lane) = engine.connections[id].lanes.get_mut(lane as usize)
        && !mem::replace(&mut lane.is_polled, true)
    {
        engine.interfaces.add_user(lane.interface);
    }
}
