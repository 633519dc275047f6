//! Active messages through `ucp`.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use ucp::raw::{self, Options, Posted, Sink, Source, Summary};
use ucp::{ActiveMessage, Error, Result};

use super::Link;
use super::requests::Connection;
use crate::catalog::Operation;
use crate::driver::Waiter;
use crate::parameters::Parameters;
use crate::payload::Slots;

const DATA: u16 = 0;
const CONFIRMATION: u16 = 1;

pub(crate) struct Active<'a> {
    connection: Connection<'a>,
    inbox: &'a Inbox,
}

/// What the handlers and their callbacks use. It must outlive the worker.
pub(crate) struct Inbox {
    slots: Slots,
    /// The same in both directions.
    header: Box<[u8]>,
    /// The number of the last message that reached the handler.
    announced: Cell<u64>,
    /// The rendezvous whose data is still on its way.
    fetching: Cell<usize>,
    is_confirmed: Cell<bool>,
    failure: OnceCell<Error>,
}

impl<'a> Active<'a> {
    pub(crate) fn new(
        connection: Connection<'a>,
        inbox: &'a Rc<Inbox>,
        parameters: &Parameters,
    ) -> Result<Self> {
        let worker = connection.worker;
        match (parameters.copy_out, parameters.checked) {
            (_, true) => worker.on_active_message(DATA, Inbox::handler::<true, true>(inbox)),
            (true, _) => worker.on_active_message(DATA, Inbox::handler::<true, false>(inbox)),
            (false, _) => worker.on_active_message(DATA, Inbox::handler::<false, false>(inbox)),
        }?;
        let handlers = Rc::clone(inbox);
        worker.on_active_message(CONFIRMATION, move |_| handlers.is_confirmed.set(true))?;
        Ok(Self { connection, inbox })
    }

    #[inline(always)]
    fn send(&self, id: u16, number: u64, size: usize) -> Result<()> {
        let Connection { endpoint, requests, buffers, .. } = self.connection;
        // SAFETY: The header, the buffers and the requests outlive the worker.
        requests.sends.track(
            number,
            #[inline(always)]
            |options| unsafe {
                let source = Source::new(buffers.outgoing.pointer(number), size);
                raw::am_send(endpoint, id, &self.inbox.header, source, options)
            },
        )
    }
}

impl Link for Active<'_> {
    const OPERATION: Operation = Operation::ActiveMessage;

    #[inline(always)]
    fn start(&mut self, number: u64, _: &mut Waiter<'_>) -> Result<()> {
        self.send(DATA, number, self.connection.buffers.outgoing.size())
    }

    #[inline(always)]
    fn is_complete(&self, number: u64) -> bool {
        self.connection.requests.sends.is_complete(number)
    }

    /// Fetches may end in any order, so none counts until all have.
    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.inbox.announced.get() >= number && self.inbox.fetching.get() == 0
    }

    fn confirm(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        self.send(CONFIRMATION, end, 0)?;
        waiter.until(self, |link| link.is_complete(end))
    }

    fn await_confirmation(&mut self, _end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        waiter.until(self, |link| link.inbox.is_confirmed.take())
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        self.connection.progress()
    }

    fn health(&self) -> Result<()> {
        self.inbox.failure.get().cloned().map_or_else(|| self.connection.health(), Err)
    }
}

impl Inbox {
    pub(crate) fn new(slots: Slots, header: usize) -> Self {
        Self {
            slots,
            header: (1..=251).cycle().take(header).collect(),
            announced: Cell::new(0),
            fetching: Cell::new(0),
            is_confirmed: Cell::new(false),
            failure: OnceCell::new(),
        }
    }

    fn handler<const COPY: bool, const CHECKED: bool>(
        inbox: &Rc<Self>,
    ) -> impl FnMut(ActiveMessage<'_>) + 'static {
        let inbox = Rc::clone(inbox);
        move |message| inbox.receive::<COPY, CHECKED>(message)
    }

    #[inline(always)]
    fn receive<const COPY: bool, const CHECKED: bool>(&self, message: ActiveMessage<'_>) {
        let number = self.announced.get() + 1;
        self.announced.set(number);
        if message.len() != self.slots.size() || CHECKED && *message.header() != *self.header {
            return self.refuse(number, message.len());
        }
        match message.data() {
            // SAFETY: The slot is as long as the data, and outlives the worker.
            Some(data) if COPY => unsafe {
                uct::copy(data.as_ptr(), self.slots.pointer(number), data.len());
            },
            Some(_) => {}
            None => self.fetch(number, message),
        }
    }

    #[inline(never)]
    fn fetch(&self, number: u64, message: ActiveMessage<'_>) {
        let context = std::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: The slot and the inbox outlive the worker.
        let posted = unsafe {
            let sink = Sink::new(self.slots.pointer(number), self.slots.size());
            raw::am_receive(message, sink, Options::new().callback(Self::fetched, context))
        };
        match posted {
            Ok(Posted::Done(_)) => {}
            Ok(Posted::Pending(_)) => self.fetching.update(|count| count + 1),
            Err(error) => self.fail(error),
        }
    }

    /// # Safety
    /// `inbox` must point to a live inbox.
    unsafe fn fetched(inbox: *mut (), result: Result<Summary>) {
        // SAFETY: The caller's promise.
        let inbox = unsafe { &*inbox.cast::<Self>() };
        inbox.fetching.update(|count| count - 1);
        if let Err(error) = result {
            inbox.fail(error);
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

    /// The message stays unfetched for good, so that the wait for it finds the failure.
    fn fail(&self, error: Error) {
        self.fetching.update(|count| count + 1);
        let _ = self.failure.set(error);
    }
}
