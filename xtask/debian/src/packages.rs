//! Says which packages to fetch, and fetches them.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::apt::Apt;
use crate::tree::MANIFEST;
use crate::{Arch, Suite, Tree, cache, launcher, unpack};

/// Packages from one index.
#[derive(Clone, Debug)]
struct Selection {
    suite: Suite,
    arch: Arch,
    names: Vec<String>,
    dependencies: bool,
    only: Vec<String>,
    without: Vec<String>,
}

impl Selection {
    fn keeps(&self, name: &str) -> bool {
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == pattern,
        };
        (self.only.is_empty() || self.only.iter().any(matches)) && !self.without.iter().any(matches)
    }

    /// Unpacks the selection under `root`, and returns its lines of the manifest.
    fn unpack(&self, root: &Path) -> Result<String> {
        let what = format!(
            "{} ({}, {})",
            self.names.join(" "),
            self.suite.name(),
            self.arch.name()
        );
        eprintln!("Fetching {what}");
        let (debs, files) = Apt::with(self.suite, Some(self.arch), |apt| {
            let mut debs = apt.resolve(&self.names, self.dependencies)?;
            debs.retain(|deb| self.keeps(&deb.name));
            ensure!(!debs.is_empty(), "no package is selected");
            let files = apt.download(&debs)?;
            Ok((debs, files))
        })
        .with_context(|| format!("cannot fetch {what}"))?;

        eprintln!("Unpacking {what}");
        let mut manifest = String::new();
        for (deb, file) in debs.iter().zip(files) {
            unpack::deb(&file, root)?;
            writeln!(manifest, "{} {}", deb.name, deb.version)?;
        }
        Ok(manifest)
    }
}

/// A request for binary packages, to be unpacked into one [`Tree`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Packages {
    own: Selection,
    added: Vec<Selection>,
    runnable: bool,
}

fn strings(items: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    items
        .into_iter()
        .map(|item| item.as_ref().to_owned())
        .collect()
}

impl Packages {
    /// Asks for exactly these packages, each as `NAME` or `NAME=VERSION`.
    pub fn new(suite: Suite, arch: Arch, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let (names, only, without) = (strings(names), Vec::new(), Vec::new());
        let own = Selection {
            suite,
            arch,
            names,
            dependencies: false,
            only,
            without,
        };
        Self {
            own,
            added: Vec::new(),
            runnable: false,
        }
    }

    /// Adds all that they depend on. Essential packages, such as a shell, come only if named.
    pub fn with_dependencies(mut self) -> Self {
        self.own.dependencies = true;
        self
    }

    /// Adds their dependencies, and makes the tree's programs run on this machine whatever its C library.
    pub fn runnable(mut self) -> Self {
        self.runnable = true;
        // Every supported host has a newer one, which what is built there needs.
        if self.own.suite == Suite::Bullseye {
            self.own.without.push("libc6".into());
        }
        self.with_dependencies()
    }

    /// Keeps only the packages that match one of `patterns`: a name, or a prefix and `*`.
    pub fn only(mut self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.own.only.extend(strings(patterns));
        self
    }

    /// Leaves out the packages that match one of `patterns`: a name, or a prefix and `*`.
    pub fn without(mut self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.own.without.extend(strings(patterns));
        self
    }

    /// Unpacks `other`, which may be of another suite or architecture, over these.
    pub fn plus(mut self, other: Self) -> Self {
        self.added.push(other.own);
        self.added.extend(other.added);
        self.runnable |= other.runnable;
        self
    }

    /// Returns the packages from the cache, after fetching them if they are not there.
    pub fn fetch(&self) -> Result<Tree> {
        let first = self.own.names.first().context("no package is named")?;
        let label = label(first, self.own.suite, self.own.arch.name());
        let root = cache::tree(&label, &format!("{self:?}"), |staging, root| {
            unpack::merge_usr(staging)?;
            let mut manifest = String::new();
            for selection in [&self.own].into_iter().chain(&self.added) {
                manifest += &selection.unpack(staging)?;
                // Before the next packages, so that none of their files can follow a link out.
                unpack::confine_links(staging)?;
            }
            if self.runnable {
                launcher::install(staging, root)?;
            }
            Ok(fs::write(staging.join(MANIFEST), manifest)?)
        })?;
        Tree::open(root)
    }
}

/// Returns the directory of the source package `name`: upstream's release, without Debian's patches.
pub fn source(suite: Suite, name: &str) -> Result<PathBuf> {
    cache::tree(&label(name, suite, "source"), name, |staging, _| {
        eprintln!("Fetching the source of {name} ({})", suite.name());
        Apt::with(suite, None, |apt| apt.unpack_source(name, staging))
            .with_context(|| format!("cannot fetch the source of {name} ({})", suite.name()))
    })
}

/// A name that is safe in a search path, a makefile and a QEMU option.
fn label(package: &str, suite: Suite, kind: &str) -> String {
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || "-.".contains(*c);
    let package: String = package.chars().take_while(is_plain).collect();
    format!("{package}-{}-{kind}", suite.name())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names_or_marked_prefixes() {
        let request = Packages::new(Suite::Trixie, Arch::Arm64, ["linux-image-arm64"]);
        let selection = request.only(["linux-*"]).without(["linux-base"]).own;
        assert!(selection.keeps("linux-base-7.3"));
        assert!(!selection.keeps("linux-base"));
        assert!(!selection.keeps("kmod"));
    }
}
