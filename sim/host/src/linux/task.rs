//! A thread of a program, seen from its connection: what `current` is to the kernel.

use std::fs;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use hns_core::{Errno, Result};
use hns_sim_protocol::{EMPTY_PACKET, FileId, Reply, Request};
use nix::libc;
use nix::sys::socket::{ControlMessage, MsgFlags, recv, sendmsg};

use crate::linux::program::Program;
use crate::linux::{EBADF, ensure};
use crate::log;
use crate::platform::{Caller, Extent, Process};

/// The other end of one connection.
pub struct Task {
    program: Program,
    socket: OwnedFd,
}

/// Who has opened a file. Linux takes commands by `write` from nobody else, since a set-uid program could be
/// tricked into writing them. A fork, an exec and a change of user each make new credentials.
pub struct Opener {
    process: Arc<Process>,
    /// Which of that process's credentials the thread had.
    credentials: u32,
}

impl Opener {
    pub fn new(task: &Task, credentials: u32) -> Self {
        Self {
            process: Arc::clone(task.process()),
            credentials,
        }
    }

    pub fn check(&self, task: &Task, credentials: u32) -> Result {
        let is_same = Arc::ptr_eq(&self.process, task.process()) && self.credentials == credentials;
        ensure(is_same, Errno(libc::EACCES)).inspect_err(|_| {
            log::explain("a device file takes no command after fork, exec or a change of user: open it afterwards, and start its threads afterwards too");
        })
    }
}

impl Task {
    pub fn new(program: Program, socket: OwnedFd) -> Self {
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

    fn path_of(&self, descriptor: RawFd) -> PathBuf {
        self.program.directory().join(format!("fd/{descriptor}"))
    }

    /// The program's directory in `/proc`.
    pub fn directory(&self) -> PathBuf {
        self.program.directory()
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
            self.process()
                .memory()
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
                .process()
                .memory()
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
