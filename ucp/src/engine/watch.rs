//! Operations that move no data, and only wait for something to happen.

#![forbid(unsafe_code)]

use ucs::ptr_map::Key;

use super::connection::State;
use super::operation::{Operation, Work};
use super::{ConnectionId, Data, Engine};
use crate::Result;
use crate::raw::{Posted, Summary, Token};
use crate::wireup::DoorId;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    /// The peer closes its endpoint, or the connection ends.
    Departure(ConnectionId),
    /// A client calls at a listener.
    Caller(DoorId),
}

impl Engine {
    pub(crate) fn watch_departure(&mut self, id: ConnectionId) -> Result<Posted> {
        let connection = &self.connections[id];
        match &connection.state {
            _ if connection.has_heard_bye => Ok(Posted::Done(Summary::default())),
            State::Ended { error, .. } => Err(error.clone()),
            _ => Ok(self.watch(Subject::Departure(id))),
        }
    }

    pub(super) fn watch(&mut self, subject: Subject) -> Posted {
        let key = self.operations.insert(Operation::new(Work::Watch(subject), Data::NONE));
        self.watchers.entry(subject).or_default().push(key);
        Posted::Pending(Token(key))
    }

    pub(super) fn unwatch(&mut self, subject: Subject, key: Key) {
        let watchers = self.watchers.entry(subject).or_default();
        watchers.retain(|&other| other != key);
        if watchers.is_empty() {
            self.watchers.remove(&subject);
        }
    }

    /// Ends the operations that wait for `subject`.
    pub(super) fn tell_watchers(&mut self, subject: Subject, result: &Result<()>) {
        for key in self.watchers.remove(&subject).unwrap_or_default() {
            match result {
                Ok(()) => self.release(key),
                Err(error) => self.fail(key, error.clone()),
            }
        }
    }
}
