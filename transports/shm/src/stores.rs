//! The choice between ordinary and streaming (non-temporal) stores for long payloads.
//!
//! An ordinary store must first take its cache line from the reader. Between processors that share
//! no cache, that is slower than going through main memory: three times, on an EPYC.

use std::time::{Duration, Instant};

use uct::Buffer;

use crate::sync::{Ordering, fence};
use ucs::autotuner::Autotuner;

/// A shorter payload cannot make up for the fence after streaming stores.
const LONG: usize = 2048;

/// A sample spans `STRIDE` bytes. If the autotuner uses it, its last `TIMED` bytes are timed.
const STRIDE: usize = 128 << 10;
const TIMED: usize = 32 << 10;

/// Only the writer is timed, but streaming also makes the reader wait for main memory.
const STREAMING_PENALTY: f32 = 1.5;

pub(crate) struct StoreTuner {
    tuner: Autotuner<2>,
    /// The bytes written in the current sample.
    written: usize,
    timed: (Duration, usize),
}

impl StoreTuner {
    pub(crate) fn new() -> Self {
        Self { tuner: Autotuner::default(), written: 0, timed: (Duration::ZERO, 0) }
    }

    /// Says whether to stream a payload of `length` bytes. If a start time is returned too, the
    /// caller must pass it to [`Self::end`] after the send.
    #[inline(always)]
    pub(crate) fn begin(&mut self, length: usize) -> (bool, Option<Instant>) {
        if length < LONG {
            return (false, None);
        }
        self.written += length;
        if self.written > STRIDE - TIMED && self.tuner.is_deciding() {
            return (self.streams(), Some(settled_time()));
        }
        if self.written >= STRIDE {
            self.tuner.record(f32::INFINITY);
            self.written = 0;
        }
        (self.streams(), None)
    }

    #[cold]
    pub(crate) fn end(&mut self, length: usize, start: Instant) {
        self.timed = (self.timed.0 + (settled_time() - start), self.timed.1 + length);
        if self.written >= STRIDE {
            let cost = self.timed.0.as_secs_f32() / self.timed.1 as f32;
            self.tuner.record(if self.streams() { STREAMING_PENALTY * cost } else { cost });
            (self.written, self.timed) = (0, (Duration::ZERO, 0));
        }
    }

    #[inline(always)]
    fn streams(&self) -> bool {
        self.tuner.choice() == 1 && can_stream()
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
                false => uct::copy_out(part.pointer, place.as_mut_ptr(), part.length),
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

    #[test]
    fn both_kinds_are_tried() {
        let (mut stores, mut streamed) = (StoreTuner::new(), 0);
        for _ in 0..3 * STRIDE / LONG {
            let (streams, timer) = stores.begin(LONG);
            streamed += usize::from(streams);
            timer.into_iter().for_each(|start| stores.end(LONG, start));
        }
        assert_eq!(streamed, if can_stream() { STRIDE / LONG } else { 0 });
    }
}
