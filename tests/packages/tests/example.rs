//! `examples/dca.c`, built against `target/dist`.

use std::process::Command;

use hns_test_support::{Chip, Provider, Run, Sim, dist, workspace_root};

#[test]
fn the_example_shares_a_few_rings_among_its_qps() {
    /// The example has 1024 QPs with 64 KiB rings, of which 4 are busy at once.
    const BUSY_KIB: u32 = 4 * 64;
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
    let counters = output.stdout.split_once(';').expect("counters").1;
    let words = counters.lines().take(1).flat_map(str::split_whitespace);
    let numbers: Vec<u32> = words.filter_map(|word| word.parse().ok()).collect();
    assert!(
        matches!(numbers[..], [1024, pool] if (BUSY_KIB..=2 * BUSY_KIB).contains(&pool)),
        "{output}"
    );

    let output = sim.disable("dca").command(&example).run();
    assert_eq!(output.status.code(), Some(1), "{output}");
    assert!(output.stderr.contains("DCA: Operation not supported"));
}
