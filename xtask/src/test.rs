//! `cargo xtask test`: every lint, then every test.

mod progress;
mod sources;
mod suites;

use std::num::NonZeroUsize;

use anyhow::Result;
use debian_archive::Arch;

use crate::host::{self, Level};
use crate::kernel::{Choice, Kernel};
use crate::shell::{self, Run};
use crate::{bench, dist, lint, module};
use progress::Progress;

/// The options of `cargo xtask test`.
#[derive(clap::Args)]
pub struct Options {
    /// Add the whole guest matrix, the debug kernel, every rdma-core release and the long runs.
    #[arg(long)]
    full: bool,
    /// Skip the steps that have passed, unless a source file has changed since.
    #[arg(long)]
    resume: bool,
    /// How many suites of a full run go at once.
    #[arg(long, short, default_value = "2", requires = "full")]
    jobs: NonZeroUsize,
}

/// Installs what is missing, lints and tests.
pub fn run(options: &Options) -> Result<()> {
    let name = if options.full { "full" } else { "default" };
    let record = shell::target().join("test-progress").join(name);
    let progress = Progress::start(shell::root(), &record, options.resume)?;
    let outcome = steps(&progress, options);
    eprint!("\n{progress}");
    outcome.and(progress.verdict())
}

fn steps(progress: &Progress, &Options { full, jobs, .. }: &Options) -> Result<()> {
    progress.prepare("packages", || host::provide(Level::Test))?;
    progress.require("shellcheck", lint::shell_scripts)?;
    progress.require("ruff and mypy", lint::python)?;
    progress.require("rustfmt, cargo check and clippy", lint::rust)?;
    progress.require("kernel module", || module::check(full))?;
    if full {
        progress.prepare("debug kernel", || {
            module::build(&Kernel::resolve(Choice::Debug, Arch::Arm64)?).map(drop)
        })?;
    }
    progress.prepare("release build", || dist::build().map(drop))?;
    progress.require("loom", || {
        let arguments = [
            "-p",
            "hns-provider",
            "--features=loom",
            "--lib",
            "interleavings",
        ];
        shell::cargo("test").args(arguments).run()
    })?;
    if full {
        let suites = progress.prepare("test build", suites::full)?.into_iter();
        let checks = suites.map(|suite| (suite.name.clone(), || suite.run()));
        progress.attempt_each(jobs, checks);
    } else {
        for (name, mut tests) in suites::default()? {
            progress.attempt(name, || tests.run());
        }
    }
    progress.attempt("instruction counts", || bench::run(&["check"]));
    Ok(())
}
