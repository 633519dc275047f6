//! Puts and gets that our GPU carries out on a region of GPU memory of a peer on this host.
//!
//! A run of batched accesses is one batch for the driver, with one event at its end.

use std::sync::Arc;

use uct::Flags;
use uct_cuda::Ticket;

use super::{Kind, RemoteAccess, flush};
use crate::engine::connection::{Reached, Step};
use crate::engine::operation::Operation;
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::select::Protocol;

/// The most accesses in one batch. The GPU starts on it while the next is being made.
const MAX_BATCH: usize = 4096;

/// Starts the copy for the access at the head of the queue, and for those behind it that can join.
/// With `None` nothing has started, and the access must take another way.
#[cold]
pub(super) fn advance(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    ticket: Ticket,
) -> Option<Step> {
    if engine.operations[op].done > 0 || !engine.operations[op].data.spans().is_addressable() {
        return None;
    }
    let view = match engine.reach_export(id, op, ticket) {
        Reached::Mapped(_) if flush::honour_fence(engine, id) => return Some(Step::Partial),
        Reached::Mapped(view) => view,
        Reached::Later => return Some(Step::Blocked),
        Reached::Never => return None,
        Reached::Gone(error) => return Some(engine.fail_step(op, error)),
    };
    let (head, posted) = (&engine.operations[op], &mut engine.connections[id].posted);
    let behind = posted.iter().take(MAX_BATCH).skip(1);
    let count = behind.take_while(|&&other| can_join(head, &engine.operations[other])).count();
    let run: Vec<_> = [op].into_iter().chain(posted.drain(1..=count)).collect();
    let blocks = run.iter().map(|&op| &engine.operations[op]).flat_map(|operation| {
        operation.data.blocks(operation.end, access(operation).map_or(0, |access| access.address))
    });
    let (blocks, is_put) = (Vec::from_iter(blocks), access(head).is_some_and(|it| !it.fetches));
    // SAFETY: The blocks are the buffers of the run.
    unsafe { engine.start_gpu_copy(id, &run, (view, &blocks), is_put) };
    for &other in &run[1..] {
        engine.count_sent(id, other, Protocol::CudaIpc);
        engine.release(other);
    }
    Some(Step::Last)
}

fn access(operation: &Operation) -> Option<&RemoteAccess> {
    if let Work::RemoteAccess(access) = &operation.work { Some(access) } else { None }
}

fn can_join(head: &Operation, other: &Operation) -> bool {
    let is_alike = |(first, next): (&RemoteAccess, &RemoteAccess)| {
        use Kind::{Get, Put};
        matches!((first.kind, next.kind), (Put { notice: None }, Put { notice: None }) | (Get, Get))
            && Arc::ptr_eq(&first.key, &next.key)
    };
    (head.flags & other.flags).contains(Flags::MORE)
        && access(head).zip(access(other)).is_some_and(is_alike)
        && other.data.spans().is_addressable()
        && head.data.place() == other.data.place()
}
