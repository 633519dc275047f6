#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct_tcp::fuzz_frames(bytes));
