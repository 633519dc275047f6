#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct_ud_verbs::fuzz_datagrams(bytes));
