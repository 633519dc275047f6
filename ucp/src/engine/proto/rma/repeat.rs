//! Doing again, on new lanes, the accesses that the old ones had not confirmed.
//!
//! A put or a get becomes an access of its own, which takes whatever way its key has now. An adapter's
//! atomic operation may have been applied, so it fails instead.
#![forbid(unsafe_code)]

use std::ptr;

use uct::Buffer;

use super::{Kind, RemoteAccess, flush};
use crate::engine::connection::{Repeatable, Transfer};
use crate::engine::operation::{Completion, Data, Operation};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};

/// Puts the accesses, and then a barrier, at the head of the queue. `recovery` waits for them all.
pub(crate) fn repeat(
    engine: &mut Engine,
    id: ConnectionId,
    mut unconfirmed: Vec<Repeatable>,
    recovery: OperationId,
) {
    let span = |it: Buffer| Data::from(ptr::slice_from_raw_parts_mut(it.pointer, it.length));
    let mut operations = Vec::new();
    for Repeatable { op, access } in &mut unconfirmed {
        let Some((key, address, transfer)) = access else { continue };
        let (kind, data) = match transfer {
            Transfer::CopiedPut(bytes) => {
                (Kind::Put { notice: None }, ptr::from_mut(&mut bytes[..]).into())
            }
            Transfer::Put(local, place) => (Kind::Put { notice: None }, span(*local).at(*place)),
            Transfer::Get(local, place) => (Kind::Get, span(*local).at(*place)),
            Transfer::Atomic => {
                let error = ucs::error!(
                    EndpointTimeout,
                    "a path broke, and an atomic operation may or may not have been applied"
                );
                op.iter().for_each(|&op| engine.operations[op].set_error(error.clone().into()));
                continue;
            }
        };
        let (key, address, fetches) = (key.clone(), *address, matches!(kind, Kind::Get));
        let access = RemoteAccess { key, address, kind, fetches, by_message: false };
        operations.push(Operation::new(Work::RemoteAccess(access), data));
    }
    if operations.is_empty() {
        return;
    }
    // The copied bytes stay in place, since moving a vector does not move its elements.
    engine.operations[recovery].completion = Completion::Detached(Some(Box::new(unconfirmed)));
    operations.push(flush::barrier());
    for mut operation in operations.into_iter().rev() {
        operation.completion = Completion::Parent(recovery);
        engine.operations[recovery].references += 1;
        let op = engine.add_operation(id, operation);
        engine.connections[id].posted.push_front(op);
    }
    // An earlier barrier is among the operations that wait for the recovery.
    engine.connections[id].awaits_barrier = false;
    engine.mark_unflushed(id);
}
