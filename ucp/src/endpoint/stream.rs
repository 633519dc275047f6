//! An endpoint's stream of bytes.

use std::time::Instant;
use std::{io, ptr};

use super::{Endpoint, borrowed};
use crate::engine::owner::OnDrop;
use crate::engine::proto::{eager, stream};
use crate::mode::Mode;
use crate::raw::{self, Options, Sink};
use crate::{Datatype, DatatypeMut, Request, Result};

/// Streams. What one endpoint sends, the peer's endpoint receives, in order and with no boundaries.
/// An endpoint to its own worker receives what it sends.
///
/// Receives are served in the order of posting. Once the peer has closed and all is read, they give
/// a count of zero; if the connection has failed instead, they fail. Dropping the endpoint cancels
/// its receives and discards what is unread. A receive that is dropped leaves its bytes to the next.
///
/// A new endpoint receives what the peer sent before the endpoint existed. If the peer's worker has
/// gone and no progress has noticed yet, those bytes are instead in
/// [`Worker::ready_streams`](crate::Worker::ready_streams).
impl<M: Mode> Endpoint<M> {
    /// Sends `buffer`. It waits for the peer to read only once some megabytes are unread there.
    #[inline]
    pub fn stream_send<B: Datatype>(&self, buffer: B) -> Request<B, (), M> {
        // SAFETY: The request keeps the buffer until the operation ends.
        self.post_send(
            buffer,
            #[inline(always)]
            |source, options| unsafe { raw::stream_send(self, source, options) },
        )
    }

    /// Sends all of `bytes` or nothing, as [`Self::try_tag_send`] does.
    #[inline]
    pub fn try_stream_send(&self, bytes: &[u8]) -> Result<bool> {
        let engine = &mut *self.engine()?;
        let header = stream::header(engine, self.connection())?;
        eager::try_send(engine, self.connection(), header, bytes)
    }

    /// Sends `bytes`, and waits for that to complete.
    #[inline]
    pub fn stream_send_blocking(&self, bytes: &[u8], deadline: Option<Instant>) -> Result<()> {
        // SAFETY: `block_sending` returns only when the operation no longer uses the bytes.
        let post = |options| unsafe { raw::stream_send(self, borrowed(bytes), options) };
        self.shared.block_sending(bytes, deadline, post)
    }

    /// Receives the available bytes, or waits for some. The request returns their count.
    #[inline]
    pub fn stream_receive<B: DatatypeMut>(&self, buffer: B) -> Request<B, usize, M> {
        self.receive(buffer, false)
    }

    /// Fills `buffer`. The count falls short only if the stream ends, or the request is cancelled.
    #[inline]
    pub fn stream_receive_all<B: DatatypeMut>(&self, buffer: B) -> Request<B, usize, M> {
        self.receive(buffer, true)
    }

    /// Copies out bytes that an earlier progress has brought, and gives their count, or `None` if
    /// a receive would have to wait.
    pub fn try_stream_receive(&self, buffer: &mut [u8]) -> Result<Option<usize>> {
        stream::try_receive(&mut *self.engine()?, self.connection(), buffer)
    }

    /// Waits for some bytes, and gives their count.
    pub fn stream_receive_blocking(
        &self,
        buffer: &mut [u8],
        deadline: Option<Instant>,
    ) -> Result<usize> {
        self.receive_blocking(buffer, false, deadline)
    }

    /// Waits until `buffer` is full. The count falls short if the stream ends or the deadline
    /// passes after the first byte.
    pub fn stream_receive_all_blocking(
        &self,
        buffer: &mut [u8],
        deadline: Option<Instant>,
    ) -> Result<usize> {
        self.receive_blocking(buffer, true, deadline)
    }

    /// Takes the oldest chunk of the stream in its internal buffer, with no further copy. Returns
    /// `None` if a receive would have to wait, and an empty vector at the end of the stream.
    pub fn stream_take(&self) -> Result<Option<Vec<u8>>> {
        stream::take_chunk(&mut *self.engine()?, self.connection())
    }

    /// Completes when a receive would not have to wait. It takes no bytes, so dropping it loses
    /// none.
    pub fn stream_readable(&self) -> Request<(), (), M> {
        let nothing = Sink::new(ptr::null_mut(), 0);
        // SAFETY: There is no buffer.
        Request::new(&self.shared, unsafe {
            raw::stream_receive(self, nothing, false, Options::new())
        })
    }

    #[inline]
    fn receive<B: DatatypeMut>(&self, buffer: B, wait_all: bool) -> Request<B, usize, M> {
        let options = Options { is_returnable: true, ..Options::new() };
        // SAFETY: The request keeps the buffer until the operation ends.
        let post =
            |buffer: &mut B| unsafe { raw::stream_receive(self, buffer.sink(), wait_all, options) };
        Request::post(&self.shared, buffer, |summary| summary.length, post)
            .on_drop(OnDrop::ReturnBytes)
    }

    fn receive_blocking(
        &self,
        buffer: &mut [u8],
        wait_all: bool,
        deadline: Option<Instant>,
    ) -> Result<usize> {
        let sink = ptr::from_mut(buffer).into();
        // SAFETY: `block` returns only when the operation has ended.
        let post = |options| unsafe { raw::stream_receive(self, sink, wait_all, options) };
        self.shared.block(deadline, post).map(|summary| summary.length)
    }
}

/// Reads the stream, with no deadline. As for a `TcpStream`, a shared reference is enough.
impl<M: Mode> io::Read for &Endpoint<M> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        Ok(self.stream_receive_blocking(buffer, None)?)
    }
}

/// Writes to the stream, with no deadline. Bytes may wait for a progress or a `flush`.
impl<M: Mode> io::Write for &Endpoint<M> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream_send_blocking(bytes, None)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(Endpoint::flush(self).wait().map(drop)?)
    }
}
