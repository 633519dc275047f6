//! Stands in for the kernel's `eventfd` under loom, which must see a thread sleep and wake.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use loom::sync::{Condvar, Mutex};
use rustix::fs::{MemfdFlags, fstat, memfd_create};

use crate::fork::Fd;
use crate::{OsContext, Result};

thread_local! {
    /// The flags by descriptor inode. Loom runs all of a test's threads on one real thread.
    static FLAGS: RefCell<BTreeMap<u64, Weak<Flag>>> = RefCell::default();
}

/// A flag that can be waited for. Its descriptor only names it, and cannot be polled.
#[derive(Debug)]
pub struct Signal(Fd, Arc<Flag>);

#[derive(Debug, Default)]
struct Flag {
    is_raised: Mutex<bool>,
    sleepers: Condvar,
}

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> Result<Self> {
        let name = memfd_create("signal", MemfdFlags::CLOEXEC).or_cannot("name a signal")?;
        Ok(Fd::from(name).into())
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

impl From<Fd> for Signal {
    fn from(fd: Fd) -> Self {
        let inode = fstat(&fd).unwrap().st_ino;
        FLAGS.with_borrow_mut(|flags| {
            flags.retain(|_, flag| flag.strong_count() > 0);
            let flag = flags.get(&inode).and_then(Weak::upgrade).unwrap_or_default();
            flags.insert(inode, Arc::downgrade(&flag));
            Self(fd, flag)
        })
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
