//! The device node and the system calls on it.
//!
//! An open device file is the reading end of a pipe whose other end `hns-sim` holds and never
//! writes. So `hns-sim` learns when the last copy is closed, however that happens. The pipe is set to
//! send SIGKILL when it hangs up, which ends a program that outlives a killed `hns-sim` instead of
//! leaving it to poll for ever. That setting is also how a device file is recognised: there is no
//! table to keep up with `dup` and `fork`.
//!
//! Every exported function has the contract of the C function that it hides.

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void};

use hns_kernel_abi::uverbs::ioctl::RDMA_VERBS_IOCTL;
use hns_sim_protocol::{DEVICE_NODE, DEVICE_NUMBER, FileId, Reply, Request};
use libc::{off_t, size_t, ssize_t};

use crate::system::{self, Errno, Result, check, keeping_errno, next, report};
use crate::{channel, doorbell};

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// Paths that begin so lead into `hns-sim`'s directory. libibverbs itself follows `SYSFS_PATH`, but
/// programs such as UCX spell these out.
const REDIRECTED: [&[u8]; 2] = [b"/dev/infiniband", b"/sys/class/infiniband"];
const REDIRECTED_PATH_MAX: usize = 512;

fn device_file(fd: c_int) -> Option<FileId> {
    system::directory()?;
    keeping_errno(|| {
        // SAFETY: takes no pointer.
        let signal = unsafe { libc::fcntl(fd, F_GETSIG) };
        if signal == libc::SIGKILL {
            system::inode(fd).ok().map(FileId)
        } else {
            None
        }
    })
}

fn open_device() -> Result<c_int> {
    let fd = channel::call(&Request::Open)? as c_int;
    // SAFETY: these take no pointer.
    unsafe {
        check(libc::fcntl(fd, F_SETSIG, libc::SIGKILL))
            .and_then(|_| check(libc::fcntl(fd, libc::F_SETOWN, libc::getpid())))
            .and_then(|_| check(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC)))
            .inspect_err(|_| system::close(fd))?;
    }
    Ok(fd)
}

/// Calls `call` with the path that `path` stands for.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn redirect<T>(path: *const c_char, call: impl FnOnce(*const c_char) -> T) -> T {
    let Some(directory) = system::directory().filter(|_| !path.is_null()) else {
        return call(path);
    };
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(path) }.to_bytes();
    if !REDIRECTED.iter().any(|prefix| name.starts_with(prefix)) {
        return call(path);
    }
    let mut buffer = [0; REDIRECTED_PATH_MAX];
    call(system::join(&mut buffer, &[directory, name]).map_or(path, CStr::as_ptr))
}

/// # Safety
/// `path` is null or a C string.
unsafe fn open_path(path: *const c_char, open: impl FnOnce(*const c_char) -> c_int) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if system::directory().is_some() && !path.is_null() && CStr::from_ptr(path) == DEVICE_NODE {
            return report(open_device());
        }
        redirect(path, open)
    }
}

/// `mmap`, if it is of a device file.
///
/// # Safety
/// As for `mmap`.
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
    Some(channel::converse(&request).and_then(|reply| match reply {
        // SAFETY: the caller's promise.
        (Reply::Trap(register), _) => unsafe { doorbell::map(hint, length, flags, file, register) },
        (Reply::Memory, Some(memory)) => {
            // SAFETY: the caller's promise.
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
unsafe fn disguise(fd: c_int, status: *mut libc::stat, result: c_int) -> c_int {
    if result == 0 {
        // SAFETY: the caller's promise.
        let status = unsafe { &mut *status };
        if status.st_mode & libc::S_IFMT == libc::S_IFIFO && device_file(fd).is_some() {
            status.st_mode = libc::S_IFCHR | (status.st_mode & !libc::S_IFMT);
            status.st_rdev = libc::makedev(DEVICE_NUMBER.0, DEVICE_NUMBER.1);
        }
    }
    result
}

/// Defines C functions that share a body, in which `$real` is the function that each one hides.
///
/// `open`, `ioctl` and `syscall` are variadic, but both targets pass such arguments as they pass fixed ones.
macro_rules! hide {
    ($(fn $($name:ident)|+: $arguments:tt -> $result:ty, $real:ident $body:block)*) => {
        $($(hide!(@one $name $arguments $result, $real $body);)+)*
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $result:ty, $real:ident $body:block) => {
        #[cfg_attr(not(test), unsafe(no_mangle))]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the contract of the C function, which is all that the bodies
            // ask. Cancelling a thread unwinds through here, and there is nothing to drop.
            unsafe {
                let $real = next!($name: unsafe extern "C-unwind" fn($($type),*) -> $result);
                $body
            }
        }
    };
}
pub(crate) use hide;

hide! {
    fn open | open64: (path: *const c_char, flags: c_int, mode: c_uint) -> c_int, real {
        open_path(path, |path| real(path, flags, mode))
    }

    fn __open_2 | __open64_2: (path: *const c_char, flags: c_int) -> c_int, real {
        open_path(path, |path| real(path, flags))
    }

    fn fopen | fopen64: (path: *const c_char, mode: *const c_char) -> *mut libc::FILE, real {
        redirect(path, |path| real(path, mode))
    }

    fn opendir: (path: *const c_char) -> *mut libc::DIR, real {
        redirect(path, |path| real(path))
    }

    fn access: (path: *const c_char, mode: c_int) -> c_int, real {
        redirect(path, |path| real(path, mode))
    }

    fn stat | stat64: (path: *const c_char, status: *mut libc::stat) -> c_int, real {
        redirect(path, |path| real(path, status))
    }

    fn fstat | fstat64: (fd: c_int, status: *mut libc::stat) -> c_int, real {
        disguise(fd, status, real(fd, status))
    }

    fn write: (fd: c_int, buffer: *const c_void, length: size_t) -> ssize_t, real {
        // Writing to the reading end of a pipe fails, so other files pay nothing for the question.
        let written = real(fd, buffer, length);
        let refused = written == -1 && Errno::last() == Errno(libc::EBADF);
        let Some(file) = refused.then(|| device_file(fd)).flatten() else { return written };
        let request = Request::Write { file, address: buffer as u64, length: length as u64 };
        report(channel::call(&request)) as ssize_t
    }

    fn ioctl: (fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int, real {
        match (request as u32 == RDMA_VERBS_IOCTL).then(|| device_file(fd)).flatten() {
            Some(file) => {
                report(channel::call(&Request::Ioctl { file, address: argument as u64 })) as c_int
            }
            None => real(fd, request, argument),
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

    fn socket: (domain: c_int, kind: c_int, protocol: c_int) -> c_int, real {
        // libibverbs asks the kernel for its devices first, and reads sysfs only if it cannot.
        let rdma = domain == libc::AF_NETLINK && protocol == libc::NETLINK_RDMA;
        if rdma && system::directory().is_some() {
            return report(Err(Errno(libc::EPROTONOSUPPORT)));
        }
        real(domain, kind, protocol)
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

versioned_stat! {
    __xstat | __xstat64: (path: *const c_char, status) {
        redirect(path, |path| libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, status, 0)) as c_int
    }
    __fxstat | __fxstat64: (fd: c_int, status) {
        disguise(fd, status, libc::syscall(libc::SYS_fstat, fd, status) as c_int)
    }
}
