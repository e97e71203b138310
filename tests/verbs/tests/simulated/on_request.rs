//! The cases that run only when they are named, in the configurations that bear on them.

use super::*;

/// A combination counts as hung after a twentieth of this in processor time.
const TIMEOUT: [&str; 2] = ["--patience", "20"];

#[test]
fn every_verb_in_every_situation() {
    let extras = full().then(|| ours(Chip::Hip09).enable(EXTRAS));
    for sim in [ours(Chip::Hip09)].into_iter().chain(extras) {
        passes(suite(&sim).args(TIMEOUT).arg("situations::"), "");
    }
}

/// `write` is a cancellation point, and `ioctl` is not.
#[test]
fn written_commands_cancel_no_thread() {
    let mut command = whole_suite(&ours(Chip::Hip09).disable("ioctl"));
    command.args(TIMEOUT);
    passes(command.arg("situations::with_a_pending_cancel"), "");
}

#[test]
fn the_c_provider_returns_where_the_table_says() {
    let mut command = whole_suite(&theirs(Chip::Hip09));
    passes(command.args(TIMEOUT).arg("situations::"), "");
}

#[test]
fn races_with_the_event_thread() {
    for sim in [ours(Chip::Hip09), ours(Chip::Hip09).disable("ioctl")] {
        passes(suite(&sim).arg("event_races::"), "");
    }
}

#[test]
fn xrc_numbers_come_round() {
    passes(suite(&ours(Chip::Hip09)).arg("xrc::leftovers"), "");
}

#[test]
fn mlockall_costs_little() {
    for sim in [ours(Chip::Hip09), theirs(Chip::Hip09)] {
        passes(suite(&sim).arg("mlockall"), "");
        passes(
            suite(&sim.enable("rq-inline,cqe-inline")).arg("mlockall"),
            "",
        );
    }
}

#[test]
fn qps_leave_mappings() {
    passes(suite(&ours(Chip::Hip09)).arg("footprint::qps"), "");
}

#[test]
fn the_device_dies() {
    let sims = [
        ours(Chip::Hip09),
        ours(Chip::Hip09).enable(EXTRAS),
        ours(Chip::Hip09).enable("openeuler-dca"),
        ours(Chip::Hip08).disable("cq-record"),
    ];
    for sim in sims {
        passes(suite(&sim).arg("removal::"), "");
    }
    for mainline in ["reset-page", "reset-page,ioctl"] {
        let mut command = suite(&ours(Chip::Hip09).disable(mainline));
        passes(command.args(["removal::", "--skip", "no_doorbell"]), "");
    }
}

#[test]
fn hnsctl_names_what_is_wrong() {
    passes(suite(&ours(Chip::Hip09)).arg("inspection::"), "");
    passes(suite(&ours(Chip::Hip08)).arg("inspection::an_idle"), "");
}
