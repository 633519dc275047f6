//! The write of a tensor into its consumer's buffer, or the message that stands in for it.

use std::ptr;
use std::sync::Arc;

use ucp::RemoteKey;
use ucp::raw::{self, Options, Posted, Summary};

use crate::completion::Completion;
use crate::connection::Connection;
use crate::state::Handle;
use crate::wire::{Index, Message};
use crate::{Error, MESSAGE_ID, Result, Tensor};

/// A put in flight. It keeps the tensor until the put ends, even if the offer's deadline passes.
pub(crate) struct Put {
    pub state: Handle,
    pub peer: u64,
    pub index: Index,
    pub tensor: Tensor,
    pub completion: Arc<Completion>,
}

impl Put {
    #[inline]
    pub(crate) fn start(self, connection: &mut Connection, key: &RemoteKey, offset: u64) {
        let endpoint = match connection.endpoint() {
            Ok(endpoint) => endpoint,
            Err(error) => return self.completion.end(Err(error)),
        };
        let (source, index) = (self.tensor.source(), self.index);
        let put = Box::into_raw(Box::new(self));
        let options = Options::new().callback(on_ended, put.cast());
        // SAFETY: The box keeps the bytes, and keeps them shared and so unchanged, until the put
        // has ended, and may go to any thread.
        let result = match unsafe { raw::put_notify(endpoint, source, key, offset, index, options) }
        {
            Ok(Posted::Pending(_)) => return,
            Ok(Posted::Done(_)) => Ok(()),
            Err(error) => Err(error.into()),
        };
        // SAFETY: There will be no callback.
        unsafe { Box::from_raw(put) }.end(Some(connection), result);
    }

    /// A put that fails brings no notice, so its request still needs a final answer.
    #[inline]
    fn end(&self, connection: Option<&mut Connection>, result: Result<()>) {
        if let (Some(connection), Err(error)) = (connection, &result) {
            connection.refuse(self.index, error);
        }
        self.completion.end(result);
    }
}

/// # Safety
/// `put` must come from [`Put::start`], and only once.
unsafe fn on_ended(put: *mut (), result: ucp::Result<Summary>) {
    // SAFETY: The pointer comes from `Box::into_raw` in `start`, and is used only once.
    let put = unsafe { Box::from_raw(put.cast::<Put>()) };
    let (result, completion, state) =
        (outcome(result), Arc::clone(&put.completion), put.state.clone());
    let otherwise = result.clone();
    if let Err(error) = state.post(move |state| put.end(state.peers.get_mut(&put.peer), result)) {
        completion.end(otherwise.and(Err(error)));
    }
}

/// Sends the answer for an offer that has no data, and completes the offer once that is sent.
#[cold]
pub(crate) fn send_instead(
    connection: &Connection,
    message: &Message<'_>,
    completion: Arc<Completion>,
) {
    let (mut header, pointer) = (Vec::new(), Arc::into_raw(completion).cast_mut().cast());
    message.encode(&mut header);
    let (source, options) =
        (ptr::from_ref(&[][..]).into(), Options::new().callback(on_sent, pointer));
    // SAFETY: A header is copied, and there is no data.
    let send =
        |endpoint| Ok(unsafe { raw::am_send(endpoint, MESSAGE_ID, &header, source, options) }?);
    match connection.endpoint().and_then(send) {
        Ok(Posted::Pending(_)) => {}
        // SAFETY: There will be no callback.
        ended => unsafe { Arc::<Completion>::from_raw(pointer.cast()) }.end(ended.map(drop)),
    }
}

/// # Safety
/// `completion` must come from [`send_instead`], and only once.
unsafe fn on_sent(completion: *mut (), result: ucp::Result<Summary>) {
    // SAFETY: The pointer comes from `Arc::into_raw` in `send_instead`, and is used only once.
    unsafe { Arc::<Completion>::from_raw(completion.cast()) }.end(outcome(result));
}

fn outcome(result: ucp::Result<Summary>) -> Result<()> {
    result.map(drop).map_err(|error| match error {
        // Only a forced close cancels an operation.
        ucp::Error::Cancelled => Error::Disconnected,
        error => error.into(),
    })
}
