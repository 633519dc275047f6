//! Sleeping until a worker has something to do.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ucs::event::{EventSet, Interest, Signal};

use super::Worker;
use crate::engine::Engine;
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
}

impl Bed {
    pub(super) fn new(engine: &Engine) -> Result<Self> {
        let bed = Self { events: EventSet::new()?, alarm: Alarm(Arc::new(Signal::new()?)) };
        for descriptor in engine.descriptors().chain([bed.alarm.0.as_fd()]) {
            bed.events.add(descriptor, 0, Interest::READ)?;
        }
        Ok(bed)
    }
}

/// Sleeping, for a context with [`Features::WAKEUP`]. A peer's direct access to mapped memory wakes
/// nobody.
impl Worker {
    /// Sleeps until [`Self::progress`] may have work, an [`Alarm`] rings, or `timeout` passes.
    pub fn sleep(&self, timeout: Option<Duration>) -> Result<()> {
        if self.arm()? {
            self.bed()?.events.wait(timeout)?;
        }
        Ok(())
    }

    /// What an event loop waits on, for reading, after [`Self::arm`]. It never changes.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.bed()?.events.as_fd())
    }

    /// Prepares for a wait on the [descriptor](Self::descriptor). After `false` there is work, or an
    /// alarm has rung: progress, and arm again. Any other call on the worker or its endpoints must
    /// also be followed by a new arm before the wait.
    pub fn arm(&self) -> Result<bool> {
        let (bed, mut engine) = (self.bed()?, self.shared.engine()?);
        Ok(!bed.alarm.0.clear() && engine.arm()?)
    }

    /// A way for other threads to wake this worker.
    pub fn alarm(&self) -> Result<Alarm> {
        Ok(self.bed()?.alarm.clone())
    }

    fn bed(&self) -> Result<&Bed> {
        self.bed.as_ref().ok_or(Error::FeatureMissing(Features::WAKEUP))
    }
}
