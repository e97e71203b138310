//! The release tarball: the source, and the crates that the installed programs need.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use debian_archive::Arch;

use crate::cross;
use crate::shell::{self, Run};

/// What `packaging/Makefile` builds.
const SHIPPED: [&str; 4] = ["hns-provider", "hnsctl", "hns-sim", "hns-sim-preload"];
const TARGETS: [&str; 2] = [cross::target(Arch::Arm64), cross::target(Arch::Amd64)];

/// cargo reads its paths from the directory above this file's.
const CONFIGURATION: &str = r#"[source.crates-io]
replace-with = "vendor"

[source.vendor]
directory = "vendor"
"#;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Crate {
    name: String,
    version: String,
    licence: String,
}

impl Crate {
    fn directory(&self) -> String {
        format!("{}-{}", self.name, self.version)
    }
}

/// Lays the release out in `tree`, and packs it. The same source gives the same bytes.
pub fn write(tree: &Path, tarball: &Path) -> Result<()> {
    let files = git(&["ls-files", "-z"]).context("packages are built from a git checkout")?;
    for file in files.split_terminator('\0') {
        let to = tree.join(file);
        fs::create_dir_all(to.parent().unwrap_or(tree))?;
        fs::copy(shell::root().join(file), to).with_context(|| format!("cannot copy {file}"))?;
    }
    vendor(&tree.join("vendor"))?;
    pack(tree, tarball)
}

/// Packs `tree`, as root's and dated by the last commit.
pub fn pack(tree: &Path, tarball: &Path) -> Result<()> {
    let committed = git(&["log", "-1", "--format=%ct"])?;
    Command::new("tar")
        .current_dir(tree.join(".."))
        .args(["--create", "--xz", "--sort=name", "--mode=u+w,go=rX"])
        .args(["--owner=0", "--group=0", "--numeric-owner"])
        .arg(format!("--mtime=@{}", committed.trim()))
        .arg("--file")
        .arg(tarball)
        .args(tree.file_name())
        .run()
}

fn git(arguments: &[&str]) -> Result<String> {
    let mut git = Command::new("git");
    git.current_dir(shell::root()).args(arguments).read()
}

fn vendor(directory: &Path) -> Result<()> {
    shell::cargo("vendor")
        .args(["--locked", "--quiet", "--respect-source-config"])
        .arg("--versioned-dirs")
        .arg(directory)
        .read()?;
    let mut needed = needed_crates()?;
    needed.retain(|needed| directory.join(needed.directory()).exists());
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if !needed.iter().any(|c| path.ends_with(c.directory())) {
            hollow_out(&path)?;
        }
    }

    let (mut list, mut notices) = (String::new(), String::new());
    for needed in &needed {
        let Crate { name, version, .. } = needed;
        writeln!(list, "{name} v{version}")?;
        writeln!(notices, "==== {name} {version}: {}\n", needed.licence)?;
        notices += &licence_texts(&directory.join(needed.directory()))?;
    }
    // Fedora's tools turn a file of this name into `Provides: bundled(...)`.
    fs::write(directory.join("cargo-vendor.txt"), list)?;
    fs::write(directory.join("NOTICES"), notices)?;
    Ok(fs::write(directory.join("config.toml"), CONFIGURATION)?)
}

fn needed_crates() -> Result<BTreeSet<Crate>> {
    let tree = shell::cargo("tree")
        .args(["--locked", "--edges=no-dev", "--prefix=none", "--no-dedupe"])
        .arg("--format={l}|{p}")
        .args(SHIPPED.map(|package| format!("--package={package}")))
        .args(TARGETS.map(|target| format!("--target={target}")))
        .read()?;
    let parse = |line: &str| {
        let (licence, package) = line.split_once('|')?;
        let mut words = package.split(' ');
        Some(Crate {
            name: words.next()?.into(),
            version: words.next()?.strip_prefix('v')?.into(),
            licence: licence.into(),
        })
    };
    Ok(tree.lines().filter_map(parse).collect())
}

/// cargo wants the manifest of everything in the lock file, but the code only of what it builds.
fn hollow_out(directory: &Path) -> Result<()> {
    const CHECKSUMS: &str = ".cargo-checksum.json";
    let manifest = fs::read(directory.join("Cargo.toml"))?;
    let mut checksums: serde_json::Value =
        serde_json::from_slice(&fs::read(directory.join(CHECKSUMS))?)?;
    checksums["files"] = serde_json::json!({});
    fs::remove_dir_all(directory)?;
    fs::create_dir_all(directory.join("src"))?;
    fs::write(directory.join("src/lib.rs"), "")?;
    fs::write(directory.join("Cargo.toml"), manifest)?;
    Ok(fs::write(directory.join(CHECKSUMS), checksums.to_string())?)
}

fn licence_texts(directory: &Path) -> Result<String> {
    let mut files = BTreeSet::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        let is_notice = ["LICEN", "COPY", "NOTICE"].map(|start| name.starts_with(start));
        if is_notice.contains(&true) && entry.path().is_file() {
            files.insert(entry.path());
        }
    }
    let text = |file| Ok(fs::read_to_string(file)? + "\n");
    files.iter().map(text).collect()
}
