//! An active message, as its handler sees it.

use std::{fmt, mem};

use crate::engine::ConnectionId;
use crate::engine::operation::Arrival;
use crate::engine::proto::am;
use crate::engine::proto::rndv::{self, Rts};
use crate::mode::{Mode, Single};
use crate::raw::{self, Options};
use crate::worker::Shared;
use crate::{DatatypeMut, Endpoint, HeldMessage, Request, Result};

/// A message for the handler that [`Worker::on_active_message`](crate::Worker::on_active_message)
/// has set.
///
/// On every transport, up to 64 KiB of data is here already. More is a rendezvous, whose data moves if the
/// handler [receives](Self::receive) or [keeps](Self::keep) it. If the handler just returns, that send
/// fails. A sender can [choose](raw::Manner::rendezvous) otherwise, and `UCX_RNDV_THRESH` moves the limit,
/// though not below 8 KiB. What a C program sends follows the thresholds of tagged messages.
///
/// Its bytes are the transport's, so they cannot outlive the handler:
///
/// ```compile_fail,E0521
/// fn steal(worker: &ucp::Worker) {
///     let mut headers = Vec::new();
///     worker.on_active_message(0, move |message| headers.push(message.header()));
/// }
/// ```
pub struct ActiveMessage<'a, M: Mode = Single> {
    pub(crate) shared: &'a Shared<M>,
    pub(crate) connection: ConnectionId,
    header: &'a [u8],
    /// The data, or an RTS.
    body: &'a [u8],
    is_rendezvous: bool,
    wants_reply: bool,
}

impl<'a, M: Mode> ActiveMessage<'a, M> {
    /// # Safety
    /// The arrival's bytes must stay valid for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn new(shared: &'a Shared<M>, arrival: &Arrival) -> Self {
        let &Arrival { connection, header, body, is_rendezvous, wants_reply, .. } = arrival;
        // SAFETY: The caller promises that the bytes stay valid.
        unsafe {
            Self { shared, connection, header: &*header, body: &*body, is_rendezvous, wants_reply }
        }
    }

    /// The header, which always comes with the message.
    #[inline]
    pub fn header(&self) -> &'a [u8] {
        self.header
    }

    /// The data, unless the message is a rendezvous.
    #[inline]
    pub fn data(&self) -> Option<&'a [u8]> {
        (!self.is_rendezvous).then_some(self.body)
    }

    /// The length of the data.
    #[inline]
    pub fn len(&self) -> usize {
        if self.is_rendezvous { Rts::checked(self.body).length } else { self.body.len() }
    }

    /// Whether there is no data.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the sender [said](raw::Manner::wants_reply) that it expects a reply. Any message
    /// can have one.
    #[inline]
    pub fn wants_reply(&self) -> bool {
        self.wants_reply
    }

    /// The [id](Endpoint::id) of the endpoints to the sender, without the cost of making one.
    #[inline]
    pub fn endpoint_id(&self) -> Result<u64> {
        Ok(self.shared.peek()?.endpoint_id(self.connection))
    }

    /// An endpoint to the sender. It shares the sender's connection without keeping that open, so
    /// closing it only flushes.
    pub fn reply_endpoint(&self) -> Result<Endpoint<M>> {
        Endpoint::non_owning(self.shared, self.connection)
    }

    /// Receives the data into `buffer`. The request gives the length, and may outlive the handler.
    pub fn receive<B: DatatypeMut>(self, buffer: B) -> Request<B, usize, M> {
        let shared = self.shared;
        // SAFETY: The request keeps the buffer until the operation ends.
        let post = |buffer: &mut B| unsafe { raw::am_receive(self, buffer.sink(), Options::new()) };
        Request::post(shared, buffer, |summary| summary.length, post)
    }

    /// Keeps the data, or the right to receive it, beyond the handler. The header is not kept.
    ///
    /// What is kept counts towards `UCX_MAX_UNEXPECTED`. Past that, a sender pauses while much of its
    /// data is kept, which an [offer](Endpoint::am_offer) avoids.
    pub fn keep(mut self) -> Result<HeldMessage<M>> {
        let held = am::keep(
            &mut *self.shared.engine()?,
            self.connection,
            (self.body, self.is_rendezvous),
        )?;
        self.is_rendezvous = false;
        Ok(HeldMessage { shared: self.shared.clone(), held })
    }

    /// Does without the data, and lets its send succeed.
    pub fn discard(mut self) {
        if let ((rts, true), Ok(mut engine)) = (self.take_body(), self.shared.engine()) {
            rndv::decline(&mut engine, self.connection, rts, None);
        }
    }

    /// Counts the message as one that nobody has taken.
    #[inline(never)]
    pub(crate) fn drop_untaken(shared: &Shared<M>, connection: ConnectionId, rts: Option<&[u8]>) {
        shared
            .engine()
            .into_iter()
            .for_each(|mut engine| am::drop_untaken(&mut engine, connection, rts));
    }

    /// The body and whether it is an RTS, which the caller must then answer.
    pub(crate) fn take_body(&mut self) -> (&'a [u8], bool) {
        (self.body, mem::take(&mut self.is_rendezvous))
    }
}

impl<M: Mode> Drop for ActiveMessage<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_rendezvous {
            Self::drop_untaken(self.shared, self.connection, Some(self.body));
        }
    }
}

impl<M: Mode> fmt::Debug for ActiveMessage<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ActiveMessage({} + {} bytes)", self.header.len(), self.len())
    }
}
