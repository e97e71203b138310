//! Which `libhns.so.1` the dynamic loader gives to programs that are linked with `-lhns`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::exports::{self, Exports, Symbol};
use crate::installation::LIBRARY;
use crate::verbs;

const LDCONFIG: &str = "/sbin/ldconfig";

pub fn rebuild_cache() -> Result<()> {
    let status = Command::new(LDCONFIG).status();
    let status = status.with_context(|| format!("cannot run {LDCONFIG}"))?;
    ensure!(status.success(), "ldconfig failed ({status})");
    Ok(())
}

/// Where the loader looks when its cache has no answer. The first is libibverbs' own directory.
pub fn default_directories() -> [PathBuf; 3] {
    let system = verbs::libibverbs().with_file_name("");
    [system, "/lib".into(), "/usr/lib".into()]
}

/// Each file of that name, in the order in which the loader tries them. A system may have no cache,
/// and in the middle of an upgrade the cache is out of date.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let listing = Command::new(LDCONFIG).arg("-p").output();
    let listing = listing.map(|output| output.stdout).unwrap_or_default();
    let file_in = |line: &str| {
        let (entry, file) = line.split_once(" => ")?;
        (entry.split_whitespace().next() == Some(LIBRARY)).then(|| PathBuf::from(file))
    };
    let listing = String::from_utf8_lossy(&listing);
    let mut files: Vec<_> = listing.lines().filter_map(file_in).collect();
    files.extend(default_directories().map(|directory| directory.join(LIBRARY)));
    files.into_iter().filter(|file| file.exists())
}

/// The library that programs get now, if it is ours.
pub fn finds_ours() -> Option<PathBuf> {
    let native = Exports::of(Path::new("/proc/self/exe")).ok()?.architecture;
    let is_native = |file: &PathBuf| Exports::of(file).is_ok_and(|its| its.architecture == native);
    let first = candidates().find(is_native);
    first.filter(|file| exports::is_our_provider(file))
}

/// The symbols that only the system's libhns has.
pub struct Hidden {
    pub library: PathBuf,
    pub symbols: Vec<Symbol>,
}

impl Hidden {
    /// What programs lose while `ours` comes first, if anything.
    pub fn by(ours: &Path) -> Result<Option<Self>> {
        let ours = Exports::of(ours)?;
        for library in candidates() {
            let theirs = Exports::of(&library)?;
            if theirs.architecture == ours.architecture && !theirs.is_our_provider() {
                let symbols = theirs.missing_from(&ours);
                return Ok((!symbols.is_empty()).then_some(Self { library, symbols }));
            }
        }
        Ok(None)
    }

    pub fn names(&self) -> Vec<String> {
        self.symbols.iter().map(Symbol::to_string).collect()
    }
}

impl fmt::Display for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (library, names) = (self.library.display(), self.names().join(", "));
        write!(
            f,
            "{library} exports {names}, which the Rust provider lacks"
        )
    }
}
