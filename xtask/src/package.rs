//! `cargo xtask package`: the release tarball, and the packages that are built from it.

mod portable;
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
/// The directory that each tarball holds.
const TOP: &str = concat!("hns-rs-", env!("CARGO_PKG_VERSION"));

/// The options of `cargo xtask package`.
#[derive(clap::Args)]
pub struct Options {
    /// What to build. By default, all of them.
    #[arg(ignore_case = true)]
    kinds: Vec<Kind>,
    /// The architecture of the binary packages. By default, this machine's.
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
    /// Programs and libraries that work wherever they are unpacked, from glibc 2.31 on.
    Tarball,
    /// The source RPM, and binary ones with the same programs and libraries.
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
            Kind::Tarball => source.binary_tarball(arch)?,
            Kind::Rpm => source.rpms(arch)?,
        };
        println!("{}", directory.display());
    }
    Ok(())
}

/// The release tarball and the Debian source package.
pub struct Source {
    packages: PathBuf,
    unpacked: tempfile::TempDir,
}

impl Source {
    /// Packs the files that git tracks, as they are now.
    pub fn build() -> Result<Self> {
        host::provide(Level::Test)?;
        let directory = empty_directory("source")?;
        let scratch = tempfile::tempdir()?;
        let tree = scratch.path().join(TOP);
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
        Ok(Self {
            packages: directory,
            unpacked: scratch,
        })
    }

    /// Where they are.
    pub fn directory(&self) -> &Path {
        &self.packages
    }

    /// Builds the binary packages, and returns their directory. Another architecture is cross-built.
    pub fn debs(&self, suite: Suite, arch: Arch) -> Result<PathBuf> {
        let output = empty_directory(&format!("{}-{}", suite.name(), arch.name()))?;
        let root = Root::new(suite).with(&self.packages).foreign(arch);
        let options = env::var("DEB_BUILD_OPTIONS").unwrap_or_default();
        let arguments = [arch.name(), &options];
        root.run(
            include_str!("package/scripts/build-debs"),
            &arguments,
            &output,
        )?;
        Ok(output)
    }

    /// Builds the relocatable tarball, and returns its directory.
    pub fn binary_tarball(&self, arch: Arch) -> Result<PathBuf> {
        let output = empty_directory(&format!("tarball-{}", arch.name()))?;
        let scratch = tempfile::tempdir()?;
        let tree = scratch.path().join(TOP);
        portable::build(arch, &tree)?;
        portable::add_companions(&self.unpacked.path().join(TOP), &tree)?;
        let name = format!("hns-rs-{VERSION}-linux-{}.tar.xz", arch.machine());
        tarball::pack(&tree, &output.join(name))?;
        Ok(output)
    }

    /// Packs the RPMs with Debian 13's rpmbuild, and returns their directory.
    pub fn rpms(&self, arch: Arch) -> Result<PathBuf> {
        let output = empty_directory(&format!("rpm-{}", arch.name()))?;
        let scratch = tempfile::tempdir()?;
        portable::build(arch, &scratch.path().join("prebuilt"))?;
        let root = Root::new(Suite::Trixie)
            .with(&self.packages)
            .with(scratch.path());
        root.run(
            include_str!("package/scripts/build-rpms"),
            &[arch.machine()],
            &output,
        )?;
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
