//! The memory that raw operations read and write.

use std::{fmt, ptr};

use crate::engine::operation::{Callbacks, Data, Summary};
use crate::{Pack, Result, Unpack};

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

    /// The bytes that `data` packs.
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

    /// A sink that passes the bytes to `data` to unpack.
    pub fn unpacked(data: impl Unpack + 'static) -> Self {
        Self(Data::Unpack(Callbacks::new(data.size(), data)))
    }

    /// Has a sink that unpacks keep the packed bytes too, so that its receive can be given back.
    pub(crate) fn keeping_copy(mut self) -> Self {
        if let Data::Unpack(callbacks) = &mut self.0 {
            callbacks.keeps_copy = true;
        }
        self
    }

    /// Writes `bytes` into the sink, as if they were a received message.
    ///
    /// # Safety
    /// Its memory must be writable, and the [`Packed`](crate::Packed) that made it, if any, alive.
    pub unsafe fn fill(mut self, bytes: &[u8]) -> Result<Summary> {
        self.0.receive(0, bytes)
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
