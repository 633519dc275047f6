//! Clocks that are cheap to read: one for short intervals, and a coarse one for long ones.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A reading of the kernel's coarse clock, in four bytes. It is good to 20 ms, and wraps after a year.
///
/// ```
/// use std::time::Duration;
/// use ucs::clock::Moment;
///
/// let start = Moment::now();
/// std::thread::sleep(Duration::from_millis(50));
/// assert!(Moment::now().since(start) >= Duration::from_millis(30));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment(u32);

impl Moment {
    const PER_SECOND: u32 = 100;

    /// Reads the clock.
    pub fn now() -> Self {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        let part = time.tv_nsec as u32 / (1_000_000_000 / Self::PER_SECOND);
        Self((time.tv_sec as u32).wrapping_mul(Self::PER_SECOND).wrapping_add(part))
    }

    /// The time from `earlier` to this.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_secs(self.0.wrapping_sub(earlier.0).into()) / Self::PER_SECOND
    }
}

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

    /// Reads the counter, without scaling it.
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
        // The span is long enough that rounding to whole nanoseconds loses nothing.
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
