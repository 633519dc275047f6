//! Sending tagged and active messages.

use std::time::Instant;

use super::{Endpoint, borrowed};
use crate::mode::Mode;
use crate::raw::{self, Options, Posted, Source, Summary, instant};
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
            |bytes| instant::tag_send(self, bytes, tag),
            // SAFETY: The request keeps the buffer until the operation ends.
            #[inline(never)]
            move |source| unsafe { raw::tag_send(self, source, tag, Options::new()) },
        )
    }

    /// Sends as [`Self::tag_send`] does, but at any size completes only once a receive has matched.
    pub fn tag_send_sync<B: Datatype>(&self, mut buffer: B, tag: u64) -> Request<B, (), M> {
        // SAFETY: The request keeps the buffer until the operation ends.
        let posted = unsafe { raw::tag_send_sync(self, buffer.source(), tag, Options::new()) };
        self.request(posted, buffer)
    }

    /// Sends a copy of `bytes` now and returns `true`, or does nothing: there is no room, the
    /// connection is not up yet, or a progress is overdue. Progress, and try again.
    #[inline]
    pub fn try_tag_send(&self, bytes: &[u8], tag: u64) -> Result<bool> {
        let mut engine = self.shared.engine()?;
        let heading = engine.tag_heading(tag)?;
        engine.try_send(self.id, heading, bytes)
    }

    /// Sends `bytes`, and waits for that to complete.
    #[inline]
    pub fn tag_send_blocking(
        &self,
        bytes: &[u8],
        tag: u64,
        deadline: Option<Instant>,
    ) -> Result<()> {
        // SAFETY: `block` returns only when the operation has ended.
        self.shared
            .block(deadline, |options| unsafe {
                raw::tag_send(self, borrowed(bytes), tag, options)
            })
            .map(drop)
    }

    /// Sends a copy of `header`, of at most 1 MiB, and `buffer` to the peer's handler for `id`.
    #[inline(always)]
    pub fn am_send<B: Datatype>(&self, id: u16, header: &[u8], buffer: B) -> Request<B, (), M> {
        self.send(
            buffer,
            #[inline(always)]
            |bytes| header.is_empty() && instant::am_send(self, id, bytes),
            // SAFETY: The request keeps the buffer until the operation ends.
            #[inline(never)]
            move |source| unsafe { raw::am_send(self, id, header, source, Options::new()) },
        )
    }

    /// Sends an active message as [`Self::try_tag_send`] sends a tagged one.
    #[inline]
    pub fn try_am_send(&self, id: u16, header: &[u8], bytes: &[u8]) -> Result<bool> {
        let mut engine = self.shared.engine()?;
        let heading = engine.am_heading(id, header)?;
        engine.try_send(self.id, heading, bytes)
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
        // SAFETY: `block` returns only when the operation has ended.
        let post = |options| unsafe { raw::am_send(self, id, header, borrowed(bytes), options) };
        self.shared.block(deadline, post).map(drop)
    }

    /// With the general way out of line, a request that is complete at once stays in registers.
    #[inline(always)]
    fn send<B: Datatype>(
        &self,
        mut buffer: B,
        instantly: impl FnOnce(&[u8]) -> bool,
        generally: impl FnOnce(Source) -> Result<Posted>,
    ) -> Request<B, (), M> {
        let source = match buffer.source().0.into_span() {
            // SAFETY: The buffer is ours.
            Ok(span) if instantly(unsafe { &*span }) => {
                return self.request(Ok(Posted::Done(Summary::default())), buffer);
            }
            Ok(span) => span.into(),
            Err(data) => data,
        };
        self.request(generally(Source(source)), buffer)
    }
}
