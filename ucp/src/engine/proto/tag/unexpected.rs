//! Keeping unexpected messages, and counting their memory for flow control.
#![forbid(unsafe_code)]

use std::mem;
use std::ops::Deref;

use ucs::log_warn;

use super::queues::{MessageIndex, UnexpectedQueue};
use crate::engine::proto::flow;
use crate::engine::proto::rndv::{self, Rts};
use crate::engine::proto::watch::{self, Subject};
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::{Error, Result, TagFilter};

pub(super) struct UnexpectedMessage {
    pub bytes: Bytes,
    sender: ConnectionId,
    /// The low bits of the sender's serial number, which tell it from a later connection with its id.
    serial: u16,
    /// Whether the message is [abandoned](flow) once its connection has been freed.
    can_be_abandoned: bool,
    pub contents: Contents,
    /// The message's number in the order of arrival.
    pub arrival: u64,
}

/// The sender of a message that has been [returned](super::returned), which counts towards no share.
const NO_SENDER: ConnectionId = ConnectionId::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contents {
    Data,
    Rts,
    /// An RTS whose data has been recalled, and has yet to come.
    RecalledRts,
    /// A placeholder for a message that is arriving in the buffer of a dropped receive.
    Arriving,
    /// A placeholder for a message that a dropped receive could not give back.
    Spoilt,
}

impl UnexpectedMessage {
    /// The sender, if the bytes are an RTS and not the data.
    pub(super) fn rts_sender(&self) -> Option<ConnectionId> {
        matches!(self.contents, Contents::Rts | Contents::RecalledRts).then_some(self.sender)
    }

    fn live_sender(&self, engine: &Engine) -> Option<ConnectionId> {
        let connection = engine.connections.get(self.sender)?;
        (connection.serial as u16 == self.serial).then_some(self.sender)
    }

    /// The length of the message's data.
    pub(super) fn length(&self) -> usize {
        match self.contents {
            Contents::Data => self.bytes.len(),
            Contents::Rts | Contents::RecalledRts => Rts::checked(&self.bytes).length,
            Contents::Arriving | Contents::Spoilt => parse_placeholder(&self.bytes).1,
        }
    }
}

pub(super) enum Bytes {
    Inline(u8, [u8; Self::INLINE]),
    Pooled(Vec<u8>),
}

impl Bytes {
    const INLINE: usize = 23;

    /// Copies `payload`. If there is no memory for that, the connection fails.
    #[inline(always)]
    fn copy(engine: &mut Engine, id: ConnectionId, payload: &[u8]) -> Option<Self> {
        Some(if payload.len() <= Self::INLINE {
            let mut bytes = [0; Self::INLINE];
            bytes[..payload.len()].copy_from_slice(payload);
            Self::Inline(payload.len() as u8, bytes)
        } else {
            let taken = engine.buffers.take(payload.len());
            let mut bytes = taken.map_err(|error| engine.set_failed(id, error.into())).ok()?;
            bytes.extend_from_slice(payload);
            Self::Pooled(bytes)
        })
    }

    pub(super) fn placeholder(dropped: OperationId, length: usize) -> Self {
        let mut bytes = [0; Self::INLINE];
        frame::write(&[dropped.to_bits(), length as u64], &mut bytes);
        Self::Inline(16, bytes)
    }

    /// The memory that a message with these bytes takes.
    fn load(&self) -> usize {
        UnexpectedQueue::<UnexpectedMessage>::OVERHEAD
            + if let Self::Pooled(bytes) = self { bytes.capacity() } else { 0 }
    }
}

/// The dropped receive, and the length of its message.
pub(super) fn parse_placeholder(bytes: &[u8]) -> (OperationId, usize) {
    let [dropped, length] = frame::split(bytes).expect("a placeholder has two numbers").0;
    (OperationId::from_bits(dropped).expect("they begin with an id"), length as usize)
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

#[inline(never)]
pub(super) fn keep_copy(
    engine: &mut Engine,
    id: ConnectionId,
    tag: u64,
    payload: &[u8],
    contents: Contents,
) -> Option<MessageIndex> {
    let bytes = Bytes::copy(engine, id, payload)?;
    Some(keep(engine, id, tag, bytes, contents))
}

pub(super) fn keep(
    engine: &mut Engine,
    id: ConnectionId,
    tag: u64,
    bytes: Bytes,
    contents: Contents,
) -> MessageIndex {
    if let Some(excess) = flow::excess_abandoned(engine) {
        discard_abandoned(engine, excess);
    }
    let can_be_abandoned = flow::can_abandon(engine, id);
    let (connection, load) = (&mut engine.connections[id], bytes.load());
    let (serial, arrival) = (connection.serial as u16, engine.protocols.tag.ring.next_arrival());
    let message =
        UnexpectedMessage { bytes, sender: id, serial, can_be_abandoned, contents, arrival };
    connection.stats.unexpected.count(message.length());
    flow::charge_message(engine, id, load);
    watch::notify(engine, Subject::Unexpected, &Ok(()));
    engine.protocols.tag.unexpected.push(tag, message)
}

/// Discards about `excess` bytes of abandoned messages, the oldest first. A connection loses all of its
/// messages or none, so that no receive gets one past a gap.
#[cold]
fn discard_abandoned(engine: &mut Engine, mut excess: usize) {
    let (queue, mut senders) = (&engine.protocols.tag.unexpected, foldhash::HashSet::default());
    let is_discarded = |&index: &MessageIndex| {
        let message = queue.get(index);
        let sender = (message.sender, message.serial);
        let is_discarded = senders.contains(&sender)
            || excess > 0 && message.can_be_abandoned && message.live_sender(engine).is_none();
        if is_discarded {
            senders.insert(sender);
            excess = excess.saturating_sub(message.bytes.load());
        }
        is_discarded
    };
    let indices: Vec<_> = queue.indices().filter(is_discarded).collect();
    let count = indices.len() as u64;
    for message in engine.protocols.tag.unexpected.remove_all(indices) {
        free(engine, message);
    }
    // A later connection may have a message's id and serial bits. Those bytes are not looked for again.
    flow::discharge_abandoned(engine, excess);
    engine.stats.dropped_messages += count;
    log_warn!(
        "past UCX_MAX_UNEXPECTED, discarding {count} tagged messages that no receive has matched, from \
         connections that have ended and whose endpoints the program has dropped"
    );
}

/// Puts a message back among those that arrived around it.
pub(super) fn restore(
    engine: &mut Engine,
    tag: u64,
    bytes: Bytes,
    contents: Contents,
    arrival: u64,
) -> MessageIndex {
    flow::charge_returned(engine, bytes.load());
    let message = UnexpectedMessage {
        bytes,
        sender: NO_SENDER,
        serial: 0,
        can_be_abandoned: false,
        contents,
        arrival,
    };
    engine.protocols.tag.unexpected.restore(tag, message, |message| message.arrival)
}

/// The first message that `filter` accepts, for a caller that cannot wait for a placeholder.
pub(super) fn find_present(engine: &mut Engine, filter: TagFilter) -> Result<Option<MessageIndex>> {
    let queue = &engine.protocols.tag.unexpected;
    let Some(index) = queue.find(filter) else { return Ok(None) };
    match queue.get(index).contents {
        Contents::Arriving => Ok(None),
        Contents::Spoilt => take(engine, index, |_, _, _| Err(super::returned::spoilt())),
        _ => Ok(Some(index)),
    }
}

/// Removes an unexpected message, and lets `consume` see its tag and its bytes.
pub(super) fn take<R>(
    engine: &mut Engine,
    index: MessageIndex,
    consume: impl FnOnce(&mut Engine, u64, &[u8]) -> R,
) -> R {
    let (tag, message) = engine.protocols.tag.unexpected.remove(index);
    let result = consume(engine, tag, &message.bytes);
    free(engine, message);
    result
}

#[inline(always)]
fn free(engine: &mut Engine, message: UnexpectedMessage) {
    let (sender, load) = (message.live_sender(engine), message.bytes.load());
    if sender.is_none() && message.can_be_abandoned {
        flow::discharge_abandoned(engine, load);
    }
    if let Bytes::Pooled(bytes) = message.bytes {
        engine.buffers.give(bytes);
    }
    flow::discharge_message(engine, sender, load);
}

pub(crate) fn discard(engine: &mut Engine, index: MessageIndex) {
    take(engine, index, |_, _, _| {});
}

/// Asks once for the data of the RTS at `index`. Fails if its sender has not offered that.
#[cold]
pub(super) fn recall(engine: &mut Engine, id: ConnectionId, index: MessageIndex) -> Result<()> {
    let message = engine.protocols.tag.unexpected.get_mut(index);
    let rts = Rts::checked(&message.bytes);
    let send = rts.recallable().ok_or(Error::TooLargeToTry { length: rts.length })?;
    if mem::replace(&mut message.contents, Contents::RecalledRts) == Contents::Rts {
        rndv::recall(engine, id, send);
    }
    Ok(())
}

/// Puts recalled data in the place of its RTS. If a receive has matched that meanwhile, the receive
/// asks for the data again by itself.
#[cold]
pub(crate) fn on_recall_data(engine: &mut Engine, id: ConnectionId, send: u64, data: &[u8]) {
    let Some(index) = rndv::find_unexpected(engine, id, send) else { return };
    let Some(bytes) = Bytes::copy(engine, id, data) else { return };
    let (message, load) = (engine.protocols.tag.unexpected.get_mut(index), bytes.load());
    message.contents = Contents::Data;
    let freed = mem::replace(&mut message.bytes, bytes).load();
    flow::charge_message(engine, id, load);
    flow::discharge_message(engine, Some(id), freed);
    watch::notify(engine, Subject::Unexpected, &Ok(()));
    rndv::acknowledge(engine, id, send, None);
}
