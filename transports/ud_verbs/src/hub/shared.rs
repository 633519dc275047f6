//! The hub's lock, and how the worker and the service thread take turns at the queue.
//!
//! The service thread runs the timers. While the worker is polling and there is traffic, it only
//! looks in at each tick. Otherwise it has the device wake it for each completion, and in turn
//! wakes a worker that sleeps, if the datagram was more than a report.

use std::mem;
use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use ucs::Result;
use ucs::event::Signal;
use uct::{EndpointId, Events};

use super::Hub;
use super::peers::{List, TICK};
use crate::reliability::Message;

/// The batches of completions that the service thread takes before it lets other tasks run.
const SERVICE_BATCHES: usize = 64;

pub(crate) struct Shared {
    guarded: Mutex<Guarded>,
    /// Wakes the worker.
    pub worker: Signal,
    /// Wakes the service thread.
    pub service: Signal,
}

struct Guarded {
    hub: Hub,
    worker: Worker,
}

/// What the worker has last been seen to do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Worker {
    /// It has progressed since the service thread last looked.
    Polling,
    Away,
    Asleep,
}

impl Shared {
    pub(crate) fn new(hub: Hub) -> Result<Self> {
        let guarded = Mutex::new(Guarded { hub, worker: Worker::Away });
        Ok(Self { guarded, worker: Signal::new()?, service: Signal::new()? })
    }

    /// Runs `action` under the lock, and then wakes whoever has work because of it.
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Hub) -> T) -> T {
        let mut guarded = self.lock();
        let result = action(&mut guarded.hub);
        self.release(guarded);
        result
    }

    /// The worker's progress. `lend` is as for [`Hub::deliver`], and `lent` is where it keeps them.
    pub(crate) fn progress(
        &self,
        events: &mut Events,
        lent: &mut Vec<Message>,
        lend: impl Fn(&mut Events, EndpointId, &Message),
    ) {
        let mut guarded = self.lock();
        guarded.worker = Worker::Polling;
        let (hub, mut now) = (&mut guarded.hub, None);
        hub.recycle(lent);
        hub.receive(&mut now);
        if hub.peers.count(List::Ready) + hub.peers.count(List::Sending) > 0 {
            let now = now.unwrap_or_else(Instant::now);
            hub.deliver(now, events, |events, id, message| {
                lend(events, id, lent.push_mut(message));
            });
            hub.transmit(now);
        }
        hub.peers.has_new_room = false;
        self.release(guarded);
    }

    /// Says whether the worker may sleep on its signal.
    pub(crate) fn arm(&self, lent: &mut Vec<Message>) -> bool {
        self.worker.clear();
        let mut guarded = self.lock();
        let hub = &mut guarded.hub;
        hub.recycle(lent);
        hub.listen();
        let has_more = hub.receive(&mut None);
        hub.transmit(Instant::now());
        let may_sleep = !has_more && !hub.has_news();
        guarded.worker = if may_sleep { Worker::Asleep } else { Worker::Polling };
        self.release(guarded);
        may_sleep
    }

    /// The service thread's turn. Gives the time of its next, unless something wakes it sooner. It
    /// has no further one if the queue is beyond use: a lost device's descriptors never fall quiet.
    pub(crate) fn serve(&self) -> ControlFlow<(), Option<Instant>> {
        let mut guarded = self.lock();
        let is_polled = guarded.worker == Worker::Polling;
        if is_polled {
            guarded.worker = Worker::Away;
        }
        let hub = &mut guarded.hub;
        let is_attended = mem::take(&mut hub.has_traffic) && is_polled;
        if !is_attended {
            hub.listen();
        }
        // The timers come after the queue, in which the awaited reports may lie.
        let now = Instant::now();
        let has_more = (0..SERVICE_BATCHES).all(|_| hub.receive(&mut None));
        hub.tick(now);
        hub.transmit(Instant::now());
        if is_attended {
            hub.peers.tick_by(now + TICK);
        }
        hub.peers.has_earlier_tick = false;
        let next = if has_more { Some(now) } else { hub.peers.next_tick };
        let flow = if hub.is_broken { ControlFlow::Break(()) } else { ControlFlow::Continue(next) };
        self.release(guarded);
        flow
    }

    /// Only the host's `pack` may panic under the lock, and then nothing has been changed yet.
    fn lock(&self) -> MutexGuard<'_, Guarded> {
        self.guarded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn release(&self, mut guarded: MutexGuard<'_, Guarded>) {
        let wakes_service = mem::take(&mut guarded.hub.peers.has_earlier_tick);
        let wakes_worker = guarded.worker == Worker::Asleep && guarded.hub.has_news();
        if wakes_worker {
            guarded.worker = Worker::Away;
        }
        drop(guarded);
        if wakes_service {
            self.service.raise();
        }
        if wakes_worker {
            self.worker.raise();
        }
    }
}

impl Hub {
    fn has_news(&self) -> bool {
        self.peers.count(List::Ready) > 0 || self.peers.has_new_room
    }

    /// Has the next completion wake the service thread. Those before it must then be polled.
    fn listen(&mut self) {
        if !self.is_broken
            && let Err(error) = self.queue.arm()
        {
            self.break_down(error);
        }
    }
}
