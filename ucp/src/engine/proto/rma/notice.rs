//! The notice that follows a put.
//!
//! A transport that has notices of its own sends one with the put's last piece. Otherwise it is a
//! frame on the message lane, which cannot overtake stores to mapped memory or puts that went by
//! message, and waits for a flush after any other.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ucs::ptr_map::Key;
use uct::{Access, Envelope, Flags, Outcome};

use super::dispatch::Step;
use super::frame::{self, Violation};
use super::operation::{Operation, Work};
use super::posting::{Options, Posted};
use super::{ConnectionId, Data, Delivery, Engine};
use crate::memory::Remote;
use crate::{Features, Result};

impl Engine {
    /// The caller vouches for the data until the operation ends.
    pub(crate) fn put_and_notify(
        &mut self,
        id: ConnectionId,
        data: Data,
        (key, offset): (&Arc<Remote>, u64),
        notice: u32,
        options: Options,
    ) -> Result<Posted> {
        self.require(Features::RMA)?;
        let address = key.locate(offset, data.len(), Access::WRITE)?;
        self.check_key(id, key)?;
        let work =
            Work::Put { key: Arc::clone(key), address, notice: Some(notice), by_message: false };
        self.post(id, Operation::new(work, data), options)
    }

    /// The last piece of a put has gone. If its notice is still to go, the operation turns into
    /// that, and stays at the head of the queue.
    pub(super) fn after_put(&mut self, id: ConnectionId, key: Key, must_flush: bool) -> Step {
        let operation = &mut self.operations[key];
        let &Work::Put { key: ref remote, address, notice: Some(value), .. } = &operation.work
        else {
            return Step::Last;
        };
        if operation.has_failed() {
            return Step::Last;
        }
        operation.work = Work::Notice { region: remote.region, address, value };
        if must_flush {
            self.connections[id].is_fenced = true;
            self.honour_fence(id);
        }
        Step::Part
    }

    pub(super) fn step_notice(&mut self, id: ConnectionId, key: Key) -> ucs::Result<Step> {
        let operation = &self.operations[key];
        let Work::Notice { region, address, value } = operation.work else {
            unreachable!("it is a notice")
        };
        let numbers = [region, operation.end as u64, value.into()];
        // An untracked frame could not join data that a transport holds.
        let flags = operation.flags & Flags::UNTRACKED;
        self.connections[id].has_unconfirmed = true;
        Ok(
            match self.send_numbers_as(
                id,
                Envelope { id: frame::NOTICE, word: address, flags },
                &numbers,
            )? {
                Outcome::NoRoom => Step::NoRoom,
                Outcome::Done => Step::Last,
                Outcome::Later => {
                    self.await_completion(id, 0, key);
                    Step::Last
                }
            },
        )
    }

    /// A region that would refuse the put now may have refused part of it, so that gets no notice.
    pub(super) fn on_put_notice(
        &mut self,
        id: ConnectionId,
        address: u64,
        [region, length, value]: [u64; 3],
    ) -> Result<Option<Delivery>, Violation> {
        let value = value.try_into().map_err(|_| Violation("an oversized notice"))?;
        let length = usize::try_from(length).unwrap_or(usize::MAX);
        if let Err(error) = self.find_range(id, region, address, length, Access::WRITE) {
            self.refuse_put(id, &error);
            return Ok(None);
        }
        Ok(Some(Delivery::Notice(id, value)))
    }
}
