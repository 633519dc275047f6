//! The commonest case of the commonest operations, for a layer that has costs of its own to save.
//!
//! Each either does what the general form would, or does nothing, for any reason or none. None
//! panics, and none fails: the general form, tried next, tells what is wrong.

use super::{Options, Token};
use crate::mode::Mode;
use crate::{Endpoint, TagFilter, Worker};

/// Completes a [`tag_send`](super::tag_send), and says so.
#[inline(always)]
pub fn tag_send<M: Mode>(endpoint: &Endpoint<M>, bytes: &[u8], tag: u64) -> bool {
    let Some(mut engine) = endpoint.shared.idle_engine() else { return false };
    engine.tag_send_instantly(endpoint.id, bytes, tag)
}

/// Completes an [`am_send`](super::am_send) without a header, and says so.
#[inline(always)]
pub fn am_send<M: Mode>(endpoint: &Endpoint<M>, id: u16, bytes: &[u8]) -> bool {
    let Some(mut engine) = endpoint.shared.idle_engine() else { return false };
    engine.am_send_instantly(endpoint.id, id, bytes)
}

/// Completes a [`stream_send`](super::stream_send), and says so.
#[inline(always)]
pub fn stream_send<M: Mode>(endpoint: &Endpoint<M>, bytes: &[u8]) -> bool {
    let Some(mut engine) = endpoint.shared.idle_engine() else { return false };
    engine.stream_send_instantly(endpoint.id, bytes)
}

/// Posts a [`tag_receive`](super::tag_receive) that must wait.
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
    worker.shared.idle_engine()?.tag_receive_instantly(buffer, filter, options.callback)
}

/// Posts a [`stream_receive`](super::stream_receive) that must wait.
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
    let mut engine = endpoint.shared.idle_engine()?;
    engine.stream_receive_instantly(endpoint.id, buffer, wait_all, options.callback)
}
