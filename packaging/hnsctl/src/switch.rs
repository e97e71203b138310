//! The two settings that give hns devices to our provider.
//!
//! libibverbs loads the last line of `hns.driver` first, and the first provider loaded wins, so a
//! line there puts ours ahead of the C one and keeps that as the fall-back. A program linked with
//! `-lhns` has its provider before libibverbs looks, so the loader has to find our `libhns.so.1` too.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Heads each of our additions. The line after it is ours too.
const MARK: &str = "# Added by `hnsctl enable`; `hnsctl disable` removes it.\n";

/// While the loader's file starts with one of these it holds only comments. The first stays until the
/// loader's cache has forgotten us. The second says that an upgrade may enable us again.
const DISABLING: &str = "# `hnsctl disable` has not finished. Run it again.\n";
const SUSPENDED: &str =
    "# hns-rs does not work here now. `hnsctl disable` keeps an upgrade from enabling it.\n";

const READABLE_BY_ALL: u32 = 0o644;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Disabled,
    /// Disabled by an upgrade, not by the administrator.
    Suspended,
    /// One setting is gone, or `enable` or `disable` has been interrupted.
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
        Ok(match (listed, read(&self.search_path)?) {
            (false, None) => State::Disabled,
            (false, Some(text)) if text.starts_with(SUSPENDED) => State::Suspended,
            (true, Some(text)) if text.lines().any(|line| line.starts_with('/')) => State::Enabled,
            _ => State::Partial,
        })
    }

    /// Keeps two runs from changing the settings at once.
    fn lock(&self) -> Result<File> {
        let etc = File::open(&self.etc).and_then(|etc| crate::verbs::lock(&etc).map(|()| etc));
        etc.with_context(|| format!("cannot lock {}", self.etc.display()))
    }

    /// Makes both settings name `directory`, and calls `refresh`. On failure neither is left.
    pub fn enable(&self, directory: &Path, refresh: impl Fn() -> Result<()>) -> Result<()> {
        let _lock = self.lock()?;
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

        // In this order the state is not `Enabled` until all is done.
        replace(&self.search_path, &format!("{MARK}{directory}\n"))
            .and_then(|()| refresh())
            .and_then(|()| replace(&self.drivers, &drivers))
            .inspect_err(|_| drop(self.undo(&refresh).or_else(|_| self.remove_search_path())))
    }

    /// Removes whichever settings there are, and calls `refresh`.
    pub fn disable(&self, refresh: impl Fn() -> Result<()>) -> Result<()> {
        let _lock = self.lock()?;
        self.undo(refresh)
    }

    /// The same, but leaves a note that the provider in `directory` is still wanted.
    pub fn suspend(&self, directory: &Path, refresh: impl Fn() -> Result<()>) -> Result<()> {
        let _lock = self.lock()?;
        self.undo(refresh)?;
        replace(
            &self.search_path,
            &format!("{SUSPENDED}# {}\n", directory.display()),
        )
    }

    fn undo(&self, refresh: impl Fn() -> Result<()>) -> Result<()> {
        if let Some(text) = read(&self.search_path)? {
            // The directory stays in a comment, by which a package knows the settings as its own.
            let directory = text
                .lines()
                .last()
                .unwrap_or_default()
                .trim_start_matches("# ");
            replace(&self.search_path, &format!("{DISABLING}# {directory}\n"))?;
        }
        if let Some(drivers) = read(&self.drivers)?.filter(|text| text.contains(MARK)) {
            replace(&self.drivers, &without_our_lines(&drivers))?;
        }
        refresh()?;
        self.remove_search_path()
    }

    fn remove_search_path(&self) -> Result<()> {
        let removed = unless_missing(fs::remove_file(&self.search_path));
        removed
            .map(drop)
            .with_context(|| format!("cannot remove {}", self.search_path.display()))
    }
}

/// A program that starts meanwhile sees the old file or the new.
fn replace(path: &Path, text: &str) -> Result<()> {
    // Configuration managers leave links, which are to stay links.
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    // It must be on the file's own file system. In `libibverbs.d` every file counts, but no directory.
    let drafts = real.with_file_name(".hnsctl");
    let write = || {
        let (draft, old) = (drafts.join("draft"), unless_missing(fs::metadata(path))?);
        let mode = old.map_or(READABLE_BY_ALL, |old| old.permissions().mode());
        fs::create_dir(&drafts).or_else(|error| drafts.is_dir().then_some(()).ok_or(error))?;
        let mut file = File::create(&draft)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &real)
    };
    let written = write();
    let _ = fs::remove_dir_all(&drafts);
    written.with_context(|| format!("cannot write {}", path.display()))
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
    use std::os::unix::fs::{MetadataExt, symlink};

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
    fn an_interrupted_disable_is_seen_and_finished() {
        let (_etc, switch) = system("driver hns\n");
        enable(&switch, "/lib");
        switch.disable(|| anyhow::bail!("killed")).unwrap_err();
        assert_eq!(switch.state().unwrap(), State::Partial);
        let left = fs::read_to_string(&switch.search_path).unwrap();
        assert_eq!(left, format!("{DISABLING}# /lib\n"));
        switch.disable(|| Ok(())).unwrap();
        assert_eq!(switch.state().unwrap(), State::Disabled);
    }

    #[test]
    fn a_suspension_lasts_until_it_is_enabled_or_disabled() {
        let (_etc, switch) = system("driver hns\n");
        for end in [State::Enabled, State::Disabled] {
            enable(&switch, "/lib");
            switch.suspend(Path::new("/lib"), || Ok(())).unwrap();
            assert_eq!(
                (switch.state().unwrap(), &*drivers(&switch)),
                (State::Suspended, "driver hns\n")
            );
            match end {
                State::Enabled => enable(&switch, "/lib"),
                _ => switch.disable(|| Ok(())).unwrap(),
            }
            assert_eq!(switch.state().unwrap(), end);
        }
    }

    #[test]
    fn the_first_releases_settings_are_read_and_removed() {
        const COMMENT: &str = "# Added by `hnsctl enable`; `hnsctl disable` removes it.\n";
        let (_etc, switch) = system(&format!("driver hns\n{COMMENT}driver /lib/libhns\n"));
        fs::write(&switch.search_path, format!("{COMMENT}/lib\n")).unwrap();
        assert_eq!(switch.state().unwrap(), State::Enabled);
        switch.disable(|| Ok(())).unwrap();
        assert_eq!(
            (switch.state().unwrap(), &*drivers(&switch)),
            (State::Disabled, "driver hns\n")
        );
    }

    #[test]
    fn the_drivers_may_be_on_another_file_system() {
        let ((etc, switch), other) = (system(""), TempDir::new_in("/dev/shm").unwrap());
        let device = |directory: &TempDir| directory.path().metadata().unwrap().dev();
        assert_ne!(device(&etc), device(&other));
        fs::remove_dir_all(switch.drivers.parent().unwrap()).unwrap();
        symlink(other.path(), switch.drivers.parent().unwrap()).unwrap();
        fs::write(&switch.drivers, "driver hns\n").unwrap();
        enable(&switch, "/lib");
        switch.disable(|| Ok(())).unwrap();
        assert_eq!(drivers(&switch), "driver hns\n");
        assert_eq!(fs::read_dir(other.path()).unwrap().count(), 1);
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
