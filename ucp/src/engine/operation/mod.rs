//! A pending operation: its buffer, its progress, and who is told of its end.

mod data;
mod memory_guard;
mod options;
mod slots;
mod staging;
mod timers;
mod upcall;

use std::any::Any;
use std::mem;
use std::num::NonZeroU64;
use std::task::Waker;

use ucs::clock::Moment;
use uct::Flags;

pub(crate) use self::data::{Callbacks, Data};
pub(crate) use self::memory_guard::MemoryGuard;
pub(crate) use self::options::Callback;
pub use self::options::{Manner, Options, Posted, Summary, Token};
pub(crate) use self::slots::Slots;
pub(crate) use self::staging::GpuData;
pub(crate) use self::timers::{TimerId, Timers};
pub(crate) use self::upcall::{Arrival, Delivery, FailureHandler, Upcall};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, OperationId};
use crate::{Error, Result, TagFilter};

pub(crate) struct Operation {
    /// The protocol that carries the operation out, with that protocol's state.
    pub work: Work,
    pub data: Data,
    /// The bytes that have been sent or received, of `end` in all.
    pub done: usize,
    pub end: usize,
    /// The number of things that must end before the operation completes.
    pub references: u32,
    /// The flags of the operation's last frame.
    pub flags: Flags,
    /// Whether the program posted the operation on `connection`.
    pub is_user: bool,
    /// Whether a transport has been given the data for a put or get of its own. That transport, and a
    /// repeat after a fail-over, may use the data until the operation ends.
    pub is_native: bool,
    /// The number of flushes that had been posted on `connection` before this operation.
    pub epoch: u16,
    /// The connection whose end also ends the operation.
    pub connection: Option<ConnectionId>,
    pub summary: Summary,
    pub posted: Moment,
    error: Option<Box<Error>>,
    pub completion: Completion,
}

/// Who is told of an operation's end.
pub(crate) enum Completion {
    /// The holder of the token collects the result.
    Owner,
    /// The holder of the token is woken, and then collects the result.
    Waker(Waker),
    Callback(Callback),
    /// Nobody is told. The value, if there is one, owns the buffer.
    Detached(Option<Box<dyn Any>>),
    /// The operation is a part of this one, which takes over its error.
    Parent(OperationId),
    /// The program has dropped this tagged receive, whose message goes to the next one.
    Returned,
}

/// What a tagged receive accepts, and its place in the order in which receives were posted.
#[derive(Clone, Copy)]
pub(crate) struct Posting {
    pub filter: TagFilter,
    pub order: NonZeroU64,
}

impl Operation {
    #[inline(always)]
    pub(crate) fn new(work: Work, data: Data) -> Self {
        Self::with_callback(work, data, None)
    }

    #[inline(always)]
    pub(crate) fn with_callback(work: Work, data: Data, callback: Option<Callback>) -> Self {
        Self {
            work,
            end: data.len(),
            data,
            done: 0,
            references: 1,
            flags: Flags::empty(),
            is_user: false,
            is_native: false,
            epoch: 0,
            connection: None,
            summary: Summary::default(),
            posted: Moment::now(),
            error: None,
            completion: match callback {
                Some(callback) => Completion::Callback(callback),
                None => Completion::Owner,
            },
        }
    }

    /// An operation of the library's own, whose result nobody collects.
    pub(crate) fn internal(work: Work) -> Self {
        Self { completion: Completion::Detached(None), ..Self::new(work, Data::NONE) }
    }

    /// Makes the operation fail when it ends. Of several errors, the first is kept.
    #[cold]
    pub(crate) fn set_error(&mut self, error: Error) {
        self.error.get_or_insert_with(|| Box::new(error));
    }

    pub(crate) fn error(&self) -> Option<&Error> {
        self.error.as_deref()
    }

    /// Makes a receive fail if its message did not fit, or could not be unpacked.
    pub(crate) fn check_received(&mut self) {
        if let Err(error) = self.data.check_received(self.summary) {
            self.set_error(error);
        }
    }

    /// Whether a transport may still use bytes that an operation at the head of its queue has given it.
    pub(crate) fn is_on_loan(&self) -> bool {
        self.references > 1
    }

    #[inline(always)]
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.work, Work::Finished)
    }

    pub(crate) fn take_waker(&mut self) -> Option<Waker> {
        match mem::replace(&mut self.completion, Completion::Owner) {
            Completion::Waker(waker) => return Some(waker),
            other => self.completion = other,
        }
        None
    }

    #[inline(always)]
    pub(crate) fn take_result(&mut self) -> Result<Summary> {
        self.error.take().map_or(Ok(self.summary), |error| Err(*error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every pending request moves an operation into the pool.
    #[test]
    fn an_operation_stays_small() {
        assert!(size_of::<Operation>() <= 160, "{} bytes", size_of::<Operation>());
    }
}
