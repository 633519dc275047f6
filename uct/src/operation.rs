//! The arguments and results of operations on an interface.

use ucs::fork::Fd;

/// Names an endpoint within its interface. The host picks it, and keeps the numbers small.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(pub u32);

/// What goes with a message's payload. It fits in two registers.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// Delivered with the message: a tag, an address or a request id.
    pub word: u64,
    /// Delivered with the message: which protocol it belongs to.
    pub id: u8,
    /// How to send it. Not delivered.
    pub flags: Flags,
}

bitflags::bitflags! {
    /// How an operation is to be carried out. With no flag it is started at once.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// It may be held until the next `progress`, `arm` or `flush`, to share a system call with
        /// the rest of a burst.
        const MAY_WAIT = 1 << 0;
        /// Another operation follows at once, so it should be held for that one. Implies
        /// [`Self::MAY_WAIT`].
        const MORE = 1 << 1;
        /// No completion is wanted: a short or packed send must not answer [`Outcome::Later`].
        const UNTRACKED = 1 << 2;
    }
}

/// What became of an operation that did not fail.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// Complete: its buffers are free, and it arrives with no further call by the sender.
    Done = 0,
    /// Accepted. An endpoint's accepted operations complete in order, counted by
    /// [`Event::Completed`](crate::Event::Completed).
    Later = 1,
    /// Nothing was done. Try again after `progress`.
    NoRoom = 2,
}

/// Local memory that an operation uses in place.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// The first byte.
    pub pointer: *mut u8,
    /// The number of bytes.
    pub length: usize,
    /// From [`Registration::local_key`](crate::Registration::local_key), for a device with
    /// [`Features::NEEDS_LOCAL_KEY`](crate::Features::NEEDS_LOCAL_KEY).
    pub local_key: u64,
}

impl Buffer {
    /// A buffer that is not registered.
    pub fn new(pointer: *const u8, length: usize) -> Self {
        Self { pointer: pointer.cast_mut(), length, local_key: 0 }
    }
}

// SAFETY: A buffer is only an address; whoever follows it does so in unsafe code.
unsafe impl Send for Buffer {}

/// What one side of a transport tells the other through the host: half of a handshake, or a key.
///
/// A parcel that was received came from the wire, and must be checked.
#[derive(Debug, Default)]
pub struct Parcel {
    /// In the transport's own format.
    pub bytes: Vec<u8>,
    /// Open files that go with it.
    pub descriptors: Vec<Fd>,
}

impl Parcel {
    /// A parcel that holds `words` and no descriptors.
    pub fn from_words(words: &[u64]) -> Self {
        let bytes = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        Self { bytes, descriptors: Vec::new() }
    }

    /// The words given to [`Self::from_words`], or an error about a damaged `what`.
    pub fn words<const N: usize>(&self, what: &str) -> crate::Result<[u64; N]> {
        match self.bytes.as_chunks() {
            (words, []) if words.len() == N => {
                Ok(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
            }
            _ => Err(ucs::error!(
                InvalidParam,
                "damaged {what}: it has {} bytes instead of {}",
                self.bytes.len(),
                N * 8
            )),
        }
    }
}
