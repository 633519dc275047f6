//! The multiplexer's lock, and how the worker and the service thread share the queue pair.
//!
//! The service thread runs the timers. While the worker is polling and there is traffic, it runs
//! only at each tick. Otherwise it has the device wake it for each completion, and in turn wakes a
//! worker that sleeps, if the datagram was more than an ACK.

use std::mem;
use std::ops::ControlFlow;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use ucs::Result;
use ucs::event::Signal;
use uct::{EndpointId, Events};

use super::Mux;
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
    mux: Mux,
    worker: Worker,
}

/// What the worker has last been seen to do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Worker {
    /// The worker has progressed since the service thread last ran.
    Polling,
    Away,
    Asleep,
}

impl Shared {
    pub(crate) fn new(mux: Mux) -> Result<Self> {
        let guarded = Mutex::new(Guarded { mux, worker: Worker::Away });
        Ok(Self { guarded, worker: Signal::new()?, service: Signal::new()? })
    }

    /// Runs `action` under the lock, and then wakes whoever has work because of it.
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Mux) -> T) -> T {
        let mut guarded = self.guarded.lock();
        let result = action(&mut guarded.mux);
        self.release(guarded);
        result
    }

    /// Progresses for the worker. Messages are kept in `lent`, and `lend` adds each to `events`.
    pub(crate) fn progress(
        &self,
        events: &mut Events,
        lent: &mut Vec<Message>,
        lend: impl Fn(&mut Events, EndpointId, &Message),
    ) {
        let mut guarded = self.guarded.lock();
        guarded.worker = Worker::Polling;
        let (mux, mut now) = (&mut guarded.mux, None);
        mux.recycle(lent);
        mux.receive(&mut now);
        if mux.peers.count(List::Ready) + mux.peers.count(List::Sending) > 0 {
            let now = now.unwrap_or_else(Instant::now);
            mux.deliver(now, events, |events, id, message| {
                lend(events, id, lent.push_mut(message));
            });
            mux.transmit(now);
        }
        mux.peers.has_new_room = false;
        self.release(guarded);
    }

    /// Says whether the worker may sleep on its signal.
    pub(crate) fn arm(&self, lent: &mut Vec<Message>) -> bool {
        self.worker.clear();
        let mut guarded = self.guarded.lock();
        let mux = &mut guarded.mux;
        mux.recycle(lent);
        mux.arm_queue();
        let has_more = mux.receive(&mut None);
        mux.transmit(Instant::now());
        let may_sleep = !has_more && !mux.has_events();
        guarded.worker = if may_sleep { Worker::Asleep } else { Worker::Polling };
        self.release(guarded);
        may_sleep
    }

    /// Progresses for the service thread, and returns when to run next. It breaks if the queue pair
    /// is unusable, because a lost device's descriptors stay readable for ever.
    pub(crate) fn serve(&self) -> ControlFlow<(), Option<Instant>> {
        let mut guarded = self.guarded.lock();
        let is_polled = guarded.worker == Worker::Polling;
        if is_polled {
            guarded.worker = Worker::Away;
        }
        let mux = &mut guarded.mux;
        let worker_keeps_up = mem::take(&mut mux.has_traffic) && is_polled;
        if !worker_keeps_up {
            mux.arm_queue();
        }
        // Poll before running the timers, since the awaited ACKs may be in the queue.
        let now = Instant::now();
        let has_more = (0..SERVICE_BATCHES).all(|_| mux.receive(&mut None));
        mux.tick(now);
        mux.transmit(Instant::now());
        if worker_keeps_up {
            mux.peers.tick_by(now + TICK);
        }
        mux.peers.has_earlier_tick = false;
        let next = if has_more { Some(now) } else { mux.peers.next_tick };
        let flow = if mux.is_broken { ControlFlow::Break(()) } else { ControlFlow::Continue(next) };
        self.release(guarded);
        flow
    }

    fn release(&self, mut guarded: MutexGuard<'_, Guarded>) {
        let wakes_service = mem::take(&mut guarded.mux.peers.has_earlier_tick);
        let wakes_worker = guarded.worker == Worker::Asleep && guarded.mux.has_events();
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

impl Mux {
    fn has_events(&self) -> bool {
        self.peers.count(List::Ready) > 0 || self.peers.has_new_room
    }

    /// Makes the next completion wake the service thread. Earlier ones must then be polled.
    fn arm_queue(&mut self) {
        if !self.is_broken
            && let Err(error) = self.queue.arm()
        {
            self.set_fatal(error);
        }
    }
}
