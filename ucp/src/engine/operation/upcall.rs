//! The program's code, which the engine returns to the worker to be run.
#![forbid(unsafe_code)]

use std::any::Any;
use std::task::Waker;

use super::{Callback, Summary};
use crate::engine::ConnectionId;
use crate::{Error, Result};

/// Code that is queued, and runs at the end of a round of progress.
pub(crate) enum Upcall {
    Callback(Callback, Result<Summary>),
    Wake(Waker),
    Call(Box<dyn FnOnce()>),
    Failure(FailureHandler, Error),
    Drop(Box<dyn Any>),
}

pub(crate) type FailureHandler = Box<dyn FnOnce(Error)>;

impl Upcall {
    pub(crate) fn discard(handler: FailureHandler) -> Self {
        Self::Drop(Box::new(handler))
    }
}

/// Code that runs in the middle of a round, while the transport's payloads are still valid.
pub(crate) enum Delivery {
    Message(Arrival),
    /// A put with this notice has landed. Its length is known if the notice came as a frame.
    Notice(ConnectionId, u32, Option<usize>),
    /// A receive has succeeded.
    Received(Callback, Summary),
}

/// An active message, for its handler. The bytes are valid until the round goes on.
pub(crate) struct Arrival {
    pub connection: ConnectionId,
    pub id: u16,
    pub header: *const [u8],
    /// The data, or an RTS.
    pub body: *const [u8],
    pub is_rendezvous: bool,
    pub wants_reply: bool,
}
