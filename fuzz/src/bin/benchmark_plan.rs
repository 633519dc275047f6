#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucx_perftest::fuzz_plan(bytes));
