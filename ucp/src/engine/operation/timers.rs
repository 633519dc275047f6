//! The program's timers. The service thread is told only of one that is due before all others, so
//! a run of time-outs of the same length costs it nothing.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Engine, Upcall};
use crate::Result;

/// When a timer is due, and a number that tells it from others.
pub(crate) type TimerId = (Instant, u64);

#[derive(Default)]
pub(super) struct Timers {
    handlers: BTreeMap<TimerId, Box<dyn FnOnce()>>,
    count: u64,
    /// When the service thread will send mail.
    wake_up: Option<Instant>,
}

impl Engine {
    pub(crate) fn start_timer(&mut self, due: Instant, handler: Box<dyn FnOnce()>) -> TimerId {
        let timers = &mut self.timers;
        timers.count += 1;
        let id = (due, timers.count);
        timers.handlers.insert(id, handler);
        if timers.wake_up.is_none_or(|wake_up| due < wake_up) {
            self.review_timers();
        }
        id
    }

    /// Gives the handler back, since dropping it may call the worker.
    pub(crate) fn stop_timer(&mut self, id: TimerId) -> Option<Box<dyn FnOnce()>> {
        self.timers.handlers.remove(&id)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.live_control().map(drop)
    }

    /// Has the handlers that are due called, and asks for mail when the next is.
    pub(super) fn review_timers(&mut self) {
        let (timers, now) = (&mut self.timers, Instant::now());
        while let Some(first) = timers.handlers.first_entry().filter(|first| first.key().0 <= now) {
            self.upcalls.push_back(Upcall::Call(first.remove()));
        }
        timers.wake_up = timers.handlers.first_key_value().map(|(&(due, _), _)| due);
        if let Some(due) = timers.wake_up {
            self.control().start_program_timer(due);
        }
    }

    /// For a worker that is dropped.
    pub(super) fn discard_timers(&mut self) {
        let handlers = std::mem::take(&mut self.timers.handlers);
        if !handlers.is_empty() {
            self.upcalls.push_back(Upcall::Drop(Box::new(handlers)));
        }
    }
}
