//! What the links at the `ucp` layer share: the connection, and the state of pending requests.

use std::cell::{Cell, OnceCell};
use std::ptr;
use std::rc::Rc;

use ucp::raw::{Options, Posted, Summary};
use ucp::{Endpoint, Error, Result, Worker};

use super::PING_PONG_DEPTH;
use crate::payload::Buffers;

/// A connected endpoint, with the memory that its operations use.
#[derive(Clone, Copy)]
pub(crate) struct Connection<'a> {
    pub worker: &'a Worker,
    pub endpoint: &'a Endpoint,
    pub requests: &'a Requests,
    pub buffers: Buffers,
}

/// What the callbacks write to. It must outlive the worker, which runs the last of them.
pub(crate) struct Requests {
    pub sends: Window,
    pub receives: Window,
    failure: Rc<OnceCell<Error>>,
}

/// Which of the most recent operations are pending.
pub(crate) struct Window {
    /// As many as a power of two.
    entries: Box<[Entry]>,
}

struct Entry {
    is_pending: Cell<bool>,
    failure: Rc<OnceCell<Error>>,
}

impl Connection<'_> {
    #[inline(always)]
    pub(super) fn progress(&self) -> Result<()> {
        self.worker.progress();
        Ok(())
    }

    pub(super) fn health(&self) -> Result<()> {
        self.requests.failure.get().cloned().map_or_else(|| self.endpoint.status(), Err)
    }
}

impl Requests {
    pub(crate) fn new(window: u64) -> Self {
        let failure = Rc::default();
        let length = window.max(PING_PONG_DEPTH).next_power_of_two();
        let entry = |_| Entry { is_pending: Cell::new(false), failure: Rc::clone(&failure) };
        let [sends, receives] =
            [(); 2].map(|()| Window { entries: (0..length).map(entry).collect() });
        Self { sends, receives, failure }
    }
}

impl Window {
    /// Calls `post` with the options that tie an operation to `number`.
    #[inline(always)]
    pub(super) fn track(
        &self,
        number: u64,
        post: impl FnOnce(Options) -> Result<Posted>,
    ) -> Result<()> {
        let entry = self.entry(number);
        let options =
            Options::new().callback(Entry::complete, ptr::from_ref(entry).cast_mut().cast());
        if let Posted::Pending(_) = post(options)? {
            entry.is_pending.set(true);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn is_complete(&self, number: u64) -> bool {
        !self.entry(number).is_pending.get()
    }

    #[inline(always)]
    fn entry(&self, number: u64) -> &Entry {
        &self.entries[number as usize & (self.entries.len() - 1)]
    }
}

impl Entry {
    /// # Safety
    /// `entry` must point to a live entry.
    unsafe fn complete(entry: *mut (), result: Result<Summary>) {
        // SAFETY: The caller's promise.
        let entry = unsafe { &*entry.cast::<Self>() };
        match result {
            Ok(_) => entry.is_pending.set(false),
            Err(error) => drop(entry.failure.set(error)),
        }
    }
}
