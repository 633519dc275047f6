//! What can go wrong.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use ucs::Status;

use crate::Features;

/// The result of a call or an operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed.
///
/// [`Unreachable`](Self::Unreachable), [`Rejected`](Self::Rejected),
/// [`ConnectionLost`](Self::ConnectionLost) and [`PeerMisbehaved`](Self::PeerMisbehaved) end an
/// endpoint, and [`CallbackPanicked`](Self::CallbackPanicked) may. After the others it is still
/// usable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// It was cancelled, or its endpoint was aborted, or its worker dropped.
    #[error("the operation was cancelled")]
    Cancelled,
    /// A blocking call reached its deadline.
    #[error("the deadline passed before the operation could complete")]
    DeadlinePassed,
    /// A blocking send or put had begun when its deadline passed. It goes on from a copy, so it must not
    /// be repeated, and a flush tells how it ends.
    #[error("the deadline passed after the send had begun, so it goes on")]
    StillSending,
    /// A close took longer than `UCX_CLOSE_TIMEOUT`, and was forced.
    #[error("the peer did not take the remaining data within UCX_CLOSE_TIMEOUT")]
    CloseTimedOut,
    /// The buffer holds the start of the message, and the rest is gone. An active message's tag is
    /// zero.
    #[error("a message of {length} bytes was cut short to fit a buffer of {capacity}")]
    Truncated { tag: u64, length: usize, capacity: usize },
    /// A `try_*` call cannot move this much.
    #[error("{length} bytes cannot be copied at once; use the request or the blocking form")]
    TooLargeToTry { length: usize },
    /// An active message's header is too long.
    #[error("a header of {length} bytes is above the limit of {limit}")]
    HeaderTooLong { length: usize, limit: usize },
    /// The context was not built with a feature that the call needs.
    #[error("the context was built without {0:?}")]
    FeatureMissing(Features),
    /// An access leaves its region.
    #[error("{length} bytes at offset {offset} leave a region of {size} bytes")]
    OutOfRange { offset: u64, length: usize, size: u64 },
    /// An atomic word is not aligned.
    #[error("the {width}-byte word at offset {offset} is not aligned")]
    Misaligned { offset: u64, width: usize },
    /// The region's permissions forbid the access.
    #[error("the region's owner does not permit this access")]
    AccessDenied,
    /// The region no longer exists.
    #[error("the region's owner has released it")]
    Revoked,
    /// The bytes are not a worker's address.
    #[error("bad worker address: {0}")]
    BadAddress(Arc<str>),
    /// The bytes are not a key, or the key is not for this endpoint.
    #[error("bad remote key: {0}")]
    BadKey(Arc<str>),
    /// No connection could be made.
    #[error("cannot reach {0}")]
    Unreachable(Arc<str>),
    /// The server's program did not accept the connection.
    #[error("rejected by {0}")]
    Rejected(Arc<str>),
    /// The peer died, closed by force, or can no longer be reached.
    #[error("lost the connection to {0}")]
    ConnectionLost(Arc<str>),
    /// The peer sent something that the protocol forbids.
    #[error("protocol violation by {0}")]
    PeerMisbehaved(Arc<str>),
    /// The endpoint or its worker has been closed.
    #[error("the endpoint or its worker is closed")]
    Closed,
    /// A call that must progress was made from a handler, or any call from a pack callback.
    #[error("this call cannot be made while the worker is running a handler or callback")]
    Reentered,
    /// A [`Pack`](crate::Pack) or [`Unpack`](crate::Unpack) panicked.
    #[error("a callback that packs or unpacks the data panicked")]
    CallbackPanicked,
    /// A [parked](crate::mode::Parked) handle was used with a worker other than its own.
    #[error("the parked handle belongs to another worker")]
    WrongWorker,
    /// A worker was given a second driver.
    #[error("the worker has a driver already")]
    AlreadyDriven,
    /// The handle was inherited through `fork`.
    #[error("this handle belongs to the parent process; make a new context after fork")]
    Forked,
    /// A bad setting, a missing transport, or a failure of the operating system.
    #[error(transparent)]
    System(#[from] ucs::Error),
}

impl Error {
    /// The nearest of UCX's status codes.
    pub fn status(&self) -> Status {
        match self {
            Self::Cancelled => Status::Cancelled,
            Self::DeadlinePassed | Self::StillSending | Self::CloseTimedOut => Status::TimedOut,
            Self::Truncated { .. } => Status::Truncated,
            Self::TooLargeToTry { .. } | Self::HeaderTooLong { .. } => Status::ExceedsLimit,
            Self::OutOfRange { .. } => Status::OutOfRange,
            Self::AccessDenied | Self::Rejected(_) => Status::Rejected,
            Self::Revoked | Self::BadAddress(_) => Status::InvalidAddress,
            Self::FeatureMissing(_)
            | Self::Misaligned { .. }
            | Self::BadKey(_)
            | Self::WrongWorker
            | Self::Forked => Status::InvalidParam,
            Self::Unreachable(_) => Status::Unreachable,
            Self::ConnectionLost(_) | Self::PeerMisbehaved(_) => Status::ConnectionReset,
            Self::Closed => Status::NotConnected,
            Self::Reentered | Self::AlreadyDriven => Status::Busy,
            Self::CallbackPanicked => Status::Io,
            Self::System(error) => error.status(),
        }
    }

    /// The error for an access that a transport, or the region's owner, has refused.
    #[cold]
    pub(crate) fn from_access(error: ucs::Error) -> Self {
        match error.status() {
            Status::InvalidAddress => Self::Revoked,
            Status::Rejected => Self::AccessDenied,
            _ => Self::System(error),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.status() {
            Status::TimedOut => ErrorKind::TimedOut,
            Status::ConnectionReset => ErrorKind::ConnectionReset,
            Status::Unreachable => ErrorKind::HostUnreachable,
            Status::NotConnected => ErrorKind::NotConnected,
            Status::InvalidParam => ErrorKind::InvalidInput,
            _ if matches!(error, Error::Rejected(_)) => ErrorKind::ConnectionRefused,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
