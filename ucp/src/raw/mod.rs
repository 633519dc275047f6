//! Operations on bare pointers, with completion callbacks: the base of the safe forms.
//!
//! # Safety
//!
//! Every operation here has one contract. Its buffer must stay valid until the operation has ended:
//! until the call returns anything but [`Posted::Pending`], or the callback runs, or [`test()`]
//! gives a result. A [`Sink`] must not be touched meanwhile, nor a [`Source`] changed. Dropping the
//! [`Worker`] ends every operation, and runs the callbacks, unless its own [`Pack`](crate::Pack) or
//! [`Unpack`](crate::Unpack) drops it. Callbacks, and whatever a source or sink owns, must be safe
//! to use on each thread that the worker's [mode](crate::mode) allows.

mod arguments;
#[doc(hidden)]
pub mod drop_in;
#[doc(hidden)]
pub mod fast_path;
#[doc(hidden)]
pub mod gpu;
mod transport;

use std::num::NonZeroUsize;

pub use uct::{Atomic, Width};

pub use self::arguments::{Sink, Source};
pub use self::transport::{break_lane, with_transport};
pub use crate::engine::operation::{Manner, Options, Posted, Summary, Token};
use crate::engine::owner;
use crate::engine::proto::close::ClosePolicy;
pub use crate::engine::proto::rma::Transport;
use crate::engine::proto::stream::{self, StreamReceive};
use crate::engine::proto::{am, eager, listener, rma, tag, watch};
use crate::mode::Mode;
use crate::select::SendMode;
use crate::worker::Change;
use crate::{
    Access, ActiveMessage, Context, Endpoint, Features, HeldMessage, Listener, Region, RemoteKey,
    Result, TagFilter, Worker,
};

/// See [`Endpoint::tag_send`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn tag_send<M: Mode>(
    endpoint: &Endpoint<M>,
    source: Source,
    tag: u64,
    options: Options,
) -> Result<Posted> {
    let engine = &mut *endpoint.engine()?;
    let header = eager::tag_header(engine, tag)?;
    // SAFETY: The caller keeps this function's contract.
    unsafe { eager::send(engine, endpoint.connection(), header, source.0, options) }
}

/// See [`Endpoint::tag_send_sync`].
///
/// # Safety
/// The [module's](self#safety) contract.
pub unsafe fn tag_send_sync<M: Mode>(
    endpoint: &Endpoint<M>,
    source: Source,
    tag: u64,
    options: Options,
) -> Result<Posted> {
    let engine = &mut *endpoint.engine()?;
    let header = eager::tag_header(engine, tag)?;
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        eager::send_in_mode(
            engine,
            endpoint.connection(),
            header,
            source.0,
            SendMode::Rendezvous,
            options,
        )
    }
}

/// See [`HeldMessage::receive`].
///
/// # Safety
/// The [module's](self#safety) contract.
pub unsafe fn held_receive<M: Mode>(
    mut message: HeldMessage<M>,
    sink: Sink,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller keeps this function's contract.
    unsafe { tag::receive_held(&mut *message.shared.engine()?, &mut message.held, sink.0, options) }
}

/// See [`Worker::tag_receive`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn tag_receive<M: Mode>(
    worker: &Worker<M>,
    sink: Sink,
    filter: TagFilter,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller keeps this function's contract.
    unsafe { tag::receive(&mut *worker.shared.engine()?, sink.0, filter, options) }
}

/// See [`Endpoint::am_send`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn am_send<M: Mode>(
    endpoint: &Endpoint<M>,
    id: u16,
    header: &[u8],
    source: Source,
    options: Options,
) -> Result<Posted> {
    let engine = &mut *endpoint.engine()?;
    let header = eager::am_header(engine, id, header)?;
    // SAFETY: The caller keeps this function's contract.
    unsafe { eager::send(engine, endpoint.connection(), header, source.0, options) }
}

/// Sends an active message with the caller's choice of protocol and reply flag.
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn am_send_as<M: Mode>(
    endpoint: &Endpoint<M>,
    id: u16,
    header: &[u8],
    source: Source,
    manner: Manner,
    options: Options,
) -> Result<Posted> {
    let engine = &mut *endpoint.engine()?;
    let header = eager::am_header(engine, id, header)?;
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        eager::send_with_manner(engine, endpoint.connection(), header, source.0, manner, options)
    }
}

/// See [`Worker::on_active_message`].
///
/// # Safety
/// The handler must be safe to use on each thread that the mode allows.
pub unsafe fn on_active_message<M: Mode>(
    worker: &Worker<M>,
    id: u16,
    handler: impl FnMut(ActiveMessage<'_, M>) + 'static,
) -> Result<()> {
    worker.shared.peek()?.require(Features::AM)?;
    worker.shared.change_handlers(Change::Messages(id, Box::new(handler)))
}

/// See [`ActiveMessage::receive`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline]
pub unsafe fn am_receive<M: Mode>(
    mut message: ActiveMessage<'_, M>,
    sink: Sink,
    options: Options,
) -> Result<Posted> {
    let (mut engine, connection) = (message.shared.engine()?, message.connection);
    // SAFETY: The caller keeps this function's contract.
    unsafe { am::receive(&mut engine, connection, message.take_body(), sink.0, options) }
}

/// See [`Endpoint::stream_send`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn stream_send<M: Mode>(
    endpoint: &Endpoint<M>,
    source: Source,
    options: Options,
) -> Result<Posted> {
    let engine = &mut *endpoint.engine()?;
    let header = stream::header(engine, endpoint.connection())?;
    // SAFETY: The caller keeps this function's contract.
    unsafe { eager::send(engine, endpoint.connection(), header, source.0, options) }
}

/// See [`Endpoint::stream_receive`] and, with `wait_all`, [`Endpoint::stream_receive_all`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline]
pub unsafe fn stream_receive<M: Mode>(
    endpoint: &Endpoint<M>,
    sink: Sink,
    wait_all: bool,
    options: Options,
) -> Result<Posted> {
    let engine = &mut *endpoint.engine()?;
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        stream::receive(
            engine,
            endpoint.connection(),
            sink.0,
            StreamReceive::new(wait_all),
            options,
        )
    }
}

/// Receives some of a stream, but no part of an element of `size` bytes unless the stream ends there.
///
/// # Safety
/// The [module's](self#safety) contract.
pub unsafe fn stream_receive_elements<M: Mode>(
    endpoint: &Endpoint<M>,
    sink: Sink,
    size: NonZeroUsize,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        stream::receive(
            &mut *endpoint.engine()?,
            endpoint.connection(),
            sink.0,
            StreamReceive::elements(size),
            options,
        )
    }
}

/// See [`Endpoint::put`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn put<M: Mode>(
    endpoint: &Endpoint<M>,
    source: Source,
    key: &RemoteKey,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        rma::put(&mut *endpoint.engine()?, endpoint.connection(), source.0, &key.0, offset, options)
    }
}

/// See [`Endpoint::put_notify`].
///
/// # Safety
/// The [module's](self#safety) contract.
pub unsafe fn put_notify<M: Mode>(
    endpoint: &Endpoint<M>,
    source: Source,
    key: &RemoteKey,
    offset: u64,
    notice: u32,
    options: Options,
) -> Result<Posted> {
    let engine = &mut *endpoint.engine()?;
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        rma::put_and_notify(
            engine,
            endpoint.connection(),
            source.0,
            (&key.0, offset),
            notice,
            options,
        )
    }
}

/// See [`Endpoint::get`].
///
/// # Safety
/// The [module's](self#safety) contract.
#[inline(always)]
pub unsafe fn get<M: Mode>(
    endpoint: &Endpoint<M>,
    sink: Sink,
    key: &RemoteKey,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        rma::get(&mut *endpoint.engine()?, endpoint.connection(), sink.0, &key.0, offset, options)
    }
}

/// See [`Endpoint::put_list`]. A block is its bytes, a key, and an offset in the key's region.
///
/// # Safety
/// The [module's](self#safety) contract, for each block. A clone of `blocks` must give the same.
pub unsafe fn put_list<'a, M: Mode>(
    endpoint: &Endpoint<M>,
    blocks: impl Iterator<Item = (*const [u8], &'a RemoteKey, u64)> + Clone,
    notice: Option<u32>,
    options: Options,
) -> Result<Posted> {
    let blocks = blocks.map(|(span, key, offset)| (span.cast_mut(), key, offset));
    // SAFETY: The caller keeps this function's contract.
    unsafe { gpu::transfer_list(endpoint, blocks, None, (Access::WRITE, notice), options) }
}

/// See [`Endpoint::get_list`]. A block is its bytes, a key, and an offset in the key's region.
///
/// # Safety
/// The [module's](self#safety) contract, for each block. A clone of `blocks` must give the same.
pub unsafe fn get_list<'a, M: Mode>(
    endpoint: &Endpoint<M>,
    blocks: impl Iterator<Item = (*mut [u8], &'a RemoteKey, u64)> + Clone,
    notice: Option<u32>,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller keeps this function's contract.
    unsafe { gpu::transfer_list(endpoint, blocks, None, (Access::READ, notice), options) }
}

/// See [`Endpoint::atomic`] and, if it `fetches`, [`Endpoint::fetch_atomic`].
///
/// # Safety
/// A callback must be safe to call.
#[inline]
pub unsafe fn atomic<M: Mode>(
    endpoint: &Endpoint<M>,
    atomic: Atomic,
    fetches: bool,
    key: &RemoteKey,
    offset: u64,
    options: Options,
) -> Result<Posted> {
    rma::atomic(
        &mut *endpoint.engine()?,
        endpoint.connection(),
        (atomic, fetches),
        &key.0,
        offset,
        options,
    )
}

/// See [`Endpoint::flush`].
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn flush_endpoint<M: Mode>(endpoint: &Endpoint<M>, options: Options) -> Result<Posted> {
    rma::flush(&mut *endpoint.engine()?, endpoint.connection(), options)
}

/// See [`Worker::flush`].
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn flush_worker<M: Mode>(worker: &Worker<M>, options: Options) -> Result<Posted> {
    rma::flush_worker(&mut *worker.shared.engine()?, options)
}

/// See [`Endpoint::close`].
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn close<M: Mode>(mut endpoint: Endpoint<M>, options: Options) -> Result<Posted> {
    endpoint.begin_close(ClosePolicy::AwaitAll, options)
}

/// See [`Endpoint::peer_closed`].
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn peer_closed<M: Mode>(endpoint: &Endpoint<M>, options: Options) -> Result<Posted> {
    watch::peer_close(&mut *endpoint.engine()?, endpoint.connection(), options)
}

/// Completes when [`Listener::try_next`] has a request.
///
/// # Safety
/// A callback must be safe to call.
pub unsafe fn await_client<M: Mode>(listener: &Listener<M>, options: Options) -> Result<Posted> {
    listener::await_client(&mut *listener.shared.engine()?, listener.id, options)
}

/// [`Worker::progress`], compiled into its caller.
#[inline(always)]
pub fn progress<M: Mode>(worker: &Worker<M>) -> usize {
    worker.shared.progress()
}

/// Runs the callbacks of operations that have ended, such as by [`cancel`], and polls nothing.
/// Called from a handler or callback, it leaves them to the progress that is under way.
pub fn run_callbacks<M: Mode>(worker: &Worker<M>) {
    worker.shared.run_upcalls();
}

/// Returns the bytes of an address or a packed key that was passed without its length. For anything
/// else it returns only 12 bytes, which are enough to report the error.
///
/// # Safety
/// `start` must point to the whole of one of those, or to 12 bytes that do not begin with `UCR`.
/// They must stay unchanged for `'a`.
#[doc(hidden)]
pub unsafe fn packed_bytes<'a>(start: *const u8) -> &'a [u8] {
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        std::slice::from_raw_parts(
            start,
            crate::sealed::whole_length(start.cast::<[u8; _]>().read()),
        )
    }
}

/// The result of an operation without a callback, once it has ended. That frees its token.
#[inline]
pub fn test<M: Mode>(worker: &Worker<M>, token: Token) -> Option<Result<Summary>> {
    worker
        .shared
        .peek()
        .map_or_else(|error| Some(Err(error)), |mut engine| owner::collect(&mut engine, token.0))
}

/// See [`Request::cancel`](crate::Request::cancel).
pub fn cancel<M: Mode>(worker: &Worker<M>, token: Token) -> Result<()> {
    worker.shared.engine().map(|mut engine| owner::cancel(&mut engine, token.0))
}

/// Ends a tagged receive that has matched nothing, with no callback and no result, and says whether
/// it did. Its buffer is then free.
pub fn withdraw<M: Mode>(worker: &Worker<M>, token: Token) -> Result<bool> {
    worker.shared.engine().map(|mut engine| owner::withdraw_receive(&mut engine, token.0))
}

/// Lets an operation go on, with no callback and no result. Its buffer is in use until it ends.
pub fn forget<M: Mode>(worker: &Worker<M>, token: Token) -> Result<()> {
    worker.shared.engine().map(|mut engine| owner::detach(&mut engine, token.0, None))
}

/// Registers the caller's own memory for access by peers.
///
/// # Safety
/// `length` bytes at `pointer` must stay readable and writable until the region is dropped and each
/// operation with a buffer inside it has ended, since that may keep all of it registered. No
/// reference to them may be live while a peer can write them.
pub unsafe fn register(
    context: &Context,
    pointer: *mut u8,
    length: usize,
    access: Access,
) -> Result<Region> {
    let context = &context.in_this_process()?;
    // SAFETY: The caller keeps this function's contract.
    unsafe { Region::borrow(context, uct::Buffer::new(pointer, length), access) }
}
