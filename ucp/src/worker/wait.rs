//! Waiting for an operation, in a blocking call or a future: spin, then yield, then sleep.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucs::ptr_map::Key;

use super::Shared;
use super::cell::Guard;
use super::sleepers::{Sleeper, Watchman};
use crate::engine::ConnectionId;
use crate::mode::Mode;
use crate::raw::{Options, Posted, Summary, Token};
use crate::{Error, Result};

/// Rounds between two looks at the clock.
const ROUNDS: u32 = 64;
/// After this long with nothing to do, the peer may be waiting for our processor.
const SPIN_TIME: Duration = Duration::from_micros(20);
/// After this long, a wake-up's few microseconds no longer matter.
const YIELD_TIME: Duration = Duration::from_millis(1);

impl<M: Mode> Shared<M> {
    /// Progresses until the operation has ended or the deadline has passed. From a handler it
    /// returns at once.
    pub(crate) fn wait(&self, key: Key, deadline: Option<Instant>) {
        let must_wait = || {
            self.peek().is_ok_and(|engine| !engine.has_finished(key) && !engine.is_progressing())
        };
        let (mut rounds, mut idle_since) = (ROUNDS, None);
        loop {
            for _ in 0..rounds {
                if !must_wait() {
                    return;
                }
                if self.progress() > 0 {
                    idle_since = None;
                }
            }
            let now = Instant::now();
            let left =
                deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
            if left.is_zero() || !must_wait() {
                return;
            }
            let idle = now - *idle_since.get_or_insert(now);
            rounds = if idle < SPIN_TIME { ROUNDS } else { 1 };
            if idle >= YIELD_TIME {
                self.sleep(key, left);
            } else if idle >= SPIN_TIME {
                thread::yield_now();
            }
        }
    }

    fn sleep(&self, key: Key, limit: Duration) {
        if !M::IS_SHARED {
            return self.engine().into_iter().for_each(|mut engine| engine.sleep(limit));
        }
        // It must not hold the lock, and another thread may be the one to end its operation.
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        if self.peek().is_ok_and(|mut engine| self.doze(&mut engine, key, &waker)) {
            thread::park_timeout(limit);
            self.cell.sleepers.remove(Sleeper::Owner(key));
        }
    }

    /// One poll of the future for an operation. If that is still pending afterwards, `waker` will
    /// be woken.
    pub(crate) fn poll(&self, key: Key, waker: &Waker) {
        let Ok(_lock) = self.cell.lock() else { return };
        if !self.is_driven.get() && self.progress() > 0 {
            self.idle_since.set(None);
        }
        let will_wake = self.peek().is_ok_and(|mut engine| {
            if engine.has_finished(key) {
                return true;
            }
            if self.is_driven.get() {
                engine.wake_at_end(key, waker);
                return true;
            }
            let idle_since = self.idle_since.get().unwrap_or_else(Instant::now);
            self.idle_since.set(Some(idle_since));
            idle_since.elapsed() >= YIELD_TIME && self.doze(&mut engine, key, waker)
        });
        if !will_wake {
            waker.wake_by_ref();
        }
    }

    /// Has `waker` woken when a pending operation may have moved on, or says that it cannot.
    fn doze(&self, engine: &mut Guard<'_, M::Lock>, key: Key, waker: &Waker) -> bool {
        if self.watchman.get().is_none()
            && let Ok(watchman) = Watchman::hire(engine, &self.cell.sleepers)
        {
            self.watchman.get_or_init(|| watchman);
        }
        let Some(watchman) = self.watchman.get() else { return false };
        let is_armed =
            !engine.has_finished(key) && engine.arm_for(Sleeper::Owner(key), waker) == Ok(true);
        if is_armed {
            watchman.watch();
        }
        is_armed
    }

    /// The engine, once the connection has come up or failed. That needs no progress here, and the
    /// service thread ends it one way or the other within the time-out.
    pub(crate) fn wired_up(&self, id: ConnectionId) -> Result<Guard<'_, M::Lock>> {
        loop {
            let mut engine = self.engine()?;
            let Some(mailbox) = engine.awaited_mailbox(id) else {
                return engine.status(id).map(|()| engine);
            };
            drop(engine);
            // Another thread may take the letter first. Whatever ends the wait, the loop looks again.
            let limit = Timespec::try_from(YIELD_TIME).ok().filter(|_| M::IS_SHARED);
            let _ = poll(&mut [PollFd::new(&mailbox, PollFlags::IN)], limit.as_ref());
        }
    }

    /// Posts an operation on a borrowed buffer, and returns, or unwinds, only once it has ended.
    #[inline]
    pub(crate) fn block(
        &self,
        deadline: Option<Instant>,
        post: impl FnOnce(Options) -> Result<Posted>,
    ) -> Result<Summary> {
        if self.peek()?.is_progressing() {
            return Err(Error::Reentered);
        }
        match post(Options::new().write_through())? {
            Posted::Done(summary) => Ok(summary),
            Posted::Pending(Token(key)) => self.block_on(key, deadline),
        }
    }

    fn block_on(&self, key: Key, deadline: Option<Instant>) -> Result<Summary> {
        let _guard = Borrowed(self, key);
        self.wait(key, deadline);
        if let Some(result) = self.peek()?.collect(key) {
            return result;
        }
        self.engine()?.cancel(key);
        self.wait(key, None);
        match self.peek()?.collect(key) {
            Some(Err(Error::Cancelled)) | None => Err(Error::DeadlinePassed),
            Some(result) => result,
        }
    }
}

/// Ends an operation by force if a handler's panic unwinds past the owner of its buffer.
struct Borrowed<'a, M: Mode>(&'a Shared<M>, Key);

impl<M: Mode> Drop for Borrowed<'_, M> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.engine().into_iter().for_each(|mut engine| engine.force(self.1));
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
