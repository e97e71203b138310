//! `cargo xtask package`: the release tarball, and the packages that clean Debian roots build from it.

mod root;
mod tarball;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use clap::ValueEnum;
use debian_archive::{Arch, Suite};

use crate::host::{self, Level};
use crate::shell::{self, Run};
pub use root::Root;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The options of `cargo xtask package`.
#[derive(clap::Args)]
pub struct Options {
    /// What to build. By default, all of them.
    #[arg(ignore_case = true)]
    kinds: Vec<Kind>,
    /// The architecture of the Debian packages. By default, this machine's.
    #[arg(long, value_parser = ["amd64", "arm64"])]
    arch: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    /// The release tarball and the Debian source package, from which the others are built.
    Source,
    /// Packages for Debian 12.
    Debian12,
    /// Packages for Debian 13.
    Debian13,
    /// The source RPM, and binary ones for this machine's architecture.
    Rpm,
}

/// Builds what was asked for, and prints where it is.
pub fn run(options: &Options) -> Result<()> {
    let arch = match options.arch.as_deref() {
        Some("amd64") => Arch::Amd64,
        Some(_) => Arch::Arm64,
        None => Arch::HOST,
    };
    let source = Source::build()?;
    let is_wanted = |kind: &&Kind| options.kinds.is_empty() || options.kinds.contains(kind);
    for kind in Kind::value_variants().iter().filter(is_wanted) {
        let directory = match kind {
            Kind::Source => source.directory().to_owned(),
            Kind::Debian12 => source.debs(Suite::Bookworm, arch)?,
            Kind::Debian13 => source.debs(Suite::Trixie, arch)?,
            Kind::Rpm => source.rpms()?,
        };
        println!("{}", directory.display());
    }
    Ok(())
}

/// The release tarball and the Debian source package.
pub struct Source(PathBuf);

impl Source {
    /// Packs the files that git tracks, as they are now.
    pub fn build() -> Result<Self> {
        host::provide(Level::Test)?;
        let directory = empty_directory("source")?;
        let scratch = tempfile::tempdir()?;
        let tree = scratch.path().join(format!("hns-rs-{VERSION}"));
        let tarball = directory.join(format!("hns-rs-{VERSION}.tar.xz"));
        tarball::write(&tree, &tarball)?;

        let upstream = directory.join(format!("hns-rs_{VERSION}.orig.tar.xz"));
        fs::hard_link(&tarball, upstream)?;
        let mut copy = Command::new("cp");
        copy.current_dir(&tree);
        copy.args(["-R", "packaging/debian", "."]).run()?;
        let mut build = Command::new("dpkg-source");
        build.current_dir(&directory).arg("--build").arg(&tree);
        build.read()?;
        Ok(Self(directory))
    }

    /// Where they are.
    pub fn directory(&self) -> &Path {
        &self.0
    }

    /// Builds the binary packages, and returns their directory. Another architecture is cross-built.
    pub fn debs(&self, suite: Suite, arch: Arch) -> Result<PathBuf> {
        let output = empty_directory(&format!("{}-{}", suite.name(), arch.name()))?;
        let root = Root::new(suite).with(&self.0).foreign(arch);
        let options = env::var("DEB_BUILD_OPTIONS").unwrap_or_default();
        let arguments = [arch.name(), &options];
        root.run(
            include_str!("package/scripts/build-debs"),
            &arguments,
            &output,
        )?;
        Ok(output)
    }

    /// Builds the RPMs with Debian 13's rpmbuild, and returns their directory.
    pub fn rpms(&self) -> Result<PathBuf> {
        let output = empty_directory("rpm")?;
        let root = Root::new(Suite::Trixie).with(&self.0);
        root.run(include_str!("package/scripts/build-rpms"), &[], &output)?;
        Ok(output)
    }
}

fn empty_directory(name: &str) -> Result<PathBuf> {
    let directory = shell::target().join("packages").join(name);
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir_all(&directory)?;
    Ok(directory)
}
