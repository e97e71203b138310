//! All of this program's calls into C, behind safe types.
#![allow(unsafe_code)]

mod device;
mod library;
mod loopback;
mod queues;
mod requests;
mod signals;
mod sys;

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

pub use device::{Context, Device, DeviceList, Pool, QUERY_DCA, Route};
pub use library::{dynamic_loader, libibverbs, prefer, prefer_system, turn_off_direct_wqe};
pub use loopback::{Loopback, Side, Span};
pub use queues::{Api, Shape, Transport};
pub use requests::{Operation, Outcome, Request};
pub use signals::exec;

pub fn is_root() -> bool {
    // SAFETY: the call has no precondition.
    unsafe { libc::geteuid() == 0 }
}

/// Whether `setcap` has given a program capabilities.
pub fn has_capabilities(program: &File) -> bool {
    let name = c"security.capability";
    // SAFETY: the descriptor is open, and with a size of 0 the call only asks for the value's length.
    unsafe { libc::fgetxattr(program.as_raw_fd(), name.as_ptr(), std::ptr::null_mut(), 0) > 0 }
}

/// The rows and columns of standard output, if that is a terminal.
pub fn terminal_size() -> Option<(usize, usize)> {
    let mut size = [0u16; 4];
    // SAFETY: the call writes a `winsize`, which is these four numbers, or fails and leaves them zero.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &raw mut size) };
    let [rows, columns, ..] = size.map(usize::from);
    (rows != 0 && columns != 0).then_some((rows, columns))
}

pub fn page_size() -> usize {
    // SAFETY: the call has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whether a verb has failed because the chip, the kernel or the provider lacks it.
pub fn is_not_offered(error: &anyhow::Error) -> bool {
    let errno = error.downcast_ref().and_then(io::Error::raw_os_error);
    matches!(errno, Some(libc::EOPNOTSUPP | libc::ENOSYS))
}

/// Waits until no other process has locked `file`, and locks it until it is closed.
pub fn lock(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    match unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// For verbs that return an errno. Some providers negate it.
fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// A verbs object, with the call that destroys it.
struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

impl<T> Owned<T> {
    /// # Safety
    /// `raw` was just returned by the verb that `destroy` undoes, and its parents outlive the result.
    unsafe fn new(raw: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy })
    }

    fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        unsafe { (self.destroy)(self.raw()) };
    }
}
