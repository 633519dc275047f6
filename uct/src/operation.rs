//! The arguments and results of operations on an interface.

use std::os::fd::BorrowedFd;

use ucs::fork::Fd;

/// Names an endpoint within its interface. The host picks it, and keeps the numbers small.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(pub u32);

/// What goes with a message's payload. It fits in two registers.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[doc(alias = "am_header")]
pub struct Envelope {
    /// A word that is delivered with the message: a tag, an address or a request id.
    pub word: u64,
    /// The active message id, which is delivered too, and names the message's protocol.
    pub id: u8,
    /// How to send the message. The flags are not delivered.
    pub flags: Flags,
}

bitflags::bitflags! {
    /// How an operation is to be carried out. With no flag it is started at once.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// The operation may be held until the next `progress`, `arm` or `flush`, to share a system
        /// call with the rest of a burst.
        const MAY_WAIT = 1 << 0;
        /// Another operation follows at once, so it should be held for that one. Implies
        /// [`Self::MAY_WAIT`].
        const MORE = 1 << 1;
        /// No completion is wanted: a short or packed send must not answer [`Outcome::Later`].
        const UNTRACKED = 1 << 2;
        /// The peer's host has been asked to [help](crate::transport::Interface::help) with this list.
        const SHARED = 1 << 3;
    }
}

/// What became of an operation that did not fail.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// The operation is complete: its buffers are free, and it arrives with no further call.
    Done = 0,
    /// The operation is in progress. An endpoint's operations complete in order, counted by
    /// [`Event::Completed`](crate::Event::Completed).
    #[doc(alias = "UCS_INPROGRESS")]
    Later = 1,
    /// Nothing was done. Try again after `progress`.
    #[doc(alias = "UCS_ERR_NO_RESOURCE")]
    NoRoom = 2,
}

/// Local memory that an operation uses in place.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[doc(alias = "iov")]
pub struct Buffer {
    /// The first byte.
    pub pointer: *mut u8,
    /// The number of bytes.
    pub length: usize,
    /// The result of [`Registration::local_key`](crate::Registration::local_key), for a device with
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

/// A GPU's memory as a file, which an adapter can register.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DmaBuffer<'a> {
    /// The dmabuf.
    pub descriptor: BorrowedFd<'a>,
    /// The offset in it of the memory's first byte.
    pub offset: u64,
}

/// One element of a list of puts or gets.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[doc(alias = "sgl")]
pub struct Block {
    /// The bytes on this side.
    pub local: Buffer,
    /// The address of as many bytes in the owner's address space.
    pub address: u64,
}

impl Block {
    /// The most blocks in one list.
    pub const MAX_LIST: usize = 1000;
}

/// What one side of a transport tells the other through the host: half of a handshake, or a key.
///
/// A parcel that was received came from the wire, and must be checked.
#[derive(Debug, Default)]
#[doc(alias("packed_rkey", "ep_address"))]
pub struct Parcel {
    /// The contents, in the transport's own format.
    pub bytes: Vec<u8>,
    /// The open files that go with the bytes.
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
