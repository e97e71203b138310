//! The provider that was installed with this program: `../lib` from its real place.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::loader::Hidden;

pub const LIBRARY: &str = "libhns.so.1";

/// What ends a path in a `.driver` file, `ld.so.conf` or `LD_PRELOAD`. None of them has quoting.
const SEPARATORS: &[u8] = b" \t\r\n#=:";

pub struct Installation {
    program: PathBuf,
    directory: PathBuf,
}

impl Installation {
    /// Where the provider should be. It may have been removed.
    pub fn locate() -> Result<Self> {
        let program = env::current_exe().context("cannot find this program's own file")?;
        let top = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        let directory = top.join("lib");
        Ok(Self { program, directory })
    }

    pub fn find() -> Result<Self> {
        let found = Self::locate()?;
        let library = found.library();
        ensure!(library.exists(), "{} is missing", library.display());
        Ok(found)
    }

    pub fn program(&self) -> &Path {
        &self.program
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn library(&self) -> PathBuf {
        self.directory.join(LIBRARY)
    }

    /// Once enabled, the library is loaded by every user's programs, and by root's.
    pub fn check_fit_for_all_users(&self) -> Result<()> {
        let library = self.library();
        let bytes = library.as_os_str().as_bytes();
        ensure!(
            !bytes.iter().any(|byte| SEPARATORS.contains(byte)),
            "{} has a space, `#`, `=` or `:` in it, which libibverbs or the loader would misread",
            library.display()
        );
        for path in library.ancestors() {
            let file = fs::metadata(path).with_context(|| path.display().to_string())?;
            let needed = match file.is_dir() {
                true => libc::S_IXOTH,
                false => libc::S_IROTH,
            };
            ensure!(
                file.uid() == 0 && file.mode() & (needed | libc::S_IWOTH) == needed,
                "{} must belong to root, and be readable but not writable by others: \
                 install hns-rs first",
                path.display()
            );
        }
        Ok(())
    }

    /// Once enabled, the library takes the place of the system's in programs that are linked with it.
    pub fn check_hides_no_symbol(&self) -> Result<()> {
        if let Some(hidden) = Hidden::by(&self.library())? {
            bail!(
                "{hidden}, so programs that need one would no longer start. \
                 To give one program the Rust provider, use `hnsctl run`"
            );
        }
        Ok(())
    }

    /// The provider says on standard error, as it is loaded, if it does not know this libibverbs.
    pub fn check_accepts_libibverbs(&self) -> Result<()> {
        let mut trial = Command::new(&self.program);
        trial.arg("--version").env_clear();
        let trial = trial.env("LD_PRELOAD", self.library()).output();
        let trial = trial.context("cannot try the provider")?;
        ensure!(
            trial.status.success() && trial.stderr.is_empty(),
            "the provider does not work with this libibverbs: {}",
            String::from_utf8_lossy(&trial.stderr).trim_end()
        );
        Ok(())
    }
}
