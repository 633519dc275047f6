//! Operations that wait for events which come in order, such as completions or replies.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::engine::OperationId;

#[derive(Default)]
pub(crate) struct Waitlist {
    /// Each operation, with whether it has an event of its own or ends with the one before it.
    entries: VecDeque<(OperationId, bool)>,
    awaited: u64,
    ended: u64,
}

impl Waitlist {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The number of events that have ever been waited for.
    pub(crate) fn awaited(&self) -> u64 {
        self.awaited
    }

    /// The number of those that have come.
    pub(crate) fn ended(&self) -> u64 {
        self.ended
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = OperationId> {
        self.entries.iter().map(|(op, _)| *op)
    }

    /// The operation that the next event is for.
    pub(crate) fn front(&self) -> Option<OperationId> {
        self.iter().next()
    }

    /// Adds an operation that waits for one more event.
    pub(crate) fn push(&mut self, op: OperationId) {
        self.entries.push_back((op, true));
        self.awaited += 1;
    }

    /// Adds an operation that waits for those before it, if there are any, and says whether it did.
    pub(crate) fn follow(&mut self, op: OperationId) -> bool {
        let must_wait = !self.is_empty();
        if must_wait {
            self.entries.push_back((op, false));
        }
        must_wait
    }

    /// Takes an operation whose wait is over, using up one of `events` if it needs one.
    pub(crate) fn pop(&mut self, events: &mut u64) -> Option<OperationId> {
        let (op, has_event) =
            self.entries.pop_front_if(|(_, has_event)| !*has_event || *events > 0)?;
        *events -= u64::from(has_event);
        self.ended += u64::from(has_event);
        Some(op)
    }
}
