//! rdma-core's own test suite, on both providers in one guest.

use hns_test_support::pyverbs::{RUNNER, Results};

use crate::guest::Guest;

pub fn we_pass_what_the_c_provider_passes(guest: &mut Guest) {
    guest.offer_memory_windows();
    let [theirs, ours] = [
        "as_vendor provider env HNS_PROVIDER=system",
        "remove_c_provider;",
    ]
    .map(|choice| Results::parse(&guest.run(&format!("{choice} python3 - <<'END'\n{RUNNER}END"))));
    println!("\nC libhns: {theirs}\nours: {ours}");
    ours.assert_passes_all_of(&theirs);
}
