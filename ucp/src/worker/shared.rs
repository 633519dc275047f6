//! The state that a worker's handles share, and the progress loop that runs callbacks.

use std::any::Any;
use std::cell::{Cell, OnceCell};
use std::hint::cold_path;
use std::ops::ControlFlow::{Break, Continue};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::cell::{EngineCell, Guard};
use super::handlers::{Change, Handlers};
use super::serialized::DropQueue;
use super::sleepers::WakeupTask;
use crate::Result;
use crate::engine::operation::{Delivery, Upcall};
use crate::engine::proto::eager;
use crate::engine::proto::tag::{self, RingStatus};
use crate::engine::{Engine, OperationId, owner, progress};
use crate::mode::{Mode, Multi};

pub(super) type Panic = Option<Box<dyn Any + Send>>;

pub(crate) struct Shared<M: Mode>(M::Pointer<State<M>>);

/// The state of a worker. The cell's lock guards every field that is not atomic.
pub(crate) struct State<M: Mode> {
    pub(super) cell: EngineCell<M::Lock>,
    pub(super) handlers: Handlers<M>,
    pub(super) wakeup_task: OnceCell<WakeupTask>,
    /// Whether a task progresses the worker, so that futures need not.
    pub(super) is_driven: Cell<bool>,
    /// When the futures that progress the worker last began to find no work.
    pub(super) idle_since: Cell<Option<Instant>>,
    /// Whether any thread has used a multi-threaded worker since the program last armed it. The
    /// thread that is about to sleep may have missed that.
    pub(super) has_news: Cell<bool>,
    /// Whether a multi-threaded worker has progressed since its background thread last looked.
    pub(super) has_progressed: AtomicBool,
    pub(super) drop_queue: OnceCell<Arc<DropQueue>>,
}

// SAFETY: The count is atomic, and the state is used only under the lock. What the program gives
// it to keep is `Send`, or comes through the unsafe functions of `raw`.
unsafe impl Send for Shared<Multi> {}
// SAFETY: Every use of the state takes the lock.
unsafe impl Sync for Shared<Multi> {}

pub(super) struct WeakShared(Weak<State<Multi>>);

// SAFETY: All that this can give is a `Shared<Multi>`, which may go to any thread.
unsafe impl Send for WeakShared {}

impl WeakShared {
    pub(super) fn upgrade(&self) -> Option<Shared<Multi>> {
        self.0.upgrade().map(Shared)
    }
}

impl Shared<Multi> {
    pub(super) fn downgrade(&self) -> WeakShared {
        WeakShared(Arc::downgrade(&self.0))
    }
}

impl<M: Mode> Shared<M> {
    pub(super) fn new(engine: Engine) -> Self {
        Self(M::Pointer::from(State {
            cell: EngineCell::new(engine),
            handlers: Handlers::default(),
            wakeup_task: OnceCell::new(),
            is_driven: Cell::new(false),
            idle_since: Cell::new(None),
            has_news: Cell::new(false),
            has_progressed: AtomicBool::new(false),
            drop_queue: OnceCell::new(),
        }))
    }

    #[inline(always)]
    pub(crate) fn engine(&self) -> Result<Guard<'_, M::Lock>> {
        let engine = self.cell.borrow()?;
        if M::IS_SHARED {
            self.has_news.set(true);
        }
        Ok(engine)
    }

    /// Borrows the engine if it is free and no sleeper has to be woken.
    #[inline(always)]
    pub(crate) fn try_engine(&self) -> Option<Guard<'_, M::Lock>> {
        let engine = self.cell.try_borrow()?;
        if M::IS_SHARED {
            self.has_news.set(true);
        }
        Some(engine)
    }

    /// Borrows the engine without waking sleepers, for a call that only reads or collects a result.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Result<Guard<'_, M::Lock>> {
        self.cell.borrow_quietly()
    }

    #[inline(always)]
    pub(crate) fn try_complete(&self, op: OperationId) -> RingStatus {
        // Only a receive in the ring is worth taking the lock for.
        match (!M::IS_SHARED || tag::is_in_ring(op)).then(|| self.cell.try_borrow()).flatten() {
            Some(mut engine) => tag::try_complete(&mut engine, op),
            None => RingStatus::Unknown,
        }
    }

    #[inline(always)]
    pub(crate) fn progress(&self) -> usize {
        if M::IS_SHARED {
            self.has_progressed.store(true, Ordering::Relaxed);
        }
        let Some(mut engine) = self.cell.try_borrow() else {
            return self.progress_among_sleepers();
        };
        if progress::begin(&mut engine) { self.run_round(engine) } else { 0 }
    }

    /// Progresses where no caller could take a handler's panic, and says whether anything happened.
    pub(super) fn progress_past_panics(&self) -> bool {
        let mut is_busy = true;
        if !ucs::catch_panic(|| is_busy = self.progress() > 0) {
            ucs::log_error!("a handler has panicked; its worker goes on");
        }
        is_busy
    }

    pub(crate) fn run_upcalls(&self) {
        let Ok(mut engine) = self.engine() else { return };
        if progress::begin_without_polling(&mut engine) {
            let mut panic = None;
            Self::end_round(&mut engine, &mut panic);
            drop(engine);
            if let Some(panic) = panic {
                self.resume_panic(panic)
            }
        }
    }

    /// Progresses a worker that has sleepers. Polling disarms the engine, so an idle poll arms it
    /// again and wakes nobody. Otherwise two sleepers would keep waking each other.
    #[cold]
    fn progress_among_sleepers(&self) -> usize {
        let Ok(mut engine) = self.peek() else { return 0 };
        let _lock = self.cell.lock();
        let count = if progress::begin(&mut engine) {
            self.run_round(engine)
        } else {
            drop(engine);
            0
        };
        if let Ok(mut engine) = self.peek()
            && !progress::is_running(&engine)
            && (count > 0
                || self.cell.sleepers.is_empty()
                || progress::arm(&mut engine) != Ok(true))
        {
            engine.wake_sleepers();
        }
        count
    }

    /// Delivers short messages, which is all that most rounds need. `finish_round` does the rest.
    #[inline(always)]
    fn run_round(&self, mut engine: Guard<'_, M::Lock>) -> usize {
        while let Some(delivery) = progress::next_short_delivery(&mut engine) {
            let panic = engine.suspend(
                #[inline(always)]
                || self.deliver(delivery),
            );
            if panic.is_some() || engine.is_forked() {
                cold_path();
                return self.finish_round(engine, panic);
            }
        }
        let Some(count) = progress::try_leave(&mut engine) else {
            cold_path();
            return self.finish_round(engine, None);
        };
        if M::IS_SHARED && count > 0 {
            self.has_news.set(true);
        }
        count
    }

    /// Runs the round to its end even after a handler's panic, so that no other message is lost. A
    /// child that a handler has forked stops at once, since the rings belong to its parent.
    #[inline(never)]
    fn finish_round(&self, mut engine: Guard<'_, M::Lock>, mut panic: Panic) -> usize {
        let count = loop {
            if engine.is_forked() {
                break 0;
            }
            if let Some(delivery) = progress::next_short_delivery(&mut engine) {
                run_outside::<M>(&mut engine, &mut panic, || self.deliver(delivery));
                continue;
            }
            if let Some(count) = progress::try_leave(&mut engine) {
                break count;
            }
            match progress::advance(&mut engine) {
                Continue(None) => {}
                Continue(Some(delivery)) => {
                    run_outside::<M>(&mut engine, &mut panic, || self.deliver(delivery));
                    eager::end_delivery(&mut engine);
                }
                Break(()) => break Self::end_round(&mut engine, &mut panic),
            }
        };
        if M::IS_SHARED && count > 0 {
            self.has_news.set(true);
        }
        drop(engine);
        panic.map_or(count, |panic| self.resume_panic(panic))
    }

    #[inline(never)]
    fn end_round(engine: &mut Guard<'_, M::Lock>, panic: &mut Panic) -> usize {
        let count = progress::dispatch(engine);
        while let Some(upcall) = progress::next_upcall(engine) {
            run_outside::<M>(engine, panic, || caught(|| run(upcall)));
            if engine.is_forked() {
                return count;
            }
        }
        progress::leave(engine);
        count
    }

    #[cold]
    fn resume_panic(&self, panic: Box<dyn Any + Send>) -> ! {
        // Borrowing the engine wakes any sleepers.
        drop(self.engine());
        resume_unwind(panic)
    }

    #[inline(always)]
    fn deliver(&self, delivery: Delivery) -> Panic {
        match delivery {
            Delivery::Message(arrival) => self.handlers.on_message(self, &arrival),
            Delivery::Notice(from, value, length) => {
                self.handlers.on_notice(self, from, value, length)
            }
            Delivery::Received(callback, summary) => {
                caught(|| run(Upcall::Callback(callback, Ok(summary))))
            }
        }
    }

    pub(crate) fn change_handlers(&self, change: Change<M>) -> Result<()> {
        let _lock = self.cell.lock()?;
        self.handlers.change(change);
        Ok(())
    }

    pub(super) fn shut_down(&self) {
        if self.engine().map(|mut engine| owner::shut_down(&mut engine)).is_ok() {
            self.progress();
        }
        // The handlers may own endpoints, which refer to this state. A forked child leaks them with the engine.
        let _ = self.change_handlers(Change::Clear);
    }
}

impl<M: Mode> Clone for Shared<M> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Mode> Deref for Shared<M> {
    type Target = State<M>;

    #[inline(always)]
    fn deref(&self) -> &State<M> {
        &self.0
    }
}

/// Releases the engine to run the program's code, and saves the first panic in `first`.
#[inline(always)]
fn run_outside<M: Mode>(
    engine: &mut Guard<'_, M::Lock>,
    first: &mut Panic,
    code: impl FnOnce() -> Panic,
) {
    if let Some(panic) = engine.suspend(code) {
        match first {
            None => *first = Some(panic),
            // Dropping a payload may panic too, and the round must end to purge connections.
            Some(_) => _ = engine.suspend(|| ucs::catch_panic(|| drop(panic))),
        }
    }
}

/// Catches a panic. The compiler inlines this only if the closure is small, so pass it one call.
#[inline(always)]
pub(super) fn caught(code: impl FnOnce()) -> Panic {
    catch_unwind(AssertUnwindSafe(code)).err()
}

#[inline(always)]
fn run(upcall: Upcall) {
    match upcall {
        // SAFETY: Whoever posted the operation promised that its callback is safe to call.
        Upcall::Callback(callback, result) => unsafe {
            (callback.function)(callback.context, result)
        },
        Upcall::Wake(waker) => waker.wake(),
        Upcall::Call(handler) => handler(),
        Upcall::Failure(handler, error) => handler(error),
        Upcall::Drop(value) => drop(value),
    }
}
