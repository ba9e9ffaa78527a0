#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| oncevm_executor::unstable::check_replies(input));
