//! A pending operation, and how it ends.

use std::sync::Arc;
use std::{mem, ptr};

use ucs::ptr_map::Key;
use uct::{Atomic, Flags};

use super::connection::Closing;
use super::flush::Purpose;
use super::responder::Reply;
use super::send::Outgoing;
use super::tags::{Receive, Stage};
use super::{ConnectionId, Engine};
use crate::memory::Remote;
use crate::raw::{Callback, Options, Pack, Posted, Summary, Token, Unpack};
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
    /// The connection whose end is also its end.
    pub connection: Option<ConnectionId>,
    pub summary: Summary,
    error: Option<Box<Error>>,
    pub notify: Notify,
}

pub(super) enum Work {
    /// A tagged or active message, or the announcement of one.
    Message(Outgoing),
    /// A send that waits to be matched, and whether the receiver cannot finish without us.
    Announced {
        needs_sender: bool,
        _registration: Option<Box<uct::Registration>>,
    },
    /// A send whose data goes to the peer's `receive`.
    Supply {
        receive: u64,
    },
    Receive(Receive),
    Put {
        key: Arc<Remote>,
        address: u64,
    },
    Get {
        key: Arc<Remote>,
        address: u64,
        by_message: bool,
    },
    Atomic {
        key: Arc<Remote>,
        address: u64,
        atomic: Atomic,
        fetches: bool,
    },
    Reply(Reply),
    Fence,
    Flush {
        purpose: Purpose,
        has_started: bool,
    },
    /// It completes when the operations that report to it have.
    Join,
    /// It waits for its result to be collected.
    Finished,
}

/// Who hears of an operation's end.
pub(super) enum Notify {
    /// Whoever holds its token, when they ask.
    Owner,
    Callback(Callback),
    /// Nobody. The value, if any, owns the buffer.
    Nobody(Option<Box<dyn Send>>),
    Parent(Key),
}

/// The program's code, to be run once the engine is no longer borrowed.
pub(crate) enum Upcall {
    Callback(Callback, Result<Summary>),
    Drop(Box<dyn Send>),
}

/// The bytes of an operation. Whoever posts it vouches for them until it ends.
pub(crate) enum Data {
    Contiguous { pointer: *mut u8, length: usize },
    Pack(Box<dyn Pack>),
    Unpack(Box<dyn Unpack>),
}

impl Data {
    pub(crate) const NONE: Self = Self::Contiguous { pointer: ptr::dangling_mut(), length: 0 };

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Contiguous { length, .. } => *length,
            Self::Pack(data) => data.size(),
            Self::Unpack(data) => data.size(),
        }
    }

    /// The bytes, if they lie in one piece. Unlike `self` they have nothing to drop, so a fast path
    /// keeps them in registers.
    #[inline(always)]
    pub(super) fn into_span(self) -> Result<*mut [u8], Self> {
        let Self::Contiguous { pointer, length } = self else { return Err(self) };
        mem::forget(self);
        Ok(ptr::slice_from_raw_parts_mut(pointer, length))
    }

    /// The `length` bytes from `offset`, if they lie in one piece.
    #[inline]
    pub(super) fn part(&self, offset: usize, length: usize) -> Option<uct::Buffer> {
        let &Self::Contiguous { pointer, length: size } = self else { return None };
        assert!(offset <= size && length <= size - offset);
        Some(uct::Buffer::new(pointer.wrapping_add(offset), length))
    }

    /// Fills `room` with the bytes from `offset`.
    #[inline]
    pub(super) fn read(&mut self, offset: usize, room: &mut [u8]) {
        if let Some(part) = self.part(offset, room.len()) {
            // SAFETY: The part is inside the buffer, which is vouched for.
            unsafe { uct::copy(part.pointer, room.as_mut_ptr(), room.len()) }
        } else if let Self::Pack(data) = self {
            data.pack(offset, room);
        }
    }

    /// Stores as many of `bytes` from `offset` as fit.
    #[inline(always)]
    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        let Some(room @ 1..) = self.len().checked_sub(offset) else { return };
        let bytes = &bytes[..bytes.len().min(room)];
        match self {
            // SAFETY: The range is inside the buffer, which is vouched for.
            Self::Contiguous { pointer, .. } => unsafe {
                uct::copy(bytes.as_ptr(), pointer.add(offset), bytes.len());
            },
            Self::Unpack(data) => data.unpack(offset, bytes),
            Self::Pack(_) => {}
        }
    }
}

impl From<*mut [u8]> for Data {
    #[inline(always)]
    fn from(span: *mut [u8]) -> Self {
        Self::Contiguous { pointer: span.cast(), length: span.len() }
    }
}

impl Operation {
    #[inline(always)]
    pub(super) fn new(work: Work, data: Data) -> Self {
        Self {
            work,
            end: data.len(),
            data,
            done: 0,
            holds: 1,
            flags: Flags::empty(),
            is_own: false,
            connection: None,
            summary: Summary::default(),
            error: None,
            notify: Notify::Owner,
        }
    }

    #[inline(always)]
    pub(super) fn with_callback(self, callback: Option<Callback>) -> Self {
        Self { notify: callback.map_or(Notify::Owner, Notify::Callback), ..self }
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
        self.unbind(key);
        let operation = &mut self.operations[key];
        if let Work::Message(message) = &mut operation.work {
            self.buffers.give(mem::take(&mut message.header));
        }
        operation.work = Work::Finished;
        operation.data = Data::NONE;
        match &mut operation.notify {
            Notify::Owner => return,
            &mut Notify::Callback(callback) => {
                self.upcalls.push_back(Upcall::Callback(callback, operation.take_result()));
            }
            Notify::Nobody(buffer) => self.upcalls.extend(buffer.take().map(Upcall::Drop)),
            &mut Notify::Parent(parent) => self.report_to(parent, key),
        }
        self.operations.delete(key);
    }

    #[cold]
    #[inline(never)]
    fn report_to(&mut self, parent: Key, child: Key) {
        match self.operations[child].take_result() {
            Ok(_) => self.release(parent),
            Err(error) => self.fail(parent, error),
        }
    }

    /// Whether the operation has ended.
    #[inline]
    pub(crate) fn has_finished(&self, key: Key) -> bool {
        self.operations.get(key).is_none_or(|operation| matches!(operation.work, Work::Finished))
    }

    /// Takes the result of an operation that has ended, which frees its token.
    #[inline]
    pub(crate) fn collect(&mut self, key: Key) -> Option<Result<Summary>> {
        let operation = self.operations.get_mut(key)?;
        let result = matches!(operation.work, Work::Finished).then(|| operation.take_result())?;
        self.operations.delete(key);
        Some(result)
    }

    /// Lets a pending operation go on with nobody to hear of its end, which then drops `buffer`.
    pub(crate) fn disown(&mut self, key: Key, buffer: Option<Box<dyn Send>>) {
        if self.collect(key).is_none()
            && let Some(operation) = self.operations.get_mut(key)
        {
            operation.notify = Notify::Nobody(buffer);
        } else {
            self.upcalls.extend(buffer.map(Upcall::Drop));
        }
    }

    /// Ends the operation as cancelled, if it has had no effect yet. Anything else runs on.
    pub(crate) fn cancel(&mut self, key: Key) {
        let Some(operation) = self.operations.get(key) else { return };
        match (&operation.work, operation.connection) {
            (Work::Receive(_), _) => self.cancel_receive(key),
            (Work::Announced { .. }, Some(id)) => self.withdraw(id, key),
            (
                Work::Flush { purpose: Purpose::Close, .. } | Work::Flush { has_started: true, .. },
                _,
            ) => {}
            (_, Some(id)) if operation.done == 0 => {
                let posted = &mut self.connections[id].posted;
                if let Some(place) = posted.iter().rposition(|&other| other == key) {
                    posted.remove(place);
                    self.fail(key, Error::Cancelled);
                    self.schedule(id);
                }
            }
            _ => {}
        }
    }

    /// Ends the operation now, at the price of its connection if need be.
    pub(crate) fn force(&mut self, key: Key) {
        self.cancel(key);
        if let Some(id) = self.operations.get(key).and_then(|operation| operation.connection) {
            self.abort(id);
        }
        self.disown(key, None);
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
