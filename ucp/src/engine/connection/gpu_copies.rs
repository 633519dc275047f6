//! Copies between an operation's buffer and the GPU memory of a peer on this host.
//!
//! They take no lane. The peer's service thread gives us the handles of its memory once, and our
//! GPU then does the work. A connection with copies under way stays scheduled, and so is polled.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use ucs::Status;
use uct::transport::hung_up;
use uct::{Block, Parcel};
use uct_cuda::{Copies, Gpu, Import, Ticket, View};

use super::{Connection, Waitlist};
use crate::Error;
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::memory::{SlowPath, warn_once};
use crate::wireup::{ControlEvent, WireupEvent};

#[derive(Default)]
pub(crate) struct GpuCopies {
    copies: Copies,
    /// The operations that wait for the copies.
    pub in_flight: Waitlist,
    /// For the head of `transfers` and of `posted`, the mapping that waits for the peer's answer.
    imports: [Option<(Import, Receiver<ucs::Result<Parcel>>)>; 2],
}

/// What became of the attempt to reach a peer's GPU memory.
pub(crate) enum Reached {
    Mapped(View),
    /// The peer's service thread has been asked, and its answer will schedule the connection.
    Later,
    /// The data must be staged. The reason has been reported.
    Never,
    /// The peer has taken the memory back, or has died.
    Gone(Error),
}

impl Connection {
    pub(crate) fn has_gpu_copies(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| !gpu.in_flight.is_empty())
    }
}

impl Engine {
    /// Maps the memory of `ticket` for `op`, which is at the head of one of the connection's queues.
    pub(crate) fn reach_export(
        &mut self,
        id: ConnectionId,
        op: OperationId,
        ticket: Ticket,
    ) -> Reached {
        match self.map_export(id, op, ticket) {
            Ok(view) => view.map_or(Reached::Later, Reached::Mapped),
            Err(error)
                if matches!(error.status(), Status::InvalidAddress | Status::ConnectionReset) =>
            {
                Reached::Gone(self.copy_error(id, error))
            }
            Err(error) => {
                warn_once(SlowPath::Import, &error);
                Reached::Never
            }
        }
    }

    fn map_export(
        &mut self,
        id: ConnectionId,
        op: OperationId,
        ticket: Ticket,
    ) -> ucs::Result<Option<View>> {
        self.context.0.settings.check_cuda_ipc()?;
        let (operation, connection) = (&self.operations[op], &mut self.connections[id]);
        let gpu = operation.data.place().map(|place| place.gpu).or_else(Gpu::running);
        let gpu = gpu.ok_or_else(|| ucs::error!(NoDevice, "this process has not started CUDA"))?;
        let is_region = matches!(operation.work, Work::RemoteAccess(_));
        let slot =
            &mut connection.gpu.get_or_insert_default().imports[usize::from(operation.is_user)];
        loop {
            let begun = slot.take().filter(|(import, _)| import.is_for(ticket, gpu));
            if let Some(view) = uct_cuda::find(ticket, gpu, is_region) {
                return view.map(Some);
            }
            let import = match begun.map(|(import, answer)| (answer.try_recv(), import, answer)) {
                None => Import::new(ticket, gpu),
                Some((Err(TryRecvError::Empty), import, answer)) => {
                    *slot = Some((import, answer));
                    return Ok(None);
                }
                Some((Err(TryRecvError::Disconnected), ..)) => return Err(hung_up()),
                Some((Ok(answer), import, _)) => {
                    let answer = answer.map_err(|it| it.context("its owner gave no handles"));
                    let Some(import) = import.advance(answer)? else { continue };
                    import
                }
            };
            let wireup = self.wireup.as_ref().ok_or_else(hung_up)?;
            let answer = wireup.request_export(connection.control, import.request());
            *slot = Some((import, answer));
            return Ok(None);
        }
    }

    /// Starts one copy of `blocks`, for which the `operations` then wait. If it cannot start, they
    /// get the error.
    ///
    /// # Safety
    /// The blocks must lie in the buffers of the operations.
    pub(crate) unsafe fn start_gpu_copy(
        &mut self,
        id: ConnectionId,
        operations: &[OperationId],
        (view, blocks): (View, &[Block]),
        is_put: bool,
    ) {
        let gpu = self.connections[id].gpu.get_or_insert_default();
        // SAFETY: An operation keeps its buffer while it has a reference, and the end of the
        // connection drops the copies first.
        if let Err(error) = unsafe { gpu.copies.start(view, blocks, is_put) } {
            let error = self.copy_error(id, error);
            return operations.iter().for_each(|&op| self.operations[op].set_error(error.clone()));
        }
        gpu.in_flight.push(operations[0]);
        operations[1..].iter().for_each(|&op| _ = gpu.in_flight.follow(op));
        operations.iter().for_each(|&op| self.operations[op].references += 1);
        self.schedule(id);
    }

    /// Releases the operations whose copies have ended, and returns the number of those copies.
    #[cold]
    pub(super) fn poll_gpu_copies(&mut self, id: ConnectionId) -> usize {
        let mut count = 0;
        while let Some(result) = self.connections[id].gpu.as_mut().and_then(|it| it.copies.poll()) {
            let (failure, mut events) = (result.err().map(|error| self.copy_error(id, error)), 1);
            while let Some(op) =
                self.connections[id].gpu.as_mut().and_then(|it| it.in_flight.pop(&mut events))
            {
                failure.iter().for_each(|error| self.operations[op].set_error(error.clone()));
                self.release(op);
            }
            count += 1;
        }
        if self.connections[id].has_gpu_copies() {
            self.schedule(id);
        }
        count
    }

    /// Has the end of each connection's oldest copy wake the worker.
    pub(crate) fn arm_gpu_copies(&mut self) -> ucs::Result<()> {
        for &id in &self.connections.scheduled {
            if let Some(Connection { gpu: Some(gpu), control, .. }) =
                self.connections.pool.get_mut(id)
                && let Some(wireup) = &self.wireup
            {
                let event = WireupEvent::Control(*control, ControlEvent::GpuCopyEnded);
                let mailbox = Arc::clone(&wireup.mailbox);
                gpu.copies.arm(move || mailbox.post(event))?;
            }
        }
        Ok(())
    }

    fn copy_error(&self, id: ConnectionId, error: ucs::Error) -> Error {
        match error.status() {
            Status::ConnectionReset => {
                Error::ConnectionLost(format!("{}: {error}", self.connections[id].peer).into())
            }
            _ => Error::from_access(error),
        }
    }
}
