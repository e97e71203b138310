//! The files that programs hold. Each is the reading end of a pipe, so that `read`, `poll`, `dup` and
//! `fork` need no call to us, and the last `close` shows at our end however it comes about.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::Arc;

use hns_core::{Errno, Result};
use hns_sim_protocol::FileId;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, tee};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use parking_lot::Mutex;

use crate::linux::task::Task;

const ENFILE: Errno = Errno(nix::libc::ENFILE);

/// What has happened at a pipe's other end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// There is room to write.
    Read,
    Closed,
}

/// Pipes, each with the `Endpoint` that it stands for.
pub struct Pipes<Endpoint> {
    epoll: Epoll,
    open: Mutex<HashMap<FileId, (Arc<File>, Endpoint)>>,
    /// Held while files are released, so that a `close` can wait for its own.
    handling: Mutex<()>,
}

/// A copy of what has been written to a pipe and not yet read.
pub fn peek(writer: &File) -> io::Result<Vec<u8>> {
    let (copy, into_copy) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    tee(
        reader_of(writer)?,
        into_copy,
        usize::MAX,
        SpliceFFlags::SPLICE_F_NONBLOCK,
    )
    .or_else(|error| (error == nix::Error::EAGAIN).then_some(0).ok_or(error))?;
    let mut unread = Vec::with_capacity(1 << 16);
    File::from(copy).read_to_end(&mut unread)?;
    Ok(unread)
}

/// A reading end that we kept open would hide the program's `close`.
fn reader_of(writer: &File) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(format!("/proc/self/fd/{}", writer.as_raw_fd()))
}

/// Takes back what has been written to a pipe and not yet read.
pub fn take_back(writer: &File) -> Vec<u8> {
    let mut unread = Vec::with_capacity(1 << 16);
    _ = reader_of(writer).and_then(|mut reader| reader.read_to_end(&mut unread));
    unread
}

/// Whether all that has been written to a pipe has been read.
#[allow(unsafe_code)]
pub fn is_empty(writer: &File) -> bool {
    let mut unread: nix::libc::c_int = 0;
    // SAFETY: the request writes one integer.
    unsafe { nix::libc::ioctl(writer.as_raw_fd(), nix::libc::FIONREAD, &raw mut unread) };
    unread == 0
}

impl<Endpoint: Clone> Pipes<Endpoint> {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self {
            epoll,
            open: Mutex::default(),
            handling: Mutex::default(),
        })
    }

    /// Gives `task` a new file, which stands for what `make` makes of its name and our end of it.
    /// `endpoint` wraps that value for the table of open files.
    pub fn open<T: Clone>(
        &self,
        task: &Task,
        endpoint: fn(T) -> Endpoint,
        make: impl FnOnce(FileId, &Arc<File>) -> T,
    ) -> Result<(RawFd, T)> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(|_| ENFILE)?;
        let writer = Arc::new(File::from(writer));
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(|_| ENFILE)?;
        let id = FileId(writer.metadata().map_err(|_| ENFILE)?.ino());
        let interest = EpollEvent::new(EpollFlags::EPOLLOUT | EpollFlags::EPOLLET, id.0);
        self.epoll.add(&writer, interest).map_err(|_| ENFILE)?;
        let made = make(id, &writer);
        self.open
            .lock()
            .insert(id, (writer, endpoint(made.clone())));
        Ok((task.install(reader.as_fd())?, made))
    }

    pub fn find(&self, id: FileId) -> Option<Endpoint> {
        let open = self.open.lock();
        open.get(&id).map(|(_, endpoint)| endpoint.clone())
    }

    pub fn all(&self) -> Vec<(FileId, Endpoint)> {
        let open = self.open.lock();
        open.iter()
            .map(|(id, (_, endpoint))| (*id, endpoint.clone()))
            .collect()
    }

    /// Lets go of a pipe. Its reader sees the end of the file, once nobody else holds our end.
    pub fn remove(&self, id: FileId) -> Option<Endpoint> {
        let (writer, endpoint) = self.open.lock().remove(&id)?;
        _ = self.epoll.delete(&writer);
        Some(endpoint)
    }

    /// Waits until [`Self::handle_changes`] has something to do, or for `timeout`.
    pub fn wait(&self, timeout: PollTimeout) {
        _ = poll(
            &mut [PollFd::new(self.epoll.0.as_fd(), PollFlags::POLLIN)],
            timeout,
        );
    }

    /// Tells `changed` of each change, and forgets the pipes that have been closed. Then runs `after`.
    pub fn handle_changes(
        &self,
        mut changed: impl FnMut(FileId, Endpoint, Change),
        after: impl FnOnce(),
    ) {
        let _handling = self.handling.lock();
        let mut event = [EpollEvent::empty()];
        while self.epoll.wait(&mut event, PollTimeout::ZERO) == Ok(1) {
            let id = FileId(event[0].data());
            let change = match event[0].events().contains(EpollFlags::EPOLLERR) {
                true => Change::Closed,
                false => Change::Read,
            };
            if let Some(endpoint) = self.find(id) {
                changed(id, endpoint, change);
            }
            if change == Change::Closed {
                self.remove(id);
            }
        }
        after();
    }
}
