//! What a running process's [registry](hns_kernel_abi::registry) says of its objects at one moment.
//!
//! The process goes on meanwhile, and may be anybody's, so nothing that is read here is trusted.

mod failure;
mod memory;
mod objects;
mod queues;

use std::{fmt, fs, io};

use hns_kernel_abi::hns::ResetState;
use hns_kernel_abi::registry::{self, ANY_MARKER, FIRST_SLAB, Header, LISTING_BYTES, MARKER, Root};
use nix::unistd::Pid;
use zerocopy::FromBytes;

use crate::processes;
pub use failure::Failure;
use memory::{Memory, range};
pub use objects::{
    Context, Cq, Dca, Footprint, Identity, Pool, Qp, Queue, Snapshot, Srq, State, Totals, Transport,
};

/// The most objects that we read of one process, which bounds our own memory.
const MOST_LISTINGS: u32 = 1 << 21;
/// The most listings that are read at a time.
const PART: u32 = 1 << 10;

/// Why a process shows nothing. Each completes a sentence about it.
#[derive(Debug)]
pub enum Unreadable {
    Gone,
    NotOurs,
    OtherVersion,
    Changed,
    System(io::Error),
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOENT | libc::ESRCH) => Self::Gone,
            _ => Self::System(error),
        }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gone => "does not exist, or has ended",
            Self::NotOurs => "has opened no device through the Rust provider",
            Self::OtherVersion => {
                "runs another version of the provider: use that version's hnsctl, or restart it"
            }
            Self::Changed => "has become another program",
            Self::System(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                "can be read only by root, or by its own user where ptrace is allowed"
            }
            Self::System(error) => return write!(f, "cannot be read: {error}"),
        })
    }
}

impl std::error::Error for Unreadable {}

pub struct Registry {
    pid: u32,
    /// The thread through which the process is read. The first one may have ended.
    thread: u32,
    memory: Memory,
    root: u64,
}

/// The address of the registry's root, from the name of the marker among a process's mappings.
fn find_root(maps: &str) -> Result<u64, Unreadable> {
    let mut names = maps
        .lines()
        .filter_map(|line| Some(line.split_once("/memfd:")?.1));
    let name = names.find(|name| name.starts_with(ANY_MARKER));
    let name = name.ok_or(Unreadable::NotOurs)?;
    let address = name
        .strip_prefix(MARKER)
        .and_then(|rest| rest.split(' ').next());
    (address.and_then(|digits| u64::from_str_radix(digits, 16).ok()))
        .ok_or(Unreadable::OtherVersion)
}

fn serial_of(listing: &[u8]) -> u32 {
    Header::read_from_prefix(listing).map_or(0, |(header, _)| header.serial.get())
}

impl Registry {
    pub fn of(pid: u32) -> Result<Self, Unreadable> {
        let thread = processes::live_thread(pid)?;
        let maps = fs::read(format!("/proc/{thread}/maps"))?;
        if maps.is_empty() {
            return Err(Unreadable::Gone);
        }
        Ok(Self {
            pid,
            thread,
            root: find_root(&String::from_utf8_lossy(&maps))?,
            memory: Memory(Pid::from_raw(thread as i32)),
        })
    }

    fn read_root(&self) -> Result<Root, Unreadable> {
        let mut root = None;
        let place = range(self.root, size_of::<Root>());
        (self.memory).read(&[place], |_, bytes| {
            root = Root::read_from_bytes(bytes).ok()
        })?;
        root.ok_or(Unreadable::Changed)
    }

    /// Gives `visit` each listing that is in use.
    fn each_listing(&self, root: &Root, mut visit: impl FnMut(&[u8])) -> Result<(), Unreadable> {
        let (mut left, mut parts) = (root.taken.get(), Vec::new());
        if left > MOST_LISTINGS {
            let why = format!("it has had over {MOST_LISTINGS} objects at once");
            return Err(Unreadable::System(io::Error::other(why)));
        }
        for (slab, address) in root.slabs.iter().enumerate() {
            let count = left.min(FIRST_SLAB << slab);
            left -= count;
            parts.extend((0..count).step_by(PART as usize).map(|first| {
                let start = address
                    .get()
                    .wrapping_add(u64::from(first) * LISTING_BYTES as u64);
                range(start, PART.min(count - first) as usize * LISTING_BYTES)
            }));
        }
        self.memory.read(&parts, |_, bytes| {
            let listings = bytes.chunks(LISTING_BYTES);
            listings
                .filter(|it| serial_of(it) != 0)
                .for_each(&mut visit);
        })
    }

    /// The objects as they are listed, without their queues' counters.
    pub fn list(&self) -> Result<Snapshot, Unreadable> {
        let root = self.read_root()?;
        let mut snapshot = Snapshot::new(&root.totals);
        self.each_listing(&root, |listing| _ = snapshot.add(listing))?;
        Ok(snapshot)
    }

    /// The objects with their counters, and what their CQs and send rings hold.
    pub fn examine(&mut self) -> Result<Snapshot, Unreadable> {
        self.find_again()?;
        let snapshot = self.read_all();
        self.find_again().and(snapshot)
    }

    /// Fails if the process has run another program, whose memory we would be reading.
    fn find_again(&mut self) -> Result<(), Unreadable> {
        match Self::of(self.pid) {
            Ok(found) if found.root == self.root => *self = found,
            Err(why @ (Unreadable::Gone | Unreadable::System(_))) => return Err(why),
            _ => return Err(Unreadable::Changed),
        }
        Ok(())
    }

    fn read_all(&self) -> Result<Snapshot, Unreadable> {
        let mut snapshot = self.list()?;
        snapshot.link();
        snapshot.is_stopped = matches!(processes::state_of(self.thread)?, b'T' | b't');
        for context in &mut snapshot.contexts {
            context.is_gone = self.is_gone(&context.listing)?;
        }
        queues::read(&self.memory, &mut snapshot)?;
        // An object that has been destroyed meanwhile may have left other data at its addresses.
        let mut remaining = Vec::new();
        self.each_listing(&self.read_root()?, |it| remaining.push(serial_of(it)))?;
        remaining.sort_unstable();
        snapshot.keep(|serial| remaining.binary_search(&serial).is_ok());
        Ok(snapshot)
    }

    /// Whether a context's device has been reset or removed, which an idle program has not noticed.
    fn is_gone(&self, context: &registry::Context) -> Result<bool, Unreadable> {
        let running = ResetState::READY.word() * u64::from(context.starts_ready.get() != 0);
        let (mut has_changed, word) = (false, range(context.reset_word.get(), 8));
        (self.memory).read(&[word], |_, bytes| {
            has_changed = bytes != running.to_ne_bytes()
        })?;
        // The kernel may have no reset page, or keep it from other processes. It does remove the device's file.
        let file = fs::read_link(format!("/proc/{}/fd/{}", self.thread, context.file.get()));
        Ok(has_changed || file.is_ok_and(|path| path.to_string_lossy().ends_with(" (deleted)")))
    }
}
