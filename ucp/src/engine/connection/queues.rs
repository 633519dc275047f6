//! A connection's queues: what is sent next, and what waits for room.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::mem;

use uct::{Envelope, Flags, Outcome};

use crate::engine::frame::Violation;
use crate::engine::operation::{Operation, Options, Posted};
use crate::engine::{ConnectionId, Engine, OperationId, proto};
use crate::{Error, Result};

/// What came of one attempt to advance the operation at the head of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Something has been done, and the queue should be tried again.
    Partial,
    /// The operation has been sent, and leaves the queue.
    Last,
    /// The transport is full, so the attempt is repeated at each progress.
    NoRoom,
    /// The queue is empty, or waits for an event that will schedule the connection again.
    Blocked,
}

/// A transport's refusal to send, which means that the lane is broken.
pub(crate) struct LaneError {
    pub lane: usize,
    pub error: ucs::Error,
}

pub(crate) type StepResult = Result<Step, LaneError>;

/// A small frame that steers a protocol.
#[derive(Clone, Copy)]
pub(crate) struct ControlFrame {
    id: u8,
    word: u64,
    numbers: [u64; 2],
    /// An operation that may not finish until the frame has gone.
    pub op: Option<OperationId>,
    /// Whether the payload is the data of `op`, in place of the numbers.
    has_data: bool,
}

impl ControlFrame {
    pub(crate) fn new(id: u8, word: u64, numbers: [u64; 2]) -> Self {
        Self { id, word, numbers, op: None, has_data: false }
    }

    /// A frame whose payload is the data of `op`, which must fit into one frame.
    pub(crate) fn with_data(id: u8, word: u64, op: OperationId) -> Self {
        Self { has_data: true, ..Self::new(id, word, [0; 2]).delaying(op) }
    }

    /// Makes `op` wait for the frame.
    pub(crate) fn delaying(self, op: OperationId) -> Self {
        Self { op: Some(op), ..self }
    }
}

impl Engine {
    /// Queues an operation of the program's behind its earlier ones.
    pub(crate) fn post(
        &mut self,
        id: ConnectionId,
        operation: Operation,
        options: Options,
    ) -> Result<Posted> {
        let operation = self.check_post(id, operation, options)?;
        let op = self.enqueue(id, operation);
        self.posted(op, options)
    }

    /// Fails if the program may not post `operation`, and otherwise sets the operation's flags.
    #[inline(always)]
    pub(crate) fn check_post(
        &mut self,
        id: ConnectionId,
        mut operation: Operation,
        options: Options,
    ) -> Result<Operation> {
        self.poll_wireup();
        self.connections[id].status()?;
        if isize::try_from(operation.end).is_err() {
            return Err(ucs::error!(ExceedsLimit, "{} bytes are too many", operation.end).into());
        }
        self.admit()?;
        operation.flags = options.flags;
        Ok(operation)
    }

    /// Queues an operation on the program's behalf, without the checks of [`Self::post`].
    pub(crate) fn enqueue(&mut self, id: ConnectionId, operation: Operation) -> OperationId {
        let op = self.push_posted(id, operation);
        let connection = &self.connections[id];
        if connection.posted.len() == 1 || connection.has_gathered {
            self.dispatch(id);
        }
        op
    }

    /// Queues an operation without sending it. The next progress, or the next [`Self::enqueue`], does that.
    pub(crate) fn gather(&mut self, id: ConnectionId, operation: Operation) -> OperationId {
        let op = self.push_posted(id, operation);
        if !mem::replace(&mut self.connections[id].has_gathered, true) {
            self.schedule(id);
        }
        op
    }

    #[inline(always)]
    fn push_posted(&mut self, id: ConnectionId, mut operation: Operation) -> OperationId {
        operation.is_user = true;
        let op = self.add_operation(id, operation);
        proto::on_posted(self, id, op);
        self.mark_unflushed(id);
        self.connections[id].posted.push_back(op);
        op
    }

    /// Queues work that the peer is waiting for.
    pub(crate) fn enqueue_transfer(&mut self, id: ConnectionId, op: OperationId) {
        self.connections[id].transfers.push_back(op);
        self.schedule(id);
    }

    pub(crate) fn send_control(&mut self, id: ConnectionId, frame: ControlFrame) {
        if let Some(op) = frame.op {
            self.operations[op].references += 1;
        }
        let frames = &mut self.connections[id].control_frames;
        frames.push_back(frame);
        if frames.len() * size_of::<ControlFrame>() > self.context.0.settings.overrun_limit.0 {
            let violation = Violation("the answers that it leaves unread fill UCX_MAX_OVERRUN");
            self.on_violation(id, violation);
        }
        self.schedule(id);
    }

    /// Makes the next flush of the worker, and its next fence, visit the connection.
    #[inline]
    pub(crate) fn mark_unflushed(&mut self, id: ConnectionId) {
        if !mem::replace(&mut self.connections[id].is_unflushed, true) {
            self.connections.unflushed.insert(id);
            self.connections.unfenced.insert(id);
        }
    }

    /// Moves the operation at the head of `posted` aside, so that later ones can pass.
    pub(crate) fn park(&mut self, id: ConnectionId) -> Step {
        let connection = &mut self.connections[id];
        connection.parked.extend(connection.posted.pop_front());
        Step::Partial
    }

    /// Puts the parked operations back, ahead of those that were posted after them.
    pub(crate) fn unpark(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.parked.append(&mut connection.posted);
        mem::swap(&mut connection.parked, &mut connection.posted);
    }

    /// Cancels an operation that is still queued, if none of it has been sent.
    pub(crate) fn cancel_queued(&mut self, op: OperationId) {
        let Operation { connection: Some(id), done: 0, .. } = self.operations[op] else { return };
        let connection = &mut self.connections[id];
        if remove_from(&mut connection.posted, op) || remove_from(&mut connection.parked, op) {
            self.fail(op, Error::Cancelled);
            self.schedule(id);
        }
    }

    /// Makes the operation at the head of a queue leave it with an error.
    #[cold]
    pub(crate) fn fail_step(&mut self, op: OperationId, error: Error) -> Step {
        self.operations[op].set_error(error);
        Step::Last
    }

    /// Has the connection dispatched before the present progress, or else the next, ends.
    pub(crate) fn schedule(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.update_limits();
        if !mem::replace(&mut connection.is_scheduled, true) {
            self.connections.scheduled.push(id);
        }
    }

    /// Dispatches every scheduled connection, and returns the number of steps.
    #[inline]
    pub(crate) fn dispatch_scheduled(&mut self) -> usize {
        let (count, mut steps) = (self.connections.scheduled.len(), 0);
        if count > 0 {
            for index in 0..count {
                let id = self.connections.scheduled[index];
                let Some(connection) = self.connections.get_mut(id) else { continue };
                connection.is_scheduled = false;
                steps += self.dispatch(id);
            }
            self.connections.scheduled.drain(..count);
        }
        steps
    }

    /// Sends what the connection's lanes will take, and returns the number of steps.
    pub(crate) fn dispatch(&mut self, id: ConnectionId) -> usize {
        let connection = &mut self.connections[id];
        connection.has_gathered = false;
        let mut steps = if connection.gpu.is_some() { self.poll_gpu_copies(id) } else { 0 };
        while self.connections[id].can_send() {
            match self.step(id) {
                Ok(Step::Partial | Step::Last) => steps += 1,
                Ok(Step::NoRoom) => {
                    self.schedule(id);
                    break;
                }
                Ok(Step::Blocked) if proto::on_idle(self, id) => steps += 1,
                Ok(Step::Blocked) => break,
                Err(LaneError { lane, error }) => self.on_lane_error(id, lane, &error),
            }
        }
        if self.connections[id].redundancy.is_some() {
            self.set_due_marks(id);
        }
        self.connections[id].update_limits();
        steps
    }

    /// Control frames go first. The other two queues take turns, so that neither a long transfer
    /// nor a run of new messages starves the other.
    fn step(&mut self, id: ConnectionId) -> StepResult {
        if let Some(&frame) = self.connections[id].control_frames.front() {
            return self.step_control(id, frame);
        }
        let posted = self.step_posted(id)?;
        if !self.connections[id].can_send() {
            return Ok(posted);
        }
        Ok(match (posted, self.step_transfers(id)?) {
            (Step::Blocked, step) | (step, Step::Blocked) => step,
            (Step::NoRoom, Step::NoRoom) => Step::NoRoom,
            _ => Step::Partial,
        })
    }

    fn step_control(&mut self, id: ConnectionId, frame: ControlFrame) -> StepResult {
        let envelope = Envelope { id: frame.id, word: frame.word, flags: Flags::UNTRACKED };
        let outcome = match frame.op {
            Some(op) if frame.has_data => self.send_data(id, envelope, op)?,
            _ => self.send_numbers(id, envelope, &frame.numbers)?,
        };
        if outcome == Outcome::NoRoom {
            return Ok(Step::NoRoom);
        }
        self.connections[id].control_frames.pop_front();
        frame.op.into_iter().for_each(|op| self.release(op));
        Ok(Step::Last)
    }

    fn step_posted(&mut self, id: ConnectionId) -> StepResult {
        let connection = &self.connections[id];
        let Some(&op) = connection.posted.front().filter(|_| !connection.awaits_barrier) else {
            return Ok(Step::Blocked);
        };
        if self.is_progressing && connection.posted.len() == 1 {
            // This is the last operation of a burst, and the progress that it could wait for is here.
            self.operations[op].flags -= Flags::MAY_WAIT | Flags::MORE;
        }
        let step = proto::advance(self, id, op)?;
        if step == Step::Last {
            self.connections[id].posted.pop_front();
            self.release(op);
        }
        Ok(step)
    }

    fn step_transfers(&mut self, id: ConnectionId) -> StepResult {
        let Some(&op) = self.connections[id].transfers.front() else { return Ok(Step::Blocked) };
        let step = proto::advance(self, id, op)?;
        if step == Step::Last {
            self.connections[id].transfers.pop_front();
            self.release(op);
        }
        Ok(step)
    }
}

/// Takes `op` out of `queue`, and says whether it was there. The search starts from both ends, which
/// is where a program that cancels many operations begins.
pub(crate) fn remove_from(queue: &mut VecDeque<OperationId>, op: OperationId) -> bool {
    let mut indices = (0..queue.len().div_ceil(2)).flat_map(|step| [step, queue.len() - 1 - step]);
    indices.find(|&index| queue[index] == op).and_then(|index| queue.remove(index)).is_some()
}
