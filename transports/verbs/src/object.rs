//! Owning an object of the library's, and reading its two ways of reporting failure.

use std::ffi::c_int;
use std::fmt::Display;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::NonNull;

use rustix::process::{Resource, getrlimit};
use ucs::config::Size;
use ucs::fork::{Fd, Process};
use ucs::{Error, OsContext, Result};

pub(crate) struct Object<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    process: Process,
}

// SAFETY: Every verb is thread-safe.
unsafe impl<T> Send for Object<T> {}
// SAFETY: Every verb is thread-safe, and a shared owner gives out only the pointer.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes what a verb has just returned: an object, or null with the reason in `errno`.
    ///
    /// # Safety
    /// `destroy` must be the verb that destroys the object.
    pub(crate) unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { pointer, destroy, process: Process::current() })
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut T {
        self.pointer.as_ptr()
    }

    /// Returns the pointer, except in a forked child, which must not touch its parent's queues.
    #[inline]
    pub(crate) fn in_this_process(&self) -> Result<*mut T> {
        if self.process.is_current() { Ok(self.as_ptr()) } else { Err(inherited()) }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        // SAFETY: `destroy` is the object's destructor, and this is its only owner.
        if let Err(error) = check(unsafe { (self.destroy)(self.as_ptr()) }) {
            ucs::log_warn!("cannot destroy an {}: {error}", std::any::type_name::<T>());
        }
    }
}

#[cold]
fn inherited() -> Error {
    ucs::error!(NotConnected, "a forked child cannot use its parent's RDMA queues")
}

/// A descriptor that the library owns, which a forked child does not share while this exists.
pub(crate) struct LibraryFd(ManuallyDrop<Fd>);

impl LibraryFd {
    /// # Safety
    /// `raw` must stay open until this is dropped.
    pub(crate) unsafe fn new(raw: RawFd) -> Self {
        // SAFETY: The caller keeps `raw` open, and `drop` releases it without closing it.
        Self(ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(raw) }.into()))
    }

    /// Makes the descriptor non-blocking. The library's event descriptors start out blocking.
    pub(crate) fn nonblocking(self) -> Result<Self> {
        rustix::io::ioctl_fionbio(&self, true).or_cannot("make a descriptor non-blocking")?;
        Ok(self)
    }
}

impl AsFd for LibraryFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for LibraryFd {
    fn drop(&mut self) {
        // SAFETY: The field is not used again.
        let _ = unsafe { ManuallyDrop::take(&mut self.0) }.into_owned().into_raw_fd();
    }
}

/// Reads a verb's return value: zero, an error number, or -1 with the number in `errno`. Some
/// providers negate the number.
#[inline]
pub(crate) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Describes the failure of a verb that pins memory, for which the usual cause is the limit.
#[cold]
pub(crate) fn cannot_pin(what: impl Display, error: io::Error) -> Error {
    let may_be_the_limit = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    match getrlimit(Resource::Memlock).current.filter(|_| may_be_the_limit) {
        Some(limit) => ucs::error!(
            NoMemory,
            "cannot {what}: {error}; this process may lock {} of memory in all (ulimit -l)",
            Size(limit as usize)
        ),
        None => Error::os(what, error),
    }
}
