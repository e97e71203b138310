//! See [`hns_driver_tests::fuzz::device`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    hns_driver_tests::fuzz::device(input);
});
