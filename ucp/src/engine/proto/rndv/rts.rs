//! The request to send (RTS), which takes the place of a message's data.
//!
//! The payload is four 64-bit numbers and a tail. The numbers are the sender's id for the send, the
//! data's length, its address, and the index of the sender's interface. The tail is a remote key
//! for that interface. Four reserved values of the index select the other kinds of [`Source`],
//! and a bit says that a [`ControlWord`] comes before the key. Above its low byte, the index has a bit
//! for each further interface whose key follows.
#![forbid(unsafe_code)]

use uct_cuda::Ticket;

use crate::engine::frame;

const INLINE: u64 = u32::MAX as u64;
const MAPPED: u64 = INLINE - 1;
const RECALLABLE: u64 = INLINE - 2;
const EXPORTED: u64 = INLINE - 3;
const HAS_CONTROL: u64 = 1 << 32;

pub(crate) struct Rts<'a> {
    /// The sender's id for the send.
    pub(super) send: u64,
    pub length: usize,
    pub(super) source: Source<'a>,
}

/// How the receiver can get the data, besides sending an RTR.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source<'a> {
    /// Only the sender can move the data.
    Sender,
    /// The data can be [recalled](super::recall).
    Recallable,
    /// The RTS holds the data.
    Inline(&'a [u8]),
    /// The data can be read through the sender's interfaces.
    Readable {
        address: u64,
        interfaces: Interfaces,
        key: &'a [u8],
        control: Option<ControlWord>,
    },
    Mapped(MappedSource),
    /// The data is on a GPU, and a receiver on the sender's host can map it.
    Exported {
        address: u64,
        ticket: Ticket,
    },
}

/// Some of the sender's interfaces, whose keys are equally long.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Interfaces(u32);

impl Interfaces {
    /// The further interfaces must ascend.
    pub(super) fn new(first: usize, further: impl Iterator<Item = usize>) -> Self {
        Self(further.fold(first as u32, |bits, interface| bits | 0x100 << interface))
    }

    /// Each interface, with its part of `keys`.
    pub(super) fn with_keys(self, keys: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
        let further = (0..24).filter(move |interface| self.0 & 0x100 << interface != 0);
        let length = keys.len() / (1 + (self.0 >> 8).count_ones() as usize);
        [self.0 as u8 as usize].into_iter().chain(further).zip(keys.chunks_exact(length.max(1)))
    }
}

/// Data in one of the sender's regions, which the receiver can map.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MappedSource {
    pub address: u64,
    pub region: u64,
    pub control: ControlWord,
}

/// The place of the word with which the receiver claims a message, unless the sender has cancelled it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ControlWord {
    pub region: u64,
    pub address: u64,
}

impl<'a> Rts<'a> {
    pub(crate) fn has_data(&self) -> bool {
        matches!(self.source, Source::Inline(_))
    }

    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ([send, length, address, kind], rest) = frame::split(bytes).ok()?;
        let control = frame::split(rest).ok();
        let control =
            control.map(|([region, address], rest)| (ControlWord { region, address }, rest));
        let interfaces = Interfaces(kind as u32);
        let source = match (kind, control) {
            (INLINE, _) if rest.len() as u64 == length => Source::Inline(rest),
            (MAPPED, Some((control, rest))) => {
                let [region] = frame::split(rest).ok()?.0;
                Source::Mapped(MappedSource { address, region, control })
            }
            (HAS_CONTROL.., Some((control, key))) => {
                Source::Readable { address, interfaces, key, control: Some(control) }
            }
            (INLINE | MAPPED | HAS_CONTROL.., _) => return None,
            (EXPORTED, _) => {
                let [process, export, layout] = frame::split(rest).ok()?.0;
                Source::Exported { address, ticket: Ticket { process, export, layout } }
            }
            (RECALLABLE, _) => Source::Recallable,
            _ if rest.is_empty() => Source::Sender,
            _ => Source::Readable { address, interfaces, key: rest, control: None },
        };
        Some(Self { send, length: length.try_into().ok()?, source })
    }

    /// Parses bytes that were checked when they arrived.
    pub(crate) fn checked(bytes: &'a [u8]) -> Self {
        Self::parse(bytes).expect("the RTS was parsed when it arrived")
    }

    /// The sender's id for the send, if the data can be recalled.
    pub(crate) fn recallable(&self) -> Option<u64> {
        (self.source == Source::Recallable).then_some(self.send)
    }

    /// An upper bound on the bytes that [`Self::write`] appends.
    pub(super) fn size(&self) -> usize {
        32 + match self.source {
            Source::Sender | Source::Recallable => 0,
            Source::Inline(bytes) => bytes.len(),
            Source::Readable { key, .. } => 16 + key.len(),
            Source::Mapped(_) | Source::Exported { .. } => 24,
        }
    }

    pub(super) fn write(&self, into: &mut Vec<u8>) {
        let mut write = |address, kind, more: &[u64], bytes: &[u8]| {
            for number in [self.send, self.length as u64, address, kind].iter().chain(more) {
                into.extend_from_slice(&number.to_le_bytes());
            }
            into.extend_from_slice(bytes);
        };
        match self.source {
            Source::Sender => write(0, 0, &[], &[]),
            Source::Recallable => write(0, RECALLABLE, &[], &[]),
            Source::Inline(data) => write(0, INLINE, &[], data),
            Source::Readable { address, interfaces, key, control: None } => {
                write(address, interfaces.0.into(), &[], key)
            }
            Source::Readable { address, interfaces, key, control: Some(control) } => write(
                address,
                u64::from(interfaces.0) | HAS_CONTROL,
                &[control.region, control.address],
                key,
            ),
            Source::Exported { address, ticket: Ticket { process, export, layout } } => {
                write(address, EXPORTED, &[process, export, layout], &[]);
            }
            Source::Mapped(MappedSource { address, region, control }) => {
                write(address, MAPPED, &[control.region, control.address, region], &[]);
            }
        }
    }
}
