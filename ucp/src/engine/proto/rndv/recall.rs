//! Recalling the data of a small message, which a throttle has made its sender keep.
//!
//! A receiver that only tries has no buffer for a rendezvous. It asks for the data to take the place
//! of the RTS in the unexpected queue, after which the message is an eager one like any other.
//!
//! ```text
//! RTS          ->
//!              <-  RECALL
//! RECALL_DATA  ->
//!              <-  ATS
//! ```
#![forbid(unsafe_code)]

use super::send::{self, RndvSend, Stage};
use crate::engine::connection::ControlFrame;
use crate::engine::frame::{self, Violation};
use crate::engine::operation::Operation;
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine};

/// Asks for the data of the peer's `send`.
#[cold]
pub(crate) fn recall(engine: &mut Engine, id: ConnectionId, send: u64) {
    engine.send_control(id, ControlFrame::new(frame::RECALL, send, [0; 2]));
    engine.dispatch(id);
}

#[cold]
pub(crate) fn on_recall(engine: &mut Engine, id: ConnectionId, send: u64) -> Result<(), Violation> {
    let Some(op) = send::find_unmatched(engine, id, send) else { return Ok(()) };
    let connection = &engine.connections[id];
    let longest = connection.config().lanes[connection.message_lane].attributes.max_packed;
    match &mut engine.operations[op] {
        Operation {
            work: Work::RndvSend(RndvSend(Stage::Unmatched { needs_sender, .. })),
            data,
            ..
        } if *needs_sender && data.len() <= longest && data.is_addressable() => {
            *needs_sender = false;
        }
        _ => return Err(Violation("a recall of data that was not offered")),
    }
    engine.send_control(id, ControlFrame::with_data(frame::RECALL_DATA, send, op));
    Ok(())
}
