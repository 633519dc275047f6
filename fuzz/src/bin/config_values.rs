#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucs::fuzz_values(bytes));
