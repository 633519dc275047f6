#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucp_tensor::fuzz_messages(bytes));
