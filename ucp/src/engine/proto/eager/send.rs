//! Sending a tagged or active message: at once if it is small, and otherwise from the queue.

use std::mem;

use uct::{Flags, Outcome};

use crate::engine::connection::{Fragment, MessageHeader, Step, StepResult};
use crate::engine::operation::{Data, Manner, Operation, Options, Posted, Summary};
use crate::engine::proto::{Work, flow, rndv};
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::select::{MemoryKind, Protocol, RndvVariant, SendKey, SendMode, SendProtocol};
use crate::{Error, Features, Result};

/// A message that waits in the connection's queue.
pub(crate) struct EagerSend {
    /// The id and the header word (the tag, for a tagged message) of the first frame.
    id: u8,
    word: u64,
    /// The bytes that precede the data. A rendezvous sends only these, with the RTS appended.
    header: Vec<u8>,
    mode: SendMode,
    /// This is chosen at the head of the queue, since a send may be posted before any lane exists.
    protocol: Option<SendProtocol>,
    /// Whether only the sender can move the data of a rendezvous.
    needs_sender: bool,
}

impl EagerSend {
    pub(crate) fn header(&self) -> &[u8] {
        &self.header
    }

    pub(crate) fn take_header(&mut self) -> Vec<u8> {
        mem::take(&mut self.header)
    }

    pub(crate) fn describe(&self, length: usize) -> String {
        frame::describe_message(self.id, self.word, length)
    }
}

/// Sends a short tagged message, or returns `false` and does nothing.
#[inline(always)]
pub(crate) fn try_send_tag_short(
    engine: &mut Engine,
    id: ConnectionId,
    tag: u64,
    bytes: &[u8],
) -> bool {
    engine.features.contains(Features::TAG) && engine.try_send_short(id, frame::TAG, tag, bytes)
}

/// Sends a short active message that has no header, or returns `false` and does nothing.
#[inline(always)]
pub(crate) fn try_send_am_short(
    engine: &mut Engine,
    id: ConnectionId,
    handler: u16,
    bytes: &[u8],
) -> bool {
    engine.features.contains(Features::AM)
        && engine.try_send_short(id, frame::AM, frame::am_word(handler, 0), bytes)
}

#[inline(always)]
pub(crate) fn tag_header(engine: &Engine, tag: u64) -> Result<MessageHeader<'static>> {
    engine.require(Features::TAG)?;
    Ok(MessageHeader { id: frame::TAG, word: tag, bytes: &[] })
}

#[inline(always)]
pub(crate) fn am_header<'a>(
    engine: &Engine,
    handler: u16,
    bytes: &'a [u8],
) -> Result<MessageHeader<'a>> {
    engine.require(Features::AM)?;
    if bytes.len() > frame::MAX_AM_HEADER {
        return Err(Error::HeaderTooLong { length: bytes.len(), limit: frame::MAX_AM_HEADER });
    }
    Ok(MessageHeader { id: frame::AM, word: frame::am_word(handler, bytes.len()), bytes })
}

/// Sends a message, or a part of the stream, with the protocol that suits its size.
///
/// # Safety
/// The data must stay readable until the send ends.
#[inline(always)]
pub(crate) unsafe fn send(
    engine: &mut Engine,
    id: ConnectionId,
    header: MessageHeader<'_>,
    data: Data,
    options: Options,
) -> Result<Posted> {
    let data = match data.into_span() {
        // SAFETY: The caller promises that the data is readable.
        Ok(span) => match unsafe { engine.send_at_once(id, header, span, options) } {
            Outcome::Done => return Ok(Posted::Done(Summary::default())),
            Outcome::Later => return Ok(engine.await_batch(id, options.callback)),
            Outcome::NoRoom => span.into(),
        },
        Err(data) => data,
    };
    // Rebuild the arguments so that only the slow path spills them to the stack.
    let (header, options) = (MessageHeader { ..header }, Options { ..options });
    // SAFETY: The caller promises that the data stays readable.
    unsafe { send_in_mode(engine, id, header, data, SendMode::Auto, options) }
}

/// Sends an active message with the caller's choice of protocol and reply flag.
///
/// # Safety
/// The data must stay readable until the send ends.
#[inline(always)]
pub(crate) unsafe fn send_with_manner(
    engine: &mut Engine,
    id: ConnectionId,
    mut header: MessageHeader<'_>,
    data: Data,
    manner: Manner,
    options: Options,
) -> Result<Posted> {
    header.word |= if manner.wants_reply { frame::WANTS_REPLY } else { 0 };
    let is_small =
        || engine.connections[id].fits_fast_path(header.bytes.len().saturating_add(data.len()));
    let mode = match manner.is_rendezvous {
        Some(true) => SendMode::Rendezvous,
        Some(false) if !is_small() => SendMode::Eager,
        // SAFETY: The caller promises that the data stays readable.
        _ => return unsafe { send(engine, id, header, data, options) },
    };
    // SAFETY: The caller promises that the data stays readable.
    unsafe { send_in_mode(engine, id, header, data, mode, options) }
}

/// Queues a message, which will take the protocol that suits `mode` and its size.
///
/// # Safety
/// The data must stay readable until the send ends.
#[inline(never)]
pub(crate) unsafe fn send_in_mode(
    engine: &mut Engine,
    id: ConnectionId,
    MessageHeader { id: kind, word, bytes }: MessageHeader<'_>,
    data: Data,
    mode: SendMode,
    options: Options,
) -> Result<Posted> {
    if kind == frame::STREAM {
        return engine.post(id, Operation::new(Work::StreamSend, data), options);
    }
    let mut header = Vec::new();
    if !bytes.is_empty() {
        header = engine.buffers.take(bytes.len())?;
        header.extend_from_slice(bytes);
    }
    let is_buffered = options.flags.contains(Flags::UNTRACKED) && engine.context.0.is_drop_in;
    let mode = if mode == SendMode::Auto && is_buffered { SendMode::Buffered } else { mode };
    let send = EagerSend { id: kind, word, header, mode, protocol: None, needs_sender: false };
    engine.post(id, Operation::new(Work::EagerSend(send), data), options)
}

/// Sends a copy of `payload` now, or returns `false` and does nothing.
#[inline(always)]
pub(crate) fn try_send(
    engine: &mut Engine,
    id: ConnectionId,
    header: MessageHeader<'_>,
    payload: &[u8],
) -> Result<bool> {
    if send_copy(engine, id, header, payload) {
        return Ok(true);
    }
    try_send_slowly(engine, id, header, payload)
}

#[inline(always)]
fn send_copy(
    engine: &mut Engine,
    id: ConnectionId,
    header: MessageHeader<'_>,
    payload: &[u8],
) -> bool {
    // SAFETY: The payload is a slice.
    unsafe {
        engine.send_at_once(id, header, payload, Options::new().write_through()) == Outcome::Done
    }
}

#[cold]
fn try_send_slowly(
    engine: &mut Engine,
    id: ConnectionId,
    header: MessageHeader<'_>,
    payload: &[u8],
) -> Result<bool> {
    // Any throttle closes the fast path, even one that does not concern this kind of message.
    if engine.connections[id].is_throttled && !flow::forbids(&engine.connections[id], header.id) {
        let set_throttled = |engine: &mut Engine, is_throttled| {
            engine.connections[id].is_throttled = is_throttled;
            engine.connections[id].update_limits();
        };
        set_throttled(engine, false);
        let has_gone = send_copy(engine, id, header, payload);
        set_throttled(engine, true);
        if has_gone {
            return Ok(true);
        }
    }
    let (connection, length) = (&engine.connections[id], header.bytes.len() + payload.len());
    connection.status()?;
    if connection.exceeds_one_frame(length) {
        Err(Error::TooLargeToTry { length })
    } else {
        Ok(false)
    }
}

/// Sends the next frame of the message at the head of the queue.
pub(crate) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> StepResult {
    let done = engine.operations[op].done;
    if done == 0
        && let Some(step) = flow::hold_back(engine, id)
    {
        return Ok(step);
    }
    let protocol = match select_protocol(engine, id, op) {
        Ok(protocol) => protocol,
        Err(error) => return Ok(engine.fail_step(op, error)),
    };
    let EagerSend { id: kind, word, needs_sender, .. } = *engine.operations[op].work.eager_send();
    let first = Fragment {
        in_place: protocol == SendProtocol::Eager(Protocol::ZeroCopy),
        is_awaited: done > 0,
        ..Fragment::new(engine.connections[id].message_lane, kind, word)
    };
    let operation = &engine.operations[op];
    // A zero-copy send of several buffers takes a frame for each buffer.
    let fits_one_frame = operation.end <= engine.room(id, &first)
        && (!first.in_place || operation.data.contiguous().is_some())
        && operation.data.stages_whole();
    let total = [operation.end as u64];
    let fragment = match done {
        0 if fits_one_frame => Fragment { is_whole: true, ..first },
        0 => Fragment { id: kind | frame::FIRST, numbers: &total, ..first },
        _ => Fragment { id: frame::MIDDLE, ..first },
    };
    let step = engine.send_fragment(id, op, fragment)?;
    engine.spend_send_budget(engine.operations[op].done - done);
    engine.mark_sent(id);
    if step == Step::Last {
        engine.count_sent(id, op, protocol.reported());
        if let SendProtocol::Rendezvous(_) = protocol {
            engine.buffers.give(engine.operations[op].work.eager_send().take_header());
            rndv::on_rts_sent(engine, id, op, (kind, word), needs_sender);
        }
    }
    Ok(step)
}

/// Selects a message's protocol once. For a rendezvous it also appends the RTS to the header.
fn select_protocol(engine: &mut Engine, id: ConnectionId, op: OperationId) -> Result<SendProtocol> {
    let Operation { work, data, .. } = &mut engine.operations[op];
    let send = work.eager_send();
    if let Some(protocol) = send.protocol {
        return Ok(protocol);
    }
    let mode = match (send.mode, flow::forbids(&engine.connections[id], send.id)) {
        (SendMode::Auto, _) if send.id == frame::AM && !engine.context.0.is_drop_in => {
            SendMode::Active
        }
        (SendMode::Auto | SendMode::Buffered, true) => SendMode::Throttled,
        (SendMode::Rendezvous, true) => SendMode::Deferred,
        (mode, _) => mode,
    };
    let (datatype, length) = (data.class(), data.len());
    let key = SendKey { memory: rndv::memory_kind(engine, id, op), datatype, mode };
    let mut protocol = engine.connections[id].config().sends.lookup(key, length);
    if engine.has_withdrawable_data(op) {
        protocol = match protocol {
            SendProtocol::Eager(Protocol::ZeroCopy) => SendProtocol::Eager(Protocol::Fragmented),
            SendProtocol::Rendezvous(RndvVariant::Get | RndvVariant::Mapped) => {
                SendProtocol::Rendezvous(RndvVariant::Am)
            }
            other => other,
        };
    }
    if protocol == SendProtocol::Rendezvous(RndvVariant::Get)
        && key.memory != MemoryKind::Gpu
        && rndv::prefers_frames(engine, id, length)
    {
        protocol = SendProtocol::Rendezvous(RndvVariant::Am);
    }

    // The data must still fit one frame when it is recalled.
    if protocol == SendProtocol::Rendezvous(RndvVariant::Recallable)
        && engine.connections[id].redundancy.as_ref().is_some_and(|it| length > it.longest_frame)
    {
        protocol = SendProtocol::Rendezvous(RndvVariant::Am);
    }

    let operation = &mut engine.operations[op];
    let send = operation.work.eager_send();
    send.protocol = Some(protocol);
    operation.end = send.header.len() + length;
    if let SendProtocol::Rendezvous(variant) = protocol {
        let header = send.take_header();
        let (bytes, needs_sender) = rndv::append_rts(engine, id, op, variant, &header)?;
        engine.buffers.give(header);
        let operation = &mut engine.operations[op];
        operation.end = bytes.len();
        let send = operation.work.eager_send();
        (send.id, send.header, send.needs_sender) = (send.id | frame::RTS, bytes, needs_sender);
    }
    Ok(protocol)
}
