//! See [`hns_provider::testing::fuzz_completions`].
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    hns_provider::testing::fuzz_completions(input);
});
