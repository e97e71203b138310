//! Debian 13's compilers, which build the kernel module and whatever runs in the arm64 guest.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use debian_archive::{Arch, Packages, Suite, Tree};

use crate::shell::{self, Run};

/// The guest, as cargo names it.
pub const TARGET: &str = "aarch64-unknown-linux-gnu";

/// Where cargo leaves what it builds for the guest with `profile`, such as `release`.
pub fn output(profile: &str) -> PathBuf {
    target_directory().join(TARGET).join(profile)
}

/// Likewise for what the same compiler builds for this machine.
pub fn host_output(profile: &str) -> PathBuf {
    target_directory().join(profile)
}

/// Apart from the host's, or the two compilers would rebuild each other's build scripts.
fn target_directory() -> PathBuf {
    shell::target().join("cross")
}

/// Dependencies that nothing here uses. Build scripts are linked by the system's own compiler.
const UNUSED: [&str; 14] = [
    "cpp-14-x86-64-*",
    "gcc-14-x86-64-*",
    "libasan*",
    "libclang-19-dev",
    "libgcc-14-dev",
    "libgprofng*",
    "libhwasan*",
    "liblsan*",
    "libobjc*",
    "libstdc++-14-dev",
    "libtsan*",
    "libubsan*",
    "perl*",
    "python*",
];

/// rustc 1.85 with its source, clippy, bindgen, gcc for arm64, and the arm64 libraries to link with.
pub struct Toolchain {
    tree: Tree,
}

impl Toolchain {
    /// Fetches it, unless it is cached.
    pub fn fetch() -> Result<Self> {
        let tools = [
            "rustc",
            "rust-src",
            "rust-clippy",
            "bindgen",
            "gcc-aarch64-linux-gnu",
        ];
        let tools = Packages::new(Suite::Trixie, Arch::HOST, tools)
            .runnable()
            .without(UNUSED);
        let libraries = ["libc6-dev", "libibverbs-dev", "librdmacm-dev"];
        let libraries = Packages::new(Suite::Trixie, Arch::Arm64, libraries).with_dependencies();
        // Of that closure, only libraries: its programs would take the place of the tools'.
        let libraries = libraries
            .only(["lib*", "linux-libc-dev"])
            .without(["libc-dev-bin", "libpam*"]);
        let std = Packages::new(Suite::Trixie, Arch::Arm64, ["libstd-rust-dev"]);
        Ok(Self {
            tree: tools.plus(libraries).plus(std).fetch()?,
        })
    }

    /// The path of one of its programs, such as `rustc` or `aarch64-linux-gnu-objdump`.
    pub fn tool(&self, name: &str) -> PathBuf {
        self.tree.path("usr/bin").join(name)
    }

    /// The library that its bindgen must load, rather than this machine's.
    pub fn libclang(&self) -> PathBuf {
        self.tree.libraries(Arch::HOST).join("libclang-19.so.1")
    }

    /// Builds the program `name` of a workspace package for the guest, and returns its path.
    pub fn program(&self, package: &str, name: &str) -> Result<PathBuf> {
        self.cargo("build")
            .args(["--release", "--package", package, "--bin", name])
            .run()?;
        Ok(output("release").join(name))
    }

    /// Prepares `cargo SUBCOMMAND` for the guest. What it builds is in [`output`].
    pub fn cargo(&self, subcommand: &str) -> Command {
        let root = self.tree.root();
        let mut cargo = self.host_cargo(subcommand);
        cargo.args(["--target", TARGET]);
        cargo.env(
            "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER",
            self.tool("aarch64-linux-gnu-gcc"),
        );
        cargo.env(
            "CARGO_ENCODED_RUSTFLAGS",
            format!("-Clink-arg=--sysroot={}", root.display()),
        );

        // For rdma-sys, which must see the guest's headers and libraries rather than this machine's.
        cargo.env("PKG_CONFIG_SYSROOT_DIR", root);
        cargo.env(
            "PKG_CONFIG_LIBDIR",
            self.tree.libraries(Arch::Arm64).join("pkgconfig"),
        );
        let includes = root.join("usr/include").join(Arch::Arm64.triplet());
        cargo.env(
            "BINDGEN_EXTRA_CLANG_ARGS",
            format!("'-I{}'", includes.display()),
        );
        cargo
    }

    /// Prepares `cargo SUBCOMMAND` for this machine. What it builds is in [`host_output`].
    pub fn host_cargo(&self, subcommand: &str) -> Command {
        let mut cargo = shell::cargo(subcommand);
        cargo.env("CARGO_TARGET_DIR", target_directory());
        cargo.env("RUSTC", self.tool("rustc"));
        cargo
    }

    /// Prepares a run of gcc that builds for the guest.
    pub fn gcc(&self) -> Command {
        let mut gcc = Command::new(self.tool("aarch64-linux-gnu-gcc"));
        gcc.arg("--sysroot").arg(self.tree.root());
        gcc
    }
}
