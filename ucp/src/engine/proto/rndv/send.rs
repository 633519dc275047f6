//! The sender's side of every variant: making the RTS, and ending at the ATS or a cancellation.
#![forbid(unsafe_code)]

use std::time::Instant;

use ucs::Status;

use super::rts::{Rts, Source};
use super::{get, mapped, state};
use crate::engine::connection::ControlFrame;
use crate::engine::operation::{Data, Operation};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::select::RndvVariant;
use crate::{Awaited, Error, Result};

/// A send whose RTS has been sent.
#[derive(Clone, Copy)]
pub(crate) struct RndvSend(pub(super) Stage);

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// The send waits for an RTR or an ATS.
    Unmatched {
        /// Whether only the sender can move the data.
        needs_sender: bool,
        /// The id and the header word of the RTS's frame, for a stall report.
        frame: (u8, u64),
    },
    /// The data is being sent to the peer's `receive`.
    Sending { receive: u64 },
}

impl RndvSend {
    /// Whether the RTS was an active message's, so that a handler acts on it even if the data never moves.
    pub(crate) fn has_run_handler(&self) -> bool {
        matches!(self.0, Stage::Unmatched { frame: (id, _), .. } if id == frame::AM | frame::RTS)
    }

    pub(crate) fn describe(&self, operation: &Operation) -> (String, Awaited) {
        let (done, length) = (operation.done, operation.data.len());
        match self.0 {
            Stage::Unmatched { frame: (id, word), .. } => {
                (frame::describe_message(id, word, length), Awaited::Receive)
            }
            Stage::Sending { .. } => {
                (format!("matched send, at {done} of {length} bytes"), Awaited::Turn)
            }
        }
    }
}

/// Whether a message of `length` bytes, which the table has as a get, should go in frames.
pub(crate) fn prefers_frames(engine: &mut Engine, id: ConnectionId, length: usize) -> bool {
    let connection = &mut engine.connections[id];
    let (is_tuned, state) = (connection.config().tunes_rendezvous, &mut connection.protocols.rndv);
    let starts_burst = state.unmatched_sends + state.matched_sends == 0;
    is_tuned && state.tuner.prefers_frames(length, starts_burst, Instant::now())
}

/// Returns `header` followed by the RTS of `op`, and whether only the sender can move the data.
pub(crate) fn append_rts(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    variant: RndvVariant,
    header: &[u8],
) -> Result<(Vec<u8>, bool)> {
    let (length, mut key) = (engine.operations[op].data.len(), Vec::new());
    if let (Some(pages), Some(data)) =
        (&mut engine.huge_pages, engine.operations[op].data.contiguous())
        && matches!(variant, RndvVariant::Am | RndvVariant::Get)
    {
        pages.record(data.pointer.addr(), data.length);
    }
    let source = match variant {
        RndvVariant::Am => Source::Sender,
        RndvVariant::Recallable => Source::Recallable,
        // The data is appended below.
        RndvVariant::Inline => Source::Inline(&[]),
        RndvVariant::Get => get::offer(engine, id, op, &mut key).unwrap_or(Source::Sender),
        RndvVariant::Mapped => mapped::offer(engine, id, op).map_or(Source::Sender, Source::Mapped),
        RndvVariant::CudaIpc => engine
            .export_for_peer(op)
            .map_or(Source::Sender, |(address, ticket)| Source::Exported { address, ticket }),
    };
    let (rts, data) = (Rts { send: op.to_bits(), length, source }, &mut engine.operations[op].data);
    let inline = if variant == RndvVariant::Inline { length } else { 0 };
    data.stage(0, inline, true, false)?;
    let mut bytes = engine.buffers.take(header.len() + rts.size() + inline)?;
    bytes.extend_from_slice(header);
    rts.write(&mut bytes);
    if inline > 0 {
        let start = bytes.len();
        bytes.resize(start + inline, 0);
        data.read(0, &mut bytes[start..]);
        if let Data::Gpu(data) = data {
            data.unstage();
        }
    }
    Ok((bytes, matches!(source, Source::Sender | Source::Recallable)))
}

/// Turns an eager send into a [`RndvSend`] once its RTS has been sent in `frame`.
pub(crate) fn on_rts_sent(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    frame: (u8, u64),
    needs_sender: bool,
) {
    let operation = &mut engine.operations[op];
    operation.work = Work::RndvSend(RndvSend(Stage::Unmatched { needs_sender, frame }));
    operation.references += 1;
    state(engine, id).unmatched_sends += 1;
}

/// Finds an unmatched send of this connection. The peer may name one that has been cancelled.
pub(super) fn find_unmatched(engine: &Engine, id: ConnectionId, send: u64) -> Option<OperationId> {
    OperationId::from_bits(send).filter(|&op| {
        engine.operations.get(op).is_some_and(|operation| {
            operation.connection == Some(id)
                && matches!(operation.work, Work::RndvSend(RndvSend(Stage::Unmatched { .. })))
        })
    })
}

/// Ends a send whose receiver has the data or does not want it. A non-zero `code` fails the send.
pub(crate) fn on_ats(engine: &mut Engine, id: ConnectionId, send: u64, [code]: [u64; 1]) {
    let Some(op) = find_unmatched(engine, id, send) else { return };
    let failure = (code != 0).then(|| match Status::from_code(code as i32) {
        Status::Cancelled => Error::Cancelled,
        status => {
            ucs::Error::new(status, format!("the receiver refused the message: {status}")).into()
        }
    });
    end_unmatched(engine, id, op, failure);
}

fn end_unmatched(engine: &mut Engine, id: ConnectionId, op: OperationId, failure: Option<Error>) {
    engine.operations[op].work = Work::Join;
    state(engine, id).unmatched_sends -= 1;
    match failure {
        None => engine.release(op),
        Some(error) => engine.fail(op, error),
    }
}

/// Cancels an unmatched send. If the receiver may have started to read the data by itself, the send
/// stays pending until the ATS tells the outcome.
pub(crate) fn cancel_send(engine: &mut Engine, op: OperationId) {
    let Operation {
        work: Work::RndvSend(RndvSend(Stage::Unmatched { needs_sender, .. })),
        connection: Some(id),
        ..
    } = engine.operations[op]
    else {
        return;
    };
    let is_final = needs_sender || mapped::withdraw(engine, op);
    engine
        .send_control(id, ControlFrame::new(frame::RTS_CANCEL, op.to_bits(), [is_final.into(), 0]));
    if is_final {
        end_unmatched(engine, id, op, Some(Error::Cancelled));
    }
    engine.dispatch(id);
}
