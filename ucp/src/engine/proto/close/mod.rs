//! The orderly end of a connection.
//!
//! A connection serves both sides' endpoints, so it lasts until both have said `BYE`. A side says
//! that once it has no endpoint and has flushed; one that never had an endpoint answers by itself,
//! once its stream has been read.

use std::mem;
use std::time::Duration;

use ucs::ptr_map::Key;

use super::connection::{Closing, Connection, Notice, State};
use super::flush::Purpose;
use super::frame;
use super::operation::{Operation, Work};
use super::posting::{Options, Posted, Summary};
use super::watch::Subject;
use super::{ConnectionId, Data, Engine, Upcall};
use crate::{Error, Result};

/// What a close gets after its time-out, counted from our next progress: the delay may have been ours.
const LAST_CHANCE: Duration = Duration::from_millis(200);

/// Whether a close waits for the program's sends to be matched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ClosePolicy {
    AwaitAll,
    /// The connection then lasts until they have been, or either worker ends.
    LeaveUnmatched,
}

impl Engine {
    /// Ends the program's ownership. The close waits for the program's operations, and flushes.
    pub(crate) fn close(
        &mut self,
        id: ConnectionId,
        (policy, has_time_limit): (ClosePolicy, bool),
        options: Options,
    ) -> Result<Posted> {
        let connection = &mut self.connections[id];
        (connection.is_owned, connection.close_policy) = (false, policy);
        self.upcalls.extend(connection.on_failure.take().map(Upcall::discard));
        match &connection.state {
            State::Ended { lost_nothing: true, .. } => return Ok(Posted::Done(Summary::default())),
            State::Ended { error, .. } => return Err(error.clone()),
            _ => {}
        }
        let key = self.begin_close(id, Operation::new(Work::flush(Purpose::Close), Data::NONE));
        self.dispatch(id);
        self.settle();
        let timeout = self.context.0.settings.close_timeout;
        if has_time_limit && timeout != Duration::MAX && !self.has_finished(key) {
            self.control().start_close_timer(self.connections[id].link, timeout);
        }
        self.hand_over(key, options)
    }

    /// The same for a handle that does not own the connection, or no longer does.
    pub(crate) fn leave(&mut self, id: ConnectionId, options: Options) -> Result<Posted> {
        let connection = &self.connections[id];
        match connection.status() {
            Err(Error::Closed) if connection.has_heard_bye => Ok(Posted::Done(Summary::default())),
            _ => self.flush_endpoint(id, options),
        }
    }

    /// The data of a close has arrived. The program may exit once it ends, so it goes on until the
    /// `BYE` has too: without that the peer could not tell the end of the stream from a crash.
    pub(super) fn on_close_flushed(&mut self, key: Key) {
        self.on_flushed(key, Purpose::Close);
        let operation = &mut self.operations[key];
        (operation.work, operation.holds) = (Work::flush(Purpose::Farewell), 1);
        let id = operation.connection.expect("a flush has a connection");
        self.connections[id].closing = Closing::Flushed(key);
        self.schedule(id);
    }

    pub(super) fn on_close_expired(&mut self, id: ConnectionId) {
        if mem::replace(&mut self.connections[id].is_overdue, true) {
            return self.doom(id, Error::CloseTimedOut);
        }
        self.control().start_close_timer(self.connections[id].link, LAST_CHANCE);
    }

    pub(crate) fn drop_handle(&mut self, id: ConnectionId) {
        self.connections[id].handles -= 1;
        self.discard_abandoned_stream(id);
        if self.connections[id].has_heard_bye {
            self.schedule(id);
        }
        self.free_if_unused(id);
    }

    fn begin_close(&mut self, id: ConnectionId, flush: Operation) -> Key {
        let key = self.add_operation(id, flush);
        let connection = &mut self.connections[id];
        (connection.closing, connection.may_stream) = (Closing::Waiting(key), false);
        key
    }

    /// Takes the next step of a close, if one is due, when the queues can do no more.
    pub(super) fn advance_close(&mut self, id: ConnectionId) -> bool {
        let connection = &mut self.connections[id];
        let is_idle = connection.operations == 0
            && connection.assembly.is_none()
            && connection.claims.is_empty();
        match connection.closing {
            Closing::No if connection.has_heard_bye && !connection.is_wanted() => {
                self.begin_close(id, Operation::internal(Work::flush(Purpose::Close)));
            }
            Closing::Waiting(key) if connection.awaited_operations() == 0 => {
                connection.lanes.iter_mut().for_each(|lane| lane.needs_flush = true);
                connection.posted.push_back(key);
                connection.closing = Closing::Flushing;
            }
            Closing::Flushed(key) if connection.awaited_operations() == 0 => {
                (connection.closing, connection.lanes[0].needs_flush) = (Closing::Parting, true);
                connection.posted.push_back(key);
                self.notify_peer(id, Notice::new(frame::BYE, 0, [0; 2]));
            }
            Closing::SaidBye if connection.has_heard_bye && is_idle => self.doom(id, Error::Closed),
            _ => return false,
        }
        true
    }

    pub(super) fn on_bye(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.has_heard_bye = true;
        // The end of the link takes another way, and may have overtaken it.
        if let State::Draining(error) = &connection.state {
            connection.state = State::Draining(connection.excuse(error.clone()));
        }
        self.control().retire(self.connections[id].link);
        self.end_stream(id);
        self.tell_watchers(Subject::Departure(id), &Ok(()));
        if let Connection { ends_with_peer: true, closing: Closing::No, peer, .. } =
            &self.connections[id]
        {
            self.hang_up(
                id,
                Error::ConnectionLost(format!("{peer}: it closed its endpoint").into()),
            );
        }
        self.schedule(id);
    }
}
