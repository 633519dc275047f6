//! Progressing a worker from a task of its own, so that its futures only wait.

#![forbid(unsafe_code)]

use std::task::Waker;
use std::time::{Duration, Instant};

use ucs::event::EventSet;

use super::sleepers::Sleeper;
use super::wait::SPIN_TIME;
use super::{Shared, Worker};
use crate::engine::{owner, progress};
use crate::mode::Mode;
use crate::{Error, Features, Result};

/// The most rounds of progress before the driver yields to other tasks.
const ROUNDS: usize = 32;

/// While work comes at shorter gaps than this, the driver polls through them. Sleeping and waking take
/// longer than a round trip does.
const POLL_TIME: Duration = Duration::from_micros(100);

/// The one task that progresses a worker. Once it is dropped, futures progress the worker again.
pub(crate) struct Driver<M: Mode> {
    shared: Shared<M>,
    last_work: Instant,
    /// Whether the gap before that work was shorter than [`POLL_TIME`].
    polls: bool,
}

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
        Ok((
            Self { shared: worker.shared.clone(), last_work: Instant::now(), polls: false },
            events,
        ))
    }

    pub(crate) fn run(&mut self, waker: &Waker) -> Result<Next> {
        self.shared.cell.sleepers.remove(Sleeper::Driver);
        let gap = self.last_work.elapsed();
        let rounds = (0..ROUNDS).take_while(|_| self.shared.progress_past_panics()).count();
        if rounds > 0 {
            (self.last_work, self.polls) = (Instant::now(), gap < POLL_TIME);
        } else if self.polls && (SPIN_TIME..POLL_TIME).contains(&gap) {
            // The peer may need this processor.
            std::thread::yield_now();
        }
        if rounds == ROUNDS || self.polls && gap < POLL_TIME {
            return Ok(Next::Yield);
        }
        let mut engine = self.shared.peek()?;
        if engine.live_wireup().is_err() {
            return Ok(Next::Stop);
        }
        Ok(if engine.arm_for(Sleeper::Driver, waker)? { Next::Sleep } else { Next::Yield })
    }
}

impl<M: Mode> Drop for Driver<M> {
    fn drop(&mut self) {
        let Ok(_lock) = self.shared.cell.lock() else { return };
        self.shared.is_driven.set(false);
        let wakers = self.shared.engine().map(|mut engine| owner::take_wakers(&mut engine));
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}
