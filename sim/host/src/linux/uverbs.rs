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
mod verbs;
mod write;

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use hns_core::{Errno, ResetPage, Result};
use hns_kernel_abi::hns::ResetState;
use hns_kernel_abi::registry::ANY_MARKER;
use hns_sim_protocol::FileId;
use nix::libc;
use nix::poll::PollTimeout;
use parking_lot::{Mutex, RwLock};

use crate::linux::clock::Clock;
use crate::linux::pipes::{Change, Pipes};
use crate::linux::task::{Opener, Task};
use crate::linux::{EBADF, ENOENT, ENOSPC, ensure};
use crate::log::VerboseGuard;
use crate::machine::Machine;
use crate::platform::Native;
use call::Call;
use events::{EventFile, Listeners};
use handles::Handles;
pub use mmap::Mapping;
pub use verbs::device::port_capabilities;

const ENOTTY: Errno = Errno(libc::ENOTTY);
const ENODATA: Errno = Errno(libc::ENODATA);
const EPROTONOSUPPORT: Errno = Errno(libc::EPROTONOSUPPORT);

/// How often to look whether a closed file is still mapped.
const LINGER_MILLISECONDS: u8 = 100;

/// The major and minor numbers of a card's node, as under Linux.
pub fn device_number(card: u8) -> (u64, u64) {
    (231, 192 + u64::from(card))
}

/// What a pipe stands for.
#[derive(Clone)]
enum Endpoint {
    Device(Arc<File>),
    Events(Arc<EventFile>),
}

/// Which kernel to be.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    /// It has the ioctl form. Without that, libibverbs writes every command, and there is no DCA.
    pub ioctl: bool,
    /// It offers direct WQE even to a provider that overruns the window.
    pub windows_for_all: bool,
    /// It has the model hold even C libhns to the rules that C libhns breaks.
    pub strict_for_all: bool,
    /// It knows that the extended SGE ring can be sized for inline data.
    pub ext_sge: bool,
    /// It offers memory windows.
    pub memory_windows: bool,
    /// It offers the reset page.
    pub reset_page: bool,
    /// It numbers the attributes of DCA's REG as early openEuler 22.03 did.
    pub early_dca_ids: bool,
    /// Its DCA behaves as openEuler's does.
    pub openeuler_dca: bool,
}

/// The verbs interface of one device.
pub struct Uverbs {
    pipes: Pipes<Endpoint>,
    /// The files that have no descriptor left, but are still mapped.
    lingering: Mutex<Vec<Arc<File>>>,
    listeners: Arc<Listeners>,
    domains: verbs::SharedDomains,
    openeuler: Option<verbs::openeuler::OpenEulerDca>,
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
    /// Under Linux a reset brings a new device, with a new page. Here the driver outlives
    /// [`Uverbs::end_contexts`], so each context has a page of its own.
    reset_page: OnceLock<ResetPage<Native>>,
    /// Where asynchronous events go unless an object names another file.
    async_events: OnceLock<Arc<EventFile>>,
    windows: Arc<mmap::Windows>,
    opener: Opener,
    /// Whether C libhns drives it, once a QP has been asked for.
    has_c_provider: OnceLock<bool>,
    mappings: mmap::Mappings,
    /// False after the fatal event. It is held for reading during each command and doorbell.
    alive: RwLock<bool>,
    _interest: Option<VerboseGuard>,
}

impl File {
    /// A process may have both providers loaded, but ours marks it only once it has a device.
    fn has_c_provider(&self, task: &Task) -> bool {
        *self.has_c_provider.get_or_init(|| {
            let maps = std::fs::read(task.directory().join("maps")).unwrap_or_default();
            let maps = String::from_utf8_lossy(&maps);
            let has_libhns = maps.contains("/libhns.so") || maps.contains("/libhns-rdmav");
            has_libhns && !maps.contains(&format!("/memfd:{ANY_MARKER}"))
        })
    }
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
    pub fn new(machine: Machine, dialect: Dialect, clock: &Arc<Clock>) -> io::Result<Self> {
        let listeners = Arc::new(Listeners::default());
        let sink = Arc::clone(&listeners);
        machine
            .driver
            .platform()
            .deliver_to(Box::new(move |cookie, event| sink.deliver(cookie, event)));
        Ok(Self {
            pipes: Pipes::new()?,
            lingering: Mutex::default(),
            listeners,
            domains: verbs::SharedDomains::default(),
            openeuler: dialect
                .openeuler_dca
                .then(|| verbs::openeuler::OpenEulerDca::new(Arc::clone(clock))),
            link_up: AtomicBool::new(true),
            commands: AtomicU64::new(0),
            dialect,
            machine,
        })
    }

    /// Opens the device for `task`, which may want reasons. Returns its new descriptor.
    pub fn open(&self, task: &Task, verbose: bool, credentials: u32) -> Result<RawFd> {
        let (descriptor, _) = self.pipes.open(task, Endpoint::Device, |id, _| {
            Arc::new(File {
                id,
                handles: Handles::default(),
                context: OnceLock::new(),
                reset_page: OnceLock::new(),
                async_events: OnceLock::new(),
                windows: Arc::default(),
                opener: Opener::new(task, credentials),
                has_c_provider: OnceLock::new(),
                mappings: mmap::Mappings::default(),
                alive: RwLock::new(true),
                _interest: verbose.then(VerboseGuard::take),
            })
        })?;
        Ok(descriptor)
    }

    fn device_files(&self) -> Vec<Arc<File>> {
        let device_file = |(_, endpoint)| match endpoint {
            Endpoint::Device(file) => Some(file),
            Endpoint::Events(_) => None,
        };
        let mut files: Vec<_> = self
            .pipes
            .all()
            .into_iter()
            .filter_map(device_file)
            .collect();
        files.extend_from_slice(&self.lingering.lock());
        files
    }

    fn file(&self, id: FileId) -> Result<Arc<File>> {
        match self.pipes.find(id) {
            Some(Endpoint::Device(file)) => Ok(file),
            _ => self
                .lingering
                .lock()
                .iter()
                .find(|file| file.id == id)
                .cloned()
                .ok_or(EBADF),
        }
    }

    /// Whether `id` is a file of this device.
    pub fn has(&self, id: FileId) -> bool {
        self.file(id).is_ok()
    }

    /// The device's open files.
    pub fn files(&self) -> impl Iterator<Item = FileId> {
        self.device_files().into_iter().map(|file| file.id)
    }

    fn run<T>(
        &self,
        task: &Task,
        id: FileId,
        verb: impl FnOnce(&mut Call) -> Result<T>,
    ) -> Result<T> {
        self.commands.fetch_add(1, Relaxed);
        let file = self.file(id)?;
        let alive = file.alive.read_recursive();
        ensure(*alive, Errno::EIO)?;
        Call::run(self, &file, task, verb)
    }

    /// Serves a `write` of `length` bytes at `address`.
    pub fn write(
        &self,
        task: &Task,
        file: FileId,
        address: u64,
        length: u64,
        credentials: u32,
    ) -> Result {
        self.file(file)?.opener.check(task, credentials)?;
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
        if let Ok(file) = self.file(file) {
            let alive = file.alive.read_recursive();
            if *alive && file.windows.reach(register) {
                store();
            }
        }
    }

    /// Keeps `file` from being released while `task` has the page at `address`.
    pub fn note_mapping(&self, task: &Task, file: FileId, address: u64) -> Result {
        self.file(file)?.mappings.add(task, address)
    }

    /// Waits until [`Self::update_files`] may have something to do.
    pub fn wait_for_files(&self) {
        let lingers = !self.lingering.lock().is_empty();
        // Another thread may add a file to `lingering` while this one waits.
        let timeout = if lingers {
            LINGER_MILLISECONDS.into()
        } else {
            PollTimeout::from(1000_u16)
        };
        self.pipes.wait(timeout);
    }

    /// Frees what belonged to files that have been closed, and feeds event files that have room.
    pub fn update_files(&self) {
        let changed = |_, endpoint, change| match (endpoint, change) {
            (Endpoint::Events(file), Change::Read) => file.flush(),
            (Endpoint::Device(file), Change::Closed) => self.lingering.lock().push(file),
            _ => {}
        };
        self.pipes.handle_changes(changed, || {
            // The files are released when this is dropped, with the list unlocked.
            let files = self.lingering.lock().clone();
            for file in files.iter().filter(|file| !file.mappings.any_is_left()) {
                self.lingering.lock().retain(|other| other.id != file.id);
                self.openeuler
                    .iter()
                    .for_each(|driver| driver.forget(file.id));
            }
        });
    }

    /// Tells every context that a reset is about to begin.
    pub fn announce_reset(&self) {
        for file in self.device_files() {
            let _no_commands = self.openeuler.as_ref().map(|_| file.alive.write());
            self.announce_reset_to(&file);
        }
    }

    /// On openEuler's driver, the caller keeps the file's commands out meanwhile.
    fn announce_reset_to(&self, file: &File) {
        if let Some(page) = file.reset_page.get() {
            page.set(match self.dialect.openeuler_dca {
                true => ResetState::REVOKED,
                false => ResetState::STOPPED,
            });
        }
        if let (Some(openeuler), Some(context)) = (&self.openeuler, file.context.get()) {
            openeuler.revoke_status(context);
        }
    }

    /// Does to every context what the device's removal or reset does. New ones work.
    pub fn end_contexts(&self) {
        for file in self.device_files() {
            let mut alive = file.alive.write();
            if std::mem::take(&mut *alive) {
                self.announce_reset_to(&file);
                file.handles.clear();
                if let Some(context) = file.context.get() {
                    context.dca_remove_all_chunks();
                }
                file.async_events
                    .get()
                    .inspect(|events| events.device_failed());
            }
        }
        for (id, endpoint) in self.pipes.all() {
            if matches!(endpoint, Endpoint::Events(file) if file.is_completion_channel()) {
                self.pipes.remove(id);
            }
        }
    }

    /// Does what the kernel's own timers are due to do.
    pub fn serve_timers(&self) {
        if let Some(openeuler) = &self.openeuler {
            openeuler.age(&self.machine.card);
        }
    }

    /// Whether the port's link is up.
    pub fn is_link_up(&self) -> bool {
        self.link_up.load(Relaxed)
    }

    /// Takes the link up or down, and tells every context.
    pub fn set_link(&self, up: bool) {
        self.machine.card.with(|model, _| model.set_link(up));
        if self.link_up.swap(up, Relaxed) != up {
            let files = self.device_files();
            files
                .iter()
                .filter_map(|file| file.async_events.get())
                .for_each(|events| events.port_changed(up));
        }
    }

    /// How much is open now.
    pub fn usage(&self) -> Usage {
        let files = self.device_files();
        Usage {
            files: files.len(),
            objects: files.iter().map(|file| file.handles.len()).sum(),
            commands: self.commands.load(Relaxed),
        }
    }
}
