//! What a protocol on top of a worker needs in order to wait: triggers and timers.

#![forbid(unsafe_code)]

use std::fmt;
use std::time::Instant;

use ucs::ptr_map::Key;

use super::{Shared, Worker};
use crate::engine::TimerId;
use crate::mode::{Fits, Mode, Single};
use crate::raw::{Posted, Token};
use crate::{Request, Result};

/// Ends a request from [`Worker::trigger`] when it is dropped.
#[must_use = "dropping it ends its request"]
pub struct Trigger<M: Mode = Single> {
    shared: Shared<M>,
    key: Key,
}

/// A call that [`Worker::call_at`] has arranged. Dropping it withdraws the call, unless the worker
/// has already found that to be due.
#[must_use = "dropping it withdraws the call"]
pub struct Timer<M: Mode = Single> {
    shared: Shared<M>,
    id: TimerId,
}

/// Events of the program's own.
impl<M: Mode> Worker<M> {
    /// A request that completes when its trigger is dropped, by a handler for example. So whatever
    /// handlers bring about can be waited for, and awaited, like an operation.
    pub fn trigger(&self) -> Result<(Trigger<M>, Request<(), (), M>)> {
        let key = self.shared.peek()?.watch_trigger()?;
        let request = Request::new(&self.shared, Ok(Posted::Pending(Token(key))), (), drop);
        Ok((Trigger { shared: self.shared.clone(), key }, request))
    }

    /// Has `handler` called once, in a progress, when `due` has passed. That ends the worker's sleep.
    pub fn call_at(
        &self,
        due: Instant,
        handler: impl FnOnce() + Fits<M> + 'static,
    ) -> Result<Timer<M>> {
        let mut engine = self.shared.engine()?;
        engine.check_open()?;
        Ok(Timer { shared: self.shared.clone(), id: engine.start_timer(due, Box::new(handler)) })
    }
}

impl<M: Mode> Drop for Trigger<M> {
    fn drop(&mut self) {
        self.shared.engine().into_iter().for_each(|mut engine| engine.pull_trigger(self.key));
    }
}

impl<M: Mode> Drop for Timer<M> {
    fn drop(&mut self) {
        let handler = self.shared.peek().map(|mut engine| engine.stop_timer(self.id));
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
