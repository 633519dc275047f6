//! Asking a peer on this host to copy a share of a large put or get.
//!
//! ```text
//! HELP                       ->
//! (copies from the front)        (copies from the back, once it has nothing else to do)
//!                            <-  HELPED
//! ```
//!
//! The transport divides the work, and completes it whether or not the peer ever sees the request.
//! The answer only limits the requests that wait for a peer which does not progress.

use std::mem;

use uct::{Block, EndpointId, Envelope, Features, Flags, Outcome, RemoteKey};

use crate::engine::connection::ControlFrame;
use crate::engine::{ConnectionId, Engine, frame};

/// Less than this is copied in about the time that a second system call and the request take.
pub(super) const MIN_SHARED: usize = 32 << 10;
/// A peer that has messages of ours to read is unlikely to help. It is asked from this size, at which
/// the request and the further system calls are small beside the copy.
const MIN_SHARED_IF_BUSY: usize = 2 << 20;
const MAX_UNANSWERED: u32 = 256;
/// The most of a block that a peer's request counts towards huge pages.
const MAX_RECORDED: u64 = 1 << 30;

#[derive(Default)]
pub(crate) struct ConnectionState {
    unanswered: u32,
    /// Whether the transport has refused the list for which the last request was sent.
    is_retrying: bool,
    /// The number of the peer's requests that wait for an idle moment, and the lane that they name.
    wanted: u32,
    lane: usize,
}

/// Puts or gets `blocks` on a lane that takes lists, with the peer's help if that may pay. The peer
/// `is_busy` if it has messages of ours to read.
///
/// # Safety
/// The key must be from the lane's domain, and the buffers stay valid until the lane completes them.
pub(super) unsafe fn transfer(
    engine: &mut Engine,
    id: ConnectionId,
    (lane, key): (usize, &RemoteKey),
    blocks: &[Block],
    is_put: bool,
    is_busy: bool,
) -> ucs::Result<Outcome> {
    let connection = &engine.connections[id];
    let is_shared = connection.config().lanes[lane].attributes.has(Features::SHARED_COPY)
        && connection.protocols.help.unanswered < MAX_UNANSWERED
        && blocks.iter().map(|block| block.local.length).sum::<usize>()
            >= if is_busy { MIN_SHARED_IF_BUSY } else { MIN_SHARED }
        && !engine.is_withdrawable(blocks[0].local.pointer);

    if is_shared && !connection.lanes[lane].in_flight.is_empty() {
        // The request would come before the transport has begun this list.
        return Ok(Outcome::NoRoom);
    }
    if is_shared && let Some(pages) = &mut engine.huge_pages {
        blocks
            .iter()
            .for_each(|block| pages.record(block.local.pointer.addr(), block.local.length));
    }
    let connection = &engine.connections[id];
    let request = Envelope { id: frame::HELP, word: lane as u64, flags: Flags::UNTRACKED };
    let first = [blocks[0].address, blocks[0].local.length as u64];
    let must_ask = is_shared && !connection.protocols.help.is_retrying;
    let has_asked =
        must_ask && matches!(engine.send_numbers(id, request, &first), Ok(Outcome::Done));
    let connection = &mut engine.connections[id];
    connection.protocols.help.unanswered += u32::from(has_asked);
    let flags = if has_asked { Flags::SHARED } else { Flags::empty() };
    let interface = &mut engine.interfaces[connection.lanes[lane].interface];
    // SAFETY: The caller keeps this function's contract.
    let result = unsafe {
        match is_put {
            true => interface.put_list(EndpointId(id), blocks, key, flags),
            false => interface.get_list(EndpointId(id), blocks, key, flags),
        }
    };
    connection.protocols.help.is_retrying = result == Ok(Outcome::NoRoom);
    result
}

pub(super) fn on_help(
    engine: &mut Engine,
    id: ConnectionId,
    lane: u64,
    [address, length]: [u64; 2],
) {
    let lanes = &engine.connections[id].config().lanes;
    if let Some(pages) = &mut engine.huge_pages
        && lanes.get(lane as usize).is_some_and(|it| it.attributes.has(Features::SHARED_COPY))
    {
        pages.record(address as usize, length.min(MAX_RECORDED) as usize);
    }
    let state = &mut engine.connections[id].protocols.help;
    (state.wanted, state.lane) = (state.wanted.saturating_add(1), lane as usize);
    engine.schedule(id);
}

pub(super) fn on_helped(engine: &mut Engine, id: ConnectionId, count: u64) {
    let state = &mut engine.connections[id].protocols.help;
    state.unanswered = state.unanswered.saturating_sub(count as u32);
}

/// Helps the peer if it has asked, and says whether it had.
pub(super) fn on_idle(engine: &mut Engine, id: ConnectionId) -> bool {
    let connection = &mut engine.connections[id];
    let count @ 1.. = mem::take(&mut connection.protocols.help.wanted) else { return false };
    if let Some(interface) =
        connection.lanes.get(connection.protocols.help.lane).map(|it| it.interface)
        && let Err(error) = engine.interfaces[interface].help(EndpointId(id))
    {
        engine.on_interface_error(interface, &error);
    }
    engine.send_control(id, ControlFrame::new(frame::HELPED, count.into(), [0; 2]));
    true
}
