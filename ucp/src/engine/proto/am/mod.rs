//! Active messages that have arrived: what their handlers are given, and what those can do.
//!
//! A handler sees the header, and either the data or an RTS. It may receive the data, keep the
//! message for later, or return. An RTS that it leaves is refused, which fails the send.

#[cfg(test)]
mod tests;

use ucs::Status;

use crate::Result;
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Arrival, Data, Delivery, Operation, Options, Posted};
use crate::engine::proto::rndv::{self, Rts};
use crate::engine::proto::{Work, flow, tag};
use crate::engine::{ConnectionId, Engine};

/// Splits the `bytes` of a whole message into its header and its body.
#[inline(always)]
pub(crate) fn parse(
    connection: ConnectionId,
    word: u64,
    bytes: &[u8],
    is_rendezvous: bool,
) -> Result<Arrival, Violation> {
    let (id, header_length) = frame::split_am_word(word);
    let (header, body) =
        bytes.split_at_checked(header_length).ok_or(Violation("a header outgrew its message"))?;
    let wants_reply = word & frame::WANTS_REPLY != 0;
    Ok(Arrival { connection, id, header, body, is_rendezvous, wants_reply })
}

pub(super) fn on_message(
    engine: &mut Engine,
    id: ConnectionId,
    word: u64,
    bytes: &[u8],
    is_rts: bool,
) -> Result<Delivery, Violation> {
    let arrival = parse(id, word, bytes, is_rts)?;
    let (header, mut length) = (arrival.header.len(), arrival.body.len());
    if is_rts {
        length = rndv::check_rts(engine, id, &bytes[header..])?.length;
    }
    engine.connections[id].stats.active.count(length.saturating_add(header));
    Ok(Delivery::Message(arrival))
}

/// Receives the data of an active message, from inside its handler.
///
/// # Safety
/// The data must stay writable until the receive ends.
pub(crate) unsafe fn receive(
    engine: &mut Engine,
    id: ConnectionId,
    (body, is_rts): (&[u8], bool),
    mut data: Data,
    options: Options,
) -> Result<Posted> {
    if !is_rts {
        return data.receive(0, body).map(Posted::Done);
    }
    // If the connection is ending, its remaining frames or its end will finish the receive.
    let op = engine.operations.insert(Operation::new(Work::Join, data));
    rndv::start_receive(engine, id, op, 0, &Rts::checked(body));
    engine.posted_for_progress(op, options)
}

/// Keeps the body of an active message beyond its handler.
pub(crate) fn keep(
    engine: &mut Engine,
    id: ConnectionId,
    (body, is_rts): (&[u8], bool),
) -> Result<tag::Held> {
    let room = engine.buffers.take(body.len())?;
    let has_data = !is_rts || Rts::checked(body).has_data();
    let charge = flow::charge_kept(engine, id, room.capacity(), has_data);
    let mut held = tag::Held::new(engine, 0, body, is_rts.then_some(id), room);
    held.charge = Some(charge);
    Ok(held)
}

/// Counts a message whose data nobody has taken. If it has an `rts`, its send fails, except in C.
#[cold]
pub(crate) fn drop_untaken(engine: &mut Engine, id: ConnectionId, rts: Option<&[u8]>) {
    engine.stats.dropped_messages += 1;
    let failure = (!engine.context.0.is_drop_in).then_some(Status::Rejected);
    rts.into_iter().for_each(|rts| rndv::decline(engine, id, rts, failure));
}
