//! The library's errors as the exceptions of `ucx_rs.errors`.
#![forbid(unsafe_code)]

use pyo3::prelude::*;

pub type Result<T> = std::result::Result<T, Error>;

/// The name of an exception's class, and its message. It needs no GIL.
#[derive(Clone)]
pub struct Error(&'static str, String);

impl Error {
    pub fn invalid(message: impl ToString) -> Self {
        Self("InvalidArgumentError", message.to_string())
    }
}

impl From<Error> for PyErr {
    fn from(Error(class, message): Error) -> Self {
        Python::attach(|py| {
            let exception = py.import("ucx_rs.errors")?.call_method1(class, (message,))?;
            Ok(Self::from_value(exception))
        })
        .unwrap_or_else(|error| error)
    }
}

impl From<ucp::Error> for Error {
    fn from(error: ucp::Error) -> Self {
        use ucp::Error::*;
        let class = match error {
            Cancelled => "CancelledError",
            DeadlinePassed | CloseTimedOut => "TimedOutError",
            Truncated { .. } => "TruncatedError",
            OutOfRange { .. } | AccessDenied | Revoked => "AccessError",
            Unreachable(_) => "UnreachableError",
            Rejected(_) => "RejectedError",
            ConnectionLost(_) | PeerMisbehaved(_) => "ConnectionLostError",
            Closed => "ClosedError",
            Forked => "ForkedError",
            BadAddress(_) => "InvalidArgumentError",
            _ if error.status() == ucp::Status::InvalidParam => "InvalidArgumentError",
            _ => "Error",
        };
        Self(class, error.to_string())
    }
}

impl From<ucp::call::Error> for Error {
    fn from(error: ucp::call::Error) -> Self {
        match error {
            ucp::call::Error::Transport(error) => error.into(),
            _ => Self("RemoteError", error.to_string()),
        }
    }
}

impl From<ucp_tensor::Error> for Error {
    fn from(error: ucp_tensor::Error) -> Self {
        use ucp_tensor::Error::*;
        let class = match error {
            Ucp(error) => return error.into(),
            Cancelled | Aborted { .. } => "CancelledError",
            Offered { .. } | Refused(_) => "RemoteError",
            Duplicate { .. } | NameTooLong { .. } | RankTooHigh { .. } | TooLarge { .. } => {
                "InvalidArgumentError"
            }
            PeerMisbehaved(_) | Disconnected => "ConnectionLostError",
            Closed => "ClosedError",
            _ => "Error",
        };
        Self(class, error.to_string())
    }
}

impl<B> From<ucp::Failure<B>> for Error {
    fn from(failure: ucp::Failure<B>) -> Self {
        failure.error.into()
    }
}

impl From<ucs::Error> for Error {
    fn from(error: ucs::Error) -> Self {
        ucp::Error::from(error).into()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self("Error", format!("cannot start a background thread: {error}"))
    }
}
