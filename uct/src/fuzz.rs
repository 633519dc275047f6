//! Fuzzing of the lists that choose transports and devices.
#![forbid(unsafe_code)]
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use std::fmt::Display;

use ucs::config::Value;
use ucx_fuzzing::{Input, assert_printable};

use crate::filter::{Devices, Transports};

const WORDS: &[&str] = &[
    ",", ",", ",", "^", "\\", " ", "all", "ALL", "sm", "ib", "tcp", ":aux", "mlx5_", "[", "]", "-",
    "[0-3]", ":1",
];

const NAMES: [&str; 6] =
    ["shm", "tcp", "rc_verbs", "mlx5_0:1", "mlx5_12:2", "99999999999999999999"];

/// The body of the target `filters`.
pub fn fuzz_filters(bytes: &[u8]) {
    let text = Input::new(bytes).string(WORDS, 8);
    check(text.trim(), Transports::allows, |list| list.absent(&NAMES).count());
    check(text.trim(), Devices::allows, |list| list.absent(&NAMES).count());
}

fn check<T: Value + Display>(text: &str, allows: fn(&T, &str) -> bool, absent: fn(&T) -> usize) {
    let Ok(list) = T::parse(text).map_err(assert_printable) else { return };
    let allowed = |list: &T| NAMES.map(|name| allows(list, name));
    // Error messages quote the list.
    assert_printable(&list);
    let again = T::parse(&list.to_string()).expect("a printed list reads back");
    assert_eq!((allowed(&again), absent(&again)), (allowed(&list), absent(&list)), "{text:?}");
    if let Some(Ok(opposite)) = text.strip_prefix('^').map(T::parse) {
        assert_eq!(allowed(&opposite), allowed(&list).map(|is_allowed| !is_allowed), "{text:?}");
        assert_eq!(absent(&list), 0);
    }
}

#[test]
fn lists_mean_the_same_when_printed() {
    ucx_fuzzing::check(10_000, 40, fuzz_filters);
}
