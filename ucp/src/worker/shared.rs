//! What a worker's handles share, and the one place where the program's code is called.

use std::any::Any;
use std::cell::{RefCell, RefMut};
use std::collections::HashSet;
use std::mem::{self, ManuallyDrop};
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use ucs::fork::Process;
use ucs::log_warn;

use crate::engine::{Arrival, Delivery, Engine, Upcall};
use crate::{ActiveMessage, Error, Result};

type Handler = Box<dyn FnMut(ActiveMessage<'_>)>;
type Panic = Option<Box<dyn Any + Send>>;

pub(crate) struct Shared {
    process: Process,
    /// Leaked in a forked child, where closing anything could disturb the parent.
    engine: ManuallyDrop<RefCell<Engine>>,
    handlers: RefCell<Vec<Option<Handler>>>,
    /// Changes that a handler has asked for, to be made when it returns.
    changes: RefCell<Vec<Option<(u16, Handler)>>>,
    /// The ids without a handler that have been warned of.
    unhandled: RefCell<HashSet<u16>>,
}

impl Shared {
    pub(super) fn new(engine: Engine) -> Self {
        let engine = ManuallyDrop::new(RefCell::new(engine));
        Self {
            process: Process::current(),
            engine,
            handlers: RefCell::default(),
            changes: RefCell::default(),
            unhandled: RefCell::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn engine(&self) -> Result<RefMut<'_, Engine>> {
        if !self.process.is_current() {
            return Err(Error::Forked);
        }
        self.engine.try_borrow_mut().map_err(|_| Error::Reentered)
    }

    #[inline(always)]
    pub(crate) fn progress(self: &Rc<Self>) -> usize {
        let Ok(mut engine) = self.engine() else { return 0 };
        if engine.begin_round() { self.run_round(engine) } else { 0 }
    }

    /// A round always runs to its end, so that a handler's panic loses no other message.
    #[inline(never)]
    fn run_round<'a>(self: &'a Rc<Self>, mut engine: RefMut<'a, Engine>) -> usize {
        let mut panic = None;
        let count = loop {
            while let Some(delivery) = engine.next_short_delivery() {
                engine = self.outside(engine, &mut panic, || self.deliver(delivery));
            }
            if let Some(count) = engine.try_leave_round() {
                break count;
            }
            match engine.advance_round() {
                Continue(None) => {}
                Continue(Some(delivery)) => {
                    engine = self.outside(engine, &mut panic, || self.deliver(delivery));
                    engine.end_delivery();
                }
                Break(()) => break self.end_round(engine, &mut panic),
            }
        };
        panic.map_or(count, |panic| {
            self.apply_changes();
            resume_unwind(panic)
        })
    }

    #[inline(never)]
    fn end_round<'a>(&'a self, mut engine: RefMut<'a, Engine>, panic: &mut Panic) -> usize {
        let count = engine.end_round();
        while let Some(upcall) = engine.next_upcall() {
            engine = self.outside(engine, panic, || run(upcall));
        }
        engine.leave_round();
        count
    }

    /// Lets go of the engine to run the program's code, whose first panic is kept for later.
    #[inline(always)]
    fn outside<'a>(
        &'a self,
        engine: RefMut<'a, Engine>,
        first: &mut Panic,
        code: impl FnOnce(),
    ) -> RefMut<'a, Engine> {
        drop(engine);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(code)) {
            first.get_or_insert(panic);
        }
        self.engine.borrow_mut()
    }

    #[inline(always)]
    fn deliver(self: &Rc<Self>, delivery: Delivery) {
        match delivery {
            Delivery::Message(arrival) => self.handle(&arrival),
            Delivery::Received(callback, summary) => run(Upcall::Callback(callback, Ok(summary))),
        }
    }

    /// Sets a handler or, with `None`, removes them all. What they own may call back as it is dropped.
    pub(super) fn change_handlers(&self, change: Option<(u16, Handler)>) {
        let Ok(mut handlers) = self.handlers.try_borrow_mut() else {
            return self.changes.borrow_mut().push(change);
        };
        let _earlier = match change {
            Some((id, handler)) => {
                let (index, length) = (usize::from(id), handlers.len());
                handlers.resize_with(length.max(index + 1), || None);
                vec![handlers[index].replace(handler)]
            }
            None => mem::take(&mut *handlers),
        };
        drop(handlers);
    }

    pub(super) fn shut_down(self: &Rc<Self>) {
        if self.engine().map(|mut engine| engine.shut_down()).is_ok() {
            self.progress();
        }
        // They may hold endpoints, which hold this.
        self.change_handlers(None);
    }

    #[inline(always)]
    fn handle(self: &Rc<Self>, arrival: &Arrival) {
        // SAFETY: The round goes on only after this returns, and the handler cannot keep the message.
        let message = unsafe { ActiveMessage::new(self, arrival) };
        match self.handlers.borrow_mut().get_mut(usize::from(arrival.id)) {
            Some(Some(handler)) => handler(message),
            _ => self.warn_unhandled(arrival.id),
        }
        if !self.changes.borrow().is_empty() {
            self.apply_changes();
        }
    }

    #[cold]
    fn apply_changes(&self) {
        self.changes.take().into_iter().for_each(|change| self.change_handlers(change));
    }

    #[cold]
    fn warn_unhandled(&self, id: u16) {
        if self.unhandled.borrow_mut().insert(id) {
            log_warn!("dropping active messages with id {id}, which has no handler");
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: This is the last use.
            unsafe { ManuallyDrop::drop(&mut self.engine) }
        }
    }
}

#[inline(always)]
fn run(upcall: Upcall) {
    match upcall {
        // SAFETY: Whoever posted the operation vouched for its callback.
        Upcall::Callback(callback, result) => unsafe {
            (callback.function)(callback.context, result)
        },
        Upcall::Drop(buffer) => drop(buffer),
    }
}
