//! Receiving a tagged or active message: reassembling its fragments, and passing it on when it is whole.

use std::mem;

use uct::{Buffer, Message};

use crate::engine::connection::Connection;
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Delivery, Summary};
use crate::engine::proto::{Destination, Work, am, flow, tag};
use crate::engine::{ConnectionId, Engine, OperationId};

/// The most memory that is reserved on the strength of a first fragment's length. Beyond this, the
/// buffer grows as the bytes arrive.
const FIRST_RESERVATION: usize = 1 << 20;

/// Where the fragments of a message are going.
pub(super) enum Assembly {
    /// The message has matched this receive.
    Matched(OperationId),
    /// The message goes into a buffer of ours, and is matched when it is whole. That keeps the
    /// order of messages.
    Buffered { id: u8, word: u64, length: usize, bytes: Vec<u8> },
}

fn assembly(engine: &mut Engine, id: ConnectionId) -> &mut Option<Assembly> {
    &mut engine.connections[id].protocols.eager.assembly
}

pub(crate) fn is_assembling(connection: &Connection) -> bool {
    connection.protocols.eager.assembly.is_some()
}

/// Passes on a message, or an RTS, of which every byte is here. `kind` is its frame's id.
pub(crate) fn on_message(
    engine: &mut Engine,
    id: ConnectionId,
    kind: u8,
    word: u64,
    bytes: &[u8],
) -> Result<Option<Delivery>, Violation> {
    let is_rts = kind & frame::RTS != 0;
    if kind & frame::AM != 0 {
        return am::on_message(engine, id, word, bytes, is_rts).map(Some);
    }
    if is_rts {
        return tag::on_rts(engine, id, word, bytes).map(|()| None);
    }
    engine.connections[id].stats.tagged.count(bytes.len());
    Ok(tag::on_message(engine, id, word, bytes))
}

/// Returns the destination and the first bytes of a fragment, or of a whole message whose body is
/// still arriving.
pub(crate) fn on_fragment<'a>(
    engine: &mut Engine,
    id: ConnectionId,
    message: Message<'a>,
) -> Result<(Destination, &'a [u8]), Violation> {
    let mut bytes = message.payload;
    if message.id < frame::FIRST {
        begin(engine, id, message, bytes.len() + message.remaining)?;
    } else if message.id < frame::MIDDLE {
        let length;
        ([length], bytes) = frame::split(bytes)?;
        begin(engine, id, message, length as usize)?;
    }
    let (missing, destination) = match &engine.connections[id].protocols.eager.assembly {
        None => return Err(Violation("a fragment of no message")),
        Some(Assembly::Buffered { length, bytes, .. }) => {
            (length.saturating_sub(bytes.len()), Destination::Assembly)
        }
        &Some(Assembly::Matched(op)) => {
            let (offset, end) = (engine.operations[op].done, engine.operations[op].end);
            (end.saturating_sub(offset), Destination::Operation { op, offset })
        }
    };
    if bytes.len() + message.remaining > missing {
        return Err(Violation("a message outgrew its length"));
    }
    Ok((destination, bytes))
}

fn begin(
    engine: &mut Engine,
    id: ConnectionId,
    first: Message<'_>,
    length: usize,
) -> Result<(), Violation> {
    if assembly(engine, id).is_some() {
        return Err(Violation("a message began inside another"));
    }
    let (kind, word) = (first.id & !frame::FIRST, first.word);
    let receive = (kind == frame::TAG).then(|| tag::take_receive(engine, word)).flatten();
    *assembly(engine, id) = Some(match receive {
        Some(op) => {
            engine.connections[id].stats.tagged.count(length);
            engine.bind(op, id);
            let operation = &mut engine.operations[op];
            (operation.summary, operation.end) = (Summary { word, length }, length);
            operation.work = Work::EagerReceive;
            Assembly::Matched(op)
        }
        None if length > flow::longest_message(engine) => {
            return Err(Violation("an eager message with no receive is above UCX_MAX_OVERRUN"));
        }
        None => {
            let bytes = engine.buffers.take(length.min(FIRST_RESERVATION)).unwrap_or_default();
            Assembly::Buffered { id: kind, word, length, bytes }
        }
    });
    Ok(())
}

/// The buffer of the message that is being reassembled, with room for `more` bytes.
fn reserve(
    engine: &mut Engine,
    id: ConnectionId,
    more: usize,
) -> Option<ucs::Result<&mut Vec<u8>>> {
    let Some(Assembly::Buffered { bytes, .. }) = assembly(engine, id) else { return None };
    let size = bytes.len() + more;
    Some(bytes.try_reserve(more).map(|()| bytes).map_err(|_| ucs::Error::out_of_memory(size)))
}

/// Appends `bytes` to the message that is being reassembled.
pub(crate) fn store_fragment(engine: &mut Engine, id: ConnectionId, bytes: &[u8]) {
    match reserve(engine, id, bytes.len()) {
        Some(Ok(buffer)) => buffer.extend_from_slice(bytes),
        Some(Err(error)) => engine.set_failed(id, error.into()),
        None => {}
    }
}

/// Appends what has arrived on `lane`, up to `most` bytes, and returns the count.
pub(crate) fn read_fragment(
    engine: &mut Engine,
    id: ConnectionId,
    lane: usize,
    most: usize,
) -> Option<ucs::Result<usize>> {
    let buffer = reserve(engine, id, most)?.map(mem::take);
    Some(buffer.and_then(|mut buffer| {
        let room = Buffer::new(buffer.spare_capacity_mut().as_mut_ptr().cast(), most);
        // SAFETY: The room has just been reserved.
        let count = unsafe { engine.read_body(id, lane, room) }?;
        // SAFETY: The transport has written that many bytes.
        unsafe { buffer.set_len(buffer.len() + count) };
        if let Some(Assembly::Buffered { bytes, .. }) = assembly(engine, id) {
            *bytes = buffer;
        }
        Ok(count)
    }))
}

/// Passes the buffered message on if all of it has arrived.
pub(crate) fn on_fragment_stored(
    engine: &mut Engine,
    id: ConnectionId,
) -> Result<Option<Delivery>, Violation> {
    let is_whole = |assembly: &mut Assembly| match assembly {
        Assembly::Buffered { length, bytes, .. } => bytes.len() >= *length,
        Assembly::Matched(_) => false,
    };
    let Some(Assembly::Buffered { id: kind, word, bytes, .. }) =
        assembly(engine, id).take_if(is_whole)
    else {
        return Ok(None);
    };
    if kind == frame::TAG {
        tag::on_buffered_message(engine, id, word, bytes);
        return Ok(None);
    }
    let delivery = on_message(engine, id, kind, word, &bytes);
    engine.buffers.give(mem::replace(&mut engine.protocols.eager.delivered, bytes));
    delivery
}

/// Ends a receive whose last fragment has arrived.
pub(crate) fn on_filled(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    assembly(engine, id).take_if(|it| matches!(*it, Assembly::Matched(other) if other == op));
    engine.operations[op].check_received();
    engine.release(op);
}

/// Frees the buffer of the active message whose handler has just run, if it was reassembled.
pub(crate) fn end_delivery(engine: &mut Engine) {
    if engine.protocols.eager.delivered.capacity() > 0 {
        engine.buffers.give(mem::take(&mut engine.protocols.eager.delivered));
    }
}

pub(crate) fn clear(engine: &mut Engine, id: ConnectionId) {
    *assembly(engine, id) = None;
}
