//! The outcome of a transfer, which its handle and the exchange share.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use ucp::mode::Multi;
use ucp::{Timer, Trigger};

use crate::{Result, Tensor};

/// Only a request has a tensor.
pub(crate) type Outcome = Result<Option<Tensor>>;

pub(crate) struct Completion {
    has_ended: AtomicBool,
    /// Dropping a trigger or a timer takes the worker's lock, so none is dropped under this one.
    state: Mutex<(Option<Outcome>, Waiters)>,
}

#[derive(Default)]
struct Waiters {
    /// Dropping this wakes whoever waits for the transfer.
    trigger: Option<Trigger<Multi>>,
    timer: Option<(Timer<Multi>, Instant)>,
}

/// Completes an abort when it is dropped, which is once every aborted request has its answer.
pub(crate) struct Confirmation(pub Arc<Completion>);

impl Completion {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { has_ended: AtomicBool::new(false), state: Mutex::default() })
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }

    /// Ends the transfer with `result`, unless it has ended already.
    pub(crate) fn end(&self, result: Result<()>) {
        self.set(result.map(|()| None));
    }

    /// Ends a request in the same way.
    pub(crate) fn answer(&self, result: Result<Tensor>) {
        self.set(result.map(Some));
    }

    fn set(&self, result: Outcome) {
        let mut state = self.state.lock();
        if !self.has_ended() {
            let _earlier = mem::replace(&mut *state, (Some(result), Waiters::default()));
            self.has_ended.store(true, Ordering::Release);
            drop(state);
        }
    }

    pub(crate) fn take_result(&self) -> Option<Outcome> {
        self.state.lock().0.take()
    }

    pub(crate) fn set_trigger(&self, trigger: Trigger<Multi>) {
        self.keep_until_end(trigger, |waiters| &mut waiters.trigger);
    }

    pub(crate) fn set_timer(&self, timer: Timer<Multi>, deadline: Instant) {
        self.keep_until_end((timer, deadline), |waiters| &mut waiters.timer);
    }

    /// The current deadline. A timer that is already due cannot be cancelled, so it checks this.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.state.lock().1.timer.as_ref().map(|&(_, deadline)| deadline)
    }

    fn keep_until_end<V>(&self, value: V, place: impl FnOnce(&mut Waiters) -> &mut Option<V>) {
        let mut state = self.state.lock();
        let _spare =
            if self.has_ended() { Some(value) } else { place(&mut state.1).replace(value) };
        drop(state);
    }
}

impl Drop for Confirmation {
    fn drop(&mut self) {
        self.0.end(Ok(()));
    }
}
