//! Choosing, for each peer and size, between a [get](super::get) and [frames](super::am) on one host.
//!
//! A get copies once, in the kernel, and takes every cache line from the sender. Frames are copied
//! twice, in a pipeline, and leave each buffer in its owner's cache. Which is faster depends on the
//! processors' distance, on whether both sides send, and on what the program does with the buffers
//! next. Only the program's own pace shows all of that, so the cost of a variant is the time from one
//! burst of sends to a later one, for each byte.
//!
//! Where both sides send, a mix of the variants leaves one side with most of the work, so neither would
//! ever change alone. One side therefore follows the other's choice for as long as that sends the same size.
#![forbid(unsafe_code)]

use std::mem;
use std::time::{Duration, Instant};

use ucs::autotuner::Autotuner;

/// A sample takes whole bursts, for at least this long.
const SAMPLE_TIME: Duration = Duration::from_micros(500);
/// After a change of variant, the bursts of at least this long are not counted.
const SETTLING_TIME: Duration = Duration::from_micros(200);
/// A get also lets the receiver finish while the sender computes, so it wins a near tie.
const FRAMES_PENALTY: f32 = 1.03;
/// The peer's choice is followed for this many bursts.
const FOLLOWED_BURSTS: u8 = 3;

/// The samples of each power of two that has been sent.
#[derive(Default)]
pub(super) struct VariantTuner(Vec<SizeClass>);

struct SizeClass {
    power: u32,
    /// Method 0 is a get, and method 1 is frames.
    variant: Autotuner<2>,
    since: Instant,
    bytes: usize,
    /// Whether the last sample had the same variant. The first one pays for moving buffers between caches.
    is_settled: bool,
    /// Whether the peer last chose frames, and for how many more bursts that is followed.
    peer: (bool, u8),
    prefers_frames: bool,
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
            let (variant, bytes, is_settled, peer, prefers_frames) = Default::default();
            self.0.push(SizeClass {
                power,
                variant,
                since: now,
                bytes,
                is_settled,
                peer,
                prefers_frames,
            });
            self.0.len() - 1
        });
        let class = &mut self.0[index];
        if starts_burst {
            class.choose(now);
        }
        class.bytes = class.bytes.saturating_add(length);
        class.prefers_frames
    }

    /// Follows the peer, which has sent `length` bytes.
    pub(super) fn follow(&mut self, length: usize, in_frames: bool) {
        if let Some(class) = self.0.iter_mut().find(|it| it.power == length.max(1).ilog2()) {
            class.peer = (in_frames, FOLLOWED_BURSTS);
        }
    }
}

impl SizeClass {
    fn choose(&mut self, now: Instant) {
        if let (in_frames, left @ 1..) = self.peer {
            (self.prefers_frames, self.peer.1) = (in_frames, left - 1);
            (self.since, self.bytes, self.is_settled) = (now, 0, false);
        } else if now - self.since >= if self.is_settled { SAMPLE_TIME } else { SETTLING_TIME } {
            let time = (now - mem::replace(&mut self.since, now)).as_secs_f32();
            let cost = time / mem::take(&mut self.bytes) as f32;
            if self.is_settled {
                self.variant.record(if self.prefers_frames { FRAMES_PENALTY * cost } else { cost });
            }
            let in_frames = self.variant.choice() == 1;
            self.is_settled = mem::replace(&mut self.prefers_frames, in_frames) == in_frames;
        }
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

    #[test]
    fn an_exchange_finds_the_faster_variant_though_a_mix_is_slower_than_either() {
        let ([mut leader, mut follower], mut now) =
            (<[VariantTuner; 2]>::default(), Instant::now());
        let mut in_frames = 0;
        for _ in 0..1000 {
            let [first, second] =
                [&mut leader, &mut follower].map(|it| it.prefers_frames(1 << 20, true, now));
            follower.follow(1 << 20, first);
            now += Duration::from_micros([800, 900, 600][usize::from(first) + usize::from(second)]);
            in_frames += usize::from(first && second);
        }
        assert!(in_frames > 900, "{in_frames}");
    }
}
