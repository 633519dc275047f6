//! The threads that serve peers while the program does something else. None of them takes the GIL.
#![forbid(unsafe_code)]

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime;
use tokio::task::LocalSet;
use ucp::mode::Multi;
use ucs::fork::PerProcess;

use crate::error::Result;

/// How long a worker's thread stays away after the program has progressed the worker itself.
const PAUSE: Duration = Duration::from_millis(1);

/// Runs the future that `start` makes on a new thread, which has a tokio runtime.
pub fn spawn<F: Future>(
    start: impl FnOnce() -> F + Send + 'static,
) -> Result<(Thread, runtime::Handle)> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let run = move || drop(LocalSet::new().block_on(&runtime, async { start().await }));
    Ok((thread::Builder::new().name("ucx-python".into()).spawn(run)?.thread().clone(), handle))
}

/// The runtime of this process's servers and clients.
pub fn shared_runtime() -> Result<runtime::Handle> {
    static RUNTIME: PerProcess<Mutex<Option<runtime::Handle>>> = PerProcess::new();
    match &mut *RUNTIME.get().lock() {
        Some(runtime) => Ok(runtime.clone()),
        none => Ok(none.insert(spawn(pending::<()>)?.1).clone()),
    }
}

/// The progress of a worker. A waiting caller makes it for a moment, which saves waking a thread for
/// each message. Otherwise the worker's thread does, until the worker is dropped.
pub struct Progress {
    worker: Weak<ucp::Worker<Multi>>,
    is_attended: Arc<AtomicBool>,
    thread: Thread,
}

impl Progress {
    pub fn start(worker: &Arc<ucp::Worker<Multi>>) -> Result<Self> {
        let (driver, is_attended) = (ucp::tokio::drive(worker)?, Arc::<AtomicBool>::default());
        let flag = Arc::clone(&is_attended);
        let (thread, _) = spawn(|| async move {
            let mut driver = pin!(driver);
            let driven = poll_fn(|context| {
                while flag.swap(false, Ordering::Relaxed) {
                    thread::park_timeout(PAUSE);
                }
                driver.as_mut().poll(context)
            });
            if let Err(error) = driven.await {
                ucs::log_error!("a worker no longer progresses in the background: {error}");
            }
        })?;
        Ok(Self { worker: Arc::downgrade(worker), is_attended, thread })
    }

    /// Progresses the worker on this thread, and says whether there was work.
    pub fn step(&self) -> bool {
        self.is_attended.store(true, Ordering::Relaxed);
        self.worker.upgrade().is_some_and(|worker| worker.progress() > 0)
    }

    /// Has the worker's thread take over at once, because the caller is about to sleep.
    pub fn hand_over(&self) {
        self.is_attended.store(false, Ordering::Relaxed);
        self.thread.unpark();
    }
}
