//! Operations on bare pointers, with completion callbacks: the base of the safe forms.
//!
//! # Safety
//!
//! Every operation here has one contract. Its buffer must stay valid until the operation has ended:
//! until the call returns anything but [`Posted::Pending`], or the callback runs, or [`test()`]
//! gives a result. A [`Sink`] must not be touched meanwhile, nor a [`Source`] changed. Dropping the
//! [`Worker`] ends every operation, and runs the callbacks.

use std::{fmt, ptr};

use ucs::ptr_map::Key;
use uct::Flags;
pub use uct::{Atomic, Width};

use crate::engine::Data;
use crate::{
    Access, ActiveMessage, Context, Endpoint, HeldMessage, Region, RemoteKey, Result, TagFilter,
    Worker,
};

/// What a call did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// The operation is complete, and there is no callback.
    Done(Summary),
    /// It ends in a later [`Worker::progress`]. Unless it has a callback, [`test()`] or [`forget`]
    /// must free its token.
    Pending(Token),
}

/// Names a pending operation. One that is stale names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub(crate) Key);

/// What an operation learned. A field that does not apply to it means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The tag of a received message, or the value that an atomic operation fetched.
    pub word: u64,
    /// The length of a received message.
    pub length: usize,
}

/// How an operation is carried out, and who hears of its end.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(crate) callback: Option<Callback>,
    pub(crate) flags: Flags,
}

impl Options {
    /// No callback, and a send may wait until the next progress to share a system call.
    #[inline]
    pub const fn new() -> Self {
        Self { callback: None, flags: Flags::MAY_WAIT }
    }

    /// Has `function` called with `context` when a pending operation ends. It may use the worker,
    /// but not wait.
    #[inline]
    pub const fn callback(
        self,
        function: unsafe fn(*mut (), Result<Summary>),
        context: *mut (),
    ) -> Self {
        Self { callback: Some(Callback { function, context }), ..self }
    }

    /// Has a send go at once, for a caller that is about to wait for it.
    #[inline]
    pub const fn write_through(self) -> Self {
        // A transport that is full then refuses it, and it waits where it can be cancelled.
        Self { flags: Flags::UNTRACKED, ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Callback {
    pub function: unsafe fn(*mut (), Result<Summary>),
    pub context: *mut (),
}

/// Data that is made piece by piece as it is sent. It must not panic, or use the worker.
pub trait Pack {
    /// The number of bytes. It must not change.
    fn size(&self) -> usize;
    /// Fills `room` with the bytes from `offset`. A piece may be asked for twice.
    fn pack(&mut self, offset: usize, room: &mut [u8]);
}

/// A destination that takes data piece by piece. It must not panic, or use the worker.
pub trait Unpack {
    /// The most bytes that it takes. It must not change.
    fn size(&self) -> usize;
    /// Takes the `bytes` at `offset`.
    fn unpack(&mut self, offset: usize, bytes: &[u8]);
}

/// The bytes that an operation sends.
pub struct Source(pub(crate) Data);

impl Source {
    /// `length` bytes at `pointer`.
    #[inline]
    pub fn new(pointer: *const u8, length: usize) -> Self {
        Self(Sink::new(pointer.cast_mut(), length).0)
    }

    /// Bytes that `data` makes.
    pub fn packed(data: Box<dyn Pack>) -> Self {
        Self(Data::Pack(data))
    }
}

impl From<*const [u8]> for Source {
    #[inline]
    fn from(bytes: *const [u8]) -> Self {
        Self::new(bytes.cast(), bytes.len())
    }
}

/// Where an operation puts what it receives.
pub struct Sink(pub(crate) Data);

impl Sink {
    /// `length` bytes at `pointer`, which may be null if there are none.
    #[inline]
    pub fn new(pointer: *mut u8, length: usize) -> Self {
        Self(Data::Contiguous {
            pointer: if length == 0 { ptr::dangling_mut() } else { pointer },
            length,
        })
    }

    /// Bytes that `data` takes.
    pub fn unpacked(data: Box<dyn Unpack>) -> Self {
        Self(Data::Unpack(data))
    }
}

impl From<*mut [u8]> for Sink {
    #[inline]
    fn from(bytes: *mut [u8]) -> Self {
        Self::new(bytes.cast(), bytes.len())
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({} bytes)", self.0.len())
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sink({} bytes)", self.0.len())
    }
}

/// See [`Endpoint::tag_send`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn tag_send(
    endpoint: &Endpoint,
    source: Source,
    tag: u64,
    options: Options,
) -> Result<Posted> {
    let mut engine = endpoint.shared.engine()?;
    let heading = engine.tag_heading(tag)?;
    // SAFETY: The caller's promise.
    unsafe { engine.send(endpoint.id, heading, source.0, options) }
}

/// See [`Endpoint::tag_send_sync`].
///
/// # Safety
/// The [module's](self#safety) contract.
pub unsafe fn tag_send_sync(
    endpoint: &Endpoint,
    source: Source,
    tag: u64,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller's promise.
    unsafe { endpoint.shared.engine()?.send_synchronously(endpoint.id, tag, source.0, options) }
}

/// See [`HeldMessage::receive`].
///
/// # Safety
/// The [module's](self#safety) contract.
pub unsafe fn held_receive(
    mut message: HeldMessage,
    sink: Sink,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller's promise.
    unsafe { message.shared.engine()?.receive_held(&mut message.held, sink.0, options) }
}

/// See [`Worker::tag_receive`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn tag_receive(
    worker: &Worker,
    sink: Sink,
    filter: TagFilter,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller's promise.
    unsafe { worker.shared.engine()?.tag_receive(sink.0, filter, options) }
}

/// See [`Endpoint::am_send`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn am_send(
    endpoint: &Endpoint,
    id: u16,
    header: &[u8],
    source: Source,
    options: Options,
) -> Result<Posted> {
    let mut engine = endpoint.shared.engine()?;
    let heading = engine.am_heading(id, header)?;
    // SAFETY: The caller's promise.
    unsafe { engine.send(endpoint.id, heading, source.0, options) }
}

/// See [`ActiveMessage::receive`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline]
pub unsafe fn am_receive(
    mut message: ActiveMessage<'_>,
    sink: Sink,
    options: Options,
) -> Result<Posted> {
    let (mut engine, connection) = (message.shared.engine()?, message.connection);
    // SAFETY: The caller's promise.
    unsafe { engine.am_receive(connection, message.take_body(), sink.0, options) }
}

/// See [`Endpoint::put`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn put(
    endpoint: &Endpoint,
    source: Source,
    key: &RemoteKey,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller's promise.
    unsafe { endpoint.shared.engine()?.put(endpoint.id, source.0, &key.0, offset, options) }
}

/// See [`Endpoint::get`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn get(
    endpoint: &Endpoint,
    sink: Sink,
    key: &RemoteKey,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller's promise.
    unsafe { endpoint.shared.engine()?.get(endpoint.id, sink.0, &key.0, offset, options) }
}

/// See [`Endpoint::atomic`] and, if it `fetches`, [`Endpoint::fetch_atomic`].
///
/// # Safety
/// A callback must be safe to call.
#[inline]
pub unsafe fn atomic(
    endpoint: &Endpoint,
    atomic: Atomic,
    fetches: bool,
    key: &RemoteKey,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    endpoint.shared.engine()?.atomic(endpoint.id, (atomic, fetches), &key.0, offset, options)
}

/// See [`Endpoint::flush`].
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn flush_endpoint(endpoint: &Endpoint, options: Options) -> Result<Posted> {
    endpoint.shared.engine()?.flush_endpoint(endpoint.id, options)
}

/// See [`Worker::flush`].
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn flush_worker(worker: &Worker, options: Options) -> Result<Posted> {
    worker.shared.engine()?.flush_worker(options)
}

/// See [`Endpoint::close`].
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn close(mut endpoint: Endpoint, options: Options) -> Result<Posted> {
    let was_owner = std::mem::take(&mut endpoint.is_owner);
    let mut engine = endpoint.shared.engine()?;
    if was_owner {
        engine.close(endpoint.id, true, options)
    } else {
        engine.flush_endpoint(endpoint.id, options)
    }
}

/// The result of an operation without a callback, once it has ended. That frees its token.
#[inline]
pub fn test(worker: &Worker, token: Token) -> Option<Result<Summary>> {
    worker
        .shared
        .engine()
        .map_or_else(|error| Some(Err(error)), |mut engine| engine.collect(token.0))
}

/// See [`Request::cancel`](crate::Request::cancel).
pub fn cancel(worker: &Worker, token: Token) -> Result<()> {
    worker.shared.engine().map(|mut engine| engine.cancel(token.0))
}

/// Lets an operation go on, with no callback and no result. Its buffer is in use until it ends.
pub fn forget(worker: &Worker, token: Token) -> Result<()> {
    worker.shared.engine().map(|mut engine| engine.disown(token.0, None))
}

/// Opens the caller's own memory to peers.
///
/// # Safety
/// `length` bytes at `pointer` must stay readable and writable until the region is dropped, and no
/// reference to them may be live while a peer can write them.
pub unsafe fn register(
    context: &Context,
    pointer: *mut u8,
    length: usize,
    access: Access,
) -> Result<Region> {
    context.check_process()?;
    // SAFETY: The caller's promise.
    unsafe { Region::borrow(context, uct::Buffer::new(pointer, length), access) }
}

/// One of an endpoint's lanes, with nothing of this layer in the way.
#[derive(Debug)]
#[non_exhaustive]
pub struct Transport<'a> {
    /// The worker's interface.
    pub interface: &'a mut uct::Interface,
    /// The lane's endpoint on it.
    pub endpoint: uct::EndpointId,
    /// The transport's form of the key, if one was given.
    pub key: Option<&'a uct::RemoteKey>,
    /// What the device can do.
    pub capabilities: uct::Capabilities,
}

/// Lends `action` the endpoint's message lane or, with a key, the lane that serves that natively.
/// It is for measuring a transport by itself.
///
/// # Safety
/// The worker must have nothing under way on that interface, and the peer must be doing the same.
/// `action` must leave no operation unfinished and no message unread, and must not attach or close.
pub unsafe fn with_transport<R>(
    endpoint: &Endpoint,
    key: Option<&RemoteKey>,
    action: impl FnOnce(Transport<'_>) -> R,
) -> Result<R> {
    Ok(action(endpoint.shared.engine()?.transport(endpoint.id, key)?))
}
