//! `cargo xtask test`: every lint, then every test.

use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use crate::host::{self, Level};
use crate::shell::{self, Run};
use crate::{bench, dist, module};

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
    step("rustfmt", || {
        shell::cargo("fmt").args(["--all", "--check"]).run()
    })?;
    step("shellcheck", shellcheck)?;
    step("cargo check", || {
        shell::cargo("check")
            .args(["--locked", "--workspace"])
            .run()
    })?;
    step("clippy", || {
        shell::cargo("clippy")
            .args(["--workspace", "--all-targets", "--", "--deny=warnings"])
            .run()
    })?;
    step("kernel module", || module::check(options.full))?;
    step("release build", || dist::build().map(drop))?;
    step("instruction counts", || bench::run(&["check"]))?;
    step("tests", || {
        let mut tests = shell::cargo("test");
        tests.args(["--workspace", "--no-fail-fast"]);
        tests
            .env("HNS_TEST_FULL", if options.full { "1" } else { "0" })
            .run()
    })
}

fn step(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("==> {name}");
    let start = Instant::now();
    work()?;
    eprintln!("==> {name}: done in {} s", start.elapsed().as_secs());
    Ok(())
}

/// Finds scripts by their first line, since most have no extension.
fn shellcheck() -> Result<()> {
    let mut grep = Command::new("grep");
    grep.current_dir(shell::root())
        .args(["-rlIE", "--exclude-dir=target", "--exclude-dir=.git"]);
    let scripts = grep
        .args([
            "--exclude=*.rs",
            "--exclude=*.md",
            r"^#!.*[/ ](ba)?sh\b",
            ".",
        ])
        .read()?;
    Command::new("shellcheck")
        .current_dir(shell::root())
        .arg("--external-sources")
        .args(scripts.lines())
        .run()
}
