//! The wire format: a header, any padding, and the payload.
#![forbid(unsafe_code)]

use uct::Result;

pub(crate) const FORMAT: u64 = 4;

/// This stands in place of a header, and asks the receiver for an immediate TCP acknowledgement. It
/// starts with a length that no frame has.
pub(crate) const ACK_REQUEST: [u8; Header::SIZE] = *b"\xfe\xff\xffack-now!\0\0\0\0\0";

/// The largest payload of a frame. Replies wait behind a frame, so it should not take long.
pub(crate) const MAX_PAYLOAD: usize = (4 << 20) + 64;

/// The largest payload that a sender copies, and that a receiver always delivers in one piece.
pub(crate) const MAX_COPIED: usize = (8 << 10) + 64;

/// A long payload's data starts a multiple of this after the header. It then lies in the kernel's pages as
/// a large block from `malloc` does in its own. A few bytes off, an EPYC takes up to three times as long to copy it.
pub(crate) const ALIGNMENT: usize = 64;

/// The header is little-endian: three bytes of payload length, one of id, four of padding length, and
/// eight of word. The padding comes between it and the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub length: usize,
    pub id: u8,
    pub padding: usize,
    pub word: u64,
}

impl Header {
    pub(crate) const SIZE: usize = 16;

    #[inline]
    pub(crate) fn encode(self) -> [u8; Self::SIZE] {
        let first = self.length as u64 | u64::from(self.id) << 24 | (self.padding as u64) << 32;
        (u128::from(first) | u128::from(self.word) << 64).to_le_bytes()
    }

    #[inline]
    pub(crate) fn decode(bytes: [u8; Self::SIZE]) -> Result<Self> {
        let all = u128::from_le_bytes(bytes);
        let (length, padding) = (all as usize & 0xff_ffff, (all >> 32) as u32 as usize);
        for (value, most) in [(length, MAX_PAYLOAD), (padding, ALIGNMENT - 1)] {
            if value > most {
                return Err(uct::transport::too_long(value, most).context("the peer's frame"));
            }
        }
        Ok(Self { length, id: bytes[3], padding, word: (all >> 64) as u64 })
    }
}
