//! What the operations at the `ucp` layer share: the connection, and the state of their requests.

use std::cell::{Cell, OnceCell};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::rc::Rc;

use ucp::mode::Mode;
use ucp::raw::{Options, Posted, Summary};
use ucp::{Endpoint, Error, Result, Worker};

use super::{Completions, PING_PONG_DEPTH, TimedOps};
use crate::ops::payload::{Buffers, Mirrored, Payloads, Slots};
use crate::ops::post::LocalBuffer;
use crate::ops::post::protocol::{Post, post};
use crate::ops::waiter::Waiter;
use crate::options::Segments;

pub(crate) struct Connection<'a, M: Mode, const PLAIN: bool> {
    pub worker: &'a Worker<M>,
    pub endpoint: &'a Endpoint<M>,
    pub requests: &'a Requests,
    /// A copy of `payloads.buffers`, which saves a load in the loops.
    pub buffers: Buffers,
    pub payloads: &'a Payloads,
}

/// The state that the callbacks write. It must outlive the worker, which runs the last of them.
pub(crate) struct Requests {
    pub sends: Window,
    pub receives: Window,
    failure: Rc<OnceCell<Error>>,
}

pub(crate) struct Window {
    /// The length is a power of two.
    entries: Box<[RequestState]>,
}

/// One request's state. The size is a power of two, so that indexing takes a shift.
#[repr(align(32))]
struct RequestState {
    is_pending: Cell<bool>,
    word: Cell<u64>,
    failure: Rc<OnceCell<Error>>,
}

impl<M: Mode, const PLAIN: bool> Connection<'_, M, PLAIN> {
    #[inline(always)]
    pub(super) fn outgoing(&self, number: u64) -> LocalBuffer<'_> {
        Self::buffer(self.buffers.outgoing, number, &self.payloads.gathered, &self.payloads.gpu[0])
    }

    #[inline(always)]
    pub(super) fn incoming(&self, number: u64) -> LocalBuffer<'_> {
        Self::buffer(self.buffers.incoming, number, &self.payloads.scattered, &self.payloads.gpu[1])
    }

    #[inline(always)]
    fn buffer<'b>(
        slots: Slots,
        number: u64,
        segments: &'b Option<Segments>,
        gpu: &Option<Mirrored>,
    ) -> LocalBuffer<'b> {
        match PLAIN {
            true => slots.buffer(number, None),
            false => Mirrored::locate(gpu.as_ref(), slots, slots.buffer(number, segments.as_ref())),
        }
    }

    /// Posts an operation on one of the session's buffers, and tracks it as `number`.
    #[inline(always)]
    pub(super) fn post(
        &self,
        number: u64,
        operation: Post<'_>,
        local: LocalBuffer<'_>,
    ) -> Result<()> {
        let Requests { sends, receives, .. } = self.requests;
        if matches!(operation, Post::StreamReceive) {
            // SAFETY: The buffers and the requests outlive the worker.
            let post = |options| unsafe { post(self.endpoint, operation, local, options) };
            return receives.track_filling(number, local.length, post);
        }
        // SAFETY: The buffers and the requests outlive the worker.
        sends.track(
            number,
            #[inline(always)]
            |options| unsafe { post(self.endpoint, operation, local, options) },
        )
    }

    #[inline(always)]
    pub(super) fn progress(&self) -> Result<()> {
        self.worker.progress();
        Ok(())
    }
}

impl<M: Mode, const PLAIN: bool> Completions for Connection<'_, M, PLAIN> {
    #[inline(always)]
    fn is_complete(&self, number: u64) -> bool {
        self.requests.sends.is_complete(number)
    }

    fn health(&self) -> Result<()> {
        self.requests.failure.get().cloned().map_or_else(|| self.endpoint.status(), Err)
    }

    fn arm(&self) -> Result<Option<BorrowedFd<'_>>> {
        self.worker.arm()?.then(|| self.worker.descriptor()).transpose()
    }
}

/// Waits until the operations of `ops`, which uses `endpoint`, have taken effect at the peer.
pub(super) fn flush(
    endpoint: &Endpoint<impl Mode>,
    ops: &mut impl TimedOps,
    waiter: &mut Waiter<'_>,
) -> Result<()> {
    let mut flush = endpoint.flush();
    waiter.retry(ops, |_| Ok(flush.test()))?;
    Ok(flush.wait().map(drop)?)
}

impl Requests {
    pub(crate) fn new(window: u64) -> Self {
        let failure = Rc::default();
        let length = window.max(PING_PONG_DEPTH).next_power_of_two();
        let entry = |_| RequestState {
            is_pending: Cell::new(false),
            word: Cell::new(0),
            failure: Rc::clone(&failure),
        };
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
            Options::new().callback(RequestState::complete, ptr::from_ref(entry).cast_mut().cast());
        if let Posted::Pending(_) = post(options)? {
            entry.is_pending.set(true);
        }
        Ok(())
    }

    /// Like [`Self::track`], for an operation that fetches a [word](Self::word).
    #[inline(always)]
    pub(super) fn track_word(
        &self,
        number: u64,
        post: impl FnOnce(Options) -> Result<Posted>,
    ) -> Result<()> {
        let entry = self.entry(number);
        match post(
            Options::new().callback(RequestState::fetched, ptr::from_ref(entry).cast_mut().cast()),
        )? {
            Posted::Done(summary) => entry.word.set(summary.word),
            Posted::Pending(_) => entry.is_pending.set(true),
        }
        Ok(())
    }

    /// Like [`Self::track`], for a stream's receive, which succeeds with fewer than `length` bytes if
    /// the stream ends.
    #[inline(always)]
    fn track_filling(
        &self,
        number: u64,
        length: usize,
        post: impl FnOnce(Options) -> Result<Posted>,
    ) -> Result<()> {
        let entry = self.entry(number);
        entry.word.set(length as u64);
        match post(
            Options::new().callback(RequestState::filled, ptr::from_ref(entry).cast_mut().cast()),
        )? {
            Posted::Done(summary) => _ = entry.check_length(summary)?,
            Posted::Pending(_) => entry.is_pending.set(true),
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn word(&self, number: u64) -> &Cell<u64> {
        &self.entry(number).word
    }

    #[inline(always)]
    pub(super) fn is_complete(&self, number: u64) -> bool {
        !self.entry(number).is_pending.get()
    }

    #[inline(always)]
    fn entry(&self, number: u64) -> &RequestState {
        &self.entries[number as usize & (self.entries.len() - 1)]
    }
}

impl RequestState {
    #[inline(always)]
    fn check_length(&self, summary: Summary) -> Result<Summary> {
        match summary.length as u64 == self.word.get() {
            true => Ok(summary),
            false => Err(Error::ConnectionLost(
                "the peer: its stream ended before a message was whole".into(),
            )),
        }
    }

    /// # Safety
    /// `entry` must point to a live entry.
    unsafe fn filled(entry: *mut (), result: Result<Summary>) {
        // SAFETY: The caller vouches for the pointer.
        unsafe {
            Self::complete(entry, result.and_then(|it| (*entry.cast::<Self>()).check_length(it)))
        }
    }

    /// # Safety
    /// `entry` must point to a live entry.
    unsafe fn complete(entry: *mut (), result: Result<Summary>) {
        // SAFETY: The caller vouches for the pointer.
        let entry = unsafe { &*entry.cast::<Self>() };
        match result {
            Ok(_) => entry.is_pending.set(false),
            Err(error) => drop(entry.failure.set(error)),
        }
    }

    /// # Safety
    /// `entry` must point to a live entry.
    unsafe fn fetched(entry: *mut (), result: Result<Summary>) {
        // SAFETY: The caller vouches for the pointer.
        unsafe {
            (*entry.cast::<Self>()).word.set(result.as_ref().map_or(0, |summary| summary.word));
            Self::complete(entry, result);
        }
    }
}
