//! What the holder of an operation's token can do: collect it, wait for it, cancel it or let it go.
#![forbid(unsafe_code)]

use std::any::Any;
use std::task::Waker;

use ucs::ptr_map::Key;

use super::connection::leave_queue;
use super::flush::Purpose;
use super::operation::{Notify, Work};
use super::posting::Summary;
use super::recent::is_recent;
use super::{Engine, Upcall};
use crate::{Error, Result};

impl Engine {
    /// Whether the operation has ended.
    #[inline]
    pub(crate) fn has_finished(&self, key: Key) -> bool {
        if is_recent(key) {
            self.has_recent_finished(key)
        } else {
            self.has_operation_finished(key)
        }
    }

    #[inline]
    pub(super) fn has_operation_finished(&self, key: Key) -> bool {
        self.operations.get(key).is_none_or(|operation| matches!(operation.work, Work::Finished))
    }

    /// Takes the result of an operation that has ended, which frees its token.
    #[inline(always)]
    pub(crate) fn collect(&mut self, key: Key) -> Option<Result<Summary>> {
        if is_recent(key) { self.collect_recent(key) } else { self.collect_operation(key) }
    }

    #[inline(never)]
    pub(super) fn collect_operation(&mut self, key: Key) -> Option<Result<Summary>> {
        let operation = self.operations.get_mut(key)?;
        let result = matches!(operation.work, Work::Finished).then(|| operation.take_result())?;
        self.operations.delete(key);
        Some(result)
    }

    /// Has `waker` woken at the end of a pending operation whose owner holds its token.
    pub(crate) fn wake_at_end(&mut self, key: Key, waker: &Waker) {
        let key = self.promote(key);
        match &mut self.operations[key].notify {
            Notify::Waker(earlier) => earlier.clone_from(waker),
            notify => *notify = Notify::Waker(waker.clone()),
        }
    }

    /// Undoes every [`Self::wake_at_end`], and takes the wake-ups that are due.
    #[cfg(feature = "tokio")]
    pub(crate) fn take_wakers(&mut self) -> Vec<Waker> {
        let keys: Vec<_> = self.operations.iter().map(|(key, _)| key).collect();
        let mut wakers: Vec<_> =
            keys.into_iter().filter_map(|key| self.operations[key].take_waker()).collect();
        for upcall in std::mem::take(&mut self.upcalls) {
            match upcall {
                Upcall::Wake(waker) => wakers.push(waker),
                other => self.upcalls.push_back(other),
            }
        }
        wakers
    }

    /// Lets a pending operation go on with nobody to hear of its end, which then drops `buffer`.
    pub(crate) fn disown(&mut self, key: Key, buffer: Option<Box<dyn Any>>) {
        let key = self.promote(key);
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
        let key = self.promote(key);
        let Some(operation) = self.operations.get(key) else { return };
        match (&operation.work, operation.connection) {
            (Work::Receive(_) | Work::StreamReceive { .. } | Work::Watch(_), _) => {
                self.stop_waiting(key)
            }
            (Work::Announced { .. }, Some(id)) => self.withdraw(id, key),
            (
                Work::Flush { purpose: Purpose::Close | Purpose::Farewell, .. }
                | Work::Flush { has_started: true, .. },
                _,
            ) => {}
            (_, Some(id)) if operation.done == 0 => {
                let connection = &mut self.connections[id];
                if leave_queue(&mut connection.posted, key)
                    || leave_queue(&mut connection.parked, key)
                {
                    self.fail(key, Error::Cancelled);
                    self.schedule(id);
                }
            }
            _ => {}
        }
    }

    /// Cancels an operation that only waits for what a peer may do, and leaves any other.
    pub(crate) fn stop_waiting(&mut self, key: Key) {
        let key = self.promote(key);
        match self.operations.get(key).map(|operation| (&operation.work, operation.connection)) {
            Some((Work::Receive(_), _)) => self.cancel_receive(key),
            Some((Work::StreamReceive { .. }, Some(id))) => self.cancel_stream_receive(id, key),
            Some((&Work::Watch(subject), _)) => {
                self.unwatch(subject, key);
                self.fail(key, Error::Cancelled);
            }
            _ => {}
        }
    }

    /// Ends the operation now, at the price of its connection if need be.
    pub(crate) fn force(&mut self, key: Key) {
        let key = self.promote(key);
        self.cancel(key);
        if let Some(id) = self.operations.get(key).and_then(|operation| operation.connection) {
            self.abort(id);
        }
        self.await_stragglers(|straggler| straggler == key);
        self.disown(key, None);
    }
}
