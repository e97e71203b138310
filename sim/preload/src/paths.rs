//! The paths that lead into `hns-sim`'s directory, and the calls that take one.
//!
//! libibverbs follows `SYSFS_PATH`, but most programs spell the paths out. The C library's own calls
//! do not come through here, so each function that walks a path is hidden by its own name.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use hns_sim_protocol::{MANAGER_NODE, VERBS_NODE};
use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, SYS_newfstatat, size_t, ssize_t};

use crate::files::{self, versioned_stat};
use crate::system::{self, hide, next, report};

const REDIRECTED: [&[u8]; 4] = [
    b"/sys/class/net/lo:hns",
    b"/dev/infiniband",
    b"/sys/class/infiniband",
    b"/sys/class/misc/rdma_cm",
];
const REDIRECTED_PATH_MAX: usize = 512;

type Path = *const c_char;
type Any = *mut c_void;

/// The bytes of `path`, if this process runs under `hns-sim`.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn name<'a>(path: Path) -> Option<&'a [u8]> {
    system::directory().filter(|_| !path.is_null())?;
    // SAFETY: `path` is not null, so it is a C string.
    Some(unsafe { CStr::from_ptr(path) }.to_bytes())
}

/// Calls `call` with the path that `path` stands for.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn redirect<T>(path: Path, call: impl FnOnce(Path) -> T) -> T {
    let is_ours = |name: &&[u8]| REDIRECTED.iter().any(|prefix| name.starts_with(prefix));
    // SAFETY: `path` is null or a C string, as this function requires.
    let Some((directory, name)) = system::directory().zip(unsafe { name(path) }.filter(is_ours))
    else {
        return call(path);
    };
    let mut buffer = [0; REDIRECTED_PATH_MAX];
    call(system::join(&mut buffer, &[directory, name]).map_or(path, CStr::as_ptr))
}

/// # Safety
/// `path` is null or a C string.
unsafe fn open_path(path: Path, open: impl FnOnce(Path) -> c_int) -> c_int {
    // SAFETY: `path` is null or a C string, as this function requires.
    unsafe {
        let name = name(path).unwrap_or_default();
        match name.strip_prefix(VERBS_NODE.as_bytes()) {
            Some(&[digit @ b'0'..=b'9']) => report(files::open_card(digit - b'0')),
            _ if name == MANAGER_NODE.as_bytes() => report(files::open_manager()),
            _ => redirect(path, open),
        }
    }
}

hide! {
    fn open | open64: (path: Path, flags: c_int, mode: c_uint) -> c_int, real {
        open_path(path, |path| real(path, flags, mode))
    }

    fn __open_2 | __open64_2: (path: Path, flags: c_int) -> c_int, real {
        open_path(path, |path| real(path, flags))
    }

    fn openat | openat64: (from: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int, real {
        open_path(path, |path| real(from, path, flags, mode))
    }

    fn __openat_2 | __openat64_2: (from: c_int, path: Path, flags: c_int) -> c_int, real {
        open_path(path, |path| real(from, path, flags))
    }

    fn fopen | fopen64 | realpath: (path: Path, other: Any) -> Any, real {
        redirect(path, |path| real(path, other))
    }

    fn __realpath_chk: (path: Path, resolved: Any, room: size_t) -> Any, real {
        redirect(path, |path| real(path, resolved, room))
    }

    fn opendir | canonicalize_file_name: (path: Path) -> Any, real {
        redirect(path, |path| real(path))
    }

    fn scandir | scandir64: (path: Path, list: Any, filter: Any, order: Any) -> c_int, real {
        redirect(path, |path| real(path, list, filter, order))
    }

    fn glob | glob64: (path: Path, flags: c_int, on_error: Any, found: Any) -> c_int, real {
        redirect(path, |path| real(path, flags, on_error, found))
    }

    fn chdir: (path: Path) -> c_int, real {
        redirect(path, |path| real(path))
    }

    fn access | eaccess | euidaccess: (path: Path, mode: c_int) -> c_int, real {
        redirect(path, |path| real(path, mode))
    }

    fn faccessat: (from: c_int, path: Path, mode: c_int, flags: c_int) -> c_int, real {
        redirect(path, |path| real(from, path, mode, flags))
    }

    fn stat | stat64 | lstat | lstat64 | statfs | statfs64: (path: Path, status: Any) -> c_int, real {
        redirect(path, |path| real(path, status))
    }

    fn fstatat | fstatat64: (from: c_int, path: Path, status: Any, flags: c_int) -> c_int, real {
        redirect(path, |path| real(from, path, status, flags))
    }

    fn statx: (from: c_int, path: Path, flags: c_int, mask: c_uint, status: Any) -> c_int, real {
        redirect(path, |path| real(from, path, flags, mask, status))
    }

    fn readlink | listxattr | llistxattr: (path: Path, buffer: Any, room: size_t) -> ssize_t, real {
        redirect(path, |path| real(path, buffer, room))
    }

    fn readlinkat: (from: c_int, path: Path, buffer: Any, room: size_t) -> ssize_t, real {
        redirect(path, |path| real(from, path, buffer, room))
    }

    fn getxattr | lgetxattr: (path: Path, name: Path, buffer: Any, room: size_t) -> ssize_t, real {
        redirect(path, |path| real(path, name, buffer, room))
    }
}

versioned_stat! {
    __xstat | __xstat64: (path: Path, status) {
        redirect(path, |path| libc::syscall(SYS_newfstatat, AT_FDCWD, path, status, 0)) as c_int
    }
    __lxstat | __lxstat64: (path: Path, status) {
        redirect(path, |path| libc::syscall(SYS_newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW)) as c_int
    }
}
