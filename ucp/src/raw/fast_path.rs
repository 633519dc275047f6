//! The fast paths of the commonest operations, for a layer such as the C library to call directly.
//!
//! Each function either does what its general form would, or does nothing. None panics, and none
//! reports an error: the caller tries the general form next, which does.

use super::{Options, Token};
use crate::engine::proto::stream::{self, StreamReceive};
use crate::engine::proto::{eager, tag};
use crate::mode::Mode;
use crate::{Endpoint, TagFilter, Worker};

/// Tries to complete a [`tag_send`](super::tag_send) at once. Returns whether it did.
#[inline(always)]
pub fn tag_send<M: Mode>(endpoint: &Endpoint<M>, bytes: &[u8], tag: u64) -> bool {
    let Some(mut engine) = endpoint.shared.try_engine() else { return false };
    eager::try_send_tag_short(&mut engine, endpoint.connection(), tag, bytes)
}

/// Tries to complete an [`am_send`](super::am_send) with no header. Returns whether it did.
#[inline(always)]
pub fn am_send<M: Mode>(endpoint: &Endpoint<M>, id: u16, bytes: &[u8]) -> bool {
    let Some(mut engine) = endpoint.shared.try_engine() else { return false };
    eager::try_send_am_short(&mut engine, endpoint.connection(), id, bytes)
}

/// Tries to complete a [`stream_send`](super::stream_send) at once. Returns whether it did.
#[inline(always)]
pub fn stream_send<M: Mode>(endpoint: &Endpoint<M>, bytes: &[u8]) -> bool {
    let Some(mut engine) = endpoint.shared.try_engine() else { return false };
    stream::try_send_short(&mut engine, endpoint.connection(), bytes)
}

/// Tries to post a [`tag_receive`](super::tag_receive) for which no message is waiting.
///
/// # Safety
/// The [contract](super#safety) of raw operations. The pointer must not be null.
#[inline(always)]
pub unsafe fn tag_receive<M: Mode>(
    worker: &Worker<M>,
    buffer: *mut [u8],
    filter: TagFilter,
    options: Options,
) -> Option<Token> {
    // SAFETY: The caller keeps the buffer writable.
    unsafe { tag::try_post(&mut *worker.shared.try_engine()?, buffer, filter, options.callback) }
}

/// Tries to post a [`stream_receive`](super::stream_receive) for which no data is waiting.
///
/// # Safety
/// As for [`tag_receive`].
#[inline(always)]
pub unsafe fn stream_receive<M: Mode>(
    endpoint: &Endpoint<M>,
    buffer: *mut [u8],
    wait_all: bool,
    options: Options,
) -> Option<Token> {
    let mut engine = endpoint.shared.try_engine()?;
    // SAFETY: The caller keeps the buffer writable.
    unsafe {
        stream::try_post(
            &mut engine,
            endpoint.connection(),
            buffer,
            StreamReceive::new(wait_all),
            options.callback,
        )
    }
}
