//! How an operation is posted, and what that gives back.

use uct::Flags;

use crate::engine::OperationId;
use crate::{Result, TagInfo};

/// What a call did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// The operation is complete, and there is no callback.
    Done(Summary),
    /// It ends in a later [progress](crate::Worker::progress). Unless it has a callback,
    /// [`test`](crate::raw::test) or [`forget`](crate::raw::forget) must free its token.
    Pending(Token),
}

/// Names a pending operation. A stale token names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub(crate) OperationId);

/// What an operation learned. A field that does not apply to it means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The tag of a received message, or the value that an atomic operation fetched.
    pub word: u64,
    /// The length of a received message, or the count that a stream's receive has got.
    pub length: usize,
}

impl From<Summary> for TagInfo {
    fn from(Summary { word, length }: Summary) -> Self {
        Self { tag: word, length }
    }
}

/// How an operation is carried out, and who hears of its end.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(crate) callback: Option<Callback>,
    pub(crate) flags: Flags,
    /// Whether a peer may write the source meanwhile, so that no reference may be made to it.
    pub(crate) is_volatile: bool,
    /// Whether a receive stays pending until it is collected, so that its owner can give the data back.
    pub(crate) is_returnable: bool,
}

impl Options {
    /// No callback, and a send may wait until the next progress to share a system call.
    #[inline]
    pub const fn new() -> Self {
        Self { callback: None, flags: Flags::MAY_WAIT, is_volatile: false, is_returnable: false }
    }

    /// Has `function` called with `context` when a pending operation ends. It may use the worker,
    /// but not wait.
    #[inline]
    pub const fn callback(
        self,
        function: unsafe fn(*mut (), Result<Summary>),
        context: *mut (),
    ) -> Self {
        Self { callback: Some(Callback { function, context }), ..self }
    }

    /// Lets a put or a get wait, to go as one list with those that follow it. It goes at the next
    /// progress, flush or fence, or with the endpoint's next operation that is not batched. The bytes
    /// of a list land in any order.
    #[inline]
    pub const fn batched(self) -> Self {
        Self { flags: Flags::MAY_WAIT.union(Flags::MORE), ..self }
    }

    /// Has a send go at once, for a caller that is about to wait for it.
    #[inline]
    pub const fn write_through(self) -> Self {
        // A transport that is full then refuses the send, which waits in our queue, where it can
        // be cancelled.
        Self { flags: Flags::UNTRACKED, ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// How an active message is to reach its handler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Manner {
    pub(crate) wants_reply: bool,
    /// `None` lets the size decide.
    pub(crate) is_rendezvous: Option<bool>,
}

impl Manner {
    /// Sets what [`ActiveMessage::wants_reply`](crate::ActiveMessage::wants_reply) says.
    #[inline]
    pub const fn wants_reply(self, wants_reply: bool) -> Self {
        Self { wants_reply, ..self }
    }

    /// At any size, the message is a rendezvous (`true`), or is eager (`false`).
    #[inline]
    pub const fn rendezvous(self, is_rendezvous: bool) -> Self {
        Self { is_rendezvous: Some(is_rendezvous), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Callback {
    pub function: unsafe fn(*mut (), Result<Summary>),
    pub context: *mut (),
}
