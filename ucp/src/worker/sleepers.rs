//! The tasks and threads that sleep on a worker, and the task that watches its descriptors.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::mem;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ucs::event::{self, EventSet, Interest, Task, TaskHandle, Wait};

use crate::Result;
use crate::engine::{Engine, OperationId, progress};

/// Identifies a sleeper, which has one waker at a time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Sleeper {
    /// The thread or future that waits for this operation.
    Owner(OperationId),
    /// The program, on the worker's descriptor.
    EventLoop,
    /// The thread that progresses while the program does not.
    Background,
    #[cfg(feature = "tokio")]
    Driver,
}

#[derive(Default)]
pub(super) struct Sleepers(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    wakers: HashMap<Sleeper, Waker>,
    is_watched: bool,
}

impl Sleepers {
    pub(super) fn add(&self, sleeper: Sleeper, waker: &Waker) {
        let waker = waker.clone();
        // A waker is the executor's code, so none is dropped or woken under the lock.
        let _earlier = self.0.lock().wakers.insert(sleeper, waker);
    }

    pub(super) fn remove(&self, sleeper: Sleeper) {
        let _earlier = self.0.lock().wakers.remove(&sleeper);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().wakers.is_empty()
    }

    pub(super) fn wake_all(&self) {
        let wakers = mem::take(&mut self.0.lock().wakers);
        wakers.into_values().for_each(|waker| _ = ucs::catch_panic(|| waker.wake()));
    }
}

/// Waits for the engine's descriptors on the service thread, for sleepers that cannot: futures,
/// and threads that another thread must also be able to wake.
pub(super) struct WakeupTask {
    task: TaskHandle,
    sleepers: Arc<Sleepers>,
}

impl WakeupTask {
    pub(super) fn spawn(engine: &Engine, sleepers: &Arc<Sleepers>) -> Result<Self> {
        let poller = Poller {
            events: progress::event_set(engine)?,
            sleepers: Arc::clone(sleepers),
            longest_sleep: progress::longest_sleep(engine),
            due: None,
        };
        Ok(Self { task: event::spawn(poller)?, sleepers: Arc::clone(sleepers) })
    }

    /// Starts to watch the armed engine, and wakes the sleepers when it may have work.
    pub(super) fn watch(&self) {
        if !mem::replace(&mut self.sleepers.0.lock().is_watched, true) {
            self.task.wake();
        }
    }
}

struct Poller {
    events: EventSet,
    sleepers: Arc<Sleepers>,
    longest_sleep: Option<Duration>,
    due: Option<Instant>,
}

impl Task for Poller {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        if !self.sleepers.0.lock().is_watched {
            return Some(Wait::default());
        }
        self.due = self.due.or(self.longest_sleep.map(|longest_sleep| now + longest_sleep));
        let mut ready = self.events.wait(Some(Duration::ZERO)).into_iter().flatten();
        if ready.next().is_none() && self.due.is_none_or(|due| now < due) {
            let descriptor = Some((self.events.as_fd().as_raw_fd(), Interest::READ));
            return Some(Wait { descriptor, deadline: self.due });
        }
        // The flag is cleared before the wake-up, so that a new sleeper in between starts a new watch.
        (self.sleepers.0.lock().is_watched, self.due) = (false, None);
        self.sleepers.wake_all();
        Some(Wait::default())
    }
}
