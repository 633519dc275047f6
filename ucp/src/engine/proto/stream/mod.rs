//! Streams: ordered bytes on a connection, with no boundaries.
//!
//! Each `STREAM` frame is sent eagerly. Its bytes go to the receives that wait, in order, and
//! otherwise into *chunks*, which flow control counts as unexpected data. So while a receive waits
//! there are no chunks. The peer's `BYE` is the end of the stream.
//!
//! [`send`] is the sending side. [`receive`] has the program's receives, and [`incoming`] stores
//! what arrives. A receive that is dropped has its bytes [`returned`].

mod incoming;
mod receive;
mod returned;
mod send;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};

pub(crate) use self::incoming::on_whole_frame;
pub(super) use self::incoming::{end_partial_receive, on_frame, read, store};
pub(crate) use self::receive::{
    StreamReceive, list_if_unread, next_arrival, ready, receive, take_chunk, try_post, try_receive,
};
pub(super) use self::receive::{
    cancel_receive, discard_if_abandoned, end_receives_if_over, find_unread,
};
pub(crate) use self::returned::give_back;
pub(super) use self::send::{advance, stop_sending};
pub(crate) use self::send::{header, try_send_short};
use crate::Result;
use crate::engine::connection::{Connection, IdList, State};
use crate::engine::operation::Slots;
use crate::engine::{ConnectionId, Engine, OperationId};

/// The most bytes in one frame, which bounds what still arrives after a throttle.
const MAX_FRAME: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct WorkerState {
    /// The connections whose streams may have unread bytes.
    readable: IdList,
    /// The connections that have had an arrival since the program last asked, oldest first.
    arrivals: IdList,
    /// The streams that have ended unread, with no endpoint of the program's, by their peer's worker
    /// and their serial number.
    orphans: BTreeSet<(u64, u64, ConnectionId)>,
    /// The place of each receive's bytes, and the next offset for bytes that have not been returned.
    places: Slots<returned::Place>,
    next_offset: u64,
}

#[derive(Default)]
pub(crate) struct ConnectionState {
    /// Whether this side has closed, or the peer has said that nobody reads.
    is_send_closed: bool,
    /// The unread bytes. No chunk is empty or fully read.
    chunks: VecDeque<Vec<u8>>,
    /// The number of bytes of the first chunk that have been read.
    start: usize,
    /// The offset of each of the first chunks, which dropped receives have given back.
    returned: VecDeque<u64>,
    receives: VecDeque<OperationId>,

    /// Whether the peer has been told that nobody reads.
    has_refused: bool,

    /// Whether any byte has ever come.
    is_used: bool,
}

fn state(engine: &mut Engine, id: ConnectionId) -> &mut ConnectionState {
    &mut engine.connections[id].protocols.stream
}

fn has_data(connection: &Connection) -> bool {
    !connection.protocols.stream.chunks.is_empty()
}

/// `None` while more can come. After that, whether the stream was ended in order.
fn end_of_stream(connection: &Connection) -> Option<Result<()>> {
    match &connection.state {
        _ if connection.peer_has_closed => Some(Ok(())),
        State::Ended { error, .. } => Some(Err(error.clone())),
        _ => None,
    }
}

/// Whether the program had an endpoint here, and has dropped every handle.
fn is_abandoned(connection: &Connection) -> bool {
    connection.was_owned && connection.handles == 0
}

/// Whether the program may still answer on the stream, and the peer may read that.
pub(super) fn is_in_use(connection: &Connection) -> bool {
    let state = &connection.protocols.stream;
    !state.is_send_closed && (has_data(connection) || state.is_used && connection.handles > 0)
}

fn orphan_key(engine: &Engine, id: ConnectionId) -> (u64, u64, ConnectionId) {
    (engine.connections[id].peer.worker_id(), engine.connections[id].serial, id)
}

pub(crate) fn unread_bytes(connection: &Connection) -> usize {
    let state = &connection.protocols.stream;
    state.chunks.iter().map(Vec::len).sum::<usize>() - state.start
}

/// Forgets a connection that is about to be freed, unless it has unread bytes. Says whether it did.
pub(super) fn try_free(engine: &mut Engine, id: ConnectionId) -> bool {
    let is_read = !has_data(&engine.connections[id]);
    if is_read {
        let key = orphan_key(engine, id);
        engine.protocols.stream.orphans.remove(&key);
    }
    is_read
}
