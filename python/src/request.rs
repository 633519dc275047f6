//! Waiting for an operation, from any number of threads and event loops.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{hint, mem};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use ucs::fork::Process;

use crate::background::Progress;
use crate::error::Result;
use crate::mailbox::Mailbox;
use crate::operation::{Operation, Value};
use crate::{gil, handle};

/// How long one step of a wait spins. An event loop runs its other tasks between two steps.
const STEP: Duration = Duration::from_micros(20);
/// How long a wait goes on taking steps after the worker's last work.
const SPIN_TIME: Duration = Duration::from_micros(200);
/// How often a blocking wait lets Python run its signal handlers.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

#[pyclass(frozen)]
pub struct Request {
    process: Process,
    state: Mutex<State>,
    waiters: Arc<Waiters>,
    progress: Option<Arc<Progress>>,
    /// When a wait last found work.
    busy_at: Mutex<Instant>,
    result: PyOnceLock<Result<Py<PyAny>>>,
}

enum State {
    Pending(Box<dyn Operation>),
    Ended(Result<Value>),
    Converted,
}

/// The waker of an operation, which wakes everyone who sleeps on its request.
struct Waiters {
    has_news: AtomicBool,
    sleepers: Mutex<Vec<Waker>>,
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.has_news.store(true, Ordering::Release);
        let sleepers = mem::take(&mut *self.sleepers.lock());
        sleepers.into_iter().for_each(Waker::wake);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pymethods]
impl Request {
    /// Whether it has ended. This does not progress.
    fn test(&self, py: Python<'_>) -> Result<bool> {
        self.without_gil(py, || self.poll())
    }

    /// Spins for a moment, and says whether it has ended. `None` asks for another step.
    fn step(&self, py: Python<'_>) -> Result<Option<bool>> {
        self.without_gil(py, || self.spin())
    }

    /// Says whether it has ended. If not, `token` comes to `mailbox` when that may have changed.
    fn watch(&self, py: Python<'_>, mailbox: &Mailbox, token: u64) -> Result<bool> {
        self.without_gil(py, || self.prepare_sleep(&mailbox.waker(token)))
    }

    /// Blocks for up to `seconds`, and says whether it has ended.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let (start, mut waker) = (Instant::now(), None);
        let limit = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        loop {
            let until = Instant::now() + limit.saturating_sub(start.elapsed()).min(SIGNAL_PERIOD);
            if self.without_gil(py, || self.block(until, &mut waker))? {
                return Ok(true);
            }
            py.check_signals()?;
            if start.elapsed() >= limit {
                return Ok(false);
            }
        }
    }

    fn cancel(&self, py: Python<'_>, has_timed_out: bool) -> Result<()> {
        let error = if has_timed_out { ucp::Error::DeadlinePassed } else { ucp::Error::Cancelled };
        self.without_gil(py, || {
            let mut state = self.state.lock();
            if let State::Pending(operation) = &mut *state {
                *state = State::Ended(operation.cancel().unwrap_or(Err(error.into())));
                self.wake_others();
            }
        })
    }

    /// The result of a request that has ended.
    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let result = self.result.get_or_try_init(py, || {
            let state = mem::replace(&mut *self.state.lock(), State::Converted);
            match state {
                State::Ended(Ok(value)) => value(py).map(Ok),
                State::Ended(Err(error)) => Ok(Err(error)),
                _ => Ok(Err(ucp::Error::Closed.into())),
            }
        })?;
        Ok(result.as_ref().map_err(Clone::clone)?.clone_ref(py))
    }
}

impl Request {
    /// A request whose waiters make `progress`, unless only a background thread can.
    pub fn new(operation: impl Operation + 'static, progress: Option<&Arc<Progress>>) -> Self {
        Self {
            process: Process::current(),
            state: Mutex::new(State::Pending(Box::new(operation))),
            waiters: Arc::new(Waiters { has_news: true.into(), sleepers: Mutex::default() }),
            progress: progress.cloned(),
            busy_at: Mutex::new(Instant::now()),
            result: PyOnceLock::new(),
        }
    }

    fn without_gil<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> T + Send) -> Result<T> {
        self.process.is_current().then_some(()).ok_or(ucp::Error::Forked)?;
        Ok(gil::without(py, work))
    }

    fn poll(&self) -> bool {
        let mut state = self.state.lock();
        let State::Pending(operation) = &mut *state else { return true };
        if !self.waiters.has_news.swap(false, Ordering::Acquire) {
            return false;
        }
        let waker = Waker::from(Arc::clone(&self.waiters));
        let Poll::Ready(outcome) = operation.poll(&mut Context::from_waker(&waker)) else {
            return false;
        };
        *state = State::Ended(outcome);
        self.wake_others();
        true
    }

    fn wake_others(&self) {
        Arc::clone(&self.waiters).wake();
    }

    fn spin(&self) -> Option<bool> {
        let Some(progress) = &self.progress else { return Some(self.poll()) };
        let start = Instant::now();
        while !self.poll() {
            let (was_busy, now) = (progress.step(), Instant::now());
            if was_busy {
                *self.busy_at.lock() = now;
            }
            if now - start >= STEP {
                if self.poll() {
                    break;
                }
                return (now - *self.busy_at.lock() >= SPIN_TIME).then_some(false);
            }
            hint::spin_loop();
        }
        Some(true)
    }

    /// Says whether it has ended, and otherwise has `waker` woken at its next change.
    fn prepare_sleep(&self, waker: &Waker) -> bool {
        let mut sleepers = self.waiters.sleepers.lock();
        if !sleepers.iter().any(|it| it.will_wake(waker)) {
            sleepers.push(waker.clone());
        }
        drop(sleepers);
        let has_ended = self.poll();
        self.progress.iter().filter(|_| !has_ended).for_each(|progress| progress.hand_over());
        has_ended
    }

    fn block(&self, until: Instant, waker: &mut Option<Waker>) -> bool {
        loop {
            match self.spin() {
                Some(true) => return true,
                Some(false) => {
                    let waker =
                        waker.get_or_insert_with(|| Arc::new(Unpark(thread::current())).into());
                    if self.prepare_sleep(waker) {
                        return true;
                    }
                    thread::park_timeout(until.saturating_duration_since(Instant::now()));
                }
                // The peer may need this processor.
                None => thread::yield_now(),
            }
            if Instant::now() >= until {
                return self.poll();
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        match mem::replace(self.state.get_mut(), State::Converted) {
            State::Converted => {}
            state => handle::discard(self.process, state),
        }
    }
}
