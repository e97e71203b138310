//! The requests that a queue has posted, and that its CQ has yet to complete.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicU64 as Id;

use crate::errno::{Errno, Result};
use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

const CACHE_LINE: usize = 64;

/// Stands in for the ids of a queue that has none, so that no completion can lead astray.
static NO_ID: Id = Id::new(0);

#[repr(C)]
#[doc(alias = "hns_roce_wq")]
pub struct Outstanding {
    /// How many requests have been completed since the last reset.
    tail: AtomicU64,
    /// The `wr_id` of each slot. The poster writes one before the doorbell, the poller reads it
    /// after the completion. A DCA QP has them only while it needs them.
    ids: Cell<*mut Id>,
    /// One less than there are ids.
    mask: Cell<u64>,
}

// SAFETY: only `unsafe` methods reach the cells, and their conditions keep writers from readers.
unsafe impl Sync for Outstanding {}
// SAFETY: the ids are its own.
unsafe impl Send for Outstanding {}

impl Default for Outstanding {
    fn default() -> Self {
        Self {
            tail: AtomicU64::new(0),
            ids: Cell::new(none()),
            mask: Cell::new(0),
        }
    }
}

fn none() -> *mut Id {
    ptr::from_ref(&NO_ID).cast_mut()
}

fn layout(mask: u64) -> Layout {
    let bytes = ((mask as usize + 1) * size_of::<Id>()).next_multiple_of(CACHE_LINE);
    Layout::from_size_align(bytes, CACHE_LINE).expect("a small array")
}

impl Outstanding {
    /// Completes the oldest request. Returns its id.
    ///
    /// # Safety
    ///
    /// The poster is not changing the ids' memory meanwhile. It never does while a request is
    /// outstanding, so a completion from the device is proof enough.
    #[inline(always)]
    pub unsafe fn complete_next(&self) -> u64 {
        let tail = self.tail.load(Relaxed);
        // SAFETY: the caller's promise.
        let id = unsafe { self.id(tail & self.mask.get()) };
        self.tail.store(tail + 1, Release);
        id
    }

    /// Completes the request in slot `index`, and the unsignalled ones before it. Returns its id.
    ///
    /// # Safety
    ///
    /// As for [`Self::complete_next`].
    #[inline(always)]
    pub unsafe fn complete_through(&self, index: u32) -> u64 {
        let mask = self.mask.get();
        let slot = u64::from(index) & mask;
        // SAFETY: the caller's promise.
        let id = unsafe { self.id(slot) };
        let tail = self.tail.load(Relaxed);
        let skipped = slot.wrapping_sub(tail) & mask;
        self.tail.store(tail + skipped + 1, Release);
        id
    }

    /// # Safety
    ///
    /// As for [`Self::complete_next`], and `slot` has been masked.
    #[inline(always)]
    unsafe fn id(&self, slot: u64) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { (*self.ids.get().add(slot as usize)).load(Relaxed) }
    }

    /// The number of the oldest request. Whoever has freed the slots before it is done with them.
    #[inline(always)]
    pub fn tail(&self) -> u64 {
        self.tail.load(Acquire)
    }

    pub(super) fn rewind(&self) {
        self.tail.store(0, Relaxed);
    }

    /// Where the `depth` ids start. They are allocated unless they are there.
    ///
    /// # Safety
    ///
    /// The caller is the poster, and `depth` is always the same, and not 0.
    #[inline(always)]
    pub(super) unsafe fn provide_ids(&self, depth: u32) -> Result<*const Id> {
        let mut ids = self.ids.get();
        if ids == none() {
            // SAFETY: the layout is not empty.
            ids = unsafe { alloc_zeroed(layout(u64::from(depth) - 1)) }.cast();
            if ids.is_null() {
                return Err(Errno::ENOMEM);
            }
            self.ids.set(ids);
            self.mask.set(u64::from(depth) - 1);
        }
        Ok(ids)
    }

    /// # Safety
    ///
    /// The caller is the poster, and its free run is closed.
    pub(super) unsafe fn free_ids(&self) {
        let (mask, ids) = (self.mask.replace(0), self.ids.replace(none()));
        if ids != none() {
            // SAFETY: `provide_ids` allocated it with this layout.
            unsafe { dealloc(ids.cast(), layout(mask)) }
        }
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        // SAFETY: there is no poster any more.
        unsafe { self.free_ids() }
    }
}
