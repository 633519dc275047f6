//! Sending tagged and active messages.

use std::time::Instant;

use super::{Endpoint, borrowed};
use crate::engine::proto::eager;
use crate::mode::Mode;
use crate::raw::{self, Options, Posted, Source, Summary, fast_path};
use crate::select::SendMode;
use crate::{Datatype, Request, Result};

/// Messages.
impl<M: Mode> Endpoint<M> {
    /// Sends `buffer` to a receive at the peer's worker that accepts `tag`. A large message
    /// completes only once it has been matched.
    #[inline(always)]
    pub fn tag_send<B: Datatype>(&self, buffer: B, tag: u64) -> Request<B, (), M> {
        self.send(
            buffer,
            #[inline(always)]
            |bytes| fast_path::tag_send(self, bytes, tag),
            // SAFETY: The request keeps the buffer until the operation ends.
            #[inline(never)]
            move |source, options| unsafe { raw::tag_send(self, source, tag, options) },
        )
    }

    /// Sends as [`Self::tag_send`] does, but at any size completes only once a receive has matched.
    pub fn tag_send_sync<B: Datatype>(&self, buffer: B, tag: u64) -> Request<B, (), M> {
        // SAFETY: The request keeps the buffer until the operation ends.
        self.post_send(buffer, |source, options| unsafe {
            raw::tag_send_sync(self, source, tag, options)
        })
    }

    /// Sends a copy of `bytes` now and returns `true`, or does nothing: there is no room, the
    /// connection is not up yet, or a progress is overdue. Progress, and try again.
    #[inline]
    pub fn try_tag_send(&self, bytes: &[u8], tag: u64) -> Result<bool> {
        let engine = &mut *self.engine()?;
        let header = eager::tag_header(engine, tag)?;
        eager::try_send(engine, self.connection(), header, bytes)
    }

    /// Sends `bytes`, and waits for that to complete.
    #[inline]
    pub fn tag_send_blocking(
        &self,
        bytes: &[u8],
        tag: u64,
        deadline: Option<Instant>,
    ) -> Result<()> {
        // SAFETY: `block_sending` returns only when the operation no longer uses the bytes.
        let post = |options| unsafe { raw::tag_send(self, borrowed(bytes), tag, options) };
        self.shared.block_sending(bytes, deadline, post)
    }

    /// Sends a copy of `header`, of at most 1 MiB, and `buffer` to the peer's handler for `id`.
    #[inline(always)]
    pub fn am_send<B: Datatype>(&self, id: u16, header: &[u8], buffer: B) -> Request<B, (), M> {
        self.send(
            buffer,
            #[inline(always)]
            |bytes| header.is_empty() && fast_path::am_send(self, id, bytes),
            // SAFETY: The request keeps the buffer until the operation ends.
            #[inline(never)]
            move |source, options| unsafe { raw::am_send(self, id, header, source, options) },
        )
    }

    /// Sends as [`Self::am_send`] does, but at any size the data stays here until the handler
    /// [receives](crate::ActiveMessage::receive) it. A handler can keep many such messages at little cost.
    pub fn am_offer<B: Datatype>(&self, id: u16, header: &[u8], buffer: B) -> Request<B, (), M> {
        self.post_send(buffer, |source, options| {
            let engine = &mut *self.engine()?;
            let (header, mode) = (eager::am_header(engine, id, header)?, SendMode::Deferred);
            // SAFETY: The request keeps the buffer until the operation ends.
            unsafe {
                eager::send_in_mode(engine, self.connection(), header, source.0, mode, options)
            }
        })
    }

    /// Sends an active message as [`Self::try_tag_send`] sends a tagged one.
    #[inline]
    pub fn try_am_send(&self, id: u16, header: &[u8], bytes: &[u8]) -> Result<bool> {
        let engine = &mut *self.engine()?;
        let header = eager::am_header(engine, id, header)?;
        eager::try_send(engine, self.connection(), header, bytes)
    }

    /// Sends an active message, and waits for that to complete.
    #[inline]
    pub fn am_send_blocking(
        &self,
        id: u16,
        header: &[u8],
        bytes: &[u8],
        deadline: Option<Instant>,
    ) -> Result<()> {
        // SAFETY: `block_sending` returns only when the operation no longer uses the bytes.
        let post = |options| unsafe { raw::am_send(self, id, header, borrowed(bytes), options) };
        self.shared.block_sending(bytes, deadline, post)
    }

    /// Tries `fast`, then `general`, which is out of line so that a done request stays in
    /// registers.
    #[inline(always)]
    fn send<B: Datatype>(
        &self,
        buffer: B,
        fast: impl FnOnce(&[u8]) -> bool,
        general: impl FnOnce(Source, Options) -> Result<Posted>,
    ) -> Request<B, (), M> {
        self.post_send(
            buffer,
            #[inline(always)]
            |source, options| {
                let data = match source.0.into_span() {
                    // SAFETY: The request owns the buffer, and nothing changes one that is not volatile.
                    Ok(span) if !options.is_volatile && fast(unsafe { &*span }) => {
                        return Ok(Posted::Done(Summary::default()));
                    }
                    Ok(span) => span.into(),
                    Err(data) => data,
                };
                general(Source(data), options)
            },
        )
    }
}
