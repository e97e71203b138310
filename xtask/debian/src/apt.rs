//! Drives apt in a private state directory, as if on a system with nothing installed.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::fcntl::Flock;

use crate::{Arch, Suite, cache, process, unpack};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Proxies and credentials still come from the system's configuration; its hooks and extra indexes do not.
const SETTINGS: &str = r#"
#clear APT::Architectures;
#clear APT::Update;
#clear DPkg;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::DEP-11-icons-small;
#clear Acquire::IndexTargets::deb::DEP-11-icons;
Acquire::GzipIndexes "false";
Acquire::Languages "none";
Acquire::PDiffs "false";
Acquire::Retries "3";
APT::Install-Recommends "false";
APT::Install-Suggests "false";
APT::Sandbox::User "root";
APT::Update::Error-Mode "any";
Debug::NoLocking "true";
Dir::Cache::pkgcache "pkgcache.bin";
"#;

/// One version of a binary package.
#[derive(Debug, PartialEq)]
pub struct Deb {
    pub name: String,
    pub version: String,
    file: String,
}

impl Deb {
    /// Reads a line of `--print-uris`: `'URI' NAME_VERSION_ARCH.deb SIZE HASH`.
    fn parse(line: &str) -> Option<Self> {
        let file = line.strip_prefix('\'')?.split_whitespace().nth(1)?;
        let mut parts = file.split('_');
        Some(Self {
            name: parts.next()?.to_owned(),
            version: parts.next()?.replace("%3a", ":"),
            file: file.to_owned(),
        })
    }
}

/// The exclusive use of one suite's index, for one architecture or for sources.
pub struct Apt {
    suite: Suite,
    arch: Option<Arch>,
    state: PathBuf,
    _lock: Flock<File>,
}

impl Apt {
    /// Runs `job` on the index of `suite`. The archive drops superseded files, so a job that fails on an
    /// index from an earlier run gets a second try on a new one.
    pub fn with<T>(
        suite: Suite,
        arch: Option<Arch>,
        job: impl Fn(&Self) -> Result<T>,
    ) -> Result<T> {
        let name = format!("apt/{}-{}", suite.name(), arch.map_or("source", Arch::name));
        let state = cache::directory(&name)?;
        let apt = Self {
            suite,
            arch,
            _lock: cache::lock(&state)?,
            state,
        };
        let updated = apt.state.join("updated");
        if updated.exists() {
            if let Ok(result) = job(&apt) {
                return Ok(result);
            }
            fs::remove_file(&updated)?;
        }
        apt.update()?;
        fs::write(updated, "")?;
        job(&apt)
    }

    fn update(&self) -> Result<()> {
        ensure!(
            Path::new(KEYRING).exists(),
            "{KEYRING} is missing: install debian-archive-keyring"
        );
        let (mirror, kind) = (
            mirror()?,
            if self.arch.is_some() {
                "deb"
            } else {
                "deb-src"
            },
        );
        let suites = [Some(self.suite), self.suite.base()].into_iter().flatten();
        let line = |suite: Suite| {
            format!(
                "{kind} [signed-by={KEYRING}] {mirror} {} main\n",
                suite.name()
            )
        };
        fs::write(
            self.state.join("sources.list"),
            suites.map(line).collect::<String>(),
        )?;
        fs::write(self.state.join("apt.conf"), SETTINGS)?;
        fs::write(self.state.join("status"), "")?;
        for dir in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(self.state.join(dir))?;
        }
        process::show(self.apt_get().arg("update"))
    }

    fn apt_get(&self) -> Command {
        let mut command = Command::new("apt-get");
        command
            .env("LC_ALL", "C")
            .arg("--config-file")
            .arg(self.state.join("apt.conf"));
        for (option, path) in [
            ("Dir::State", ""),
            ("Dir::State::status", "status"),
            ("Dir::Cache", ""),
            ("Dir::Etc::sourcelist", "sources.list"),
            ("Dir::Etc::sourceparts", "empty"),
            ("Dir::Etc::preferences", "empty/preferences"),
            ("Dir::Etc::preferencesparts", "empty"),
        ] {
            command
                .arg("-o")
                .arg(format!("{option}={}", self.state.join(path).display()));
        }
        let arch = self.arch.unwrap_or(Arch::HOST).name();
        command.args(["-o", &format!("APT::Architecture={arch}")]);
        command.args(["-o", &format!("APT::Architectures={arch}")]);
        command.args(["-o", &format!("APT::Default-Release={}", self.suite.name())]);
        if !io::stderr().is_terminal() {
            command.arg("--quiet");
        }
        command
    }

    /// Lists the packages `names`, and what they depend on if asked.
    pub fn resolve(&self, names: &[String], dependencies: bool) -> Result<Vec<Deb>> {
        let verb = if dependencies { "install" } else { "download" };
        let mut command = self.apt_get();
        command.current_dir(self.state.join("empty"));
        command
            .args(["--print-uris", "--yes", verb, "--"])
            .args(names);
        Ok(process::output(&mut command)?
            .lines()
            .filter_map(Deb::parse)
            .collect())
    }

    /// Downloads those of `debs` that the cache lacks, and returns the paths of all.
    pub fn download(&self, debs: &[Deb]) -> Result<Vec<PathBuf>> {
        let pool = cache::directory("pool")?;
        let missing: Vec<_> = debs
            .iter()
            .filter(|deb| !pool.join(&deb.file).exists())
            .collect();
        if !missing.is_empty() {
            let incoming = self.state.join("incoming");
            cache::create_empty(&incoming)?;
            let mut command = self.apt_get();
            command.current_dir(&incoming).arg("download");
            command.args(
                missing
                    .iter()
                    .map(|deb| format!("{}={}", deb.name, deb.version)),
            );
            process::show(&mut command)?;
            for deb in missing {
                fs::rename(incoming.join(&deb.file), pool.join(&deb.file))?;
            }
        }
        Ok(debs.iter().map(|deb| pool.join(&deb.file)).collect())
    }

    /// Downloads the upstream tarball of a source package, and unpacks it into `destination`.
    pub fn unpack_source(&self, name: &str, destination: &Path) -> Result<()> {
        let incoming = self.state.join("incoming");
        cache::create_empty(&incoming)?;
        let mut command = self.apt_get();
        command.args([
            "--only-source",
            "--tar-only",
            "--download-only",
            "source",
            "--",
            name,
        ]);
        process::show(command.current_dir(&incoming))?;

        let files = unpack::files(&incoming)?;
        let is_upstream = |path: &Path| {
            path.file_stem()
                .is_some_and(|stem| stem.as_encoded_bytes().ends_with(b".orig.tar"))
        };
        let (tarball, _) = files
            .iter()
            .find(|(path, _)| is_upstream(path))
            .context("it has no upstream tarball")?;
        let mut tar = Command::new("tar");
        tar.args([
            "--extract",
            "--no-same-owner",
            "--strip-components=1",
            "--file",
        ]);
        process::output(tar.arg(tarball).current_dir(destination)).map(drop)
    }
}

/// The Debian mirror in the system's apt configuration.
pub fn mirror() -> Result<String> {
    let mut command = Command::new("apt-get");
    command.args([
        "indextargets",
        "--no-release-info",
        "--format",
        "$(RELEASE) $(COMPONENT) $(REPO_URI)",
    ]);
    let targets = process::output(&mut command)?;
    let mirror = choose_mirror(&targets).context("apt's sources name no Debian mirror")?;
    Ok(mirror.to_owned())
}

/// Other vendors name their suites after Debian's, but Debian alone has `SUITE-updates` as well.
fn choose_mirror(targets: &str) -> Option<&str> {
    const SUITES: [&str; 7] = [
        "bookworm", "trixie", "forky", "sid", "stable", "testing", "unstable",
    ];
    let candidates = targets.lines().filter_map(|line| {
        let (suite, uri) = line.split_once(" main ")?;
        let updates = suite.strip_suffix("-updates");
        let rank = (
            updates.is_none(),
            !uri.trim_end_matches('/').ends_with("/debian"),
        );
        SUITES
            .contains(&updates.unwrap_or(suite))
            .then_some((rank, uri))
    });
    candidates.min_by_key(|&(rank, _)| rank).map(|(_, uri)| uri)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_keeps_its_epoch() {
        let deb =
            Deb::parse("'http://m.example/q.deb' qemu_1%3a11.1+ds-1~bpo13_amd64.deb 7 MD5Sum:0");
        let deb = deb.unwrap();
        assert_eq!((&*deb.name, &*deb.version), ("qemu", "1:11.1+ds-1~bpo13"));
        assert_eq!(Deb::parse("Reading package lists..."), None);
    }

    #[test]
    fn the_mirror_is_neither_a_vendors_nor_the_security_archive() {
        let others = "stable main http://vendor.example/apt/\n\
                      trixie-security main http://m.example/debian-security/\n";
        let plain = format!("{others}trixie main http://m.example/debian/\n");
        assert_eq!(choose_mirror(&plain), Some("http://m.example/debian/"));
        let listed = format!("{others}trixie-updates main mirror+file:/etc/apt/debian.list/\n");
        assert_eq!(
            choose_mirror(&listed),
            Some("mirror+file:/etc/apt/debian.list/")
        );
        assert_eq!(choose_mirror("noble main http://m.example/ubuntu/\n"), None);
    }
}
