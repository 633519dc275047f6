//! Sleeping until a worker has something to do.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use ucs::event::{EventSet, Interest, Signal};

use super::Worker;
use super::sleepers::Sleeper;
use crate::engine::{Engine, progress};
use crate::mode::Mode;
use crate::{Error, Features, Result};

/// Wakes a sleeping [`Worker`], from any thread.
#[derive(Clone, Debug)]
pub struct Alarm(Arc<Signal>);

impl Alarm {
    /// Ends the worker's sleep or, if it is awake, its next one.
    pub fn ring(&self) {
        self.0.raise();
    }
}

/// Every event source that can wake a worker, behind one descriptor.
pub(super) struct WakeupSet {
    events: EventSet,
    alarm: Alarm,
    waker: Waker,
}

impl WakeupSet {
    pub(super) fn new(engine: &Engine) -> Result<Self> {
        let (events, alarm) = (progress::event_set(engine)?, Alarm(Arc::new(Signal::new()?)));
        events.add(alarm.0.as_fd(), 0, Interest::READ)?;
        Ok(Self { events, waker: Arc::new(AlarmWaker(alarm.clone())).into(), alarm })
    }
}

struct AlarmWaker(Alarm);

impl Wake for AlarmWaker {
    fn wake(self: Arc<Self>) {
        self.0.ring();
    }
}

/// Sleeping, for a context with [`Features::WAKEUP`]. A peer's direct access to mapped memory wakes
/// nobody.
///
/// A [`Multi`](crate::mode::Multi) worker's sleep also ends when another thread posts an operation,
/// or finds work in a progress. One thread at a time may sleep like this; any number may be in
/// blocking calls.
impl<M: Mode> Worker<M> {
    /// Sleeps until [`Self::progress`] may have work, an [`Alarm`] rings, or `timeout` passes.
    pub fn sleep(&self, timeout: Option<Duration>) -> Result<()> {
        if self.arm()? {
            self.wakeup_set()?.events.wait(timeout)?;
            if M::IS_SHARED {
                self.shared.cell.sleepers.remove(Sleeper::EventLoop);
            }
        }
        Ok(())
    }

    /// The descriptor that an event loop polls for reading after [`Self::arm`]. It never changes,
    /// and can join the program's own `epoll` set, level- or edge-triggered.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.wakeup_set()?.events.as_fd())
    }

    /// Prepares for a wait on the [descriptor](Self::descriptor). After `false` there is work, or an
    /// alarm has rung: progress, and arm again. Any other call on the worker or its endpoints must
    /// also be followed by a new arm before the wait.
    pub fn arm(&self) -> Result<bool> {
        let wakeup = self.wakeup_set()?;
        if !M::IS_SHARED {
            let mut engine = self.shared.engine()?;
            return Ok(progress::arm(&mut engine)? && !wakeup.alarm.0.clear());
        }
        let mut engine = self.shared.peek()?;
        let has_news = self.shared.has_news.take() | wakeup.alarm.0.clear();
        Ok(!has_news && engine.arm_for(Sleeper::EventLoop, &wakeup.waker)?)
    }

    /// Returns a handle with which other threads can wake this worker.
    pub fn alarm(&self) -> Result<Alarm> {
        Ok(self.wakeup_set()?.alarm.clone())
    }

    fn wakeup_set(&self) -> Result<&WakeupSet> {
        self.wakeup.as_ref().ok_or(Error::FeatureMissing(Features::WAKEUP))
    }
}
