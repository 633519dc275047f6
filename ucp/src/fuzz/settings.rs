//! Fuzzing of this layer's settings, and of the protocol tables that they shape.
#![forbid(unsafe_code)]

use ucx_fuzzing::{Input, assert_printable};

use super::selection::{check_selection, identity, selector};
use crate::Config;
use crate::settings::Settings;

const WORDS: &[&str] = &[
    "0",
    "1",
    "8",
    "1K",
    "8K",
    "3M",
    "9T",
    "inf",
    "auto",
    "intra:",
    "inter:",
    ",",
    "am",
    "get_zcopy",
];

/// The body of the target `protocol_settings`.
pub fn fuzz_settings(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let (local, remote) = (identity(&mut input), identity(&mut input));
    let selector = selector(&local, &remote, &mut input);
    let mut config = Config::default();
    while !input.is_empty() {
        let mut changed = config.clone();
        changed.set(input.pick(Settings::DESCRIPTIONS).name, input.string(WORDS, 2));
        if Settings::read(&changed).map_err(assert_printable).is_ok() {
            config = changed;
        }
    }
    check_selection(&selector, Some(&Settings::read(&config).unwrap()));
}

#[test]
fn any_settings_make_sound_tables() {
    ucx_fuzzing::check(1000, 200, fuzz_settings);
}
