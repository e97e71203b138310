//! Where `hnsctl status` reads that a context is ours, and its pool's figures, whatever the kernel.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::Ordering::Relaxed;

use hns_kernel_abi::board;

use crate::errno::{Errno, Result};
use crate::memory::Mapping;
use crate::os::{page_size, uncancellable};

/// A file in memory, which others find among the process's descriptors.
pub struct Board {
    page: Mapping,
    file: Option<File>,
}

impl Board {
    pub fn new(device: &str) -> Result<Self> {
        let mut name = [0; 128];
        write!(&mut name[..], "{}{device}\0", board::NAME_PREFIX).or(Err(Errno::EINVAL))?;
        // SAFETY: the name is terminated, and the descriptor is new.
        let file = unsafe {
            match libc::memfd_create(name.as_ptr().cast(), libc::MFD_CLOEXEC) {
                -1 => return Err(Errno::last()),
                fd => File::from_raw_fd(fd),
            }
        };
        uncancellable(move || {
            file.set_len(page_size() as u64).or(Err(Errno::ENOMEM))?;
            Ok(Self {
                page: Mapping::device(file.as_raw_fd(), 0, page_size())?,
                file: Some(file),
            })
        })
    }

    /// For a context with no figures to show, which need not cost the process a descriptor.
    pub fn blank(device: &str) -> Result<Self> {
        let mut board = Self::new(device)?;
        board.close();
        Ok(board)
    }

    fn close(&mut self) {
        uncancellable(|| self.file = None);
    }

    pub fn show(&self, size: u64, peak: u64, saved: u64) {
        let words = self.page.shared_words();
        for (place, bytes) in [
            (board::SIZE, size),
            (board::PEAK, peak),
            (board::SAVED, saved),
        ] {
            words[place].store(bytes, Relaxed);
        }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.close();
    }
}
