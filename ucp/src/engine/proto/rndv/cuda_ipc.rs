//! The variant for GPU memory on one host: the RTS holds a ticket, and the receiver's GPU copies.

use std::mem;

use ucs::log_debug;
use uct_cuda::Ticket;

use super::am;
use super::receive::{self, Stage};
use crate::engine::connection::{Reached, Step};
use crate::engine::{ConnectionId, Engine, OperationId};

pub(super) struct GpuRead {
    pub send: u64,
    pub address: u64,
    pub ticket: Ticket,
}

/// Starts the copy of a receive, or asks for frames if the sender's memory cannot be mapped.
pub(super) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> Step {
    let Stage::CudaIpc(read) = receive::stage(engine, op) else { return Step::Last };
    let GpuRead { send, address, ticket } = **read;
    match engine.reach_export(id, op, ticket) {
        Reached::Later => return Step::Blocked,
        Reached::Mapped(view) => {
            let operation = &engine.operations[op];
            let blocks: Vec<_> = operation.data.blocks(operation.end, address).collect();
            // SAFETY: The blocks are the receive's buffer.
            unsafe { engine.start_gpu_copy(id, &[op], (view, &blocks), false) };
        }
        Reached::Never | Reached::Gone(_) => ask_for_frames(engine, id, op, send),
    }
    Step::Last
}

/// Sends the ATS after the copy has ended, or an RTR if it has failed, so that the sender decides.
pub(super) fn on_copied(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    let Stage::CudaIpc(read) = mem::replace(receive::stage(engine, op), Stage::Acknowledging)
    else {
        return;
    };
    match engine.operations[op].take_result() {
        Ok(_) => receive::send_ats(engine, id, op, read.send),
        Err(error) => {
            log_debug!("asking for data that could not be copied: {error}");
            ask_for_frames(engine, id, op, read.send);
        }
    }
}

fn ask_for_frames(engine: &mut Engine, id: ConnectionId, op: OperationId, send: u64) {
    engine.operations[op].references += 1;
    am::send_rtr(engine, id, op, send);
}
