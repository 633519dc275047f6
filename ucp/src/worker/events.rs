//! Triggers and timers, for protocols that are built on top of a worker.

#![forbid(unsafe_code)]

use std::fmt;
use std::time::Instant;

use super::{Shared, Worker};
use crate::engine::OperationId;
use crate::engine::operation::TimerId;
use crate::engine::proto::watch;
use crate::mode::{Fits, Mode, Single};
use crate::raw::{Posted, Token};
use crate::{Request, Result};

/// Ends a request from [`Worker::trigger`] when it is dropped.
#[must_use = "dropping it ends its request"]
pub struct Trigger<M: Mode = Single> {
    shared: Shared<M>,
    op: OperationId,
}

/// A call that [`Worker::call_at`] has scheduled. Dropping this cancels the call, unless the worker
/// has already found it due.
#[must_use = "dropping it withdraws the call"]
pub struct Timer<M: Mode = Single> {
    shared: Shared<M>,
    id: TimerId,
}

/// User-defined events.
impl<M: Mode> Worker<M> {
    /// Makes a request that completes when its trigger is dropped, for example by a handler. The
    /// program can then wait for a handler's work as it waits for an operation.
    pub fn trigger(&self) -> Result<(Trigger<M>, Request<(), (), M>)> {
        let op = watch::trigger(&mut *self.shared.peek()?)?;
        let request = Request::new(&self.shared, Ok(Posted::Pending(Token(op))));
        Ok((Trigger { shared: self.shared.clone(), op }, request))
    }

    /// Calls `handler` once, in a progress after `due`. A sleeping worker wakes at that time.
    pub fn call_at(
        &self,
        due: Instant,
        handler: impl FnOnce() + Fits<M> + 'static,
    ) -> Result<Timer<M>> {
        let mut engine = self.shared.engine()?;
        engine.live_wireup()?;
        Ok(Timer { shared: self.shared.clone(), id: engine.call_at(due, Box::new(handler)) })
    }
}

impl<M: Mode> Drop for Trigger<M> {
    fn drop(&mut self) {
        self.shared
            .engine()
            .into_iter()
            .for_each(|mut engine| watch::pull_trigger(&mut engine, self.op));
    }
}

impl<M: Mode> Drop for Timer<M> {
    fn drop(&mut self) {
        let handler = self.shared.peek().map(|mut engine| engine.cancel_call(self.id));
        drop(handler);
    }
}

impl<M: Mode> fmt::Debug for Trigger<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Trigger")
    }
}

impl<M: Mode> fmt::Debug for Timer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Timer").field(&self.id.0).finish()
    }
}
