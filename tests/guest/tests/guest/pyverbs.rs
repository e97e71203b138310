//! rdma-core's own test suite, on both providers in one guest.

use std::collections::BTreeMap;

use crate::guest::Guest;

const RUNNER: &str = include_str!("pyverbs.py");

/// The outcome and the reason, by the test's name.
type Outcomes = BTreeMap<String, (String, String)>;

fn run_suite(guest: &mut Guest, label: &str, preparation: &str) -> Outcomes {
    let output = guest.run(&format!("{preparation}\npython3 - <<'END'\n{RUNNER}END"));
    let reports = output.lines().filter_map(|line| {
        let (outcome, rest) = line.split_once(" tests.")?;
        let (name, reason) = rest.split_once(' ')?;
        let is_report = ["pass", "skip", "fail"].contains(&outcome);
        is_report.then(|| (name.into(), (outcome.into(), reason.into())))
    });
    let outcomes: Outcomes = reports.collect();

    let count = |wanted| outcomes.values().filter(|(o, _)| o == wanted).count();
    let [pass, skip, fail] = ["pass", "skip", "fail"].map(count);
    println!("\n{label}: {pass} pass, {skip} skip, {fail} fail");
    for (name, (_, reason)) in outcomes.iter().filter(|(_, (o, _))| o == "fail") {
        println!("    {name}: {reason}");
    }
    assert!(pass > 0, "{output}");
    outcomes
}

pub fn we_pass_what_the_c_provider_passes(guest: &mut Guest) {
    let theirs = run_suite(guest, "C libhns", "export HNS_PROVIDER=system");
    let ours = run_suite(guest, "ours", "remove_c_provider");
    let passes = |outcomes: &Outcomes, name: &str| outcomes[name].0 == "pass";
    let lost = theirs
        .keys()
        .filter(|name| passes(&theirs, name) && !passes(&ours, name));
    let lost: Vec<_> = lost.map(|name| (name, &ours[name])).collect();
    assert!(lost.is_empty(), "{lost:#?}");
}
