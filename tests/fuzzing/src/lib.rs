//! What the bodies of the fuzz targets share.
//!
//! A body is a function of some bytes, in the crate that owns the parser. libFuzzer calls it from
//! `fuzz/`, and `cargo test` through `check`. It reads the bytes as an [`Input`], so that even
//! random ones make something that is nearly valid, and no corpus need be kept.
#![forbid(unsafe_code)]

mod input;

use std::fmt::Display;

pub use crate::input::Input;

/// Fails if `text` could steer a terminal, or forge a line of a log.
#[track_caller]
pub fn assert_printable(text: impl Display) {
    let text = text.to_string();
    assert!(!text.contains(char::is_control), "a control character in {text:?}");
}

/// Calls `body` with `cases` inputs of up to `longest` bytes, the same ones each time.
#[cfg(feature = "check")]
pub fn check(cases: u32, longest: usize, body: fn(&[u8])) {
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 10_000,
        ..Config::default()
    });
    let inputs = proptest::collection::vec(proptest::num::u8::ANY, 0..=longest);
    let outcome = runner.run(&inputs, |bytes| {
        body(&bytes);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}
