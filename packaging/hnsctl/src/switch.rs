//! The two settings that give hns devices to our provider.
//!
//! libibverbs loads the last line of `hns.driver` first, and the first provider loaded wins, so a
//! line there puts ours ahead of the C one and keeps that as the fall-back. A program linked with
//! `-lhns` has its provider before libibverbs looks, so the loader has to find our `libhns.so.1` too.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};

/// Heads each of our additions. The line after it is ours too.
const MARK: &str = "# Added by `hnsctl enable`; `hnsctl disable` removes it.\n";

const READABLE_BY_ALL: u32 = 0o644;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Disabled,
    /// One setting is gone, as when an upgrade has replaced `hns.driver`.
    Partial,
    Enabled,
}

pub struct Switch {
    etc: PathBuf,
    drivers: PathBuf,
    /// Named to sort before the system's own library directories.
    search_path: PathBuf,
}

impl Switch {
    pub fn under(etc: &Path) -> Self {
        Self {
            etc: etc.to_owned(),
            drivers: etc.join("libibverbs.d/hns.driver"),
            search_path: etc.join("ld.so.conf.d/00-hns-rs.conf"),
        }
    }

    pub fn state(&self) -> Result<State> {
        let listed = read(&self.drivers)?.is_some_and(|text| text.contains(MARK));
        Ok(match (listed, self.search_path.exists()) {
            (true, true) => State::Enabled,
            (false, false) => State::Disabled,
            _ => State::Partial,
        })
    }

    /// Makes both settings name `directory`, and calls `refresh`. On failure neither is left.
    pub fn enable(&self, directory: &Path, refresh: impl Fn() -> Result<()>) -> Result<()> {
        let directory = directory.to_str().context("the path is not UTF-8")?;
        let drivers = read(&self.drivers)?.with_context(|| {
            format!(
                "{} is missing: install the C provider (Debian's ibverbs-providers) first",
                self.drivers.display()
            )
        })?;
        let mut drivers = without_our_lines(&drivers);
        if !drivers.is_empty() && !drivers.ends_with('\n') {
            drivers.push('\n');
        }
        drivers += &format!("{MARK}driver {directory}/libhns\n");

        self.replace(&self.search_path, &format!("{MARK}{directory}\n"))
            .and_then(|()| self.replace(&self.drivers, &drivers))
            .and_then(|()| refresh())
            .inspect_err(|_| drop(self.disable(&refresh)))
    }

    /// Removes whichever settings there are, and calls `refresh`.
    pub fn disable(&self, refresh: impl Fn() -> Result<()>) -> Result<()> {
        if let Some(drivers) = read(&self.drivers)?.filter(|text| text.contains(MARK)) {
            self.replace(&self.drivers, &without_our_lines(&drivers))?;
        }
        unless_missing(fs::remove_file(&self.search_path))
            .with_context(|| format!("cannot remove {}", self.search_path.display()))?;
        refresh()
    }

    /// A program that starts meanwhile sees the old file or the new. The draft is kept out of
    /// `libibverbs.d`, where every file counts.
    fn replace(&self, path: &Path, text: &str) -> Result<()> {
        let draft = self.etc.join(format!(".hnsctl.{}", process::id()));
        let write = || {
            let old = unless_missing(fs::metadata(path))?;
            let mode = old.map_or(READABLE_BY_ALL, |old| old.permissions().mode());
            let mut file = File::create(&draft)?;
            file.set_permissions(Permissions::from_mode(mode))?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            // Configuration managers leave links, which are to stay links.
            fs::rename(&draft, path.canonicalize().as_deref().unwrap_or(path))
        };
        write()
            .inspect_err(|_| drop(fs::remove_file(&draft)))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Rebuilds the loader's cache.
pub fn ldconfig() -> Result<()> {
    let status = Command::new("/sbin/ldconfig").status();
    let status = status.context("cannot run /sbin/ldconfig")?;
    ensure!(status.success(), "ldconfig failed ({status})");
    Ok(())
}

fn read(path: &Path) -> Result<Option<String>> {
    unless_missing(fs::read_to_string(path))
        .with_context(|| format!("cannot read {}", path.display()))
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn without_our_lines(text: &str) -> String {
    let is_our_driver = |line: &&str| line.trim_end().ends_with("/libhns");
    let mut lines = text.split_inclusive('\n').peekable();
    let mut kept = String::new();
    while let Some(line) = lines.next() {
        if line == MARK {
            lines.next_if(is_our_driver);
        } else {
            kept += line;
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn system(drivers: &str) -> (TempDir, Switch) {
        let etc = TempDir::new().unwrap();
        let switch = Switch::under(etc.path());
        for file in [&switch.drivers, &switch.search_path] {
            fs::create_dir(file.parent().unwrap()).unwrap();
        }
        fs::write(&switch.drivers, drivers).unwrap();
        (etc, switch)
    }

    fn enable(switch: &Switch, directory: &str) {
        switch.enable(Path::new(directory), || Ok(())).unwrap();
    }

    fn drivers(switch: &Switch) -> String {
        fs::read_to_string(&switch.drivers).unwrap()
    }

    #[test]
    fn enabling_again_replaces_the_earlier_line() {
        let (_etc, switch) = system("driver hns");
        enable(&switch, "/old");
        enable(&switch, "/new");
        let expected = format!("driver hns\n{MARK}driver /new/libhns\n");
        assert_eq!(drivers(&switch), expected);
        assert_eq!(switch.state().unwrap(), State::Enabled);
    }

    #[test]
    fn disabling_keeps_every_line_of_the_administrators() {
        let (before, after) = ("# Ours.\ndriver hns\n", "driver /opt/other/libhns\n");
        let (_etc, switch) = system(before);
        enable(&switch, "/lib");
        fs::write(&switch.drivers, drivers(&switch) + after).unwrap();
        switch.disable(|| Ok(())).unwrap();
        assert_eq!(drivers(&switch), [before, after].concat());
        assert_eq!(switch.state().unwrap(), State::Disabled);
    }

    #[test]
    fn a_replaced_driver_file_shows_as_partly_enabled() {
        let (_etc, switch) = system("driver hns\n");
        enable(&switch, "/lib");
        fs::write(&switch.drivers, "driver hns\n").unwrap();
        assert_eq!(switch.state().unwrap(), State::Partial);
    }

    #[test]
    fn a_failure_leaves_nothing_enabled() {
        let (etc, switch) = system("driver hns\n");
        let outcome = switch.enable(Path::new("/lib"), || anyhow::bail!("no cache"));
        assert_eq!(outcome.unwrap_err().to_string(), "no cache");
        assert_eq!(drivers(&switch), "driver hns\n");
        assert_eq!(switch.state().unwrap(), State::Disabled);
        assert_eq!(fs::read_dir(etc.path()).unwrap().count(), 2);
    }

    #[test]
    fn without_the_c_provider_only_disabling_works() {
        let (_etc, switch) = system("");
        fs::remove_file(&switch.drivers).unwrap();
        let error = switch.enable(Path::new("/lib"), || Ok(())).unwrap_err();
        assert!(error.to_string().contains("ibverbs-providers"), "{error}");
        switch.disable(|| Ok(())).unwrap();
        assert!(!switch.drivers.exists());
    }
}
