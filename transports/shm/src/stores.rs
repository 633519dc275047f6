//! The choice between ordinary and streaming (non-temporal) stores for long payloads.
//!
//! An ordinary store must first take its cache line from the reader. Between processors that share
//! no cache, that is slower than going through main memory: three times, on an EPYC.
//!
//! What a store costs depends on which kind last wrote its line. So a trial takes two short laps, in
//! each of which one zone of the ring gets ordinary stores and the next streaming ones, and only the
//! second lap is timed.

use std::mem;
use std::time::{Duration, Instant};

use uct::Buffer;

use crate::sync::{Ordering, fence};

/// A shorter payload cannot make up for the fence after streaming stores.
pub(crate) const LONG: usize = 2048;

/// The size of a zone. The first of a lap is not used, since short records may fill it.
const ZONE: usize = 32 << 10;

/// The bytes between two trials quadruple from the first of these, until the choice changes.
const MIN_PAUSE: usize = 1 << 20;
const MAX_PAUSE: usize = 128 << 20;

/// The seconds for each byte that streaming must save the writer. It makes the reader wait for main
/// memory, and ordinary stores get faster once the trial is over and [laps](crate::laps) are long.
const STREAMING_PENALTY: f32 = 150e-12;

pub(crate) struct StoreTuner {
    streams: bool,
    stage: Stage,
    pause: usize,
    last_offset: usize,
}

enum Stage {
    /// No trial begins before this many more bytes have been written.
    Pausing(usize),
    Priming,
    /// The time and the bytes of ordinary stores, and those of streaming ones.
    Timing([(Duration, usize); 2]),
}

impl StoreTuner {
    pub(crate) fn new() -> Self {
        Self { streams: false, stage: Stage::Priming, pause: MIN_PAUSE, last_offset: 0 }
    }

    /// Whether the ring should have long laps.
    pub(crate) fn wants_long_laps(&self) -> bool {
        !can_stream() || !self.streams && matches!(self.stage, Stage::Pausing(1..))
    }

    /// Says whether to stream a payload of `length` bytes to `offset` in the ring. If a start time is
    /// returned too, the caller must pass it to [`Self::end`] after the send.
    #[inline(always)]
    pub(crate) fn begin(&mut self, length: usize, offset: usize) -> (bool, Option<Instant>) {
        if length < LONG || !can_stream() {
            return (false, None);
        }
        if mem::replace(&mut self.last_offset, offset) > offset {
            self.on_lap();
        }
        match (&mut self.stage, offset / ZONE) {
            (Stage::Pausing(left), _) => *left = left.saturating_sub(length),
            (Stage::Priming, zone @ 1..=2) => return (zone == 2, None),
            (Stage::Timing(_), zone @ 1..=2) => return (zone == 2, Some(settled_time())),
            _ => {}
        }
        (self.streams, None)
    }

    #[cold]
    pub(crate) fn end(&mut self, length: usize, streamed: bool, start: Instant) {
        self.record(length, streamed, settled_time() - start);
    }

    fn record(&mut self, length: usize, streamed: bool, time: Duration) {
        if let Stage::Timing(sums) = &mut self.stage {
            let sum = &mut sums[usize::from(streamed)];
            *sum = (sum.0 + time, sum.1 + length);
        }
    }

    #[cold]
    fn on_lap(&mut self) {
        self.stage = match self.stage {
            Stage::Pausing(1..) => return,
            Stage::Pausing(0) => Stage::Priming,
            Stage::Priming => Stage::Timing(Default::default()),
            Stage::Timing(sums @ [(_, 1..), (_, 1..)]) => {
                let [ordinary, streaming] =
                    sums.map(|(time, bytes)| time.as_secs_f32() / bytes as f32);
                let streams = streaming + STREAMING_PENALTY < ordinary;
                let has_changed = mem::replace(&mut self.streams, streams) != streams;
                self.pause = if has_changed { MIN_PAUSE } else { MAX_PAUSE.min(4 * self.pause) };
                Stage::Pausing(self.pause)
            }
            Stage::Timing(_) => Stage::Pausing(self.pause),
        };
    }
}

/// Returns the time after all earlier stores have completed.
fn settled_time() -> Instant {
    fence(Ordering::SeqCst);
    Instant::now()
}

/// Fills `room` with `parts`, whose lengths add up to its own.
///
/// # Safety
/// The parts must be readable, and `streams` come from [`StoreTuner::begin`] or be false.
#[inline(always)]
pub(crate) unsafe fn fill(mut room: &mut [u8], parts: impl Iterator<Item = Buffer>, streams: bool) {
    for part in parts {
        let place;
        (place, room) = room.split_at_mut(part.length);
        // SAFETY: The part is readable and as long as `place`, and `streams` implies AVX.
        unsafe {
            match streams {
                true => stream(part.pointer, place),
                false => uct::copy(part.pointer, place.as_mut_ptr(), part.length),
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn can_stream() -> bool {
    is_x86_feature_detected!("avx")
}

/// # Safety
/// `from` must be readable for as many bytes as `to` has, and [`can_stream`] true.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(from: *const u8, to: &mut [u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    const LINE: usize = 64;
    let head = to.as_ptr().align_offset(LINE).min(to.len());
    let (tail, length, to) = (to.len() - (to.len() - head) % LINE, to.len(), to.as_mut_ptr());
    // SAFETY: The three ranges make up both buffers, the middle one is aligned in `to`, and the fence
    // comes before any other access to it.
    unsafe {
        for offset in (head..tail).step_by(size_of::<__m256i>()) {
            _mm256_stream_si256(to.add(offset).cast(), _mm256_loadu_si256(from.add(offset).cast()));
        }
        uct::copy(from.add(tail), to.add(tail), length - tail);
        uct::copy(from, to, head);
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn can_stream() -> bool {
    false
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream(_from: *const u8, _to: &mut [u8]) {
    unreachable!("this processor has no streaming stores")
}

#[cfg(all(test, not(ucx_loom)))]
mod tests {
    use super::*;

    #[test]
    fn either_kind_of_store_fills_just_its_room_at_any_alignment() {
        let source: Vec<u8> = (1..=251).cycle().take(400).collect();
        for streams in [false, can_stream()] {
            for (start, length) in (0..64).flat_map(|start| (0..300).map(move |it| (start, it))) {
                let (mut memory, (first, second)) =
                    ([0; 400], source[..length].split_at(length / 5));
                let parts = [first, second].map(|part| Buffer::new(part.as_ptr(), part.len()));
                // SAFETY: The parts are slices.
                unsafe { fill(&mut memory[start..start + length], parts.into_iter(), streams) };
                let mut expected = [0; 400];
                expected[start..start + length].copy_from_slice(&source[..length]);
                assert_eq!(memory, expected);
            }
        }
    }

    /// An ordinary store is slow after a streaming one, so a trial of one lap would never go back.
    #[test]
    fn the_choice_follows_the_distance_of_the_reader_in_both_directions() {
        const RECORD: usize = 8 << 10;
        let (mut stores, mut was_streamed) = (StoreTuner::new(), [false; 128]);
        for (ordinary, should_stream) in [(800, false), (3500, true), (800, false)] {
            let mut streamed = 0;
            for slot in (0..was_streamed.len()).cycle().take(300_000) {
                let (streams, timer) = stores.begin(RECORD, slot * RECORD);
                let cost = match (streams, mem::replace(&mut was_streamed[slot], streams)) {
                    (true, _) => 400,
                    (false, true) => 2000,
                    (false, false) => ordinary,
                };
                if timer.is_some() {
                    stores.record(RECORD, streams, Duration::from_nanos(cost));
                }
                streamed += usize::from(streams);
            }
            match should_stream && can_stream() {
                true => assert!(streamed > 280_000, "{streamed}"),
                false => assert!(streamed < 20_000, "{streamed}"),
            }
        }
    }
}
