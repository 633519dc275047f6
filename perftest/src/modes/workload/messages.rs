//! The messages between the leader and its followers.
//!
//! A run has four barriers. Each worker thread is `Ready` after `Prepare` and its peers'
//! `PeerInfo`, has `Drained` some time after `Start`, and has `Halted` after `Halt`. A thread keeps
//! its connections until the next `Prepare` or the `End`, so that no peer takes their closing for a
//! failure.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fabric::probe::{Answer, Order};
use crate::base::{Distribution, Location};
use crate::control::peer_info::PeerInfo;
use crate::ops::traffic::FlowRoute;
use crate::options::plan::Text;

pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct ThreadId {
    pub pattern: usize,
    pub thread: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum LeaderMessage {
    Heartbeat,
    Prepare(Box<Assignment>),
    PeerInfo(ThreadId, usize, PeerInfo),
    Start,
    Halt,
    /// The plan is over. The text is the reason, if it has failed.
    End(Option<String>),
    /// An order of the fabric check, with a number that the answer repeats.
    Fabric(u64, Order),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Assignment {
    pub text: Text,
    pub point: usize,
    pub launched: Option<u32>,
    pub rank: u32,
    /// The ranks on the same host, in order.
    pub neighbours: Vec<u32>,
    /// Whether the threads of those ranks outnumber their CPUs.
    pub is_oversubscribed: bool,
    pub checked: bool,
    pub traces: bool,
    pub corrupt: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Join {
    pub rank: u32,
    pub processes: Option<u32>,
    pub pid: u32,
    pub location: Location,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum FollowerMessage {
    Heartbeat,
    Failed(String),
    Status(ThreadId, ThreadStatus),
    Fabric(u64, Answer),
}

/// A worker thread's report. A subflow's index is its flow's index times the length of the mix,
/// plus its entry's index in the mix.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ThreadStatus {
    /// A flow's index, and what the leader must forward to that flow's other end.
    PeerInfo(usize, PeerInfo),
    FlowRoute(usize, FlowRoute),
    Ready,
    /// One subflow's counts in the slice that the next `Slice` ends.
    Counters {
        subflow: usize,
        completed: u64,
        latencies: Distribution,
    },
    /// Ends a slice of up to a second. A slice after the measured time has a length of zero.
    Slice {
        seconds: f64,
    },
    TraceSpan(TraceSpan),
    Drained {
        unfinished: u64,
    },
    Halted,
}

/// The times of operations that were posted together, in nanoseconds since the start.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct TraceSpan {
    pub subflow: usize,
    pub first: u64,
    pub count: u64,
    pub due: u64,
    /// The times before and after the post.
    pub post: [u64; 2],
    /// The times before and after the poll that found the last operation complete.
    pub poll: Option<[u64; 2]>,
}
