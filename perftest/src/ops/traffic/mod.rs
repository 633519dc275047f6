//! Non-blocking traffic on many connections, which plans and scenarios run on.
//!
//! A [`ThreadContext`] holds one end of each of a thread's flows. A flow is one connection, and has
//! a [`Subflow`] for each kind of operation on it. A subflow's operations have one size and are
//! numbered from 0, so its two ends only ever exchange counts. An [`Initiator`] starts the
//! operations and a [`Target`] answers them, through the [`Backend`] for `ucp` or `uct`.

mod ends;
mod protocol;

mod subflow;
mod thread_context;
mod transport;

use std::ops::Range;
use std::thread;

use ucp::{Features, Result};
use ucs::clock::Clock;

pub(crate) use self::ends::{Initiator, Target};

use self::subflow::Subflow;
pub(crate) use self::thread_context::{FlowEnd, FlowRoute, ThreadContext};

/// The features that this traffic needs in a context, beside those of its operations.
pub(crate) const FEATURES: Features = Features::AM.union(Features::RMA);

/// Tracks a thread's operations at one layer, and posts them through [`super::post`].
pub(crate) trait Backend {
    /// Starts as many of these operations as there is room for, and returns the next number.
    fn post(&mut self, subflow: &Subflow, numbers: Range<u64>) -> Result<u64>;

    /// Starts a flush, which counts as the unfinished operation `number` until all earlier ones
    /// have taken effect. `false` means that there is no room.
    fn flush(&mut self, subflow: &Subflow, number: u64) -> Result<bool>;

    /// The lowest number among the operations that have not completed locally.
    fn oldest(&mut self, subflow: &Subflow) -> Result<Option<u64>>;

    /// Counts the messages or notices that have arrived in full. Posts receives up to `limit`.
    fn arrived(&mut self, subflow: &Subflow, limit: u64) -> Result<u64>;

    /// Sends a count to the subflow's other end, and says whether there was room.
    fn signal(&mut self, subflow: &Subflow, count: u64) -> Result<bool>;

    fn poll(&mut self) -> Result<bool>;
}

/// A clock of the nanoseconds since `start`.
pub(crate) struct Stopwatch {
    clock: Clock,
    origin: u64,
    nanos_per_tick: f64,
}

/// Yields the CPU when a polling loop has been idle for some iterations.
pub(crate) struct Backoff {
    turns: u32,
    timeout: u32,
}

impl Stopwatch {
    pub(crate) fn new() -> Self {
        let clock = Clock::new();
        Self { origin: clock.now().0, nanos_per_tick: clock.nanos_per_tick(), clock }
    }

    pub(crate) fn start(&mut self) {
        self.origin = self.clock.now().0;
    }

    #[inline]
    pub(crate) fn now(&self) -> u64 {
        (self.clock.now().0.saturating_sub(self.origin) as f64 * self.nanos_per_tick) as u64
    }
}

impl Backoff {
    /// An oversubscribed thread yields early, since the peer may be waiting for the same CPU.
    pub(crate) fn new(is_oversubscribed: bool) -> Self {
        Self { turns: 0, timeout: if is_oversubscribed { 2 } else { 4096 } }
    }

    /// Ends an iteration of the loop, and says whether the thread yielded.
    #[inline]
    pub(crate) fn end_iteration(&mut self, was_busy: bool) -> bool {
        self.turns = if was_busy { 0 } else { self.turns + 1 };
        let pauses = self.turns == self.timeout;
        if pauses {
            self.turns = 0;
            thread::yield_now();
        }
        pauses
    }
}
