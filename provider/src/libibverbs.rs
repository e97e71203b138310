//! Binds to each libibverbs in the process, and calls the kernel through it.
//!
//! Nothing private is linked by name. The library's release picks the layout, a probe confirms it,
//! and only then are the symbols looked up.

mod commands;
mod functions;
mod ioctl;
pub mod release;

use std::ffi::{CStr, c_int, c_void};
use std::fmt;
use std::io::Write;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

pub use commands::{BUFFER_SIZES, DmaBufPart};
pub use functions::{Library, PROTOTYPES};
pub use ioctl::Argument;
use release::{OPERATIONS, Release};

use crate::abi;

/// `post_send`'s place among the public operations of `struct ibv_context`.
const PUBLIC_POST_SEND: usize = 25;

/// Why we cannot work with the libibverbs in this process.
pub enum Mismatch {
    Unnamed,
    Unknown(u32),
    Lacks(u32, &'static str),
    Layout(u32),
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = (Release::OLDEST, Release::NEWEST);
        match self {
            Self::Unnamed => write!(f, "libibverbs' file name does not give its release"),
            Self::Unknown(number) => write!(
                f,
                "rdma-core {number} is outside the known releases {first} to {last}"
            ),
            Self::Lacks(number, symbol) => write!(f, "this libibverbs {number} lacks {symbol}"),
            Self::Layout(number) => {
                write!(f, "this libibverbs {number} is not laid out as upstream's")
            }
        }
    }
}

/// A loaded shared library, which is never unloaded.
pub struct SharedObject(NonNull<c_void>);

impl SharedObject {
    fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string, and nothing is newly loaded.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) })
            .map(Self)
    }

    /// The library that `address` lies in.
    ///
    /// # Safety
    ///
    /// That library is never unloaded.
    pub unsafe fn containing(address: *const c_void) -> Option<Self> {
        // SAFETY: our caller passes only an address in a library that is never unloaded.
        Self::loaded(unsafe { path_of(address) }?)
    }

    pub fn symbol(&self, name: &CStr, version: Option<&CStr>) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open, and the names are strings.
        NonNull::new(unsafe {
            match version {
                Some(version) => libc::dlvsym(self.0.as_ptr(), name.as_ptr(), version.as_ptr()),
                None => libc::dlsym(self.0.as_ptr(), name.as_ptr()),
            }
        })
    }
}

/// # Safety
///
/// The library that `address` lies in, if any, is never unloaded.
unsafe fn path_of(address: *const c_void) -> Option<&'static CStr> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address, and its string lasts as long as the library.
    unsafe {
        let found = libc::dladdr(address, info.as_mut_ptr()) != 0;
        let path = info.assume_init().dli_fname;
        (found && !path.is_null()).then(|| CStr::from_ptr(path))
    }
}

/// Formats a symbol's name without allocating.
fn c_string<'a>(buffer: &'a mut [u8; 64], text: fmt::Arguments<'_>) -> Option<&'a CStr> {
    write!(&mut buffer[..], "{text}\0").ok()?;
    CStr::from_bytes_until_nul(buffer).ok()
}

/// The most copies of libibverbs that we serve in one process.
pub const MOST_COPIES: usize = 4;

/// Each libibverbs in the process. A Python wheel brings its own, under a name such as
/// `libibverbs-1de1263b.so.1.14.48.0`, and nothing tells which of them has loaded us.
pub fn copies() -> impl Iterator<Item = SharedObject> {
    type Paths = [[u8; libc::PATH_MAX as usize]; MOST_COPIES];
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes an object with a terminated name, and the `Paths` from below.
        let (path, paths) = unsafe {
            (
                CStr::from_ptr((*info).dlpi_name),
                &mut *paths.cast::<Paths>(),
            )
        };
        let unused = paths.iter_mut().find(|place| place[0] == 0);
        if let Some(place) = unused.filter(|_| release::version_in(path.to_bytes()).is_some()) {
            let _ = (&mut place[..]).write(path.to_bytes());
        }
        0
    }
    // The names are copied, since opening a library within the callback could deadlock.
    let mut paths: Paths = [[0; libc::PATH_MAX as usize]; MOST_COPIES];
    // SAFETY: `note` has the callback's prototype, and gets the `Paths` that it expects.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    let open = |path: &[u8]| {
        let path = CStr::from_bytes_until_nul(path).ok()?;
        SharedObject::loaded(Some(path).filter(|path| !path.is_empty())?)
    };
    paths
        .each_ref()
        .map(|path| open(path))
        .into_iter()
        .flatten()
}

/// Checks that we know this libibverbs.
pub fn bind(object: &SharedObject) -> Result<Library, Mismatch> {
    let number = release_of(object).ok_or(Mismatch::Unnamed)?;
    let release = Release::new(number).ok_or(Mismatch::Unknown(number))?;
    let abi = release.private_abi();
    let find = |name| {
        let (mut symbol, mut version) = ([0; 64], [0; 64]);
        let symbol = match name {
            "ioctl" => return NonNull::new(plain_ioctl as *mut c_void),
            "verbs_register_driver" => c_string(&mut symbol, format_args!("{name}_{abi}")),
            _ => c_string(&mut symbol, format_args!("{name}")),
        }?;
        let private = c_string(&mut version, format_args!("IBVERBS_PRIVATE_{abi}"))?;
        object
            .symbol(symbol, Some(private))
            .or_else(|| object.symbol(symbol, Some(c"IBVERBS_1.1")))
    };
    // SAFETY: `find` gives libc's `ioctl`, or else libibverbs' own function, and libibverbs is of `release`.
    let library = unsafe { Library::resolve(release, find) }
        .map_err(|symbol| Mismatch::Lacks(number, symbol))?;
    if probe(&library) {
        Ok(library)
    } else {
        Err(Mismatch::Layout(number))
    }
}

/// `ioctl` with a fixed prototype. It is in [`Library`] so that tests can replace every call to the kernel.
///
/// # Safety
///
/// `argument` is what `request` takes, and the kernel may write wherever it points.
unsafe extern "C" fn plain_ioctl(
    fd: c_int,
    request: libc::c_ulong,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: our caller passes the `argument` that `request` takes.
    unsafe { libc::ioctl(fd, request as _, argument) }
}

fn release_of(object: &SharedObject) -> Option<u32> {
    let function = object.symbol(c"ibv_open_device", None)?;
    // SAFETY: `object` keeps the library loaded.
    let path = unsafe { path_of(function.as_ptr()) }?;
    let mut real = [0u8; libc::PATH_MAX as usize];
    // SAFETY: the buffer has the PATH_MAX bytes that `realpath` needs.
    NonNull::new(unsafe { libc::realpath(path.as_ptr(), real.as_mut_ptr().cast()) })?;
    release::from_path(CStr::from_bytes_until_nul(&real).ok()?.to_bytes())
}

/// Checks the release's layout: has `verbs_set_ops` copy numbers into scratch memory, and sees where they land.
fn probe(library: &Library) -> bool {
    /// Far more words than any of the three structures has.
    const ROOM: usize = 4 * OPERATIONS.len();
    let table: [usize; ROOM] = std::array::from_fn(|slot| slot + 1);
    let mut private = [0usize; 2 * ROOM];
    // Every word points to `private`, so the function finds that wherever this release keeps the pointer.
    let mut context = [private.as_mut_ptr() as usize; ROOM];
    // SAFETY: the function only copies pointers, between tables that are larger than it expects.
    unsafe { library.set_ops(context.as_mut_ptr().cast(), table.as_ptr().cast()) };

    let release = library.release;
    let public_ops = (release.context_offset() + std::mem::offset_of!(abi::IbvContext, ops))
        / size_of::<usize>();
    let post_send = release.operations().position(|name| name == "post_send");
    private.iter().max() == Some(&release.operations().count())
        && Some(context[public_ops + PUBLIC_POST_SEND]) == post_send.map(|slot| slot + 1)
}

impl Library {
    /// Gives a context its operations. `find` knows them by name.
    ///
    /// # Safety
    ///
    /// `context` came from `init_context`, and each function has the prototype that goes with its name.
    pub unsafe fn install(
        &self,
        context: &abi::IbvContext,
        find: impl Fn(&str) -> Option<*const ()>,
    ) {
        let mut table = [ptr::null(); OPERATIONS.len()];
        for (slot, name) in table.iter_mut().zip(self.release.operations()) {
            *slot = find(name).unwrap_or(ptr::null());
        }
        // SAFETY: `init_context` has sized the context for this release, and the table has room for any.
        unsafe { self.set_ops(self.extended(context), table.as_ptr()) };
    }
}
