//! Tagged receives, and the messages that meet them.

use std::hint::cold_path;
use std::mem;

use ucs::ptr_map::Key;

use super::frame::Violation;
use super::mapped::Copying;
use super::matching::Place;
use super::operation::{Notify, Operation, Work};
use super::posting::{Callback, Options, Posted, Summary, Token};
use super::receive::Assembly;
use super::recent::Arrived;
use super::rendezvous::{Claim, Fetch};
use super::unexpected::{Bytes, Contents};
use super::{Announcement, ConnectionId, Data, Delivery, Engine};
use crate::{Error, Features, Result, TagFilter};

pub(super) struct Receive {
    /// `None` if it is for one message alone.
    pub filter: Option<TagFilter>,
    /// Its place in the order of posting.
    pub order: u64,
    pub stage: Stage,
}

pub(super) enum Stage {
    /// It has matched nothing yet.
    Posted,
    /// The fragments of an eager message are arriving.
    Filling,
    /// It stands for the peer's `send`, and has no buffer yet.
    Held { send: u64 },
    /// It has asked for the data of the peer's `send`.
    Claimed { send: u64 },
    /// It reads the data from the sender's memory.
    Fetching(Box<Fetch>),
    /// It copies the data from the sender's memory, which is mapped here.
    Copying(Box<Copying>),
    /// It has its data, and the sender is being told.
    Filled,
}

/// The program's side.
impl Engine {
    /// # Safety
    /// The data must stay writable until the receive ends.
    #[inline(always)]
    pub(crate) unsafe fn tag_receive(
        &mut self,
        data: Data,
        filter: TagFilter,
        options: Options,
    ) -> Result<Posted> {
        let data = match data.into_span() {
            Ok(span) => match self.tag_receive_instantly(span, filter, options.callback) {
                Some(token) => return Ok(Posted::Pending(token)),
                None => span.into(),
            },
            Err(data) => data,
        };
        // Made anew, they need be in memory only on this path.
        let Options { callback, flags } = options;
        self.tag_receive_slowly(data, filter, Options { callback, flags })
    }

    /// Takes a message whose data is here already.
    pub(crate) fn try_tag_receive(
        &mut self,
        buffer: &mut [u8],
        filter: TagFilter,
    ) -> Result<Option<Summary>> {
        self.require(Features::TAG)?;
        let Some(place) = self.unexpected.find(filter) else { return Ok(None) };
        let waiting = self.unexpected.get(place);
        if let Some(id) = waiting.announcer() {
            if !Announcement::checked(&waiting.bytes).is_recallable() {
                return Err(Error::TooLargeToTry { length: waiting.length() });
            }
            self.recall(id, place);
            return Ok(None);
        }
        let mut data = Data::Contiguous { pointer: buffer.as_mut_ptr(), length: buffer.len() };
        self.take_unexpected(place, |_, tag, bytes| copy_whole(&mut data, tag, bytes)).map(Some)
    }

    pub(crate) fn withdraw_receive(&mut self, key: Key) -> bool {
        let key = self.promote(key);
        let work = self.operations.get(key).map(|operation| &operation.work);
        let is_unmatched =
            matches!(work, Some(Work::Receive(Receive { stage: Stage::Posted, .. })));
        if is_unmatched {
            self.disown(key, None);
        }
        self.cancel_receive(key);
        is_unmatched
    }

    /// One that has matched runs on, but will not wait for another message if that one is withdrawn.
    pub(super) fn cancel_receive(&mut self, key: Key) {
        if let Some(Operation { work: Work::Receive(receive), .. }) = self.operations.get_mut(key)
            && let (Some(filter), Stage::Posted) = (receive.filter.take(), &receive.stage)
        {
            self.expected.remove(filter, receive.order);
            self.fail(key, Error::Cancelled);
        }
    }

    /// Adds a receive that has its message already.
    pub(super) fn add_receive(&mut self, data: Data, filter: Option<TagFilter>) -> Key {
        // Only with a filter can it come to wait again, and so need a place in the order.
        let order = if filter.is_some() { self.next_order() } else { 0 };
        let work = Work::Receive(Receive { filter, order, stage: Stage::Posted });
        self.operations.insert(Operation::new(work, data))
    }

    #[inline(never)]
    fn tag_receive_slowly(
        &mut self,
        mut data: Data,
        filter: TagFilter,
        options: Options,
    ) -> Result<Posted> {
        self.require(Features::TAG)?;
        let Some(place) = self.unexpected.find(filter) else {
            self.admit()?;
            let order = self.next_order();
            let work = Work::Receive(Receive { filter: Some(filter), order, stage: Stage::Posted });
            let key = self.operations.insert(Operation::notifying(work, data, options.callback));
            self.expected.push(filter, order, key);
            return Ok(Posted::Pending(Token(key)));
        };
        let Some(id) = self.unexpected.get(place).announcer() else {
            return self
                .take_unexpected(place, |_, tag, bytes| copy_whole(&mut data, tag, bytes))
                .map(Posted::Done);
        };
        let key = self.add_receive(data, Some(filter));
        self.match_unexpected(key, place);
        self.dispatch(id);
        self.hand_over_rendezvous(key, options)
    }

    /// Lets a receive wait again, after the sender has withdrawn the message that it had matched.
    pub(super) fn repost(&mut self, key: Key) {
        self.unbind(key);
        let operation = &mut self.operations[key];
        let Work::Receive(Receive { filter: Some(filter), order, stage }) = &mut operation.work
        else {
            return self.fail(key, Error::Cancelled);
        };
        (*stage, operation.done) = (Stage::Posted, 0);
        match self.unexpected.find(*filter) {
            Some(place) => self.match_unexpected(key, place),
            None => self.expected.restore(*filter, *order, key),
        }
    }

    fn match_unexpected(&mut self, key: Key, place: Place) {
        let announcer = self.unexpected.get(place).announcer();
        self.take_unexpected(place, |engine, tag, bytes| match announcer {
            Some(id) => engine.claim(id, key, tag, &Announcement::checked(bytes)),
            None => engine.fill(key, tag, bytes),
        });
    }
}

/// The peer's side.
impl Engine {
    /// A whole eager message. If it simply fits a receive, that ends here, and its callback is due.
    #[inline(always)]
    pub(super) fn on_tagged(
        &mut self,
        id: ConnectionId,
        tag: u64,
        bytes: &[u8],
    ) -> Option<Delivery> {
        // Older receives go first, and so do callbacks that are queued already.
        let may_be_recent = self.expected.is_empty() && self.upcalls.is_empty();
        let arrived =
            if may_be_recent { self.recent.offer(tag, bytes) } else { Arrived::Unmatched };
        let callback = match arrived {
            Arrived::Due(callback) => callback,
            Arrived::Stored => return None,
            Arrived::Unmatched => {
                cold_path();
                self.match_tagged(id, tag, bytes)?
            }
        };
        Some(Delivery::Received(callback, Summary { word: tag, length: bytes.len() }))
    }

    #[inline(never)]
    fn match_tagged(&mut self, id: ConnectionId, tag: u64, bytes: &[u8]) -> Option<Callback> {
        let was_offered = self.expected.is_empty();
        let older = self.expected.take(tag);
        if !was_offered && older.is_none() && self.upcalls.is_empty() {
            match self.recent.offer(tag, bytes) {
                Arrived::Due(callback) => return Some(callback),
                Arrived::Stored => return None,
                Arrived::Unmatched => {}
            }
        }
        let Some(key) = older.or_else(|| self.take_recent_receive(tag)) else {
            self.keep_copy(id, tag, bytes, Contents::Data);
            return None;
        };
        let operation = &mut self.operations[key];
        match (&operation.data, &operation.notify) {
            (&Data::Contiguous { length, .. }, &Notify::Callback(callback))
                if bytes.len() <= length && self.upcalls.is_empty() =>
            {
                operation.data.write(0, bytes);
                self.operations.forget(key);
                return Some(callback);
            }
            (&Data::Contiguous { length, .. }, Notify::Owner) if bytes.len() <= length => {
                operation.data.write(0, bytes);
                operation.summary = Summary { word: tag, length: bytes.len() };
                // A receive that has not matched owns nothing.
                mem::forget(mem::replace(&mut operation.work, Work::Finished));
            }
            _ => self.fill(key, tag, bytes),
        }
        None
    }

    /// The same, in memory that is ours already.
    pub(super) fn on_tagged_buffer(&mut self, id: ConnectionId, tag: u64, bytes: Vec<u8>) {
        self.connections[id].ledger.tagged.count(bytes.len());
        match self.take_receive(tag) {
            Some(key) => {
                self.fill(key, tag, &bytes);
                self.buffers.give(bytes);
            }
            None => {
                self.keep(id, tag, Bytes::Pooled(bytes), Contents::Data);
            }
        }
    }

    /// The receive, if there is one, for an eager message of `length` bytes that has begun.
    pub(super) fn match_fragments(
        &mut self,
        id: ConnectionId,
        tag: u64,
        length: usize,
    ) -> Option<Key> {
        let key = self.take_receive(tag)?;
        self.connections[id].ledger.tagged.count(length);
        self.bind(key, id);
        let operation = &mut self.operations[key];
        (operation.summary, operation.end) = (Summary { word: tag, length }, length);
        *self.stage(key) = Stage::Filling;
        Some(key)
    }

    pub(super) fn on_tag_announced(
        &mut self,
        id: ConnectionId,
        tag: u64,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let announcement = self.check_announcement(id, bytes)?;
        self.connections[id].ledger.tagged.count(announcement.length);
        if let Some(key) = self.take_receive(tag) {
            self.claim(id, key, tag, &announcement);
        } else if let Some(place) = self.keep_copy(id, tag, bytes, Contents::Announcement) {
            self.connections[id].claims.insert(announcement.send, Claim::Unexpected(place));
        }
        Ok(())
    }

    /// The last byte for a receive has arrived from `id`.
    pub(super) fn on_filled(&mut self, id: ConnectionId, key: Key) {
        let connection = &mut self.connections[id];
        let Work::Receive(Receive { stage, .. }) = &mut self.operations[key].work else { return };
        match *stage {
            Stage::Filling => drop(
                connection.assembly.take_if(|a| matches!(*a, Assembly::Matched(k) if k == key)),
            ),
            Stage::Claimed { send } => {
                connection.claims.remove(&send);
                connection.stripes.remove(&key);
            }
            _ => return,
        }
        self.mark_filled(key);
        self.release(key);
    }

    pub(super) fn mark_filled(&mut self, key: Key) {
        *self.stage(key) = Stage::Filled;
        let operation = &mut self.operations[key];
        if let Err(error) = check_fit(&operation.data, operation.summary) {
            operation.set_error(error);
        }
    }

    pub(super) fn stage(&mut self, key: Key) -> &mut Stage {
        match &mut self.operations[key].work {
            Work::Receive(receive) => &mut receive.stage,
            _ => unreachable!("it is a receive"),
        }
    }

    #[inline(never)]
    fn fill(&mut self, key: Key, tag: u64, bytes: &[u8]) {
        let operation = &mut self.operations[key];
        match copy_whole(&mut operation.data, tag, bytes) {
            Ok(summary) => operation.summary = summary,
            Err(error) => operation.set_error(error),
        }
        self.finish(key);
    }
}

/// Copies a whole message into `data`, or as much of it as fits.
#[inline(always)]
pub(crate) fn copy_whole(data: &mut Data, word: u64, bytes: &[u8]) -> Result<Summary> {
    data.write(0, bytes);
    check_fit(data, Summary { word, length: bytes.len() })
}

#[inline(always)]
fn check_fit(data: &Data, summary: Summary) -> Result<Summary> {
    let (Summary { word: tag, length }, capacity) = (summary, data.len());
    if length > capacity {
        return Err(Error::Truncated { tag, length, capacity });
    }
    data.check().map(|()| summary)
}
