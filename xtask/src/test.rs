//! `cargo xtask test`: every lint, then every test.

use std::time::Instant;

use anyhow::Result;

use crate::host::{self, Level};
use crate::shell::{self, Run};
use crate::{bench, dist, lint, module};

/// The options of `cargo xtask test`.
#[derive(clap::Args)]
pub struct Options {
    /// Add the whole guest matrix, every rdma-core release and the long runs.
    #[arg(long)]
    full: bool,
}

/// Installs what is missing, lints and tests.
pub fn run(options: &Options) -> Result<()> {
    step("packages", || host::provide(Level::Test))?;
    step("shellcheck", lint::shell_scripts)?;
    step("ruff and mypy", lint::python)?;
    step("rustfmt, cargo check and clippy", lint::rust)?;
    step("kernel module", || module::check(options.full))?;
    step("release build", || dist::build().map(drop))?;
    step("loom", || {
        let arguments = [
            "-p",
            "hns-provider",
            "--features=loom",
            "--lib",
            "interleavings",
        ];
        shell::cargo("test").args(arguments).run()
    })?;
    step("tests", || {
        let mut tests = shell::cargo("test");
        tests.args(["--workspace", "--no-fail-fast", "--"]);
        tests.args(options.full.then_some("--include-ignored"));
        tests
            .env("HNS_TEST_FULL", if options.full { "1" } else { "0" })
            .run()
    })?;
    step("instruction counts", || bench::run(&["check"]))
}

fn step(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("==> {name}");
    let start = Instant::now();
    work()?;
    eprintln!("==> {name}: done in {} s", start.elapsed().as_secs());
    Ok(())
}
