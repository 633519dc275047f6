//! The frames that workers exchange: an id, a word and a payload. Numbers are little-endian.
//!
//! | Protocol | Id | Word | Payload |
//! |---|---|---|---|
//! | eager | [`TAG`] | the tag | the data |
//! | | [`AM`] | handler id, header length, [`WANTS_REPLY`] | the header, the data |
//! | | either, with [`RTS`] | as without | a request to send, in place of the data |
//! | | any of these, with [`FIRST`] | as without | the whole length, the first bytes |
//! | | [`MIDDLE`] | | the next bytes |
//! | rndv | [`RTR`], ready to receive | the send | the receive, how many bytes it wants; for a put, its address, interface and key |
//! | | [`WRITTEN`], after a put | the receive | |
//! | | [`RNDV_DATA`] | the receive | an offset, bytes |
//! | | [`ATS`], acknowledgement to sender | the send | 0, or the status with which it fails |
//! | | [`RTS_CANCEL`] | the send | 1 if the sender has decided, 0 if it asks |
//! | | [`RECALL`] | the send, whose data a throttle has kept back | |
//! | | [`RECALL_DATA`] | the send | the data |
//! | | [`COPY_REQUEST`] | the send | the region and the address of the receive's buffer |
//! | | [`COPY_DONE`] | the send | |
//! | rma | [`PUT`] | an address | the region, bytes |
//! | | [`GET`] | an address | the region, a length |
//! | | [`ATOMIC`] | an address | the region, the kind, the value, the value to compare |
//! | | [`FLUSH`] | | |
//! | | [`REPLY`] | 0 or a status | bytes for the oldest get, fetch or flush |
//! | | [`NOTICE`] | the put's address | its region, its length, the notice |
//! | | [`LIST_NOTICE`] | the notice | |
//! | | [`POLL`] | a lane on which puts are being queued | |
//! | help | [`HELP`] | the lane on which a list is being copied | the address and length of its first block |
//! | | [`HELPED`] | how many of those it answers | |
//! | stream | [`STREAM`] | | bytes |
//! | | [`STOP_SENDING`], since nobody reads | | |
//! | flow | [`THROTTLE`] | what to hold back from now on | |
//! | close | [`BYE`] | | |
#![forbid(unsafe_code)]

use uct::{Atomic, AtomicOperation, Width};

// The first eight ids are made of these bits.
pub(crate) const TAG: u8 = 0;
pub(crate) const AM: u8 = 1;
pub(crate) const RTS: u8 = 2;
pub(crate) const FIRST: u8 = 4;

pub(crate) const MIDDLE: u8 = 8;
pub(crate) const RTR: u8 = 9;
pub(crate) const RNDV_DATA: u8 = 10;
pub(crate) const ATS: u8 = 11;
pub(crate) const RTS_CANCEL: u8 = 12;
pub(crate) const PUT: u8 = 13;
pub(crate) const GET: u8 = 14;
pub(crate) const ATOMIC: u8 = 15;
pub(crate) const FLUSH: u8 = 16;
pub(crate) const REPLY: u8 = 17;
pub(crate) const THROTTLE: u8 = 18;
pub(crate) const POLL: u8 = 19;
pub(crate) const BYE: u8 = 20;
pub(crate) const STREAM: u8 = 21;
pub(crate) const NOTICE: u8 = 22;
pub(crate) const COPY_REQUEST: u8 = 23;
pub(crate) const COPY_DONE: u8 = 24;
pub(crate) const STOP_SENDING: u8 = 25;
pub(crate) const RECALL: u8 = 26;
pub(crate) const RECALL_DATA: u8 = 27;
pub(crate) const HELP: u8 = 28;
pub(crate) const HELPED: u8 = 29;
pub(crate) const LIST_NOTICE: u8 = 30;
pub(crate) const WRITTEN: u8 = 31;

/// This bit of an active message's word says that the sender expects a reply.
pub(crate) const WANTS_REPLY: u64 = 1 << 63;

/// The longest header of an active message.
pub(crate) const MAX_AM_HEADER: usize = 1 << 20;

/// The most gets, fetches and flushes that may wait for a reply. It bounds the peer's memory.
pub(crate) const MAX_AWAITING_REPLY: usize = 4096;

/// What a peer did that the protocol forbids.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

#[inline(always)]
pub(crate) fn am_word(id: u16, header_length: usize) -> u64 {
    (header_length as u64) << 16 | u64::from(id)
}

#[inline(always)]
pub(crate) fn split_am_word(word: u64) -> (u16, usize) {
    (word as u16, ((word & !WANTS_REPLY) >> 16) as usize)
}

/// Describes the send of `length` bytes whose first frame has `id` and `word`, for a stall report.
pub(crate) fn describe_message(id: u8, word: u64, length: usize) -> String {
    match id & AM {
        0 => format!("send of {length} bytes with tag {word:#x}"),
        _ => format!("active message of {length} bytes to handler {}", split_am_word(word).0),
    }
}

/// The `N` numbers at the start of `payload`, and the rest.
#[inline]
pub(crate) fn split<const N: usize>(payload: &[u8]) -> Result<([u64; N], &[u8]), Violation> {
    let (numbers, rest) =
        payload.split_at_checked(8 * N).ok_or(Violation("a frame is too short"))?;
    let numbers = numbers.as_chunks().0;
    Ok((std::array::from_fn(|index| u64::from_le_bytes(numbers[index])), rest))
}

/// Writes `numbers` to the start of `room`, and returns the rest.
#[inline]
pub(crate) fn write<'a>(numbers: &[u64], room: &'a mut [u8]) -> &'a mut [u8] {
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
pub(crate) fn encode_atomic(atomic: &Atomic, fetches: bool) -> [u64; 3] {
    let kind = atomic.operation as u64 | (atomic.width as u64) << 8 | u64::from(fetches) << 16;
    [kind, atomic.value, atomic.compare]
}

pub(crate) fn decode_atomic([kind, value, compare]: [u64; 3]) -> Result<(Atomic, bool), Violation> {
    let [operation, width, fetches, ..] = kind.to_le_bytes();
    let operation = OPERATIONS.into_iter().find(|&known| known as u8 == operation);
    let width = [Width::U32, Width::U64].into_iter().find(|&known| known as u8 == width);
    let (operation, width) =
        operation.zip(width).ok_or(Violation("an unknown atomic operation"))?;
    Ok((Atomic { operation, width, value, compare }, fetches != 0))
}
