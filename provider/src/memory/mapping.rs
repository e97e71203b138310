//! Whole pages: anonymous, the device's, or from the application's allocator.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use hns_kernel_abi::hns::DRIVER_ID;
use libc::{
    MAP_ANONYMOUS, MAP_NORESERVE, MAP_POPULATE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE,
};

use super::Ref;
use crate::abi;
use crate::domain::Domain;
use crate::errno::{Errno, Result};
use crate::libibverbs::Library;

/// `IBV_ALLOCATOR_USE_DEFAULT`.
const USE_DEFAULT: usize = usize::MAX;

pub fn system_page_size() -> usize {
    #[cfg(test)]
    if let Some(bytes) = crate::testing::PAGE_SIZE.get() {
        return bytes;
    }
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Mapped pages, unmapped when dropped.
pub struct Mapping {
    pub(super) start: NonNull<u8>,
    pub(super) length: usize,
}

impl Mapping {
    fn new(length: usize, protection: c_int, flags: c_int, fd: c_int, offset: u64) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                length,
                protection,
                flags,
                fd,
                offset as libc::off_t,
            )
        };
        match NonNull::new(start.cast()) {
            Some(pages) if start != libc::MAP_FAILED => Ok(Self {
                start: pages,
                length,
            }),
            _ => Err(Errno::last()),
        }
    }

    fn anonymous(length: usize, flags: c_int) -> Result<Self> {
        Self::new(
            length,
            PROT_READ | PROT_WRITE,
            MAP_PRIVATE | MAP_ANONYMOUS | flags,
            -1,
            0,
        )
    }

    /// Zeroed pages that take memory only once they are written.
    pub(super) fn sparse(length: usize) -> Result<Self> {
        let mapping = Self::anonymous(length, MAP_NORESERVE)?;
        // SAFETY: advice on our own pages. Without it one write could cost a huge page.
        unsafe { libc::madvise(mapping.start.as_ptr().cast(), length, libc::MADV_NOHUGEPAGE) };
        Ok(mapping)
    }

    /// What the driver offers at `offset` of its file.
    pub fn device(fd: c_int, offset: u64, length: usize) -> Result<Self> {
        Self::new(length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset)
    }

    /// The pages as words that the kernel changes too.
    pub fn shared_words(&self) -> &[AtomicU64] {
        // SAFETY: the pages are mapped and aligned, and atomics allow for the other writer.
        unsafe {
            std::slice::from_raw_parts(self.start.as_ptr().cast(), self.length / size_of::<u64>())
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and their owner has done with them.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.length) };
    }
}

/// What a [`Buffer`] is for. An [`Allocator`] sees it in the low half of its `resource_type`.
#[derive(Clone, Copy)]
pub enum Purpose {
    Qp = 1,
    Cq = 2,
    Srq = 3,
}

impl Purpose {
    fn resource_type(self) -> u64 {
        u64::from(DRIVER_ID) << u32::BITS | self as u64
    }
}

/// A parent domain's callbacks.
pub struct Allocator {
    pub allocate: abi::Allocate,
    pub free: abi::Free,
    pub argument: *mut c_void,
}

/// Zeroed pages for the device to reach, which a forked child does not share.
pub struct Buffer {
    pub(super) start: NonNull<u8>,
    pub(super) length: usize,
    library: &'static Library,
    /// The parent domain whose allocator gave the pages. It outlives them.
    lender: Option<(Ref<Domain>, Purpose)>,
}

impl Buffer {
    /// A ring, from `domain`'s allocator if it has one.
    pub fn ring(
        library: &'static Library,
        length: usize,
        domain: Option<Ref<Domain>>,
        purpose: Purpose,
    ) -> Result<Self> {
        let Some((domain, allocator)) = domain
            .as_ref()
            .and_then(|domain| Some((*domain, domain.allocator()?)))
        else {
            return Self::pinned_soon(library, length);
        };
        let page = system_page_size();
        let length = length.next_multiple_of(page);
        // SAFETY: the application's callback, called as ibv_alloc_parent_domain(3) describes.
        let start = unsafe {
            (allocator.allocate)(
                &domain,
                allocator.argument,
                length,
                page,
                purpose.resource_type(),
            )
        };
        if start as usize == USE_DEFAULT {
            return Self::pinned_soon(library, length);
        }
        let start = NonNull::new(start.cast::<u8>()).ok_or(Errno::ENOMEM)?;
        let lender = Some((domain, purpose));
        if start.as_ptr() as usize % page != 0 {
            release(start, length, lender);
            return Err(Errno::EINVAL);
        }
        // SAFETY: the allocator gave us `length` bytes.
        unsafe { start.write_bytes(0, length) };
        Self::keep_from_children(library, start, length, lender)
    }

    /// Pages that the kernel is about to pin, and so might as well fault in at once.
    pub fn pinned_soon(library: &'static Library, length: usize) -> Result<Self> {
        Self::mapped(library, length, MAP_POPULATE)
    }

    pub(super) fn mapped(library: &'static Library, length: usize, flags: c_int) -> Result<Self> {
        let length = length.next_multiple_of(system_page_size());
        let mapping = std::mem::ManuallyDrop::new(Mapping::anonymous(length, flags)?);
        Self::keep_from_children(library, mapping.start, length, None)
    }

    fn keep_from_children(
        library: &'static Library,
        start: NonNull<u8>,
        length: usize,
        lender: Option<(Ref<Domain>, Purpose)>,
    ) -> Result<Self> {
        library
            .dontfork(start.as_ptr().cast(), length)
            .inspect_err(|_| release(start, length, lender))?;
        Ok(Self {
            start,
            length,
            library,
            lender,
        })
    }

    /// The address, for telling the kernel.
    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    pub fn length(&self) -> usize {
        self.length
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.library.dofork(self.start.as_ptr().cast(), self.length);
        release(self.start, self.length, self.lender);
    }
}

fn release(start: NonNull<u8>, length: usize, lender: Option<(Ref<Domain>, Purpose)>) {
    match lender
        .as_ref()
        .and_then(|(domain, purpose)| Some((domain, domain.allocator()?, purpose)))
    {
        // SAFETY: the pages came from this allocator, with the same arguments.
        Some((domain, allocator, purpose)) => unsafe {
            (allocator.free)(
                domain,
                allocator.argument,
                start.as_ptr().cast(),
                purpose.resource_type(),
            );
        },
        None => drop(Mapping { start, length }),
    }
}
