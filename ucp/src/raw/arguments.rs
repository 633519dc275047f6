//! What raw operations take, and what they give back.

use std::{fmt, ptr};

use ucs::ptr_map::Key;
use uct::Flags;

use crate::engine::{Callbacks, Data, copy_whole};
use crate::{Pack, Result, Unpack};

/// What a call did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// The operation is complete, and there is no callback.
    Done(Summary),
    /// It ends in a later [progress](crate::Worker::progress). Unless it has a callback,
    /// [`test`](super::test) or [`forget`](super::forget) must free its token.
    Pending(Token),
}

/// Names a pending operation. One that is stale names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub(crate) Key);

/// What an operation learned. A field that does not apply to it means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The tag of a received message, or the value that an atomic operation fetched.
    pub word: u64,
    /// The length of a received message, or the count that a stream's receive has got.
    pub length: usize,
}

/// How an operation is carried out, and who hears of its end.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(crate) callback: Option<Callback>,
    pub(crate) flags: Flags,
}

impl Options {
    /// No callback, and a send may wait until the next progress to share a system call.
    #[inline]
    pub const fn new() -> Self {
        Self { callback: None, flags: Flags::MAY_WAIT }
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

    /// Has a send go at once, for a caller that is about to wait for it.
    #[inline]
    pub const fn write_through(self) -> Self {
        // A transport that is full then refuses it, and it waits where it can be cancelled.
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
    /// `None` leaves it to the size.
    pub(crate) is_announced: Option<bool>,
}

impl Manner {
    /// Sets what [`ActiveMessage::wants_reply`](crate::ActiveMessage::wants_reply) says.
    #[inline]
    pub const fn wants_reply(self, wants_reply: bool) -> Self {
        Self { wants_reply, ..self }
    }

    /// At any size, the data is only announced (`true`), or comes with the header (`false`).
    #[inline]
    pub const fn announced(self, is_announced: bool) -> Self {
        Self { is_announced: Some(is_announced), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Callback {
    pub function: unsafe fn(*mut (), Result<Summary>),
    pub context: *mut (),
}

/// The bytes that an operation sends.
pub struct Source(pub(crate) Data);

impl Source {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// `length` bytes at `pointer`.
    #[inline]
    pub fn new(pointer: *const u8, length: usize) -> Self {
        Self(Sink::new(pointer.cast_mut(), length).0)
    }

    /// The bytes of `spans`, one after another.
    pub fn gathered(spans: impl IntoIterator<Item = *const [u8]>) -> Self {
        Self(Data::gathered(spans.into_iter().map(|span| span.cast_mut())))
    }

    /// Bytes that `data` makes.
    pub fn packed(data: impl Pack + 'static) -> Self {
        Self(Data::Pack(Callbacks::new(data.size(), data)))
    }
}

impl From<*const [u8]> for Source {
    #[inline]
    fn from(bytes: *const [u8]) -> Self {
        Self::new(bytes.cast(), bytes.len())
    }
}

/// Where an operation puts what it receives.
pub struct Sink(pub(crate) Data);

impl Sink {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// `length` bytes at `pointer`, which may be null if there are none.
    #[inline]
    pub fn new(pointer: *mut u8, length: usize) -> Self {
        Self(Data::Contiguous {
            pointer: if length == 0 { ptr::dangling_mut() } else { pointer },
            length,
        })
    }

    /// The bytes of `spans`, one after another.
    pub fn scattered(spans: impl IntoIterator<Item = *mut [u8]>) -> Self {
        Self(Data::gathered(spans.into_iter()))
    }

    /// Bytes that `data` takes.
    pub fn unpacked(data: impl Unpack + 'static) -> Self {
        Self(Data::Unpack(Callbacks::new(data.size(), data)))
    }

    /// Receives `bytes` that the caller has, as a message would be.
    ///
    /// # Safety
    /// Its memory must be writable, and the [`Packed`](crate::Packed) that made it, if any, alive.
    pub unsafe fn fill(mut self, bytes: &[u8]) -> Result<Summary> {
        copy_whole(&mut self.0, 0, bytes)
    }
}

impl From<*mut [u8]> for Sink {
    #[inline]
    fn from(bytes: *mut [u8]) -> Self {
        Self::new(bytes.cast(), bytes.len())
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({} bytes)", self.0.len())
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sink({} bytes)", self.0.len())
    }
}
