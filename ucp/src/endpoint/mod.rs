//! The endpoint.

mod grant;
mod memory;
mod messages;
mod stream;

use std::net::SocketAddr;
use std::{fmt, mem, ptr};

pub use self::grant::Grant;
use crate::counters::EndpointCounters;
use crate::engine::proto::close::{self, ClosePolicy};
use crate::engine::proto::rma;
use crate::engine::{ConnectionId, Engine, owner, stats};
use crate::mode::{Fits, Mode, Single};
use crate::raw::{self, Options, Posted, Source};
use crate::report::EndpointReport;
use crate::worker::Shared;
use crate::{Datatype, Error, Request, Result};

/// A connection from a worker to one peer.
///
/// A send that has completed will arrive with no further progress here, as long as the endpoint is
/// open. If the peer dies, each pending operation fails, and so does each later one once a
/// progress has noticed.
///
/// A blocking call gives up at its deadline if the operation can still be
/// [cancelled](Request::cancel). Otherwise it goes on waiting, since the buffer is in use.
///
/// Dropping an endpoint never blocks: it closes in the background, once its operations have ended.
pub struct Endpoint<M: Mode = Single> {
    pub(crate) shared: Shared<M>,
    pub(crate) id: ConnectionId,
    serial: u64,
    /// Whether the program made the connection with this endpoint, which then keeps it open.
    is_owner: bool,
}

/// Ordering and closing.
impl<M: Mode> Endpoint<M> {
    /// Makes the accesses that were posted so far take effect before any later operation.
    pub fn fence(&self) -> Result<()> {
        rma::fence(&mut *self.shared.engine()?, self.id)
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
        self.is_owner |= self.shared.engine().is_ok_and(|mut engine| engine.adopt(self.id));
        self.close()
    }

    /// Closes by force: its operations are cancelled, and what was sent may not arrive. The peer's
    /// endpoint, if it shares the connection, fails.
    pub fn abort(self) {
        self.shared.engine().into_iter().for_each(|mut engine| engine.abort(self.id));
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
        self.shared.engine()?.set_failure_handler(self.id, Box::new(handler));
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
        self.shared.peek()?.status(self.id)
    }

    /// The local and the peer's socket address, if the endpoint was accepted, or was dialled and
    /// has come up. This does not wait.
    pub fn socket_addresses(&self) -> Result<Option<(SocketAddr, SocketAddr)>> {
        Ok(self.shared.engine()?.socket_addresses(self.id))
    }

    /// The peer, the lanes and thresholds, and why other transports are not used. It waits for the
    /// connection to come up.
    pub fn report(&self) -> Result<EndpointReport> {
        Ok(self.shared.wired_up(self.id)?.report(self.id))
    }

    /// The endpoint's counters.
    pub fn counters(&self) -> Result<EndpointCounters> {
        Ok(stats::endpoint_counters(&*self.shared.peek()?, self.id))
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
        engine.take_ownership(id);
        Ok(Self { shared: shared.clone(), id, serial: engine.add_handle(id), is_owner: true })
    }

    /// An endpoint that shares a connection without keeping that open.
    pub(crate) fn non_owning(shared: &Shared<M>, id: ConnectionId) -> Result<Self> {
        let serial = shared.peek()?.add_handle(id);
        Ok(Self { shared: shared.clone(), id, serial, is_owner: false })
    }

    pub(crate) fn begin_close(&mut self, policy: ClosePolicy, options: Options) -> Result<Posted> {
        let mut engine = self.shared.engine()?;
        if mem::take(&mut self.is_owner) {
            close::close(&mut engine, self.id, policy, true, options)
        } else {
            close::close_handle(&mut engine, self.id, options)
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

impl<M: Mode> Drop for Endpoint<M> {
    fn drop(&mut self) {
        let Ok(mut engine) = self.shared.engine() else { return };
        if self.is_owner
            && let Ok(Posted::Pending(token)) =
                close::close(&mut engine, self.id, ClosePolicy::AwaitAll, false, Options::new())
        {
            owner::detach(&mut engine, token.0, None);
        }
        close::drop_handle(&mut engine, self.id);
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("status", &self.status()).finish_non_exhaustive()
    }
}

fn borrowed(bytes: &[u8]) -> Source {
    ptr::from_ref(bytes).into()
}
