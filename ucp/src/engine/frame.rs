//! The frames that workers exchange: an id, a word and a payload. Numbers are little-endian.
//!
//! | Id | Word | Payload |
//! |---|---|---|
//! | [`TAG`] | the tag | the data |
//! | [`AM`] | handler id, header length, [`WANTS_REPLY`] | the header, the data |
//! | either, with [`RENDEZVOUS`] | the same | an announcement in place of the data |
//! | any of these, with [`FIRST`] | the same | the whole length, the first bytes |
//! | [`MORE`] | | the next bytes |
//! | [`READY`] | the send | the receive, how many bytes it wants |
//! | [`DATA`] | the receive | an offset, bytes |
//! | [`DONE`] | the send | 0, or the status with which it is to fail |
//! | [`WITHDRAW`] | the send | 1 if that is final, 0 if it is a request |
//! | [`HELP`] | the send | the region and the address of the receive's buffer |
//! | [`HELPED`] | the send | |
//! | [`PUT`] | an address | the region, bytes |
//! | [`GET`] | an address | the region, a length |
//! | [`ATOMIC`] | an address | the region, the kind, the value, the value to compare |
//! | [`FLUSH`] | | |
//! | [`REPLY`] | 0 or a status | bytes for the oldest get, fetch or flush |
//! | [`STREAM`] | | bytes |
//! | [`NOTICE`] | the put's address | its region, its length, the notice |
//! | [`THROTTLE`] | what to hold back from now on | |
//! | [`POLL`] | a lane on which puts are being queued | |
//! | [`UNREAD`] | | (nobody reads the stream any more) |
//! | [`BYE`] | | |
#![forbid(unsafe_code)]

use uct::{Atomic, AtomicOperation, Width};

// The first eight ids are made of these bits.
pub(super) const TAG: u8 = 0;
pub(super) const AM: u8 = 1;
pub(super) const RENDEZVOUS: u8 = 2;
pub(super) const FIRST: u8 = 4;

pub(super) const MORE: u8 = 8;
pub(super) const READY: u8 = 9;
pub(super) const DATA: u8 = 10;
pub(super) const DONE: u8 = 11;
pub(super) const WITHDRAW: u8 = 12;
pub(super) const PUT: u8 = 13;
pub(super) const GET: u8 = 14;
pub(super) const ATOMIC: u8 = 15;
pub(super) const FLUSH: u8 = 16;
pub(super) const REPLY: u8 = 17;
pub(super) const THROTTLE: u8 = 18;
pub(super) const POLL: u8 = 19;
pub(super) const BYE: u8 = 20;
pub(super) const STREAM: u8 = 21;
pub(super) const NOTICE: u8 = 22;
pub(super) const HELP: u8 = 23;
pub(super) const HELPED: u8 = 24;
pub(super) const UNREAD: u8 = 25;

/// In the word of an active message.
pub(super) const WANTS_REPLY: u64 = 1 << 63;

/// The longest header of an active message.
pub(super) const MAX_AM_HEADER: usize = 1 << 20;

/// The most gets, fetches and flushes that may wait for a reply. It bounds the peer's memory.
pub(super) const MAX_REQUESTS: usize = 4096;

/// What a peer did that the protocol forbids.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Violation(pub &'static str);

#[inline(always)]
pub(super) fn am_word(id: u16, header_length: usize) -> u64 {
    (header_length as u64) << 16 | u64::from(id)
}

#[inline(always)]
pub(super) fn split_am_word(word: u64) -> (u16, usize) {
    (word as u16, ((word & !WANTS_REPLY) >> 16) as usize)
}

/// The `N` numbers at the start of `payload`, and the rest.
#[inline]
pub(super) fn split<const N: usize>(payload: &[u8]) -> Result<([u64; N], &[u8]), Violation> {
    let (numbers, rest) =
        payload.split_at_checked(8 * N).ok_or(Violation("a frame is too short"))?;
    let numbers = numbers.as_chunks().0;
    Ok((std::array::from_fn(|index| u64::from_le_bytes(numbers[index])), rest))
}

/// Writes `numbers` to the start of `room`, and returns the rest.
#[inline]
pub(super) fn write<'a>(numbers: &[u64], room: &'a mut [u8]) -> &'a mut [u8] {
    let (start, rest) = room.split_at_mut(8 * numbers.len());
    for (bytes, number) in start.as_chunks_mut().0.iter_mut().zip(numbers) {
        *bytes = number.to_le_bytes();
    }
    rest
}

const OPERATIONS: [AtomicOperation; 6] = {
    use AtomicOperation::*;
    [Add, And, Or, Xor, Swap, CompareSwap]
};

/// The kind of an [`ATOMIC`] frame: a byte each for the operation, the width, and whether to reply.
pub(super) fn encode_atomic(atomic: &Atomic, fetches: bool) -> [u64; 3] {
    let kind = atomic.operation as u64 | (atomic.width as u64) << 8 | u64::from(fetches) << 16;
    [kind, atomic.value, atomic.compare]
}

pub(super) fn decode_atomic([kind, value, compare]: [u64; 3]) -> Result<(Atomic, bool), Violation> {
    let [operation, width, fetches, ..] = kind.to_le_bytes();
    let operation = OPERATIONS.into_iter().find(|&known| known as u8 == operation);
    let width = [Width::U32, Width::U64].into_iter().find(|&known| known as u8 == width);
    let (operation, width) =
        operation.zip(width).ok_or(Violation("an unknown atomic operation"))?;
    Ok((Atomic { operation, width, value, compare }, fetches != 0))
}
