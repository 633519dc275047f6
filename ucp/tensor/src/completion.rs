//! The outcome of a transfer, which its handle and the exchange share.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use ucp::{Timer, Trigger};

use crate::Result;

pub(crate) struct Completion<T> {
    has_ended: Cell<bool>,
    result: Cell<Option<Result<T>>>,
    /// Dropping this trigger wakes whoever waits for the transfer.
    pub trigger: Cell<Option<Trigger>>,
    pub timer: Cell<Option<Timer>>,
    /// The current deadline. A timer that is already due cannot be cancelled, so it checks this.
    pub deadline: Cell<Option<Instant>>,
}

/// Completes an abort when it is dropped, which is once every aborted request has its answer.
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

    /// Ends the transfer with `result`, unless it has ended already.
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
