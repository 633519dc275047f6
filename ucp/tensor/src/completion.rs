//! The outcome of a transfer, which its handle and the exchange share.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use ucp::{Timer, Trigger};

use crate::Result;

pub(crate) struct Completion<T> {
    has_ended: Cell<bool>,
    result: Cell<Option<Result<T>>>,
    /// Ends the wait of whoever has the handle.
    pub trigger: Cell<Option<Trigger>>,
    pub timer: Cell<Option<Timer>>,
    /// A timer that was already due cannot be withdrawn, and so asks whether it is still the one.
    pub deadline: Cell<Option<Instant>>,
}

/// Completes the ticket of an abort when the last request that holds it has its answer.
pub(crate) struct Confirmation(pub Rc<Completion<()>>);

impl<T> Completion<T> {
    pub(crate) fn new() -> Rc<Self> {
        let (has_ended, result, trigger, timer, deadline) = Default::default();
        Rc::new(Self { has_ended, result, trigger, timer, deadline })
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.get()
    }

    /// Only the first result counts.
    pub(crate) fn end(&self, result: Result<T>) {
        if !self.has_ended.replace(true) {
            self.result.set(Some(result));
            self.timer.take();
            self.trigger.take();
        }
    }

    pub(crate) fn take_result(&self) -> Option<Result<T>> {
        self.result.take()
    }
}

impl Drop for Confirmation {
    fn drop(&mut self) {
        self.0.end(Ok(()));
    }
}
