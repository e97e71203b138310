//! One mapping of the process: anonymous, or the device's.

use std::alloc::Layout;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use allocator_api2::alloc::{AllocError, Allocator};
use libc::{
    MAP_ANONYMOUS, MAP_FIXED, MAP_POPULATE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE,
};

use crate::errno::{Errno, Result};
use crate::os::uncancellable;

/// Mapped pages, unmapped when dropped.
pub struct Mapping {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: a mapping belongs to the whole process, so any thread may use and unmap it.
unsafe impl Send for Mapping {}
// SAFETY: it gives out its bytes only as raw pointers and atomics.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(length: usize, protection: c_int, flags: c_int, fd: c_int, offset: u64) -> Result<Self> {
        let offset = offset as libc::off_t;
        // SAFETY: no caller passes MAP_FIXED, so the kernel picks an unused address.
        let map = || unsafe { libc::mmap(ptr::null_mut(), length, protection, flags, fd, offset) };
        NonNull::new(uncancellable(map))
            .filter(|start| start.as_ptr() != libc::MAP_FAILED)
            .map(|start| Self {
                start: start.cast(),
                length,
            })
            .ok_or_else(Errno::last)
    }

    /// Zeroed pages. Unless `resident`, each takes memory only once it is used.
    pub fn anonymous(length: usize, resident: bool) -> Result<Self> {
        let populate = if resident { MAP_POPULATE } else { 0 };
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | populate;
        Self::new(length, PROT_READ | PROT_WRITE, flags, -1, 0)
    }

    /// Zeroed pages that start at a multiple of `alignment`, which like `length` is a whole number of pages.
    pub fn aligned(length: usize, alignment: usize) -> Result<Self> {
        let whole = ManuallyDrop::new(Self::anonymous(length + alignment, false)?);
        let before = whole.start.align_offset(alignment);
        let part = |offset, length| Self {
            // SAFETY: the three parts below lie within `whole`, since `before` is less than `alignment`.
            start: unsafe { whole.start.add(offset) },
            length,
        };
        // This unmaps both ends.
        drop((before != 0).then(|| part(0, before)));
        drop(part(before + length, alignment - before));
        Ok(part(before, length))
    }

    /// Zeroed pages that are zeros again in a forked child. A fork then neither copies them nor takes them
    /// from the device, and the child cannot fault on their addresses.
    pub fn wiped_on_fork(length: usize) -> Result<Self> {
        let pages = Self::anonymous(length, false)?;
        // Only an emulator refuses this, and then the child gets a copy.
        // SAFETY: the pages are new, and the advice changes no byte in this process.
        unsafe { libc::madvise(pages.start.as_ptr().cast(), length, libc::MADV_WIPEONFORK) };
        Ok(pages)
    }

    /// A page of `fd` that cannot be accessed, and only shows in the process's list of mappings.
    pub fn inaccessible(fd: c_int) -> Result<Self> {
        Self::new(1, libc::PROT_NONE, MAP_SHARED, fd, 0)
    }

    /// What a driver offers at `offset` of its file.
    pub fn device(fd: c_int, offset: u64, length: usize) -> Result<Self> {
        Self::new(length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset)
    }

    /// What a driver offers at `offset` of its file, for pages that only the kernel writes.
    pub fn read_only(fd: c_int, offset: u64, length: usize) -> Result<Self> {
        Self::new(length, PROT_READ, MAP_SHARED, fd, offset)
    }

    /// Replaces [read-only](Self::read_only) pages with private ones that start with `word`. If there is no
    /// memory for that, the old pages stay.
    pub fn replace_first_word(&self, word: u64) {
        let (start, protection) = (self.start.as_ptr().cast(), PROT_READ | PROT_WRITE);
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        // SAFETY: the range is ours, and is replaced in one step, so a reader always finds a page.
        let map = || unsafe { libc::mmap(start, self.length, protection, flags, -1, 0) };
        if uncancellable(map) == start {
            self.shared_words()[0].store(word, Relaxed);
        }
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// How far into the pages `address` is, if it is within them.
    pub fn offset_of(&self, address: *const u8) -> Option<usize> {
        (address.addr().checked_sub(self.start.addr().get())).filter(|&offset| offset < self.length)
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
        // SAFETY: the range is this mapping's, and whoever keeps a pointer into it has to keep it alive.
        uncancellable(|| unsafe { libc::munmap(self.start.as_ptr().cast(), self.length) });
    }
}

/// Gives each allocation a mapping of its own. Unlike `malloc`, it may be used in a signal handler.
#[derive(Clone, Copy)]
pub(super) struct Mmap;

// SAFETY: each block is a new mapping, which stays until it is deallocated. It is aligned to a page, and
// a layout that needs more is refused.
unsafe impl Allocator for Mmap {
    fn allocate(&self, layout: Layout) -> std::result::Result<NonNull<[u8]>, AllocError> {
        if layout.align() > hns_hw::PAGE_SIZE {
            return Err(AllocError);
        }
        let pages = Mapping::anonymous(layout.size(), false).or(Err(AllocError))?;
        let start = ManuallyDrop::new(pages).start;
        Ok(NonNull::slice_from_raw_parts(start, layout.size()))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        let length = layout.size();
        drop(Mapping { start, length });
    }
}
