//! `cargo xtask bench`: builds and starts `bench/report`, which has the options.

use std::ffi::OsStr;

use anyhow::Result;

use crate::host::{self, Level};
use crate::shell::{self, Run};

/// Runs the benchmarks that `arguments` name.
pub fn run(arguments: &[impl AsRef<OsStr>]) -> Result<()> {
    host::provide(Level::Bench)?;
    let mut report = shell::cargo("run");
    report.current_dir(std::env::current_dir()?);
    report
        .args(["--quiet", "--package", "hns-bench", "--"])
        .args(arguments)
        .run()
}
