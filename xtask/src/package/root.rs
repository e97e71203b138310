//! A clean Debian system that lasts for one script. mmdebstrap makes it, with or without root.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use debian_archive::{Arch, Suite};

/// Nothing of the caller's environment reaches the script.
const ENTER: &str = "chroot \"$1\" /usr/bin/env --ignore-environment --chdir=/in \
    PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive \
    /bin/bash /script";

/// The Essential packages and apt.
#[must_use]
pub struct Root {
    suite: Suite,
    architectures: Vec<&'static str>,
    inputs: Vec<PathBuf>,
}

impl Root {
    /// For this machine's architecture.
    pub fn new(suite: Suite) -> Self {
        Self {
            suite,
            architectures: vec![Arch::HOST.name()],
            inputs: Vec::new(),
        }
    }

    /// Lets apt install packages of `arch` too.
    pub fn foreign(mut self, arch: Arch) -> Self {
        if arch != Arch::HOST {
            self.architectures.push(arch.name());
        }
        self
    }

    /// Copies what `directory` holds into `/in`, where the script starts.
    pub fn with(mut self, directory: &Path) -> Self {
        self.inputs.push(directory.to_owned());
        self
    }

    /// Runs a bash script as root, and copies what it leaves in `/out` to `output`.
    pub fn run(&self, script: &str, arguments: &[&str], output: &Path) -> Result<()> {
        // mmdebstrap parses its hooks, so they name links in here rather than the real paths.
        let links = tempfile::tempdir()?;
        fs::write(links.path().join("script"), script)?;
        symlink(output, links.path().join("out"))?;
        let mut hooks = vec![
            r#"mkdir -m 1777 "$1/in" "$1/out""#.to_owned(),
            "upload script /script".to_owned(),
        ];
        for (number, input) in self.inputs.iter().enumerate() {
            symlink(input, links.path().join(format!("in{number}")))?;
            hooks.push(format!("sync-in in{number}/ /in"));
        }
        hooks.push(r#"chmod -R a+rX "$1/in""#.to_owned());
        let quoted = |word: &&str| format!(" '{}'", word.replace('\'', r"'\''"));
        hooks.push(ENTER.to_owned() + &arguments.iter().map(quoted).collect::<String>());
        hooks.push("sync-out /out out/".to_owned());

        let suite = self.suite.name();
        let status = Command::new("mmdebstrap")
            .current_dir(links.path())
            .args(["--variant=apt", "--format=null"])
            .arg("--aptopt=APT::Get::Assume-Yes true")
            .arg("--aptopt=Dpkg::Use-Pty false")
            .arg(format!("--architectures={}", self.architectures.join(",")))
            .args(hooks.iter().map(|hook| format!("--customize-hook={hook}")))
            .args([suite, "-", &debian_archive::mirror()?])
            .stdout(std::io::stderr())
            .status()
            .context("cannot run mmdebstrap")?;
        ensure!(status.success(), "the work in a clean {suite} root failed");
        Ok(())
    }
}
