//! A pending operation, and how it ends.

use std::any::Any;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use ucs::clock::Moment;
use ucs::ptr_map::Key;
use uct::{Atomic, Flags};

use super::connection::Closing;
use super::flush::Purpose;
use super::posting::{Callback, Options, Posted, Summary, Token};
use super::responder::Reply;
use super::send::Outgoing;
use super::tags::{Receive, Stage};
use super::watch::Subject;
use super::{ConnectionId, Data, Engine};
use crate::memory::Remote;
use crate::{Error, Result};

pub(super) struct Operation {
    pub work: Work,
    pub data: Data,
    /// The bytes that have been sent or received, of `end` in all.
    pub done: usize,
    pub end: usize,
    /// The things that must be over before it completes.
    pub holds: u32,
    /// For its last frame.
    pub flags: Flags,
    /// Whether the program posted it on `connection`.
    pub is_own: bool,
    /// The [epoch](super::failures::Failures::epoch) of its connection when it was posted.
    pub epoch: u16,
    /// The connection whose end is also its end.
    pub connection: Option<ConnectionId>,
    pub summary: Summary,
    pub posted: Moment,
    error: Option<Box<Error>>,
    pub notify: Notify,
}

pub(super) enum Work {
    /// A tagged or active message, or the announcement of one.
    Message(Outgoing),
    /// A send that waits to be matched, and whether the receiver cannot finish without us.
    Announced {
        needs_sender: bool,
        /// The id and the word of its announcement.
        frame: (u8, u64),
    },
    /// A send whose data goes to the peer's `receive`.
    Supply {
        receive: u64,
    },
    Receive(Receive),
    StreamSend,
    /// It may end before it is full, at a multiple of `unit` bytes.
    StreamReceive {
        unit: usize,
    },
    Put {
        key: Arc<Remote>,
        address: u64,
        notice: Option<u32>,
        by_message: bool,
    },
    /// What a put with a notice becomes once its data has gone.
    Notice {
        region: u64,
        address: u64,
        value: u32,
    },
    Get {
        key: Arc<Remote>,
        address: u64,
        by_message: bool,
    },
    Atomic(Update),
    /// The same, and it learns the word's earlier value.
    FetchAtomic(Update),
    Reply(Reply),
    Fence,
    Flush {
        purpose: Purpose,
        has_started: bool,
    },
    Watch(Subject),
    /// It completes when the operations that report to it have.
    Join,
    /// It waits for its result to be collected.
    Finished,
}

/// An atomic operation, and its word.
pub(super) struct Update {
    pub key: Arc<Remote>,
    pub address: u64,
    pub atomic: Atomic,
}

/// Who hears of an operation's end.
pub(super) enum Notify {
    /// Whoever holds its token, when they ask.
    Owner,
    /// The same, once this has told them to.
    Waker(Waker),
    Callback(Callback),
    /// Nobody. The value, if any, owns the buffer.
    Nobody(Option<Box<dyn Any>>),
    Parent(Key),
}

/// The program's code, to be run once the engine is no longer borrowed.
pub(crate) enum Upcall {
    Callback(Callback, Result<Summary>),
    Wake(Waker),
    Call(Box<dyn FnOnce()>),
    Failure(FailureHandler, Error),
    Drop(Box<dyn Any>),
}

impl Upcall {
    pub(super) fn discard(handler: FailureHandler) -> Self {
        Self::Drop(Box::new(handler))
    }
}

pub(super) type FailureHandler = Box<dyn FnOnce(Error)>;

impl Operation {
    #[inline(always)]
    pub(super) fn new(work: Work, data: Data) -> Self {
        Self::notifying(work, data, None)
    }

    #[inline(always)]
    pub(super) fn notifying(work: Work, data: Data, callback: Option<Callback>) -> Self {
        Self {
            work,
            end: data.len(),
            data,
            done: 0,
            holds: 1,
            flags: Flags::empty(),
            is_own: false,
            epoch: 0,
            connection: None,
            summary: Summary::default(),
            posted: Moment::now(),
            error: None,
            notify: match callback {
                Some(callback) => Notify::Callback(callback),
                None => Notify::Owner,
            },
        }
    }

    /// One of the library's own, whose result nobody collects.
    pub(super) fn internal(work: Work) -> Self {
        Self { notify: Notify::Nobody(None), ..Self::new(work, Data::NONE) }
    }

    /// The first error is the one that it ends with.
    #[cold]
    pub(super) fn set_error(&mut self, error: Error) {
        self.error.get_or_insert_with(|| Box::new(error));
    }

    pub(super) fn take_waker(&mut self) -> Option<Waker> {
        match mem::replace(&mut self.notify, Notify::Owner) {
            Notify::Waker(waker) => return Some(waker),
            other => self.notify = other,
        }
        None
    }

    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    #[inline(always)]
    pub(super) fn take_result(&mut self) -> Result<Summary> {
        self.error.take().map_or(Ok(self.summary), |error| Err(*error))
    }
}

impl Engine {
    /// Adds an operation that ends with `connection`.
    #[inline(always)]
    pub(super) fn add_operation(&mut self, connection: ConnectionId, operation: Operation) -> Key {
        let key = self.operations.insert(operation);
        self.bind(key, connection);
        key
    }

    pub(super) fn bind(&mut self, key: Key, id: ConnectionId) {
        let (operation, connection) = (&mut self.operations[key], &mut self.connections[id]);
        operation.connection = Some(id);
        connection.operations += 1;
        connection.own_operations += usize::from(operation.is_own);
    }

    pub(super) fn unbind(&mut self, key: Key) {
        let operation = &mut self.operations[key];
        let Some(id) = operation.connection.take() else { return };
        let connection = &mut self.connections[id];
        connection.operations -= 1;
        connection.own_operations -= usize::from(operation.is_own);
        if connection.closing != Closing::No {
            self.schedule(id);
        }
    }

    /// What the call that made an operation returns. Only one that is pending gets the callback.
    pub(super) fn hand_over(&mut self, key: Key, options: Options) -> Result<Posted> {
        if let Some(result) = self.collect(key) {
            return result.map(Posted::Done);
        }
        self.operations[key].notify = options.callback.map_or(Notify::Owner, Notify::Callback);
        Ok(Posted::Pending(Token(key)))
    }

    /// Hands over a receive that has matched an announcement. Its callback always comes from a
    /// progress, as in UCX, even if the data could be copied on the spot.
    pub(super) fn hand_over_rendezvous(&mut self, key: Key, options: Options) -> Result<Posted> {
        if options.callback.is_some()
            && let Some(result) = self.collect(key)
        {
            self.call_back_later(options, result);
            return Ok(Posted::Pending(Token(key)));
        }
        self.hand_over(key, options)
    }

    pub(crate) fn call_back_later(&mut self, options: Options, result: Result<Summary>) {
        self.upcalls.extend(options.callback.map(|callback| Upcall::Callback(callback, result)));
    }

    /// Ends one of the operation's holds.
    #[inline]
    pub(super) fn release(&mut self, key: Key) {
        let operation = &mut self.operations[key];
        operation.holds -= 1;
        if operation.holds > 0 {
            return;
        }
        match operation.work {
            Work::Receive(Receive { stage: Stage::Fetching(_), .. }) => {
                return self.on_fetched(key);
            }
            Work::Flush { purpose: Purpose::Close, has_started: true } => {
                return self.on_close_flushed(key);
            }
            Work::Flush { purpose, has_started: true } => self.on_flushed(key, purpose),
            _ => {}
        }
        self.finish(key);
    }

    /// Ends one of its holds, and has it fail.
    #[cold]
    pub(super) fn fail(&mut self, key: Key, error: Error) {
        self.operations[key].set_error(error);
        self.release(key);
    }

    /// Ends it now. No queue, transport or peer may still have it.
    #[inline]
    pub(super) fn finish(&mut self, key: Key) {
        let operation = &mut self.operations[key];
        if let Err(error) = operation.data.check() {
            operation.set_error(error);
        }
        if operation.error.as_deref().is_some_and(|error| *error != Error::Cancelled) {
            self.count_failure(key);
        }
        self.unbind(key);
        let operation = &mut self.operations[key];
        if let Work::Message(message) = &mut operation.work {
            self.buffers.give(mem::take(&mut message.header));
        }
        self.pins.release(key);
        operation.work = Work::Finished;
        operation.data = Data::NONE;
        match &mut operation.notify {
            Notify::Owner => return,
            Notify::Waker(_) => {
                return self.upcalls.extend(operation.take_waker().map(Upcall::Wake));
            }
            &mut Notify::Callback(callback) => {
                self.upcalls.push_back(Upcall::Callback(callback, operation.take_result()));
            }
            Notify::Nobody(buffer) => self.upcalls.extend(buffer.take().map(Upcall::Drop)),
            &mut Notify::Parent(parent) => self.report_to(parent, key),
        }
        self.operations.delete(key);
    }

    #[cold]
    fn count_failure(&mut self, key: Key) {
        let Operation { work, is_own, epoch, connection, error, .. } = &self.operations[key];
        let Some(id) = *connection else { return self.totals.past.failures += 1 };
        self.connections[id].ledger.failures += 1;
        // A flush covers neither another flush nor a rendezvous that its receiver has refused.
        let is_covered = *is_own && !matches!(work, Work::Flush { .. } | Work::Join);
        if let Some(error) =
            error.as_deref().filter(|_| is_covered && self.connections[id].is_open())
        {
            self.report_to_flushes(id, *epoch, &error.clone());
        }
    }

    #[cold]
    #[inline(never)]
    fn report_to(&mut self, parent: Key, child: Key) {
        match self.operations[child].take_result() {
            Ok(_) => self.release(parent),
            Err(error) => self.fail(parent, error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every pending request moves one of these into the pool.
    #[test]
    fn an_operation_stays_small() {
        assert!(size_of::<Operation>() <= 160, "{} bytes", size_of::<Operation>());
    }
}
