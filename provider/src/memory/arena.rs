//! Rings, many to a mapping, since a process may have only `vm.max_map_count` of those.
//!
//! A ring takes memory only while it is in use, unless the process has locked its memory. To limit the waste in
//! that case, a new [slab](super::slab) has about an eighth as many rings as those of its size already have.
//!
//! A context's arena makes two exceptions, since faulting pages in is most of what creating a queue costs. It
//! keeps the last few freed rings for reuse, and it puts further rings of a much-used size on huge pages.
//!
//! Queues' arrays of `wr_id`s count as rings here, so that freeing one returns its memory to the system.
//! The smaller ones share pages.
//!
//! An arena never calls `malloc`. The DCA pool has one of its own, for its tables too, because it
//! works within posts, and a post may come from a signal handler that has interrupted `malloc`.

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};
use allocator_api2::vec::Vec;
use hns_hw::PAGE_SIZE;

use super::mapping::{Mapping, Mmap};
use super::slab::{MOST_RINGS, Slab};
use crate::errno::Result;
use crate::heap::Ref;
use crate::libibverbs::Library;
use crate::os::{Process, page_size};
use crate::sync::{Mutex, MutexGuard};

/// A new slab has the number of existing rings of its size, divided by this.
const GROWTH_DIVISOR: usize = 8;
/// The largest slab of several rings.
const LARGEST_SLAB: usize = 64 << 20;
/// Tables that are smaller take this much, so that they need few slabs.
const SMALLEST_TABLE: usize = 64;
/// The most memory in the slabs of freed rings that are kept.
const MOST_KEPT: usize = 1 << 20;
/// The size of a huge page where pages have 4 KiB. With larger pages it is 32 MiB or more, which is too much.
const HUGE_PAGE: usize = 2 << 20;
/// Rings of one size go on huge pages once they take this much. Each size may waste most of one huge page.
const HUGE_PAGES_FROM: usize = HUGE_PAGE;

pub type ArenaVec<T> = Vec<T, Ref<Arena>>;

pub struct Arena {
    /// Keeps the slabs from forked children after `ibv_fork_init`. The DCA pool's arena does without,
    /// since libibverbs takes a lock and calls `malloc` for that. A child finds its slabs zeroed.
    library: Option<&'static Library>,
    may_use_huge_pages: bool,
    rings: Mutex<Rings>,
}

struct Rings {
    /// Oldest first. They are few: some 250 for 100,000 rings of one page.
    slabs: Vec<Slab, Mmap>,
    /// Freed rings, oldest first, and the memory that they hold. Each is zeroed, but its slab counts it as in use.
    kept: Vec<KeptRing, Mmap>,
    kept_bytes: usize,
    /// The process that has kept them. A forked child may lack their pages.
    keeper: Process,
}

struct KeptRing {
    start: NonNull<u8>,
    bytes: usize,
    /// The size of its slab. The ring may be all that keeps the slab, with its locked or huge pages.
    held_bytes: usize,
}

// SAFETY: the ring is part of a mapping, which belongs to the whole process.
unsafe impl Send for KeptRing {}

impl Rings {
    /// The index of the slab that has `ring`, and the ring's offset in it.
    fn locate(&self, ring: NonNull<u8>) -> (usize, usize) {
        // A child's own slab may lie at the address of one that it did not inherit, so search from the newest.
        (self.slabs.iter().enumerate().rev())
            .find_map(|(index, slab)| Some((index, slab.memory.offset_of(ring.as_ptr())?)))
            .expect("a ring of this arena")
    }

    fn take_kept(&mut self, index: usize) -> NonNull<u8> {
        let ring = self.kept.remove(index);
        self.kept_bytes -= ring.held_bytes;
        ring.start
    }
}

impl Arena {
    /// With DCA, memory counts for more than speed, so such a context gets no huge pages.
    pub fn for_context(library: &'static Library, has_pool: bool) -> Self {
        Self::new(Some(library), !has_pool && page_size() == PAGE_SIZE)
    }

    pub fn for_pool() -> Self {
        Self::new(None, false)
    }

    fn new(library: Option<&'static Library>, may_use_huge_pages: bool) -> Self {
        Self {
            library,
            may_use_huge_pages,
            rings: Mutex::new(Rings {
                slabs: Vec::new_in(Mmap),
                kept: Vec::new_in(Mmap),
                kept_bytes: 0,
                keeper: Process::current(),
            }),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Rings> {
        let mut rings = self.rings.lock();
        if !rings.keeper.is_current() {
            rings.kept.clear();
            (rings.kept_bytes, rings.keeper) = (0, Process::current());
        }
        rings
    }

    /// Keeps pages from forked children, if the program has called `ibv_fork_init`.
    ///
    /// # Safety
    ///
    /// The range is the caller's own memory, and no forked child will use it.
    pub(super) unsafe fn dontfork(&self, start: NonNull<u8>, length: usize) -> Result<()> {
        // SAFETY: the range is our caller's own memory, which no child relies on having.
        let keep = |library: &Library| unsafe { library.dontfork(start.as_ptr().cast(), length) };
        self.library.map_or(Ok(()), keep)
    }

    /// # Safety
    ///
    /// [`Self::dontfork`] has succeeded for the pages.
    pub(super) unsafe fn dofork(&self, start: NonNull<u8>, length: usize) {
        if let Some(library) = self.library {
            // SAFETY: `dontfork` has succeeded for this range, and this undoes that one call.
            unsafe { library.dofork(start.as_ptr().cast(), length) };
        }
    }

    fn new_slab(&self, ring_bytes: usize, rings: usize, is_huge: bool) -> Result<Slab> {
        let bytes = (rings * ring_bytes).next_multiple_of(page_size());
        let memory = match self.library {
            Some(_) if is_huge => Mapping::aligned(bytes.next_multiple_of(HUGE_PAGE), HUGE_PAGE)?,
            Some(_) => Mapping::anonymous(bytes, rings == 1)?,
            None => Mapping::wiped_on_fork(bytes)?,
        };
        // SAFETY: the mapping is new and ours, and a child takes no ring from an inherited slab.
        unsafe { self.dontfork(memory.start(), memory.length()) }?;
        Ok(Slab::new(memory, ring_bytes, is_huge))
    }

    /// Makes a slab for rings of `bytes`. The present slabs have room for `existing` such rings.
    fn next_slab(&self, bytes: usize, existing: usize) -> Result<Slab> {
        let rings = (existing / GROWTH_DIVISOR).min(MOST_RINGS.min(LARGEST_SLAB / bytes));
        // Below 4 KiB, `MOST_RINGS` rings do not fill a huge page. Above 128 KiB, too much of the last may go unused.
        let suits_huge_pages = (HUGE_PAGE / MOST_RINGS..=HUGE_PAGE / 16).contains(&bytes);
        let is_huge =
            self.may_use_huge_pages && suits_huge_pages && existing * bytes >= HUGE_PAGES_FROM;
        let single = || self.new_slab(bytes, 1, false);
        match rings {
            0 | 1 => single(),
            // A limit on locked memory may leave room for one ring, but not for a slab.
            _ => (self.new_slab(bytes, rings, is_huge)).or_else(|_| single()),
        }
    }

    fn unmap(&self, slab: Slab) {
        // SAFETY: `dontfork` succeeded for the whole slab in `new_slab`.
        unsafe { self.dofork(slab.memory.start(), slab.memory.length()) };
    }

    /// Allocates a zeroed ring. `bytes` is a power of two, or a whole number of the system's pages.
    pub fn take(&self, bytes: usize) -> Result<NonNull<u8>> {
        let mut rings = self.lock();
        if let Some(index) = rings.kept.iter().rposition(|ring| ring.bytes == bytes) {
            return Ok(rings.take_kept(index));
        }
        loop {
            let (mut existing, suits) = (0, |slab: &&mut Slab| {
                slab.ring_bytes == bytes && slab.owner.is_current()
            });
            for slab in rings.slabs.iter_mut().filter(suits) {
                existing += slab.rings;
                // A context's rings are about to be pinned, and its ids must not make the first post wait for a fault.
                if let Some(ring) = slab.take(self.library.is_some()) {
                    return Ok(ring);
                }
            }
            rings.slabs.try_reserve(1)?;
            match self.next_slab(bytes, existing) {
                Ok(slab) => rings.slabs.push(slab),
                Err(errno) if rings.kept.is_empty() => return Err(errno),
                // Kept rings count against a limit on locked memory, so free them and try again.
                Err(_) => self.keep_at_most(&mut rings, 0),
            }
        }
    }

    /// # Safety
    ///
    /// `ring` came from [`Self::take`], and is not used again.
    pub unsafe fn give_back(&self, ring: NonNull<u8>) {
        let mut rings = self.lock();
        let slab = &rings.slabs[rings.locate(ring).0];
        if !slab.owner.is_current() {
            return;
        }
        let freed = KeptRing {
            start: ring,
            bytes: slab.ring_bytes,
            held_bytes: slab.memory.length(),
        };
        let may_keep = self.library.is_some() && freed.held_bytes <= MOST_KEPT;
        // SAFETY: our caller does not use the ring again, and its slab is this process's, as checked above.
        unsafe {
            if !may_keep || rings.kept.try_reserve(1).is_err() {
                return self.free(&mut rings, ring);
            }
            ring.write_bytes(0, freed.bytes);
        }
        rings.kept_bytes += freed.held_bytes;
        rings.kept.push(freed);
        self.keep_at_most(&mut rings, MOST_KEPT);
    }

    fn keep_at_most(&self, rings: &mut Rings, bytes: usize) {
        while rings.kept_bytes > bytes {
            let oldest = rings.take_kept(0);
            // SAFETY: nobody uses a kept ring, and its slab is this process's, since `lock` drops an ancestor's.
            unsafe { self.free(rings, oldest) };
        }
    }

    #[cfg(all(test, not(feature = "loom")))]
    pub fn mapped_bytes(&self) -> usize {
        let rings = self.lock();
        rings.slabs.iter().map(|slab| slab.memory.length()).sum()
    }

    /// # Safety
    ///
    /// `ring` is in use for a slab of this process's, is not kept, and is not used again.
    unsafe fn free(&self, rings: &mut Rings, ring: NonNull<u8>) {
        let (index, offset) = rings.locate(ring);
        // SAFETY: the ring is this slab's, and meets `free`'s other conditions, as this function requires.
        if unsafe { rings.slabs[index].free(offset) } {
            self.unmap(rings.slabs.remove(index));
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        for slab in self.rings.lock().slabs.drain(..) {
            match slab.owner.is_current() {
                true => self.unmap(slab),
                // An ancestor's slab may be missing here, and something else mapped at its address.
                false => std::mem::forget(slab),
            }
        }
    }
}

// SAFETY: a ring is the taker's until it is given back, and is aligned to a page or to its size,
// which is at least any alignment that is accepted. Every copy of the `Ref` leads to the same arena.
unsafe impl Allocator for Ref<Arena> {
    fn allocate(&self, layout: Layout) -> std::result::Result<NonNull<[u8]>, AllocError> {
        if layout.align() > PAGE_SIZE {
            return Err(AllocError);
        }
        let bytes = match layout.size().max(layout.align()).max(SMALLEST_TABLE) {
            bytes if bytes < page_size() => bytes.next_power_of_two(),
            bytes => bytes.next_multiple_of(page_size()),
        };
        let start = self.take(bytes).or(Err(AllocError))?;
        Ok(NonNull::slice_from_raw_parts(start, layout.size()))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, _: Layout) {
        // SAFETY: the trait's caller passes a block from `allocate`, and so from `take`, and stops using it.
        unsafe { self.give_back(start) }
    }
}
