//! rdma-core's own test suite.

use hns_test_support::pyverbs::{RUNNER, Results};
use hns_test_support::{Chip, Provider, Sim, full};

use crate::stage::Stage;

/// These expect a bad UD QP or address handle to be refused. HIP08 has neither, and we say
/// EOPNOTSUPP, at which they skip. The C provider passes by refusing all with another errno.
const NEED_DATAGRAMS: [&str; 2] = [
    ".test_create_ah_roce ",
    ".test_create_raw_qp_ex_with_illegal_caps_max_",
];

fn run_suite(chip: Chip, provider: Provider) -> String {
    // Debian's pyverbs is for Debian's Python, whichever is first in PATH.
    let mut stage = Stage::new(&Sim::new(chip, provider), "/usr/bin/python3", 1);
    stage.command.args(["-c", RUNNER]);
    let output = stage.run().stdout;
    println!(
        "{}, {} provider: {}",
        chip.name(),
        provider.name(),
        Results::parse(&output)
    );
    output
}

#[test]
fn we_pass_what_the_c_provider_passes() {
    for chip in Chip::ALL
        .into_iter()
        .filter(|chip| full() || *chip == Chip::Hip09)
    {
        let [ours, theirs] =
            [Provider::Rust, Provider::System].map(|provider| run_suite(chip, provider));
        let excepted = |line: &&str| {
            chip == Chip::Hip08 && NEED_DATAGRAMS.iter().any(|name| line.contains(name))
        };
        assert!(
            ours.lines()
                .filter(excepted)
                .all(|line| line.starts_with("skip")),
            "{ours}"
        );
        let theirs: Vec<_> = theirs.lines().filter(|line| !excepted(line)).collect();
        Results::parse(&ours).assert_passes_all_of(&Results::parse(&theirs.join("\n")));
    }
}
