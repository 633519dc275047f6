//! Waiting for an operation, in a blocking call or a future: spin, then yield, then sleep.

use std::mem;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Shared;
use super::cell::Guard;
use super::sleepers::{Sleeper, WakeupTask};
use crate::engine::proto::rma::{self, Wait};
use crate::engine::{ConnectionId, Engine, OperationId, owner, progress};
use crate::mode::Mode;
use crate::raw::{Options, Posted, Sink, Summary, Token};
use crate::{Error, Result};

/// The rounds of progress between two readings of the clock.
const ROUNDS: u32 = 64;
/// After this much idle time a wait yields, since the peer may need this CPU.
pub(super) const SPIN_TIME: Duration = Duration::from_micros(20);
/// After this much idle time a wait sleeps, since a wake-up's few microseconds no longer matter.
const YIELD_TIME: Duration = Duration::from_millis(1);

/// How often a call that is past its deadline tries to take its buffer back.
const WITHDRAWAL_PERIOD: Duration = Duration::from_millis(20);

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
        let waker = unparker();
        if self
            .peek()
            .is_ok_and(|mut engine| self.register_sleeper(&mut engine, Sleeper::Owner(op), &waker))
        {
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
            idle_since.elapsed() >= YIELD_TIME
                && self.register_sleeper(&mut engine, Sleeper::Owner(op), waker)
        });
        if !will_wake {
            waker.wake_by_ref();
        }
    }

    /// Registers `waker` to be woken when the engine may have work. `false` forbids sleeping.
    pub(super) fn register_sleeper(
        &self,
        engine: &mut Guard<'_, M::Lock>,
        sleeper: Sleeper,
        waker: &Waker,
    ) -> bool {
        if self.wakeup_task.get().is_none()
            && let Ok(wakeup_task) = WakeupTask::spawn(engine, &self.cell.sleepers)
        {
            self.wakeup_task.get_or_init(|| wakeup_task);
        }
        let Some(wakeup_task) = self.wakeup_task.get() else { return false };
        let has_ended = matches!(sleeper, Sleeper::Owner(op) if owner::has_ended(engine, op));
        let is_armed = !has_ended && engine.arm_for(sleeper, waker) == Ok(true);
        if is_armed {
            wakeup_task.watch();
        }
        is_armed
    }

    /// Whether other work may be waiting for this thread: the caller is a handler, or a task beside a driver.
    pub(crate) fn must_not_block(&self) -> Result<bool> {
        self.peek().map(|engine| self.is_driven.get() || progress::is_running(&engine))
    }

    /// Waits until the connection is up or has failed, and borrows the engine. This needs no
    /// progress, since the service thread finishes wire-up or times it out.
    pub(crate) fn wired_up(&self, id: ConnectionId) -> Result<Guard<'_, M::Lock>> {
        if self.must_not_block()? {
            let mut engine = self.engine()?;
            rma::await_briefly(&mut engine, id, Wait::Connection);
            return match engine.awaited_mailbox(id) {
                Some(_) => Err(ucs::error!(
                    Busy,
                    "the endpoint is still connecting; await `connected` first"
                )
                .into()),
                None => engine.status(id).map(|()| engine),
            };
        }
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
        self.block_with(deadline, post, |engine, op| {
            owner::withdraw_buffer(engine, op).then_some(Error::DeadlinePassed)
        })
    }

    /// Blocks on a send or a put of `bytes`. With a deadline those are lent only to a transport's own put,
    /// which needs nothing of the peer's process.
    #[inline]
    pub(crate) fn block_sending(
        &self,
        bytes: &[u8],
        deadline: Option<Instant>,
        post: impl FnOnce(Options) -> Result<Posted>,
    ) -> Result<()> {
        let _guard = deadline.map(|_| Withdrawable::new(self, bytes));
        self.block_with(deadline, post, |engine, op| {
            owner::withdraw_source(engine, op).then_some(Error::StillSending)
        })
        .map(drop)
    }

    /// Blocks on an operation on a copy of `bytes`, and returns the copy. Past the deadline the operation
    /// keeps it, and the call fails with `late`.
    #[inline(never)]
    pub(crate) fn block_on_copy(
        &self,
        bytes: &[u8],
        (deadline, late): (Option<Instant>, Error),
        post: impl FnOnce(*mut [u8], Options) -> Result<Posted>,
    ) -> Result<Vec<u8>> {
        let mut copy = ucs::mpool::allocate(bytes.len())?;
        copy.extend_from_slice(bytes);
        let span = &raw mut copy[..];
        let withdraw = |engine: &mut Engine, op| {
            owner::detach(engine, op, Some(Box::new(mem::take(&mut copy))));
            Some(late.clone())
        };
        self.block_with(deadline, |options| post(span, options), withdraw)?;
        Ok(copy)
    }

    /// Past the deadline, `withdraw` tries to take the buffer back, and gives the call's error if it has.
    #[inline]
    fn block_with(
        &self,
        deadline: Option<Instant>,
        post: impl FnOnce(Options) -> Result<Posted>,
        mut withdraw: impl FnMut(&mut Engine, OperationId) -> Option<Error>,
    ) -> Result<Summary> {
        if progress::is_running(&*self.peek()?) {
            return Err(Error::Reentered);
        }
        match post(Options::new().write_through())? {
            Posted::Done(summary) => Ok(summary),
            Posted::Pending(Token(op)) => self.block_on(op, deadline, &mut withdraw),
        }
    }

    /// Blocks on an operation that fills `buffer`. With a deadline, no peer is given that to write.
    #[inline]
    pub(crate) fn block_filling(
        &self,
        buffer: &mut [u8],
        deadline: Option<Instant>,
        post: impl FnOnce(Sink, Options) -> Result<Posted>,
    ) -> Result<Summary> {
        let buffer = &raw mut *buffer;
        let _guard = deadline.map(|_| Withdrawable::new(self, buffer));
        self.block(deadline, |options| post(buffer.into(), options))
    }

    fn block_on(
        &self,
        op: OperationId,
        deadline: Option<Instant>,
        withdraw: &mut dyn FnMut(&mut Engine, OperationId) -> Option<Error>,
    ) -> Result<Summary> {
        let _guard = ForceOnUnwind(self, op);
        self.wait(op, deadline);
        if let Some(result) = owner::collect(&mut *self.peek()?, op) {
            return result;
        }
        owner::cancel_unseen(&mut *self.engine()?, op);
        while let mut engine = self.engine()?
            && !owner::has_ended(&engine, op)
        {
            withdraw(&mut engine, op).map_or(Ok(()), Err)?;
            drop(engine);
            self.wait(op, Some(Instant::now() + WITHDRAWAL_PERIOD));
        }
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

/// Marks a buffer as one that no peer may be given, for as long as this lives.
struct Withdrawable<'a, M: Mode>(&'a Shared<M>, *const [u8]);

impl<'a, M: Mode> Withdrawable<'a, M> {
    fn new(shared: &'a Shared<M>, buffer: *const [u8]) -> Self {
        shared
            .peek()
            .into_iter()
            .for_each(|mut engine| owner::set_withdrawable(&mut engine, buffer, true));
        Self(shared, buffer)
    }
}

impl<M: Mode> Drop for Withdrawable<'_, M> {
    fn drop(&mut self) {
        self.0
            .peek()
            .into_iter()
            .for_each(|mut engine| owner::set_withdrawable(&mut engine, self.1, false));
    }
}

/// A waker that unparks this thread.
pub(super) fn unparker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
