//! Traffic that never waits: what plans and scenarios both run on.
//!
//! A thread's [`ThreadContext`] holds one end of each of its flows. A flow is one connection, and has a
//! [track](track::Track) for each kind of operation on it. A track's operations have one size and
//! are numbered from 0, so all that its ends tell each other is a count. Its [`Initiator`] starts
//! them and its [`Target`] answers, over the [`Backend`] of either layer.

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

/// What a station needs of its context, beside what its operations do.
pub(crate) const FEATURES: Features = Features::AM.union(Features::RMA);

/// One layer's way to carry a station's tracks.
pub(crate) trait Backend {
    /// Starts as many of these operations as there is room for, and returns the next number.
    fn post(&mut self, subflow: &Subflow, numbers: Range<u64>) -> Result<u64>;

    /// Starts a flush, which is an unfinished operation with this `number` until all before it have
    /// taken effect. `false` means that there is no room.
    fn flush(&mut self, subflow: &Subflow, number: u64) -> Result<bool>;

    /// The lowest number that is unfinished here.
    fn oldest(&mut self, subflow: &Subflow) -> Result<Option<u64>>;

    /// The count of messages or notices that are whole. Those below `limit` may be received.
    fn arrived(&mut self, subflow: &Subflow, limit: u64) -> Result<u64>;

    /// Tells the track's other end a count, if there is room.
    fn signal(&mut self, subflow: &Subflow, count: u64) -> Result<bool>;

    /// Progresses, and says whether anything happened.
    fn poll(&mut self) -> Result<bool>;
}

/// Nanoseconds since it was last started.
pub(crate) struct Stopwatch {
    clock: Clock,
    origin: u64,
    nanos_per_tick: f64,
}

/// Gives the CPU away when a loop has had nothing to do for some turns.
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
    /// In a crowd, the peer may be waiting for this very CPU.
    pub(crate) fn new(is_oversubscribed: bool) -> Self {
        Self { turns: 0, timeout: if is_oversubscribed { 2 } else { 4096 } }
    }

    /// Ends a turn, and says whether it paused.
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
