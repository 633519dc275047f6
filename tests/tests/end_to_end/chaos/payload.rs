//! What the nodes send: bytes that say where they belong, so that any of them can be checked.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use ucp::{Buffer, BufferMut, Region};
use ucx_tests::pattern;

pub(crate) const LARGEST: usize = 1 << 20;
pub(crate) const LABEL: usize = 24;

/// The tag of messages that are never cancelled, and so must keep their order.
pub(crate) const ORDERED: u64 = 1;
/// The tag of messages whose sends are cancelled.
pub(crate) const CANCELLED: u64 = 2;
/// The tag of messages whose receives are dropped, which may lose them.
pub(crate) const DROPPED: u64 = 3;
/// Stands for the tag of active messages.
pub(crate) const ACTIVE: u64 = 4;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, 2 * LARGEST));

/// The `length` bytes from `offset` of a region or a stream, which repeat after [`LARGEST`].
pub(crate) fn noise(offset: usize, length: usize) -> impl Iterator<Item = &'static [u8]> {
    let start = offset % LARGEST;
    let first = length.min(LARGEST - start);
    [&NOISE[start..start + first], &NOISE[..length - first]].into_iter()
}

pub(crate) fn is_noise(offset: usize, bytes: &[u8]) -> bool {
    noise(offset, bytes.len()).collect::<Vec<_>>().concat() == bytes
}

/// The start of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Label {
    /// Names the endpoint that sent it.
    pub session: u64,
    /// The message's position among that endpoint's messages of its kind.
    pub number: u64,
    pub length: usize,
}

impl Label {
    pub(crate) fn digest(self, tag: u64) -> u64 {
        fastrand::Rng::with_seed(self.session ^ self.number << 8 ^ tag).u64(..)
    }

    pub(crate) fn message(self, tag: u64) -> Vec<u8> {
        let words = [self.session, self.number, self.length as u64].map(u64::to_le_bytes);
        let body = noise(self.digest(tag) as usize, self.length - LABEL);
        [words.as_flattened()]
            .into_iter()
            .chain(body.map(|it| -> &[u8] { it }))
            .collect::<Vec<_>>()
            .concat()
    }

    /// The label of a message, all of which must be intact.
    pub(crate) fn check(message: &[u8], tag: u64) -> Self {
        let word = |index: usize| u64::from_le_bytes(message.as_chunks().0[index]);
        let label = Self { session: word(0), number: word(1), length: word(2) as usize };
        assert_eq!(label.length, message.len(), "{label:?} has the wrong length");
        assert!(is_noise(label.digest(tag) as usize, &message[LABEL..]), "{label:?} is damaged");
        label
    }
}

static LIVE: AtomicUsize = AtomicUsize::new(0);

/// A request's buffer. They are counted, so one that the library never lets go of shows.
pub(crate) enum Counted {
    Own(Vec<u8>),
    Shared(Region),
}

impl Counted {
    /// A copy of `bytes` in a region, if there is a context to allocate one.
    pub(crate) fn new(bytes: Vec<u8>, context: Option<&ucp::Context>) -> Self {
        LIVE.fetch_add(1, Ordering::Relaxed);
        let Some(context) = context else { return Self::Own(bytes) };
        let region = context.allocate(bytes.len(), ucp::Access::all()).unwrap();
        region.write(0, &bytes).unwrap();
        Self::Shared(region)
    }

    pub(crate) fn live() -> usize {
        LIVE.load(Ordering::Relaxed)
    }

    pub(crate) fn start(&self, length: usize) -> Vec<u8> {
        match self {
            Self::Own(bytes) => bytes[..length].to_vec(),
            Self::Shared(region) => {
                let mut bytes = vec![0; length];
                region.read(0, &mut bytes).map(|()| bytes).unwrap()
            }
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Ordering::Relaxed);
    }
}

// SAFETY: Both variants implement `Buffer`, and this only delegates to them.
unsafe impl Buffer for Counted {
    fn bytes(&self) -> *const [u8] {
        match self {
            Self::Own(bytes) => Buffer::bytes(bytes),
            Self::Shared(region) => region.bytes(),
        }
    }
}

// SAFETY: Both variants implement `BufferMut`, and this only delegates to them.
unsafe impl BufferMut for Counted {
    fn bytes_mut(&mut self) -> *mut [u8] {
        match self {
            Self::Own(bytes) => bytes.bytes_mut(),
            Self::Shared(region) => region.bytes_mut(),
        }
    }
}
