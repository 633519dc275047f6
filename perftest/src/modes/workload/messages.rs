//! What the leader and its followers say.
//!
//! A run has four barriers. Each seat is `Ready` after `Prepare` and the cards, has `Drained` some
//! time after `Start`, and has `Halted` after `Halt`. It keeps its connections until the next
//! `Prepare` or the `End`, so that no peer takes their closing for a fault.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::distribution::Distribution;
use crate::base::host::Location;
use crate::control::peer_info::PeerInfo;
use crate::ops::traffic::FlowRoute;
use crate::options::plan::Text;

pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);

/// One thread of one pattern, in some process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct ThreadId {
    pub pattern: usize,
    pub thread: u32,
}

/// From the leader.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum LeaderMessage {
    Heartbeat,
    Prepare(Box<Assignment>),
    PeerInfo(ThreadId, usize, PeerInfo),
    Start,
    Halt,
    /// With the reason, if the plan has failed.
    End(Option<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Assignment {
    pub text: Text,
    pub point: usize,
    pub launched: Option<u32>,
    pub rank: u32,
    /// The ranks on the same host, in order.
    pub neighbours: Vec<u32>,
    /// Whether their threads outnumber their CPUs.
    pub is_oversubscribed: bool,
    pub checked: bool,
    pub traces: bool,
    pub corrupt: Option<u64>,
}

/// A follower's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Join {
    pub rank: u32,
    pub processes: Option<u32>,
    pub pid: u32,
    pub location: Location,
}

/// From a follower.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum FollowerMessage {
    Heartbeat,
    Failed(String),
    Status(ThreadId, ThreadStatus),
}

/// A track goes by the index of its flow times the length of the mix, plus that of its entry.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ThreadStatus {
    /// For the other end of a flow.
    PeerInfo(usize, PeerInfo),
    FlowRoute(usize, FlowRoute),
    Ready,
    /// What one track did in the slice that follows.
    Counters {
        subflow: usize,
        completed: u64,
        latencies: Distribution,
    },
    /// The end of a second of the measured time, or of less. What follows that time has none.
    Slice {
        seconds: f64,
    },
    TraceSpan(TraceSpan),
    Drained {
        unfinished: u64,
    },
    Halted,
}

/// The life of operations that were posted together, in nanoseconds since the start.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct TraceSpan {
    pub subflow: usize,
    pub first: u64,
    pub count: u64,
    pub due: u64,
    /// Before and after the post.
    pub post: [u64; 2],
    /// Before and after the poll that found the last of them complete.
    pub poll: Option<[u64; 2]>,
}
