//! Stands in for the kernel's `eventfd` under loom, which must see a thread sleep and wake.

use std::os::fd::{AsFd, BorrowedFd};

use loom::sync::{Condvar, Mutex};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::fork::Fd;
use crate::{OsContext, Result};

/// A flag that can be waited for. Its descriptor cannot be polled.
#[derive(Debug)]
pub struct Signal(Fd, Flag);

#[derive(Debug, Default)]
struct Flag {
    is_raised: Mutex<bool>,
    sleepers: Condvar,
}

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> Result<Self> {
        let name = memfd_create("signal", MemfdFlags::CLOEXEC).or_cannot("name a signal")?;
        Ok(Self(name.into(), Flag::default()))
    }

    /// Raises the signal.
    pub fn raise(&self) {
        *self.1.is_raised.lock().unwrap() = true;
        self.1.sleepers.notify_all();
    }

    /// Lowers the signal, and says whether it was raised.
    pub fn clear(&self) -> bool {
        std::mem::take(&mut self.1.is_raised.lock().unwrap())
    }

    /// Sleeps until the signal is raised. If it never is, loom reports a deadlock.
    pub fn wait(&self) {
        let mut is_raised = self.1.is_raised.lock().unwrap();
        while !*is_raised {
            is_raised = self.1.sleepers.wait(is_raised).unwrap();
        }
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
