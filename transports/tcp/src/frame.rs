//! The wire format: a header, then the payload.
#![forbid(unsafe_code)]

use uct::Result;

pub(crate) const FORMAT: u64 = 3;

/// This stands in place of a header, and asks the receiver for an immediate TCP acknowledgement. It
/// starts with a length that no frame has.
pub(crate) const ACK_REQUEST: [u8; Header::SIZE] = *b"\xfe\xff\xffack-now!\0";

/// The largest payload of a frame. Replies wait behind a frame, so it should not take long.
pub(crate) const MAX_PAYLOAD: usize = (4 << 20) + 64;

/// The largest payload that a sender copies, and that a receiver always delivers in one piece.
pub(crate) const MAX_COPIED: usize = (8 << 10) + 64;

/// The header is little-endian: three bytes of payload length, one of id, and eight of word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub length: usize,
    pub id: u8,
    pub word: u64,
}

impl Header {
    pub(crate) const SIZE: usize = 12;

    #[inline]
    pub(crate) fn encode(self) -> [u8; Self::SIZE] {
        let [a, b, c, _] = (self.length as u32).to_le_bytes();
        let mut bytes = [a, b, c, self.id, 0, 0, 0, 0, 0, 0, 0, 0];
        bytes[4..].copy_from_slice(&self.word.to_le_bytes());
        bytes
    }

    #[inline]
    pub(crate) fn decode([a, b, c, id, word @ ..]: [u8; Self::SIZE]) -> Result<Self> {
        let length = u32::from_le_bytes([a, b, c, 0]) as usize;
        if length > MAX_PAYLOAD {
            return Err(uct::transport::too_long(length, MAX_PAYLOAD).context("the peer's frame"));
        }
        Ok(Self { length, id, word: u64::from_le_bytes(word) })
    }
}
