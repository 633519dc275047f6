//! The notice of a put, as its handler sees it.

#![forbid(unsafe_code)]

use std::fmt;

use crate::engine::ConnectionId;
use crate::mode::{Mode, Single};
use crate::worker::Shared;
use crate::{Endpoint, Result};

/// A notification that a peer's [`put_notify`](Endpoint::put_notify) has landed. The handler of
/// [`Worker::on_notice`](crate::Worker::on_notice) receives it.
pub struct Notice<'a, M: Mode = Single> {
    pub(crate) shared: &'a Shared<M>,
    pub(crate) connection: ConnectionId,
    pub(crate) value: u32,
    pub(crate) length: Option<usize>,
}

impl<M: Mode> Notice<'_, M> {
    /// The number that the peer gave.
    pub fn value(&self) -> u32 {
        self.value
    }

    /// The length of the put. It is not known for a list, or if an RDMA adapter has brought the notice.
    pub fn put_length(&self) -> Option<usize> {
        self.length
    }

    /// The [id](Endpoint::id) of the endpoints to the peer.
    #[inline]
    pub fn endpoint_id(&self) -> Result<u64> {
        Ok(self.shared.peek()?.endpoint_id(self.connection))
    }

    /// An endpoint to the peer, as from
    /// [`ActiveMessage::reply_endpoint`](crate::ActiveMessage::reply_endpoint).
    pub fn reply_endpoint(&self) -> Result<Endpoint<M>> {
        Endpoint::non_owning(self.shared, self.connection)
    }
}

impl<M: Mode> fmt::Debug for Notice<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Notice({})", self.value)
    }
}
