//! Exclusive access to the engine: a `RefCell` behind the mode's lock, which also knows whether
//! anyone is asleep on the engine.
//!
//! A sleeper has armed the engine, and any later change may undo that or end what it waits for. So
//! the next borrower wakes it. That costs the fast path nothing: the flag that says "asleep" is the
//! one that says "borrowed".

use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Waker;

use ucs::fork::Process;

use super::sleepers::{Sleeper, Sleepers};
use crate::engine::{Engine, progress};
use crate::mode::private::Lock;
use crate::{Error, Result};

pub(super) struct EngineCell<L> {
    process: Process,
    lock: L,
    state: Cell<State>,
    /// The engine is leaked in a forked child, where closing anything could disturb the parent.
    engine: UnsafeCell<ManuallyDrop<Engine>>,
    pub sleepers: Arc<Sleepers>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Armed,
    Borrowed,
}

impl<L: Lock> EngineCell<L> {
    pub(super) fn new(engine: Engine) -> Self {
        Self {
            process: Process::current(),
            lock: L::default(),
            state: Cell::new(State::Free),
            engine: UnsafeCell::new(ManuallyDrop::new(engine)),
            sleepers: Arc::default(),
        }
    }

    /// Takes the lock alone, which also guards the rest of what a worker's handles share.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<L::Guard<'_>> {
        if self.process.is_current() { Ok(self.lock.acquire()) } else { Err(Error::Forked) }
    }

    /// The engine, for a call that may change anything.
    #[inline(always)]
    pub(super) fn borrow(&self) -> Result<Guard<'_, L>> {
        let lock = self.lock()?;
        if self.state.get() != State::Free && !self.wake_for_borrow() {
            return Err(Error::Reentered);
        }
        self.state.set(State::Borrowed);
        Ok(Guard { cell: self, after: State::Free, _lock: lock })
    }

    /// The engine, if it is free and nobody sleeps on it.
    #[inline(always)]
    pub(super) fn try_borrow(&self) -> Option<Guard<'_, L>> {
        let lock = self.process.is_current().then(|| self.lock.acquire())?;
        if self.state.get() != State::Free {
            return None;
        }
        self.state.set(State::Borrowed);
        Some(Guard { cell: self, after: State::Free, _lock: lock })
    }

    /// The engine, for a call that leaves the transports alone and ends no operation, or that
    /// wakes the sleepers by itself.
    #[inline(always)]
    pub(super) fn borrow_quietly(&self) -> Result<Guard<'_, L>> {
        let lock = self.lock()?;
        match self.state.replace(State::Borrowed) {
            State::Borrowed => Err(Error::Reentered),
            after => Ok(Guard { cell: self, after, _lock: lock }),
        }
    }

    /// Wakes the sleepers, and says whether the engine is free.
    #[cold]
    fn wake_for_borrow(&self) -> bool {
        if self.state.get() == State::Borrowed {
            return false;
        }
        drop(self.borrow_quietly().map(|mut guard| guard.wake_sleepers()));
        true
    }
}

impl<L> Drop for EngineCell<L> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: This is the last use.
            unsafe { ManuallyDrop::drop(self.engine.get_mut()) }
        }
    }
}

pub(crate) struct Guard<'a, L: Lock> {
    cell: &'a EngineCell<L>,
    /// The state to leave behind.
    after: State,
    _lock: L::Guard<'a>,
}

impl<L: Lock> Guard<'_, L> {
    /// Lets go of the engine, but not of the lock, to run `code`.
    #[inline(always)]
    pub(super) fn suspend<R>(&mut self, code: impl FnOnce() -> R) -> R {
        struct Resume<'a>(&'a Cell<State>);
        impl Drop for Resume<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.set(State::Borrowed);
            }
        }
        self.cell.state.set(State::Free);
        let _resume = Resume(&self.cell.state);
        code()
    }

    /// Whether the code that ran while it was suspended has forked, and this is the child.
    #[inline(always)]
    pub(super) fn is_forked(&self) -> bool {
        !self.cell.process.is_current()
    }

    pub(super) fn wake_sleepers(&mut self) {
        let sleepers = &self.cell.sleepers;
        // A waker may drop its task, whose handles need the engine.
        self.suspend(|| sleepers.wake_all());
        // A waker that has polled its task inline may have put that to sleep again.
        sleepers.wake_all();
        self.after = State::Free;
    }

    /// Arms the engine and, unless it has work, has `waker` woken by the next change to it.
    pub(super) fn arm_for(&mut self, sleeper: Sleeper, waker: &Waker) -> Result<bool> {
        let is_armed = progress::arm(self);
        if is_armed == Ok(true) {
            self.cell.sleepers.add(sleeper, waker);
            self.after = State::Armed;
        } else {
            self.wake_sleepers();
        }
        is_armed
    }
}

impl<L: Lock> Deref for Guard<'_, L> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        // SAFETY: The state was changed to `Borrowed` under the lock, which is still held.
        unsafe { &*self.cell.engine.get() }
    }
}

impl<L: Lock> DerefMut for Guard<'_, L> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        // SAFETY: This guard is the only borrower, and holds the lock.
        unsafe { &mut *self.cell.engine.get() }
    }
}

impl<L: Lock> Drop for Guard<'_, L> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cell.state.set(self.after);
    }
}
