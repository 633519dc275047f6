//! Put, get and atomic operations.

use std::time::Instant;

use super::{Endpoint, borrowed};
use crate::engine::proto::rma::{self, Wait};
use crate::memory::PackedKey;
use crate::mode::Mode;
use crate::raw::{self, Options};
use crate::{AtomicOperation, Datatype, DatatypeMut, Error, RemoteKey, Request, Result, Word};

/// Remote memory. Where no lane can do an access natively it goes by message, and the peer must
/// progress for it to happen. Accesses may take effect in any order, unless a
/// [fence](Self::fence) stands between them.
impl<M: Mode> Endpoint<M> {
    /// Unpacks the [packed key](crate::Region::packed_key) of one of the peer's regions.
    ///
    /// It waits for the connection to come up, and perhaps for the peer's service thread. The peer
    /// need not progress. In a handler, or if the worker has a driver, each wait is at most 100 ms, and
    /// the operations that use the key wait instead.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        let packed = PackedKey::from_bytes(packed)?;
        if self.shared.must_not_block()? {
            self.status()?;
            return self.unpack_key_briefly(packed);
        }
        let mut engine = self.wired_up()?;
        let key = rma::unpack_key(&mut engine, self.connection(), packed)?;
        rma::await_key(&engine, self.connection(), &key.0).map(|()| key)
    }

    pub(crate) fn unpack_key_briefly(&self, packed: PackedKey) -> Result<RemoteKey> {
        let mut engine = self.shared.engine()?;
        self.start_connecting(&mut engine);
        rma::await_briefly(&mut engine, self.connection(), Wait::Connection);
        let key = rma::unpack_key(&mut engine, self.connection(), packed)?;
        rma::await_briefly(&mut engine, self.connection(), Wait::Key(&key.0));
        Ok(key)
    }

    /// Writes `buffer` into the peer's region, from `offset`. It completes when the buffer is free;
    /// a [flush](Self::flush) tells that it has landed. Its last byte lands last, and an aligned
    /// word of 2, 4 or 8 bytes lands whole, unless an RDMA adapter stores it in pieces.
    #[inline]
    pub fn put<B: Datatype>(&self, buffer: B, key: &RemoteKey, offset: u64) -> Request<B, (), M> {
        // SAFETY: The request keeps the buffer until the operation ends.
        self.post_send(
            buffer,
            #[inline(always)]
            |source, options| unsafe { raw::put(self, source, key, offset, options) },
        )
    }

    /// Puts `buffer`. Once it has landed, the peer's [handler](crate::Worker::on_notice) gets
    /// `notice`, in order with this endpoint's messages. A failed or refused put sends none.
    pub fn put_notify<B: Datatype>(
        &self,
        buffer: B,
        key: &RemoteKey,
        offset: u64,
        notice: u32,
    ) -> Request<B, (), M> {
        // SAFETY: The request keeps the buffer until the operation ends.
        self.post_send(buffer, |source, options| unsafe {
            raw::put_notify(self, source, key, offset, notice, options)
        })
    }

    /// Puts a copy of `bytes` now and returns `true`, or does nothing.
    pub fn try_put(&self, bytes: &[u8], key: &RemoteKey, offset: u64) -> Result<bool> {
        rma::try_put(&mut *self.engine()?, self.connection(), bytes, &key.0, offset)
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
        if deadline.is_some() && self.shared.peek()?.may_repeat_accesses(self.connection()) {
            // SAFETY: `block_on_copy` keeps the copy until the operation ends.
            let post = |copy: *mut [u8], options| unsafe {
                raw::put(self, copy.cast_const().into(), key, offset, options)
            };
            return self
                .shared
                .block_on_copy(bytes, (deadline, Error::StillSending), post)
                .map(drop);
        }
        // SAFETY: `block_sending` returns only when the operation no longer uses the bytes.
        let post = |options| unsafe { raw::put(self, borrowed(bytes), key, offset, options) };
        self.shared.block_sending(bytes, deadline, post)
    }

    /// Fills `buffer` from the peer's region, from `offset`.
    #[inline]
    pub fn get<B: DatatypeMut>(
        &self,
        buffer: B,
        key: &RemoteKey,
        offset: u64,
    ) -> Request<B, (), M> {
        // SAFETY: The request keeps the buffer until the operation ends.
        Request::post(
            &self.shared,
            buffer,
            drop,
            #[inline(always)]
            |buffer| unsafe { raw::get(self, buffer.sink(), key, offset, Options::new()) },
        )
    }

    /// Fills `buffer` from the peer's region, and waits for that to complete.
    #[inline]
    pub fn get_blocking(
        &self,
        buffer: &mut [u8],
        key: &RemoteKey,
        offset: u64,
        deadline: Option<Instant>,
    ) -> Result<()> {
        if deadline.is_some() && self.shared.peek()?.may_repeat_accesses(self.connection()) {
            // SAFETY: `block_on_copy` keeps the copy until the operation ends.
            let post = |copy: *mut [u8], options| unsafe {
                raw::get(self, copy.into(), key, offset, options)
            };
            let copy = self.shared.block_on_copy(buffer, (deadline, Error::DeadlinePassed), post);
            return copy.map(|copy| buffer.copy_from_slice(&copy));
        }
        // SAFETY: `block_filling` returns only when the operation has let go of the buffer.
        self.shared
            .block_filling(buffer, deadline, |sink, options| unsafe {
                raw::get(self, sink, key, offset, options)
            })
            .map(drop)
    }

    /// Applies `operation` to the aligned word at `offset`, atomically for all peers and, unless the
    /// owner has `UCX_ATOMIC_MODE=device`, for its processor. It is known to have happened after a flush.
    pub fn atomic<W: Word>(
        &self,
        operation: AtomicOperation<W>,
        key: &RemoteKey,
        offset: u64,
    ) -> Request<(), (), M> {
        // SAFETY: There is no callback.
        Request::new(&self.shared, unsafe {
            raw::atomic(self, operation.into(), false, key, offset, Options::new())
        })
    }

    /// Applies `operation` as [`Self::atomic`] does, and returns the word's earlier value.
    pub fn fetch_atomic<W: Word>(
        &self,
        operation: AtomicOperation<W>,
        key: &RemoteKey,
        offset: u64,
    ) -> Request<(), W, M> {
        // SAFETY: There is no callback.
        let posted =
            unsafe { raw::atomic(self, operation.into(), true, key, offset, Options::new()) };
        Request::post(&self.shared, (), |summary| W::truncate(summary.word), |()| posted)
    }
}
