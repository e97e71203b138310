//! The files that programs hold. Each is the reading end of a pipe, so that `read`, `poll`, `dup` and
//! `fork` need no help from us, and the last `close` shows at our end however it comes about.

use std::collections::HashMap;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::{fs, io};

use hns_core::{Errno, Result};
use hns_sim_protocol::FileId;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use parking_lot::Mutex;

use super::{EventFile, File};
use crate::task::Task;

const ENFILE: Errno = Errno(nix::libc::ENFILE);

/// What a pipe stands for.
#[derive(Clone)]
pub enum Endpoint {
    Device(Arc<File>),
    Events(Arc<EventFile>),
}

impl From<Arc<File>> for Endpoint {
    fn from(file: Arc<File>) -> Self {
        Self::Device(file)
    }
}

impl From<Arc<EventFile>> for Endpoint {
    fn from(file: Arc<EventFile>) -> Self {
        Self::Events(file)
    }
}

pub struct Pipes {
    epoll: Epoll,
    open: Mutex<HashMap<FileId, (Arc<fs::File>, Endpoint)>>,
    /// Held while files are released, so that a `close` can wait for its own.
    tending: Mutex<()>,
}

impl Pipes {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self {
            epoll,
            open: Mutex::default(),
            tending: Mutex::default(),
        })
    }

    /// Gives `task` a new file, which stands for what `make` makes of its name and our end of it.
    pub fn open<T>(
        &self,
        task: &Task,
        make: impl FnOnce(FileId, &Arc<fs::File>) -> T,
    ) -> Result<(RawFd, T)>
    where
        T: Clone + Into<Endpoint>,
    {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(|_| ENFILE)?;
        let writer = Arc::new(fs::File::from(writer));
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map_err(|_| ENFILE)?;
        let id = FileId(writer.metadata().map_err(|_| ENFILE)?.ino());
        let made = make(id, &writer);
        let interest = EpollEvent::new(EpollFlags::EPOLLOUT | EpollFlags::EPOLLET, id.0);
        self.epoll.add(&writer, interest).map_err(|_| ENFILE)?;
        self.open.lock().insert(id, (writer, made.clone().into()));
        Ok((task.install(reader.as_fd())?, made))
    }

    pub fn find(&self, id: FileId) -> Option<Endpoint> {
        self.open
            .lock()
            .get(&id)
            .map(|(_, endpoint)| endpoint.clone())
    }

    pub fn device_files(&self) -> Vec<Arc<File>> {
        let device_file = |(_, endpoint): &(_, Endpoint)| match endpoint {
            Endpoint::Device(file) => Some(Arc::clone(file)),
            Endpoint::Events(_) => None,
        };
        self.open.lock().values().filter_map(device_file).collect()
    }

    pub fn wait(&self) {
        _ = poll(
            &mut [PollFd::new(self.epoll.0.as_fd(), PollFlags::POLLIN)],
            PollTimeout::NONE,
        );
    }

    pub fn tend(&self) {
        let _tending = self.tending.lock();
        let mut event = [EpollEvent::empty()];
        while self.epoll.wait(&mut event, PollTimeout::ZERO) == Ok(1) {
            let id = FileId(event[0].data());
            if event[0].events().contains(EpollFlags::EPOLLERR) {
                // The file is released when this is dropped, with the table unlocked.
                let closed = self.open.lock().remove(&id);
                if let Some((writer, _)) = &closed {
                    _ = self.epoll.delete(writer);
                }
            } else if let Some(Endpoint::Events(file)) = self.find(id) {
                file.flush();
            }
        }
    }
}
