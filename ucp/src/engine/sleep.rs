//! Preparing to sleep, and what to sleep on.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smallvec::SmallVec;

use super::Engine;
use crate::{Features, Result};

/// How long a worker without [`Features::WAKEUP`] sleeps, since a wake-up may then be lost.
const NAP: Duration = Duration::from_millis(5);

impl Engine {
    /// What turns readable, after [`Self::arm`], when there is work.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let interfaces = self.ports.iter().filter_map(|port| port.interface.descriptor());
        interfaces.chain(self.control.as_ref().map(|control| control.mailbox.as_fd()))
    }

    /// Says whether it is safe to sleep. Every port is armed, since one that is no longer polled
    /// may have left its descriptor readable.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        // A transport tells of new room only if it has refused a send since it last had some.
        if self.is_progressing() || self.dispatch_scheduled() > 0 {
            return Ok(false);
        }
        let mut is_idle = self.upcalls.is_empty() && self.doomed.is_empty() && self.allowance >= 0;
        for port in &mut self.ports {
            is_idle = is_idle && port.interface.arm()?;
        }
        Ok(is_idle)
    }

    /// Sleeps until there may be work, or `limit` has passed.
    pub(crate) fn sleep(&mut self, mut limit: Duration) {
        if self.arm() != Ok(true) {
            return;
        }
        if !self.features.contains(Features::WAKEUP) {
            limit = limit.min(NAP);
        }
        let readable = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
        let mut descriptors: SmallVec<[_; 8]> = self.descriptors().map(readable).collect();
        // Whatever ends the sleep, the caller looks again.
        let _ = poll(&mut descriptors, Timespec::try_from(limit).ok().as_ref());
    }
}
