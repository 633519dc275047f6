//! Keeping unexpected messages.

use std::mem;
use std::ops::Deref;

use super::matching::{Place, Unexpected};
use super::throttle::Throttle;
use super::{Announcement, ConnectionId, Engine};

/// An unexpected message.
pub(super) struct Waiting {
    pub bytes: Bytes,
    /// The connection that brought it. The low bits of its serial number tell it from a later one.
    sender: (ConnectionId, u16, Contents),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contents {
    Data,
    Announcement,
    /// An announcement whose data has been asked for.
    Recalled,
}

impl Waiting {
    /// Its sender, if the bytes are an announcement rather than the data.
    pub(super) fn announcer(&self) -> Option<ConnectionId> {
        (self.sender.2 != Contents::Data).then_some(self.sender.0)
    }

    /// Says whether its data had yet to be asked for.
    pub(super) fn mark_recalled(&mut self) -> bool {
        mem::replace(&mut self.sender.2, Contents::Recalled) != Contents::Recalled
    }
    /// The length of the message's data.
    pub(super) fn length(&self) -> usize {
        self.announcer().map_or(self.bytes.len(), |_| Announcement::checked(&self.bytes).length)
    }
}

pub(super) enum Bytes {
    Inline(u8, [u8; Self::INLINE]),
    Pooled(Vec<u8>),
}

impl Bytes {
    const INLINE: usize = 23;

    fn load(&self) -> usize {
        Unexpected::<Waiting>::OVERHEAD
            + if let Self::Pooled(bytes) = self { bytes.capacity() } else { 0 }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(length, bytes) => &bytes[..usize::from(*length)],
            Self::Pooled(bytes) => bytes,
        }
    }
}

impl Engine {
    #[inline(never)]
    pub(super) fn keep_copy(
        &mut self,
        id: ConnectionId,
        tag: u64,
        payload: &[u8],
        contents: Contents,
    ) -> Option<Place> {
        let bytes = self.copy_to_keep(id, payload)?;
        Some(self.keep(id, tag, bytes, contents))
    }

    /// Puts a message's data in the place of its announcement, and says whether there was memory.
    pub(super) fn keep_instead(&mut self, id: ConnectionId, place: Place, payload: &[u8]) -> bool {
        let Some(bytes) = self.copy_to_keep(id, payload) else { return false };
        let (waiting, load) = (self.unexpected.get_mut(place), bytes.load());
        waiting.sender.2 = Contents::Data;
        let freed = mem::replace(&mut waiting.bytes, bytes).load();
        let share = &mut self.connections[id].share;
        share.messages = share.messages + load - freed;
        self.charge(id, load, Throttle::empty());
        self.discharge(Some(id), freed);
        self.tell_of_unexpected();
        true
    }

    #[inline(always)]
    fn copy_to_keep(&mut self, id: ConnectionId, payload: &[u8]) -> Option<Bytes> {
        Some(if payload.len() <= Bytes::INLINE {
            let mut bytes = [0; Bytes::INLINE];
            bytes[..payload.len()].copy_from_slice(payload);
            Bytes::Inline(payload.len() as u8, bytes)
        } else {
            let taken = self.buffers.take(payload.len());
            let mut bytes = taken.map_err(|error| self.doom(id, error.into())).ok()?;
            bytes.extend_from_slice(payload);
            Bytes::Pooled(bytes)
        })
    }

    pub(super) fn keep(
        &mut self,
        id: ConnectionId,
        tag: u64,
        bytes: Bytes,
        contents: Contents,
    ) -> Place {
        let (connection, load) = (&mut self.connections[id], bytes.load());
        let waiting = Waiting { bytes, sender: (id, connection.serial as u16, contents) };
        connection.share.messages += load;
        connection.ledger.unexpected.count(waiting.length());
        self.charge(id, load, Throttle::TAGGED_DATA);
        self.tell_of_unexpected();
        self.unexpected.push(tag, waiting)
    }

    /// Removes an unexpected message, and lets `consume` see its tag and bytes.
    pub(super) fn take_unexpected<R>(
        &mut self,
        place: Place,
        consume: impl FnOnce(&mut Self, u64, &[u8]) -> R,
    ) -> R {
        let (tag, Waiting { bytes, sender: (id, serial, _) }) = self.unexpected.remove(place);
        let (result, load) = (consume(self, tag, &bytes), bytes.load());
        if let Bytes::Pooled(bytes) = bytes {
            self.buffers.give(bytes);
        }
        let sender =
            self.connections.get_mut(id).filter(|it| it.serial as u16 == serial).map(|it| {
                it.share.messages = it.share.messages.saturating_sub(load);
                id
            });
        self.discharge(sender, load);
        result
    }
}
