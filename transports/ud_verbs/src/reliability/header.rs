//! The header of each datagram, and its sequence numbers.

use std::ops::{Add, Sub};

/// A message's sequence number in its channel. It wraps, so only differences have a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequence(u32);

impl Sequence {
    /// The first number is close to the wrap, so that every test of some length crosses it.
    pub(super) const FIRST: Self = Self(u32::MAX - 99);
}

impl Default for Sequence {
    fn default() -> Self {
        Self::FIRST
    }
}

impl Add<usize> for Sequence {
    type Output = Self;

    fn add(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count as u32))
    }
}

impl Sub for Sequence {
    type Output = isize;

    fn sub(self, other: Self) -> isize {
        self.0.wrapping_sub(other.0) as i32 as isize
    }
}

/// Every datagram acknowledges the opposite direction, so two-way traffic needs few bare ACKs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// Every message before this one has arrived.
    pub expected: Sequence,
    /// There is room for this many messages, from `expected` on.
    pub credit: u16,
    /// The sender is waiting for an ACK, so that must not be delayed.
    pub wants_ack: bool,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    /// A message, whose payload follows the header.
    Message { sequence: Sequence, id: u8, word: u64 },
    /// A selective ACK: bit `n` says that message `expected + n` has arrived out of order.
    Ack { sack: u64 },
}

/// Why a datagram cannot have come from a correct peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed(pub &'static str);

const IS_MESSAGE: u8 = 1;
const WANTS_ACK: u8 = 2;

impl Header {
    pub(crate) const SIZE: usize = 28;

    /// Encodes the header. `channel` is the receiver's key for the connection.
    pub(crate) fn encode(&self, channel: u64) -> [u8; Self::SIZE] {
        let (kind, sequence, id, word) = match self.body {
            Body::Message { sequence, id, word } => (IS_MESSAGE, sequence.0, id, word),
            Body::Ack { sack } => (0, 0, 0, sack),
        };
        let mut bytes = [0; Self::SIZE];
        bytes[..8].copy_from_slice(&channel.to_le_bytes());
        bytes[8..16].copy_from_slice(&word.to_le_bytes());
        bytes[16..20].copy_from_slice(&sequence.to_le_bytes());
        bytes[20..24].copy_from_slice(&self.expected.0.to_le_bytes());
        bytes[24..26].copy_from_slice(&self.credit.to_le_bytes());
        bytes[26] = id;
        bytes[27] = kind | if self.wants_ack { WANTS_ACK } else { 0 };
        bytes
    }

    /// Splits a datagram into its channel, header and payload.
    pub(crate) fn decode(datagram: &[u8]) -> Result<(u64, Self, &[u8]), Malformed> {
        let Some((bytes, payload)) = datagram.split_first_chunk::<{ Self::SIZE }>() else {
            return Err(Malformed("it is shorter than a header"));
        };
        let word = u64::from_le_bytes(field(bytes, 8));
        let sequence = |offset| Sequence(u32::from_le_bytes(field(bytes, offset)));
        let body = match bytes[27] & !WANTS_ACK {
            IS_MESSAGE => Body::Message { sequence: sequence(16), id: bytes[26], word },
            0 if payload.is_empty() => Body::Ack { sack: word },
            0 => return Err(Malformed("it is a report with a payload")),
            _ => return Err(Malformed("it is of no known kind")),
        };
        let header = Self {
            expected: sequence(20),
            credit: u16::from_le_bytes(field(bytes, 24)),
            wants_ack: bytes[27] & WANTS_ACK != 0,
            body,
        };
        Ok((u64::from_le_bytes(field(bytes, 0)), header, payload))
    }
}

fn field<const N: usize>(bytes: &[u8; Header::SIZE], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}
