//! The only code that posts operations, or gives a buffer to `ucp::raw` or `uct`.
//!
//! The [timed loops](super::timed) and the [non-blocking traffic](super::traffic) track completion
//! in different ways, but both describe their memory as a [`LocalBuffer`] and post through
//! [`protocol`] or [`transport`]. Posting is always inlined, so a caller that names its operation
//! compiles to the one library call. The exception is `--safe-api`, which measures the safe API.

pub(super) mod protocol;
pub(super) mod transport;

use std::ptr;

use ucp::raw::gpu::Place;

use crate::options::Segments;

/// One message's memory in this process.
#[derive(Clone, Copy)]
pub(crate) struct LocalBuffer<'a> {
    pub pointer: *mut u8,
    /// The bytes in the message, without the gaps between segments.
    pub length: usize,
    /// Where the message lies after `pointer`, if the library is to be given a list of segments.
    pub segments: Option<&'a Segments>,
    /// The device's key to the memory. Only the `uct` layer needs it.
    pub local_key: u64,
    /// Where the memory is, if it is on a GPU.
    pub place: Option<Place>,
}

impl LocalBuffer<'_> {
    pub(super) const EMPTY: Self = Self::new(ptr::dangling_mut(), 0);

    #[inline(always)]
    pub(super) const fn new(pointer: *mut u8, length: usize) -> Self {
        Self { pointer, length, segments: None, local_key: 0, place: None }
    }

    /// Copies bytes that the library has received to this buffer, at `offset`.
    ///
    /// # Safety
    /// The bytes must fit, and nothing else may be using their destination.
    #[inline(always)]
    pub(super) unsafe fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: The caller vouches for the destination.
        unsafe { uct::copy(bytes.as_ptr(), self.pointer.add(offset), bytes.len()) };
    }
}
