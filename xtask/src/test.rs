//! `cargo xtask test`: the lints, then one tier of the tests. `.config/nextest.toml` has each tier's tests.

use std::num::NonZeroUsize;
use std::process::Command;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result};
use debian_archive::Arch;

use crate::host::{self, Level};
use crate::kernel::{Choice, Kernel};
use crate::shell::{self, Run};
use crate::{conda, dist, lint, module};

const NEXTEST: &str = "cargo-nextest=0.9.132";

/// The options of `cargo xtask test`.
#[derive(clap::Args)]
pub struct Options {
    /// Only the lints and the fastest tests: no guest, and no download once set up.
    #[arg(long, group = "tier")]
    quick: bool,
    /// Add the guest matrix, the debug kernel, every rdma-core release, the packages and the long runs.
    #[arg(long, group = "tier")]
    full: bool,
    /// Only the tests against Debian unstable and the latest kernel, which change from day to day.
    #[arg(long, group = "tier")]
    upcoming: bool,
    /// Leave out the tests that passed in the last run.
    #[arg(long)]
    resume: bool,
    /// How many tests run at once. By default, one more than there are processors.
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,
    /// Only the tests whose name contains one of these.
    filters: Vec<String>,
}

/// Installs what is missing, lints and tests. The first step that fails ends the run.
pub fn run(options: &Options) -> Result<()> {
    let start = Instant::now();
    step("packages", || host::provide(Level::Test))?;
    let nextest = conda::install(NEXTEST)?.join("bin/cargo-nextest");
    step("shellcheck", lint::shell_scripts)?;
    step("ruff and mypy", lint::python)?;
    step("rustfmt, cargo check and clippy", lint::rust)?;
    step("kernel module", || build_modules(options))?;
    step("release build", || dist::build().map(drop))?;
    if !options.quick && !options.upcoming && options.filters.is_empty() {
        step("loom", || loom(options))?;
        step("documentation tests", || {
            shell::cargo("test").args(["--workspace", "--doc"]).run()
        })?;
    }
    step("tests", || run_tests(Command::new(nextest), options))?;
    eprintln!("All passed in {} s", start.elapsed().as_secs());
    Ok(())
}

fn step(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("==> {name}");
    let start = Instant::now();
    work().with_context(|| format!("the step `{name}` failed"))?;
    eprintln!("==> {name}: done in {} s", start.elapsed().as_secs());
    Ok(())
}

fn build_modules(options: &Options) -> Result<()> {
    use Arch::{Amd64, Arm64};
    let kernels: &[_] = match options {
        Options { full: true, .. } => &[
            (Choice::Stable, Arm64),
            (Choice::Stable, Amd64),
            (Choice::Bookworm, Arm64),
            (Choice::Bookworm, Amd64),
            (Choice::Debug, Arm64),
        ],
        Options { upcoming: true, .. } => &[(Choice::Latest, Arm64), (Choice::Latest, Amd64)],
        _ => &[(Choice::Stable, Arm64)],
    };
    for &(choice, arch) in kernels {
        module::build(&Kernel::resolve(choice, arch)?)?;
    }
    Ok(())
}

/// The provider's interleavings need a build of their own, with loom's locks and atomics.
fn loom(options: &Options) -> Result<()> {
    shell::cargo("test")
        .args(["-p", "hns-provider", "--features=loom"])
        .args(["--lib", "interleavings", "--"])
        .args(options.full.then_some("--include-ignored"))
        .run()
}

fn run_tests(mut nextest: Command, options: &Options) -> Result<()> {
    let is_long = options.full || options.upcoming;
    // Many tests spend a part of their time waiting, as for a guest's reset.
    let jobs = thread::available_parallelism()?.saturating_add(1);
    let retries = shell::target().join("retried-races");
    fs::write(&retries, "")?;
    nextest
        .current_dir(shell::root())
        .env("HNS_TEST_FULL", if is_long { "1" } else { "0" })
        .env("HNS_TEST_DIST_IS_BUILT", "1")
        .env("HNS_TEST_RETRIES", &retries)
        .args(["nextest", "run", "--workspace", "--target-dir=target"])
        .arg("--user-config-file=.config/nextest-record.toml")
        .arg(format!("--test-threads={}", options.jobs.unwrap_or(jobs)))
        .args(options.quick.then_some("--profile=quick"))
        .args(options.upcoming.then_some("--profile=upcoming"))
        .args(is_long.then_some("--run-ignored=all"))
        .args(options.resume.then_some("--rerun=latest"))
        .args(&options.filters);
    let outcome = nextest.run();
    eprint!("{}", fs::read_to_string(retries)?);
    outcome
}
