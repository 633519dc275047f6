//! Progressing a worker from a task of its own, so that its futures only wait.

#![forbid(unsafe_code)]

use std::task::Waker;

use ucs::event::EventSet;

use super::sleepers::Sleeper;
use super::{Shared, Worker};
use crate::mode::Mode;
use crate::{Error, Features, Result};

/// Rounds in one turn, after which other tasks get theirs.
const ROUNDS: usize = 32;

/// The right and the duty to progress a worker. When it is dropped, futures take that up again.
pub(crate) struct Driver<M: Mode>(Shared<M>);

/// What a driver should do after a turn.
pub(crate) enum Next {
    Yield,
    /// Wait for its event set. A call on the worker also wakes it.
    Sleep,
    /// The worker has been dropped.
    Stop,
}

impl<M: Mode> Driver<M> {
    /// Also returns what turns readable when there is work.
    pub(crate) fn new(worker: &Worker<M>) -> Result<(Self, EventSet)> {
        let engine = worker.shared.engine()?;
        engine.require(Features::WAKEUP)?;
        let events = engine.event_set()?;
        if worker.shared.is_driven.replace(true) {
            return Err(Error::AlreadyDriven);
        }
        Ok((Self(worker.shared.clone()), events))
    }

    pub(crate) fn turn(&self, waker: &Waker) -> Result<Next> {
        self.0.cell.sleepers.remove(Sleeper::Driver);
        if (0..ROUNDS).all(|_| self.0.progress() > 0) {
            return Ok(Next::Yield);
        }
        let mut engine = self.0.peek()?;
        if engine.is_shut_down() {
            return Ok(Next::Stop);
        }
        Ok(if engine.arm_for(Sleeper::Driver, waker)? { Next::Sleep } else { Next::Yield })
    }
}

impl<M: Mode> Drop for Driver<M> {
    fn drop(&mut self) {
        let Ok(_lock) = self.0.cell.lock() else { return };
        self.0.is_driven.set(false);
        let wakers = self.0.engine().map(|mut engine| engine.take_wakers());
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}
