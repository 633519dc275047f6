//! Messages that the program has taken out of matching, or kept from a handler, to receive later.

use ucs::Status;
use ucs::ptr_map::Key;

use super::posting::{Options, Posted, Summary};
use super::rendezvous::Claim;
use super::tags::{Stage, copy_whole};
use super::{Announcement, ConnectionId, Data, Engine};
use crate::{Error, Features, Result, TagFilter};

pub(crate) struct Held {
    pub summary: Summary,
    /// The data, or its announcement.
    pub bytes: Vec<u8>,
    /// For an announcement, a receive without a buffer. It fails as any other would, if the send is
    /// withdrawn or its connection ends.
    pub receive: Option<Key>,
}

impl Engine {
    pub(crate) fn probe(&self, filter: TagFilter) -> Result<Option<Summary>> {
        self.require(Features::TAG)?;
        let messages = &self.unexpected;
        let summarize =
            |place| Summary { word: messages.tag(place), length: messages.get(place).length() };
        Ok(messages.find(filter).map(summarize))
    }

    pub(crate) fn hold_tagged(&mut self, filter: TagFilter) -> Result<Option<Held>> {
        self.require(Features::TAG)?;
        let Some(place) = self.unexpected.find(filter) else { return Ok(None) };
        let waiting = self.unexpected.get(place);
        let (announcer, room) = (waiting.announcer(), self.buffers.take(waiting.bytes.len())?);
        Ok(Some(
            self.take_unexpected(place, |engine, tag, bytes| {
                engine.hold(tag, bytes, announcer, room)
            }),
        ))
    }

    /// Keeps the body of an active message.
    pub(crate) fn hold_active(
        &mut self,
        body: &[u8],
        announcer: Option<ConnectionId>,
    ) -> Result<Held> {
        let room = self.buffers.take(body.len())?;
        Ok(self.hold(0, body, announcer, room))
    }

    fn hold(
        &mut self,
        word: u64,
        body: &[u8],
        announcer: Option<ConnectionId>,
        mut bytes: Vec<u8>,
    ) -> Held {
        bytes.extend_from_slice(body);
        let receive = announcer.map(|id| {
            let (key, send) =
                (self.add_receive(Data::NONE, None), Announcement::checked(body).send);
            *self.stage(key) = Stage::Held { send };
            self.bind(key, id);
            self.connections[id].claims.insert(send, Claim::Receive(key));
            key
        });
        let length = announcer.map_or(body.len(), |_| Announcement::checked(body).length);
        Held { summary: Summary { word, length }, bytes, receive }
    }

    /// # Safety
    /// The data must stay writable until the receive ends.
    pub(crate) unsafe fn receive_held(
        &mut self,
        held: &mut Held,
        mut data: Data,
        options: Options,
    ) -> Result<Posted> {
        let Some(key) = held.receive.take() else {
            return copy_whole(&mut data, held.summary.word, &held.bytes).map(Posted::Done);
        };
        if let Some(id) = self.operations[key].connection {
            self.unbind(key);
            self.operations[key].data = data;
            self.claim(id, key, held.summary.word, &Announcement::checked(&held.bytes));
            self.dispatch(id);
        }
        self.hand_over_rendezvous(key, options)
    }

    /// Declines the data if it has not been received, and takes the memory back.
    pub(crate) fn drop_held(&mut self, held: &mut Held, failure: Option<Status>) {
        if let Some(key) = held.receive.take() {
            if let Some(id) = self.operations[key].connection {
                self.connections[id].claims.remove(&Announcement::checked(&held.bytes).send);
                self.decline(id, &held.bytes, failure);
                self.fail(key, Error::Cancelled);
                self.dispatch(id);
            }
            self.collect(key);
        }
        self.buffers.give(std::mem::take(&mut held.bytes));
    }
}
