//! What stands in for Linux between a program and the driver: ib_core, the connection manager, and
//! the processes and files that they know.

pub mod clock;
pub mod cm;
pub mod netlink;
pub mod pipes;
pub mod program;
pub mod task;
mod unread;
pub mod uverbs;

use hns_core::{Errno, Result};
use nix::libc;
use zerocopy::{FromBytes, IntoBytes};

pub const ENOENT: Errno = Errno(libc::ENOENT);
pub const EBADF: Errno = Errno(libc::EBADF);
const ENOSPC: Errno = Errno(libc::ENOSPC);

fn ensure(condition: bool, otherwise: Errno) -> Result {
    condition.then_some(()).ok_or(otherwise)
}

/// A structure from a program that may know less of it than we do, or more.
fn read_padded<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let (mut value, known) = (T::new_zeroed(), bytes.len().min(size_of::<T>()));
    value.as_mut_bytes()[..known].copy_from_slice(&bytes[..known]);
    value
}
