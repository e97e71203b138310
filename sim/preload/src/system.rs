//! The C library underneath this one: its errno, its environment, and the functions that we hide.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use hns_sim_protocol::{DIRECTORY_VARIABLE, SERVER_VARIABLE};

/// The definition of a C function that this library hides. The caller vouches for its type.
///
/// It is looked up at load, because `dlsym` takes a lock and overwrites `dlerror`; and at first use,
/// because other libraries' constructors can run before ours.
macro_rules! next {
    ($name:ident: $type:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering};
        static ADDRESS: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
        extern "C" fn look_up() {
            let name = concat!(stringify!($name), "\0");
            // SAFETY: `name` is a C string.
            let address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) };
            ADDRESS.store(address, Ordering::Relaxed);
        }
        #[cfg_attr(not(test), used, unsafe(link_section = ".init_array"))]
        static AT_LOAD: extern "C" fn() = look_up;

        if ADDRESS.load(Ordering::Relaxed).is_null() {
            look_up();
        }
        let address = ADDRESS.load(Ordering::Relaxed);
        assert!(
            !address.is_null(),
            concat!("the C library has no ", stringify!($name))
        );
        std::mem::transmute::<*mut libc::c_void, $type>(address)
    }};
}
pub(crate) use next;

/// Defines C functions that share a body, in which `$real` is the function that each one hides. One that
/// succeeds leaves errno as it was, whatever its body has tried.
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
                let errno = $crate::system::Errno::last();
                #[allow(clippy::redundant_closure_call, reason = "a body may return")]
                let result: $result = (|| $body)();
                if !$crate::system::CResult::has_failed(result) {
                    errno.set();
                }
                result
            }
        }
    };
}
pub(crate) use hide;

/// A positive errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    /// The calling thread's errno.
    pub fn last() -> Self {
        // SAFETY: the C library gives each thread a valid errno.
        Self(unsafe { *libc::__errno_location() })
    }

    /// Makes this the calling thread's errno.
    pub fn set(self) {
        // SAFETY: the C library gives each thread a valid errno.
        unsafe { *libc::__errno_location() = self.0 }
    }
}

/// Runs `work` and leaves errno as it was.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let errno = Errno::last();
    let value = work();
    errno.set();
    value
}

/// What a hidden function returns.
pub trait CResult: Copy {
    fn has_failed(self) -> bool;
}

macro_rules! outcomes {
    ($($type:ty: $failures:pat),*) => {$(
        impl CResult for $type {
            fn has_failed(self) -> bool {
                matches!(self as isize, $failures)
            }
        }
    )*};
}
outcomes!(c_int: -1, c_long: -1, isize: -1, usize: -1, *mut c_void: -1 | 0);

/// A C function's result, where -1 means errno.
pub fn check<T: PartialEq + From<i8>>(value: T) -> Result<T> {
    if value == T::from(-1) {
        Err(Errno::last())
    } else {
        Ok(value)
    }
}

/// The inverse of [`check`].
pub fn report<T: From<i8>>(result: Result<T>) -> T {
    result.unwrap_or_else(|errno| {
        errno.set();
        T::from(-1)
    })
}

pub fn page_size() -> usize {
    // SAFETY: reads a value that the kernel left for every process.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Closes a descriptor of ours, behind the back of our own `close`.
pub fn close(fd: c_int) {
    // SAFETY: takes no pointer.
    unsafe { libc::syscall(libc::SYS_close, fd) };
}

/// Maps the start of a file, or anonymous memory, without calling an `mmap` that may be hooked.
///
/// # Safety
/// With `MAP_FIXED`, nothing may still use the range at `hint`.
pub unsafe fn map(
    hint: *mut c_void,
    length: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
) -> Result<c_long> {
    let [protection, flags, fd] = [protection, flags, fd].map(c_long::from);
    // SAFETY: with `MAP_FIXED`, our caller has given up the range at `hint`.
    check(unsafe { libc::syscall(libc::SYS_mmap, hint, length, protection, flags, fd, 0usize) })
}

/// The inode behind a descriptor.
pub fn inode(fd: c_int) -> Result<u64> {
    status(fd).map(|status| status.st_ino)
}

/// `fstat`, which shows a device file as the pipe that it is.
pub fn status(fd: c_int) -> Result<libc::stat> {
    let mut status = std::mem::MaybeUninit::<libc::stat>::zeroed();
    // SAFETY: the kernel's `stat` is the C library's on both targets, and zeros are a valid one.
    unsafe {
        check(libc::syscall(libc::SYS_fstat, fd, status.as_mut_ptr()))?;
        Ok(status.assume_init())
    }
}

/// Writes a line to standard error without taking a lock.
pub fn print_error(line: &str) {
    // SAFETY: the pointer and length are those of `line`.
    unsafe {
        libc::syscall(
            libc::SYS_write,
            libc::STDERR_FILENO,
            line.as_ptr(),
            line.len(),
        )
    };
}

/// Room for `hns-sim`'s directory, which has to fit in a socket's address.
const DIRECTORY_MAX: usize = 108;

/// The directory of the `hns-sim` that this process runs under.
///
/// It is copied at first sight, because programs clear their environment.
pub fn directory() -> Option<&'static [u8]> {
    static DIRECTORY: OnceLock<([u8; DIRECTORY_MAX], usize)> = OnceLock::new();
    if DIRECTORY.get().is_none() {
        let value = variable(DIRECTORY_VARIABLE)?;
        let mut copy = [0; DIRECTORY_MAX];
        copy.get_mut(..value.len())?.copy_from_slice(value);
        DIRECTORY.get_or_init(|| (copy, value.len()));
    }
    DIRECTORY.get().map(|(bytes, length)| &bytes[..*length])
}

/// Joins `parts` into a C string in `buffer`, if they fit.
pub fn join<'a>(buffer: &'a mut [u8], parts: &[&[u8]]) -> Option<&'a CStr> {
    let mut length = 0;
    for part in parts {
        buffer
            .get_mut(length..length + part.len())?
            .copy_from_slice(part);
        length += part.len();
    }
    *buffer.get_mut(length)? = 0;
    CStr::from_bytes_until_nul(buffer).ok()
}

/// An environment variable, until the program next changes it.
pub fn variable(name: &CStr) -> Option<&'static [u8]> {
    // SAFETY: the name is a C string, and so is the value if there is one.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null()).then(|| CStr::from_ptr(value).to_bytes())
    }
}

/// The process that must be let at our memory, if any.
static SERVER: AtomicI32 = AtomicI32::new(0);

/// Yama lets only ancestors in, unless told. A kernel without it refuses the call.
fn admit_server() {
    if let server @ 1.. = SERVER.load(Relaxed) {
        // SAFETY: takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, server as libc::c_ulong) };
    }
}

/// glibc gives a constructor the program's arguments.
unsafe extern "C" fn start(count: c_int, arguments: *const *const c_char) {
    keeping_errno(crate::clock::look_up);
    if let Some(directory) = directory() {
        keeping_errno(|| crate::clock::start(directory));
        // SAFETY: those are as `main` gets them.
        keeping_errno(|| unsafe { crate::tools::prepare_debugger(count as usize, arguments) });
        let server =
            variable(SERVER_VARIABLE).and_then(|pid| std::str::from_utf8(pid).ok()?.parse().ok());
        SERVER.store(server.unwrap_or(0), Relaxed);
        keeping_errno(admit_server);
        crate::signals::allow_faults();
        // SAFETY: the handler stays loaded, and makes only calls that are allowed after `fork`.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    }
}

unsafe extern "C" fn in_forked_child() {
    keeping_errno(crate::channel::forget_all);
    keeping_errno(admit_server);
    crate::signals::unlock_in_forked_child();
}

#[cfg_attr(not(test), used, unsafe(link_section = ".init_array"))]
static START: unsafe extern "C" fn(c_int, *const *const c_char) = start;
