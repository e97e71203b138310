//! What a shared library exports, read from its file so that none of its code runs.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use object::{Architecture, ExportFlags, NameOrOrdinal, Object, ReadCache};

use crate::verbs::QUERY_DCA;

/// Some linkers export these from every library.
const LINKERS_OWN: [&str; 9] = [
    "_init",
    "_fini",
    "_edata",
    "_end",
    "__end__",
    "__bss_start",
    "__bss_start__",
    "_bss_end__",
    "__bss_end__",
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Symbol {
    name: String,
    version: Option<String>,
}

impl Symbol {
    /// Whether a program may have been linked to it. Each version has a symbol of its own name.
    fn is_public(&self) -> bool {
        let is_internal = |version: &String| *version == self.name || version.contains("_PRIVATE");
        !LINKERS_OWN.contains(&&*self.name) && !self.version.as_ref().is_some_and(is_internal)
    }

    /// Whether the loader gives this symbol to a program that was linked to `other`.
    fn serves_for(&self, other: &Self) -> bool {
        self.name == other.name && (other.version.is_none() || self.version == other.version)
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.version {
            Some(version) => write!(f, "{}@{version}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

pub struct Exports {
    pub architecture: Architecture,
    symbols: BTreeSet<Symbol>,
}

impl Exports {
    pub fn of(library: &Path) -> Result<Self> {
        let read = || Self::parse(&fs::read(library)?);
        read().with_context(|| format!("cannot read the symbols of {}", library.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let file = object::File::parse(bytes)?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut symbols = BTreeSet::new();
        for export in file.exports()? {
            let export = export?;
            if let (NameOrOrdinal::Name(name), ExportFlags::Elf { version, .. }) =
                (export.name(), export.flags())
            {
                symbols.insert(Symbol {
                    name: String::from_utf8_lossy(name).into_owned(),
                    version: version.map(text),
                });
            }
        }
        Ok(Self {
            architecture: file.architecture(),
            symbols,
        })
    }

    pub fn is_our_provider(&self) -> bool {
        let is_ours_alone = |symbol: &Symbol| symbol.name.as_bytes() == QUERY_DCA.to_bytes();
        self.symbols.iter().any(is_ours_alone)
    }

    /// A function of libhns that `program` needs and this library lacks.
    pub fn lacks_for(&self, program: &Path) -> Option<String> {
        let file = ReadCache::new(fs::File::open(program).ok()?);
        let file = object::File::parse(&file).ok()?;
        let needed = file
            .imports()
            .ok()?
            .flatten()
            .filter(|import| !import.is_weak());
        let names = needed.filter_map(|import| import.name().into_name());
        let is_exported = |name: &str| self.symbols.iter().any(|symbol| symbol.name == name);
        (names.map(String::from_utf8_lossy))
            .find(|name| name.starts_with("hnsdv_") && !is_exported(name))
            .map(Into::into)
    }

    /// The public symbols that a program would no longer find if `other` took this library's place.
    pub fn missing_from(self, other: &Self) -> Vec<Symbol> {
        let is_served = |symbol: &Symbol| other.symbols.iter().any(|own| own.serves_for(symbol));
        let public = self.symbols.into_iter().filter(Symbol::is_public);
        public.filter(|symbol| !is_served(symbol)).collect()
    }
}

/// Whether `library` is the provider of any installation of hns-rs.
pub fn is_our_provider(library: &Path) -> bool {
    Exports::of(library).is_ok_and(|exports| exports.is_our_provider())
}
