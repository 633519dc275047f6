//! Active messages through `ucp`.

use std::cell::{Cell, OnceCell};
use std::ptr;
use std::rc::Rc;

use ucp::mode::Mode;
use ucp::raw::{self, Options, Posted, Summary};
use ucp::{ActiveMessage, Error, Result};

use super::requests::Connection;
use super::{Completions, TimedOps};
use crate::ops::payload::{Mirrored, Payloads, Slots};
use crate::ops::post::LocalBuffer;
use crate::ops::post::protocol::{Post, receive_active};
use crate::ops::waiter::Waiter;
use crate::options::{Parameters, Segments};

const DATA: u16 = 0;
const CONFIRMATION: u16 = 1;

pub(crate) struct Active<'a, M: Mode, const PLAIN: bool> {
    connection: Connection<'a, M, PLAIN>,
    state: &'a ReceiveState,
}

/// The state that the handlers and their callbacks use. It must outlive the worker.
pub(crate) struct ReceiveState {
    slots: Slots,
    scattered: Option<Segments>,
    gpu: Option<Mirrored>,
    copies: bool,
    is_checked: bool,
    /// The header of every message, in both directions.
    header: Box<[u8]>,
    /// The number of the last message that reached the handler.
    last_received: Cell<u64>,
    /// The number of rendezvous receives whose data has not arrived.
    fetching: Cell<usize>,
    is_confirmed: Cell<bool>,
    failure: OnceCell<Error>,
}

impl<'a, M: Mode, const PLAIN: bool> Active<'a, M, PLAIN> {
    pub(crate) fn new(
        connection: Connection<'a, M, PLAIN>,
        state: &'a Rc<ReceiveState>,
    ) -> Result<Self> {
        let (worker, data, confirmation) = (connection.worker, Rc::clone(state), Rc::clone(state));
        // SAFETY: In every mode, the worker stays on this thread.
        unsafe {
            raw::on_active_message(worker, DATA, move |message| data.receive::<PLAIN>(message))?;
            raw::on_active_message(worker, CONFIRMATION, move |_| {
                confirmation.is_confirmed.set(true);
            })?;
        }
        Ok(Self { connection, state })
    }

    #[inline(always)]
    fn send(&self, id: u16, number: u64, local: LocalBuffer<'_>) -> Result<()> {
        self.connection.post(number, Post::ActiveMessage(id, &self.state.header), local)
    }
}

impl<M: Mode, const PLAIN: bool> TimedOps for Active<'_, M, PLAIN> {
    const PLAIN: bool = PLAIN;

    fn completions(&self) -> &impl Completions {
        &self.connection
    }

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        self.send(DATA, number, self.connection.outgoing(number))
    }

    /// Rendezvous receives may end in any order, so no message counts until all of them have.
    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.state.last_received.get() >= number && self.state.fetching.get() == 0
    }

    fn confirm(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.send(CONFIRMATION, end, LocalBuffer::EMPTY)?;
        waiter.until(self, |ops| ops.is_complete(end))
    }

    fn await_confirmation(&mut self, _end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        waiter.until(self, |ops| ops.state.is_confirmed.take())
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()
    }

    fn health(&self) -> Result<()> {
        self.state.failure.get().cloned().map_or_else(|| self.connection.health(), Err)
    }
}

impl ReceiveState {
    pub(crate) fn new(payloads: &Payloads, parameters: &Parameters) -> Self {
        let slots = payloads.buffers.incoming;
        Self {
            slots,
            scattered: payloads.scattered.clone(),
            gpu: payloads.gpu[1].clone(),
            copies: parameters.copy_out || parameters.checked,
            is_checked: parameters.checked,
            header: (1..=251).cycle().take(parameters.header(slots.size())).collect(),
            last_received: Cell::new(0),
            fetching: Cell::new(0),
            is_confirmed: Cell::new(false),
            failure: OnceCell::new(),
        }
    }

    #[inline(always)]
    fn receive<const PLAIN: bool>(&self, message: ActiveMessage<'_, impl Mode>) {
        let number = self.last_received.get() + 1;
        self.last_received.set(number);
        let has_wrong_header = !PLAIN && self.is_checked && *message.header() != *self.header;
        if message.len() != self.slots.size() || has_wrong_header {
            return self.refuse(number, message.len());
        }
        match message.data() {
            Some(_) if PLAIN => {}
            Some(_) if self.scattered.is_some() || self.gpu.is_some() => {
                self.fetch(number, message)
            }
            // SAFETY: The slot is as long as the data, and outlives the worker.
            Some(data) if self.copies => unsafe {
                self.slots.buffer(number, None).write(0, data);
            },
            Some(_) => {}
            None => self.fetch(number, message),
        }
    }

    #[inline(never)]
    fn fetch(&self, number: u64, message: ActiveMessage<'_, impl Mode>) {
        let context = ptr::from_ref(self).cast_mut().cast();
        let local = self.slots.buffer(number, self.scattered.as_ref());
        let local = Mirrored::locate(self.gpu.as_ref(), self.slots, local);
        // SAFETY: The slot and this state outlive the worker.
        let posted = unsafe {
            receive_active(message, local, Options::new().callback(Self::fetched, context))
        };
        match posted {
            Ok(Posted::Done(_)) => {}
            Ok(Posted::Pending(_)) => self.fetching.update(|count| count + 1),
            Err(error) => self.fail(error),
        }
    }

    /// # Safety
    /// `state` must point to a live `ReceiveState`.
    unsafe fn fetched(state: *mut (), result: Result<Summary>) {
        // SAFETY: The caller vouches for the pointer.
        let state = unsafe { &*state.cast::<Self>() };
        state.fetching.update(|count| count - 1);
        if let Err(error) = result {
            state.fail(error);
        }
    }

    #[cold]
    fn refuse(&self, number: u64, length: usize) {
        let fault = match self.slots.size() {
            size if size == length => "a wrong header".to_owned(),
            size => format!("{length} bytes, not {size}"),
        };
        self.fail(ucs::error!(Io, "active message {number} has {fault}").into());
    }

    /// Records a failure. The message never counts as arrived, so the wait for it finds the error.
    fn fail(&self, error: Error) {
        self.fetching.update(|count| count + 1);
        let _ = self.failure.set(error);
    }
}
