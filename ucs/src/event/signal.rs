//! Waking a sleeper in another thread.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::fork::Fd;
use crate::{OsContext, Result};

/// A flag that is readable while it is raised.
///
/// ```
/// let signal = ucs::event::Signal::new()?;
/// signal.raise();
/// signal.raise();
/// assert!(signal.clear());
/// assert!(!signal.clear());
/// # Ok::<(), ucs::Error>(())
/// ```
#[derive(Debug)]
pub struct Signal(Fd);

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self(eventfd(0, flags).or_cannot("create an event descriptor")?.into()))
    }

    /// Raises the signal. It never blocks.
    pub fn raise(&self) {
        // This fails only if the counter is full, and so raised, or in a forked child.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Lowers the signal, and says whether it was raised.
    pub fn clear(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]) == Ok(8)
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
