//! An operation's reference count, and what happens at its end.
#![forbid(unsafe_code)]

use crate::engine::operation::{
    Completion, Data, Operation, Options, Posted, Summary, Token, Upcall,
};
use crate::engine::proto::{self, Work};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::{Error, Features, Result};

/// The kernel is asked for memory once in this many new operations.
const ADMISSION_BATCH: usize = 4096;

impl Engine {
    /// Fails if the context lacks `feature`, or the worker has been dropped.
    #[inline(always)]
    pub(crate) fn require(&self, feature: Features) -> Result<()> {
        if self.features.contains(feature) { Ok(()) } else { Err(self.lacks(feature)) }
    }

    #[cold]
    fn lacks(&self, feature: Features) -> Error {
        if self.is_shut_down { Error::Closed } else { Error::FeatureMissing(feature) }
    }

    /// Fails if there may be no memory for another operation.
    #[inline]
    pub(crate) fn admit(&mut self) -> Result<()> {
        let count = self.operations.len();
        // This covers the next batch, and the doubling of a queue or an index that has them all.
        let need = 1024 * ADMISSION_BATCH + 256 * count;
        let checked = self.memory_guard.check(count, ADMISSION_BATCH, need);
        Ok(checked
            .map_err(|error| error.context(format_args!("with {count} operations pending")))?)
    }

    /// Whether `byte` is in the buffer of a blocking call that has a deadline. No peer may be given
    /// that, nor a transport that waits for one, since a peer that stops could keep it for ever.
    pub(crate) fn is_withdrawable(&self, byte: *const u8) -> bool {
        self.withdrawable.iter().any(|range| range.contains(&byte.addr()))
    }

    /// Whether the data of `op` is in such a buffer.
    #[inline]
    pub(crate) fn has_withdrawable_data(&self, op: OperationId) -> bool {
        !self.withdrawable.is_empty()
            && self.operations[op]
                .data
                .contiguous()
                .is_some_and(|it| self.is_withdrawable(it.pointer))
    }

    /// Whether a fail-over may repeat an adapter's access from its buffer. The repeat can wait for the
    /// peer, so a call with a deadline cannot lend its own.
    pub(crate) fn may_repeat_accesses(&self, id: ConnectionId) -> bool {
        let connection = &self.connections[id];
        let mut features = self.context.resources().iter().map(|it| it.capabilities.features);
        (connection.redundancy.is_some() || !connection.is_open())
            && features.any(|it| it.contains(uct::Features::NEEDS_LOCAL_KEY))
    }

    /// Adds an operation that ends, at the latest, with the connection `id`.
    #[inline(always)]
    pub(crate) fn add_operation(&mut self, id: ConnectionId, operation: Operation) -> OperationId {
        let op = self.operations.insert(operation);
        self.bind(op, id);
        op
    }

    pub(crate) fn bind(&mut self, op: OperationId, id: ConnectionId) {
        let (operation, connection) = (&mut self.operations[op], &mut self.connections[id]);
        operation.connection = Some(id);
        connection.operations += 1;
        connection.user_operations += usize::from(operation.is_user);
        if connection.bound.len() == connection.bound.capacity() {
            self.forget_unbound(id);
        }
        self.connections[id].bound.push(op);
    }

    /// Drops the operations that have ended from the connection's list, and makes room for as many as are left.
    #[cold]
    fn forget_unbound(&mut self, id: ConnectionId) {
        let bound = &mut self.connections[id].bound;
        bound.retain(|&op| self.operations.get(op).is_some_and(|it| it.connection == Some(id)));
        bound.reserve(bound.len().max(16));
    }

    pub(crate) fn unbind(&mut self, op: OperationId) {
        let operation = &mut self.operations[op];
        let Some(id) = operation.connection.take() else { return };
        let connection = &mut self.connections[id];
        connection.operations -= 1;
        connection.user_operations -= usize::from(operation.is_user);
        if connection.is_closing {
            self.schedule(id);
        }
    }

    /// The result of the call that made an operation. Only a pending operation gets the callback.
    pub(crate) fn posted(&mut self, op: OperationId, options: Options) -> Result<Posted> {
        if let Some(result) = self.take_result(op) {
            return result.map(Posted::Done);
        }
        self.operations[op].completion =
            options.callback.map_or(Completion::Owner, Completion::Callback);
        Ok(Posted::Pending(Token(op)))
    }

    /// As [`Self::posted`], but a callback comes from a progress even if the operation has finished.
    pub(crate) fn posted_for_progress(
        &mut self,
        op: OperationId,
        options: Options,
    ) -> Result<Posted> {
        if options.callback.is_some()
            && let Some(result) = self.take_result(op)
        {
            self.call_back_later(options, result);
            return Ok(Posted::Pending(Token(op)));
        }
        self.posted(op, options)
    }

    /// Has the callback of `options` called with `result` in the next progress.
    pub(crate) fn call_back_later(&mut self, options: Options, result: Result<Summary>) {
        self.upcalls.extend(options.callback.map(|callback| Upcall::Callback(callback, result)));
    }

    #[inline]
    pub(crate) fn is_finished(&self, op: OperationId) -> bool {
        self.operations.get(op).is_none_or(Operation::is_finished)
    }

    /// Takes the result of an operation that has finished, and frees the operation.
    #[inline(never)]
    pub(crate) fn take_result(&mut self, op: OperationId) -> Option<Result<Summary>> {
        let operation = self.operations.get_mut(op)?;
        let result = operation.is_finished().then(|| operation.take_result())?;
        self.operations.delete(op);
        Some(result)
    }

    /// Drops one reference to an operation. After the last, the operation finishes, unless its
    /// protocol has a further step for it.
    #[inline]
    pub(crate) fn release(&mut self, op: OperationId) {
        let operation = &mut self.operations[op];
        operation.references -= 1;
        if operation.references == 0 && proto::on_last_release(self, op) {
            self.finish(op);
        }
    }

    /// Gives an operation an error, and drops one reference to it.
    #[cold]
    pub(crate) fn fail(&mut self, op: OperationId, error: Error) {
        self.operations[op].set_error(error);
        self.release(op);
    }

    /// Ends an operation now. No queue, transport or peer may still refer to it.
    #[inline]
    pub(crate) fn finish(&mut self, op: OperationId) {
        let operation = &mut self.operations[op];
        if let Err(error) = operation.data.settle() {
            operation.set_error(error);
        }
        if operation.error().is_some_and(|error| *error != Error::Cancelled) {
            self.count_failure(op);
        }
        self.unbind(op);
        let operation = &mut self.operations[op];
        if let Some(header) = operation.work.take_header() {
            self.buffers.give(header);
        }
        self.registrations.release(op);
        // A receive that is dropped before it is collected gives back what its buffer holds.
        if !operation.work.is_receive() || !operation.data.can_be_read_back() {
            operation.data = Data::NONE;
        }
        operation.work = Work::Finished;
        match &mut operation.completion {
            Completion::Owner => return,
            Completion::Waker(_) => {
                return self.upcalls.extend(operation.take_waker().map(Upcall::Wake));
            }
            &mut Completion::Callback(callback) => {
                self.upcalls.push_back(Upcall::Callback(callback, operation.take_result()));
            }
            Completion::Detached(buffer) => self.upcalls.extend(buffer.take().map(Upcall::Drop)),
            &mut Completion::Parent(parent) => self.report_to_parent(parent, op),
            Completion::Returned => proto::on_returned(self, op),
        }
        self.operations.delete(op);
    }

    #[cold]
    fn count_failure(&mut self, op: OperationId) {
        let Some(id) = self.operations[op].connection else { return self.stats.past.failures += 1 };
        self.connections[id].stats.failures += 1;
        proto::on_failed(self, id, op);
    }

    #[cold]
    #[inline(never)]
    fn report_to_parent(&mut self, parent: OperationId, child: OperationId) {
        match self.operations[child].take_result() {
            Ok(_) => self.release(parent),
            Err(error) => self.fail(parent, error),
        }
    }
}
