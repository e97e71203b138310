//! Fetches Debian packages of any suite and architecture, and unpacks them without root.
//!
//! apt does the resolving, downloading and signature checks, in a state directory of its own and from
//! the mirror that the system uses. Results are kept in `$XDG_CACHE_HOME/hns-rs/debian`: a request that
//! has been served once touches neither apt nor the network again, so its versions stay fixed until
//! that directory is removed. Concurrent and interrupted callers never see a partial result.
//!
//! ```no_run
//! use debian_archive::{Arch, Packages, Suite};
//!
//! let tree = Packages::new(Suite::Trixie, Arch::HOST, ["perftest"]).runnable().fetch()?;
//! tree.command("usr/bin/ib_write_bw").arg("--version").status()?;
//! # anyhow::Ok(())
//! ```

mod apt;
pub mod cache;
mod kernel;
mod launcher;
mod packages;
mod process;
mod tree;
mod unpack;

pub use apt::mirror;
pub use kernel::{Kernel, Series};
pub use packages::{Packages, source};
pub use tree::Tree;

/// A Debian release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    /// Debian 11.
    Bullseye,
    /// Debian 12.
    Bookworm,
    /// Debian 13.
    Trixie,
    /// Debian 13, with backports preferred wherever there is one.
    TrixieBackports,
    /// Debian 14, which is still the testing suite.
    Forky,
    /// Debian unstable.
    Unstable,
}

impl Suite {
    /// The suite's name in the archive.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bullseye => "bullseye",
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
            Self::TrixieBackports => "trixie-backports",
            Self::Forky => "forky",
            Self::Unstable => "unstable",
        }
    }

    /// The suite that supplies what this one lacks.
    const fn base(self) -> Option<Self> {
        match self {
            Self::TrixieBackports => Some(Self::Trixie),
            _ => None,
        }
    }
}

/// A Debian architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// x86-64.
    Amd64,
    /// AArch64.
    Arm64,
}

impl Arch {
    /// The architecture of this machine.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::Amd64
    };

    /// Debian's name for it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// What `uname -m` prints on it.
    pub const fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// The GNU triplet, which names library directories and cross tools.
    pub const fn triplet(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64-linux-gnu",
            Self::Arm64 => "aarch64-linux-gnu",
        }
    }

    const fn loader(self) -> &'static str {
        match self {
            Self::Amd64 => "ld-linux-x86-64.so.2",
            Self::Arm64 => "ld-linux-aarch64.so.1",
        }
    }
}
