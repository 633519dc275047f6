//! The endpoint.

mod grant;
mod list;
mod memory;
mod messages;
mod stream;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, mem, ptr};

pub use self::grant::Grant;
pub use self::list::Block;
use crate::counters::EndpointCounters;
use crate::engine::connection::UNUSED;
use crate::engine::proto::close::{self, ClosePolicy};
use crate::engine::proto::rma::{self, Wait};
use crate::engine::proto::watch;
use crate::engine::{ConnectionId, Engine, owner, stats};
use crate::mode::{Fits, Mode, Multi, Single};
use crate::raw::{self, Options, Posted, Source};
use crate::report::EndpointReport;
use crate::worker::{Guard, Shared};
use crate::{Datatype, Error, Request, Result};

/// A connection from a worker to one peer.
///
/// A send that has completed will arrive with no further progress here, as long as the endpoint is
/// open. If the peer dies, each pending operation fails, and so does each later one once a
/// progress has noticed.
///
/// A blocking call returns at its deadline, whatever the peer does. A send or a put that the peer has
/// begun to see then gives [`Error::StillSending`], and goes on from a copy.
///
/// Dropping an endpoint never blocks: it closes in the background, once its operations have ended. In the
/// multi-threaded mode it can be cloned. Dropping the last clone then closes, and so does closing any.
pub struct Endpoint<M: Mode = Single> {
    pub(crate) shared: Shared<M>,
    /// The id of its connection, or of its place among the unused endpoints. It changes under the engine's lock.
    id: AtomicU32,
    /// Whether it was closed before its first use. It then has no place in the engine.
    is_discarded: bool,
    serial: u64,
    /// Whether the program made the connection with this endpoint, which then keeps it open.
    is_owner: bool,
}

/// Ordering and closing.
impl<M: Mode> Endpoint<M> {
    /// Makes the accesses that were posted so far take effect before any later operation.
    pub fn fence(&self) -> Result<()> {
        rma::fence(&mut *self.engine()?, self.connection())
    }

    /// Completes when the earlier accesses have taken effect, and the peer's kernel, ring or adapter
    /// holds the earlier messages. This process may then exit and lose no send that has completed. It
    /// fails if an operation since the last flush has. It does not wait for a message to be matched.
    pub fn flush(&self) -> Request<(), (), M> {
        // SAFETY: There is no callback.
        Request::new(&self.shared, unsafe { raw::flush_endpoint(self, Options::new()) })
    }

    /// Waits for the endpoint's operations, and then until the peer's kernel, ring or adapter holds
    /// every byte. After that this process may exit. A live peer is waited for, unless
    /// `UCX_CLOSE_TIMEOUT` is set.
    ///
    /// The peer reads the end of the stream. Its own endpoint to this worker stays usable, but
    /// its stream sends fail once it has heard that nobody reads them.
    pub fn close(mut self) -> Request<(), (), M> {
        if self.discard_if_unused(false) {
            return Request::new(&self.shared, Ok(Posted::Done(Default::default())));
        }
        self.shutdown()
    }

    /// Closes as [`Self::close`] does, but leaves the handle, to read the rest of the peer's stream.
    pub fn shutdown(&mut self) -> Request<(), (), M> {
        let posted = self.begin_close(ClosePolicy::AwaitAll, Options::new());
        Request::new(&self.shared, posted)
    }

    /// Closes as [`Self::close`] does, even if this is a reply endpoint, whose own close only
    /// flushes. It still only flushes if the program has an endpoint of its own on the connection.
    pub fn close_connection(mut self) -> Request<(), (), M> {
        self.is_owner =
            self.is_owner || self.engine().is_ok_and(|mut engine| engine.adopt(self.connection()));
        self.close()
    }

    /// Closes by force: its operations are cancelled, and what was sent may not arrive. The peer's
    /// endpoint, if it shares the connection, fails.
    pub fn abort(mut self) {
        if !self.discard_if_unused(true) {
            self.shared.engine().into_iter().for_each(|mut engine| engine.abort(self.connection()));
        }
    }

    /// Starts to connect, and completes once the connection is up.
    pub fn connected(&self) -> Request<(), (), M> {
        let posted =
            self.engine().and_then(|mut engine| watch::connected(&mut engine, self.connection()));
        Request::new(&self.shared, posted)
    }

    /// Completes when the peer has closed its endpoint, and fails if the connection does first.
    pub fn peer_closed(&self) -> Request<(), (), M> {
        // SAFETY: There is no callback.
        Request::new(&self.shared, unsafe { raw::peer_closed(self, Options::new()) })
    }

    /// Calls `handler` once, in a progress, if the connection fails or has failed. The call comes
    /// after the received data is delivered and the pending operations have ended. The handler
    /// replaces any earlier one, and is dropped uncalled when this side closes.
    pub fn on_failure(&self, handler: impl FnOnce(Error) + Fits<M> + 'static) -> Result<()> {
        self.engine()?.set_failure_handler(self.connection(), Box::new(handler));
        Ok(())
    }
}

/// Queries.
impl<M: Mode> Endpoint<M> {
    /// The id of the connection, unique in the process. It is the same for the program's endpoint,
    /// a reply endpoint, and one from [`Worker::ready_streams`](crate::Worker::ready_streams).
    pub fn id(&self) -> u64 {
        self.serial
    }

    /// Fails, with the reason, once a progress has found the peer to be gone.
    pub fn status(&self) -> Result<()> {
        self.peek()?.status(self.connection())
    }

    /// The local and the peer's socket address, if the endpoint was accepted, or was dialled and
    /// has come up. This does not wait.
    pub fn socket_addresses(&self) -> Result<Option<(SocketAddr, SocketAddr)>> {
        let mut engine = self.shared.engine()?;
        let id = if self.is_discarded { UNUSED } else { self.update_id(&mut engine) };
        Ok(if id < UNUSED { engine.socket_addresses(id) } else { None })
    }

    /// The peer, the lanes and thresholds, and why other transports are not used. It waits for the
    /// connection to come up. In a handler, or if the worker has a driver, it fails after at most 100 ms
    /// instead: await [`Self::connected`] first.
    pub fn report(&self) -> Result<EndpointReport> {
        Ok(self.wired_up()?.report(self.connection()))
    }

    /// The endpoint's counters.
    pub fn counters(&self) -> Result<EndpointCounters> {
        Ok(stats::endpoint_counters(&*self.peek()?, self.connection()))
    }
}

impl<M: Mode> Endpoint<M> {
    /// The program's own endpoint, on the connection that `open` finds or makes.
    pub(crate) fn owner(
        shared: &Shared<M>,
        open: impl FnOnce(&mut Engine) -> Result<ConnectionId>,
    ) -> Result<Self> {
        let mut engine = shared.engine()?;
        let id = open(&mut engine)?;
        crate::engine::proto::stream::list_if_unread(&mut engine, id);
        Ok(Self::new(shared, id, engine.add_owner(id), true))
    }

    /// An endpoint that shares a connection without keeping that open.
    pub(crate) fn non_owning(shared: &Shared<M>, id: ConnectionId) -> Result<Self> {
        let serial = shared.peek()?.add_handle(id);
        Ok(Self::new(shared, id, serial, false))
    }

    fn new(shared: &Shared<M>, id: ConnectionId, serial: u64, is_owner: bool) -> Self {
        Self { shared: shared.clone(), id: id.into(), is_discarded: false, serial, is_owner }
    }

    /// The id of the connection. Unless [`Self::engine`] has been called, no connection may have that id.
    #[inline(always)]
    pub(crate) fn connection(&self) -> ConnectionId {
        self.id.load(Ordering::Relaxed)
    }

    /// The engine, in which this endpoint then has a connection.
    #[inline(always)]
    pub(crate) fn engine(&self) -> Result<Guard<'_, M::Lock>> {
        let mut engine = self.shared.engine()?;
        if self.connection() >= UNUSED {
            self.connect(&mut engine)?;
        }
        Ok(engine)
    }

    /// As [`Self::engine`], but this wakes no sleeper once there is a connection.
    fn peek(&self) -> Result<Guard<'_, M::Lock>> {
        if self.connection() >= UNUSED { self.engine() } else { self.shared.peek() }
    }

    /// The engine, once the connection is up.
    pub(crate) fn wired_up(&self) -> Result<Guard<'_, M::Lock>> {
        drop(self.engine()?);
        self.shared.wired_up(self.connection())
    }

    #[cold]
    #[inline(never)]
    fn connect(&self, engine: &mut Engine) -> Result<()> {
        if self.is_discarded {
            return Err(Error::Closed);
        }
        self.start_connecting(engine);
        if engine.expects_instant_connection(self.connection()) {
            rma::await_briefly(engine, self.connection(), Wait::Connection);
        }
        Ok(())
    }

    pub(crate) fn start_connecting(&self, engine: &mut Engine) {
        self.id.store(engine.connect_unused(self.connection()), Ordering::Relaxed);
    }

    /// Takes up the connection that the peer has made for this endpoint, if any, and returns the id.
    pub(crate) fn update_id(&self, engine: &mut Engine) -> ConnectionId {
        self.id.store(engine.update_id(self.connection()), Ordering::Relaxed);
        self.connection()
    }

    /// Closes the endpoint if it has never been used, and says whether it did. Only dropping it may follow.
    pub(crate) fn discard_if_unused(&mut self, is_forced: bool) -> bool {
        if !self.is_discarded
            && self.connection() >= UNUSED
            && let Ok(mut engine) = self.shared.engine()
        {
            let id = self.update_id(&mut engine);
            self.is_discarded = engine.close_unused(id, is_forced);
        }
        self.is_discarded
    }

    pub(crate) fn begin_close(&mut self, policy: ClosePolicy, options: Options) -> Result<Posted> {
        let is_owner = mem::take(&mut self.is_owner);
        let mut engine = self.engine()?;
        if is_owner && engine.gives_up_ownership(self.connection(), false) {
            close::close(&mut engine, self.connection(), policy, true, options)
        } else {
            close::close_handle(&mut engine, self.connection(), options)
        }
    }

    /// Posts a send of `buffer` with `post`, and marks it volatile if the buffer is.
    #[inline(always)]
    fn post_send<B: Datatype>(
        &self,
        buffer: B,
        post: impl FnOnce(Source, Options) -> Result<Posted>,
    ) -> Request<B, (), M> {
        Request::post(
            &self.shared,
            buffer,
            drop,
            #[inline(always)]
            |buffer| {
                post(
                    buffer.source(),
                    Options { is_volatile: buffer.has_volatile_bytes(), ..Options::new() },
                )
            },
        )
    }
}

/// Cloning an endpoint is a use of it, and so connects it. A clone that a pack callback makes is closed.
impl Clone for Endpoint<Multi> {
    fn clone(&self) -> Self {
        let added =
            self.engine().map(|mut engine| engine.add_clone(self.connection(), self.is_owner));
        let id = if added.is_ok() { self.connection() } else { ConnectionId::MAX };
        let mut clone = Self::new(&self.shared, id, self.serial, self.is_owner);
        clone.is_discarded = added.is_err();
        clone
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    fn drop(&mut self) {
        if self.discard_if_unused(false) {
            return;
        }
        let Ok(mut engine) = self.shared.engine() else { return };
        if self.is_owner
            && engine.gives_up_ownership(self.connection(), true)
            && let Ok(Posted::Pending(token)) = close::close(
                &mut engine,
                self.connection(),
                ClosePolicy::AwaitAll,
                false,
                Options::new(),
            )
        {
            owner::detach(&mut engine, token.0, None);
        }
        close::drop_handle(&mut engine, self.connection());
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = (self.connection() < UNUSED).then(|| self.status());
        f.debug_struct("Endpoint")
            .field("status", &status.unwrap_or(Ok(())))
            .finish_non_exhaustive()
    }
}

fn borrowed(bytes: &[u8]) -> Source {
    ptr::from_ref(bytes).into()
}
