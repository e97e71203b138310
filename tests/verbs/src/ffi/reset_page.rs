//! The kernel's reset page, reached without a provider.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr;

use hns_kernel_abi::hns::{AllocContext, AllocContextResp, ResetState};
use hns_kernel_abi::uverbs::{CmdHdr, GetContext, GetContextResp, command};

use super::last_errno;
use crate::{Result, page_size};

/// A context of the first device, and its reset page. The page is never unmapped.
pub struct ResetPage {
    context: File,
    key: u64,
    start: *mut libc::c_void,
}

impl ResetPage {
    /// Gives `None` if the kernel offers none.
    pub fn open() -> Option<Self> {
        #[repr(C)]
        struct Request(CmdHdr, GetContext, AllocContext);
        #[repr(C)]
        #[derive(Default)]
        struct Reply(GetContextResp, AllocContextResp);

        let path = "/dev/infiniband/uverbs0";
        let context = File::options().read(true).write(true).open(path);
        let (context, mut reply) = (context.expect(path), Reply::default());
        let header = CmdHdr {
            command: command::GET_CONTEXT,
            in_words: (size_of::<Request>() / 4) as u16,
            out_words: (size_of::<Reply>() / 4) as u16,
        };
        let response = (&raw mut reply).expose_provenance() as u64;
        let request = Request(header, GetContext { response }, AllocContext::default());
        let (bytes, len) = ((&raw const request).cast(), size_of::<Request>());
        // SAFETY: the kernel reads the request, and writes no more than the header says to the reply.
        let written = unsafe { libc::write(context.as_raw_fd(), bytes, len) };
        assert_eq!(written, len as isize, "{:?}", last_errno());

        let key = Some(reply.1.reset_mmap_key).filter(|key| *key != 0)?;
        let start = map(&context, key, libc::PROT_READ).expect("mapping the reset page");
        Some(Self {
            context,
            key,
            start,
        })
    }

    /// What it says now.
    pub fn read(&self) -> ResetState {
        // SAFETY: the page is mapped, and starts with plain data.
        unsafe { self.start.cast::<ResetState>().read_volatile() }
    }

    /// Whether a new mapping of it, or this one, can be made writable.
    pub fn can_be_written(&self) -> bool {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the mapping is ours, and stays readable.
        let upgraded = unsafe { libc::mprotect(self.start, page_size(), rights) } == 0;
        upgraded || map(&self.context, self.key, rights).is_ok()
    }
}

fn map(context: &File, key: u64, rights: libc::c_int) -> Result<*mut libc::c_void> {
    let (anywhere, fd) = (ptr::null_mut(), context.as_raw_fd());
    // SAFETY: a new mapping.
    match unsafe {
        libc::mmap(
            anywhere,
            page_size(),
            rights,
            libc::MAP_SHARED,
            fd,
            key as i64,
        )
    } {
        libc::MAP_FAILED => Err(last_errno()),
        start => Ok(start),
    }
}
