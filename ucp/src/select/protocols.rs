//! The cost model. Each protocol costs a fixed time plus a time for each byte, and the cheapest at
//! each size goes into a table.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use ucs::config::{Auto, Size};
use uct::{Features, Reach};

use crate::address::InterfaceAttributes;
use crate::settings::{Scheme, Settings};

/// Seconds to copy a byte.
const COPY: f64 = 1.0 / 10e9;
/// The share of eager messages that are assumed to find no receive, and so to be copied once more.
const UNEXPECTED: f64 = 0.25;

/// The largest eager message, unless `UCX_RNDV_THRESH` is set. The receiver may have to keep one.
const MAX_EAGER: usize = 1 << 20;

/// UCX buffers a blocking MPI send below this size, so two ranks may both send before they receive.
const BUFFERED_BELOW: usize = 256 << 10;

/// Eager data on a GPU takes two copies, and a mapped rendezvous one. But programs count on a small
/// send completing before its match.
const CUDA_IPC_FROM: usize = (8 << 10) + 1;

// The library's own CPU overheads, in seconds. `ZCOPY_OVERHEAD` is that of a zero-copy send.
const PACKING: f64 = 10e-9;
const FRAGMENT: f64 = 30e-9;
const ZCOPY_OVERHEAD: f64 = 200e-9;
const HANDSHAKE: f64 = 700e-9;

/// A way to move data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Protocol {
    /// One call that copies the message into the transport.
    Short,
    /// Packed into one of the transport's buffers.
    Copied,
    /// Packed into several of the transport's buffers.
    Fragmented,
    /// Sent from the caller's memory.
    ZeroCopy,
    /// A rendezvous whose data the sender sends once the message has been matched.
    Rendezvous,
    /// A rendezvous whose data the receiver reads once the message has been matched.
    RendezvousGet,
    /// A rendezvous whose data is copied once, from memory that the receiver maps.
    RendezvousMapped,
    /// Loads and stores on the peer's memory, which is mapped here.
    Direct,
    /// The transport's own put or get.
    Native,
    /// A put or get that the peer's worker carries out, from copied messages.
    EmulatedCopy,
    /// A put or get that the peer's worker carries out, from messages that are sent in place.
    EmulatedZeroCopy,
    /// A rendezvous, put or get that a GPU carries out, on the mapped GPU memory of a peer.
    CudaIpc,
}

impl Protocol {
    /// In the order of their discriminants.
    pub(crate) const ALL: [Self; 12] = {
        use Protocol::*;
        [
            Short,
            Copied,
            Fragmented,
            ZeroCopy,
            Rendezvous,
            RendezvousGet,
            RendezvousMapped,
            Direct,
            Native,
            EmulatedCopy,
            EmulatedZeroCopy,
            CudaIpc,
        ]
    };

    /// Whether it is a put or get that needs the peer to progress.
    pub fn is_emulated(self) -> bool {
        matches!(self, Self::EmulatedCopy | Self::EmulatedZeroCopy)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Short => "eager short",
            Self::Copied => "eager copied",
            Self::Fragmented => "eager fragmented",
            Self::ZeroCopy => "eager zero-copy",
            Self::Rendezvous => "rendezvous, sent",
            Self::RendezvousGet => "rendezvous, read by the receiver",
            Self::RendezvousMapped => "rendezvous, copied from mapped memory",
            Self::Direct => "direct access to mapped memory",
            Self::Native => "native",
            Self::EmulatedCopy => "emulated with copied messages",
            Self::EmulatedZeroCopy => "emulated with zero-copy messages",
            Self::CudaIpc => "copied by the GPU",
        })
    }
}

/// The protocol for every size: pairs of a last size and a protocol, ending at the maximum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Table<P = Protocol>(Vec<(usize, P)>);

impl<P: Copy + PartialEq> Table<P> {
    /// Tabulates `choose`, whose answer may change only just above one of the sizes in `breakpoints`.
    pub(super) fn from_fn(mut breakpoints: Vec<usize>, choose: impl Fn(usize) -> P) -> Self {
        breakpoints.push(usize::MAX);
        breakpoints.sort_unstable();
        breakpoints.dedup();
        let (mut ranges, mut first) = (Vec::<(usize, P)>::new(), 0);
        for last in breakpoints {
            // A threshold of `inf` is `usize::MAX`, so that size must not be sampled.
            let protocol = choose(usize::midpoint(first, last).min(usize::MAX - 1));
            ranges.pop_if(|(_, previous)| *previous == protocol);
            ranges.push((last, protocol));
            first = last.saturating_add(1);
        }
        Self(ranges)
    }

    #[inline]
    pub(crate) fn lookup(&self, size: usize) -> P {
        self.0.iter().find(|(last, _)| size <= *last).expect("the last range has no end").1
    }

    pub(crate) fn ranges(&self) -> impl Iterator<Item = (RangeInclusive<usize>, P)> {
        let firsts = [0].into_iter().chain(self.0.iter().map(|(last, _)| last.saturating_add(1)));
        firsts.zip(&self.0).map(|(first, &(last, protocol))| (first..=last, protocol))
    }
}

impl Table {
    /// The smallest size whose protocol is not one of `protocols`.
    pub(crate) fn end_of(&self, protocols: &[Protocol]) -> usize {
        let other = self.ranges().find(|(_, protocol)| !protocols.contains(protocol));
        other.map_or(usize::MAX, |(sizes, _)| *sizes.start())
    }

    /// The lower envelope of the candidates' costs. It changes only where two lines cross, or where
    /// one starts or ends.
    fn cheapest(candidates: &[Candidate]) -> Self {
        let mut breakpoints = Vec::new();
        for a in candidates {
            breakpoints.push(a.limit);
            breakpoints.extend(a.threshold.and_then(|first| first.checked_sub(1)));
            let crossings =
                candidates.iter().map(|b| (b.fixed - a.fixed) / (a.per_byte - b.per_byte));
            breakpoints.extend(
                crossings.filter(|size| (0.0..1e15).contains(size)).map(|size| size as usize),
            );
        }
        Self::from_fn(breakpoints, |size| best(candidates, size))
    }
}

/// Picks the cheapest candidate. A user's threshold excludes its protocol below that size, and
/// lower-ranked protocols from that size up. If no candidate is left, the thresholds are ignored.
fn best(candidates: &[Candidate], size: usize) -> Protocol {
    let possible = || candidates.iter().filter(move |candidate| size <= candidate.limit);
    let forced =
        possible().filter(|candidate| candidate.threshold.is_some_and(|first| size >= first));
    let lowest_rank = forced.map(|candidate| candidate.rank).max().unwrap_or(0);
    let allowed = possible().filter(|candidate| {
        candidate.rank >= lowest_rank && candidate.threshold.is_none_or(|first| size >= first)
    });
    let by_cost = |a: &&Candidate, b: &&Candidate| a.cost(size).total_cmp(&b.cost(size));
    let best = allowed.min_by(by_cost).or_else(|| possible().min_by(by_cost));
    best.expect("fragments or a rendezvous carry any size").protocol
}

#[derive(Clone, Copy)]
struct Candidate {
    protocol: Protocol,
    fixed: f64,
    per_byte: f64,
    /// The largest size that it can carry.
    limit: usize,
    threshold: Option<usize>,
    rank: u8,
}

impl Candidate {
    fn cost(&self, size: usize) -> f64 {
        self.fixed + self.per_byte * size as f64
    }
}

pub(super) struct Model<'a> {
    pub settings: &'a Settings,
    pub is_same_host: bool,
    /// Whether the data lies in one piece, so that a transport can use it in place.
    pub is_contiguous: bool,
}

impl Model<'_> {
    /// The table for data that needs no matching: streams, emulated RMA, and matched rendezvous.
    pub(super) fn transfers(&self, lane: &InterfaceAttributes) -> Table {
        Table::cheapest(&self.eager(lane))
    }

    /// The cheapest protocols for a message that may find no receive.
    pub(super) fn messages(
        &self,
        lane: &InterfaceAttributes,
        bulk: &InterfaceAttributes,
        get: Option<&InterfaceAttributes>,
    ) -> Table {
        let threshold = self.rendezvous_threshold();
        let mut candidates = self.eager(lane);
        for eager in &mut candidates {
            eager.per_byte += UNEXPECTED * COPY;
            if threshold.is_none() {
                eager.limit = eager.limit.min(MAX_EAGER);
            }
        }

        let unlimited = self.eager(bulk).into_iter().filter(|data| data.limit == usize::MAX);
        let sent = Candidate {
            protocol: Protocol::Rendezvous,
            fixed: HANDSHAKE + 2.0 * (lane.latency + lane.overhead) + bulk.overhead,
            per_byte: unlimited.map(|data| data.per_byte).fold(f64::INFINITY, f64::min),
            limit: usize::MAX,
            threshold,
            rank: 3,
        };
        let read = get.filter(|_| self.is_contiguous).map(|get| Candidate {
            protocol: Protocol::RendezvousGet,
            fixed: sent.fixed - bulk.overhead + get.latency + get.overhead + get.registration,
            per_byte: 1.0 / get.bandwidth,
            ..sent
        });
        // Nominal figures cannot tell whether a shared copy beats two pipelined ones, so the sender
        // times both.
        let is_shared = get.is_some_and(|get| get.has(Features::SHARED_COPY));
        match (self.settings.rendezvous_scheme, read) {
            (Scheme::Auto, Some(read)) if !is_shared => candidates.extend([sent, read]),
            (Scheme::Auto | Scheme::Get, Some(read)) => {
                candidates.push(Candidate { protocol: read.protocol, ..sent })
            }
            (Scheme::Send | Scheme::Put, _) | (_, None) => candidates.push(sent),
        }
        Table::cheapest(&candidates)
    }

    pub(super) fn rendezvous_threshold(&self) -> Option<usize> {
        let thresholds = &self.settings.rendezvous_threshold;
        bytes(if self.is_same_host { thresholds.intra } else { thresholds.inter })
    }

    /// The size below which a [buffered](super::SendMode::Buffered) send is always eager.
    pub(super) fn buffered_below(&self) -> usize {
        self.rendezvous_threshold().map_or(BUFFERED_BELOW, |_| 0)
    }

    /// The size from which a message in allocated memory is mapped through `lane`. A message that
    /// fits one frame gains too little to be worth the wait for a match.
    pub(super) fn mapped_from(&self, lane: &InterfaceAttributes) -> usize {
        let maps = lane.has(Features::ALLOCATE) && lane.reaches(Reach::Host);
        if !maps || self.settings.rendezvous_scheme.is_pushed() {
            return usize::MAX;
        }
        bytes(self.settings.rendezvous_threshold.intra).unwrap_or(lane.max_packed + 1)
    }

    /// The size from which the receiver of a message on a GPU maps the sender's memory.
    pub(super) fn cuda_ipc_from(&self, has_cuda_ipc: bool) -> usize {
        if !has_cuda_ipc || self.settings.rendezvous_scheme.is_pushed() {
            return usize::MAX;
        }
        self.rendezvous_threshold().unwrap_or(CUDA_IPC_FROM)
    }

    fn eager(&self, lane: &InterfaceAttributes) -> Vec<Candidate> {
        // Count the extra copies. Without `GATHER`, the sender's copy is the transfer itself. A
        // send to the same worker adds the receiver's copy, which no second CPU overlaps.
        let copies = u8::from(lane.has(Features::GATHER)) + u8::from(lane.reaches(Reach::Worker));
        let short = Candidate {
            protocol: Protocol::Short,
            fixed: lane.overhead,
            per_byte: 1.0 / lane.bandwidth + f64::from(copies) * COPY,
            limit: lane.max_short,
            threshold: None,
            rank: 0,
        };
        let copied = Candidate {
            protocol: Protocol::Copied,
            fixed: short.fixed + PACKING,
            limit: lane.max_packed,
            threshold: bytes(self.settings.copy_threshold),
            rank: 1,
            ..short
        };
        let fragmented = Candidate {
            protocol: Protocol::Fragmented,
            fixed: copied.fixed + FRAGMENT,
            per_byte: copied.per_byte + FRAGMENT / lane.max_packed as f64,
            limit: usize::MAX,
            ..copied
        };
        let zero_copy = Candidate {
            protocol: Protocol::ZeroCopy,
            fixed: short.fixed + ZCOPY_OVERHEAD,
            per_byte: 1.0 / lane.bandwidth,
            limit: usize::MAX,
            threshold: bytes(self.settings.zero_copy_threshold),
            rank: 2,
        };

        let mut candidates = vec![copied, fragmented];
        if self.is_contiguous {
            candidates.push(short);
            if lane.has(Features::GATHER) && !lane.has(Features::NEEDS_LOCAL_KEY) {
                candidates.push(zero_copy);
            }
        }
        candidates
    }
}

fn bytes(threshold: Auto<Size>) -> Option<usize> {
    threshold.get().map(|Size(bytes)| bytes)
}

#[cfg(test)]
mod tests;
