//! All of this program's calls into C, behind safe types.
#![allow(unsafe_code)]

mod device;
mod library;
mod loopback;
mod sys;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub use device::{Context, Device, DeviceList, Route};
pub use library::{libibverbs, prefer, prefer_system};
pub use loopback::{Loopback, Operation, Span};

pub fn is_root() -> bool {
    // SAFETY: the call has no precondition.
    unsafe { libc::geteuid() == 0 }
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
