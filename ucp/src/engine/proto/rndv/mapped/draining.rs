//! Receives that outlive their connection, because the sender is in the middle of a chunk of a
//! [mapped](super::mapped) message and cannot be stopped.
//!
//! That takes microseconds, unless the sender is stopped. The receive then keeps its buffer until
//! the chunk has landed or the sender has closed the link's socket. A sender does that only between
//! chunks, or by dying.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ucs::fork::Fd;
use ucs::log_warn;
use ucs::ptr_map::Key;

use super::Engine;
use crate::wireup::has_hung_up;

/// How long a forced close waits on the spot, and then how often it looks again.
const PATIENCE: Duration = Duration::from_millis(20);
/// A call that cannot return without the buffer says after this long what it waits for.
const WARNING_TIME: Duration = Duration::from_secs(1);

pub(super) struct Straggler {
    key: Key,
    socket: Arc<Fd>,
}

impl Engine {
    /// Keeps the sender out of the buffer of an operation whose connection has ended. If that cannot
    /// be done yet, the operation is set aside, and this says so. `socket` is the link's, unless the
    /// peer has closed that.
    pub(super) fn set_aside_if_written(&mut self, key: Key, socket: Option<&Arc<Fd>>) -> bool {
        let Some((copying, socket)) = self.operations[key].copying().zip(socket) else {
            return false;
        };
        copying.ticket().close();
        let straggler = Straggler { key, socket: Arc::clone(socket) };
        if self.await_sender(&straggler, PATIENCE) {
            return false;
        }
        self.unbind(key);
        self.stragglers.push(straggler);
        self.control().start_straggler_timer(PATIENCE);
        true
    }

    /// Ends the stragglers whose senders have let go.
    pub(super) fn review_stragglers(&mut self) {
        for straggler in std::mem::take(&mut self.stragglers) {
            match self.is_written(&straggler) {
                true => self.stragglers.push(straggler),
                false => self.finish(straggler.key),
            }
        }
        if !self.stragglers.is_empty() {
            self.control().start_straggler_timer(PATIENCE);
        }
    }

    /// Blocks until the `chosen` stragglers have ended, for a caller that gives their buffers back.
    pub(super) fn await_stragglers(&mut self, chosen: impl Fn(Key) -> bool) {
        let awaited: Vec<_> = self.stragglers.extract_if(.., |it| chosen(it.key)).collect();
        for straggler in awaited {
            if !self.await_sender(&straggler, WARNING_TIME) {
                log_warn!(
                    "waiting for a stopped peer, which is writing to the buffer of a receive"
                );
                self.await_sender(&straggler, Duration::MAX);
            }
            self.finish(straggler.key);
        }
    }

    /// Says whether the sender has let go within `time`.
    fn await_sender(&self, straggler: &Straggler, time: Duration) -> bool {
        let start = Instant::now();
        while self.is_written(straggler) {
            match start.elapsed() {
                waited if waited >= time => return false,
                waited => thread::sleep((waited / 2).min(PATIENCE)),
            }
        }
        true
    }

    fn is_written(&self, Straggler { key, socket }: &Straggler) -> bool {
        self.operations[*key].copying().is_some_and(|copying| copying.ticket().is_sender_copying())
            && !has_hung_up(socket)
    }
}
