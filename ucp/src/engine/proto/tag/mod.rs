//! Tag matching.
//!
//! A receive waits in the [`ring`] or in the expected queue, and a message that finds no receive
//! waits in the [`unexpected`] queue. An RTS is matched like any other message, and is then handed
//! to [`rndv`] with its receive. A receive that is dropped has its message [`returned`].

mod held;
mod queues;
mod returned;
mod ring;
#[cfg(test)]
mod tests;
mod unexpected;

use std::hint::cold_path;
use std::mem;

use ucs::clock::Moment;

pub(crate) use self::held::{Held, drop_held, probe, receive_held, take};
use self::queues::{ExpectedQueue, MessageIndex, UnexpectedQueue};
use self::returned::Returned;
pub(crate) use self::returned::give_back;
pub(super) use self::returned::{cancel_heir, on_returned, withdraw_buffer};
use self::ring::{Offered, PostedRing};
pub(crate) use self::ring::{
    RingStatus, has_ended_in_ring, is_in_ring, materialize, materialize_all, resolve, try_complete,
};
use self::unexpected::{Bytes, Contents, UnexpectedMessage};
pub(super) use self::unexpected::{discard, on_recall_data};
use crate::engine::frame::Violation;
use crate::engine::operation::{
    Callback, Completion, Data, Delivery, Operation, Options, Posted, Posting, Slots, Summary,
    Token,
};
use crate::engine::proto::Work;
use crate::engine::proto::rndv::{self, Cancelled, Rts};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::{Error, Features, Result, TagFilter};

pub(crate) struct WorkerState {
    expected: ExpectedQueue<OperationId>,
    ring: PostedRing,
    unexpected: UnexpectedQueue<UnexpectedMessage>,
    /// The number in the order of arrival of each matched receive's message.
    arrivals: Slots<u64>,
    returned: foldhash::HashMap<OperationId, Returned>,
}

impl WorkerState {
    pub(super) fn new() -> Self {
        let (expected, unexpected) = (ExpectedQueue::new(), UnexpectedQueue::new());
        let (arrivals, returned) = Default::default();
        Self { expected, ring: PostedRing::new(), unexpected, arrivals, returned }
    }
}

// The program's side.

/// Posts a receive into the ring, or does nothing.
///
/// # Safety
/// The buffer must stay writable until the receive ends.
#[inline(always)]
pub(crate) unsafe fn try_post(
    engine: &mut Engine,
    buffer: *mut [u8],
    filter: TagFilter,
    callback: Option<Callback>,
) -> Option<Token> {
    if !engine.features.contains(Features::TAG) || !engine.protocols.tag.unexpected.is_empty() {
        return None;
    }
    engine.protocols.tag.ring.push(buffer, filter, callback).map(Token)
}

/// # Safety
/// The data must stay writable until the receive ends.
#[inline(always)]
pub(crate) unsafe fn receive(
    engine: &mut Engine,
    data: Data,
    filter: TagFilter,
    options: Options,
) -> Result<Posted> {
    let data = match data.into_span() {
        // SAFETY: The caller promises that the buffer stays writable.
        Ok(span) => match unsafe { try_post(engine, span, filter, options.callback) } {
            Some(token) => return Ok(Posted::Pending(token)),
            None => span.into(),
        },
        Err(data) => data,
    };
    // Rebuild the options so that only the slow path spills them to the stack.
    receive_slowly(engine, data, filter, Options { ..options })
}

#[inline(never)]
fn receive_slowly(
    engine: &mut Engine,
    mut data: Data,
    filter: TagFilter,
    options: Options,
) -> Result<Posted> {
    engine.require(Features::TAG)?;
    let Some(index) = engine.protocols.tag.unexpected.find(filter) else {
        engine.admit()?;
        let posting = ring::next_posting(engine, filter);
        let operation = Operation::with_callback(Work::TagReceive(posting), data, options.callback);
        let op = engine.operations.insert(operation);
        engine.protocols.tag.expected.push(filter, posting.order.get(), op);
        return Ok(Posted::Pending(Token(op)));
    };
    let message = engine.protocols.tag.unexpected.get(index);
    let rts_sender = message.rts_sender();
    if message.contents == Contents::Data && !options.is_returnable {
        let received = unexpected::take(engine, index, |_, tag, bytes| data.receive(tag, bytes));
        return received.map(Posted::Done);
    }
    // The receive needs its place in the posting order, to be reposted if the sender cancels.
    let posting = ring::next_posting(engine, filter);
    let op = engine.operations.insert(Operation::new(Work::TagReceive(posting), data));
    match_unexpected(engine, op, index);
    rts_sender.into_iter().for_each(|id| _ = engine.dispatch(id));
    if options.is_returnable {
        Ok(Posted::Pending(Token(op)))
    } else {
        engine.posted_for_progress(op, options)
    }
}

/// Copies out an unexpected eager message. If the match is an RTS, this tries to recall its data.
pub(crate) fn try_receive(
    engine: &mut Engine,
    buffer: &mut [u8],
    filter: TagFilter,
) -> Result<Option<Summary>> {
    engine.require(Features::TAG)?;
    let Some(index) = unexpected::find_present(engine, filter)? else { return Ok(None) };
    if let Some(id) = engine.protocols.tag.unexpected.get(index).rts_sender() {
        return unexpected::recall(engine, id, index).map(|()| None);
    }
    let mut data = Data::from(&raw mut *buffer);
    unexpected::take(engine, index, |_, tag, bytes| data.receive(tag, bytes)).map(Some)
}

pub(super) fn cancel(engine: &mut Engine, op: OperationId, posting: Posting) {
    engine.protocols.tag.expected.remove(posting.filter, posting.order.get());
    engine.fail(op, Error::Cancelled);
}

// The peer's side.

/// Matches a whole eager message. If it fits a contiguous receive that has a callback, the receive
/// ends here, and the caller must run the returned callback.
#[inline(always)]
pub(crate) fn on_message(
    engine: &mut Engine,
    id: ConnectionId,
    tag: u64,
    bytes: &[u8],
) -> Option<Delivery> {
    let state = &mut engine.protocols.tag;
    // Older receives go first, and so do callbacks that are queued already.
    let is_ring_first = state.expected.is_empty() && engine.upcalls.is_empty();
    let offered = if is_ring_first { state.ring.offer(tag, bytes) } else { Offered::Unmatched };
    let callback = match offered {
        Offered::Due(callback) => callback,
        Offered::Stored => return None,
        Offered::Unmatched => {
            cold_path();
            match_slowly(engine, id, tag, bytes)?
        }
    };
    Some(Delivery::Received(callback, Summary { word: tag, length: bytes.len() }))
}

#[inline(never)]
fn match_slowly(engine: &mut Engine, id: ConnectionId, tag: u64, bytes: &[u8]) -> Option<Callback> {
    let state = &mut engine.protocols.tag;
    let was_offered = state.expected.is_empty();
    let older = state.expected.take(tag);
    if !was_offered && older.is_none() && engine.upcalls.is_empty() {
        match state.ring.offer(tag, bytes) {
            Offered::Due(callback) => return Some(callback),
            Offered::Stored => return None,
            Offered::Unmatched => {}
        }
    }
    let Some(op) = older.or_else(|| take_from_ring(engine, tag)) else {
        unexpected::keep_copy(engine, id, tag, bytes, Contents::Data);
        return None;
    };
    number_arrival(engine, op);
    let operation = &mut engine.operations[op];
    match (&operation.data, &operation.completion) {
        (&Data::Contiguous { length, .. }, &Completion::Callback(callback))
            if bytes.len() <= length && engine.upcalls.is_empty() =>
        {
            operation.data.write(0, bytes);
            engine.operations.forget(op);
            return Some(callback);
        }
        (&Data::Contiguous { length, .. }, Completion::Owner) if bytes.len() <= length => {
            operation.data.write(0, bytes);
            operation.summary = Summary { word: tag, length: bytes.len() };
            // The state of a receive that has not matched owns nothing, so it needs no drop.
            mem::forget(mem::replace(&mut operation.work, Work::Finished));
        }
        _ => fill(engine, op, tag, bytes),
    }
    None
}

/// Matches a whole eager message that has been reassembled in a buffer of ours.
pub(super) fn on_buffered_message(engine: &mut Engine, id: ConnectionId, tag: u64, bytes: Vec<u8>) {
    engine.connections[id].stats.tagged.count(bytes.len());
    match take_receive(engine, tag) {
        Some(op) => {
            fill(engine, op, tag, &bytes);
            engine.buffers.give(bytes);
        }
        None => _ = unexpected::keep(engine, id, tag, Bytes::Pooled(bytes), Contents::Data),
    }
}

pub(super) fn on_rts(
    engine: &mut Engine,
    id: ConnectionId,
    tag: u64,
    bytes: &[u8],
) -> Result<(), Violation> {
    let rts = rndv::check_rts(engine, id, bytes)?;
    engine.connections[id].stats.tagged.count(rts.length);
    if let Some(op) = take_receive(engine, tag) {
        rndv::start_receive(engine, id, op, tag, &rts);
    } else if let Some(index) = unexpected::keep_copy(engine, id, tag, bytes, Contents::Rts) {
        rndv::mark_unexpected(engine, id, &rts, index);
    }
    Ok(())
}

/// Discards a cancelled RTS, or reposts or fails the receive that had matched it.
pub(super) fn on_rts_cancel(
    engine: &mut Engine,
    id: ConnectionId,
    send: u64,
    [is_final]: [u64; 1],
) {
    match rndv::on_rts_cancel(engine, id, send, is_final == 1) {
        Cancelled::Nothing => {}
        Cancelled::Unexpected(index) => discard(engine, index),
        Cancelled::Receive(op, None) => {
            returned::on_cancelled(engine, op);
            engine.fail(op, Error::Cancelled);
        }
        Cancelled::Receive(op, Some(posting)) => repost(engine, op, posting),
    }
}

/// Has a receive that has lost its message match another.
fn repost(engine: &mut Engine, op: OperationId, posting @ Posting { filter, order }: Posting) {
    let operation = &mut engine.operations[op];
    (operation.work, operation.done) = (Work::TagReceive(posting), 0);
    match engine.protocols.tag.unexpected.find(filter) {
        Some(index) => match_unexpected(engine, op, index),
        None => engine.protocols.tag.expected.restore(filter, order.get(), op),
    }
}

/// Takes the earliest receive that accepts `tag`, for a message that arrives now.
pub(super) fn take_receive(engine: &mut Engine, tag: u64) -> Option<OperationId> {
    let op = engine.protocols.tag.expected.take(tag).or_else(|| take_from_ring(engine, tag));
    op.inspect(|&op| number_arrival(engine, op))
}

#[inline]
fn number_arrival(engine: &mut Engine, op: OperationId) {
    let state = &mut engine.protocols.tag;
    state.arrivals.set(op, state.ring.next_arrival());
}

/// Takes the ring's earliest receive that accepts `tag`. The expected queue must have no match.
fn take_from_ring(engine: &mut Engine, tag: u64) -> Option<OperationId> {
    while let Some(filter) = engine.protocols.tag.ring.oldest_filter() {
        ring::materialize_oldest(engine);
        if filter.matches(tag) {
            return engine.protocols.tag.expected.take(tag);
        }
    }
    None
}

fn match_unexpected(engine: &mut Engine, op: OperationId, index: MessageIndex) {
    let message = engine.protocols.tag.unexpected.get(index);
    let (rts_sender, contents) = (message.rts_sender(), message.contents);
    engine.protocols.tag.arrivals.set(op, message.arrival);
    unexpected::take(engine, index, |engine, tag, bytes| match (rts_sender, contents) {
        (Some(id), _) => rndv::start_receive(engine, id, op, tag, &Rts::checked(bytes)),
        (_, Contents::Arriving) => {
            returned::inherit(engine, op, unexpected::parse_placeholder(bytes).0)
        }
        (_, Contents::Spoilt) => {
            let length = unexpected::parse_placeholder(bytes).1;
            engine.operations[op].summary = Summary { word: tag, length };
            engine.fail(op, returned::spoilt());
        }
        (None, _) => fill(engine, op, tag, bytes),
    });
}

/// Copies a whole message into a receive, and completes the receive.
#[inline(never)]
fn fill(engine: &mut Engine, op: OperationId, tag: u64, bytes: &[u8]) {
    let operation = &mut engine.operations[op];
    operation.summary = Summary { word: tag, length: bytes.len() };
    if let Err(error) = operation.data.receive(tag, bytes) {
        operation.set_error(error);
    }
    engine.finish(op);
}

// What progress and the statistics need.

#[inline(always)]
pub(crate) fn tick(engine: &mut Engine) {
    engine.protocols.tag.ring.tick();
}

/// Timestamps the receives in the ring, for stall reports.
pub(crate) fn stamp(engine: &mut Engine) {
    engine.protocols.tag.ring.stamp();
}

/// The filter, size and timestamp of each receive in the ring, as of the last [`stamp`].
pub(crate) fn waiting_in_ring(engine: &Engine) -> impl Iterator<Item = (TagFilter, usize, Moment)> {
    engine.protocols.tag.ring.waiting()
}

/// How many receives in the ring wait for a message, and how many hold an uncollected result.
pub(crate) fn ring_counts(engine: &Engine) -> (usize, usize) {
    engine.protocols.tag.ring.count()
}

pub(crate) fn unexpected_count(engine: &Engine) -> usize {
    engine.protocols.tag.unexpected.len()
}

pub(crate) fn describe(filter: TagFilter, length: usize) -> String {
    let tags = match filter.mask() {
        0 => "any tag".to_owned(),
        u64::MAX => format!("tag {:#x}", filter.tag()),
        mask => format!("tag {:#x} under mask {mask:#x}", filter.tag()),
    };
    format!("receive of up to {length} bytes with {tags}")
}
