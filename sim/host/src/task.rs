//! A thread of a program, seen from its connection: what `current` is to the kernel.

use std::fs;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};

use hns_core::{Errno, Result};
use hns_sim_protocol::{EMPTY_PACKET, FileId, Reply, Request};
use nix::libc;
use nix::sys::socket::{ControlMessage, MsgFlags, recv, sendmsg};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use crate::platform::{Caller, Extent, Gone, Process, UserMemory};

const EBADF: Errno = Errno(libc::EBADF);
/// The most extents that one system call takes.
const EXTENTS_PER_CALL: usize = libc::UIO_MAXIOV as usize;

/// Another process's memory.
struct Remote {
    pid: Pid,
    /// The id may be another process's by now, or another program's.
    ended: AtomicBool,
}

impl Remote {
    /// Calls `transfer` with each piece of the list, and the part of the buffer that goes with it.
    fn in_pieces(
        &self,
        extents: &[Extent],
        mut transfer: impl FnMut(&[RemoteIoVec], std::ops::Range<usize>) -> nix::Result<usize>,
    ) -> Result<(), Gone> {
        let mut done = 0;
        for piece in extents.chunks(EXTENTS_PER_CALL) {
            if self.ended.load(Relaxed) {
                return Err(Gone);
            }
            let remote = |extent: &Extent| RemoteIoVec {
                base: extent.address as usize,
                len: extent.len,
            };
            let len: usize = piece.iter().map(|extent| extent.len).sum();
            match transfer(
                &piece.iter().map(remote).collect::<Vec<_>>(),
                done..done + len,
            ) {
                Ok(transferred) if transferred == len => done += len,
                Err(error @ (nix::Error::EPERM | nix::Error::ENOSYS)) => {
                    return Err(self.refused(error));
                }
                _ => return Err(Gone),
            }
        }
        Ok(())
    }

    fn refused(&self, error: nix::Error) -> Gone {
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            eprintln!(
                "hns-sim: cannot reach the memory of process {} ({}): process_vm_readv must be \
                 allowed by seccomp, and kernel.yama.ptrace_scope be 0 or 1",
                self.pid,
                error.desc()
            );
        });
        Gone
    }
}

impl UserMemory for Remote {
    fn read(&self, extents: &[Extent], buffer: &mut [u8]) -> Result<(), Gone> {
        self.in_pieces(extents, |remote, part| {
            process_vm_readv(self.pid, &mut [IoSliceMut::new(&mut buffer[part])], remote)
        })
    }

    fn write(&self, extents: &[Extent], data: &[u8]) -> Result<(), Gone> {
        self.in_pieces(extents, |remote, part| {
            process_vm_writev(self.pid, &[IoSlice::new(&data[part])], remote)
        })
    }
}

/// A process that has connections to us. It has exited, or started another program, when the last of
/// them closes, and then no DMA goes to its id any more.
pub struct Program {
    memory: Arc<Remote>,
    process: Arc<Process>,
}

impl Program {
    pub fn new(pid: Pid, memlock: Option<u64>) -> Self {
        let memory = Arc::new(Remote {
            pid,
            ended: AtomicBool::new(false),
        });
        Self {
            process: Process::new(Arc::clone(&memory) as _, memlock),
            memory,
        }
    }

    pub fn limit_locked_memory(&self, bytes: u64) {
        self.process.limit(bytes);
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.memory.ended.store(true, Relaxed);
    }
}

/// The other end of one connection.
pub struct Task {
    program: Arc<Program>,
    socket: OwnedFd,
}

impl Task {
    pub fn new(program: Arc<Program>, socket: OwnedFd) -> Self {
        Self { program, socket }
    }

    /// The next request, until the connection ends.
    pub fn receive(&self) -> Option<Request> {
        let mut packet = EMPTY_PACKET;
        while recv(self.socket.as_raw_fd(), &mut packet, MsgFlags::empty())
            == Err(nix::Error::EINTR)
        {}
        Request::decode(&packet)
    }

    /// Sends `reply`. A failure shows at the next [`Self::receive`], once the connection is shut.
    pub fn send(&self, reply: Reply, descriptor: Option<BorrowedFd>) {
        let descriptors = descriptor.map(|descriptor| [descriptor.as_raw_fd()]);
        let rights = descriptors
            .as_ref()
            .map(|descriptors| ControlMessage::ScmRights(descriptors));
        let (socket, packet) = (self.socket.as_raw_fd(), reply.encode());
        if sendmsg::<()>(
            socket,
            &[IoSlice::new(&packet)],
            rights.as_slice(),
            MsgFlags::MSG_NOSIGNAL,
            None,
        )
        .is_err()
        {
            _ = nix::sys::socket::shutdown(socket, nix::sys::socket::Shutdown::Both);
        }
    }

    fn ask(&self, question: Reply, descriptor: Option<BorrowedFd>) -> Result<i64> {
        self.send(question, descriptor);
        match self.receive() {
            Some(Request::Answer(value @ 0..)) => Ok(value),
            Some(Request::Answer(error)) => Err(Errno(error.wrapping_neg() as i32)),
            _ => Err(Errno::EIO),
        }
    }

    /// Gives the program a copy of `descriptor`, and returns its number there.
    pub fn install(&self, descriptor: BorrowedFd) -> Result<RawFd> {
        self.ask(Reply::Install, Some(descriptor))
            .map(|number| number as RawFd)
    }

    fn path_of(&self, descriptor: RawFd) -> String {
        format!("/proc/{}/fd/{descriptor}", self.program.memory.pid)
    }

    /// The file behind one of the program's descriptors.
    pub fn file_id(&self, descriptor: RawFd) -> Result<FileId> {
        fs::metadata(self.path_of(descriptor))
            .map(|status| FileId(status.ino()))
            .map_err(|_| EBADF)
    }

    /// Keeps hold of the file behind one of the program's descriptors, without opening it.
    pub fn hold(&self, descriptor: RawFd) -> Result<fs::File> {
        fs::File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(self.path_of(descriptor))
            .map_err(|_| EBADF)
    }

    /// Copies from the program.
    pub fn read(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        if len > 0 {
            self.program
                .memory
                .read(&[Extent { address, len }], &mut bytes)
                .map_err(|_| Errno::EFAULT)?;
        }
        Ok(bytes)
    }

    /// Copies to the program.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result {
        match bytes.len() {
            0 => Ok(()),
            len => self
                .program
                .memory
                .write(&[Extent { address, len }], bytes)
                .map_err(|_| Errno::EFAULT),
        }
    }
}

impl Caller for Task {
    fn process(&self) -> &Arc<Process> {
        &self.program.process
    }

    fn populate(&self, pages: Extent, writable: bool) -> Result {
        self.ask(
            Reply::Populate {
                address: pages.address,
                length: pages.len as u64,
                writable,
            },
            None,
        )
        .map(drop)
    }
}
