//! Operations that move no data, and only wait for something to happen.

#![forbid(unsafe_code)]

use ucs::ptr_map::Key;

use super::connection::State;
use super::operation::{Operation, Work};
use super::posting::{Options, Posted, Summary, Token};
use super::{ConnectionId, Data, Engine};
use crate::Result;
use crate::wireup::DoorId;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    /// The peer closes its endpoint, or the connection ends.
    Departure(ConnectionId),
    /// A client calls at a listener.
    Caller(DoorId),
    /// A tagged message or stream data arrives, and finds no receive.
    Unexpected,
    /// The program drops a trigger. That knows its operation, which is therefore in no list.
    Trigger,
}

impl Engine {
    pub(crate) fn watch_departure(&mut self, id: ConnectionId, options: Options) -> Result<Posted> {
        let connection = &self.connections[id];
        match &connection.state {
            _ if connection.has_heard_bye => Ok(Posted::Done(Summary::default())),
            State::Ended { error, .. } => Err(error.clone()),
            _ => Ok(self.watch(Subject::Departure(id), options)),
        }
    }

    pub(crate) fn watch_unexpected(&mut self) -> Posted {
        self.watch(Subject::Unexpected, Options::new())
    }

    pub(crate) fn watch_trigger(&mut self) -> Result<Key> {
        self.check_open()?;
        Ok(self.operations.insert(Operation::new(Work::Watch(Subject::Trigger), Data::NONE)))
    }

    pub(crate) fn pull_trigger(&mut self, key: Key) {
        if !self.has_operation_finished(key) {
            self.release(key);
        }
    }

    #[inline]
    pub(super) fn tell_of_unexpected(&mut self) {
        if !self.watchers.is_empty() {
            self.tell_watchers(Subject::Unexpected, &Ok(()));
        }
    }

    pub(super) fn watch(&mut self, subject: Subject, options: Options) -> Posted {
        let key = self.operations.insert(Operation::notifying(
            Work::Watch(subject),
            Data::NONE,
            options.callback,
        ));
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
