//! The threads that stand for the kernel: one for each connection, one for timers, one for files.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use hns_core::Errno;
use hns_device::{Bar, Config};
use hns_hw::Layout;
use hns_hw::doorbell::Doorbell;
use hns_hw::registers::DOORBELL;
use hns_hw::wqe::SEND_WQE_BYTES;
use hns_sim_protocol::{Register, Reply, Request, SOCKET};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::unistd::Pid;
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use crate::options::{Capability, Options};
use crate::task::{Program, Task};
use crate::uverbs::{Mapping, Uverbs};

const PREFETCH_INTERVAL: Duration = Duration::from_millis(1);
/// One mistake can draw a complaint for each request that follows it.
const COMPLAINTS_SHOWN: u64 = 20;

pub struct Server {
    pub uverbs: Uverbs,
    pub doorbells: AtomicU64,
    /// With `--plain-doorbells`, the memory that stands for the doorbell page.
    plain_page: Option<File>,
    /// Likewise for each direct-WQE window, by its place in the BAR.
    plain_windows: Mutex<HashMap<u64, File>>,
    prefetch: bool,
    memlock: Option<u64>,
    programs: Mutex<HashMap<Pid, Weak<Program>>>,
    complaints: AtomicU64,
}

/// Memory as large as the largest mapping of the device.
fn plain_memory() -> io::Result<File> {
    let memory = File::from(memfd_create(c"hns-sim-doorbell", MFdFlags::MFD_CLOEXEC)?);
    memory
        .set_len(Config::DIRECT_WQE_PAGE_SIZE)
        .map(|()| memory)
}

impl Server {
    pub fn new(uverbs: Uverbs, options: &Options) -> Result<Self> {
        Ok(Self {
            uverbs,
            doorbells: AtomicU64::new(0),
            plain_page: options.plain_doorbells.then(plain_memory).transpose()?,
            plain_windows: Mutex::default(),
            prefetch: options.has(Capability::Prefetch, false),
            memlock: options.memlock.0,
            programs: Mutex::default(),
            complaints: AtomicU64::new(0),
        })
    }

    /// Runs `work` on a thread that may call the driver. It ends with the process at the latest.
    pub fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let server = Arc::clone(self);
        let started = thread::Builder::new().name(name.into()).spawn(move || {
            server.uverbs.machine.ledger.enter();
            work(&server);
        });
        if let Err(error) = started {
            crate::abandon(format_args!("cannot start a thread: {error}"));
        }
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

    pub fn start(self: &Arc<Self>, directory: &Path) -> Result<()> {
        let path = directory.join(SOCKET);
        let listener =
            listen(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
        self.accept("task", listener.into(), Self::serve);
        self.spawn("files", |server| {
            loop {
                server.uverbs.wait_for_files();
                server.tend_files();
            }
        });
        self.spawn("timers", |server| {
            let card = &server.uverbs.machine.card;
            loop {
                card.with(|model, bus| server.prefetch.then(|| model.prefetch(bus)));
                server.uverbs.serve_timers();
                server.settle();
                if server.prefetch {
                    card.alarm().set(card.now() + PREFETCH_INTERVAL);
                }
                card.alarm().wait(|| card.now());
            }
        });
        Ok(())
    }

    /// Lets the driver catch up with the card, and reports what the model objects to.
    pub fn settle(&self) {
        self.uverbs.machine.settle();
        for complaint in self.uverbs.machine.card.take_complaints() {
            if self.complaints.fetch_add(1, Relaxed) < COMPLAINTS_SHOWN {
                eprintln!("hns-sim: the model complains: {complaint}");
            }
        }
    }

    pub fn running_program(&self, pid: Pid) -> Option<Arc<Program>> {
        self.programs.lock().get(&pid)?.upgrade()
    }

    pub fn tend_files(&self) {
        self.uverbs.tend_files();
        self.settle();
    }

    /// Frees what the last programs left, and returns how often the model has complained.
    pub fn finish(&self) -> u64 {
        self.tend_files();
        self.complaints.load(Relaxed)
    }

    /// Hands the model what was stored last in the plain page, and in each plain window.
    pub fn ring_plain_doorbells(&self) -> Result<()> {
        let page = self
            .plain_page
            .as_ref()
            .context("doorbells ring by themselves without --plain-doorbells")?;
        self.hand_over(page, DOORBELL, Register::Doorbell(DOORBELL))?;
        for (&offset, window) in &*self.plain_windows.lock() {
            self.hand_over(window, 0, Register::DirectWqe(offset))?;
        }
        Ok(())
    }

    /// Moves any doorbell or direct WQE from `offset` in `memory` to `register`.
    fn hand_over(&self, memory: &File, offset: u64, register: Register) -> io::Result<()> {
        let mut bytes = [0; SEND_WQE_BYTES];
        memory.read_exact_at(&mut bytes, offset)?;
        let stored = match Doorbell::from_bytes(&bytes) {
            Doorbell::ZERO => return Ok(()),
            doorbell if doorbell.is_set(Doorbell::FLAG) => &bytes[..],
            _ => &bytes[..Doorbell::BYTES],
        };
        self.store(register, stored);
        memory.write_all_at(&[0; Doorbell::BYTES], offset)
    }

    fn store(&self, register: Register, data: &[u8]) {
        self.doorbells.fetch_add(1, Relaxed);
        match register {
            Register::Doorbell(offset) => {
                self.uverbs.machine.card.store(Bar::Registers, offset, data)
            }
            Register::DirectWqe(offset) => {
                self.uverbs.machine.card.store(Bar::DirectWqe, offset, data)
            }
        }
    }

    fn program(&self, pid: Pid) -> Arc<Program> {
        let mut programs = self.programs.lock();
        programs
            .get(&pid)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let program = Arc::new(Program::new(pid, self.memlock));
                programs.retain(|_, program| program.strong_count() > 0);
                programs.insert(pid, Arc::downgrade(&program));
                program
            })
    }

    fn serve(&self, connection: OwnedFd) {
        let Ok(peer) = socket::getsockopt(&connection, PeerCredentials) else {
            return;
        };
        let task = Task::new(self.program(Pid::from_raw(peer.pid())), connection);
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

    fn answer(&self, task: &Task, request: Request) -> hns_core::Result<(Reply, Option<File>)> {
        let mut value = 0;
        match request {
            Request::Open => value = self.uverbs.open(task)?.into(),
            Request::Closed => self.uverbs.tend_files(),
            Request::Write {
                file,
                address,
                length,
            } => {
                self.uverbs.write(task, file, address, length)?;
                value = length as i64;
            }
            Request::Ioctl { file, address } => self.uverbs.ioctl(task, file, address)?,
            Request::Map {
                file,
                offset,
                length,
            } => {
                return self
                    .map(self.uverbs.map(task, file, offset, length)?)
                    .map_err(|_| Errno::ENOMEM);
            }
            Request::Store {
                file,
                register,
                count,
                words,
            } => {
                let data = words[..count as usize].as_bytes();
                self.uverbs
                    .while_open(file, register, || self.store(register, data));
            }
            Request::Answer(_) => return Err(Errno::EINVAL),
        }
        Ok((Reply::Done(value), None))
    }

    fn map(&self, mapping: Mapping) -> io::Result<(Reply, Option<File>)> {
        let memory = match (mapping, &self.plain_page) {
            (Mapping::Device(register), None) => return Ok((Reply::Trap(register), None)),
            (Mapping::Device(Register::Doorbell(_)), Some(page)) => page.try_clone()?,
            (Mapping::Device(Register::DirectWqe(offset)), Some(_)) => {
                let window = plain_memory()?;
                self.plain_windows
                    .lock()
                    .insert(offset, window.try_clone()?);
                window
            }
            (Mapping::Memory(memory), _) => memory,
        };
        Ok((Reply::Memory, Some(memory)))
    }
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
