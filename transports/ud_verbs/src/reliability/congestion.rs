//! The congestion window and the retransmit time-out. Both follow TCP's rules.

use std::time::Duration;

use super::MAX_UNACKED;

/// The congestion window, in messages. It doubles in each round trip until the first loss. From
/// then on it grows by one in each, and a loss halves it.
#[derive(Debug)]
pub(super) struct Window {
    size: u8,
    threshold: u8,
    /// The arrivals counted towards the next increase, once the window is above the threshold.
    arrivals: u8,
}

impl Window {
    const INITIAL: u8 = 16;
    /// In a smaller window too few messages follow a loss to reveal it before a time-out does.
    const LEAST_THRESHOLD: u8 = 8;

    pub(super) fn new() -> Self {
        Self { size: Self::INITIAL, threshold: MAX_UNACKED as u8, arrivals: 0 }
    }

    pub(super) fn size(&self) -> usize {
        self.size.into()
    }

    pub(super) fn on_arrival(&mut self) {
        self.arrivals += 1;
        if self.size < self.threshold || self.arrivals >= self.size {
            (self.size, self.arrivals) = ((self.size + 1).min(MAX_UNACKED as u8), 0);
        }
    }

    pub(super) fn on_loss(&mut self) {
        self.threshold = (self.size / 2).max(Self::LEAST_THRESHOLD);
        (self.size, self.arrivals) = (self.size.min(self.threshold), 0);
    }

    /// Nothing is getting through, so start again from one message.
    pub(super) fn on_timeout(&mut self) {
        if self.size > 1 {
            self.on_loss();
        }
        self.size = 1;
    }
}

/// The time to wait for an ACK: the smoothed round trip plus four deviations, doubled for each
/// time-out since the last measurement.
#[derive(Debug, Default)]
pub(super) struct RetransmitTimeout {
    /// The smoothed round trip in microseconds, or 0 before the first measurement.
    round_trip: u32,
    deviation: u32,
    doublings: u8,
}

impl RetransmitTimeout {
    /// A stopped peer costs two datagrams in this time.
    pub(super) const LONGEST: Duration = Duration::from_secs(1);

    pub(super) fn interval(&self, least: Duration) -> Duration {
        let measured = Duration::from_micros((self.round_trip + 4 * self.deviation).into());
        (measured.max(least) * (1 << self.doublings)).min(Self::LONGEST)
    }

    pub(super) fn measure(&mut self, round_trip: Duration) {
        let sample = round_trip.min(Self::LONGEST).as_micros() as u32;
        if self.round_trip == 0 {
            (self.round_trip, self.deviation) = (sample, sample / 2);
        } else {
            self.deviation = (3 * self.deviation + self.round_trip.abs_diff(sample)) / 4;
            self.round_trip = (7 * self.round_trip + sample) / 8;
        }
        self.doublings = 0;
    }

    pub(super) fn on_timeout(&mut self) {
        self.doublings = (self.doublings + 1).min(20);
    }
}
