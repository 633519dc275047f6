//! One round of progress: mail, each interface's events, arriving bodies, and the queues.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smallvec::SmallVec;
use uct::{EndpointId, Event};

use super::connection::State;
use super::{ConnectionId, Delivery, Engine, Upcall};
use crate::Features;

/// How long a worker without [`Features::WAKEUP`] sleeps, since a wake-up may then be lost.
const NAP: Duration = Duration::from_millis(5);

/// Where a round has got to. It stops at each active message, so that the handler can run.
#[derive(Default)]
pub(super) struct Round {
    /// While this is set, payloads are on loan from a transport, and no lane may close.
    pub is_running: bool,
    pub must_prune: bool,
    /// The next of the polled ports.
    next_port: usize,
    /// The port whose events are being handled, and the next of them.
    port: usize,
    next_event: usize,
    /// The next of the lanes that are reading a body.
    pub next_body: usize,
    /// The things that have happened.
    pub count: usize,
    /// A reassembled active message, for as long as its handler runs.
    pub message: Vec<u8>,
}

impl Engine {
    /// Whether a handler or a callback is running.
    #[inline]
    pub(crate) fn is_progressing(&self) -> bool {
        self.round.is_running
    }

    #[inline(always)]
    pub(crate) fn begin_round(&mut self) {
        let round = &mut self.round;
        (round.is_running, round.next_port, round.next_body, round.count) = (true, 0, 0, 0);
        if self.round.must_prune
            || self.control.as_ref().is_some_and(|control| control.mailbox.has_mail())
        {
            self.catch_up();
        }
    }

    #[cold]
    fn catch_up(&mut self) {
        self.round.count += self.read_mail();
        self.round.must_prune = false;
        self.polled.retain(|&port| self.ports[port].listeners > 0);
    }

    /// Goes on with the round, up to its next active message.
    #[inline(always)]
    pub(crate) fn next_delivery(&mut self) -> Option<Delivery> {
        loop {
            while let Some((EndpointId(id), event)) =
                // SAFETY: Until the round ends no lane closes, and the port is not polled again.
                unsafe { self.events.get(self.round.next_event) }
            {
                self.round.next_event += 1;
                if let Some(delivery) = self.on_event(id, event) {
                    return Some(delivery);
                }
            }
            let Some(&port) = self.polled.get(self.round.next_port) else { break };
            self.round.next_port += 1;
            (self.round.port, self.round.next_event) = (port, 0);
            if let Err(error) = self.ports[port].interface.progress(&mut self.events) {
                self.on_port_error(port, &error);
            }
            self.round.count += self.events.len();
        }
        if self.reading.is_empty() { None } else { self.read_bodies() }
    }

    /// Sends what the events have called for, and returns how much has happened in the round.
    /// Callbacks are still to run, with [`Self::next_upcall`].
    #[inline(always)]
    pub(crate) fn end_round(&mut self) -> usize {
        if !self.scheduled.is_empty() {
            self.round.count += self.dispatch_scheduled();
        }
        self.round.count + self.doomed.len() + self.upcalls.len()
    }

    /// No payload is on loan any more, so this is also where doomed connections end.
    #[inline(always)]
    pub(crate) fn next_upcall(&mut self) -> Option<Upcall> {
        if !self.doomed.is_empty() {
            self.reap();
        }
        self.upcalls.pop_front()
    }

    #[inline(always)]
    pub(crate) fn leave_round(&mut self) {
        self.round.is_running = false;
        if self.is_shut_down {
            self.settle();
        }
    }

    #[inline(always)]
    fn on_event(&mut self, id: ConnectionId, event: Event<'_>) -> Option<Delivery> {
        if !self.doomed.is_empty() && matches!(self.connections[id].state, State::Doomed(_)) {
            return None;
        }
        match event {
            Event::Message(message) => return self.on_message(id, message),
            Event::Completed(count) => self.on_completed(id, self.current_lane(id), count),
            Event::Failed(error) => self.on_lane_failed(id, self.current_lane(id), &error),
            _ => {}
        }
        None
    }

    /// The connection's lane on the port whose events are being handled.
    pub(super) fn current_lane(&self, id: ConnectionId) -> usize {
        let mut lanes = self.connections[id].lanes.iter();
        lanes.position(|lane| lane.port == self.round.port).expect("an event has a lane")
    }

    /// Sleeps until there may be work, or `limit` has passed. The last round must have found none.
    pub(crate) fn sleep(&mut self, mut limit: Duration) {
        let is_idle = self.upcalls.is_empty() && self.dispatch_scheduled() == 0;
        let mut ports = self.polled.iter();
        if !is_idle || !ports.all(|&port| self.ports[port].interface.arm() == Ok(true)) {
            return;
        }
        if !self.features.contains(Features::WAKEUP) {
            limit = limit.min(NAP);
        }
        let interfaces =
            self.polled.iter().filter_map(|&port| self.ports[port].interface.descriptor());
        let descriptors =
            interfaces.chain(self.control.as_ref().map(|control| control.mailbox.as_fd()));
        let mut descriptors: SmallVec<[_; 8]> = descriptors
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
            .collect();
        // Whatever ends the sleep, the caller looks again.
        let _ = poll(&mut descriptors, Timespec::try_from(limit).ok().as_ref());
    }
}
