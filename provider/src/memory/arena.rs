//! A context's rings, many to a mapping, since a process may have only `vm.max_map_count` of those.
//!
//! A *slab* is one mapping, cut into rings of one size. A ring takes memory only while it is in
//! use, unless the process has locked its memory. For that case a new slab adds only a fraction to
//! the rings of its size that exist.
//!
//! Queues' arrays of `wr_id`s are rings here too, so that their memory leaves the process when they
//! do. The smaller ones share pages.

use std::ffi::c_int;
use std::ptr::NonNull;

use super::mapping::Unforked;
use crate::errno::Result;
use crate::heap::try_slice;
use crate::libibverbs::Library;
use crate::os::page_size;
use crate::sync::Mutex;

/// A new slab has one ring for so many that exist.
const GROWTH_DIVISOR: usize = 8;
/// The largest slab of several rings.
const LARGEST_SLAB: usize = 64 << 20;

pub struct Arena {
    pub(super) library: &'static Library,
    /// Oldest first. They are few: some 70 for 100,000 rings of one page.
    slabs: Mutex<Vec<Slab>>,
}

struct Slab {
    memory: Unforked,
    ring_bytes: usize,
    rings: usize,
    /// The offsets of the free rings, all of which are zeroed. It has room for every ring.
    free: Vec<usize>,
    /// How many rings each page has in use, if they are smaller than a page.
    sharers: Box<[u16]>,
}

impl Slab {
    fn new(library: &'static Library, ring_bytes: usize, rings: usize) -> Result<Self> {
        let (page, mut free) = (page_size(), Vec::new());
        let bytes = (rings * ring_bytes).next_multiple_of(page);
        let rings = bytes / ring_bytes;
        let sharers = try_slice(if ring_bytes < page { bytes / page } else { 0 }, || 0)?;
        free.try_reserve_exact(rings)?;
        free.extend((0..rings).rev().map(|ring| ring * ring_bytes));
        let slab = Self {
            memory: Unforked::new(library, bytes, rings == 1)?,
            ring_bytes,
            rings,
            free,
            sharers,
        };
        if rings > 1 && bytes > page {
            // One ring in use would otherwise keep a whole huge page.
            // SAFETY: this advice changes no byte.
            unsafe { slab.advise(0, bytes, libc::MADV_NOHUGEPAGE) };
        }
        Ok(slab)
    }

    /// Returns whether the kernel took the advice.
    ///
    /// # Safety
    ///
    /// The range is within the slab, and if the advice changes its bytes then nobody is using them.
    unsafe fn advise(&self, offset: usize, bytes: usize, advice: c_int) -> bool {
        let start = self.memory.pages.start().as_ptr().wrapping_add(offset);
        // SAFETY: the caller's promise.
        unsafe { libc::madvise(start.cast(), bytes, advice) == 0 }
    }

    fn take(&mut self) -> Option<NonNull<u8>> {
        let offset = self.free.pop()?;
        // SAFETY: the offset is a ring's, and this advice changes no byte.
        unsafe {
            if let Some(sharers) = self.sharers.get_mut(offset / page_size()) {
                *sharers += 1;
            } else if self.rings > 1 {
                // The pages are about to be pinned or written, so they might as well come at once.
                self.advise(offset, self.ring_bytes, libc::MADV_POPULATE_WRITE);
            }
            Some(self.memory.pages.start().add(offset))
        }
    }

    /// Zeroes a ring, and gives up the pages that no other has a part of.
    ///
    /// # Safety
    ///
    /// Nobody is using the ring at `offset`.
    unsafe fn clear(&mut self, offset: usize) {
        let page = page_size();
        let shared = self.sharers.get_mut(offset / page).is_some_and(|sharers| {
            *sharers -= 1;
            *sharers != 0
        });
        let (first, bytes) = (offset - offset % page, self.ring_bytes.max(page));
        // SAFETY: the caller's promise, and the count.
        unsafe {
            // Locked pages cannot be given up.
            if shared || !self.advise(first, bytes, libc::MADV_DONTNEED) {
                (self.memory.pages.start().add(offset)).write_bytes(0, self.ring_bytes);
            }
        }
    }

    fn offset_of(&self, ring: NonNull<u8>) -> Option<usize> {
        let pages = &self.memory.pages;
        (ring.addr().get().checked_sub(pages.start().addr().get()))
            .filter(|&offset| offset < pages.length())
    }
}

impl Arena {
    pub fn new(library: &'static Library) -> Self {
        Self {
            library,
            slabs: Mutex::default(),
        }
    }

    /// Zeroed memory. `bytes` is a power of two, or a whole number of the system's pages.
    pub fn take(&self, bytes: usize) -> Result<NonNull<u8>> {
        let mut slabs = self.slabs.lock();
        loop {
            let mut existing = 0;
            for slab in slabs.iter_mut().filter(|slab| slab.ring_bytes == bytes) {
                if let Some(ring) = slab.take() {
                    return Ok(ring);
                }
                existing += slab.rings;
            }
            slabs.try_reserve(1)?;
            let slab = match (existing / GROWTH_DIVISOR).min(LARGEST_SLAB / bytes) {
                0 | 1 => Slab::new(self.library, bytes, 1),
                // A limit on locked memory may leave room for one ring, but not for a slab.
                rings => Slab::new(self.library, bytes, rings)
                    .or_else(|_| Slab::new(self.library, bytes, 1)),
            };
            slabs.push(slab?);
        }
    }

    /// # Safety
    ///
    /// `ring` came from [`Self::take`], and is not used again.
    pub unsafe fn give_back(&self, ring: NonNull<u8>) {
        let mut slabs = self.slabs.lock();
        let mut places = slabs.iter().map(|slab| slab.offset_of(ring)).enumerate();
        let (index, offset) = places
            .find_map(|(index, offset)| Some((index, offset?)))
            .expect("a ring of this arena");
        let slab = &mut slabs[index];
        slab.free.push(offset);
        if slab.free.len() == slab.rings {
            return drop(slabs.remove(index));
        }
        // SAFETY: the caller's promise.
        unsafe { slab.clear(offset) };
    }
}
