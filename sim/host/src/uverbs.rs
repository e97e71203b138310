//! What Linux's ib_core does between a program and the driver.
//!
//! [`write`] and [`ioctl`] parse the two forms of a command into the same [`verbs`]. Those check
//! what ib_core checks, keep the [`handles`], and call the driver.

mod call;
mod events;
mod handles;
mod ioctl;
mod methods;
mod mmap;
mod pipes;
mod verbs;
mod write;

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use hns_core::{Errno, Result};
use hns_sim_protocol::FileId;
use nix::libc;

use crate::machine::Machine;
use crate::platform::Native;
use crate::task::Task;
use call::Call;
use events::{EventFile, Listeners};
use handles::Handles;
pub use mmap::Mapping;
use pipes::{Endpoint, Pipes};

const ENOENT: Errno = Errno(libc::ENOENT);
const EBADF: Errno = Errno(libc::EBADF);
const ENOTTY: Errno = Errno(libc::ENOTTY);
const ENOSPC: Errno = Errno(libc::ENOSPC);
const ENODATA: Errno = Errno(libc::ENODATA);
const EPROTONOSUPPORT: Errno = Errno(libc::EPROTONOSUPPORT);

fn ensure(condition: bool, otherwise: Errno) -> Result {
    condition.then_some(()).ok_or(otherwise)
}

/// Which kernel to be.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    /// It has the ioctl form. Without that, libibverbs writes every command, and there is no DCA.
    pub ioctl: bool,
    /// It knows that the extended SGE ring can be sized for inline data.
    pub ext_sge: bool,
    /// It offers memory windows.
    pub memory_windows: bool,
    /// It numbers the attributes of DCA's REG as early openEuler 22.03 did.
    pub early_dca_ids: bool,
    /// Its DCA behaves as openEuler's does.
    pub openeuler_dca: bool,
}

/// The verbs interface of one device.
pub struct Uverbs {
    pipes: Pipes,
    listeners: Arc<Listeners>,
    domains: verbs::SharedDomains,
    openeuler: Option<verbs::openeuler::Imitation>,
    link_up: AtomicBool,
    commands: AtomicU64,
    dialect: Dialect,
    /// The driver and its card.
    pub machine: Machine,
}

/// An open device file.
struct File {
    id: FileId,
    // The objects go before the context that they were made in.
    handles: Handles,
    context: OnceLock<hns_core::Context<Native>>,
    /// Where asynchronous events go unless an object names another file.
    async_events: OnceLock<Arc<EventFile>>,
    windows: Arc<mmap::Windows>,
}

/// How much is open, and how much has been asked.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Open device files.
    pub files: usize,
    /// The handles in them.
    pub objects: usize,
    /// The writes, ioctls and mappings so far.
    pub commands: u64,
}

impl Uverbs {
    /// Offers `machine`'s device to programs.
    pub fn new(machine: Machine, dialect: Dialect) -> io::Result<Self> {
        let listeners = Arc::new(Listeners::default());
        let sink = Arc::clone(&listeners);
        machine
            .driver
            .platform()
            .deliver_to(Box::new(move |cookie, event| sink.deliver(cookie, event)));
        Ok(Self {
            pipes: Pipes::new()?,
            listeners,
            domains: verbs::SharedDomains::default(),
            openeuler: dialect.openeuler_dca.then(Default::default),
            link_up: AtomicBool::new(true),
            commands: AtomicU64::new(0),
            dialect,
            machine,
        })
    }

    /// Opens the device for `task`, and returns its new descriptor.
    pub fn open(&self, task: &Task) -> Result<RawFd> {
        let (descriptor, _) = self.pipes.open(task, |id, _| {
            let (handles, context, async_events, windows) = Default::default();
            Arc::new(File {
                id,
                handles,
                context,
                async_events,
                windows,
            })
        })?;
        Ok(descriptor)
    }

    /// The device's open files.
    pub fn files(&self) -> impl Iterator<Item = FileId> {
        self.pipes.device_files().into_iter().map(|file| file.id)
    }

    fn run<T>(
        &self,
        task: &Task,
        id: FileId,
        verb: impl FnOnce(&mut Call) -> Result<T>,
    ) -> Result<T> {
        self.commands.fetch_add(1, Relaxed);
        let Some(Endpoint::Device(file)) = self.pipes.find(id) else {
            return Err(EBADF);
        };
        Call::run(self, &file, task, verb)
    }

    /// Serves a `write` of `length` bytes at `address`.
    pub fn write(&self, task: &Task, file: FileId, address: u64, length: u64) -> Result {
        self.run(task, file, |call| write::serve(call, address, length))
    }

    /// Serves a uverbs ioctl.
    pub fn ioctl(&self, task: &Task, file: FileId, address: u64) -> Result {
        ensure(self.dialect.ioctl, ENOTTY)?;
        self.run(task, file, |call| ioctl::serve(call, address))
    }

    /// Says what an `mmap` is to map.
    pub fn map(&self, task: &Task, file: FileId, offset: u64, length: u64) -> Result<Mapping> {
        self.run(task, file, |call| mmap::find(call, offset, length))
    }

    /// Runs `store` unless `file` has been released, and keeps it from that meanwhile. A killed
    /// program's last doorbell can arrive after its queues have gone, which no real store could.
    pub fn while_open(
        &self,
        file: FileId,
        register: hns_sim_protocol::Register,
        store: impl FnOnce(),
    ) {
        match self.pipes.find(file) {
            Some(Endpoint::Device(open)) if open.windows.reach(register) => store(),
            _ => {}
        }
    }

    /// Waits until [`Self::tend_files`] has something to do.
    pub fn wait_for_files(&self) {
        self.pipes.wait();
    }

    /// Frees what belonged to files that have been closed, and feeds event files that have room.
    pub fn tend_files(&self) {
        self.pipes.tend();
    }

    /// Does what the kernel's own timers are due to do.
    pub fn serve_timers(&self) {
        if let Some(openeuler) = &self.openeuler {
            openeuler.age(&self.machine.card);
        }
    }

    /// Takes the link up or down, and tells every context.
    pub fn set_link(&self, up: bool) {
        self.machine.card.with(|model, _| model.set_link(up));
        if self.link_up.swap(up, Relaxed) != up {
            let files = self.pipes.device_files();
            files
                .iter()
                .filter_map(|file| file.async_events.get())
                .for_each(|events| events.port_changed(up));
        }
    }

    /// How much is open now.
    pub fn usage(&self) -> Usage {
        let files = self.pipes.device_files();
        Usage {
            files: files.len(),
            objects: files.iter().map(|file| file.handles.len()).sum(),
            commands: self.commands.load(Relaxed),
        }
    }
}
