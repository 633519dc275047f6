//! A message that the program holds, to receive when it has a buffer.

use std::{fmt, ptr};

use ucs::Status;

use crate::engine::proto::tag::{self, Held};
use crate::mode::{Mode, Single};
use crate::raw::{self, Options};
use crate::worker::Shared;
use crate::{BufferMut, DatatypeMut, Request, Result, TagInfo};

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

    /// The data as a vector, whatever its size and its transport. Dropping the future discards it.
    pub async fn into_vec(mut self) -> Result<Vec<u8>> {
        if let Some(bytes) = self.held.take_data() {
            return Ok(bytes);
        }
        let (length, mut bytes) = (self.info().length, Vec::new());
        if bytes.try_reserve_exact(length).is_err() {
            self.refuse(Status::NoMemory);
            return Err(ucs::Error::out_of_memory(length).into());
        }
        let Spare(mut bytes, _) = self.receive(Spare(bytes, length)).await?.buffer;
        // SAFETY: The receive has succeeded, so it has written the whole message.
        unsafe { bytes.set_len(length) };
        Ok(bytes)
    }

    /// Discards the data. A send that was waiting for it fails with `status`.
    pub fn refuse(mut self, status: Status) {
        if let Ok(mut engine) = self.shared.engine() {
            tag::drop_held(&mut engine, &mut self.held, Some(status));
        }
    }
}

/// The first bytes of an empty vector's capacity.
struct Spare(Vec<u8>, usize);

// SAFETY: The bytes are on the heap, and the vector is their only owner.
unsafe impl BufferMut for Spare {
    fn bytes_mut(&mut self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.0.as_mut_ptr(), self.1)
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
