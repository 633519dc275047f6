//! Waiting for an operation, in a blocking call or a future: spin, then yield, then sleep.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Shared;
use super::cell::Guard;
use super::sleepers::{Sleeper, WakeupTask};
use crate::engine::{ConnectionId, OperationId, owner, progress};
use crate::mode::Mode;
use crate::raw::{Options, Posted, Summary, Token};
use crate::{Error, Result};

/// The rounds of progress between two readings of the clock.
const ROUNDS: u32 = 64;
/// After this much idle time a wait yields, since the peer may need this CPU.
const SPIN_TIME: Duration = Duration::from_micros(20);
/// After this much idle time a wait sleeps, since a wake-up's few microseconds no longer matter.
const YIELD_TIME: Duration = Duration::from_millis(1);

impl<M: Mode> Shared<M> {
    /// Progresses until the operation ends or the deadline passes. In a handler it returns at once.
    pub(crate) fn wait(&self, op: OperationId, deadline: Option<Instant>) {
        let must_wait = || {
            self.peek().is_ok_and(|engine| {
                !owner::has_ended(&engine, op) && !progress::is_running(&engine)
            })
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
                self.sleep(op, left);
            } else if idle >= SPIN_TIME {
                thread::yield_now();
            }
        }
    }

    fn sleep(&self, op: OperationId, limit: Duration) {
        if !M::IS_SHARED {
            return self
                .engine()
                .into_iter()
                .for_each(|mut engine| progress::sleep(&mut engine, limit));
        }
        // Park without the lock, since another thread's progress may complete the operation.
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        if self.peek().is_ok_and(|mut engine| self.register_sleeper(&mut engine, op, &waker)) {
            thread::park_timeout(limit);
            self.cell.sleepers.remove(Sleeper::Owner(op));
        }
    }

    /// Polls an operation's future. If the operation stays pending, `waker` will be woken.
    pub(crate) fn poll(&self, op: OperationId, waker: &Waker) {
        let Ok(_lock) = self.cell.lock() else { return };
        if !self.is_driven.get() && self.progress() > 0 {
            self.idle_since.set(None);
        }
        let will_wake = self.peek().is_ok_and(|mut engine| {
            if owner::has_ended(&engine, op) {
                return true;
            }
            if self.is_driven.get() {
                owner::wake_at_end(&mut engine, op, waker);
                return true;
            }
            let idle_since = self.idle_since.get().unwrap_or_else(Instant::now);
            self.idle_since.set(Some(idle_since));
            idle_since.elapsed() >= YIELD_TIME && self.register_sleeper(&mut engine, op, waker)
        });
        if !will_wake {
            waker.wake_by_ref();
        }
    }

    /// Registers `waker` to be woken when `op` may have advanced. `false` forbids sleeping.
    fn register_sleeper(
        &self,
        engine: &mut Guard<'_, M::Lock>,
        op: OperationId,
        waker: &Waker,
    ) -> bool {
        if self.wakeup_task.get().is_none()
            && let Ok(wakeup_task) = WakeupTask::spawn(engine, &self.cell.sleepers)
        {
            self.wakeup_task.get_or_init(|| wakeup_task);
        }
        let Some(wakeup_task) = self.wakeup_task.get() else { return false };
        let is_armed =
            !owner::has_ended(engine, op) && engine.arm_for(Sleeper::Owner(op), waker) == Ok(true);
        if is_armed {
            wakeup_task.watch();
        }
        is_armed
    }

    /// Waits until the connection is up or has failed, and borrows the engine. This needs no
    /// progress, since the service thread finishes wire-up or times it out.
    pub(crate) fn wired_up(&self, id: ConnectionId) -> Result<Guard<'_, M::Lock>> {
        loop {
            let mut engine = self.engine()?;
            let Some(mailbox) = engine.awaited_mailbox(id) else {
                return engine.status(id).map(|()| engine);
            };
            drop(engine);
            // Another thread may take the event first. Whatever ends the wait, the loop checks again.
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
        if progress::is_running(&*self.peek()?) {
            return Err(Error::Reentered);
        }
        match post(Options::new().write_through())? {
            Posted::Done(summary) => Ok(summary),
            Posted::Pending(Token(op)) => self.block_on(op, deadline),
        }
    }

    fn block_on(&self, op: OperationId, deadline: Option<Instant>) -> Result<Summary> {
        let _guard = ForceOnUnwind(self, op);
        self.wait(op, deadline);
        if let Some(result) = owner::collect(&mut *self.peek()?, op) {
            return result;
        }
        owner::cancel(&mut *self.engine()?, op);
        self.wait(op, None);
        match owner::collect(&mut *self.peek()?, op) {
            Some(Err(Error::Cancelled)) | None => Err(Error::DeadlinePassed),
            Some(result) => result,
        }
    }
}

/// Ends an operation by force if a handler's panic unwinds past the owner of its buffer.
struct ForceOnUnwind<'a, M: Mode>(&'a Shared<M>, OperationId);

impl<M: Mode> Drop for ForceOnUnwind<'_, M> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.engine().into_iter().for_each(|mut engine| owner::force(&mut engine, self.1));
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
