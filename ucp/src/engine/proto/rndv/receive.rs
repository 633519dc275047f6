//! The receiver's side of every variant: choosing how to get the data, and answering with the ATS.
#![forbid(unsafe_code)]

use ucs::Status;

use super::cuda_ipc::{self, GpuRead};
use super::get::{self, Read};
use super::mapped::{self, MappedCopy};
use super::rts::{Rts, Source};
use super::{am, put, state};
use crate::engine::connection::{ControlFrame, Step};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Data, Operation, Posting, Summary};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::{Awaited, Result};

/// A receive that has matched an RTS.
pub(crate) struct RndvReceive {
    /// What is needed to repost the receive if the sender cancels. With `None` the receive fails.
    posting: Option<Posting>,
    pub(super) stage: Stage,
}

/// In each stage, `send` is the peer's id for its send.
pub(super) enum Stage {
    /// The program holds the message, and has given no buffer yet.
    Held {
        send: u64,
    },
    /// An RTR has asked for the data.
    Am {
        send: u64,
        /// Whether the RTR had a key, so that the sender may put the data instead.
        is_writable: bool,
    },
    Get(Box<Read>),
    Mapped(Box<MappedCopy>),
    CudaIpc(Box<GpuRead>),
    /// The data is here, and the ATS is about to go.
    Acknowledging,
}

#[derive(Clone, Copy)]
pub(super) enum Waiting {
    /// The RTS is in the unexpected queue, at this index.
    Unexpected(u32),
    Matched(OperationId),
}

/// The effect of a sender's cancellation on the receiver.
pub(crate) enum Cancelled {
    Nothing,
    /// The RTS at this index of the unexpected queue must be discarded.
    Unexpected(u32),
    /// This receive has lost its message, and must be reposted if it has a [`Posting`].
    Receive(OperationId, Option<Posting>),
}

impl RndvReceive {
    /// Makes the receive fail, instead of being reposted, if the sender cancels.
    pub(crate) fn forbid_repost(&mut self) {
        self.posting = None;
    }

    /// Whether nothing but this worker writes the receive's buffer from now on, as frames arrive.
    pub(crate) fn is_by_frames(&self) -> bool {
        matches!(self.stage, Stage::Am { is_writable: false, .. } | Stage::Acknowledging)
    }

    pub(crate) fn awaits(&self, operation: &Operation) -> Awaited {
        match self.stage {
            Stage::Held { .. } => Awaited::Program,
            _ if operation.connection.is_none() => Awaited::StoppedSender,
            _ => Awaited::Data,
        }
    }
}

pub(super) fn stage(engine: &mut Engine, op: OperationId) -> &mut Stage {
    &mut engine.operations[op].work.rndv_receive().stage
}

pub(crate) fn check_rts<'a>(
    engine: &Engine,
    id: ConnectionId,
    bytes: &'a [u8],
) -> Result<Rts<'a>, Violation> {
    let rts = Rts::parse(bytes).ok_or(Violation("a malformed RTS"))?;
    if engine.connections[id].protocols.rndv.waiting.contains_key(&rts.send) {
        return Err(Violation("a second RTS for one send"));
    }
    Ok(rts)
}

pub(crate) fn mark_unexpected(engine: &mut Engine, id: ConnectionId, rts: &Rts<'_>, index: u32) {
    state(engine, id).waiting.insert(rts.send, Waiting::Unexpected(index));
}

/// The index in the unexpected queue of the RTS for the peer's `send`, if that is still there.
pub(crate) fn find_unexpected(engine: &mut Engine, id: ConnectionId, send: u64) -> Option<u32> {
    let &Waiting::Unexpected(index) = state(engine, id).waiting.get(&send)? else { return None };
    Some(index)
}

/// Makes a receive with no buffer, for an RTS that the program has taken (a `HeldMessage`).
pub(crate) fn hold(engine: &mut Engine, id: ConnectionId, rts: &Rts<'_>) -> OperationId {
    let op = engine.operations.insert(Operation::new(Work::Join, Data::NONE));
    attach(engine, id, op, rts.send);
    op
}

fn attach(engine: &mut Engine, id: ConnectionId, op: OperationId, send: u64) {
    let work = &mut engine.operations[op].work;
    let posting = if let Work::TagReceive(posting) = *work { Some(posting) } else { None };
    *work = Work::RndvReceive(RndvReceive { posting, stage: Stage::Held { send } });
    engine.bind(op, id);
    state(engine, id).waiting.insert(send, Waiting::Matched(op));
}

/// Starts to get the data of `rts` for the receive `op`, which is bound to no connection yet.
pub(crate) fn start_receive(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    tag: u64,
    rts: &Rts<'_>,
) {
    let &Rts { send, length, source } = rts;
    attach(engine, id, op, send);
    if engine.connections[id].peer.worker_id() < engine.stats.id {
        state(engine, id).tuner.follow(length, matches!(source, Source::Sender));
    }
    let operation = &mut engine.operations[op];
    (operation.summary, operation.end) =
        (Summary { word: tag, length }, length.min(operation.data.len()));
    if let Source::Inline(bytes) = source {
        operation.data.write(0, bytes);
    }
    match source {
        _ if operation.end == 0 || matches!(source, Source::Inline(_)) => {
            send_ats(engine, id, op, send);
            engine.release(op);
        }
        Source::Mapped(source) => mapped::start(engine, id, op, send, source),
        Source::Exported { address, ticket } if operation.data.spans().is_addressable() => {
            *stage(engine, op) = Stage::CudaIpc(Box::new(GpuRead { send, address, ticket }));
            engine.enqueue_transfer(id, op);
        }
        Source::Readable { address, interfaces, key, control }
            if let Some(read) =
                Read::new(engine, id, op, send, interfaces.with_keys(key), address)
                && control
                    .is_none_or(|control| mapped::claim(engine, id, send, control).is_some()) =>
        {
            *stage(engine, op) = Stage::Get(read);
            engine.enqueue_transfer(id, op);
        }
        _ if put::offer(engine, id, op, send) => {}
        _ => am::send_rtr(engine, id, op, send),
    }
}

/// Takes the next step of a receive that reads or copies the data by itself.
pub(crate) fn advance_receive(engine: &mut Engine, id: ConnectionId, op: OperationId) -> Step {
    match stage(engine, op) {
        Stage::Get(_) => get::advance(engine, id, op),
        Stage::CudaIpc(_) => cuda_ipc::advance(engine, id, op),
        _ => mapped::advance(engine, id, op),
    }
}

/// Returns whether a receive with no references left may finish. A read must first answer the RTS.
#[inline]
pub(crate) fn on_last_release(engine: &mut Engine, id: ConnectionId, op: OperationId) -> bool {
    match stage(engine, op) {
        Stage::Get(_) => get::on_read(engine, id, op),
        Stage::CudaIpc(_) => cuda_ipc::on_copied(engine, id, op),
        _ => return true,
    }
    false
}

/// Tells the sender that the receive has its data. The receive completes only once the ATS has
/// gone, since the program may never progress again after that.
pub(super) fn send_ats(engine: &mut Engine, id: ConnectionId, op: OperationId, send: u64) {
    *stage(engine, op) = Stage::Acknowledging;
    engine.operations[op].check_received();
    let ats = ats(engine, id, send, None);
    engine.send_control(id, ats.delaying(op));
}

/// Removes the peer's `send` from the unanswered RTSs, and builds its ATS.
pub(super) fn ats(
    engine: &mut Engine,
    id: ConnectionId,
    send: u64,
    failure: Option<Status>,
) -> ControlFrame {
    state(engine, id).waiting.remove(&send);
    ControlFrame::new(frame::ATS, send, [failure.map_or(0, |status| status.code() as u64), 0])
}

/// Ends the peer's `send` with no receive, and makes it fail if there is a `failure`.
pub(crate) fn acknowledge(
    engine: &mut Engine,
    id: ConnectionId,
    send: u64,
    failure: Option<Status>,
) {
    let ats = ats(engine, id, send, failure);
    engine.send_control(id, ats);
}

/// Tells the sender of the RTS in `bytes` that its data is not wanted.
pub(crate) fn decline(
    engine: &mut Engine,
    id: ConnectionId,
    bytes: &[u8],
    failure: Option<Status>,
) {
    acknowledge(engine, id, Rts::checked(bytes).send, failure);
}

/// Handles `RTS_CANCEL`. If it `is_final` the send has ended; otherwise the sender awaits an ATS.
pub(crate) fn on_rts_cancel(
    engine: &mut Engine,
    id: ConnectionId,
    send: u64,
    is_final: bool,
) -> Cancelled {
    match state(engine, id).waiting.get(&send).copied() {
        Some(Waiting::Unexpected(index)) => {
            let ats = ats(engine, id, send, Some(Status::Cancelled));
            // A close may have been waiting for this RTS to be answered.
            engine.schedule(id);
            if !is_final {
                engine.send_control(id, ats);
            }
            Cancelled::Unexpected(index)
        }
        Some(Waiting::Matched(op)) if is_final && can_restart(engine, id, op, send) => {
            state(engine, id).waiting.remove(&send);
            engine.unbind(op);
            Cancelled::Receive(op, engine.operations[op].work.rndv_receive().posting)
        }
        Some(Waiting::Matched(_)) | None => Cancelled::Nothing,
    }
}

/// Whether the receive only waits for the data of `send`, and so can be reposted. It cannot once
/// stripes have begun to arrive, since a lane may be in the middle of one.
fn can_restart(engine: &Engine, id: ConnectionId, op: OperationId, send: u64) -> bool {
    let Some(Operation { work: Work::RndvReceive(receive), connection, .. }) =
        engine.operations.get(op)
    else {
        return false;
    };
    *connection == Some(id)
        && !engine.connections[id].protocols.rndv.stripes.contains_key(&op)
        && matches!(receive.stage, Stage::Am { send: it, .. } | Stage::Held { send: it } if it == send)
}
