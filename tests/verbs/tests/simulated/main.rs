//! The suite under `hns-sim`, on our provider and on the C one. Run `cargo xtask dist` first.

mod c_provider;
mod card_rules;
mod comparison;
mod configurations;
mod endurance;
mod on_request;

use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use debian_archive::{Arch, Packages, Suite, Tree};
use hns_test_support::{Chip, Output, Provider, Run, Sim, full};

const SUITE: &str = env!("CARGO_BIN_EXE_hns-verbs-suite");

/// What HIP09 can do but does not by default.
const EXTRAS: &str = "owner-mode,prefetch,rq-inline,cqe-inline,srq-record";

fn ours(chip: Chip) -> Sim {
    Sim::new(chip, Provider::Rust)
}

fn theirs(chip: Chip) -> Sim {
    Sim::new(chip, Provider::System)
}

/// Debian unstable's libibverbs and providers. Older C providers have faults of their own.
fn latest_rdma_core() -> &'static Tree {
    static TREE: OnceLock<Tree> = OnceLock::new();
    TREE.get_or_init(|| {
        let packages = ["ibverbs-providers", "librdmacm1t64", "libgcc-s1"];
        let packages = Packages::new(Suite::Unstable, Arch::HOST, packages);
        packages
            .with_dependencies()
            .fetch()
            .expect("Debian unstable's rdma-core")
    })
}

/// The suite under `sim`, which for the C provider means the latest one.
fn suite(sim: &Sim) -> Command {
    let mut command = match sim.provider {
        Provider::Rust => sim.command(SUITE),
        Provider::System => {
            let tree = latest_rdma_core();
            let providers = tree.libraries(Arch::HOST).join("libibverbs");
            let loader = tree
                .host_command(SUITE, &[&providers])
                .expect("a search path");
            let mut command = sim.command(loader.get_program());
            command.args(loader.get_args());
            command
        }
    };
    command.args(["--provider", sim.provider.name()]);
    command
}

/// Runs cases, which must pass, and must have lacked just the features in `absent`.
#[track_caller]
fn passes(command: &mut Command, absent: &str) -> Output {
    let deadline = Duration::from_secs(if full() { 7200 } else { 1200 });
    let output = command.run_within(deadline).success();
    let ending = format!("absent: {{{absent}}}\n");
    assert!(
        output.stdout.ends_with(&ending),
        "expected {ending}{output}"
    );
    output
}
