//! Exclusive access to the engine: a `RefCell` behind the mode's lock, which also knows whether
//! anyone is asleep on the engine.
//!
//! A sleeper has armed the engine, and any later change may disarm it or end the awaited operation.
//! So the next borrower wakes the sleeper. The fast path pays nothing for this, since one state
//! byte holds both "armed" and "borrowed".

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

    /// Takes the lock without borrowing the engine. The lock also guards the worker's other state.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<L::Guard<'_>> {
        if self.process.is_current() { Ok(self.lock.acquire()) } else { Err(Error::Forked) }
    }

    /// Borrows the engine and wakes any sleepers.
    #[inline(always)]
    pub(super) fn borrow(&self) -> Result<Guard<'_, L>> {
        let lock = self.lock()?;
        if self.state.get() != State::Free && !self.wake_for_borrow() {
            return Err(Error::Reentered);
        }
        self.state.set(State::Borrowed);
        Ok(Guard { cell: self, after: State::Free, _lock: lock })
    }

    /// Borrows the engine if it is free and has no sleepers.
    #[inline(always)]
    pub(super) fn try_borrow(&self) -> Option<Guard<'_, L>> {
        let lock = self.process.is_current().then(|| self.lock.acquire())?;
        if self.state.get() != State::Free {
            return None;
        }
        self.state.set(State::Borrowed);
        Some(Guard { cell: self, after: State::Free, _lock: lock })
    }

    /// Borrows the engine and wakes nobody. The caller must wake the sleepers itself if it uses a
    /// transport or ends an operation.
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
    /// The state that dropping the guard restores.
    after: State,
    _lock: L::Guard<'a>,
}

impl<L: Lock> Guard<'_, L> {
    /// Releases the engine, but keeps the lock, while `code` runs.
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

    /// Whether this process is the child of a fork made during [`Self::suspend`].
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

    /// Arms the engine and, unless it has work, registers `waker` for the next change to it.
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
