//! A *slab*: one mapping, cut into rings of one size.

use std::ffi::c_int;
use std::ptr::NonNull;

use super::mapping::Mapping;
use crate::os::{Process, page_size};

/// The most rings in a slab.
pub const MOST_RINGS: usize = 512;
const WORD: usize = u64::BITS as usize;

pub struct Slab {
    pub memory: Mapping,
    /// A forked child may lack the pages, so it takes no ring from a slab that it has inherited.
    pub owner: Process,
    pub ring_bytes: usize,
    pub rings: usize,
    used: usize,
    /// Whether the kernel has been asked to fill the slab with huge pages.
    wants_huge_pages: bool,
    /// One bit for each ring that is in use. The others are zeroed.
    in_use: [u64; MOST_RINGS / WORD],
}

impl Slab {
    /// `memory` is zeroed, and has room for a ring.
    pub fn new(memory: Mapping, ring_bytes: usize, wants_huge_pages: bool) -> Self {
        let mut slab = Self {
            rings: MOST_RINGS.min(memory.length() / ring_bytes),
            memory,
            owner: Process::current(),
            ring_bytes,
            used: 0,
            wants_huge_pages: false,
            in_use: [0; MOST_RINGS / WORD],
        };
        if slab.rings > 1 && slab.memory.length() > page_size() {
            slab.ask_for_huge_pages(wants_huge_pages);
        }
        slab
    }

    /// Returns whether the kernel took the advice.
    ///
    /// # Safety
    ///
    /// The range is within the slab, and if the advice changes its bytes then nobody is using them.
    unsafe fn advise(&self, offset: usize, bytes: usize, advice: c_int) -> bool {
        let start = self.memory.start().as_ptr().wrapping_add(offset);
        // SAFETY: our caller gives a range within the slab, and changes no bytes that are in use.
        unsafe { libc::madvise(start.cast(), bytes, advice) == 0 }
    }

    /// Asks for huge pages, or forbids them. Where they are the default, one ring in use would keep a whole one.
    fn ask_for_huge_pages(&mut self, wanted: bool) {
        let advice = match wanted {
            true => libc::MADV_HUGEPAGE,
            false => libc::MADV_NOHUGEPAGE,
        };
        // SAFETY: the range is the whole slab, and this advice changes no byte.
        unsafe { self.advise(0, self.memory.length(), advice) };
        self.wants_huge_pages = wanted;
    }

    /// Marks a free ring as used, and returns it. Unless `resident`, each page takes memory only once it is used.
    pub fn take(&mut self, resident: bool) -> Option<NonNull<u8>> {
        (self.used < self.rings).then_some(())?;
        let word = self.in_use.iter().position(|&word| word != u64::MAX)?;
        let bit = self.in_use[word].trailing_ones() as usize;
        self.in_use[word] |= 1 << bit;
        self.used += 1;
        let (offset, page) = ((word * WORD + bit) * self.ring_bytes, page_size());
        // SAFETY: some ring was free, so the offset is that of a ring of the slab, which is zeroed and now ours.
        unsafe {
            let ring = self.memory.start().add(offset);
            if resident {
                if self.rings > 1 && self.ring_bytes > page && !self.wants_huge_pages {
                    // One call costs less than a fault for each page. Linux has had it since 5.14.
                    self.advise(offset, self.ring_bytes, libc::MADV_POPULATE_WRITE);
                }
                (0..self.ring_bytes)
                    .step_by(page)
                    .for_each(|at| ring.add(at).write_volatile(0));
            }
            Some(ring)
        }
    }

    /// Frees the ring at `offset`, and returns its pages to the system unless another ring shares them. Returns
    /// whether it was the last in use. The slab must then be dropped, since that ring has not been zeroed.
    ///
    /// # Safety
    ///
    /// The ring came from [`Self::take`] and is not used again, and the slab is this process's.
    #[must_use]
    pub unsafe fn free(&mut self, offset: usize) -> bool {
        let ring = offset / self.ring_bytes;
        self.in_use[ring / WORD] &= !(1 << (ring % WORD));
        self.used -= 1;
        if self.used == 0 {
            return true;
        }
        if self.wants_huge_pages {
            // The kernel would otherwise fill the gap again, to make a huge page of what is left.
            self.ask_for_huge_pages(false);
        }
        let page = page_size();
        let (first, bytes) = (offset - offset % page, self.ring_bytes.max(page));
        let is_used = |ring: usize| self.in_use[ring / WORD] >> (ring % WORD) & 1 != 0;
        let mut on_the_page =
            first / self.ring_bytes..self.rings.min((first + bytes) / self.ring_bytes);
        // SAFETY: the ring is unused, and its pages are given up only if no ring in them is in use.
        unsafe {
            // Locked pages cannot be given up.
            if on_the_page.any(is_used) || !self.advise(first, bytes, libc::MADV_DONTNEED) {
                (self.memory.start().add(offset)).write_bytes(0, self.ring_bytes);
            }
        }
        false
    }
}
