//! A message that the program holds, to receive when it has a buffer.

use std::fmt;

use ucs::Status;

use crate::engine::proto::tag::{self, Held};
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

    /// The data, unless the message is a rendezvous.
    pub fn data(&self) -> Option<&[u8]> {
        self.held.data()
    }

    /// Moves the data into `buffer`. For a rendezvous, this fails if the sender has
    /// cancelled or gone meanwhile.
    pub fn receive<B: DatatypeMut>(self, buffer: B) -> Request<B, TagInfo, M> {
        let shared = self.shared.clone();
        // SAFETY: The request keeps the buffer until the operation ends.
        let post =
            |buffer: &mut B| unsafe { raw::held_receive(self, buffer.sink(), Options::new()) };
        Request::post(&shared, buffer, TagInfo::from, post)
    }

    /// Discards the data. A send that was waiting for it fails with `status`.
    pub fn refuse(mut self, status: Status) {
        if let Ok(mut engine) = self.shared.engine() {
            tag::drop_held(&mut engine, &mut self.held, Some(status));
        }
    }
}

impl<M: Mode> Drop for HeldMessage<M> {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.shared.engine() {
            tag::drop_held(&mut engine, &mut self.held, None);
        }
    }
}

impl<M: Mode> fmt::Debug for HeldMessage<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HeldMessage").field(&self.info()).finish()
    }
}
