//! Sleeping until a worker has something to do.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use ucs::event::{EventSet, Interest, Signal};

use super::Worker;
use super::sleepers::Sleeper;
use crate::engine::Engine;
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

/// All that can wake a worker, behind one descriptor.
pub(super) struct Bed {
    events: EventSet,
    alarm: Alarm,
    /// Rings the alarm.
    waker: Waker,
}

impl Bed {
    pub(super) fn new(engine: &Engine) -> Result<Self> {
        let (events, alarm) = (engine.event_set()?, Alarm(Arc::new(Signal::new()?)));
        events.add(alarm.0.as_fd(), 0, Interest::READ)?;
        Ok(Self { events, waker: Arc::new(Ring(alarm.clone())).into(), alarm })
    }
}

struct Ring(Alarm);

impl Wake for Ring {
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
            self.bed()?.events.wait(timeout)?;
            if M::IS_SHARED {
                self.shared.cell.sleepers.remove(Sleeper::EventLoop);
            }
        }
        Ok(())
    }

    /// What an event loop waits on, for reading, after [`Self::arm`]. It never changes. It can join
    /// the program's own `epoll` set, level- or edge-triggered.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.bed()?.events.as_fd())
    }

    /// Prepares for a wait on the [descriptor](Self::descriptor). After `false` there is work, or an
    /// alarm has rung: progress, and arm again. Any other call on the worker or its endpoints must
    /// also be followed by a new arm before the wait.
    pub fn arm(&self) -> Result<bool> {
        let bed = self.bed()?;
        if !M::IS_SHARED {
            let mut engine = self.shared.engine()?;
            return Ok(engine.arm()? && !bed.alarm.0.clear());
        }
        let mut engine = self.shared.peek()?;
        let has_news = self.shared.has_news.take() | bed.alarm.0.clear();
        Ok(!has_news && engine.arm_for(Sleeper::EventLoop, &bed.waker)?)
    }

    /// A way for other threads to wake this worker.
    pub fn alarm(&self) -> Result<Alarm> {
        Ok(self.bed()?.alarm.clone())
    }

    fn bed(&self) -> Result<&Bed> {
        self.bed.as_ref().ok_or(Error::FeatureMissing(Features::WAKEUP))
    }
}
