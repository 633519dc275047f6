//! Tagged messages through the safe API, whose requests own their buffers.
//!
//! The loops and the memory are those of [`super::tag`], so the two differ by the API alone.

use std::cell::{OnceCell, RefCell};
use std::os::fd::BorrowedFd;
use std::{mem, ptr};

use ucp::mode::Mode;
use ucp::{Buffer, BufferMut, Error, Request, Result, TagFilter, TagInfo};

use super::requests::Connection;
use super::tag::{TAG, filter};
use super::{Completions, PING_PONG_DEPTH, TimedOps};
use crate::ops::payload::Slots;
use crate::ops::waiter::Waiter;
use crate::options::Parameters;

pub(crate) struct SafeTagged<'a, M: Mode, const PLAIN: bool> {
    connection: Connection<'a, M, PLAIN>,
    filter: TagFilter,
    sends: Pending<(), M>,
    receives: Pending<TagInfo, M>,
    failure: OnceCell<Error>,
}

/// The most recent requests, until their results are taken. The length is a power of two.
struct Pending<T, M: Mode>(Box<[RequestState<T, M>]>);

type RequestState<T, M> = RefCell<Option<Request<Slot, T, M>>>;

/// One message's part of the session's buffers. Moving a slot costs what moving a `Box<[u8]>` does.
struct Slot(*mut [u8]);

// SAFETY: A slot never leaves its thread, and its bytes are not tied to one.
unsafe impl Send for Slot {}

// SAFETY: The session's buffers outlive the worker, and so every request.
unsafe impl Buffer for Slot {
    #[inline(always)]
    fn bytes(&self) -> *const [u8] {
        self.0
    }
}

// SAFETY: The buffers outlive every request, and a slot is read only once its message has arrived.
unsafe impl BufferMut for Slot {
    #[inline(always)]
    fn bytes_mut(&mut self) -> *mut [u8] {
        self.0
    }
}

impl<'a, M: Mode, const PLAIN: bool> SafeTagged<'a, M, PLAIN> {
    pub(crate) fn new(connection: Connection<'a, M, PLAIN>, parameters: &Parameters) -> Self {
        Self {
            connection,
            filter: filter(parameters),
            sends: Pending::new(parameters.window),
            receives: Pending::new(parameters.window),
            failure: OnceCell::new(),
        }
    }

    #[inline(always)]
    fn send(&mut self, number: u64, slot: Slot) {
        self.sends.keep(
            number,
            #[inline(always)]
            || self.connection.endpoint.tag_send(slot, TAG),
        );
    }
}

impl<M: Mode, const PLAIN: bool> TimedOps for SafeTagged<'_, M, PLAIN> {
    const PLAIN: bool = PLAIN;

    fn completions(&self) -> &impl Completions {
        self
    }

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        self.send(number, Slot::new(self.connection.buffers.outgoing, number));
        Ok(())
    }

    #[inline(always)]
    fn expect(&mut self, number: u64) -> Result<()> {
        let slot = Slot::new(self.connection.buffers.incoming, number);
        self.receives.keep(
            number,
            #[inline(always)]
            || self.connection.worker.tag_receive(slot, self.filter),
        );
        Ok(())
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.receives.has_succeeded(number, &self.failure)
    }

    /// Sends an empty message, the only one in this direction in a one-way test.
    fn confirm(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.send(end, Slot(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0)));
        waiter.until(self, |ops| TimedOps::is_complete(ops, end))
    }

    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.expect(end)?;
        waiter.until(self, |ops| ops.has_arrived(end))
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()
    }
}

impl<M: Mode, const PLAIN: bool> Completions for SafeTagged<'_, M, PLAIN> {
    #[inline(always)]
    fn is_complete(&self, number: u64) -> bool {
        self.sends.has_succeeded(number, &self.failure)
    }

    fn health(&self) -> Result<()> {
        self.failure.get().cloned().map_or_else(|| self.connection.health(), Err)
    }

    fn arm(&self) -> Result<Option<BorrowedFd<'_>>> {
        self.connection.arm()
    }
}

impl<T, M: Mode> Pending<T, M> {
    fn new(window: u64) -> Self {
        let length = window.max(PING_PONG_DEPTH).next_power_of_two();
        Self((0..length).map(|_| RefCell::new(None)).collect())
    }

    #[inline(always)]
    fn keep(&mut self, number: u64, post: impl FnOnce() -> Request<Slot, T, M>) {
        // Empty the entry first, so that the new request is written straight into it.
        let entry = self.0[self.index(number)].get_mut();
        *entry = None;
        mem::forget(entry.replace(post()));
    }

    /// Takes the result of a request that has ended, as a program must to get its buffer back.
    #[inline(always)]
    fn has_succeeded(&self, number: u64, failure: &OnceCell<Error>) -> bool {
        let mut entry = self.0[self.index(number)].borrow_mut();
        let Some(request) = &mut *entry else { return failure.get().is_none() };
        let Some(result) = request.take_result() else { return false };
        *entry = None;
        let Err(failed) = result else { return true };
        failure.get_or_init(|| failed.error);
        false
    }

    #[inline(always)]
    fn index(&self, number: u64) -> usize {
        number as usize & (self.0.len() - 1)
    }
}

impl Slot {
    #[inline(always)]
    fn new(slots: Slots, number: u64) -> Self {
        Self(ptr::slice_from_raw_parts_mut(slots.pointer(number), slots.size()))
    }
}
