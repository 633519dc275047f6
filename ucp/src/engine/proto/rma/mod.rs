//! Remote memory access: put, get and atomics, and the flush and the fence that order them.
//!
//! An access takes one of three ways. *Direct* access is loads and stores on the peer's memory,
//! which is mapped here. *Native* access is a transport's own put, get or atomic. *Emulated* access
//! is a frame that the peer's worker acts on:
//!
//! ```text
//! PUT, or ATOMIC           ->          GET, a fetching ATOMIC, or FLUSH  ->
//! (confirmed by a later FLUSH or fetch)                                  <-  REPLY, in order
//! ```
//!
//! | File | Job |
//! |---|---|
//! | [`keys`] | Which way each kind of access takes to a region |
//! | [`post`] | The program's calls, and direct access |
//! | [`native`], [`emulated`] | The other two ways |
//! | [`cuda_ipc`] | Direct access by our GPU, to the GPU memory of a peer on this host |
//! | [`list`] | Lists of blocks |
//! | [`notice`] | The notice that follows a put or a list |
//! | [`repeat`] | Doing accesses again after a change of lanes |
//! | [`responder`], [`grants`] | Serving a peer's emulated accesses |
//! | [`flush`], [`failures`] | Flush and fence, and which flush reports a failure |
//! | [`transport`] | Lending a lane to a benchmark |

mod cuda_ipc;
mod emulated;
mod failures;
mod flush;
mod grants;
mod keys;
mod list;
mod native;
mod notice;
mod post;
mod repeat;
mod responder;
#[cfg(test)]
mod tests;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use uct::Atomic;

pub(crate) use self::emulated::try_end_fetch;
pub(super) use self::emulated::{on_filled, on_reply, withdraw_buffer};
use self::failures::Failures;
pub(super) use self::failures::{on_posted, report_to_flushes};
pub(crate) use self::flush::{Flush, fence, fence_worker, flush, flush_worker};
pub(super) use self::flush::{advance_flush, begin_flush, drain_lanes, end_flush, on_flushed};
use self::grants::Grants;
pub(crate) use self::grants::{GrantId, grant, withdraw_grant};
pub(crate) use self::keys::{Wait, await_briefly, await_key, unpack_key};
pub(crate) use self::list::post_list;
pub(super) use self::native::on_poll;
pub(super) use self::notice::{advance_list_notice, on_list_notice, on_notice};
pub(crate) use self::post::{atomic, get, put, put_and_notify, try_put};
pub(super) use self::repeat::repeat;
pub(crate) use self::responder::{Location, Reply, try_atomic};
pub(super) use self::responder::{
    advance_reply, on_atomic, on_flush, on_get, on_put, read_put, store_put,
};
pub use self::transport::Transport;
pub(crate) use self::transport::lend_transport;
use crate::Error;
use crate::engine::connection::{Connection, Step, StepResult, Waitlist};
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::memory::UnpackedKey;
use crate::select::{Atomics, Protocol};

#[derive(Default)]
pub(crate) struct WorkerState {
    grants: Grants,
}

#[derive(Default)]
pub(crate) struct ConnectionState {
    /// Our gets, fetches and flushes that wait for the peer, which replies in order.
    awaiting_reply: Waitlist,
    /// Whether a put or an atomic operation has gone by message since the last flush.
    has_unconfirmed: bool,
    /// The latest fetch, if it has gone after all of those. Its reply confirms them too.
    confirming: Option<OperationId>,
    /// The number in `awaiting_reply` of the last request that was no fetch. The peer applies a fetch as
    /// it arrives, but may read for a get after later frames.
    last_unordered: u64,
    /// The number of flushes that have started and not completed.
    flushes: usize,
    failures: Failures,
    /// A refusal that the flush of a fence came upon, kept for the program's next flush.
    unreported: Option<Error>,
    /// The number of our replies that have not been sent.
    replies: usize,
    /// The status code of our first refusal of the peer's puts since its last flush, or zero.
    refusal: i32,
}

impl ConnectionState {
    /// Records that a frame goes which has no reply of its own.
    fn add_unconfirmed(&mut self) {
        (self.has_unconfirmed, self.confirming) = (true, None);
    }
}

fn state(engine: &mut Engine, id: ConnectionId) -> &mut ConnectionState {
    &mut engine.connections[id].protocols.rma
}

/// A put, a get or an atomic operation that could not be done directly at the call.
pub(crate) struct RemoteAccess {
    key: Arc<UnpackedKey>,
    /// The address of the first byte, in the peer's address space.
    address: u64,
    kind: Kind,
    /// Whether the peer sends something back: this is a get, or an atomic operation that fetches.
    fetches: bool,
    /// Whether the access must be emulated, whatever the key's routes are.
    by_message: bool,
}

#[derive(Clone, Copy)]
enum Kind {
    Put {
        notice: Option<u32>,
    },
    /// The put's data has gone, and this notice is still to go.
    Notice(u32),
    Get,
    Atomic(Atomic),
}

impl RemoteAccess {
    pub(super) fn describe(&self, length: usize) -> String {
        match self.kind {
            Kind::Put { .. } => format!("put of {length} bytes"),
            Kind::Notice(_) => "notice of a put".to_owned(),
            Kind::Get => format!("get of {length} bytes"),
            Kind::Atomic(_) => "atomic operation".to_owned(),
        }
    }
}

/// Takes the next step of the access at the head of the queue, in whichever way its key allows.
pub(super) fn advance_access(engine: &mut Engine, id: ConnectionId, op: OperationId) -> StepResult {
    let &mut RemoteAccess { ref key, kind, by_message, .. } =
        engine.operations[op].work.remote_access();
    let key = Arc::clone(key);
    match keys::resolve(engine, id, &key, Duration::ZERO) {
        Ok(true) => {}
        Ok(false) => return Ok(Step::Blocked),
        Err(error) => return Ok(engine.fail_step(op, error)),
    }
    let atomics = engine.connections[id].peer.identity().atomics;
    let later = keys::later_routes(engine, id, &key);
    let routes = later.as_deref().or(key.routes.get()).expect("the key is resolved");
    let route = match kind {
        Kind::Notice(value) => return notice::advance(engine, id, op, value),
        Kind::Put { .. } => routes.put.as_ref(),
        Kind::Get => routes.get.as_ref(),
        Kind::Atomic(it)
            if atomics.needs_device(it.width) && key.gpu.is_none() && routes.atomic.is_none() =>
        {
            return Ok(engine.fail_step(op, Atomics::refusal().into()));
        }
        Kind::Atomic(atomic) => routes.atomic_of(atomic.width),
    };
    let ticket = key.ticket().filter(|_| !matches!(kind, Kind::Atomic(_)));
    let is_in_memory = engine.operations[op].data.spans().is_addressable();
    let (step, protocol) = match route.filter(|_| !by_message && is_in_memory) {
        _ if let Some(step) = ticket.and_then(|it| cuda_ipc::advance(engine, id, op, it)) => {
            (step, Protocol::CudaIpc)
        }
        Some(_) if flush::honour_fence(engine, id) => return Ok(Step::Partial),
        Some(route) => {
            engine.operations[op].is_native = true;
            let protocol =
                if route.key.mapping().is_some() { Protocol::Direct } else { Protocol::Native };
            (native::advance(engine, id, op, route, &routes.rails), protocol)
        }
        None => {
            let in_place = engine.suits_zero_copy(id, engine.connections[id].message_lane, op);
            let protocol =
                if in_place { Protocol::EmulatedZeroCopy } else { Protocol::EmulatedCopy };
            (emulated::advance(engine, id, op, in_place)?, protocol)
        }
    };
    if step != Step::Last {
        return Ok(step);
    }
    engine.count_sent(id, op, protocol);
    Ok(notice::after_put(engine, id, op, matches!(protocol, Protocol::Native | Protocol::CudaIpc)))
}

/// Whether the peer has answered every request, and confirmed every emulated access.
pub(super) fn is_settled(connection: &Connection) -> bool {
    let state = &connection.protocols.rma;
    !state.has_unconfirmed && state.awaiting_reply.is_empty()
}

/// The operations that wait for the peer's reply.
pub(crate) fn awaiting_reply(connection: &Connection) -> impl Iterator<Item = OperationId> {
    connection.protocols.rma.awaiting_reply.iter()
}

/// Whether so many operations wait for a reply that no further one may be sent.
pub(crate) fn is_at_reply_limit(connection: &Connection) -> bool {
    connection.protocols.rma.awaiting_reply.len() >= frame::MAX_AWAITING_REPLY
}

pub(super) fn clear(engine: &mut Engine, id: ConnectionId) {
    state(engine, id).awaiting_reply = Waitlist::default();
}
