//! The command line of `hns-sim`.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The chip to model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// RC only.
    Hip08,
    /// Adds UD, XRC, direct WQE and DCA.
    Hip09,
}

impl Chip {
    /// Both chips.
    pub const ALL: [Self; 2] = [Self::Hip08, Self::Hip09];

    /// The value of `--chip`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hip08 => "hip08",
            Self::Hip09 => "hip09",
        }
    }
}

/// The library that should take the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// Ours, from `target/dist`.
    Rust,
    /// The C libhns.
    System,
}

impl Provider {
    /// Both providers.
    pub const ALL: [Self; 2] = [Self::Rust, Self::System];

    /// The value of `--provider`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::System => "system",
        }
    }
}

/// One configuration of `hns-sim`. Each [`Sim::command`] gets a device of its own.
#[derive(Clone, Debug)]
pub struct Sim {
    /// The chip.
    pub chip: Chip,
    /// The provider.
    pub provider: Provider,
    options: Vec<OsString>,
    served: Option<PathBuf>,
}

impl Sim {
    /// The chip with its default capabilities.
    pub fn new(chip: Chip, provider: Provider) -> Self {
        Self {
            chip,
            provider,
            options: Vec::new(),
            served: None,
        }
    }

    /// Switches a capability on.
    #[must_use]
    pub fn enable(self, capability: &str) -> Self {
        self.option("--enable", capability)
    }

    /// Switches a capability off.
    #[must_use]
    pub fn disable(self, capability: &str) -> Self {
        self.option("--disable", capability)
    }

    /// Any other option of `hns-sim`, such as `option("--memlock", "64k")`.
    #[must_use]
    pub fn option(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.options.extend([name.into(), value.as_ref().into()]);
        self
    }

    /// An option of `hns-sim` that takes no value.
    #[must_use]
    pub fn switch(mut self, name: &str) -> Self {
        self.options.push(name.into());
        self
    }

    /// `hns-sim … --serve directory`.
    pub fn server(&self, directory: &Path) -> Command {
        let mut command = Command::new(crate::dist("bin/hns-sim"));
        command
            .args(["--chip", self.chip.name()])
            .args(&self.options);
        command.arg("--serve").arg(directory);
        command
    }

    /// The same provider, on the cards that are served in `directory`.
    pub fn attached(&self, directory: &Path) -> Self {
        Self {
            served: Some(directory.to_owned()),
            ..Self::new(self.chip, self.provider)
        }
    }

    /// `hns-sim … -- program`. Arguments and environment added to it reach `program`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(crate::dist("bin/hns-sim"));
        match &self.served {
            Some(directory) => command.arg("--attach").arg(directory),
            None => command.args(["--chip", self.chip.name()]),
        };
        command
            .args(&self.options)
            .args(["--provider", self.provider.name(), "--"])
            .arg(program);
        command
    }
}
