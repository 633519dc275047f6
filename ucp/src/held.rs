//! A message that the program holds, to receive when it has a buffer.

use std::fmt;

use ucs::Status;

use crate::engine::Held;
use crate::mode::{Mode, Single};
use crate::raw::{self, Options};
use crate::worker::Shared;
use crate::{DatatypeMut, Request, TagInfo};

/// A message from [`Worker::tag_take`](crate::Worker::tag_take) or
/// [`ActiveMessage::keep`](crate::ActiveMessage::keep). No other receive can match it.
///
/// Dropping it discards the data, and a send that was waiting for it completes.
pub struct HeldMessage<M: Mode = Single> {
    pub(crate) shared: Shared<M>,
    pub(crate) held: Held,
}

impl<M: Mode> HeldMessage<M> {
    /// Its tag and its length. An active message's tag is zero.
    pub fn info(&self) -> TagInfo {
        self.held.summary.into()
    }

    /// The data, unless it has only been announced.
    pub fn data(&self) -> Option<&[u8]> {
        self.held.receive.is_none().then_some(&self.held.bytes)
    }

    /// Moves the data into `buffer`. If that was only announced, this fails when the sender has
    /// cancelled or gone meanwhile.
    pub fn receive<B: DatatypeMut>(self, mut buffer: B) -> Request<B, TagInfo, M> {
        let shared = self.shared.clone();
        // SAFETY: The request keeps the buffer until the operation ends.
        let posted = unsafe { raw::held_receive(self, buffer.sink(), Options::new()) };
        Request::new(&shared, posted, buffer, TagInfo::from)
    }

    /// Discards the data. A send that was waiting for it fails with `status`.
    pub fn refuse(mut self, status: Status) {
        if let Ok(mut engine) = self.shared.engine() {
            engine.drop_held(&mut self.held, Some(status));
        }
    }
}

impl<M: Mode> Drop for HeldMessage<M> {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.shared.engine() {
            engine.drop_held(&mut self.held, None);
        }
    }
}

impl<M: Mode> fmt::Debug for HeldMessage<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HeldMessage").field(&self.info()).finish()
    }
}
