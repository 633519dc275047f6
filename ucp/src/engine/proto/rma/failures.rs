//! Which flush reports the failure of an operation.
//!
//! A program may free its requests unread, and look only at the flush behind them. So a failure is
//! reported by each flush that was posted after the operation and is still pending. If there is none,
//! the next flush reports it.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use ucs::ptr_map::Key;

use super::operation::Work;
use super::{ConnectionId, Engine};
use crate::Error;

/// One connection's record.
#[derive(Default)]
pub(super) struct Failures {
    /// Counts the flushes that the program has posted. Each operation has the count at its posting.
    pub epoch: u16,
    /// Those flushes, oldest first. Some have ended.
    flushes: VecDeque<Key>,
    /// The first failure that no flush covers yet.
    pub uncovered: Option<Error>,
}

impl Engine {
    /// The program has posted the flush `key`.
    pub(super) fn cover_failures(&mut self, id: ConnectionId, key: Key) {
        let failures = &mut self.connections[id].failures;
        let has_ended = |key: &mut Key| {
            self.operations.get(*key).is_none_or(|flush| matches!(flush.work, Work::Finished))
        };
        while failures.flushes.pop_front_if(has_ended).is_some() {}
        failures.flushes.push_back(key);
        failures.epoch = failures.epoch.wrapping_add(1);
        if let Some(error) = failures.uncovered.take() {
            self.operations[key].set_error(error);
        }
    }

    /// An operation that was posted at `epoch` has failed, and its connection goes on.
    #[cold]
    pub(super) fn report_to_flushes(&mut self, id: ConnectionId, epoch: u16, error: &Error) {
        let failures = &mut self.connections[id].failures;
        let (later, mut is_covered) = (failures.epoch.wrapping_sub(epoch), false);
        for &key in failures.flushes.iter().rev().take(later.into()) {
            if let Some(flush) =
                self.operations.get_mut(key).filter(|flush| !matches!(flush.work, Work::Finished))
            {
                flush.set_error(error.clone());
                is_covered = true;
            }
        }
        if !is_covered {
            failures.uncovered.get_or_insert_with(|| error.clone());
            self.list_for_flush(id);
        }
    }
}
