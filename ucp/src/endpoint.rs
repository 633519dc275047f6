//! The endpoint: the way to one other worker.

use std::rc::Rc;
use std::time::Instant;
use std::{fmt, ptr};

use crate::engine::ConnectionId;
use crate::raw::{self, Options, Posted, Source, Summary};
use crate::report::EndpointReport;
use crate::worker::Shared;
use crate::{AtomicOperation, Buffer, BufferMut, RemoteKey, Request, Result, Word};

/// The way from a worker to one peer.
///
/// A send that has completed will arrive with no further progress here, as long as the endpoint is
/// open. If the peer dies, each pending operation fails, and so does each later one once a progress has noticed.
///
/// A blocking call gives up at its deadline if the operation can still be
/// [cancelled](Request::cancel). Otherwise it goes on waiting, since the buffer is in use.
///
/// Dropping an endpoint never blocks: it closes in the background, once its operations have ended.
pub struct Endpoint {
    pub(crate) shared: Rc<Shared>,
    pub(crate) id: ConnectionId,
    /// Whether it came from `connect`, and so keeps the connection open.
    pub(crate) is_owner: bool,
}

/// Messages.
impl Endpoint {
    /// Sends `buffer` to a receive at the peer's worker that accepts `tag`. A large message
    /// completes only once it has been matched.
    #[inline]
    pub fn tag_send<B: Buffer>(&self, buffer: B, tag: u64) -> Request<B> {
        // SAFETY: The request keeps the buffer until the operation ends.
        self.request(
            unsafe { raw::tag_send(self, buffer.bytes().into(), tag, Options::new()) },
            buffer,
        )
    }

    /// Sends as [`Self::tag_send`] does, but at any size completes only once a receive has matched.
    pub fn tag_send_sync<B: Buffer>(&self, buffer: B, tag: u64) -> Request<B> {
        // SAFETY: The request keeps the buffer until the operation ends.
        let posted =
            unsafe { raw::tag_send_sync(self, buffer.bytes().into(), tag, Options::new()) };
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
    #[inline]
    pub fn am_send<B: Buffer>(&self, id: u16, header: &[u8], buffer: B) -> Request<B> {
        // SAFETY: The request keeps the buffer until the operation ends.
        self.request(
            unsafe { raw::am_send(self, id, header, buffer.bytes().into(), Options::new()) },
            buffer,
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
}

/// Remote memory. Where no lane can do an access natively it goes by message, and the peer must
/// progress for it to happen. Accesses may take effect in any order, unless a
/// [fence](Self::fence) stands between them.
impl Endpoint {
    /// Takes in the [packed key](crate::Region::packed_key) of a region of the peer's.
    ///
    /// It waits for the connection to come up, and perhaps for the peer's service thread. The peer
    /// need not progress.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        self.shared.engine()?.unpack_key(self.id, packed)
    }

    /// Writes `buffer` into the peer's region, from `offset`. It completes when the buffer is free;
    /// a [flush](Self::flush) tells that it has landed. Its last byte lands last.
    #[inline]
    pub fn put<B: Buffer>(&self, buffer: B, key: &RemoteKey, offset: u64) -> Request<B> {
        // SAFETY: The request keeps the buffer until the operation ends.
        self.request(
            unsafe { raw::put(self, buffer.bytes().into(), key, offset, Options::new()) },
            buffer,
        )
    }

    /// Puts a copy of `bytes` now and returns `true`, or does nothing.
    pub fn try_put(&self, bytes: &[u8], key: &RemoteKey, offset: u64) -> Result<bool> {
        self.shared.engine()?.try_put(self.id, bytes, &key.0, offset)
    }

    /// Puts `bytes`, and waits for that to complete.
    #[inline]
    pub fn put_blocking(
        &self,
        bytes: &[u8],
        key: &RemoteKey,
        offset: u64,
        deadline: Option<Instant>,
    ) -> Result<()> {
        // SAFETY: `block` returns only when the operation has ended.
        self.shared
            .block(deadline, |options| unsafe {
                raw::put(self, borrowed(bytes), key, offset, options)
            })
            .map(drop)
    }

    /// Fills `buffer` from the peer's region, from `offset`.
    #[inline]
    pub fn get<B: BufferMut>(&self, mut buffer: B, key: &RemoteKey, offset: u64) -> Request<B> {
        // SAFETY: The request keeps the buffer until the operation ends.
        self.request(
            unsafe { raw::get(self, buffer.bytes_mut().into(), key, offset, Options::new()) },
            buffer,
        )
    }

    /// Fills `buffer`, and waits for that.
    #[inline]
    pub fn get_blocking(
        &self,
        buffer: &mut [u8],
        key: &RemoteKey,
        offset: u64,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let sink = ptr::from_mut(buffer).into();
        // SAFETY: `block` returns only when the operation has ended.
        self.shared
            .block(deadline, |options| unsafe { raw::get(self, sink, key, offset, options) })
            .map(drop)
    }

    /// Applies `operation` to the aligned word at `offset`, atomically for all peers and for the
    /// owner's processor. Like a put, it is known to have happened after a flush.
    pub fn atomic<W: Word>(
        &self,
        operation: AtomicOperation<W>,
        key: &RemoteKey,
        offset: u64,
    ) -> Request {
        // SAFETY: There is no callback.
        self.request(
            unsafe { raw::atomic(self, operation.into(), false, key, offset, Options::new()) },
            (),
        )
    }

    /// The same, and the request learns the word's earlier value.
    pub fn fetch_atomic<W: Word>(
        &self,
        operation: AtomicOperation<W>,
        key: &RemoteKey,
        offset: u64,
    ) -> Request<(), W> {
        // SAFETY: There is no callback.
        let posted =
            unsafe { raw::atomic(self, operation.into(), true, key, offset, Options::new()) };
        Request::new(&self.shared, posted, (), |summary| W::truncate(summary.word))
    }
}

/// Order, and the end.
impl Endpoint {
    /// Makes the accesses that were posted so far take effect before any later operation.
    pub fn fence(&self) -> Result<()> {
        self.shared.engine()?.fence(self.id)
    }

    /// Completes when the earlier accesses have taken effect, and the earlier messages have gone. It
    /// fails if the peer has refused a put. A large message counts as gone once it is announced.
    pub fn flush(&self) -> Request {
        // SAFETY: There is no callback.
        self.request(unsafe { raw::flush_endpoint(self, Options::new()) }, ())
    }

    /// Waits for the endpoint's operations, and then until the peer's kernel, ring or adapter holds
    /// every byte. After that this process may exit. Past `UCX_CLOSE_TIMEOUT` it closes by force.
    ///
    /// The peer's own endpoint to this worker stays usable.
    pub fn close(self) -> Request {
        let shared = Rc::clone(&self.shared);
        // SAFETY: There is no callback.
        Request::new(&shared, unsafe { raw::close(self, Options::new()) }, (), drop)
    }

    /// Closes by force: its operations are cancelled, and what was sent may not arrive. The peer's
    /// endpoint, if it shares the connection, fails.
    pub fn abort(self) {
        self.shared.engine().into_iter().for_each(|mut engine| engine.abort(self.id));
    }

    /// Fails, with the reason, once a progress has found the peer to be gone.
    pub fn status(&self) -> Result<()> {
        self.shared.engine()?.status(self.id)
    }

    /// The lanes and thresholds, and why other transports are not used. It waits for the connection
    /// to come up.
    pub fn report(&self) -> Result<EndpointReport> {
        self.shared.engine()?.report(self.id)
    }

    #[inline(always)]
    fn request<B: Send>(&self, posted: Result<Posted>, buffer: B) -> Request<B> {
        Request::new(&self.shared, posted, buffer, drop::<Summary>)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let Ok(mut engine) = self.shared.engine() else { return };
        if self.is_owner
            && let Ok(Posted::Pending(token)) = engine.close(self.id, false, Options::new())
        {
            engine.disown(token.0, None);
        }
        engine.drop_handle(self.id);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("status", &self.status()).finish_non_exhaustive()
    }
}

fn borrowed(bytes: &[u8]) -> Source {
    ptr::from_ref(bytes).into()
}
