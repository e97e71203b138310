//! `cargo xtask dist`: the release files, laid out as an installation.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::host::{self, Level};
use crate::shell::{self, Run};

/// The finished `target/dist`.
pub struct Dist(PathBuf);

impl Dist {
    /// The directory above `bin`, `lib` and `include`.
    pub fn root(&self) -> &Path {
        &self.0
    }

    /// Prepares to run `hns-sim`.
    pub fn sim(&self) -> Command {
        Command::new(self.0.join("bin/hns-sim"))
    }
}

/// Builds the provider, `hnsctl` and the simulator for this machine.
pub fn build() -> Result<Dist> {
    host::provide(Level::Dist)?;
    let dist = shell::target().join("dist");
    build_programs(
        shell::cargo("build"),
        &shell::target().join("release"),
        &dist,
    )?;
    crate::provider::build_native(&dist)?;
    Ok(Dist(dist))
}

/// Where `hnsctl` and the simulator go, by cargo's names for them.
pub const PROGRAMS: [(&str, &str); 3] = [
    ("hns-sim", "bin/hns-sim"),
    ("hnsctl", "bin/hnsctl"),
    ("libhns_sim_preload.so", "lib/libhns-sim-preload.so"),
];

/// Puts [`PROGRAMS`] under `prefix`. `cargo_build` leaves the release profile's results in `output`.
pub fn build_programs(mut cargo_build: Command, output: &Path, prefix: &Path) -> Result<()> {
    cargo_build
        .args(["--release", "-p", "hns-sim", "-p", "hns-sim-preload"])
        .args(["-p", "hnsctl"])
        .run()?;
    PROGRAMS
        .iter()
        .try_for_each(|(built, path)| install(&output.join(built), &prefix.join(path)))
}

/// Copies a file into place by renaming, which leaves a running copy of the old one unharmed.
pub fn install(from: &Path, to: &Path) -> Result<()> {
    let staged = to.with_extension(format!("{}.new", std::process::id()));
    let copy = || {
        fs::create_dir_all(to.parent().unwrap_or(to))?;
        fs::copy(from, &staged)?;
        fs::rename(&staged, to)
    };
    copy().with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}
