//! The threads that do the kernel's work: one for each connection, and some for timers and files.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use hns_core::Errno;
use hns_device::Bar;
use hns_hw::Layout;
use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_sim_protocol::{FileId, NETLINK_BYTES, Register, Reply, Request, SOCKET};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::makedev;
use nix::unistd::{Pid, geteuid};
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::directory::Directory;
use super::plain_doorbells::PlainDoorbells;
use super::scheduler::Scheduler;
use super::sysfs;
use crate::linux::clock::Clock;
use crate::linux::program::{Programs, status_field};
use crate::linux::task::Task;
use crate::linux::uverbs::{self, Mapping, Uverbs};
use crate::linux::{EBADF, ENOENT, cm, netlink};
use crate::log;
use crate::machine::Machine;
use crate::options::{Capability, Options};
use crate::platform::{Accounting, Card};

const PREFETCH_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_PREFETCH_INTERVAL: Duration = Duration::from_millis(100);
/// One mistake can draw a violation for each request that follows it.
const VIOLATIONS_SHOWN: u64 = 20;

/// One card with its driver and its device node.
pub struct Adapter {
    pub uverbs: Uverbs,
    pub scheduler: Scheduler,
    plain: Option<PlainDoorbells>,
}

impl Adapter {
    fn card(&self) -> &Card {
        &self.uverbs.machine.card
    }

    /// Does what a card and its driver do with no doorbell: retries, deferred requests
    /// and ageing. With `at_once`, deferred requests do not wait for their time.
    fn serve_timers(&self, at_once: bool) {
        // Access to the model brings its clock up to date, which runs its timers.
        self.card().with(|_, _| ());
        self.scheduler.serve(self.card(), at_once);
        self.uverbs.serve_timers();
    }
}

pub struct Server {
    pub adapters: Vec<Adapter>,
    pub manager: cm::Manager,
    pub programs: Programs,
    pub clock: Arc<Clock>,
    /// How often programs have opened a card, rung any doorbell, and rung one for sends.
    pub opens: AtomicU64,
    pub doorbells: AtomicU64,
    pub posts: AtomicU64,
    /// The process of each `hns-sim --attach`, by its connection. Their descendants and ours may become another user.
    pub attached: Mutex<HashMap<RawFd, i32>>,
    directory: PathBuf,
    prefetch: bool,
    violations: AtomicU64,
    /// Held throughout [`Self::settle`]. Otherwise one thread could find nothing to do and return
    /// while another is between a piece of deferred work and the interrupt that it has raised.
    settling: Mutex<()>,
}

impl Server {
    pub fn new(machines: Vec<Machine>, options: &Options, directory: &Directory) -> Result<Self> {
        let attr = machines[0].driver.attr();
        let manager = cm::Manager::new(machines.len(), attr.max_mtu, attr.local_ca_ack_delay)?;
        let clock = Arc::new(Clock::create(directory.path()).context("cannot share the clock")?);
        let adapter = |machine: Machine| {
            Ok(Adapter {
                scheduler: Scheduler::new(&machine.card, options.has(Capability::Deferred, false)),
                plain: options
                    .plain_doorbells
                    .then(PlainDoorbells::new)
                    .transpose()?,
                uverbs: Uverbs::new(machine, options.dialect(), &clock)?,
            })
        };
        Ok(Self {
            adapters: machines
                .into_iter()
                .map(adapter)
                .collect::<io::Result<_>>()?,
            manager,
            clock,
            programs: Programs::new(options.memlock.0),
            opens: AtomicU64::new(0),
            doorbells: AtomicU64::new(0),
            posts: AtomicU64::new(0),
            attached: Mutex::default(),
            directory: directory.path().to_owned(),
            prefetch: options.has(Capability::Prefetch, false),
            violations: AtomicU64::new(0),
            settling: Mutex::default(),
        })
    }

    /// What the driver holds, for all the cards.
    pub fn accounting(&self) -> &Arc<Accounting> {
        &self.adapters[0].uverbs.machine.accounting
    }

    /// Runs `work` on a thread that may call the driver. It ends with the process at the latest.
    fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let server = Arc::clone(self);
        let started = thread::Builder::new().name(name.into()).spawn(move || {
            server.accounting().enter();
            work(&server);
        });
        if let Err(error) = started {
            crate::abandon(format_args!("cannot start a thread: {error}"));
        }
    }

    fn repeat(self: &Arc<Self>, name: &str, work: impl Fn(&Self) + Send + 'static) {
        self.spawn(name, move |server| {
            loop {
                work(server);
            }
        });
    }

    /// Gives each connection to `listener` a thread that runs `serve`.
    pub fn accept(
        self: &Arc<Self>,
        name: &'static str,
        listener: UnixListener,
        serve: fn(&Self, OwnedFd),
    ) {
        self.spawn("accept", move |server| {
            for connection in listener.incoming() {
                match connection {
                    Ok(connection) => {
                        server.spawn(name, move |server| serve(server, connection.into()))
                    }
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => crate::abandon(format_args!("cannot take a connection: {error}")),
                }
            }
        });
    }

    pub fn start(self: &Arc<Self>) -> Result<()> {
        let path = self.directory.join(SOCKET);
        let listener =
            listen(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
        // A daemon may drop root before it connects. `serve` checks who it is.
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666))?;
        self.accept("task", listener.into(), Self::serve);
        self.repeat("manager files", |server| server.manager.await_files());
        self.repeat("manager timers", |server| server.manager.await_timers());
        for index in 0..self.adapters.len() {
            self.repeat("files", move |server| {
                server.adapters[index].uverbs.wait_for_files();
                server.update_files();
            });
            self.repeat("timers", move |server| {
                let card = server.adapters[index].card();
                server.adapters[index].serve_timers(false);
                server.settle();
                card.alarm().wait(|| card.now());
            });
            if self.prefetch {
                self.repeat("prefetch", move |server| {
                    let card = server.adapters[index].card();
                    let took = card.with(|model, bus| {
                        let start = Instant::now();
                        model.prefetch(bus);
                        start.elapsed()
                    });
                    server.settle();
                    // A pass reads every ring. With many QPs it would otherwise have the card to itself.
                    thread::sleep((took * 10).clamp(PREFETCH_INTERVAL, LONGEST_PREFETCH_INTERVAL));
                });
            }
        }
        Ok(())
    }

    /// Returns when nothing more can happen without a call from a program or the passing of time.
    pub fn run_until_idle(&self) {
        for adapter in &self.adapters {
            if self.prefetch {
                adapter.card().with(|model, bus| model.prefetch(bus));
            }
            adapter.serve_timers(true);
        }
        self.update_files();
    }

    /// Moves every clock forward, and serves the timers that this makes due.
    pub fn advance(&self, time: Duration) -> Result<()> {
        self.clock.advance(time)?;
        self.manager.skip(time);
        for adapter in &self.adapters {
            adapter.card().skip(time);
        }
        self.run_until_idle();
        Ok(())
    }

    /// Lets the driver catch up with the cards, and reports what the model objects to.
    pub fn settle(&self) {
        let _settling = self.settling.lock();
        for machine in self.adapters.iter().map(|adapter| &adapter.uverbs.machine) {
            machine.settle();
            for violation in machine.card.take_violations() {
                if self.violations.fetch_add(1, Relaxed) < VIOLATIONS_SHOWN {
                    log::say(format_args!("the model complains: {violation}"));
                }
            }
        }
    }

    pub fn update_files(&self) {
        self.adapters
            .iter()
            .for_each(|adapter| adapter.uverbs.update_files());
        self.manager.update_files();
        self.settle();
    }

    /// Frees what the last programs left, and returns how often the model has complained.
    pub fn finish(&self) -> u64 {
        self.update_files();
        self.violations.load(Relaxed)
    }

    pub fn set_link(&self, card: u8, up: bool) -> io::Result<()> {
        sysfs::show_link(&self.directory, card, up)?;
        self.manager.set_link(card, up);
        self.adapters[usize::from(card)].uverbs.set_link(up);
        Ok(())
    }

    pub fn ring_plain_doorbells(&self) -> Result<()> {
        self.adapters.iter().try_for_each(|adapter| {
            let plain = adapter.plain.as_ref();
            let plain = plain.context("doorbells ring by themselves without --plain-doorbells")?;
            Ok(plain.ring(|register, data| self.store(adapter, register, data))?)
        })
    }

    fn devices(&self) -> Vec<netlink::Device> {
        let device = |(adapter, card): (&Adapter, u8)| netlink::Device {
            card,
            index: self.manager.device_index(card),
            firmware: sysfs::firmware(&adapter.uverbs.machine),
            is_up: adapter.uverbs.is_link_up(),
        };
        self.adapters.iter().zip(0..).map(device).collect()
    }

    fn store(&self, adapter: &Adapter, register: Register, data: &[u8]) {
        self.doorbells.fetch_add(1, Relaxed);
        let is_send = || Doorbell::from_bytes(data).get(Doorbell::CMD) == DoorbellKind::SQ.bits();
        self.posts.fetch_add(
            (matches!(register, Register::DirectWqe(_)) || is_send()).into(),
            Relaxed,
        );
        let card = adapter.card();
        adapter.scheduler.note_call(card);
        match register {
            Register::Doorbell(offset) => card.store(Bar::Registers, offset, data),
            Register::DirectWqe(offset) => card.store(Bar::DirectWqe, offset, data),
        }
        adapter.scheduler.note_return(card);
    }

    fn serve(&self, connection: OwnedFd) {
        let Ok(peer) = socket::getsockopt(&connection, PeerCredentials) else {
            return;
        };
        let is_runner = |pid| {
            pid == Pid::this().as_raw() || self.attached.lock().values().any(|&other| other == pid)
        };
        if peer.uid() != geteuid().as_raw() && !ancestors(peer.pid()).any(is_runner) {
            return;
        }
        let task = Task::new(self.programs.connect(Pid::from_raw(peer.pid())), connection);
        while let Some(request) = task.receive() {
            let answer = self.answer(&task, request);
            // So a program finds the events that its call caused as soon as the call returns.
            self.settle();
            match answer {
                Ok((reply, memory)) => task.send(reply, memory.as_ref().map(AsFd::as_fd)),
                Err(Errno(number)) => task.send(Reply::Done(-i64::from(number)), None),
            }
        }
    }

    /// The card that `file` was opened on.
    fn adapter_of(&self, file: FileId) -> hns_core::Result<&Adapter> {
        self.adapters
            .iter()
            .find(|adapter| adapter.uverbs.has(file))
            .ok_or(EBADF)
    }

    fn answer(&self, task: &Task, request: Request) -> hns_core::Result<(Reply, Option<File>)> {
        let mut value = 0;
        match request {
            Request::Open {
                node,
                verbose,
                credentials,
            } => {
                let adapter = self.adapters.get(usize::from(node)).ok_or(ENOENT)?;
                value = adapter.uverbs.open(task, verbose, credentials)?.into();
                self.opens.fetch_add(1, Relaxed);
            }
            Request::OpenManager { credentials } => {
                value = self.manager.open(task, credentials)?.into()
            }
            Request::Netlink {
                address,
                length,
                port_id,
                answer,
            } => {
                let request = task.read(address, NETLINK_BYTES.min(length as usize))?;
                let messages = netlink::answer(&request, port_id, &self.devices());
                task.write(answer, &messages)?;
                value = messages.len() as i64;
            }
            Request::Identify { file } => {
                let card = self
                    .adapter_of(file)
                    .map(|adapter| adapter.card().position());
                let (major, minor) = card.map_or(cm::DEVICE_NUMBER, uverbs::device_number);
                value = makedev(major, minor) as i64;
            }
            Request::Closed => self.update_files(),
            Request::Write {
                file,
                address,
                length,
                credentials,
            } => {
                match self.adapter_of(file) {
                    Ok(adapter) => {
                        adapter
                            .uverbs
                            .write(task, file, address, length, credentials)?
                    }
                    Err(_) => self
                        .manager
                        .write(task, file, address, length, credentials)?,
                }
                value = length as i64;
            }
            Request::Ioctl { file, address } => {
                self.adapter_of(file)?.uverbs.ioctl(task, file, address)?
            }
            Request::Map {
                file,
                offset,
                length,
            } => {
                let adapter = self.adapter_of(file)?;
                let memory = match (
                    adapter.uverbs.map(task, file, offset, length)?,
                    &adapter.plain,
                ) {
                    (Mapping::Device(register), None) => return Ok((Reply::Trap(register), None)),
                    (Mapping::Device(register), Some(plain)) => {
                        plain.memory(register).map_err(|_| Errno::ENOMEM)?
                    }
                    (Mapping::Memory(memory), _) => memory,
                };
                return Ok((Reply::Memory, Some(memory)));
            }
            Request::Mapped { file, address } => self
                .adapter_of(file)?
                .uverbs
                .note_mapping(task, file, address)?,
            Request::Store {
                file,
                register,
                count,
                words,
            } => {
                // A killed program's last doorbell can arrive after its file has gone.
                if let Ok(adapter) = self.adapter_of(file) {
                    let data = words[..count as usize].as_bytes();
                    adapter
                        .uverbs
                        .while_open(file, register, || self.store(adapter, register, data));
                }
            }
            Request::Answer(_) => return Err(Errno::EINVAL),
        }
        Ok((Reply::Done(value), None))
    }
}

/// A process, its parent, and so on.
fn ancestors(pid: i32) -> impl Iterator<Item = i32> {
    std::iter::successors(Some(pid), |pid| {
        status_field(format!("/proc/{pid}").as_ref(), "PPid")?
            .parse()
            .ok()
    })
}

fn listen(path: &Path) -> nix::Result<OwnedFd> {
    let listener = socket::socket(
        AddressFamily::Unix,
        SockType::SeqPacket,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
    socket::listen(&listener, Backlog::MAXCONN).map(|()| listener)
}
