//! The service thread, which runs tasks while the application is busy elsewhere.
//!
//! A task is never run or dropped under a lock of this module. So a task may spawn, wake and
//! cancel, and another thread may wake it while holding a lock that it is waiting for.

use std::any::Any;
use std::os::fd::{BorrowedFd, RawFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use super::{EventSet, Interest, Signal, Timers};
use crate::fork::{PerProcess, Process};
use crate::logging::{self, Level};
use crate::ptr_map::{Key, PtrMap};
use crate::thread::Thread;
use crate::{Error, Result, error, lock, log_error};

/// The token of the service's own signal. No key has these bits.
const SIGNAL_TOKEN: u64 = 0;
/// How often tasks are run when the kernel refuses to watch their descriptors.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

static SERVICE: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();

/// Work for the service thread. All tasks share that thread, so none may block.
pub trait Task: Send + 'static {
    /// Does what can be done now, and says what to wait for, or `None` when finished. It is
    /// called soon after [`spawn`], and may be called again before the wait is over.
    fn run(&mut self, now: Instant) -> Option<Wait>;
}

/// What makes a task run again, besides [`TaskHandle::wake`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Wait {
    /// A descriptor that no other task waits for; it may be an [`EventSet`]. The task keeps it
    /// open until it is next run or dropped.
    pub descriptor: Option<(RawFd, Interest)>,
    /// The time at which to run even if the descriptor is not ready.
    pub deadline: Option<Instant>,
}

/// Owns a spawned task. In a forked child it does nothing.
///
/// Dropping the handle cancels the task and waits for a run in progress, so do not drop it under a
/// lock that the task takes. Afterwards the task has been dropped, unless it dropped its own
/// handle: then it is dropped when that run returns.
#[must_use = "dropping the handle cancels the task"]
pub struct TaskHandle {
    service: Arc<Service>,
    key: Key,
}

/// Hands `task` to the service thread, which starts with the first task and ends with the last.
/// A task that panics is logged and removed.
pub fn spawn(task: impl Task) -> Result<TaskHandle> {
    // The task is declared first, so that on failure it is dropped after the locks are released.
    let task: Box<dyn Task> = Box::new(task);
    let mut current = lock(SERVICE.get());
    loop {
        let service = current.upgrade().map_or_else(Service::new, Ok)?;
        let mut state = lock(&service.state);
        if state.ended {
            *current = Weak::new();
            continue;
        }
        if state.thread.is_none() {
            state.thread = Some(service.start_thread()?);
            *current = Arc::downgrade(&service);
        }
        let slot = Slot { task: Some(task), watched: None, due: false, cancelled: false };
        let key = state.slots.insert(slot);
        state.make_due(key);
        drop(state);
        service.signal.raise();
        return Ok(TaskHandle { service, key });
    }
}

impl TaskHandle {
    /// Runs the task again soon, even if it is running now. This never waits for the task.
    pub fn wake(&self) {
        if self.service.process.is_current() && lock(&self.service.state).make_due(self.key) {
            self.service.signal.raise();
        }
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        if self.service.process.is_current() {
            self.service.cancel(self.key);
        } else {
            // The thread was not copied: it must be neither joined nor detached.
            mem::forget(Arc::clone(&self.service));
        }
    }
}

impl fmt::Debug for TaskHandle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("TaskHandle").field(&self.key).finish()
    }
}

struct Service {
    process: Process,
    events: EventSet,
    signal: Signal,
    state: Mutex<State>,
    slot_removed: Condvar,
}

#[derive(Default)]
struct State {
    slots: PtrMap<Slot>,
    due: Vec<Key>,
    timers: Timers<Key>,
    thread: Option<Thread>,
    /// Whether the thread is exiting, so that the next task needs a new service.
    ended: bool,
}

struct Slot {
    /// This is `None` while the service thread runs or drops the task.
    task: Option<Box<dyn Task>>,
    watched: Option<RawFd>,
    due: bool,
    cancelled: bool,
}

impl Service {
    fn new() -> Result<Arc<Self>> {
        let (events, signal) = (EventSet::new()?, Signal::new()?);
        events.add(&signal, SIGNAL_TOKEN, Interest::READ)?;
        let (state, slot_removed) = Default::default();
        Ok(Arc::new(Self { process: Process::current(), events, signal, state, slot_removed }))
    }

    fn start_thread(self: &Arc<Self>) -> Result<Thread> {
        let service = Arc::clone(self);
        Thread::spawn(move || service.serve()).map_err(|cause| {
            let limits = "check the limits on threads (ulimit -u), memory (ulimit -v) and \
                          mappings (vm.max_map_count)";
            error!(ExceedsLimit, "cannot start the service thread: {cause}; {limits}")
        })
    }

    fn serve(&self) {
        // The name is only for debuggers and `ps`.
        let _ = rustix::thread::set_name(c"ucx-service");
        let mut batch = Vec::new();
        loop {
            let mut state = lock(&self.state);
            if state.slots.is_empty() {
                state.ended = true;
                return;
            }
            let deadline = state.timers.next();
            drop(state);
            self.wait_for_batch(deadline, &mut batch);
            batch.drain(..).for_each(|key| self.run(key));
        }
    }

    fn wait_for_batch(&self, deadline: Option<Instant>, batch: &mut Vec<Key>) {
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let mut ready = Vec::new();
        match self.events.wait(timeout) {
            Ok(events) => events.for_each(|event| match Key::from_bits(event.token) {
                Some(key) => ready.push(key),
                // Clear the signal before taking the list, so that a later wake-up raises it again.
                None => _ = self.signal.clear(),
            }),
            Err(error) => {
                warn_of_polling(&error);
                thread::sleep(POLL_INTERVAL);
                ready.extend(lock(&self.state).slots.iter().map(|(key, _)| key));
            }
        }
        let now = Instant::now();
        let mut state = lock(&self.state);
        while let Some(key) = ready.pop().or_else(|| state.timers.pop_due(now)) {
            state.make_due(key);
        }
        mem::swap(batch, &mut state.due);
    }

    fn run(&self, key: Key) {
        let Some(mut task) = lock(&self.state).check_out(key) else { return };
        let wait = contain_panic(|| task.run(Instant::now())).flatten();
        let mut state = lock(&self.state);
        if let Some(wait) = wait
            && !state.slots[key].cancelled
        {
            state.slots[key].task = Some(task);
            let watched = self.watch(&mut state, key, wait);
            drop(state);
            return watched.unwrap_or_else(|error| warn_of_polling(&error));
        }
        self.unwatch(&mut state.slots[key]);
        // The slot outlasts the task, since its removal is what a cancelling thread waits for.
        drop(state);
        contain_panic(|| drop(task));
        lock(&self.state).slots.remove(key);
        self.slot_removed.notify_all();
    }

    /// The task may have closed its descriptor in its last run. No other task's can have that
    /// number in the set, since only the service thread adds any.
    fn unwatch(&self, slot: &mut Slot) {
        slot.watched.take().into_iter().for_each(|raw| self.events.forget(raw));
    }

    fn watch(&self, state: &mut State, key: Key, wait: Wait) -> Result<()> {
        if let Some(deadline) = wait.deadline {
            state.timers.set(key, deadline);
        }
        if state.slots[key].watched != wait.descriptor.map(|(raw, _)| raw) {
            self.unwatch(&mut state.slots[key]);
        }
        let Some((raw @ 0.., interest)) = wait.descriptor else { return Ok(()) };
        // SAFETY: the number is not -1, and the task keeps it open until it is run or dropped.
        let added =
            self.events.watch_once(unsafe { BorrowedFd::borrow_raw(raw) }, key.to_bits(), interest);
        if added.is_ok() {
            state.slots[key].watched = Some(raw);
        } else {
            let soon = Instant::now() + POLL_INTERVAL;
            state.timers.set(key, wait.deadline.map_or(soon, |deadline| deadline.min(soon)));
        }
        added
    }

    fn cancel(&self, key: Key) {
        let mut state = lock(&self.state);
        let on_service_thread = state.thread.as_ref().is_some_and(Thread::is_current);
        let task = state.check_out(key);
        if task.is_some() {
            self.unwatch(&mut state.slots[key]);
            state.slots.remove(key);
        } else if let Some(slot) = state.slots.get_mut(key) {
            slot.cancelled = true;
            while !on_service_thread && state.slots.contains(key) {
                state = self.slot_removed.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
        let last = state.slots.is_empty() && !on_service_thread;
        state.ended |= last;
        let thread = state.thread.take_if(|_| last);
        drop(state);
        if let Some(thread) = thread {
            self.signal.raise();
            thread.join();
        }
        drop(task);
    }
}

impl State {
    /// Ends the wait of a task that is not running, and takes it from its slot.
    fn check_out(&mut self, key: Key) -> Option<Box<dyn Task>> {
        let slot = self.slots.get_mut(key)?;
        let task = slot.task.take()?;
        slot.due = false;
        self.timers.cancel(key);
        Some(task)
    }

    /// Lists a task for the next batch. False if it is gone or already listed.
    fn make_due(&mut self, key: Key) -> bool {
        let Some(slot) = self.slots.get_mut(key).filter(|slot| !slot.due) else { return false };
        slot.due = true;
        self.due.push(key);
        true
    }
}

fn contain_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let report = |payload: Box<dyn Any + Send>| {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let text = formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        log_error!("a background task panicked and was removed: {text}");
    };
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(report).ok()
}

fn warn_of_polling(error: &Error) {
    let text = format!("{error}; the service thread polls every {POLL_INTERVAL:?} instead");
    logging::write_once(Level::Warn, module_path!(), error.message(), &text);
}
