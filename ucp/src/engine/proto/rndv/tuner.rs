//! Choosing, for each peer and size, between a [get](super::get) and [frames](super::am) on one host.
//!
//! A get copies once, in the kernel, and takes every cache line from the sender. Frames are copied
//! twice, in a pipeline, and leave each buffer in its owner's cache. Which is faster depends on the
//! processors' distance, on whether both sides send, and on what the program does with the buffers
//! next. Only the program's own pace shows all of that, so the cost of a variant is the time from one
//! burst of sends to a later one, for each byte.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use ucs::autotuner::Autotuner;

/// A sample takes whole bursts, for at least this long.
const SAMPLE_TIME: Duration = Duration::from_micros(500);
/// A get also lets the receiver finish while the sender computes, so it wins a near tie.
const FRAMES_PENALTY: f32 = 1.03;

/// The samples of each power of two that has been sent.
#[derive(Default)]
pub(super) struct VariantTuner(Vec<SizeClass>);

struct SizeClass {
    power: u32,
    /// Method 0 is a get, and method 1 is frames.
    variant: Autotuner<2>,
    since: Instant,
    bytes: usize,
}

impl VariantTuner {
    /// Says whether a message of `length` bytes should go in frames. It `starts_burst` if no earlier
    /// rendezvous to the peer is under way.
    pub(super) fn prefers_frames(
        &mut self,
        length: usize,
        starts_burst: bool,
        now: Instant,
    ) -> bool {
        let power = length.max(1).ilog2();
        let index = self.0.iter().position(|class| class.power == power).unwrap_or_else(|| {
            self.0.push(SizeClass { power, variant: Autotuner::default(), since: now, bytes: 0 });
            self.0.len() - 1
        });
        let SizeClass { variant, since, bytes, .. } = &mut self.0[index];
        if starts_burst && now - *since >= SAMPLE_TIME {
            let penalty = if variant.choice() == 1 { FRAMES_PENALTY } else { 1.0 };
            variant.record(penalty * (now - *since).as_secs_f32() / *bytes as f32);
            (*since, *bytes) = (now, 0);
        }
        *bytes = bytes.saturating_add(length);
        variant.choice() == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_settles_on_its_faster_variant_and_never_changes_within_a_burst() {
        let (mut tuner, mut now) = (VariantTuner::default(), Instant::now());
        for (length, micros, expected) in [(1 << 16, [30, 20], true), (1 << 20, [200, 300], false)]
        {
            let mut agreed = 0;
            for _ in 0..1000 {
                let choice = tuner.prefers_frames(length, true, now);
                for _ in 0..5 {
                    now += Duration::from_micros(micros[usize::from(choice)]);
                    assert_eq!(tuner.prefers_frames(length, false, now), choice);
                }
                agreed += usize::from(choice == expected);
            }
            assert!(agreed > 940, "{agreed} of 1000 bursts of {length} bytes");
        }
    }
}
