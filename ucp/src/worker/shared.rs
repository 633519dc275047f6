//! What a worker's handles share, and the round of progress in which the program's code is called.

use std::any::Any;
use std::cell::{Cell, OnceCell};
use std::ops::ControlFlow::{Break, Continue};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Instant;

use super::cell::{EngineCell, Guard};
use super::handlers::{Change, Handlers};
use super::serialized::Lot;
use super::sleepers::Watchman;
use crate::Result;
use crate::engine::{Delivery, Engine, Upcall};
use crate::mode::{Mode, Multi};

type Panic = Option<Box<dyn Any + Send>>;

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
            lot: OnceCell::new(),
        }))
    }

    #[inline(always)]
    pub(crate) fn engine(&self) -> Result<Guard<'_, M::Lock>> {
        self.cell.borrow()
    }

    /// The engine, for a call that only looks, or that collects a result. It wakes no sleeper.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Result<Guard<'_, M::Lock>> {
        self.cell.borrow_quietly()
    }

    #[inline(always)]
    pub(crate) fn progress(&self) -> usize {
        let Ok(mut engine) = self.peek() else { return 0 };
        if engine.may_have_sleepers() {
            return self.progress_among_sleepers(engine);
        }
        if engine.begin_round() { self.run_round(engine) } else { 0 }
    }

    /// Polling undoes the arming. Unless there is news, it is done again and the sleepers sleep on:
    /// otherwise two of them would keep each other awake.
    #[cold]
    fn progress_among_sleepers(&self, mut engine: Guard<'_, M::Lock>) -> usize {
        let is_busy = engine.begin_round();
        if is_busy || self.cell.sleepers.is_empty() || engine.arm() != Ok(true) {
            engine.wake_sleepers();
        }
        if is_busy { self.run_round(engine) } else { 0 }
    }

    /// A round always runs to its end, so that a handler's panic loses no other message.
    #[inline(never)]
    fn run_round(&self, mut engine: Guard<'_, M::Lock>) -> usize {
        let mut panic = None;
        let count = loop {
            while let Some(delivery) = engine.next_short_delivery() {
                outside::<M>(&mut engine, &mut panic, || self.deliver(delivery));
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
        drop(engine);
        panic.map_or(count, |panic| self.pass_on(panic))
    }

    #[inline(never)]
    fn end_round(engine: &mut Guard<'_, M::Lock>, panic: &mut Panic) -> usize {
        let count = engine.end_round();
        while let Some(upcall) = engine.next_upcall() {
            outside::<M>(engine, panic, || run(upcall));
        }
        engine.leave_round();
        count
    }

    #[cold]
    fn pass_on(&self, panic: Box<dyn Any + Send>) -> ! {
        if let Ok(_lock) = self.cell.lock() {
            self.handlers.apply_changes();
        }
        resume_unwind(panic)
    }

    #[inline(always)]
    fn deliver(&self, delivery: Delivery) {
        match delivery {
            Delivery::Message(arrival) => self.handlers.on_message(self, &arrival),
            Delivery::Notice(connection, value) => self.handlers.on_notice(self, connection, value),
            Delivery::Received(callback, summary) => run(Upcall::Callback(callback, Ok(summary))),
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
fn outside<M: Mode>(engine: &mut Guard<'_, M::Lock>, first: &mut Panic, code: impl FnOnce()) {
    if let Err(panic) = engine.suspend(|| catch_unwind(AssertUnwindSafe(code))) {
        first.get_or_insert(panic);
    }
}

#[inline(always)]
fn run(upcall: Upcall) {
    match upcall {
        // SAFETY: Whoever posted the operation vouched for its callback.
        Upcall::Callback(callback, result) => unsafe {
            (callback.function)(callback.context, result)
        },
        Upcall::Wake(waker) => waker.wake(),
        Upcall::Failure(handler, error) => handler(error),
        Upcall::Drop(value) => drop(value),
    }
}
