//! Progressing a worker from a task of its own, so that its futures only wait.

#![forbid(unsafe_code)]

use std::task::Waker;

use ucs::event::EventSet;

use super::sleepers::Sleeper;
use super::{Shared, Worker};
use crate::engine::{owner, progress};
use crate::mode::Mode;
use crate::{Error, Features, Result};

/// The most rounds of progress before the driver yields to other tasks.
const ROUNDS: usize = 32;

/// The one task that progresses a worker. Once it is dropped, futures progress the worker again.
pub(crate) struct Driver<M: Mode>(Shared<M>);

pub(crate) enum Next {
    Yield,
    /// The driver waits for its event set. A call on the worker also wakes it.
    Sleep,
    /// The driver stops, because the worker has been dropped.
    Stop,
}

impl<M: Mode> Driver<M> {
    /// Makes the driver, and an event set that turns readable when there is work.
    pub(crate) fn new(worker: &Worker<M>) -> Result<(Self, EventSet)> {
        let engine = worker.shared.engine()?;
        engine.require(Features::WAKEUP)?;
        let events = progress::event_set(&engine)?;
        if worker.shared.is_driven.replace(true) {
            return Err(Error::AlreadyDriven);
        }
        Ok((Self(worker.shared.clone()), events))
    }

    pub(crate) fn run(&self, waker: &Waker) -> Result<Next> {
        self.0.cell.sleepers.remove(Sleeper::Driver);
        let mut is_busy = true;
        if !ucs::catch_panic(|| is_busy = (0..ROUNDS).all(|_| self.0.progress() > 0)) {
            ucs::log_error!("a handler has panicked; its worker goes on");
        }
        if is_busy {
            return Ok(Next::Yield);
        }
        let mut engine = self.0.peek()?;
        if engine.live_wireup().is_err() {
            return Ok(Next::Stop);
        }
        Ok(if engine.arm_for(Sleeper::Driver, waker)? { Next::Sleep } else { Next::Yield })
    }
}

impl<M: Mode> Drop for Driver<M> {
    fn drop(&mut self) {
        let Ok(_lock) = self.0.cell.lock() else { return };
        self.0.is_driven.set(false);
        let wakers = self.0.engine().map(|mut engine| owner::take_wakers(&mut engine));
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}
