//! Preparing to sleep, and what to sleep on.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smallvec::SmallVec;
use ucs::event::{EventSet, Interest};

use super::Engine;
use crate::{Features, Result};

/// How long a worker without [`Features::WAKEUP`] sleeps, since a wake-up may then be lost.
const NAP: Duration = Duration::from_millis(5);

impl Engine {
    /// What turns readable, after [`Self::arm`], when there is work.
    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let interfaces =
            self.ports.iter().filter_map(|port| port.interface.0.as_ref()?.descriptor());
        interfaces.chain(self.control.as_ref().map(|control| control.mailbox.as_fd()))
    }

    /// The same, behind one descriptor.
    pub(crate) fn event_set(&self) -> Result<EventSet> {
        let events = EventSet::new()?;
        self.descriptors().try_for_each(|descriptor| events.add(descriptor, 0, Interest::READ))?;
        Ok(events)
    }

    /// How long a sleep may last with no sign from those, if there is a limit.
    pub(crate) fn longest_sleep(&self) -> Option<Duration> {
        (!self.features.contains(Features::WAKEUP)).then_some(NAP)
    }

    /// Says whether it is safe to sleep. Every port is armed, since one that is no longer polled
    /// may have left its descriptor readable.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        // A transport tells of new room only if it has refused a send since it last had some.
        if self.is_progressing() || self.dispatch_scheduled() > 0 {
            return Ok(false);
        }
        self.recent.date();
        let mut is_idle = self.upcalls.is_empty() && self.doomed.is_empty() && self.allowance >= 0;
        for (index, port) in self.ports.iter_mut().enumerate() {
            let (true, Some(interface)) = (is_idle, &mut port.interface.0) else { continue };
            is_idle = interface.arm()?;
            // What a closed lane left behind is cleared only by polling.
            match (port.listeners, self.polled.contains(&index)) {
                (0, false) if !is_idle => self.polled.push(index),
                (0, true) => self.round.must_prune |= is_idle,
                _ => {}
            }
        }
        Ok(is_idle)
    }

    /// Sleeps until there may be work, or `limit` has passed.
    pub(crate) fn sleep(&mut self, limit: Duration) {
        if self.arm() != Ok(true) {
            return;
        }
        let limit = self.longest_sleep().map_or(limit, |nap| nap.min(limit));
        let readable = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
        let mut descriptors: SmallVec<[_; 8]> = self.descriptors().map(readable).collect();
        // Whatever ends the sleep, the caller looks again.
        let _ = poll(&mut descriptors, Timespec::try_from(limit).ok().as_ref());
    }
}
