//! The programs that use the cards: their memory, and how long it lasts.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once, Weak};

use nix::libc;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::platform::{Extent, Gone, Process, UserMemory};

/// The most extents that one system call takes.
const EXTENTS_PER_CALL: usize = libc::UIO_MAXIOV as usize;

/// A thread of `pid` that still has its memory. The first has none after `pthread_exit`.
fn live_thread(pid: Pid) -> Option<Pid> {
    let lives = |thread: &Pid| fs::read_link(format!("/proc/{pid}/task/{thread}/exe")).is_ok();
    Some(pid).filter(lives).or_else(|| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?;
        let ids = threads.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        ids.map(Pid::from_raw).find(lives)
    })
}

fn proc_directory(pid: Pid) -> PathBuf {
    format!("/proc/{pid}/task/{}", live_thread(pid).unwrap_or(pid)).into()
}

/// A field of `status` in a process's `directory` of `/proc`.
pub fn status_field(directory: &Path, name: &str) -> Option<String> {
    let status = fs::read(directory.join("status")).ok()?;
    let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix(":\t")?.to_owned());
    String::from_utf8_lossy(&status).lines().find_map(value)
}

/// Another process's memory.
struct Remote {
    pid: Pid,
    /// Connections close with their address space, so while there is one the id means this memory.
    connections: AtomicUsize,
    /// A program may close them all and go on. Its `/proc/PID/mem` reads as empty once the memory has gone.
    mem_file: Option<File>,
}

impl Remote {
    fn has_memory(&self) -> Option<bool> {
        let file = self.mem_file.as_ref()?;
        Some(!matches!(file.read_at(&mut [0], 0), Ok(0)))
    }

    /// Calls `transfer` with each piece of the list, and the part of the buffer that goes with it.
    fn in_pieces(
        &self,
        extents: &[Extent],
        mut transfer: impl FnMut(Pid, &[RemoteIoVec], Range<usize>) -> nix::Result<usize>,
    ) -> Result<(), Gone> {
        let mut done = 0;
        for piece in extents.chunks(EXTENTS_PER_CALL) {
            if self.connections.load(Relaxed) == 0 && self.has_memory() != Some(true) {
                return Err(Gone);
            }
            let remote = |extent: &Extent| RemoteIoVec {
                base: extent.address as usize,
                len: extent.len,
            };
            let remote: Vec<_> = piece.iter().map(remote).collect();
            let len: usize = piece.iter().map(|extent| extent.len).sum();
            let mut thread = self.pid;
            loop {
                match transfer(thread, &remote, done..done + len) {
                    Ok(transferred) if transferred == len => break done += len,
                    Err(nix::Error::ESRCH) => {
                        thread = live_thread(self.pid)
                            .filter(|&other| other != thread)
                            .ok_or(Gone)?;
                    }
                    Err(error @ (nix::Error::EPERM | nix::Error::ENOSYS)) => {
                        return Err(self.refused(error));
                    }
                    _ => return Err(Gone),
                }
            }
        }
        Ok(())
    }

    fn refused(&self, error: nix::Error) -> Gone {
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            crate::log::say(format_args!(
                "cannot reach the memory of process {} ({}): process_vm_readv must be \
                 allowed by seccomp, and kernel.yama.ptrace_scope be 0 or 1. A process that is another user's, or not dumpable, needs CAP_SYS_PTRACE",
                self.pid,
                error.desc()
            ));
        });
        Gone
    }
}

impl UserMemory for Remote {
    fn read(&self, extents: &[Extent], buffer: &mut [u8]) -> Result<(), Gone> {
        self.in_pieces(extents, |thread, remote, part| {
            process_vm_readv(thread, &mut [IoSliceMut::new(&mut buffer[part])], remote)
        })
    }

    fn write(&self, extents: &[Extent], data: &[u8]) -> Result<(), Gone> {
        self.in_pieces(extents, |thread, remote, part| {
            process_vm_writev(thread, &[IoSlice::new(&data[part])], remote)
        })
    }
}

/// One connection's hold on a process.
pub struct Program {
    memory: Arc<Remote>,
    pub process: Arc<Process>,
}

impl Program {
    fn new(memory: Arc<Remote>, process: Arc<Process>) -> Self {
        memory.connections.fetch_add(1, Relaxed);
        Self { memory, process }
    }

    /// Its directory in `/proc`.
    pub fn directory(&self) -> PathBuf {
        proc_directory(self.memory.pid)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.memory.connections.fetch_sub(1, Relaxed);
    }
}

type Known = HashMap<Pid, (Weak<Remote>, Weak<Process>)>;

/// Every process that has a connection, or memory that the driver has pinned.
pub struct Programs {
    known: Mutex<Known>,
    memlock: Option<u64>,
}

fn find(known: &Known, pid: Pid) -> Option<Program> {
    let (memory, process) = known.get(&pid)?;
    let (memory, process) = (memory.upgrade()?, process.upgrade()?);
    // Otherwise it has started another program, or the id is another process's.
    let same = memory
        .has_memory()
        .unwrap_or(memory.connections.load(Relaxed) > 0);
    same.then(|| Program::new(memory, process))
}

impl Programs {
    /// Each may pin `memlock` bytes, or any amount.
    pub fn new(memlock: Option<u64>) -> Self {
        Self {
            known: Mutex::default(),
            memlock,
        }
    }

    pub fn running(&self, pid: Pid) -> Option<Program> {
        find(&self.known.lock(), pid)
    }

    pub fn connect(&self, pid: Pid) -> Program {
        let mut known = self.known.lock();
        find(&known, pid).unwrap_or_else(|| {
            let memory = Arc::new(Remote {
                pid,
                connections: AtomicUsize::new(0),
                mem_file: File::open(proc_directory(pid).join("mem")).ok(),
            });
            let process = Process::new(Arc::clone(&memory) as _, self.memlock);
            known.retain(|_, (_, process)| process.strong_count() > 0);
            known.insert(pid, (Arc::downgrade(&memory), Arc::downgrade(&process)));
            Program::new(memory, process)
        })
    }
}
