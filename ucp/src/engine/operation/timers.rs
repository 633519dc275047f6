//! The program's timers.
//!
//! The service thread is told only of a timer that is due before all others, so a run of time-outs
//! of the same length costs it nothing.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::Upcall;

/// When a timer is due, and a number that tells it from others.
pub(crate) type TimerId = (Instant, u64);

#[derive(Default)]
pub(crate) struct Timers {
    handlers: BTreeMap<TimerId, Box<dyn FnOnce()>>,
    count: u64,
    /// When the service thread will next wake the worker.
    wake_up: Option<Instant>,
}

impl Timers {
    /// Adds a timer, and says whether it is due before the next wake-up.
    pub(crate) fn add(&mut self, due: Instant, handler: Box<dyn FnOnce()>) -> (TimerId, bool) {
        self.count += 1;
        self.handlers.insert((due, self.count), handler);
        ((due, self.count), self.wake_up.is_none_or(|wake_up| due < wake_up))
    }

    pub(crate) fn remove(&mut self, id: TimerId) -> Option<Box<dyn FnOnce()>> {
        self.handlers.remove(&id)
    }

    /// Queues the handlers that are due at `now`, and returns the time of the next wake-up.
    pub(crate) fn expire(
        &mut self,
        now: Instant,
        upcalls: &mut VecDeque<Upcall>,
    ) -> Option<Instant> {
        while let Some(first) = self.handlers.first_entry().filter(|first| first.key().0 <= now) {
            upcalls.push_back(Upcall::Call(first.remove()));
        }
        self.wake_up = self.handlers.first_key_value().map(|(&(due, _), _)| due);
        self.wake_up
    }

    /// Removes every timer. Dropping the handlers is the program's code too.
    pub(crate) fn discard(&mut self) -> Option<Upcall> {
        let handlers = std::mem::take(&mut self.handlers);
        (!handlers.is_empty()).then(|| Upcall::Drop(Box::new(handlers)))
    }
}
