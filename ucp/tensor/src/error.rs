//! The errors of calls and transfers.

use std::sync::Arc;

use crate::{ElementType, MAX_NAME, MAX_RANK, MAX_REQUESTS};

/// The result of a call or a transfer.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a transfer failed. Only [`PeerMisbehaved`](Self::PeerMisbehaved),
/// [`Disconnected`](Self::Disconnected) and those [`Ucp`](Self::Ucp) errors that end an endpoint
/// concern more than one transfer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The program cancelled the transfer.
    #[error("the transfer was cancelled")]
    Cancelled,
    /// The transfer reached its [deadline](crate::Transfer::with_deadline).
    #[error("the deadline passed before the transfer could complete")]
    DeadlinePassed,
    /// This side or the producer has [aborted](crate::Exchange::abort_step) the transfer's step.
    #[error("step {step} was aborted")]
    Aborted { step: u64 },
    /// The producer [offered](crate::Exchange::offer_error) this in place of a tensor.
    #[error("the producer offered error {code}: {message:?}")]
    Offered { code: u32, message: Arc<str> },
    /// Another offer, or another request, has the same key.
    #[error("{name:?} of step {step} is pending already; give each transfer a key of its own")]
    Duplicate { step: u64, name: Arc<str> },
    /// The producer refused the request as invalid.
    #[error("the producer refused the request: {0:?}")]
    Refused(Arc<str>),
    /// A name is too long.
    #[error("a name of {length} bytes is above the limit of {MAX_NAME}")]
    NameTooLong { length: usize },
    /// A shape has too many dimensions.
    #[error("a shape of {rank} dimensions is above the limit of {MAX_RANK}")]
    RankTooHigh { rank: usize },
    /// The size of a shape does not fit into an `isize`.
    #[error("the size of shape {shape:?} overflows")]
    ShapeOverflows { shape: Vec<usize> },
    /// A shape disagrees with the data.
    #[error("shape {shape:?} of {element} takes {expected} bytes, but there are {found}")]
    WrongLength { element: ElementType, shape: Vec<usize>, expected: usize, found: usize },
    /// A tensor is too large.
    #[error("a tensor of {length} bytes is above max_tensor_bytes, which is {limit}")]
    TooLarge { length: usize, limit: usize },
    /// The pool cannot grow.
    #[error("no room for {length} bytes within max_pool_bytes, which is {limit}; {used} are used")]
    PoolExhausted { length: usize, used: usize, limit: usize },
    /// Too many requests to one peer are unanswered.
    #[error("{MAX_REQUESTS} requests to this producer are unanswered; wait for some")]
    TooManyRequests,
    /// The data is not what the producer sent.
    #[error("the data has checksum {found:#010x}, but the producer's had {expected:#010x}")]
    WrongChecksum { expected: u32, found: u32 },
    /// A view was asked for with another element type than the tensor's.
    #[error("the tensor holds {found}, not {expected}")]
    WrongType { expected: ElementType, found: ElementType },
    /// A view of a dead tensor was asked for.
    #[error("the tensor is dead, and has no value")]
    Dead,
    /// A view of a tensor on a GPU was asked for.
    #[error("the tensor is on a GPU; use its gpu_buffer")]
    OnGpu,
    /// The data is not a valid value of the requested type, or a value cannot be serialized.
    #[error("bad value: {0}")]
    BadValue(Arc<str>),
    /// The peer sent something that the protocol forbids. If that named no transfer, the peer has
    /// been disconnected.
    #[error("the peer broke the tensor protocol: {0}")]
    PeerMisbehaved(Arc<str>),
    /// The peer was [disconnected](crate::Exchange::disconnect), or is another exchange's.
    #[error("this exchange is not connected to the peer")]
    Disconnected,
    /// The exchange has been closed or dropped.
    #[error("the exchange is closed")]
    Closed,
    /// The peer is gone, or a call to `ucp` failed.
    #[error(transparent)]
    Ucp(#[from] ucp::Error),
}

impl Error {
    pub(crate) fn protocol(what: impl Into<Arc<str>>) -> Self {
        Self::PeerMisbehaved(what.into())
    }
}
