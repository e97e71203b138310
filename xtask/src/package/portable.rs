//! The programs and libraries of the relocatable tarball and of the RPMs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use debian_archive::Arch;

use super::VERSION;
use crate::cross::Toolchain;
use crate::dist::{self, install};
use crate::shell::Run;

/// Makes `bin` and `lib` under `prefix`. They need nothing newer than glibc 2.31.
pub fn build(arch: Arch, prefix: &Path) -> Result<()> {
    const PROVIDER: &str = "lib/libhns.so.1";
    let toolchain = Toolchain::fetch_for(arch)?;
    dist::build_programs(
        toolchain.cargo("build"),
        &toolchain.output("release"),
        prefix,
    )?;
    install(
        &toolchain.provider()?.join(PROVIDER),
        &prefix.join(PROVIDER),
    )?;
    for path in dist::PROGRAMS
        .map(|(_, path)| path)
        .into_iter()
        .chain([PROVIDER])
    {
        toolchain.linker().strip(&prefix.join(path))?;
    }
    // Its soname. Otherwise ldconfig would make this link.
    let soname = prefix.join("lib/libhns_sim_preload.so");
    symlink("libhns-sim-preload.so", soname)?;
    crate::provider::link_names(&prefix.join("lib"))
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
