//! The processes that have a device open, as `/proc` shows them.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use hns_kernel_abi::marker;
use serde_json::{Value, json};

use crate::Provider;

pub struct Process {
    pid: u32,
    command: String,
    provider: Provider,
    /// One for each of its contexts that has DCA; `None` if we may not read its memory.
    pools: Vec<Option<Pool>>,
}

/// In bytes.
struct Pool {
    size: u64,
    peak: u64,
    saved: u64,
}

/// The users of `device`, but for this process and those that we may not look into.
pub fn using(device: &str) -> io::Result<Vec<Process>> {
    let files = device_files(device)?;
    let pids = fs::read_dir("/proc")?.flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(pids
        .filter(|&pid| pid != std::process::id())
        // Any of them may end meanwhile.
        .filter_map(|pid| Process::examine(pid, device, &files).ok()?)
        .collect())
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
        let directory = PathBuf::from(format!("/proc/{pid}"));
        let is_the_device = |descriptor: fs::DirEntry| {
            // `hns-sim` has the other end of each pipe, which is not open for reading.
            let is_readable = |link: fs::Metadata| link.permissions().mode() & 0o400 != 0;
            fs::read_link(descriptor.path()).is_ok_and(|target| device_files.contains(&target))
                && descriptor.metadata().is_ok_and(is_readable)
        };
        let has_device = fs::read_dir(directory.join("fd"))?
            .flatten()
            .any(is_the_device);
        if !has_device {
            return Ok(None);
        }
        let text = |name| {
            fs::read(directory.join(name)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        };
        let (maps, any_marker) = (text("maps")?, format!("/memfd:{}", marker::NAME_PREFIX));
        let with_pool = format!("{any_marker}{device}{}", marker::ADDRESS_PREFIX);
        let addresses = maps.lines().filter_map(|line| {
            let digits = line.split_once(&with_pool)?.1.split(' ').next()?;
            u64::from_str_radix(digits, 16).ok()
        });
        let pools = addresses.filter_map(|address| Pool::read(&directory, address).transpose());
        Ok(Some(Self {
            pid,
            command: text("comm")?.trim_end_matches('\n').into(),
            // Both libraries are loaded in most processes, whichever has the device.
            provider: match maps.contains(&any_marker) {
                true => Provider::Rust,
                false => Provider::System,
            },
            pools: pools.map(Result::ok).collect(),
        }))
    }

    pub fn json(&self) -> Value {
        let pool = |pool: &Option<Pool>| {
            let figure = |figure: fn(&Pool) -> u64| pool.as_ref().map(figure);
            json!({ "size": figure(|it| it.size), "peak": figure(|it| it.peak), "saved": figure(|it| it.saved) })
        };
        json!({
            "pid": self.pid,
            "command": self.command,
            "provider": self.provider.name(),
            "pools": self.pools.iter().map(pool).collect::<Value>(),
        })
    }
}

impl Pool {
    /// Gives `None` for a forked child, which has the marker but not the pool.
    fn read(process: &Path, address: u64) -> io::Result<Option<Self>> {
        let mut words = [[0; size_of::<u64>()]; marker::WORDS];
        File::open(process.join("mem"))?.read_exact_at(words.as_flattened_mut(), address)?;
        let words = words.map(u64::from_ne_bytes);
        Ok(
            (words[marker::SIGNATURE] == marker::POOL_SIGNATURE).then_some(Self {
                size: words[marker::SIZE],
                peak: words[marker::PEAK],
                saved: words[marker::SAVED],
            }),
        )
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A process picks its own name, which must not steer the terminal.
        let (pid, command) = (self.pid, self.command.escape_debug());
        write!(f, "{pid} ({command}), {} provider", self.provider.name())?;
        if self.pools.is_empty() {
            write!(f, ", no DCA")?;
        }
        self.pools.iter().try_for_each(|pool| {
            let Some(pool) = pool else {
                return write!(
                    f,
                    "; a pool, whose figures need root or the right to trace it"
                );
            };
            let [size, peak, saved] = [pool.size, pool.peak, pool.saved].map(|bytes| bytes >> 10);
            write!(f, "; pool {size} KiB, peak {peak} KiB, saves {saved} KiB")
        })
    }
}
