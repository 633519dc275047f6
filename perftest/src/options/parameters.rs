//! What the client asks the server to run, and the limits that both sides hold it to.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use ucs::{Result, error};

use crate::base::{Layer, Operation, Pattern, Test, host};
use crate::options::geometry::Geometry;
use crate::options::segments::Segments;

pub(crate) const MAX_SEGMENTS: usize = 1 << 16;
/// A sweep has at most every power of two.
const MAX_SIZES: usize = usize::BITS as usize;
const MAX_WINDOW: u64 = 1 << 16;
const MAX_HEADER: usize = 1 << 16;
const MAX_THREADS: u64 = 1024;

/// Everything about a test that the two sides must agree on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Parameters {
    pub test: Test,
    /// The test runs once at each of these.
    pub sizes: Vec<usize>,
    /// The lengths of a message's segments, for a test of one size. Empty means one segment.
    pub segments: Vec<usize>,
    /// The bytes from the start of one segment to the start of the next, or 0 for no gaps.
    pub stride: usize,
    /// Whether the outgoing buffer is given to the library as a list of segments.
    pub gathers: bool,
    /// Whether the incoming buffer is given to the library as a list of segments.
    pub scatters: bool,
    /// Whether a put or a get is a list, with a block for each segment.
    pub lists: bool,
    pub layout: Option<Layout>,
    /// The most operations that may be incomplete at once.
    pub window: u64,
    /// How far a transport's active messages may run ahead of their receiver.
    pub flow_window: u64,
    pub threads: u64,
    pub thread_mode: ThreadMode,
    pub header: Option<usize>,
    pub transport: Option<String>,
    pub device: Option<String>,
    pub loopback: bool,
    /// Whether the target of one-sided operations does not progress.
    pub unattended: bool,
    /// Whether the buffers are left untouched until the test uses them.
    pub on_demand: bool,
    /// Whether the buffers are from the program's heap, and not allocated by the library.
    pub user_memory: bool,
    /// Where the outgoing and the incoming buffer are.
    pub memory: [MemoryType; 2],
    /// Whether tagged messages go through requests that own their buffers, and not `ucp::raw`.
    pub safe_api: bool,
    pub wake_up: bool,
    pub sleeps: bool,
    pub wildcard: bool,
    pub probes: bool,
    /// Whether a stream is read from the library's own buffers.
    pub takes_data: bool,
    pub copy_out: bool,
    pub checked: bool,
    /// Whether the client runs the test as a scenario.
    pub in_scenario: bool,
    /// For the client and for the server, the number of a message to send with one wrong byte.
    pub corrupt: [Option<u64>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum MemoryType {
    Host,
    Cuda,
    CudaManaged,
}

/// How a transport is given the bytes of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Layout {
    Short,
    Packed,
    Gathered,
    /// Packed from segments, and no longer than a short message.
    ShortSegments,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ThreadMode {
    Single,
    Serialized,
    Multi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// Starts the traffic, and times it.
    Client,
    Server,
}

impl Parameters {
    /// Checks that the test can run on this host, and returns the length of each of a thread's two
    /// buffers. A server gets its parameters from the network, so nothing is assumed of them.
    pub(crate) fn validate(&self) -> Result<usize> {
        let Self { window, threads, stride, .. } = *self;
        if !(1..=MAX_WINDOW).contains(&window) {
            return Err(error!(InvalidParam, "-O {window} is not from 1 to {MAX_WINDOW}"));
        }
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(error!(InvalidParam, "-T {threads} is not from 1 to {MAX_THREADS}"));
        }
        if self.flow_window == 0 {
            return Err(error!(InvalidParam, "-W 0 lets no message through; give at least 1"));
        }
        if let Some(header) = self.header.filter(|&header| header > MAX_HEADER) {
            return Err(error!(InvalidParam, "-H {header} is above the limit of {MAX_HEADER}"));
        }
        if self.uses_gpu() {
            let refusals = [
                (self.test.layer == Layer::Transport, "a uct test: use a ucp one"),
                (self.test.is_atomic(), "an atomic operation"),
                (self.safe_api, "--safe-api"),
                (self.takes_data, "-r recv_data"),
                (self.in_scenario, "a scenario"),
            ];
            if let Some((_, what)) = refusals.into_iter().find(|(applies, _)| *applies) {
                return Err(error!(Unsupported, "-m with GPU memory is not supported in {what}"));
            }
        }
        let (sizes, segments) = (self.sizes.len(), self.segments.len());
        if sizes > MAX_SIZES || segments > MAX_SEGMENTS {
            return Err(error!(
                InvalidParam,
                "{sizes} sizes of {segments} segments are above the limits of {MAX_SIZES} and \
                 {MAX_SEGMENTS}"
            ));
        }
        if let Some(length) = self.segments.iter().find(|&&length| stride > 0 && length > stride) {
            return Err(error!(InvalidParam, "-i {stride} is less than a segment of {length}"));
        }
        let lengths = self.sizes.iter().map(|&size| self.geometry(size).map(Geometry::length));
        let longest = lengths.collect::<Result<Vec<_>>>()?.into_iter().max();
        longest.ok_or_else(|| error!(InvalidParam, "the test has no size"))
    }

    /// The shape of each buffer at `size`. Fails if the test cannot run at that size.
    pub(crate) fn geometry(&self, size: usize) -> Result<Geometry> {
        let Self { test, window, threads, stride, .. } = *self;
        let objection = match (test.operation, size) {
            (Operation::Atomic(_), 4 | 8) => None,
            (Operation::Atomic(_), _) => Some("works on one word; give -s 4 or -s 8"),
            (Operation::Stream, 0) => Some("has only bytes to go by; give -s 1 or more"),
            (Operation::Put, 0) if test.pattern == Pattern::PingPong => {
                Some("waits on a last byte; give -s 1 or more")
            }
            _ => None,
        };
        if let Some(objection) = objection {
            return Err(error!(InvalidParam, "{} {objection}, not {size}", test.name));
        }
        // Both sides may be on this host.
        let limit = host::memory() / 2;
        let span = self.segments(size)?.span();
        let geometry = Geometry::new(size, span, self.checked.then_some(window));
        geometry.filter(|geometry| geometry.length() as u64 <= limit / 2 / threads).ok_or_else(
            || {
                let factors = [
                    (stride > 0, format!(" spread by -i {stride}")),
                    (self.checked, format!(" for each of -O {window}")),
                    (threads > 1, format!(" in each of -T {threads}")),
                ];
                let factors: String =
                    factors.into_iter().filter(|it| it.0).map(|it| it.1).collect();
                error!(
                    ExceedsLimit,
                    "two buffers of -s {size} bytes{factors} are above the limit of {limit} bytes, \
                 half of this host's memory"
                )
            },
        )
    }

    pub(crate) fn segments(&self, size: usize) -> Result<Segments> {
        let lengths = if self.segments.is_empty() { &[size][..] } else { &self.segments };
        Segments::new(lengths, self.stride).filter(|it| it.size() == size).ok_or_else(|| {
            error!(ExceedsLimit, "the segments of -s and -i do not make a message of {size} bytes")
        })
    }

    /// Whether the library is given data in more than one nonempty segment, other than as a list.
    pub(crate) fn has_several_segments(&self) -> bool {
        let count = self.segments.iter().filter(|&&length| length > 0).count();
        (self.gathers || self.scatters) && !self.lists && count > 1
    }

    pub(crate) fn header(&self, size: usize) -> usize {
        let has_one = self.test.layer == Layer::Transport && !self.test.is_one_sided();
        let first = self.segments.first().filter(|_| self.gathers).map_or(size, |&first| first);
        self.header.unwrap_or(if has_one { first.min(8) } else { 0 })
    }

    pub(crate) fn uses_gpu(&self) -> bool {
        self.memory != [MemoryType::Host; 2]
    }

    /// The messages in one iteration.
    pub(crate) fn legs(&self) -> u32 {
        if self.test.pattern == Pattern::PingPong && !self.loopback { 2 } else { 1 }
    }

    /// Whether the test uses no option, and so can run on the loops that are compiled without any.
    pub(crate) fn is_plain(&self) -> bool {
        let options = [
            self.checked,
            self.gathers,
            self.scatters,
            self.loopback,
            self.unattended,
            self.sleeps,
            self.probes,
            self.takes_data,
            self.copy_out,
            self.uses_gpu(),
            self.test.operation == Operation::SynchronousTag,
        ];
        !options.contains(&true)
    }
}

impl MemoryType {
    /// Allocates `length` bytes on the first GPU, unless this is the host's memory.
    pub(crate) fn allocate(self, length: usize) -> ucp::Result<Option<ucp::GpuBuffer>> {
        match self {
            Self::Host => Ok(None),
            Self::Cuda => ucp::GpuBuffer::new(0, length).map(Some),
            Self::CudaManaged => ucp::GpuBuffer::managed(0, length).map(Some),
        }
    }
}

impl Layout {
    /// The layouts that are picked by size, cheapest first.
    pub(crate) const AUTOMATIC: [Self; 3] = [Self::Short, Self::Packed, Self::Gathered];
    pub(crate) const ALL: [Self; 4] =
        [Self::Short, Self::ShortSegments, Self::Packed, Self::Gathered];

    pub(crate) fn takes_segments(self) -> bool {
        matches!(self, Self::ShortSegments | Self::Gathered)
    }
}

/// UCX's names, as `-D` takes them.
impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Short => "short",
            Self::ShortSegments => "shortiov",
            Self::Packed => "bcopy",
            Self::Gathered => "zcopy",
        })
    }
}

impl Side {
    pub(crate) fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Client { "client" } else { "server" })
    }
}

/// How a side waits for the peer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum WaitMode {
    #[default]
    Polling,
    Sleeping,
    /// The side progresses only for its own operations.
    Unattended,
}

impl WaitMode {
    /// The mode's name in the heading and in `--json`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Polling => "poll",
            Self::Sleeping => "sleep",
            Self::Unattended => "unattended",
        }
    }
}

#[test]
fn a_request_has_no_more_sizes_or_segments_than_flags_can_give() {
    let valid = crate::options::arguments::tests::parameters("-t tag_bw -s 0");
    for (sizes, segments) in [(MAX_SIZES + 1, 0), (1, MAX_SEGMENTS + 1)] {
        let long =
            Parameters { sizes: vec![0; sizes], segments: vec![0; segments], ..valid.clone() };
        assert!(long.validate().unwrap_err().message().contains("above the limits"));
    }
}
