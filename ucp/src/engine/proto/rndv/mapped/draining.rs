//! Receives that outlive their connection, because the sender is in the middle of copying a chunk
//! into their buffer and cannot be interrupted.
//!
//! A chunk takes microseconds, unless the sender's process is stopped. The receive then keeps its
//! buffer until the chunk has landed or the sender's process has exited.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use ucs::log_warn;

use super::{MappedCopy, state};
use crate::engine::connection::Disconnect;
use crate::engine::{Engine, OperationId};
use crate::wireup::{PeerProcess, WorkerTimer};

/// How long a forced close blocks for the sender, and how often the receive is checked after that.
const CHECK_PERIOD: Duration = Duration::from_millis(20);
/// A call that cannot return without the buffer says after this long what it waits for.
const WARNING_TIME: Duration = Duration::from_secs(1);

/// A receive whose connection has ended, with the process that may still write to it.
pub(super) struct Draining {
    op: OperationId,
    sender: Arc<PeerProcess>,
}

impl Draining {
    fn is_written(&self, engine: &Engine) -> bool {
        let copy = MappedCopy::of(&engine.operations[self.op]);
        copy.is_some_and(|copy| copy.control().is_sender_copying()) && !self.sender.has_exited()
    }

    /// Blocks for up to `time`, and says whether the sender has stopped writing.
    fn wait(&self, engine: &Engine, time: Duration) -> bool {
        let start = Instant::now();
        while self.is_written(engine) {
            match start.elapsed() {
                waited if waited >= time => return false,
                waited => thread::sleep((waited / 2).min(CHECK_PERIOD)),
            }
        }
        true
    }
}

/// Keeps the sender from starting another chunk in the buffer of an operation whose connection has
/// ended. If the sender stays inside a chunk, the operation is left to drain, and this says so.
pub(crate) fn drain_if_written(
    engine: &mut Engine,
    op: OperationId,
    disconnect: &Disconnect,
) -> bool {
    let Some((copy, sender)) =
        MappedCopy::of(&engine.operations[op]).zip(disconnect.process.clone())
    else {
        return false;
    };
    copy.control().close();
    let draining = Draining { op, sender };
    if draining.wait(engine, CHECK_PERIOD) {
        return false;
    }
    engine.unbind(op);
    state(engine).draining.push(draining);
    engine.start_timer(WorkerTimer::Draining, CHECK_PERIOD);
    true
}

/// Finishes the draining receives whose senders have stopped writing.
pub(crate) fn on_draining_timer(engine: &mut Engine) {
    for draining in mem::take(&mut state(engine).draining) {
        match draining.is_written(engine) {
            true => state(engine).draining.push(draining),
            false => engine.finish(draining.op),
        }
    }
    if !state(engine).draining.is_empty() {
        engine.start_timer(WorkerTimer::Draining, CHECK_PERIOD);
    }
}

/// Blocks until the `chosen` draining receives have finished, for a caller that frees their buffers.
pub(crate) fn await_draining(engine: &mut Engine, chosen: impl Fn(OperationId) -> bool) {
    let awaited: Vec<_> = state(engine).draining.extract_if(.., |it| chosen(it.op)).collect();
    for draining in awaited {
        if !draining.wait(engine, WARNING_TIME) {
            log_warn!("waiting for a stopped peer, which is writing to the buffer of a receive");
            draining.wait(engine, Duration::MAX);
        }
        engine.finish(draining.op);
    }
}

/// Ends every connection whose peer may write to a receive's buffer, and waits until none can.
pub(crate) fn abort_shared_copies(engine: &mut Engine) {
    let copying = engine.operations.iter().filter(|(_, it)| MappedCopy::of(it).is_some());
    for id in copying.filter_map(|(_, it)| it.connection).collect::<Vec<_>>() {
        engine.set_failed(id, crate::Error::Closed);
        engine.purge();
    }
    await_draining(engine, |_| true);
}
