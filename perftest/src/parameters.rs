//! What the client asks the server to run, and the limits that both sides hold it to.

use std::{fmt, fs};

use serde::{Deserialize, Serialize};
use ucs::{Result, error};

use crate::catalog::{Operation, Pattern, Test};
use crate::payload::Geometry;

const MAX_WINDOW: u64 = 1 << 16;
const MAX_HEADER: usize = 1 << 16;

/// Everything about a run that the two sides must agree on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Parameters {
    pub test: Test,
    pub size: usize,
    /// The most operations that may be incomplete at once.
    pub window: u64,
    /// How far a transport's active messages may run ahead of their receiver.
    pub flow_window: u64,
    pub header: usize,
    pub layout: Option<Layout>,
    pub transport: Option<String>,
    pub device: Option<String>,
    pub wildcard: bool,
    pub copy_out: bool,
    pub checked: bool,
    /// For the client and for the server, the number of a message to send with one wrong byte.
    pub corrupt: [Option<u64>; 2],
}

/// How a transport is given the bytes of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Layout {
    Short,
    Packed,
    Gathered,
}

/// One of a benchmark's two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// Starts the traffic, and times it.
    Client,
    Server,
}

impl Parameters {
    /// Refuses what cannot run on this host, since a server's parameters came from the wire.
    /// Returns the shape of each of the two buffers.
    pub(crate) fn validate(&self) -> Result<Geometry> {
        let Self { test, size, window, header, .. } = *self;
        if !(1..=MAX_WINDOW).contains(&window) {
            return Err(error!(InvalidParam, "-O {window} is not from 1 to {MAX_WINDOW}"));
        }
        if self.flow_window == 0 {
            return Err(error!(InvalidParam, "-W 0 lets no message through; give at least 1"));
        }
        if header > MAX_HEADER {
            return Err(error!(InvalidParam, "-H {header} is above the limit of {MAX_HEADER}"));
        }
        if size == 0 && (test.operation, test.pattern) == (Operation::Put, Pattern::PingPong) {
            let name = test.name;
            return Err(error!(InvalidParam, "{name} waits on a last byte; give -s 1 or more"));
        }
        // Both sides may be on this host.
        let limit = memory() / 2;
        let geometry = Geometry::new(size, self.checked.then_some(window));
        geometry.filter(|geometry| geometry.length() as u64 <= limit / 2).ok_or_else(|| {
            let slots =
                if self.checked { format!(" for each of -O {window}") } else { String::new() };
            error!(
                ExceedsLimit,
                "two buffers of -s {size} bytes{slots} are above the limit of {limit} bytes, half \
                 of this host's memory"
            )
        })
    }
}

/// The host's memory, or the container's if that is less.
fn memory() -> u64 {
    let system = rustix::system::sysinfo();
    let container = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    let container = container.and_then(|text| text.trim().parse().ok()).unwrap_or(u64::MAX);
    container.min(system.totalram as u64 * u64::from(system.mem_unit))
}

impl Layout {
    /// Cheapest first, for the sizes that they can carry.
    pub(crate) const ALL: [Self; 3] = [Self::Short, Self::Packed, Self::Gathered];
}

/// UCX's names, as `-D` takes them.
impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Short => "short",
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
