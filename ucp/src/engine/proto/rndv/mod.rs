//! Rendezvous: the sender sends a request to send (RTS) in place of a message's data, and the data
//! moves once a receive has matched that.
//!
//! ```text
//! am:    RTS            ->             get, mapped:   RTS, with a key or a region  ->
//!                       <-  RTR                                  (the receiver reads)
//!        RNDV_DATA ...  ->                                                         <-  ATS
//! ```
//!
//! | File | Job |
//! |---|---|
//! | [`rts`] | The contents of an RTS |
//! | [`send`], [`receive`] | What each side does in every variant: the RTS, the ATS, and cancelling |
//! | [`am`], [`rails`] | The sender sends the data in frames, striped if there are several rails |
//! | [`get`] | The receiver reads the data with a key |
//! | [`put`] | The sender writes the data with a key |
//! | [`mapped`] | The receiver maps the sender's memory, and both sides may copy |
//! | [`cuda_ipc`] | The receiver's GPU copies from the sender's, on one host |
//! | [`tuner`] | Whether a get or frames are faster to a peer on this host |
//! | [`recall`] | The receiver asks for a small message's data before it has a buffer |
//!
//! A receiver that cannot read or map the data, or fails to, sends an RTR instead. A receiver that
//! wants no data sends the ATS at once, and so does one that finds the data inside the RTS.

mod am;
mod cuda_ipc;
mod get;
mod mapped;
mod put;
mod rails;
mod recall;
mod receive;
mod rts;
mod send;
#[cfg(test)]
mod tests;
mod tuner;

use std::mem;

pub(super) use self::am::{advance_send, on_data, on_filled, on_rtr};
#[cfg(any(test, fuzzing))]
pub(crate) use self::mapped::is_mapped;
pub(crate) use self::mapped::{abort_shared_copies, await_draining};
pub(super) use self::mapped::{
    map_arrivals, memory_kind, on_copy_done, on_copy_request, on_draining_timer,
};
pub(super) use self::put::{on_sent, on_written};
use self::rails::Stripes;
pub(super) use self::recall::{on_recall, recall};
pub(super) use self::receive::{
    Cancelled, acknowledge, advance_receive, check_rts, find_unexpected, hold, mark_unexpected,
    on_last_release, on_rts_cancel, start_receive,
};
pub(crate) use self::receive::{RndvReceive, decline};
use self::receive::{Stage, Waiting};
pub(crate) use self::rts::Rts;
pub(crate) use self::send::RndvSend;
pub(super) use self::send::{append_rts, cancel_send, on_ats, on_rts_sent, prefers_frames};
use crate::engine::connection::{Connection, Disconnect};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};

#[derive(Default)]
pub(crate) struct WorkerState {
    mapped: mapped::WorkerState,
}

#[derive(Default)]
pub(crate) struct ConnectionState {
    /// The number of our sends that wait for the peer to match their RTS.
    unmatched_sends: usize,
    /// The number of our matched sends whose data has not all been sent.
    matched_sends: usize,
    /// Where each of the peer's unanswered RTSs is, by the peer's id for its send.
    waiting: foldhash::HashMap<u64, Waiting>,
    /// The stripes that each receive has begun to get, if its data comes over several rails.
    stripes: foldhash::HashMap<OperationId, Stripes>,
    /// Our matched sends whose data the adapter writes.
    writes: foldhash::HashMap<OperationId, put::Write>,
    tuner: tuner::VariantTuner,
}

fn state(engine: &mut Engine, id: ConnectionId) -> &mut ConnectionState {
    &mut engine.connections[id].protocols.rndv
}

/// The number of our sends that wait for the peer to match their RTS.
pub(super) fn unmatched_sends(connection: &Connection) -> usize {
    connection.protocols.rndv.unmatched_sends
}

pub(super) fn has_data_to_send(connection: &Connection) -> bool {
    connection.protocols.rndv.matched_sends > 0
}

pub(super) fn has_waiting_rts(connection: &Connection) -> bool {
    !connection.protocols.rndv.waiting.is_empty()
}

/// Ends a send or a receive because its connection has ended.
pub(super) fn abort(engine: &mut Engine, op: OperationId, disconnect: &Disconnect) {
    let operation = &mut engine.operations[op];
    match operation.work {
        // The receive has its data, and only the ATS is lost.
        Work::RndvReceive(RndvReceive { stage: Stage::Acknowledging, .. }) => {}
        Work::RndvSend(RndvSend(send::Stage::Unmatched { .. })) => {
            operation.set_error(disconnect.error.clone());
            mapped::revoke(engine, op);
        }
        _ => operation.set_error(disconnect.error.clone()),
    }
    if !mapped::drain_if_written(engine, op, disconnect) {
        engine.finish(op);
    }
}

/// Resets an ended connection's state, and returns its RTSs' indices in the unexpected queue.
pub(super) fn clear(engine: &mut Engine, id: ConnectionId) -> impl Iterator<Item = u32> + use<> {
    mapped::clear(engine, id);
    mem::take(state(engine, id)).waiting.into_values().filter_map(|waiting| match waiting {
        Waiting::Unexpected(index) => Some(index),
        Waiting::Matched(_) => None,
    })
}
