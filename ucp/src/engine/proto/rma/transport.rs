//! A lane, as it is lent to a program that drives the transport itself.

use crate::Region;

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
