//! Accesses that a transport carries out with its own put, get or atomic operation.

use std::mem;
use std::ptr::NonNull;

use ucs::Status;
use uct::transport::Target;
use uct::{Buffer, EndpointId, Features, Flags, Outcome};

use super::{Kind, flush, list};
use crate::Error;
use crate::engine::connection::{ControlFrame, Step};
use crate::engine::operation::{Data, Operation};
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::memory::Route;
use crate::select::{LaneConfig, Protocol};

/// Hands the next part of an access to the transport of `route`.
pub(super) fn advance(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    route: &Route,
) -> Step {
    let connection = &mut engine.connections[id];
    connection.lanes[route.lane].needs_flush = true;
    let LaneConfig { interface, attributes, .. } = connection.config().lanes[route.lane];
    if list::takes_lists(connection, route)
        && let Some(step) = list::advance(engine, id, op, route)
    {
        return step;
    }
    let connection = &engine.connections[id];
    // Only on the message lane would a transport's own notice keep its place among the messages.
    let can_notify = route.lane == connection.message_lane && attributes.has(Features::PUT_NOTIFY);
    let is_put = matches!(engine.operations[op].work.remote_access().kind, Kind::Put { .. });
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
            return engine.record_sent(id, route.lane, op, outcome, part.length);
        }
        Err(error) => error,
    };
    access.by_message = match (access.kind, error.status()) {
        // Reading another process can be forbidden at any time, by a seccomp filter say. And a process
        // whose first thread has ended looks dead, which only its liveness page can tell.
        (Kind::Get, Status::Unsupported | Status::ConnectionReset) => *done == 0,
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
