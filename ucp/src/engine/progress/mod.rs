//! One round of progress: mail, each interface's events, arriving bodies, and the queues.

use std::hint::cold_path;
use std::mem;
use std::ops::ControlFlow::{self, Break, Continue};

use uct::{EndpointId, Event};

use super::connection::{Lane, State};
use super::frame::Violation;
use super::ledger::Whole;
use super::receive::arrival;
use super::{ALLOWANCE, ConnectionId, Delivery, Engine, Upcall, frame};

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

    /// Polls until something turns up, and then begins a round and says so. With nothing to do,
    /// this is all that a progress costs.
    #[inline(always)]
    pub(crate) fn begin_round(&mut self) -> bool {
        if self.round.is_running {
            return false;
        }
        self.allowance = ALLOWANCE;
        self.recent.tick();
        let is_busy = (self.has_mail() || self.round.must_prune) && self.catch_up()
            || self.poll_ports(0)
            || self.has_chores();
        if is_busy {
            self.round.is_running = true;
        }
        is_busy
    }

    /// Begins a round that goes straight to its end, unless one is running.
    pub(crate) fn begin_empty_round(&mut self) -> bool {
        !mem::replace(&mut self.round.is_running, true)
    }

    /// Says whether there was mail, which begins a round.
    #[cold]
    fn catch_up(&mut self) -> bool {
        (self.round.count, self.round.next_port) = (self.read_mail(), 0);
        self.round.must_prune = false;
        self.polled.retain(|&port| self.ports[port].listeners > 0);
        self.round.count > 0
    }

    /// Polls the ports from `next` on, up to the first that has events.
    #[inline(always)]
    fn poll_ports(&mut self, mut next: usize) -> bool {
        while let Some(&port) = self.polled.get(next) {
            next += 1;
            if let Err(error) = self.ports[port].interface.progress(&mut self.events) {
                self.on_port_error(port, &error);
            }
            if !self.events.is_empty() {
                (self.round.port, self.round.next_port, self.round.next_event) = (port, next, 0);
                self.round.count += self.events.len();
                return true;
            }
        }
        self.round.next_port = next;
        false
    }

    #[inline(always)]
    fn has_chores(&self) -> bool {
        self.reading.len() | self.scheduled.len() | self.doomed.len() | self.upcalls.len() != 0
    }

    /// Handles the next events for as long as they are whole, eager messages, up to one that has
    /// something for the program.
    #[inline(always)]
    pub(crate) fn next_short_delivery(&mut self) -> Option<Delivery> {
        loop {
            // SAFETY: Until the round ends no lane closes, and the port is not polled again.
            let (EndpointId(id), message) =
                unsafe { self.events.get_message(self.round.next_event) }?;
            if message.remaining > 0 || !self.doomed.is_empty() {
                cold_path();
                return None;
            }
            match message.id {
                frame::TAG => {
                    self.round.next_event += 1;
                    self.whole_from(id).count(Whole::TAGGED, message.payload.len());
                    if let Some(delivery) = self.on_tagged(id, message.word, message.payload) {
                        return Some(delivery);
                    }
                }
                frame::AM => {
                    let arrival = arrival(id, message.word, message.payload, false).ok()?;
                    self.round.next_event += 1;
                    self.whole_from(id).count(Whole::ACTIVE, message.payload.len());
                    return Some(Delivery::Message(arrival));
                }
                frame::STREAM => {
                    self.round.next_event += 1;
                    self.whole_from(id).count(Whole::STREAM, message.payload.len());
                    if let Some(delivery) = self.on_stream(id, message.payload) {
                        return Some(delivery);
                    }
                }
                _ => return None,
            }
        }
    }

    /// Ends the round if nothing is left of it, and returns how much has happened.
    #[inline(always)]
    pub(crate) fn try_leave_round(&mut self) -> Option<usize> {
        // SAFETY: The interfaces are ours alone, and teardown forgets the answer.
        unsafe { self.events.prepare_answer() };
        let is_drained =
            self.round.next_event >= self.events.len() && self.round.next_port >= self.polled.len();
        self.round.is_running = !is_drained || self.has_chores() || self.is_shut_down;
        (!self.round.is_running).then(|| mem::take(&mut self.round.count))
    }

    /// Takes one step that [`Self::next_short_delivery`] does not, or says that all has arrived.
    #[inline(never)]
    pub(crate) fn advance_round(&mut self) -> ControlFlow<(), Option<Delivery>> {
        // SAFETY: As above.
        if let Some((EndpointId(id), event)) = unsafe { self.events.get(self.round.next_event) } {
            self.round.next_event += 1;
            return Continue(self.on_event(id, event));
        }
        if self.poll_ports(self.round.next_port) {
            return Continue(None);
        }
        self.read_bodies().map_or(Break(()), |delivery| Continue(Some(delivery)))
    }

    /// Sends what the events have called for, and returns how much has happened in the round.
    /// Callbacks are still to run, with [`Self::next_upcall`].
    pub(crate) fn end_round(&mut self) -> usize {
        self.round.next_body = 0;
        if !self.scheduled.is_empty() {
            self.round.count += self.dispatch_scheduled();
        }
        mem::take(&mut self.round.count) + self.doomed.len() + self.upcalls.len()
    }

    /// No payload is on loan any more, so this is also where doomed connections end.
    pub(crate) fn next_upcall(&mut self) -> Option<Upcall> {
        if !self.doomed.is_empty() {
            self.reap();
        }
        self.upcalls.pop_front()
    }

    pub(crate) fn leave_round(&mut self) {
        self.round.is_running = false;
        if self.is_shut_down {
            self.settle();
        }
    }

    fn on_event(&mut self, id: ConnectionId, event: Event<'_>) -> Option<Delivery> {
        if matches!(self.connections[id].state, State::Doomed(_)) {
            return None;
        }
        match event {
            Event::Message(message) => {
                let (lane, length) =
                    (self.current_lane(id), message.payload.len() + message.remaining);
                let Lane { received, carries_messages, .. } = &mut self.connections[id].lanes[lane];
                received.count(length);
                // The bodies of other frames are placed on the understanding that one lane has all.
                let result = match lane == 0 || *carries_messages && message.id == frame::DATA {
                    true => self.on_frame(id, message),
                    false => Err(Violation("a frame on the wrong lane")),
                };
                match result {
                    Ok(delivery) => return delivery,
                    Err(violation) => self.on_violation(id, violation),
                }
            }
            Event::Notified(value) => return Some(Delivery::Notice(id, value)),
            Event::Completed(count) => self.on_completed(id, self.current_lane(id), count),
            Event::Silent(number) => self.on_lane_silent(id, self.current_lane(id), number),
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
}
