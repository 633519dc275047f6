//! Traffic that never waits: what plans and scenarios both run on.
//!
//! A thread's [`Station`] holds one end of each of its flows. A flow is one connection, and has a
//! [track](track::Track) for each kind of operation on it. A track's operations have one size and
//! are numbered from 0, so all that its ends tell each other is a count. Its [`Initiator`] starts
//! them and its [`Target`] answers, over the [`Wire`] of either layer.

mod ends;
mod protocol;

mod station;
mod track;
mod transport;

use std::ops::Range;
use std::thread;

use ucp::{Features, Result};
use ucs::clock::Clock;

pub(crate) use self::ends::{Initiator, Target};

pub(crate) use self::station::{End, Station, Way};
use self::track::Track;

/// What a station needs of its context, beside what its operations do.
pub(crate) const FEATURES: Features = Features::AM.union(Features::RMA);

/// One layer's way to carry a station's tracks.
pub(crate) trait Wire {
    /// Starts as many of these operations as there is room for, and returns the next number.
    fn post(&mut self, track: &Track, numbers: Range<u64>) -> Result<u64>;

    /// Starts a flush, which is an unfinished operation with this `number` until all before it have
    /// taken effect. `false` means that there is no room.
    fn flush(&mut self, track: &Track, number: u64) -> Result<bool>;

    /// The lowest number that is unfinished here.
    fn oldest(&mut self, track: &Track) -> Result<Option<u64>>;

    /// The count of messages or notices that are whole. Those below `limit` may be received.
    fn arrived(&mut self, track: &Track, limit: u64) -> Result<u64>;

    /// Tells the track's other end a count, if there is room.
    fn signal(&mut self, track: &Track, count: u64) -> Result<bool>;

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
pub(crate) struct Idler {
    turns: u32,
    patience: u32,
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

impl Idler {
    /// In a crowd, the peer may be waiting for this very CPU.
    pub(crate) fn new(is_crowded: bool) -> Self {
        Self { turns: 0, patience: if is_crowded { 2 } else { 4096 } }
    }

    /// Ends a turn, and says whether it paused.
    #[inline]
    pub(crate) fn turn(&mut self, was_busy: bool) -> bool {
        self.turns = if was_busy { 0 } else { self.turns + 1 };
        let pauses = self.turns == self.patience;
        if pauses {
            self.turns = 0;
            thread::yield_now();
        }
        pauses
    }
}
