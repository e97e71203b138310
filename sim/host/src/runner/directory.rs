//! The simulator's private directory: its sockets, and what Linux would show in `/sys` and `/dev`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};
use hns_sim_protocol::{DEVICE_PAGE_MAGIC, GDB_SCRIPT};
use nix::sys::stat::{Mode, umask};
use nix::unistd::geteuid;
use tempfile::TempDir;

use super::environment::suits_a_list;
use super::sysfs;
use crate::machine::Machine;

/// A longer parent would not leave room in a socket's address.
const LONGEST_PARENT: usize = 64;

pub struct Directory {
    directory: TempDir,
    /// Removes the directory if we are killed: it waits for the end of a pipe that only we hold.
    _cleaner: Child,
}

impl Directory {
    pub fn create(machines: &[Machine], page_size: u64, is_served: bool) -> Result<Self> {
        let wanted = env::temp_dir();
        let usable = wanted.is_absolute()
            && wanted.as_os_str().len() <= LONGEST_PARENT
            && suits_a_list(&wanted)
            // Root's command may become another user. A server's clients may share only this path with it.
            && (is_served || !geteuid().is_root() || wanted.ancestors().all(lets_all_in));
        let parent = if usable { &wanted } else { Path::new("/tmp") };
        let directory = tempfile::Builder::new()
            .prefix("hns-sim.")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        let cleaner = Command::new("/bin/sh")
            .args(["-c", r#"read -r _; command -p rm -rf -- "$0""#])
            .arg(directory.path())
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot run /bin/sh")?;
        // As in the real `/sys`, all may read. Only root's directory lets others in, since only root's daemon can change its user.
        let mask = umask(Mode::from_bits_truncate(0o022));
        fs::write(directory.path().join(GDB_SCRIPT), gdb_script(page_size))
            .and_then(|()| sysfs::populate(directory.path(), machines))
            .with_context(|| format!("cannot fill {}", directory.path().display()))?;
        umask(mask);
        if geteuid().is_root() {
            fs::set_permissions(&directory, fs::Permissions::from_mode(0o711))?;
        }
        Ok(Self {
            directory,
            _cleaner: cleaner,
        })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

fn lets_all_in(directory: &Path) -> bool {
    fs::metadata(directory).map_or(true, |found| found.permissions().mode() & 0o001 != 0)
}

/// A doorbell is a SIGSEGV on a page that starts with a known word. gdb is to stop at every other.
fn gdb_script(page_size: u64) -> String {
    const SEGV_ACCERR: u8 = 2;
    // The condition is read before gdb has a program, and so would have i386's types.
    const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") {
        "aarch64"
    } else {
        "i386:x86-64"
    };
    let page = format!("(long)$_siginfo._sifields._sigfault.si_addr & -{page_size}");
    format!(
        "catch signal SIGSEGV\n\
         with architecture {ARCHITECTURE} -- condition $bpnum \
         $_siginfo.si_code != {SEGV_ACCERR} || *(unsigned int *)({page}) != {DEVICE_PAGE_MAGIC}\n"
    )
}
