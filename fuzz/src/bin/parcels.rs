#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucp::fuzz_parcels(bytes));
