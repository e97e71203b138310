//! The processes that have a device open, as `/proc` shows them.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use serde_json::{Value, json};

use crate::Provider;
use crate::snapshot::{Pool, Registry, Unreadable};

pub struct Process {
    pid: u32,
    command: String,
    provider: Provider,
    /// One for each of its contexts that has DCA, or why we cannot tell.
    pools: Result<Vec<Pool>, Unreadable>,
}

/// The processes or threads in a folder of `/proc`. Any of them may end meanwhile.
fn ids_in(folder: &str) -> io::Result<impl Iterator<Item = u32> + use<>> {
    let entries = fs::read_dir(folder)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

/// Every process but this one.
pub fn others() -> io::Result<impl Iterator<Item = u32>> {
    Ok(ids_in("/proc")?.filter(|&pid| pid != std::process::id()))
}

/// The letter that `ps` shows as a thread's state.
pub fn state_of(thread: u32) -> io::Result<u8> {
    let stat = fs::read(format!("/proc/{thread}/stat"))?;
    let after_name = stat.rsplit(|&byte| byte == b')').next();
    let state = after_name.and_then(|rest| rest.get(1).copied());
    state.ok_or(io::Error::from_raw_os_error(libc::ESRCH))
}

/// One of a process's threads that has not ended.
pub fn live_thread(pid: u32) -> io::Result<u32> {
    let is_live = |&thread: &u32| state_of(thread).is_ok_and(|state| !b"ZX".contains(&state));
    let thread = ids_in(&format!("/proc/{pid}/task"))?.find(is_live);
    thread.ok_or(io::Error::from_raw_os_error(libc::ESRCH))
}

/// A process picks its own name, so this can be any text.
pub fn command_of(pid: u32) -> io::Result<String> {
    let name = fs::read(format!("/proc/{pid}/comm"))?;
    Ok(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into())
}

/// The users of `device`, but for this process and those that we may not look into.
pub fn using(device: &str) -> io::Result<Vec<Process>> {
    let files = device_files(device)?;
    let examine = |pid| Process::examine(pid, device, &files).ok()?;
    Ok(others()?.filter_map(examine).collect())
}

/// Where the link in `/proc` of a descriptor for `device` may lead.
fn device_files(device: &str) -> io::Result<Vec<PathBuf>> {
    if let Some(directory) = env::var_os("HNS_SIM_DIR") {
        let mut control = UnixStream::connect(Path::new(&directory).join("control"))?;
        let mut answer = String::new();
        control.write_all(b"files\n")?;
        BufReader::new(control).read_line(&mut answer)?;
        let pairs = answer
            .split_whitespace()
            .filter_map(|it| it.split_once('='));
        let pipes = pairs.filter(|(name, _)| *name == device);
        return Ok(pipes
            .map(|(_, inode)| format!("pipe:[{inode}]").into())
            .collect());
    }
    let is_the_devices = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("ibdev")).is_ok_and(|name| name.trim() == device)
    };
    let entries = fs::read_dir("/sys/class/infiniband_verbs")?.flatten();
    let node = |entry: fs::DirEntry| Path::new("/dev/infiniband").join(entry.file_name());
    Ok(entries.filter(is_the_devices).map(node).collect())
}

impl Process {
    fn examine(pid: u32, device: &str, device_files: &[PathBuf]) -> io::Result<Option<Self>> {
        let is_the_device = |descriptor: fs::DirEntry| {
            // `hns-sim` has the other end of each pipe, which is not open for reading.
            let is_readable = |link: fs::Metadata| link.permissions().mode() & 0o400 != 0;
            fs::read_link(descriptor.path()).is_ok_and(|target| device_files.contains(&target))
                && descriptor.metadata().is_ok_and(is_readable)
        };
        let has_device = fs::read_dir(format!("/proc/{}/fd", live_thread(pid)?))?
            .flatten()
            .any(is_the_device);
        if !has_device {
            return Ok(None);
        }
        // Both libraries are loaded in most processes, but only ours, once it has a device, has a registry.
        let (provider, pools) = match Registry::of(pid).and_then(|registry| registry.list()) {
            Ok(listed) => {
                let own = listed.contexts.into_iter().filter(|it| it.device == device);
                (Provider::Rust, Ok(own.filter_map(|it| it.pool).collect()))
            }
            Err(Unreadable::NotOurs) => (Provider::System, Ok(Vec::new())),
            Err(Unreadable::Gone) => return Ok(None),
            Err(why) => (Provider::Rust, Err(why)),
        };
        Ok(Some(Self {
            pid,
            command: command_of(pid)?,
            provider,
            pools,
        }))
    }

    pub fn json(&self) -> Value {
        json!({
            "pid": self.pid,
            "command": self.command,
            "provider": self.provider.name(),
            "pools": self.pools.as_deref().unwrap_or_default(),
            "unreadable": self.pools.as_ref().err().map(Unreadable::to_string),
        })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The name must not steer the terminal.
        let (pid, command) = (self.pid, self.command.escape_debug());
        write!(f, "{pid} ({command}), {} provider", self.provider.name())?;
        match self.pools.as_deref() {
            Err(why) => write!(f, "; it {why}"),
            Ok([]) => write!(f, ", no DCA"),
            Ok(pools) => pools.iter().try_for_each(|pool| {
                let [size, peak, saved] =
                    [pool.size, pool.peak, pool.saved].map(|bytes| bytes >> 10);
                write!(f, "; pool {size} KiB, peak {peak} KiB, saves {saved} KiB")?;
                match pool.saved {
                    0 => write!(f, " (`hnsctl inspect {pid}` says why)"),
                    _ => Ok(()),
                }
            }),
        }
    }
}
