#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct_rc_verbs::fuzz_wire(bytes));
