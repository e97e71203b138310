//! The system calls that the tests make behind libibverbs's back.

use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use hns_kernel_abi::hns::{AllocContext, AllocContextResp, DRIVER_ID, ResetState};
use hns_kernel_abi::uverbs::ioctl::{Attr, IoctlHdr, RDMA_VERBS_IOCTL};
use hns_kernel_abi::uverbs::{CmdHdr, GetContext, GetContextResp, command};
use hns_verbs::{Context, page_size};
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Runs `body` in a child, with a stream to its parent. The child fails if `body` panics.
pub fn fork(body: impl FnOnce(&UnixStream)) -> (Pid, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    // SAFETY: the only other thread is the harness's, which waits with no lock held.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => (child, ours),
        ForkResult::Child => {
            drop(ours);
            let failed = catch_unwind(AssertUnwindSafe(|| body(&theirs))).is_err();
            // SAFETY: takes no pointer.
            unsafe { libc::_exit(failed.into()) }
        }
    }
}

#[track_caller]
pub fn succeeds(child: Pid) {
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

/// Writes a command that has no reply.
pub fn write(
    context: &Context,
    command: u32,
    request: &(impl IntoBytes + Immutable),
) -> nix::Result<()> {
    let in_words = ((size_of::<CmdHdr>() + size_of_val(request)) / 4) as u16;
    let message = [
        CmdHdr {
            command,
            in_words,
            out_words: 0,
        }
        .as_bytes(),
        request.as_bytes(),
    ]
    .concat();
    // SAFETY: the pointer and length are those of `message`.
    Errno::result(unsafe {
        libc::write(context.command_fd(), message.as_ptr().cast(), message.len())
    })
    .map(drop)
}

/// Calls a method. The addresses in `attributes` must be the caller's to have written.
pub fn ioctl(
    context: &Context,
    object_id: u16,
    method_id: u16,
    attributes: &[Attr],
) -> nix::Result<()> {
    let header = IoctlHdr {
        length: (size_of::<IoctlHdr>() + size_of_val(attributes)) as u16,
        object_id,
        method_id,
        num_attrs: attributes.len() as u16,
        driver_id: DRIVER_ID,
        ..Default::default()
    };
    let mut message = [header.as_bytes(), attributes.as_bytes()].concat();
    // SAFETY: the message is as long as its header says.
    Errno::result(unsafe {
        libc::ioctl(
            context.command_fd(),
            RDMA_VERBS_IOCTL.into(),
            message.as_mut_ptr(),
        )
    })
    .map(drop)
}

/// Whether the device file can be mapped there.
pub fn can_map(context: &Context, offset: i64, length: usize) -> bool {
    write_mapped(context, offset, length, &[])
}

/// Writes `bytes` to the start of such a mapping, if there can be one.
pub fn write_mapped(context: &Context, offset: i64, length: usize, bytes: &[u8]) -> bool {
    assert!(bytes.len() <= length);
    let fd = context.command_fd();
    // SAFETY: a new mapping, which has room for the bytes.
    unsafe {
        let mapping = libc::mmap(
            ptr::null_mut(),
            length,
            libc::PROT_WRITE,
            libc::MAP_SHARED,
            fd,
            offset,
        );
        if mapping == libc::MAP_FAILED {
            return false;
        }
        ptr::copy(bytes.as_ptr(), mapping.cast(), bytes.len());
        libc::munmap(mapping, length) == 0
    }
}

/// Opens a context without a provider, and returns the driver's reply.
pub fn open_context() -> (File, AllocContextResp) {
    const CORE: usize = size_of::<GetContextResp>();
    let path = "/dev/infiniband/uverbs0";
    let mut file = File::options().read(true).write(true).open(path).unwrap();
    let mut reply = [0u8; CORE + size_of::<AllocContextResp>()];
    let response = reply.as_mut_ptr().expose_provenance() as u64;
    let (core, driver) = (GetContext { response }, AllocContext::default());
    let header = CmdHdr {
        command: command::GET_CONTEXT,
        in_words: ((size_of::<CmdHdr>() + size_of_val(&core) + size_of_val(&driver)) / 4) as u16,
        out_words: (reply.len() / 4) as u16,
    };
    file.write_all(&[header.as_bytes(), core.as_bytes(), driver.as_bytes()].concat())
        .unwrap();
    (file, FromBytes::read_from_bytes(&reply[CORE..]).unwrap())
}

/// A context's reset page. It is never unmapped.
pub struct ResetPage {
    start: *mut libc::c_void,
    _context: File,
}

impl ResetPage {
    pub fn map(context: File, key: u64) -> Self {
        let (null, fd) = (ptr::null_mut(), context.as_raw_fd());
        let (rights, flags) = (libc::PROT_READ, libc::MAP_SHARED);
        // SAFETY: a new mapping.
        let start = unsafe { libc::mmap(null, page_size(), rights, flags, fd, key as i64) };
        assert_ne!(start, libc::MAP_FAILED);
        Self {
            start,
            _context: context,
        }
    }

    pub fn read(&self) -> ResetState {
        // SAFETY: the page is mapped, and starts with plain data.
        unsafe { self.start.cast::<ResetState>().read_volatile() }
    }

    pub fn make_writable(&self) -> nix::Result<()> {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the mapping is ours, and stays readable.
        Errno::result(unsafe { libc::mprotect(self.start, page_size(), rights) }).map(drop)
    }
}

/// Sets the action for SIGSEGV, and returns the old one.
pub fn on_fault(handler: SigHandler) -> SigHandler {
    // SAFETY: the tests' handlers only call `_exit`.
    unsafe {
        sigaction(
            Signal::SIGSEGV,
            &SigAction::new(handler, SaFlags::empty(), SigSet::all()),
        )
    }
    .unwrap()
    .handler()
}

/// The status with which [`exit_on_signal`] exits.
pub const HANDLED: c_int = 42;

pub extern "C" fn exit_on_signal(_: c_int) {
    // SAFETY: takes no pointer.
    unsafe { libc::_exit(HANDLED) }
}

/// Stores to a page with these rights, which faults.
pub fn crash(protection: c_int) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the page is nobody else's, and the store never completes.
    unsafe {
        libc::mmap(ptr::null_mut(), 1, protection, flags, -1, 0)
            .cast::<u64>()
            .write_volatile(1)
    }
}
