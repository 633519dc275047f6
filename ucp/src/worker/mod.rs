//! The worker: one thread's share of the transports.

mod shared;
mod sleep;
mod wait;

use std::fmt;
use std::rc::Rc;
use std::time::Instant;

pub(crate) use self::shared::Shared;
pub use self::sleep::Alarm;
use self::sleep::Bed;
use crate::engine::Engine;
use crate::raw::{self, Options};
use crate::{
    ActiveMessage, Address, BufferMut, Context, Endpoint, Features, HeldMessage, Request, Result,
    TagFilter, TagInfo,
};

/// Sends, receives, and serves its peers, whenever it [progresses](Self::progress).
///
/// A worker stays on the thread that made it, and shares no lock with other workers. Peers can
/// connect to it while it does not progress.
///
/// Dropping it cancels its operations and closes its endpoints by force. To be sure that what was
/// sent arrives, [close](Endpoint::close) them first.
pub struct Worker {
    pub(crate) shared: Rc<Shared>,
    address: Address,
    bed: Option<Bed>,
}

impl Worker {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let (engine, address) = Engine::new(context)?;
        let bed =
            context.0.features.contains(Features::WAKEUP).then(|| Bed::new(&engine)).transpose()?;
        Ok(Self { shared: Rc::new(Shared::new(engine)), address, bed })
    }

    /// What peers need to connect to it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Makes an endpoint to the worker at `address`, which may be this one.
    ///
    /// It returns at once. Operations wait, in order, until the connection is up, and fail if it
    /// cannot be made. If the peer connects to this worker too, the two share one connection.
    pub fn connect(&self, address: &Address) -> Result<Endpoint> {
        let id = self.shared.engine()?.connect(address)?;
        Ok(Endpoint { shared: Rc::clone(&self.shared), id, is_owner: true })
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
    #[inline]
    pub fn tag_receive<B: BufferMut>(
        &self,
        mut buffer: B,
        filter: impl Into<TagFilter>,
    ) -> Request<B, TagInfo> {
        // SAFETY: The request keeps the buffer until the operation ends.
        let posted = unsafe {
            raw::tag_receive(self, buffer.bytes_mut().into(), filter.into(), Options::new())
        };
        Request::new(&self.shared, posted, buffer, TagInfo::from)
    }

    /// Copies out such a message if an earlier progress has brought one. One that has only been
    /// announced stays, and gives [`Error::TooLargeToTry`](crate::Error::TooLargeToTry).
    pub fn try_tag_receive(
        &self,
        buffer: &mut [u8],
        filter: impl Into<TagFilter>,
    ) -> Result<Option<TagInfo>> {
        let filter = filter.into();
        Ok(self.shared.engine()?.try_tag_receive(buffer, filter)?.map(TagInfo::from))
    }

    /// Waits for such a message. At the deadline the receive is withdrawn, unless it has matched.
    pub fn tag_receive_blocking(
        &self,
        buffer: &mut [u8],
        filter: impl Into<TagFilter>,
        deadline: Option<Instant>,
    ) -> Result<TagInfo> {
        let (sink, filter) = ((&raw mut *buffer).into(), filter.into());
        // SAFETY: `block` returns only when the operation has ended.
        self.shared
            .block(deadline, |options| unsafe { raw::tag_receive(self, sink, filter, options) })
            .map(TagInfo::from)
    }

    /// Tells of the message that such a receive would match now, and leaves it. This does not progress.
    pub fn tag_probe(&self, filter: impl Into<TagFilter>) -> Result<Option<TagInfo>> {
        let filter = filter.into();
        Ok(self.shared.engine()?.probe(filter)?.map(TagInfo::from))
    }

    /// Takes that message out of matching, so that the caller can make a buffer of its size.
    pub fn tag_take(&self, filter: impl Into<TagFilter>) -> Result<Option<HeldMessage>> {
        let filter = filter.into();
        let held = self.shared.engine()?.hold_tagged(filter)?;
        Ok(held.map(|held| HeldMessage { shared: Rc::clone(&self.shared), held }))
    }

    /// Has `handler` called, in [`Self::progress`], for each active message with this `id`. It
    /// replaces any earlier handler. A message that has none is dropped, with a warning.
    ///
    /// A handler may post operations and close endpoints, but not wait.
    pub fn on_active_message(
        &self,
        id: u16,
        handler: impl FnMut(ActiveMessage<'_>) + 'static,
    ) -> Result<()> {
        self.shared.engine()?.require(Features::AM)?;
        self.shared.change_handlers(Some((id, Box::new(handler))));
        Ok(())
    }

    /// [Flushes](Endpoint::flush) every endpoint, and waits for those that are still connecting.
    pub fn flush(&self) -> Request {
        // SAFETY: There is no callback.
        Request::new(&self.shared, unsafe { raw::flush_worker(self, Options::new()) }, (), drop)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.shut_down();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({})", self.address)
    }
}
