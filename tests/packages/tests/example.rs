//! `examples/dca.c`, built against `target/dist`.

use std::process::Command;

use hns_test_support::{Chip, Provider, Run, Sim, dist, workspace_root};

#[test]
fn the_example_shares_a_few_rings_among_its_qps() {
    /// The example's 100 QPs would otherwise hold 16 KiB each.
    const UNSHARED_KIB: u32 = 1600;
    let directory = tempfile::tempdir().unwrap();
    let example = directory.path().join("dca");
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-I"]);
    cc.arg(dist("include")).arg("-o").arg(&example);
    cc.arg(workspace_root().join("examples/dca.c"));
    cc.arg(dist("lib/libhns.so.1")).arg("-libverbs");
    cc.run().success();

    let sim = Sim::new(Chip::Hip09, Provider::Rust);
    let output = sim.command(&example).run().success();
    let words = output.stdout.split(' ');
    let numbers: Vec<u32> = words.filter_map(|word| word.parse().ok()).collect();
    assert!(
        matches!(numbers[..], [100, pool] if pool < UNSHARED_KIB / 10),
        "{output}"
    );

    let output = sim.disable("dca").command(&example).run();
    assert_eq!(output.status.code(), Some(1), "{output}");
    assert!(output.stderr.contains("DCA: Operation not supported"));
}
