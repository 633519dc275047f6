//! What one endpoint has sent and received, and whether each event agrees with that.
//!
//! A message's word, id and payload follow from its sender and its place in the order. So the
//! receiver checks them alone, even on another thread.

use std::collections::VecDeque;
use std::hint::black_box;
use std::sync::LazyLock;

use crate::{
    Access, Buffer, Domain, Envelope, Error, Event, Flags, Message, Outcome, Registration,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    /// A message of this length.
    Message(usize),
    Notice(u32),
}

#[derive(Default)]
pub(crate) struct History {
    /// The seeds tell this endpoint's messages, and its peer's, from all others.
    own_seed: u64,
    peer_seed: u64,
    pub sent: Vec<Item>,
    pub received: Vec<Item>,
    /// How many of `sent` must arrive with no further call by this side.
    pub promised: usize,
    /// The operations that answered `Later`, each with the length of `sent` just after it.
    unfinished: VecDeque<(usize, Option<LocalBuffer>)>,
    pub body: Option<Body>,
    pub may_fail: bool,
    pub failure: Option<Error>,
}

/// A message whose remaining bytes are being fetched.
pub(crate) struct Body {
    word: u64,
    pub bytes: Vec<u8>,
    pub length: usize,
}

impl History {
    pub(super) fn new(own_seed: u64, peer_seed: u64) -> Self {
        Self { own_seed, peer_seed, ..Self::default() }
    }

    /// Whether every operation is complete.
    pub(crate) fn is_settled(&self) -> bool {
        self.unfinished.is_empty()
    }

    pub(crate) fn envelope(&self, flags: Flags) -> Envelope {
        let (id, word) = label(self.own_seed, self.sent.len());
        Envelope { word, id, flags }
    }

    /// Notes an operation that carries `item`, and uses `memory` until it is complete.
    pub(super) fn record(
        &mut self,
        outcome: Outcome,
        item: Option<Item>,
        memory: Option<LocalBuffer>,
    ) {
        if outcome != Outcome::NoRoom {
            self.sent.extend(item);
        }
        match outcome {
            Outcome::Done if item.is_some() => self.promised = self.sent.len(),
            Outcome::Done | Outcome::NoRoom => {}
            Outcome::Later => self.unfinished.push_back((self.sent.len(), memory)),
        }
    }

    pub(super) fn check(&mut self, event: Event<'_>) {
        assert!(self.failure.is_none(), "an event followed the failure {:?}", self.failure);
        match event {
            Event::Message(message) => self.check_message(message),
            Event::Notified(notice) => {
                assert!(self.body.is_none(), "a notice overtook the body of a message");
                self.received.push(Item::Notice(notice));
            }
            Event::Completed(count) => {
                for _ in 0..count {
                    let oldest = self.unfinished.pop_front();
                    let (sent, _) = oldest.expect("more completed than had answered Later");
                    self.promised = self.promised.max(sent);
                }
            }
            Event::Silent(number) => assert!(number > 0, "a silence is counted from 1"),
            Event::Failed(error) => {
                assert!(self.may_fail, "a healthy endpoint failed: {error}");
                assert!(!error.message().is_empty(), "a failure must say what happened");
                (self.body, self.failure) = (None, Some(error));
            }
        }
    }

    fn check_message(&mut self, Message { id, word, payload, remaining }: Message<'_>) {
        let place = self.received.len();
        assert!(self.body.is_none(), "a message overtook the body of message {place}");
        assert_eq!((id, word), label(self.peer_seed, place), "the id and word of message {place}");
        assert!(
            remaining == 0 || payload.len() >= Message::MIN_START,
            "only {} bytes are shown of a message whose body follows",
            payload.len()
        );
        self.body = Some(Body { word, bytes: payload.to_vec(), length: payload.len() + remaining });
        self.finish_body();
    }

    /// Counts the current message as received, if all of it is here.
    pub(super) fn finish_body(&mut self) {
        if let Some(body) = self.body.take_if(|body| body.bytes.len() == body.length) {
            let (place, length) = (self.received.len(), body.length);
            let intact = body.bytes == pattern(body.word, length);
            assert!(intact, "message {place}, of {length} bytes, is garbled");
            self.received.push(Item::Message(length));
        }
    }
}

/// Memory that an operation uses in place. It is overwritten when the transport reports completion,
/// so that a later use garbles a message.
pub(crate) struct LocalBuffer {
    registration: Option<Registration>,
    pub bytes: Vec<u8>,
}

impl LocalBuffer {
    /// Registers the bytes with `domain`, if there is one.
    pub(super) fn new(mut bytes: Vec<u8>, domain: Option<&Domain>) -> Self {
        let memory = Buffer::new(bytes.as_mut_ptr(), bytes.len());
        let registration = domain.filter(|_| !bytes.is_empty()).map(|domain| {
            // SAFETY: The registration is dropped before the bytes.
            unsafe { domain.register(memory, Access::all()) }.expect("registering a local buffer")
        });
        Self { registration, bytes }
    }

    pub(crate) fn buffer(&mut self, offset: usize, length: usize) -> Buffer {
        assert!(offset + length <= self.bytes.len());
        let local_key = self.registration.as_ref().map_or(0, Registration::local_key);
        Buffer { pointer: self.bytes.as_mut_ptr().wrapping_add(offset), length, local_key }
    }
}

impl Drop for LocalBuffer {
    fn drop(&mut self) {
        self.bytes.fill(0xdd);
        black_box(&self.bytes);
    }
}

/// Bytes that differ from seed to seed, and that no likely shift leaves the same.
pub(crate) fn pattern(seed: u64, length: usize) -> Vec<u8> {
    const PRIME: u64 = 65_521;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| (0..PRIME).map(|n| mix(n) as u8).collect());
    let mut bytes = Vec::with_capacity(length);
    let mut source = &NOISE[(seed % PRIME) as usize..];
    while bytes.len() < length {
        bytes.extend_from_slice(&source[..source.len().min(length - bytes.len())]);
        source = &NOISE;
    }
    bytes
}

/// The id and the word of a sender's message. Any 256 in a row have every id.
fn label(seed: u64, place: usize) -> (u8, u64) {
    (place as u8, mix(seed << 32 | place as u64))
}

fn mix(number: u64) -> u64 {
    let spread = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    spread(spread(number)).rotate_left(32)
}
