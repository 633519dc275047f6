//! A clock for timing short intervals: reading it costs one counter instruction.

use std::time::Duration;

/// A reading of the [`Clock`], in units of [`Clock::nanos_per_tick`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticks(pub u64);

/// The processor's counter where it runs at a constant rate, and otherwise the monotonic clock.
///
/// ```
/// use std::time::Duration;
///
/// let clock = ucs::clock::Clock::new();
/// let start = clock.now();
/// std::thread::sleep(Duration::from_millis(2));
/// assert!(clock.between(start, clock.now()) > Duration::from_millis(1));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Clock(quanta::Clock);

impl Clock {
    /// Makes a clock. The first one in a process spins until the counter is calibrated, for
    /// 200 ms at worst, so nothing else in this crate makes one.
    pub fn new() -> Self {
        Self(quanta::Clock::new())
    }

    /// The counter, unscaled.
    #[inline]
    pub fn now(&self) -> Ticks {
        Ticks(self.0.raw())
    }

    /// The time from `start` to `end`, or zero if `end` is the earlier.
    #[inline]
    pub fn between(&self, start: Ticks, end: Ticks) -> Duration {
        self.0.delta(start.0, end.0)
    }

    /// The length of a tick, for scaling many readings at once.
    pub fn nanos_per_tick(&self) -> f64 {
        // Long enough that rounding to whole nanoseconds loses nothing.
        const SPAN: u64 = 1 << 40;
        self.0.delta_as_nanos(0, SPAN) as f64 / SPAN as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_scaling_agree() {
        let clock = Clock::new();
        let nanos = clock.between(Ticks(5), Ticks(1_000_005)).as_nanos() as f64;
        assert!((nanos - clock.nanos_per_tick() * 1e6).abs() < 2.0);
        assert_eq!(clock.between(Ticks(6), Ticks(5)), Duration::ZERO);
    }
}
