//! Preparing to sleep, and what to sleep on.
#![forbid(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smallvec::SmallVec;
use ucs::event::{EventSet, Interest};

use crate::engine::Engine;
use crate::engine::proto::tag;
use crate::{Features, Result};

/// The longest sleep of a worker without [`Features::WAKEUP`], whose wake-up may be lost.
const BOUNDED_SLEEP: Duration = Duration::from_millis(5);

/// The descriptors that turn readable, after [`arm`], when there is work.
fn descriptors(engine: &Engine) -> impl Iterator<Item = BorrowedFd<'_>> {
    engine.interfaces.descriptors().chain(engine.wireup.as_ref().map(|it| it.mailbox.as_fd()))
}

/// One descriptor that turns readable, after [`arm`], when there is work.
pub(crate) fn event_set(engine: &Engine) -> Result<EventSet> {
    let events = EventSet::new()?;
    descriptors(engine).try_for_each(|descriptor| events.add(descriptor, 0, Interest::READ))?;
    Ok(events)
}

/// How long a sleep may last if no descriptor turns readable, if there is a limit.
pub(crate) fn longest_sleep(engine: &Engine) -> Option<Duration> {
    (!engine.features.contains(Features::WAKEUP)).then_some(BOUNDED_SLEEP)
}

/// Prepares the transports for a sleep, and says whether it is safe to sleep.
pub(crate) fn arm(engine: &mut Engine) -> Result<bool> {
    // A transport signals new room only if it has refused a send since it last had some.
    if engine.is_progressing || engine.dispatch_scheduled() > 0 {
        return Ok(false);
    }
    tag::stamp(engine);
    engine.arm_gpu_copies()?;
    let is_idle = engine.upcalls.is_empty() && engine.connections.failed_count() == 0;
    Ok(is_idle && engine.send_budget >= 0 && engine.interfaces.arm()?)
}

/// Sleeps until there may be work, or `limit` has passed.
pub(crate) fn sleep(engine: &mut Engine, limit: Duration) {
    if arm(engine) != Ok(true) {
        return;
    }
    let limit = longest_sleep(engine).map_or(limit, |longest| longest.min(limit));
    let readable = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
    let mut descriptors: SmallVec<[_; 8]> = descriptors(engine).map(readable).collect();
    // Whatever ends the sleep, the caller checks again.
    let _ = poll(&mut descriptors, Timespec::try_from(limit).ok().as_ref());
}
