//! What the two sides tell each other: the handshake, and the framing of a message.
//!
//! | What | Verb | Immediate | Bytes |
//! |---|---|---|---|
//! | message | send | id and credits | the word, then the payload |
//! | acknowledgement | send | credits | none |
//! | put with a notice | write | the notice | the data |
#![forbid(unsafe_code)]

use uct::{Parcel, Result};

use crate::settings::{DEPTHS, SEGMENTS};

const FORMAT: u64 = 1;

/// The bytes in front of a payload.
pub(crate) const WORD: usize = 8;

/// Queue pair numbers and sequence numbers have 24 bits.
pub(crate) const NUMBER_MASK: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Immediate {
    pub id: u8,
    pub credits: u16,
}

impl Immediate {
    #[inline]
    pub(crate) fn encode(self) -> u32 {
        u32::from(self.id) << 16 | u32::from(self.credits)
    }

    #[inline]
    pub(crate) fn decode(immediate: u32) -> Self {
        Self { id: (immediate >> 16) as u8, credits: immediate as u16 }
    }
}

/// One side's half of the handshake.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hello {
    pub number: u32,
    /// The first packet sequence number. It is random, so that a late packet of an earlier
    /// connection between the same queue pair numbers is ignored.
    pub psn: u32,
    /// The count and the size of the receive buffers that this side keeps for the other.
    pub window: usize,
    pub segment: usize,
    /// The number of reads and atomics that this side can serve at once.
    pub reads: u8,
}

impl Hello {
    pub(crate) fn to_parcel(self) -> Parcel {
        let (number, psn) = (self.number.into(), self.psn.into());
        let (window, segment) = (self.window as u64, self.segment as u64);
        Parcel::from_words(&[FORMAT, number, psn, window, segment, self.reads.into()])
    }

    pub(crate) fn parse(parcel: &Parcel) -> Result<Self> {
        // The format is checked before the length, which another format may change.
        if let Some(theirs) = parcel.bytes.first_chunk().map(|&word| u64::from_le_bytes(word))
            && theirs != FORMAT
        {
            let text = format!("the peer has rc_verbs format {theirs}, and we {FORMAT}");
            return Err(ucs::error!(Unsupported, "{text}"));
        }
        let words = parcel.words("rc_verbs handshake")?;
        let [_, number, psn, window, segment, reads] = words.map(|word| word as usize);
        if number.max(psn) > NUMBER_MASK as usize
            || !DEPTHS.contains(&window)
            || !SEGMENTS.contains(&segment)
            || reads > u8::MAX.into()
        {
            return Err(ucs::error!(InvalidParam, "damaged rc_verbs handshake: {words:?}"));
        }
        let (number, psn, reads) = (number as u32, psn as u32, reads as u8);
        Ok(Self { number, psn, window, segment, reads })
    }
}
