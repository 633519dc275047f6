//! What a worker's handles share, and the round of progress in which the program's code is called.

use std::any::Any;
use std::cell::{Cell, OnceCell};
use std::hint::cold_path;
use std::ops::ControlFlow::{Break, Continue};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Instant;

use ucs::ptr_map::Key;

use super::cell::{EngineCell, Guard};
use super::handlers::{Change, Handlers};
use super::serialized::Lot;
use super::sleepers::Watchman;
use crate::Result;
use crate::engine::{Delivery, Engine, Glance, Upcall};
use crate::mode::{Mode, Multi};

pub(super) type Panic = Option<Box<dyn Any + Send>>;

/// A counted reference to a worker's state.
pub(crate) struct Shared<M: Mode>(M::Pointer<State<M>>);

/// All of it is guarded by the cell's lock.
pub(crate) struct State<M: Mode> {
    pub(super) cell: EngineCell<M::Lock>,
    pub(super) handlers: Handlers<M>,
    pub(super) watchman: OnceCell<Watchman>,
    /// Whether a task progresses the worker, so that futures need not.
    pub(super) is_driven: Cell<bool>,
    /// Since when the futures that progress it have found nothing to do.
    pub(super) idle_since: Cell<Option<Instant>>,
    /// For a shared worker: whether anything has happened since the program last armed it, which
    /// the thread that is about to sleep may not have seen.
    pub(super) has_news: Cell<bool>,
    pub(super) lot: OnceCell<Arc<Lot>>,
}

// SAFETY: The count is atomic, and the state is used only under the lock. What the program gives
// it to keep is `Send`, or comes through the unsafe functions of `raw`.
unsafe impl Send for Shared<Multi> {}
// SAFETY: As above.
unsafe impl Sync for Shared<Multi> {}

impl<M: Mode> Shared<M> {
    pub(super) fn new(engine: Engine) -> Self {
        Self(M::Pointer::from(State {
            cell: EngineCell::new(engine),
            handlers: Handlers::default(),
            watchman: OnceCell::new(),
            is_driven: Cell::new(false),
            idle_since: Cell::new(None),
            has_news: Cell::new(false),
            lot: OnceCell::new(),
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

    /// The engine, if having it takes no more than that.
    #[inline(always)]
    pub(crate) fn idle_engine(&self) -> Option<Guard<'_, M::Lock>> {
        let engine = self.cell.try_borrow()?;
        if M::IS_SHARED {
            self.has_news.set(true);
        }
        Some(engine)
    }

    /// The engine, for a call that only looks, or that collects a result. It wakes no sleeper.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Result<Guard<'_, M::Lock>> {
        self.cell.borrow_quietly()
    }

    #[inline(always)]
    pub(crate) fn glance(&self, key: Key) -> Glance {
        match self.cell.try_borrow() {
            Some(mut engine) => engine.glance(key),
            None => Glance::Unknown,
        }
    }

    #[inline(always)]
    pub(crate) fn progress(&self) -> usize {
        let Some(mut engine) = self.cell.try_borrow() else {
            return self.progress_among_sleepers();
        };
        if engine.begin_round() { self.run_round(engine) } else { 0 }
    }

    pub(crate) fn run_upcalls(&self) {
        let Ok(mut engine) = self.engine() else { return };
        if engine.begin_empty_round() {
            let mut panic = None;
            Self::end_round(&mut engine, &mut panic);
            drop(engine);
            if let Some(panic) = panic {
                self.pass_on(panic)
            }
        }
    }

    /// Polling undoes the arming. Unless there is news, it is done again and the sleepers sleep on:
    /// otherwise two of them would keep each other awake.
    #[cold]
    fn progress_among_sleepers(&self) -> usize {
        let Ok(mut engine) = self.peek() else { return 0 };
        let _lock = self.cell.lock();
        let count = if engine.begin_round() {
            self.run_round(engine)
        } else {
            drop(engine);
            0
        };
        if let Ok(mut engine) = self.peek()
            && !engine.is_progressing()
            && (count > 0 || self.cell.sleepers.is_empty() || engine.arm() != Ok(true))
        {
            engine.wake_sleepers();
        }
        count
    }

    /// Most rounds have only short messages, and end here.
    #[inline(always)]
    fn run_round(&self, mut engine: Guard<'_, M::Lock>) -> usize {
        while let Some(delivery) = engine.next_short_delivery() {
            let panic = engine.suspend(
                #[inline(always)]
                || self.deliver(delivery),
            );
            if panic.is_some() || engine.is_forked() {
                cold_path();
                return self.finish_round(engine, panic);
            }
        }
        let Some(count) = engine.try_leave_round() else {
            cold_path();
            return self.finish_round(engine, None);
        };
        if M::IS_SHARED && count > 0 {
            self.has_news.set(true);
        }
        count
    }

    /// A round always runs to its end, so that a handler's panic loses no other message. But a
    /// child that a handler has forked must leave the rest, and the rings, to its parent.
    #[inline(never)]
    fn finish_round(&self, mut engine: Guard<'_, M::Lock>, mut panic: Panic) -> usize {
        let count = loop {
            if engine.is_forked() {
                break 0;
            }
            if let Some(delivery) = engine.next_short_delivery() {
                outside::<M>(&mut engine, &mut panic, || self.deliver(delivery));
                continue;
            }
            if let Some(count) = engine.try_leave_round() {
                break count;
            }
            match engine.advance_round() {
                Continue(None) => {}
                Continue(Some(delivery)) => {
                    outside::<M>(&mut engine, &mut panic, || self.deliver(delivery));
                    engine.end_delivery();
                }
                Break(()) => break Self::end_round(&mut engine, &mut panic),
            }
        };
        if M::IS_SHARED && count > 0 {
            self.has_news.set(true);
        }
        drop(engine);
        panic.map_or(count, |panic| self.pass_on(panic))
    }

    #[inline(never)]
    fn end_round(engine: &mut Guard<'_, M::Lock>, panic: &mut Panic) -> usize {
        let count = engine.end_round();
        while let Some(upcall) = engine.next_upcall() {
            outside::<M>(engine, panic, || caught(|| run(upcall)));
            if engine.is_forked() {
                return count;
            }
        }
        engine.leave_round();
        count
    }

    #[cold]
    fn pass_on(&self, panic: Box<dyn Any + Send>) -> ! {
        // That wakes any sleepers.
        drop(self.engine());
        resume_unwind(panic)
    }

    #[inline(always)]
    fn deliver(&self, delivery: Delivery) -> Panic {
        match delivery {
            Delivery::Message(arrival) => self.handlers.on_message(self, &arrival),
            Delivery::Notice(from, value) => self.handlers.on_notice(self, from, value),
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
        if self.engine().map(|mut engine| engine.shut_down()).is_ok() {
            self.progress();
        }
        // They may hold endpoints, which hold this. A forked child leaks them with the engine.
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

/// Lets go of the engine to run the program's code, whose first panic is kept for later.
#[inline(always)]
fn outside<M: Mode>(
    engine: &mut Guard<'_, M::Lock>,
    first: &mut Panic,
    code: impl FnOnce() -> Panic,
) {
    if let Some(panic) = engine.suspend(code) {
        match first {
            None => *first = Some(panic),
            // Dropping a payload may panic too, and a round that never ended would reap nothing.
            Some(_) => _ = engine.suspend(|| ucs::contain(|| drop(panic))),
        }
    }
}

/// The compiler inlines this only around a small closure, so each holds just one call.
#[inline(always)]
pub(super) fn caught(code: impl FnOnce()) -> Panic {
    catch_unwind(AssertUnwindSafe(code)).err()
}

#[inline(always)]
fn run(upcall: Upcall) {
    match upcall {
        // SAFETY: Whoever posted the operation vouched for its callback.
        Upcall::Callback(callback, result) => unsafe {
            (callback.function)(callback.context, result)
        },
        Upcall::Wake(waker) => waker.wake(),
        Upcall::Call(handler) => handler(),
        Upcall::Failure(handler, error) => handler(error),
        Upcall::Drop(value) => drop(value),
    }
}
