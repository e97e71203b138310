//! For the same calls, our provider tells the device what C libhns 65 tells it.

use std::fs;
use std::time::Duration;

use hns_device::trace::{self, Comparison, Record};
use hns_test_support::{Chip, Provider, Run};
use libtest_mimic::Trial;

use crate::guest::{self, Driver, Machine};

pub fn trials() -> Vec<Trial> {
    let trial = |chip: Chip| {
        let name = format!(
            "traces::{}::both_providers_tell_the_device_the_same",
            chip.name()
        );
        crate::trial(name, move || compare_providers(chip))
    };
    Chip::ALL.map(trial).into()
}

/// All that reaches the device in a boot of `machine` that runs the suite's fixed script.
pub fn of_script(machine: &Machine) -> Vec<Record> {
    let folder = guest::shared_folder();
    guest::install_programs(folder.path());
    let mut vm = machine.command(folder.path());
    vm.args(["--trace=trace", "--", "./hns-verbs-suite", "--provider"])
        .args([machine.provider.name(), "script"]);
    vm.run_within(Duration::from_secs(1800)).success();
    let text = fs::read_to_string(folder.path().join("trace")).expect("the trace");
    trace::parse(&text).expect("a well-formed trace")
}

fn compare_providers(chip: Chip) {
    let [theirs, mut ours] = [Provider::System, Provider::Rust].map(|provider| {
        of_script(&Machine {
            driver: Driver::Stock,
            chip,
            provider,
            variant: "rdma_core_65",
            options: &["--suite=unstable"],
        })
    });
    let comparison = Comparison::of_providers().with_batches();
    let agreed = comparison.compare(&theirs, &ours).expect("the same traces");
    print!("[{agreed} records agree] ");

    let has_direct_wqes = ours.iter().any(|record| record.kind == "doorbell:DIRECT");
    assert_eq!(has_direct_wqes, chip == Chip::Hip09);

    let read = ours
        .iter_mut()
        .find(|record| record.kind == "wqe:RDMA_READ");
    let mut fields = read.expect("the script reads").fields.iter_mut();
    fields
        .find(|(name, _)| name == "CQE")
        .expect("a WQE's field")
        .1 ^= 1;
    let mismatch = comparison
        .compare(&theirs, &ours)
        .expect_err("a flipped bit");
    assert!(mismatch.to_string().contains("CQE is"), "{mismatch}");
}
