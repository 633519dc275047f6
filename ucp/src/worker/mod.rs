//! The worker: a set of transport interfaces that progress together.

mod background;
mod builder;
mod cell;
#[cfg(feature = "tokio")]
mod driver;
mod events;
mod handlers;
mod serialized;
mod shared;
mod sleep;
mod sleepers;
mod wait;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Once;
use std::time::{Duration, Instant};

pub use self::builder::WorkerBuilder;
pub(crate) use self::cell::Guard;
#[cfg(feature = "tokio")]
pub(crate) use self::driver::{Driver, Next};
pub use self::events::{Timer, Trigger};
pub(crate) use self::handlers::Change;
pub use self::serialized::{Parkable, Parked, SerializedWorker};
pub(crate) use self::shared::Shared;
pub use self::sleep::Alarm;
use self::sleep::WakeupSet;
use crate::counters::WorkerCounters;
use crate::engine::owner::OnDrop;
use crate::engine::proto::watch::{self, Subject};
use crate::engine::proto::{listener, rma, stream, tag};
use crate::engine::{Engine, stats};
use crate::mode::{Fits, Mode, Single};
use crate::raw::{self, Options};
use crate::wireup::PortOpener;
use crate::{
    ActiveMessage, Address, ConnectionRequest, DatatypeMut, Endpoint, Features, HeldMessage,
    Listener, Notice, Pending, Request, Result, TagFilter, TagInfo,
};

/// Sends, receives, and serves its peers, whenever it [progresses](Self::progress).
///
/// Its [mode](crate::mode) says which threads may use it. It shares no lock with other workers.
/// Peers can connect to it while it does not progress.
///
/// Dropping it cancels its operations and closes its endpoints by force. To be sure that what was
/// sent arrives, [close](Endpoint::close) them first. If a peer is stopped while it copies into the
/// buffer of a receive, dropping waits until that peer goes on or dies.
pub struct Worker<M: Mode = Single> {
    pub(crate) shared: Shared<M>,
    pub(crate) address: Address,
    /// The TCP port opens when the address is first taken.
    port: (Once, PortOpener),
    wakeup: Option<WakeupSet>,
}

impl<M: Mode> Worker<M> {
    fn new(choices: WorkerBuilder) -> Result<Self> {
        let context = choices.context.in_this_process()?;
        let may_sleep = context.0.features.contains(Features::WAKEUP);
        let (engine, address, port) =
            Engine::start(context, choices.name, choices.client_id, M::NAME)?;
        let wakeup = may_sleep.then(|| WakeupSet::new(&engine)).transpose()?;
        Ok(Self { shared: Shared::new(engine), address, port: (Once::new(), port), wakeup })
    }

    /// The address with which peers connect to this worker. Until the first call, the worker listens on
    /// no TCP port.
    pub fn address(&self) -> &Address {
        self.port.0.call_once(|| self.port.1.open());
        &self.address
    }

    /// Makes an endpoint to the worker at `address`, which may be this one.
    ///
    /// It returns at once. The endpoint connects at its first use, which includes asking for its
    /// [status](Endpoint::status) or for [news of its failure](Endpoint::on_failure). Operations wait,
    /// in order, until the connection is up, and fail if it cannot be made. If the peer connects to
    /// this worker too, the two share one connection.
    pub fn connect(&self, address: &Address) -> Result<Endpoint<M>> {
        Endpoint::owner(&self.shared, |engine| engine.connect(address, Default::default()))
    }

    /// Listens for clients at `address`, which may be IPv4 or IPv6, unspecified, or have port 0.
    /// Anyone who can reach it may ask to connect.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener<M>> {
        let (id, address) = listener::open(&mut *self.shared.engine()?, address)?;
        Ok(Listener { shared: self.shared.clone(), id, address })
    }

    /// Connects to the listener at `address`. The endpoint leads to whichever worker accepts it.
    ///
    /// It returns at once, as [`Self::connect`] does. No other IP address is dialled, but within
    /// one host the data still takes shared memory.
    pub fn dial(&self, address: SocketAddr) -> Result<Endpoint<M>> {
        Endpoint::owner(&self.shared, |engine| engine.dial(address, None, Default::default()))
    }

    /// Makes an endpoint to the client that sent `request`. Any worker may accept any request.
    pub fn accept(&self, request: ConnectionRequest) -> Result<Endpoint<M>> {
        Endpoint::owner(&self.shared, |engine| {
            engine.accept((request.0, request.1), Default::default())
        })
    }

    /// Does what can be done without blocking, runs handlers and callbacks, and returns zero if
    /// there was nothing. Called from a handler or callback, it does nothing.
    ///
    /// If a handler panics, the panic goes on from here, and the worker is still usable.
    #[inline(never)]
    pub fn progress(&self) -> usize {
        self.shared.progress()
    }

    /// Receives the first message, from any peer, whose tag `filter` accepts. Messages from one
    /// endpoint match in the order in which they were sent, and receives in the order of posting.
    ///
    /// Dropping the request loses no message: the next receive gets it. If this one had cut it short, the
    /// next fails in its place.
    #[inline(always)]
    pub fn tag_receive<B: DatatypeMut>(
        &self,
        buffer: B,
        filter: impl Into<TagFilter>,
    ) -> Request<B, TagInfo, M> {
        let (filter, options) = (filter.into(), Options { is_returnable: true, ..Options::new() });
        // SAFETY: The request keeps the buffer until the operation ends.
        Request::post(
            &self.shared,
            buffer,
            TagInfo::from,
            #[inline(always)]
            |buffer| unsafe { raw::tag_receive(self, buffer.sink(), filter, options) },
        )
        .on_drop(OnDrop::ReturnMessage)
    }

    /// Copies out a matching message if an earlier progress has brought one. A rendezvous stays
    /// queued, and gives [`Error::TooLargeToTry`](crate::Error::TooLargeToTry).
    pub fn try_tag_receive(
        &self,
        buffer: &mut [u8],
        filter: impl Into<TagFilter>,
    ) -> Result<Option<TagInfo>> {
        let filter = filter.into();
        Ok(tag::try_receive(&mut *self.shared.engine()?, buffer, filter)?.map(TagInfo::from))
    }

    /// Waits for a matching message. At the deadline, one that is under way is left for the next receive.
    pub fn tag_receive_blocking(
        &self,
        buffer: &mut [u8],
        filter: impl Into<TagFilter>,
        deadline: Option<Instant>,
    ) -> Result<TagInfo> {
        let filter = filter.into();
        // SAFETY: `block_filling` returns only when the operation has let go of the buffer.
        self.shared
            .block_filling(buffer, deadline, |sink, options| unsafe {
                raw::tag_receive(self, sink, filter, options)
            })
            .map(TagInfo::from)
    }

    /// Describes the first matching message, and leaves it queued. This does not progress.
    pub fn tag_probe(&self, filter: impl Into<TagFilter>) -> Result<Option<TagInfo>> {
        let filter = filter.into();
        Ok(tag::probe(&*self.shared.peek()?, filter)?.map(TagInfo::from))
    }

    /// Dequeues the first matching message, so that the caller can size a buffer for it.
    pub fn tag_take(&self, filter: impl Into<TagFilter>) -> Result<Option<HeldMessage<M>>> {
        let filter = filter.into();
        let held = tag::take(&mut *self.shared.engine()?, filter)?;
        Ok(held.map(|held| HeldMessage { shared: self.shared.clone(), held }))
    }

    /// Waits for a matching message, and takes it. Dropping the future loses no message.
    pub async fn next_tagged(&self, filter: impl Into<TagFilter>) -> Result<HeldMessage<M>> {
        let filter = filter.into();
        self.await_unexpected(|| self.tag_take(filter)).await
    }

    /// Registers `handler` for active messages with this `id`, in place of any earlier one. It runs
    /// in [`Self::progress`]. A message that has no handler is dropped, with a warning and a count, and
    /// its send fails if that still waits.
    ///
    /// A handler may post operations and close endpoints, but not wait.
    pub fn on_active_message(
        &self,
        id: u16,
        handler: impl FnMut(ActiveMessage<'_, M>) + Fits<M> + 'static,
    ) -> Result<()> {
        // SAFETY: The handler fits the mode.
        unsafe { raw::on_active_message(self, id, handler) }
    }

    /// Registers `handler` to run in a progress when a peer's [`put_notify`](Endpoint::put_notify)
    /// has landed.
    pub fn on_notice(&self, handler: impl FnMut(Notice<'_, M>) + Fits<M> + 'static) -> Result<()> {
        self.shared.peek()?.require(Features::RMA)?;
        self.shared.change_handlers(Change::Notices(Box::new(handler)))
    }

    /// Returns an endpoint for each stream with unread bytes, even if the program has made none or
    /// the peer has gone. These can read and reply; closing one only flushes. This does not
    /// progress.
    pub fn ready_streams(&self) -> Result<Vec<Endpoint<M>>> {
        let _lock = self.shared.cell.lock()?;
        let ready = stream::ready(&mut *self.shared.peek()?)?;
        ready.into_iter().map(|id| Endpoint::non_owning(&self.shared, id)).collect()
    }

    /// Waits until [`Self::ready_streams`] is not empty. Dropping the future loses nothing.
    pub async fn next_ready_streams(&self) -> Result<Vec<Endpoint<M>>> {
        self.await_unexpected(|| Ok(Some(self.ready_streams()?).filter(|all| !all.is_empty())))
            .await
    }

    /// Calls `look` again whenever something arrives that no receive was posted for.
    async fn await_unexpected<T>(&self, look: impl Fn() -> Result<Option<T>>) -> Result<T> {
        loop {
            let posted = {
                // No other thread may progress between the call of `look` and posting the watch.
                let _lock = self.shared.cell.lock()?;
                if let Some(found) = look()? {
                    return Ok(found);
                }
                watch::post(&mut *self.shared.peek()?, Subject::Unexpected, Options::new())
            };
            Request::new(&self.shared, Ok(posted)).await?;
        }
    }

    /// The counters of the worker and its endpoints.
    pub fn counters(&self) -> Result<WorkerCounters> {
        Ok(stats::counters(&*self.shared.peek()?))
    }

    /// Lists the pending operations, oldest first, and what each awaits. `UCX_WATCHDOG` logs them.
    pub fn pending(&self) -> Result<Vec<Pending>> {
        Ok(stats::pending(&mut *self.shared.peek()?, Duration::ZERO, usize::MAX))
    }

    /// Puts a [fence](Endpoint::fence) on every endpoint.
    pub fn fence(&self) -> Result<()> {
        self.shared.engine().map(|mut engine| rma::fence_worker(&mut engine))
    }

    /// [Flushes](Endpoint::flush) every endpoint, and waits for those that are still connecting.
    pub fn flush(&self) -> Request<(), (), M> {
        // SAFETY: There is no callback.
        Request::new(&self.shared, unsafe { raw::flush_worker(self, Options::new()) })
    }
}

impl<M: Mode> Drop for Worker<M> {
    fn drop(&mut self) {
        self.shared.shut_down();
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({})", self.address)
    }
}
