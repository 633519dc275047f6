//! Driving one of an endpoint's transports directly.

use crate::mode::Mode;
use crate::{Endpoint, Region, RemoteKey, Result};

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
    pub(crate) resource: usize,
}

impl Transport<'_> {
    /// The [`uct::Buffer::local_key`] for memory in `region`, which is of the endpoint's context.
    /// `None` if the device has not registered it.
    pub fn local_key(&self, region: &Region) -> Option<u64> {
        region.local_key(self.resource)
    }
}

/// Lends `action` the endpoint's message lane or, with a key, the lane that natively serves its
/// puts, or else its atomics, or else its gets. It is for measuring a transport by itself.
///
/// # Safety
/// The worker must have nothing under way on that interface, and the peer must be doing the same.
/// `action` must leave no operation unfinished and no message unread, and must not attach or close.
pub unsafe fn with_transport<M: Mode, R>(
    endpoint: &Endpoint<M>,
    key: Option<&RemoteKey>,
    action: impl FnOnce(Transport<'_>) -> R,
) -> Result<R> {
    Ok(action(endpoint.shared.wired_up(endpoint.id)?.transport(endpoint.id, key)?))
}
