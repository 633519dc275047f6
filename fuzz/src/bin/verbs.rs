#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct_verbs::fuzz_verbs(bytes));
