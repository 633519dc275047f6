#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct::fuzz_filters(bytes));
