//! Builds `libhns.so.1`.
//!
//! rustc cannot give a cdylib's symbols versions, so it builds a static library, and the C
//! compiler links that with the arguments in `provider/link.args`. They name libibverbs though no
//! symbol of it is used, so that `dlsym` on our handle finds the verbs, as on the C libhns.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::dist::install;
use crate::shell::{self, Run};

const SONAME: &str = "libhns.so.1";

/// libibverbs looks for a plug-in that is named after its private ABI number.
pub const PRIVATE_ABIS: [u32; 6] = [33, 34, 57, 59, 64, 65];

/// Builds the provider for this machine, into `prefix`'s `lib` and `include`.
pub fn build_native(prefix: &Path) -> Result<()> {
    let cc = std::env::var_os("CC").unwrap_or_else(|| "cc".into());
    build(
        shell::cargo("rustc"),
        &shell::target().join("provider"),
        Command::new(cc),
        prefix,
    )
}

/// The same for any machine. `cargo_rustc` leaves the `provider` profile's results in `output`.
pub fn build(
    mut cargo_rustc: Command,
    output: &Path,
    mut cc: Command,
    prefix: &Path,
) -> Result<()> {
    cargo_rustc
        .args([
            "--profile=provider",
            "--package=hns-provider",
            "--crate-type=staticlib",
        ])
        .run()?;
    // Several tests may be linking at once.
    let linked = output.join(format!(
        "{SONAME}.{}.{:?}",
        std::process::id(),
        std::thread::current().id()
    ));
    cc.current_dir(shell::root()).arg("-o").arg(&linked);
    cc.arg(output.join("libhns_provider.a"))
        .arg("@provider/link.args")
        .run()?;

    let libraries = prefix.join("lib");
    fs::create_dir_all(&libraries)?;
    fs::rename(&linked, libraries.join(SONAME)).or_else(|_| {
        install(&linked, &libraries.join(SONAME))?;
        fs::remove_file(&linked).context("cannot remove the linker's output")
    })?;
    link_names(&libraries)?;
    let header = "include/infiniband/hnsdv.h";
    install(
        &shell::root().join("provider").join(header),
        &prefix.join(header),
    )
}

/// Gives the library in `directory` its other names: one for each private ABI, and the linker's.
pub fn link_names(directory: &Path) -> Result<()> {
    let plug_ins = PRIVATE_ABIS.map(|number| format!("libhns-rdmav{number}.so"));
    for name in plug_ins.iter().map(String::as_str).chain(["libhns.so"]) {
        match symlink(SONAME, directory.join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            other => other.with_context(|| format!("cannot link {name}"))?,
        }
    }
    Ok(())
}
