//! Which flush reports the failure of an operation.
//!
//! A program may free its requests unread, and look only at the flush behind them. So a failure is
//! reported by each flush that was posted after the operation and is still pending. If there is none,
//! the next flush reports it.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use super::flush::Flush;
use crate::Error;
use crate::engine::operation::Operation;
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};

#[derive(Default)]
pub(super) struct Failures {
    /// The number of flushes that the program has posted. Each operation notes this when it is posted.
    epoch: u16,
    /// Those flushes, oldest first. Some of them have ended.
    flushes: VecDeque<OperationId>,
    /// The first failure that no flush has reported or will report.
    uncovered: Option<Error>,
}

impl Failures {
    /// Leaves the failure of what no operation stands for to the next flush.
    pub(super) fn add_uncovered(&mut self, error: Error) {
        self.uncovered.get_or_insert(error);
    }

    pub(super) fn has_uncovered(&self) -> bool {
        self.uncovered.is_some()
    }
}

/// Notes a new operation's place among the flushes. A new flush takes over any uncovered failure.
pub(crate) fn on_posted(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    let (failures, operation) =
        (&mut engine.connections[id].protocols.rma.failures, &mut engine.operations[op]);
    operation.epoch = failures.epoch;
    if !matches!(operation.work, Work::Flush(Flush::REQUEST)) {
        return;
    }
    if let Some(error) = failures.uncovered.take() {
        operation.set_error(error);
    }
    let has_ended =
        |op: &mut OperationId| engine.operations.get(*op).is_none_or(Operation::is_finished);
    while failures.flushes.pop_front_if(has_ended).is_some() {}
    failures.flushes.push_back(op);
    failures.epoch = failures.epoch.wrapping_add(1);
}

/// Passes the error of one of the program's operations on to the flushes that cover it. That is not
/// needed if the connection has failed, since they then fail too.
#[cold]
pub(crate) fn report_to_flushes(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    let (connection, operation) = (&mut engine.connections[id], &engine.operations[op]);
    let Some(error) =
        operation.error().filter(|_| operation.is_user && connection.is_open()).cloned()
    else {
        return;
    };
    let failures = &mut connection.protocols.rma.failures;
    let (later, mut is_covered) = (failures.epoch.wrapping_sub(operation.epoch), false);
    for &flush in failures.flushes.iter().rev().take(later.into()) {
        if let Some(flush) = engine.operations.get_mut(flush).filter(|it| !it.is_finished()) {
            flush.set_error(error.clone());
            is_covered = true;
        }
    }
    if !is_covered {
        failures.add_uncovered(error);
        engine.mark_unflushed(id);
    }
}
