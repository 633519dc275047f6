//! The error of every layer: a status for programs and a message for people.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::{fs, io};

use rustix::process::{Resource, getrlimit};

/// The result of anything in the library that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Makes an [`Error`] from the name of a [`Status`] and a format string.
///
/// ```
/// let size = 3;
/// let error = ucs::error!(InvalidParam, "an atomic has 4 or 8 bytes, not {size}");
/// assert_eq!(error.status(), ucs::Status::InvalidParam);
/// assert_eq!(error.to_string(), "an atomic has 4 or 8 bytes, not 3");
/// ```
#[macro_export]
macro_rules! error {
    ($status:ident, $($message:tt)+) => {
        $crate::Error::new($crate::Status::$status, ::std::format!($($message)+))
    };
}

/// A failure. It is one pointer wide, so that results stay small, and cheap to clone, so that one
/// failure can end many operations.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<(Status, String)>);

impl Error {
    /// Makes an error. The message should say what failed, with which value, and what to do.
    #[cold]
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self(Arc::new((status, message.into())))
    }

    /// Describes a failed system call as "cannot `what`: `error`", and names the limit that was
    /// reached, if any.
    #[cold]
    pub fn os(what: impl Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let message = match error.raw_os_error().and_then(limit_behind) {
            Some(limit) => format!("cannot {what}: {error}; {limit}"),
            None => format!("cannot {what}: {error}"),
        };
        Self::new(status_of(&error), message)
    }

    /// Describes a failed allocation, as [`Self::os`] does.
    #[cold]
    pub fn out_of_memory(bytes: usize) -> Self {
        Self::os(format_args!("allocate {bytes} bytes"), rustix::io::Errno::NOMEM)
    }

    /// The kind of failure.
    pub fn status(&self) -> Status {
        self.0.0
    }

    /// The text that [`Display`] prints.
    pub fn message(&self) -> &str {
        &self.0.1
    }

    /// Returns a copy of the error with "`context`: " in front of its message.
    #[cold]
    #[must_use]
    pub fn context(&self, context: impl Display) -> Self {
        Self::new(self.status(), format!("{context}: {self}"))
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {self}", self.status())
    }
}

impl std::error::Error for Error {}

/// Says what a failed system call was for.
///
/// ```
/// use ucs::OsContext;
///
/// let error = std::fs::read("/no/such/file").or_cannot("read the key").unwrap_err();
/// assert!(error.message().starts_with("cannot read the key: No such file"));
/// ```
pub trait OsContext<T> {
    /// Converts the error with [`Error::os`].
    fn or_cannot(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> OsContext<T> for Result<T, E> {
    #[inline]
    fn or_cannot(self, what: impl Display) -> Result<T> {
        self.map_err(|error| Error::os(what, error))
    }
}

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        /// The kind of a failure. The codes are those of UCX's `ucs_status_t`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(i32)]
        #[non_exhaustive]
        pub enum Status {
            $(#[doc = concat!("Shown as \"", $text, "\".")] $name = $code,)*
        }

        impl Status {
            /// The status with this code, or [`Status::Io`] if there is none.
            pub const fn from_code(code: i32) -> Self {
                match code {
                    $($code => Self::$name,)*
                    _ => Self::Io,
                }
            }
        }

        impl Display for Status {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    $(Self::$name => $text,)*
                })
            }
        }
    };
}

statuses! {
    NoResource = -2, "no room now";
    Io = -3, "input or output failed";
    NoMemory = -4, "out of memory";
    InvalidParam = -5, "invalid parameter";
    Unreachable = -6, "peer unreachable";
    InvalidAddress = -7, "invalid address";
    Truncated = -9, "message truncated";
    NoDevice = -14, "no such device";
    Busy = -15, "busy";
    Cancelled = -16, "cancelled";
    OutOfRange = -19, "out of range";
    TimedOut = -20, "timed out";
    ExceedsLimit = -21, "limit exceeded";
    Unsupported = -22, "not supported";
    Rejected = -23, "rejected by the peer";
    NotConnected = -24, "not connected";
    ConnectionReset = -25, "connection reset";
    EndpointTimeout = -80, "peer stopped answering";
}

impl Status {
    /// The negative number that stands for this status in C and on the wire.
    pub const fn code(self) -> i32 {
        self as i32
    }
}

fn status_of(error: &io::Error) -> Status {
    use io::ErrorKind as Kind;

    // The standard library has no stable kind for these.
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => return Status::ExceedsLimit,
        Some(libc::ENOBUFS) => return Status::NoMemory,
        Some(libc::ENODEV | libc::ENXIO) => return Status::NoDevice,
        Some(libc::EFAULT) => return Status::InvalidAddress,
        Some(libc::ECANCELED) => return Status::Cancelled,
        Some(libc::EAFNOSUPPORT | libc::EPROTONOSUPPORT) => return Status::Unsupported,
        _ => {}
    }
    match error.kind() {
        Kind::WouldBlock => Status::NoResource,
        Kind::OutOfMemory => Status::NoMemory,
        Kind::InvalidInput => Status::InvalidParam,
        Kind::ConnectionRefused
        | Kind::HostUnreachable
        | Kind::NetworkUnreachable
        | Kind::NetworkDown => Status::Unreachable,
        Kind::AddrNotAvailable => Status::InvalidAddress,
        Kind::AddrInUse | Kind::ResourceBusy => Status::Busy,
        Kind::TimedOut => Status::TimedOut,
        Kind::StorageFull | Kind::QuotaExceeded | Kind::FileTooLarge => Status::ExceedsLimit,
        Kind::Unsupported => Status::Unsupported,
        Kind::NotConnected => Status::NotConnected,
        Kind::ConnectionReset
        | Kind::ConnectionAborted
        | Kind::BrokenPipe
        | Kind::UnexpectedEof => Status::ConnectionReset,
        _ => Status::Io,
    }
}

fn limit_behind(errno: i32) -> Option<String> {
    let process_limit = |resource, what: &str, flag: &str| {
        let limit = getrlimit(resource).current?;
        Some(format!("this process is limited to {limit} {what} (ulimit {flag})"))
    };
    let system_limit = |name: &str| {
        // Reading takes a descriptor, and there may be none to spare.
        match fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))) {
            Ok(value) => format!("{name} = {}", value.trim()),
            Err(_) => name.to_owned(),
        }
    };
    match errno {
        libc::EMFILE => process_limit(Resource::Nofile, "open files", "-n"),
        libc::EFBIG => process_limit(Resource::Fsize, "bytes in a file", "-f"),
        libc::ENFILE => Some(format!("the system's limit is {}", system_limit("fs.file-max"))),
        libc::ETOOMANYREFS => process_limit(Resource::Nofile, "descriptors in transit", "-n"),
        libc::ENOMEM => process_limit(Resource::As, "bytes of address space", "-v").or_else(|| {
            let limit = system_limit("vm.max_map_count");
            Some(format!("check free memory and the limit on mappings, {limit}"))
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_result_is_one_pointer_wide() {
        assert_eq!(size_of::<Result<()>>(), size_of::<usize>());
    }

    #[test]
    fn codes_read_back_and_unknown_ones_are_io() {
        let known = (-100..=1).filter(|&code| Status::from_code(code).code() == code);
        assert_eq!(known.count(), 18);
        assert_eq!(Status::from_code(-80), Status::EndpointTimeout);
        assert_eq!(Status::from_code(0), Status::Io);
    }

    #[test]
    fn context_keeps_the_status() {
        let error = error!(Rejected, "wrong token").context("peer 7");
        assert_eq!((error.status(), error.message()), (Status::Rejected, "peer 7: wrong token"));
    }

    #[test]
    fn the_status_follows_errno() {
        for (errno, status) in [
            (Errno::PIPE, Status::ConnectionReset),
            (Errno::CONNREFUSED, Status::Unreachable),
            (Errno::ADDRINUSE, Status::Busy),
            (Errno::NOMEM, Status::NoMemory),
            (Errno::NOSYS, Status::Unsupported),
            (Errno::PERM, Status::Io),
        ] {
            assert_eq!(Error::os("do it", errno).status(), status, "{errno}");
        }
    }

    #[test]
    fn a_limit_is_named_with_its_value() {
        let limit = getrlimit(Resource::Nofile).current.unwrap();
        let error = Error::os("accept", Errno::MFILE);
        assert_eq!(error.status(), Status::ExceedsLimit);
        assert!(error.message().ends_with(&format!("{limit} open files (ulimit -n)")), "{error}");
    }
}
