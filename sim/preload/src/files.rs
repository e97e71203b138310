//! Open device files, and the system calls on them.
//!
//! One is the reading end of a pipe whose other end `hns-sim` holds. So `hns-sim` learns when the last
//! copy is closed, however that happens. A card's pipe is never written, and is set to send SIGKILL
//! when it hangs up, which ends a program that outlives a killed `hns-sim` instead of leaving it to
//! poll for ever. The connection manager's is readable while there is an event, and sends nothing.
//! The signal that a pipe is set to is also how it is recognised: there is no table to keep up with
//! `dup` and `fork`.
//!
//! Every exported function has the contract of the C function that it hides.

use std::ffi::{c_int, c_long, c_ulong, c_void};

use hns_kernel_abi::uverbs::ioctl::RDMA_VERBS_IOCTL;
use hns_sim_protocol::{
    EVENT_FILE_PERMISSIONS, FileId, LOG_VARIABLE, Register, Reply, Request, is_raised,
};
use libc::{off_t, size_t, ssize_t};

use crate::system::{self, Errno, Result, check, hide, keeping_errno, next, report};
use crate::{channel, credentials, doorbell, network};

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;
const CARD_MARK: c_int = libc::SIGKILL;
const MANAGER_MARK: c_int = libc::SIGSTOP;
pub const NETLINK_MARK: c_int = libc::SIGTTOU;

/// Marks a new descriptor, or else closes it.
pub fn mark(fd: c_int, mark: c_int) -> Result<c_int> {
    // SAFETY: takes no pointer.
    check(unsafe { libc::fcntl(fd, F_SETSIG, mark) }).inspect_err(|_| system::close(fd))?;
    Ok(fd)
}

pub fn mark_of(fd: c_int) -> Option<c_int> {
    // SAFETY: takes no pointer.
    system::directory().map(|_| keeping_errno(|| unsafe { libc::fcntl(fd, F_GETSIG) }))
}

/// The device file behind `fd`, and its mark.
fn marked_file(fd: c_int) -> Option<(FileId, c_int)> {
    let mark = mark_of(fd).filter(|mark| matches!(*mark, CARD_MARK | MANAGER_MARK))?;
    Some((FileId(keeping_errno(|| system::inode(fd)).ok()?), mark))
}

fn device_file(fd: c_int) -> Option<FileId> {
    marked_file(fd).map(|(file, _)| file)
}

fn is_event_file(fd: c_int) -> bool {
    let mode = libc::S_IFIFO | EVENT_FILE_PERMISSIONS;
    keeping_errno(|| system::status(fd).is_ok_and(|status| status.st_mode == mode))
}

pub fn open_card(node: u8) -> Result<c_int> {
    let fd = channel::call(&Request::Open {
        node,
        verbose: system::variable(LOG_VARIABLE).is_some_and(is_raised),
        credentials: credentials::current(),
    })? as c_int;
    // SAFETY: these take no pointer.
    unsafe {
        check(libc::fcntl(
            mark(fd, CARD_MARK)?,
            libc::F_SETOWN,
            libc::getpid(),
        ))
        .and_then(|_| check(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC)))
        .inspect_err(|_| system::close(fd))?;
    }
    Ok(fd)
}

pub fn open_manager() -> Result<c_int> {
    let credentials = credentials::current();
    mark(
        channel::call(&Request::OpenManager { credentials })? as c_int,
        MANAGER_MARK,
    )
}

/// Sends a `write` to the connection manager, and again for as long as it has no event. Reading the
/// pipe blocks, fails, restarts and is cancelled just as that call would be.
fn write_to_manager(fd: c_int, request: &Request) -> Result<i64> {
    loop {
        match channel::call(request) {
            Err(Errno(libc::EAGAIN)) => {
                let mut byte = 0u8;
                // SAFETY: there is room for one byte.
                if check(unsafe { read(fd, (&raw mut byte).cast(), 1) })? == 0 {
                    system::print_error("hns-sim: the simulator has gone\n");
                    return Err(Errno(libc::ENODEV));
                }
            }
            result => return result,
        }
    }
}

/// `mmap`, if it is of a device file.
///
/// # Safety
/// With `MAP_FIXED`, nothing may still use the range at `hint`.
unsafe fn map_device(
    hint: *mut c_void,
    length: size_t,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> Option<Result<c_long>> {
    let file = (flags & libc::MAP_ANONYMOUS == 0).then(|| device_file(fd))??;
    let request = Request::Map {
        file,
        offset: offset as u64,
        length: length as u64,
    };
    Some(channel::exchange(&request).and_then(|reply| match reply {
        (Reply::Trap(register), _) => {
            // SAFETY: with `MAP_FIXED`, our caller has given up the range at `hint`.
            unsafe { doorbell::map(hint, length, flags, file, register) }.inspect(|&page| {
                if let Register::Doorbell(_) = register {
                    _ = channel::call(&Request::Mapped {
                        file,
                        address: page as u64,
                    });
                }
            })
        }
        (Reply::Memory, Some(memory)) => {
            // SAFETY: with `MAP_FIXED`, our caller has given up the range at `hint`.
            let mapped = unsafe { system::map(hint, length, protection, flags, memory) };
            system::close(memory);
            mapped
        }
        _ => Err(Errno(libc::EMFILE)),
    }))
}

/// Makes a device file look like the character device that libibverbs insists on.
///
/// # Safety
/// If `result` is 0, `status` points at what `fstat` wrote.
unsafe fn show_as_device(fd: c_int, status: *mut libc::stat, result: c_int) -> c_int {
    if result == 0 {
        // SAFETY: `fstat` has succeeded, so `status` points at its result.
        let status = unsafe { &mut *status };
        let file = (status.st_mode & libc::S_IFMT == libc::S_IFIFO).then(|| device_file(fd));
        if let Some(Ok(number)) = file
            .flatten()
            .map(|file| channel::call(&Request::Identify { file }))
        {
            status.st_mode = libc::S_IFCHR | (status.st_mode & !libc::S_IFMT);
            status.st_rdev = number as libc::dev_t;
        }
    }
    result
}

hide! {
    fn fstat | fstat64: (fd: c_int, status: *mut libc::stat) -> c_int, real {
        show_as_device(fd, status, real(fd, status))
    }

    fn read: (fd: c_int, buffer: *mut c_void, length: size_t) -> ssize_t, real {
        // An event file's pipe ends with the device, after which Linux answers EIO.
        match real(fd, buffer, length) {
            0 if length > 0 && is_event_file(fd) => report::<i64>(Err(Errno(libc::EIO))) as ssize_t,
            count => count,
        }
    }

    fn write: (fd: c_int, buffer: *const c_void, length: size_t) -> ssize_t, real {
        // Writing to the reading end of a pipe fails, so other files pay nothing for the question.
        let written = real(fd, buffer, length);
        let refused = written == -1 && Errno::last() == Errno(libc::EBADF);
        let Some((file, mark)) = refused.then(|| marked_file(fd)).flatten() else { return written };
        let request = Request::Write { file, address: buffer as u64, length: length as u64, credentials: credentials::current() };
        report(if mark == MANAGER_MARK { write_to_manager(fd, &request) } else { channel::call(&request) }) as ssize_t
    }

    fn ioctl: (fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int, real {
        match (request as u32 == RDMA_VERBS_IOCTL).then(|| device_file(fd)).flatten() {
            Some(file) => {
                report(channel::call(&Request::Ioctl { file, address: argument as u64 })) as c_int
            }
            None => match real(fd, request, argument) {
                -1 if request == libc::SIOCGIFADDR => network::give_address(argument.cast()),
                result => result,
            },
        }
    }

    fn mmap | mmap64: (
        hint: *mut c_void, length: size_t, protection: c_int, flags: c_int, fd: c_int, offset: off_t
    ) -> *mut c_void, real {
        match map_device(hint, length, protection, flags, fd, offset) {
            Some(mapped) => report(mapped) as *mut c_void,
            None => real(hint, length, protection, flags, fd, offset),
        }
    }

    fn syscall: (number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long, real {
        // UCX overwrites the code of whichever `mmap` it finds, and makes the system call itself.
        let mapped = (number == libc::SYS_mmap)
            .then(|| map_device(a as *mut c_void, b, c as c_int, d as c_int, e as c_int, f as off_t));
        mapped.flatten().map_or_else(|| real(number, a, b, c, d, e, f), report)
    }

    fn close: (fd: c_int) -> c_int, real {
        let file = device_file(fd);
        let result = real(fd);
        if file.is_some() {
            // If `hns-sim` is gone, so are the file's objects.
            _ = channel::call(&Request::Closed);
        }
        result
    }
}

/// What programs built against glibc before 2.33 call. That has no plain functions, and later ones keep
/// these where `dlsym` does not find them, so they go to the kernel. Both targets have one layout of `stat`.
macro_rules! versioned_stat {
    ($($($name:ident)|+: ($file:ident: $type:ty, $status:ident) $body:block)*) => {$($(
        #[cfg_attr(not(test), unsafe(no_mangle))]
        unsafe extern "C" fn $name(_: c_int, $file: $type, $status: *mut libc::stat) -> c_int {
            // SAFETY: the system call has the function's contract.
            unsafe { $body }
        }
    )+)*};
}

pub(crate) use versioned_stat;

versioned_stat! {
    __fxstat | __fxstat64: (fd: c_int, status) {
        show_as_device(fd, status, libc::syscall(libc::SYS_fstat, fd, status) as c_int)
    }
}
