//! Stands in for the wake-up socket under loom, which must see a thread sleep and wake.
#![cfg_attr(not(test), allow(dead_code))]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use ucs::event::Signal;
use ucs::fork::Fd;
use uct::Result;

thread_local! {
    // Loom runs all of a test's threads on one real thread.
    static SIGNALS: RefCell<BTreeMap<u64, Weak<Signal>>> = RefCell::default();
}

#[derive(Debug)]
pub(crate) struct WakeupSocket(pub Arc<Signal>);

impl WakeupSocket {
    pub(crate) fn bind(name: u64) -> Result<Self> {
        let signal = Arc::new(Signal::new()?);
        SIGNALS.with_borrow_mut(|all| {
            all.retain(|_, signal| signal.strong_count() > 0);
            all.insert(name, Arc::downgrade(&signal));
        });
        Ok(Self(signal))
    }

    pub(crate) fn is_within_reach(_name: u64) -> Result<bool> {
        Ok(true)
    }

    pub(crate) fn wake(&self, name: u64) {
        let signal = SIGNALS.with_borrow(|all| all.get(&name).and_then(Weak::upgrade));
        signal.into_iter().for_each(|signal| signal.raise());
    }

    pub(crate) fn clear(&self) {
        self.0.clear();
    }
}

impl From<Fd> for WakeupSocket {
    fn from(_socket: Fd) -> Self {
        unreachable!("under loom every socket is within reach")
    }
}

impl AsFd for WakeupSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
