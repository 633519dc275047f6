//! Flush and fence.
//!
//! A flush takes its turn in the queue, and then waits for whatever went before it: the transports'
//! completions, and the peer's word that it has acted on the puts that went by message. Puts are
//! acknowledged only then, never one by one. Eager messages and the data of a matched
//! rendezvous must have reached the peer's kernel, ring or adapter. It does not wait for a match.

use std::mem;
use std::sync::atomic::{self, Ordering};

use ucs::ptr_map::Key;
use uct::{EndpointId, Outcome};

use super::connection::{Closing, Connection, State};
use super::dispatch::Step;
use super::operation::{Notify, Operation, Work};
use super::posting::{Options, Posted, Summary};
use super::{ConnectionId, Data, Engine, frame};
use crate::{Error, Result};

/// Why a flush is made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The program asked for it.
    Request,
    /// For a fence. The queue waits for it.
    Barrier,
    /// It comes before the `BYE` of an orderly close.
    Close,
    /// What that then becomes, to see the `BYE` off too.
    Farewell,
}

impl Work {
    pub(super) fn flush(purpose: Purpose) -> Self {
        Self::Flush { purpose, has_started: false }
    }
}

impl Connection {
    /// Whether a flush would have anything to wait for, or any loss to report.
    fn needs_flush(&self) -> bool {
        match self.state {
            State::Connecting => self.is_owned || self.own_operations > 0,
            State::Draining(Error::Closed) | State::Doomed(Error::Closed) if !self.is_owned => {
                false
            }
            State::Ended { lost_nothing, .. } => !lost_nothing && self.is_owned,
            _ => {
                self.own_operations + self.flushes > 0
                    || self.has_unconfirmed
                    || self.unreported.is_some()
                    || self.failures.uncovered.is_some()
                    || self.lanes.iter().any(|lane| lane.needs_flush)
            }
        }
    }
}

impl Engine {
    pub(crate) fn flush_endpoint(&mut self, id: ConnectionId, options: Options) -> Result<Posted> {
        // That is all that direct accesses need.
        atomic::fence(Ordering::SeqCst);
        self.check_mail();
        let connection = &self.connections[id];
        if connection.is_open() && !connection.needs_flush() && !connection.has_sent {
            return Ok(Posted::Done(Summary::default()));
        }
        self.post(id, Operation::new(Work::flush(Purpose::Request), Data::NONE), options)
    }

    /// Flushes the connections that have work outstanding, so idle ones cost nothing.
    pub(crate) fn flush_worker(&mut self, options: Options) -> Result<Posted> {
        if self.is_shut_down {
            return Err(Error::Closed);
        }
        atomic::fence(Ordering::SeqCst);
        self.check_mail();
        let join = self.operations.insert(Operation::new(Work::Join, Data::NONE));
        for id in mem::take(&mut self.unflushed) {
            let connection = &mut self.connections[id];
            connection.is_listed = false;
            let (has_work, has_sent) = (connection.needs_flush(), connection.has_sent);
            match connection.status() {
                Ok(()) if !has_work && !has_sent => {}
                Err(error)
                    if !has_work
                        && (!has_sent || error == Error::Closed || self.has_all_arrived(id)) => {}
                Err(error) => self.operations[join].set_error(error),
                Ok(()) => {
                    self.operations[join].holds += 1;
                    let mut flush = Operation::new(Work::flush(Purpose::Request), Data::NONE);
                    (flush.is_own, flush.notify) = (true, Notify::Parent(join));
                    self.enqueue(id, flush);
                }
            }
        }
        self.release(join);
        self.hand_over(join, options)
    }

    /// Whether the peer's side holds all that the lanes have taken. Ask it only of a connection that is
    /// ending, since a transport may count the question as an operation.
    pub(super) fn has_all_arrived(&mut self, id: ConnectionId) -> bool {
        let mut lanes = self.connections[id].lanes.iter();
        lanes.all(|lane| self.ports[lane.port].interface.flush(EndpointId(id)) == Ok(Outcome::Done))
    }

    /// A message, or part of one, has gone to a transport.
    #[inline(always)]
    pub(super) fn note_sent(&mut self, id: ConnectionId) {
        #[cold]
        fn first(engine: &mut Engine, id: ConnectionId) {
            engine.connections[id].has_sent = true;
            engine.connections[id].update_gate();
            engine.list_for_flush(id);
        }
        if !self.connections[id].has_sent {
            first(self, id);
        }
    }

    pub(super) fn list_for_flush(&mut self, id: ConnectionId) {
        if !mem::replace(&mut self.connections[id].is_listed, true) {
            self.unflushed.push(id);
        }
    }

    /// It may take several steps, each of which picks up where the last had no room.
    pub(super) fn step_flush(
        &mut self,
        id: ConnectionId,
        key: Key,
        purpose: Purpose,
    ) -> ucs::Result<Step> {
        if let Work::Flush { has_started: has_started @ false, .. } = &mut self.operations[key].work
        {
            let connection = &mut self.connections[id];
            if purpose == Purpose::Request {
                if !connection.parked.is_empty() {
                    return Ok(self.park(id));
                } else if connection.supplies > 0 {
                    return Ok(Step::Held);
                } else if mem::take(&mut connection.has_sent) {
                    // The peer's reply to a `FLUSH` vouches for the first lane.
                    let lanes = connection.lanes.iter_mut().skip(connection.has_unconfirmed.into());
                    lanes.for_each(|lane| lane.needs_flush |= lane.carries_messages);
                }
            }
            *has_started = true;
            connection.flushes += 1;
        }
        if self.connections[id].has_unconfirmed {
            match self.request(id, key, frame::FLUSH, 0, &[])? {
                Step::Last => self.connections[id].has_unconfirmed = false,
                stuck => return Ok(stuck),
            }
        }
        for index in 0..self.connections[id].lanes.len() {
            let lane = &mut self.connections[id].lanes[index];
            if lane.needs_flush {
                let outcome = self.ports[lane.port].interface.flush(EndpointId(id))?;
                lane.needs_flush = outcome == Outcome::NoRoom;
                match outcome {
                    Outcome::NoRoom => return Ok(Step::NoRoom),
                    Outcome::Later => self.await_completion(id, index, key),
                    Outcome::Done => {}
                }
            }
        }

        let connection = &mut self.connections[id];
        let waitlists = connection
            .lanes
            .iter_mut()
            .map(|lane| &mut lane.in_flight)
            .chain([&mut connection.requests]);
        self.operations[key].holds +=
            waitlists.map(|waitlist| u32::from(waitlist.follow(key))).sum::<u32>();
        connection.is_barred = purpose == Purpose::Barrier;
        Ok(Step::Last)
    }

    /// A flush has lost its last hold.
    pub(super) fn on_flushed(&mut self, key: Key, purpose: Purpose) {
        let operation = &mut self.operations[key];
        let id = operation.connection.expect("a flush has a connection");
        let connection = &mut self.connections[id];
        connection.flushes -= 1;
        if let Some(error) = connection.unreported.take() {
            operation.set_error(error);
        }
        match purpose {
            Purpose::Request | Purpose::Close => {}
            Purpose::Barrier => {
                (connection.is_barred, connection.unreported) =
                    (false, operation.take_result().err());
                self.schedule(id);
            }
            Purpose::Farewell => connection.closing = Closing::SaidBye,
        }
    }

    pub(crate) fn fence(&mut self, id: ConnectionId) -> Result<()> {
        atomic::fence(Ordering::SeqCst);
        let connection = &self.connections[id];
        connection.status()?;
        if connection.needs_flush() {
            let mut fence = Operation::internal(Work::Fence);
            fence.is_own = true;
            self.enqueue(id, fence);
        }
        Ok(())
    }

    /// A connection that has failed has nothing left to order.
    pub(crate) fn fence_worker(&mut self) {
        atomic::fence(Ordering::SeqCst);
        for index in 0..self.unflushed.len() {
            let _ = self.fence(self.unflushed[index]);
        }
    }

    /// Messages on one lane keep their order by themselves, so a fence after puts that went by
    /// message costs nothing until an operation takes another way.
    pub(super) fn step_fence(&mut self, id: ConnectionId, key: Key) -> Step {
        let connection = &mut self.connections[id];
        let has_native = connection.lanes.iter().any(|lane| lane.needs_flush);
        if has_native || connection.flushes > 0 || !connection.requests.is_empty() {
            self.operations[key].work = Work::flush(Purpose::Barrier);
            return Step::Part;
        }
        connection.is_fenced |= connection.has_unconfirmed;
        Step::Last
    }

    /// Before an access that does not go by message: puts a flush at the head of the queue if a
    /// fence calls for one, and says whether it did.
    pub(super) fn honour_fence(&mut self, id: ConnectionId) -> bool {
        if !mem::take(&mut self.connections[id].is_fenced) {
            return false;
        }
        let mut barrier = Operation::internal(Work::flush(Purpose::Barrier));
        barrier.is_own = true;
        let key = self.add_operation(id, barrier);
        self.connections[id].posted.push_front(key);
        self.schedule(id);
        true
    }
}
