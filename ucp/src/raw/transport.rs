//! Driving one of an endpoint's transports directly.

use super::Transport;
use crate::engine::proto::rma;
use crate::mode::Mode;
use crate::{Endpoint, RemoteKey, Result};

/// Passes `action` the endpoint's message lane or, with a key, the first lane that can use the key
/// natively. This is for measuring a transport by itself.
///
/// # Safety
/// The worker must have nothing under way on that interface, and the peer must be doing the same.
/// `action` must leave no operation unfinished and no message unread, and must not attach or close.
pub unsafe fn with_transport<M: Mode, R>(
    endpoint: &Endpoint<M>,
    key: Option<&RemoteKey>,
    action: impl FnOnce(Transport<'_>) -> R,
) -> Result<R> {
    Ok(action(rma::lend_transport(&mut *endpoint.wired_up()?, endpoint.connection(), key)?))
}

/// Has the endpoint act as if the path of its message lane had broken. This is for testing fail-over.
#[doc(hidden)]
pub fn break_lane<M: Mode>(endpoint: &Endpoint<M>) -> Result<()> {
    let error = ucs::error!(EndpointTimeout, "the program has asked to test fail-over");
    endpoint.wired_up().map(|mut engine| engine.on_lane_error(endpoint.connection(), 0, &error))
}
