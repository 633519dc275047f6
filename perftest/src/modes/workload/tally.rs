//! What a generator counts, and how that leaves its thread once a second.

use std::sync::mpsc::{self, Receiver, Sender};

use super::follower::{Event, Mouth};
use super::messages::SeatNote;
use crate::base::distribution::Recorder;

const SECOND: u64 = 1_000_000_000;

/// Within 0.4%, in 40 KiB for each track.
const DIGITS: u8 = 2;

/// A generator's counts for the present slice of time.
pub(super) struct Tallies<'a> {
    mouth: &'a Mouth,
    present: Vec<Tally>,
    /// Emptied by the process's main thread, so that the timed one only swaps.
    spares: (Sender<Vec<Tally>>, Receiver<Vec<Tally>>),
    /// The measured time, and the start of the present slice in it.
    measured: std::ops::Range<u64>,
    start: u64,
}

pub(super) struct Tally {
    track: usize,
    completed: u64,
    is_empty: bool,
    latencies: Recorder,
}

/// Counts that are on their way to the leader.
pub(super) struct Slice {
    tallies: Vec<Tally>,
    seconds: f64,
    owner: Sender<Vec<Tally>>,
}

impl<'a> Tallies<'a> {
    pub(super) fn new(mouth: &'a Mouth, tracks: &[usize], measured: std::ops::Range<u64>) -> Self {
        let (fresh, spares) =
            (|| tracks.iter().copied().map(Tally::new).collect(), mpsc::channel());
        let _ = spares.0.send(fresh());
        Self { mouth, present: fresh(), spares, start: measured.start, measured }
    }

    pub(super) fn measures(&self, time: u64) -> bool {
        self.measured.contains(&time)
    }

    /// A rate counts what completes in the measured time, and a latency what is due in it. So an
    /// overload shows in both: the one is not the offered load, and the other omits no straggler.
    #[inline]
    pub(super) fn record(&mut self, index: usize, [due, now]: [u64; 2], count: u64, legs: u64) {
        let (is_due, is_now) = (self.measures(due), self.measures(now));
        let tally = &mut self.present[index];
        tally.completed += if is_now { count * legs } else { 0 };
        if is_due {
            tally.latencies.record(now.saturating_sub(due) >> (legs - 1), count);
        }
        tally.is_empty &= !(is_due || is_now);
    }

    /// Sends off the slices that have ended.
    #[inline]
    pub(super) fn advance(&mut self, now: u64) {
        while self.start < self.measured.end && now >= self.measured.end.min(self.start + SECOND) {
            self.cut(self.start + SECOND);
        }
    }

    /// Ends the present slice.
    #[cold]
    pub(super) fn cut(&mut self, now: u64) {
        let end = now.clamp(self.start, self.measured.end);
        let seconds = (end - std::mem::replace(&mut self.start, end)) as f64 / 1e9;
        let fresh = |_| self.present.iter().map(|it| Tally::new(it.track)).collect();
        let spare = self.spares.1.try_recv().unwrap_or_else(fresh);
        let tallies = std::mem::replace(&mut self.present, spare);
        let slice = Slice { tallies, seconds, owner: self.spares.0.clone() };
        self.mouth.send(Event::Slice(self.mouth.seat, slice));
    }
}

impl Tally {
    fn new(track: usize) -> Self {
        Self { track, completed: 0, is_empty: true, latencies: Recorder::new(DIGITS) }
    }
}

impl Slice {
    pub(super) fn into_notes(mut self) -> Vec<SeatNote> {
        let used = self.tallies.iter_mut().filter(|tally| !tally.is_empty).map(|tally| {
            tally.is_empty = true;
            let completed = std::mem::take(&mut tally.completed);
            SeatNote::Tally { track: tally.track, completed, latencies: tally.latencies.take() }
        });
        let notes = used.chain([SeatNote::Slice { seconds: self.seconds }]).collect();
        let _ = self.owner.send(self.tallies);
        notes
    }
}
