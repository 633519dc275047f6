//! Where each message lies in a buffer, and the patterns that `-V` checks.
//!
//! Each side numbers its messages from 1, through the warm-up and the run. Without `-V` all
//! messages share one slot, as in UCX's benchmark, where overlapping operations only mix bytes that
//! nobody reads. With `-V`, a round has no more messages than there are slots.

mod gpu;
mod rounds;
mod word;

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{ptr, slice};

use ucs::{Result, error};

pub(crate) use self::gpu::Mirrored;
pub(crate) use self::rounds::Payloads;
pub(crate) use self::word::Word;
use crate::ops::post::LocalBuffer;
use crate::options::{Geometry, Segments, Side};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots {
    base: *mut u8,
    geometry: Geometry,
    /// The offset of a message's last byte in its slot.
    last: usize,
}

/// A side's two buffers. The peer puts into `incoming`, and gets from `outgoing`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffers {
    pub outgoing: Slots,
    pub incoming: Slots,
}

impl Slots {
    /// # Safety
    /// `geometry.length()` bytes at `base` must be writable whenever a copy of this value is used,
    /// and aligned for a word. The geometry must have been made for any `segments`.
    pub(crate) unsafe fn new(
        base: *mut u8,
        geometry: Geometry,
        segments: Option<&Segments>,
    ) -> Self {
        let last = segments.map_or(geometry.size.saturating_sub(1), Segments::last_byte);
        Self { base, geometry, last }
    }

    #[inline(always)]
    pub(crate) fn size(self) -> usize {
        self.geometry.size
    }

    pub(crate) fn count(self) -> u64 {
        self.geometry.slots as u64
    }

    /// Where a message starts, in this buffer and in the peer's.
    #[inline(always)]
    pub(crate) fn offset(self, number: u64) -> usize {
        // A predicted branch keeps the arithmetic off the critical path of an unchecked ping-pong.
        if self.geometry.slots == 1 {
            return 0;
        }
        std::hint::cold_path();
        (number as usize & (self.geometry.slots - 1)) * self.geometry.stride
    }

    #[inline(always)]
    pub(crate) fn pointer(self, number: u64) -> *mut u8 {
        self.base.wrapping_add(self.offset(number))
    }

    #[inline(always)]
    pub(super) fn buffer(self, number: u64, segments: Option<&Segments>) -> LocalBuffer<'_> {
        LocalBuffer { segments, ..LocalBuffer::new(self.pointer(number), self.size()) }
    }

    /// Writes a message's number into its last byte, which the target of a put polls.
    #[inline(always)]
    pub(crate) fn mark(self, number: u64) {
        self.last_byte(number).store(number as u8, Ordering::Relaxed);
    }

    /// Whether a put has replaced the previous message's mark. Any change counts, so that a damaged
    /// mark fails the check instead of causing a hang.
    #[inline(always)]
    pub(crate) fn has_landed(self, number: u64) -> bool {
        self.last_byte(number).load(Ordering::Acquire) != (number - 1) as u8
    }

    /// Polls the mark briefly, for a put that arrives without any progress on this side.
    ///
    /// A few unrelated reads separate the polls. On an EPYC, a loop that reads only the cache line
    /// which the peer is trying to write nearly doubles the latency, however it is paced.
    #[inline(always)]
    pub(crate) fn lands_soon(self, number: u64) -> bool {
        static ELSEWHERE: &u64 = &0;
        let (mark, earlier) = (self.last_byte(number), (number - 1) as u8);
        for _ in 0..256 {
            if mark.load(Ordering::Acquire) != earlier {
                return true;
            }
            for _ in 0..4 {
                // SAFETY: Both are reads of a constant.
                unsafe { ptr::read_volatile((&raw const ELSEWHERE).read_volatile()) };
            }
        }
        false
    }

    #[inline(always)]
    fn last_byte(&self, number: u64) -> &AtomicU8 {
        // SAFETY: A slot has at least one byte, and `new` vouches for it.
        unsafe { AtomicU8::from_ptr(self.pointer(number).add(self.last)) }
    }

    /// Writes `sender`'s messages, with one wrong byte in the one numbered `corrupt`.
    ///
    /// # Safety
    /// No operation may be using their slots.
    pub(crate) unsafe fn fill(self, numbers: Range<u64>, sender: Side, corrupt: Option<u64>) {
        for number in numbers {
            // SAFETY: The caller ensures that no operation uses the slot.
            let bytes = unsafe { self.bytes(number) };
            write_pattern(bytes, number, sender, 0);
            if corrupt == Some(number) && !bytes.is_empty() {
                bytes[bytes.len() / 2] ^= 0x80;
            }
        }
    }

    /// Makes every byte differ from what `sender` will send, so that none can be right by chance.
    ///
    /// # Safety
    /// No operation may be using the slots.
    pub(crate) unsafe fn poison(self, numbers: Range<u64>, sender: Side) {
        for number in numbers {
            // SAFETY: The caller ensures that no operation uses the slot.
            let bytes = unsafe { self.bytes(number) };
            write_pattern(bytes, number, sender, u64::MAX);
            bytes.last_mut().into_iter().for_each(|mark| *mark = (number - 1) as u8);
        }
    }

    /// Compares a message with what `sender` should have sent.
    ///
    /// # Safety
    /// The message must have arrived.
    pub(crate) unsafe fn check(self, number: u64, sender: Side) -> Result<()> {
        // SAFETY: The message has arrived, so no operation uses its slot.
        let Some((&last, body)) = unsafe { self.bytes(number) }.split_last() else { return Ok(()) };
        let compare = |offset: usize, found: u8, expected: u8| match found == expected {
            true => Ok(()),
            false => Err(error!(
                Io,
                "wrong payload: byte {offset} of {} in the {sender}'s message {number} is \
                 {found:#04x}, not {expected:#04x}",
                self.size()
            )),
        };
        for (index, found) in body.chunks(8).enumerate() {
            let expected = word(number, sender, index).to_le_bytes();
            if found != expected {
                let mut pairs = (index * 8..).zip(found.iter().zip(expected));
                pairs.try_for_each(|(at, (&found, expected))| compare(at, found, expected))?;
            }
        }
        compare(body.len(), last, number as u8)
    }

    /// # Safety
    /// Nothing else may touch the slot while the result is in use.
    pub(crate) unsafe fn slot<'a>(self, number: u64) -> &'a mut [u8] {
        // SAFETY: `new` vouches for the memory, and the caller for exclusive access to it.
        unsafe { slice::from_raw_parts_mut(self.pointer(number), self.geometry.stride) }
    }

    /// # Safety
    /// Nothing else may touch the slot while the result is in use.
    unsafe fn bytes<'a>(self, number: u64) -> &'a mut [u8] {
        // SAFETY: The caller ensures exclusive access to the slot.
        &mut (unsafe { self.slot(number) })[..self.size()]
    }
}

fn write_pattern(bytes: &mut [u8], number: u64, sender: Side, invert: u64) {
    let Some((last, body)) = bytes.split_last_mut() else { return };
    let (words, tail) = body.as_chunks_mut();
    let pattern = |index| (word(number, sender, index) ^ invert).to_le_bytes();
    for (index, pointer) in words.iter_mut().enumerate() {
        *pointer = pattern(index);
    }
    tail.copy_from_slice(&pattern(words.len())[..tail.len()]);
    *last = number as u8;
}

/// A word of the pattern. It differs for each message, side and offset.
fn word(number: u64, sender: Side, index: usize) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |value: u64| (value ^ value >> 32).wrapping_mul(ODD).rotate_left(32);
    mix(mix(number << 1 | sender as u64).wrapping_add(index as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_slots(size: usize, test: impl FnOnce(Slots)) {
        let geometry = Geometry::new(size, size, Some(4)).unwrap();
        let mut memory = vec![0u64; geometry.length() / 8];
        // SAFETY: The memory outlives the test.
        test(unsafe { Slots::new(memory.as_mut_ptr().cast(), geometry, None) });
    }

    #[test]
    fn a_change_to_any_byte_is_found_and_located() {
        for size in [1, 8, 9, 21] {
            // SAFETY: There are no operations, and the offset is inside the message.
            with_slots(size, |slots| unsafe {
                for offset in 0..size {
                    slots.fill(7..8, Side::Client, None);
                    assert_eq!(slots.check(7, Side::Client), Ok(()));
                    *slots.pointer(7).add(offset) ^= 1;
                    let error = slots.check(7, Side::Client).unwrap_err();
                    assert!(error.message().contains(&format!("byte {offset} of")), "{error}");
                }
            });
        }
    }

    #[test]
    fn an_echo_a_stale_slot_and_a_missing_message_are_wrong() {
        // SAFETY: There are no operations.
        with_slots(16, |slots| unsafe {
            slots.fill(1..2, Side::Client, None);
            assert!(slots.has_landed(1));
            assert!(slots.check(1, Side::Server).is_err());
            assert!(slots.check(1 + slots.count(), Side::Client).is_err());

            let sent = slots.bytes(1).to_vec();
            slots.poison(1..2, Side::Client);
            assert!(!slots.has_landed(1));
            assert!(slots.bytes(1).iter().zip(sent).all(|(&poison, sent)| poison != sent));
        });
    }
}
