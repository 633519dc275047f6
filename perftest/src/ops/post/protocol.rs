//! Posting operations and receives through `ucp`.

use ucp::mode::Mode;
use ucp::raw::{self, Options, Posted, Sink, Source, gpu};
use ucp::{Access, ActiveMessage, Endpoint, RemoteKey, Result, TagFilter, Worker};
use uct::Atomic;

use super::LocalBuffer;

/// An operation on an endpoint. A key and a `u64` name a place in the peer's region.
#[derive(Clone, Copy)]
pub(crate) enum Post<'a> {
    /// An active message's id and header.
    ActiveMessage(u16, &'a [u8]),
    Tag(u64),
    SynchronousTag(u64),
    Stream,
    /// A receive that completes only when its buffer is full.
    StreamReceive,
    Put(&'a RemoteKey, u64),
    /// The last field is the notice's value.
    PutNotify(&'a RemoteKey, u64, u32),
    Get(&'a RemoteKey, u64),
    /// The local segments are the blocks, which lie end to end in the peer's region.
    PutList(&'a RemoteKey, u64),
    GetList(&'a RemoteKey, u64),
    /// The last field says whether the earlier value is fetched.
    Atomic(&'a RemoteKey, u64, Atomic, bool),
}

/// # Safety
/// `local` and the callback in `options` must be valid until the operation ends.
#[inline(always)]
pub(crate) unsafe fn post(
    endpoint: &Endpoint<impl Mode>,
    operation: Post<'_>,
    local: LocalBuffer<'_>,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller vouches for the buffer and the callback.
    unsafe {
        match operation {
            Post::ActiveMessage(id, header) => {
                raw::am_send(endpoint, id, header, source(local), options)
            }
            Post::Tag(tag) => raw::tag_send(endpoint, source(local), tag, options),
            Post::SynchronousTag(tag) => raw::tag_send_sync(endpoint, source(local), tag, options),
            Post::Stream => raw::stream_send(endpoint, source(local), options),
            Post::StreamReceive => raw::stream_receive(endpoint, sink(local), true, options),
            Post::Put(key, offset) => raw::put(endpoint, source(local), key, offset, options),
            Post::PutNotify(key, offset, notice) => {
                raw::put_notify(endpoint, source(local), key, offset, notice, options)
            }
            Post::Get(key, offset) => raw::get(endpoint, sink(local), key, offset, options),
            Post::PutList(key, offset) | Post::GetList(key, offset) => {
                let need =
                    if let Post::PutList(..) = operation { Access::WRITE } else { Access::READ };
                let blocks = blocks(local, key, offset);
                gpu::transfer_list(endpoint, blocks, local.place, (need, None), options)
            }
            Post::Atomic(key, offset, atomic, fetches) => {
                raw::atomic(endpoint, atomic, fetches, key, offset, options)
            }
        }
    }
}

/// # Safety
/// `local` and the callback in `options` must be valid until the receive ends.
#[inline(always)]
pub(crate) unsafe fn receive_tagged(
    worker: &Worker<impl Mode>,
    filter: TagFilter,
    local: LocalBuffer<'_>,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller vouches for the buffer and the callback.
    unsafe { raw::tag_receive(worker, sink(local), filter, options) }
}

/// # Safety
/// `local` and the callback in `options` must be valid until the receive ends.
#[inline(always)]
pub(crate) unsafe fn receive_active(
    message: ActiveMessage<'_, impl Mode>,
    local: LocalBuffer<'_>,
    options: Options,
) -> Result<Posted> {
    // SAFETY: The caller vouches for the buffer and the callback.
    unsafe { raw::am_receive(message, sink(local), options) }
}

fn blocks<'a>(
    local: LocalBuffer<'a>,
    key: &'a RemoteKey,
    offset: u64,
) -> impl Iterator<Item = (*mut [u8], &'a RemoteKey, u64)> + Clone {
    let pieces = local.segments.into_iter().flat_map(move |it| it.pieces(local.pointer));
    pieces.scan(offset, move |next, piece| {
        Some((piece, key, std::mem::replace(next, *next + piece.len() as u64)))
    })
}

/// A `Source` stays in registers only if it is built in the call that takes it.
#[inline(always)]
fn source(local: LocalBuffer<'_>) -> Source {
    let source = match local.segments {
        Some(segments) => {
            Source::gathered(segments.pieces(local.pointer).map(<*mut _>::cast_const))
        }
        None => Source::new(local.pointer, local.length),
    };
    gpu::source_at(source, local.place)
}

#[inline(always)]
fn sink(local: LocalBuffer<'_>) -> Sink {
    let sink = match local.segments {
        Some(segments) => Sink::scattered(segments.pieces(local.pointer)),
        None => Sink::new(local.pointer, local.length),
    };
    gpu::sink_at(sink, local.place)
}
