//! The programs and libraries of the relocatable tarball and of the RPMs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use debian_archive::Arch;

use super::VERSION;
use crate::cross::Toolchain;
use crate::dist::install;
use crate::shell::Run;

/// A build that needs nothing newer than glibc 2.31.
pub struct Portable {
    toolchain: Toolchain,
    provider: PathBuf,
}

impl Portable {
    /// Builds the provider, `hnsctl` and the simulator.
    pub fn build(arch: Arch) -> Result<Self> {
        let toolchain = Toolchain::fetch_for(arch)?;
        let mut build = toolchain.cargo("build");
        build.args(["--release", "-p", "hnsctl", "-p", "hns-sim"]);
        build.args(["-p", "hns-sim-preload"]).run()?;
        let provider = toolchain.provider()?;
        Ok(Self {
            toolchain,
            provider,
        })
    }

    /// Makes `bin` and `lib` under `prefix`.
    pub fn install(&self, prefix: &Path) -> Result<()> {
        let release = self.toolchain.output("release");
        for (from, to) in [
            (release.join("hnsctl"), "bin/hnsctl"),
            (release.join("hns-sim"), "bin/hns-sim"),
            (
                release.join("libhns_sim_preload.so"),
                "lib/libhns-sim-preload.so",
            ),
            (self.provider.join("lib/libhns.so.1"), "lib/libhns.so.1"),
        ] {
            install(&from, &prefix.join(to))?;
            self.toolchain.linker().strip(&prefix.join(to))?;
        }
        // Its soname. Otherwise ldconfig would make this link.
        let soname = prefix.join("lib/libhns_sim_preload.so");
        symlink("libhns-sim-preload.so", soname)?;
        crate::provider::link_names(&prefix.join("lib"))
    }
}

/// Adds the header, the manual and the licences from the release tree `source`.
pub fn add_companions(source: &Path, prefix: &Path) -> Result<()> {
    let documents = prefix.join("share/doc/hns-rs");
    fs::create_dir_all(&documents)?;
    let mut copy = Command::new("cp");
    copy.current_dir(source).args(["-R", "-t"]).arg(&documents);
    copy.args(["README.md", "CHANGELOG.md", "COPYING.md", "LICENSES"]);
    copy.args(["docs", "examples", "vendor/NOTICES"]).run()?;

    let header = "include/infiniband/hnsdv.h";
    install(&source.join("provider").join(header), &prefix.join(header))?;
    for page in fs::read_dir(source.join("packaging/man"))? {
        let page = page?;
        let name = page.file_name().to_string_lossy().into_owned();
        let section = name.rsplit('.').next().unwrap_or_default();
        let section = section.trim_end_matches("hns");
        let to = format!("share/man/man{section}/{name}");
        install(&page.path(), &prefix.join(to))?;
    }

    let description = fs::read_to_string(source.join("packaging/hns-rs.pc.in"))?
        .replace("@libdir@", "${pcfiledir}/..")
        .replace("@includedir@", "${pcfiledir}/../../include")
        .replace("@version@", VERSION);
    fs::create_dir(prefix.join("lib/pkgconfig"))?;
    Ok(fs::write(
        prefix.join("lib/pkgconfig/hns-rs.pc"),
        description,
    )?)
}
