//! What a pending operation is waiting for.
#![forbid(unsafe_code)]

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// An operation that has not ended, from [`Worker::pending`](crate::Worker::pending). It prints as
/// one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pending {
    /// What it is, such as `send of 8 bytes with tag 0x7`.
    pub operation: String,
    /// What must happen next.
    pub awaits: Awaited,
    /// The peer's host and process. A receive that has matched nothing has none.
    pub peer: Option<String>,
    /// The [id](crate::Endpoint::id) of its endpoint.
    pub endpoint: Option<u64>,
    /// The transport and the device, such as `tcp/eth0`, once the connection is up.
    pub lane: Option<String>,
    /// The time since it was posted, to 20 ms. For a tagged receive it may count from up to 64
    /// progresses later, or from the worker's next sleep.
    pub age: Duration,
}

/// What keeps an operation from going on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Awaited {
    /// The connection is not up yet.
    Connection,
    /// No message that it accepts has come.
    Message,
    /// The peer has posted no receive for it, or does not progress.
    Receive,
    /// The peer is to send its data, or more of it.
    Data,
    /// The peer is to answer a get, an atomic operation or a flush.
    Reply,
    /// The lane is full, because the peer does not take what is in it.
    Room,
    /// The peer has asked for a pause.
    Resumption,
    /// Operations that were posted before it are still pending.
    Turn,
    /// The transport has not yet reported it complete.
    Transport,
    /// The program has taken the message, and has yet to receive it.
    Program,
    /// Its connection has ended, but a stopped sender may still write to its buffer.
    StoppedSender,
    /// It only watches for something that may never happen.
    Event,
}

impl Display for Awaited {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Connection => "the connection to come up",
            Self::Message => "a message that matches",
            Self::Receive => "the peer to receive it",
            Self::Data => "the peer to send data",
            Self::Reply => "the peer to progress and reply",
            Self::Room => "the peer to progress and make room",
            Self::Resumption => "the peer to get below its UCX_MAX_UNEXPECTED",
            Self::Turn => "earlier operations",
            Self::Transport => "the transport to complete it",
            Self::Program => "this program to receive it",
            Self::StoppedSender => "a stopped sender to finish a copy",
            Self::Event => "that to happen",
        })
    }
}

impl Display for Pending {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { operation, awaits, age, .. } = self;
        write!(f, "{operation}, {:.1} s old, waits for {awaits}", age.as_secs_f64())?;
        if let (Some(endpoint), Some(peer)) = (self.endpoint, &self.peer) {
            let lane = self.lane.as_ref().map(|lane| format!(" on {lane}")).unwrap_or_default();
            write!(f, " (endpoint {endpoint} to {peer}{lane})")?;
        }
        Ok(())
    }
}
