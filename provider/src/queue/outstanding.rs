//! The requests that a queue has posted, and that its CQ has yet to complete.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64 as Id;

use crate::errno::Result;
use crate::memory::Arena;
use crate::registry::address_of;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release, fence, thread_fence};

/// The only id of a queue that has none allocated, so that a stray completion still reads valid memory.
static NO_ID: Id = Id::new(0);

#[repr(C)]
#[doc(alias = "hns_roce_wq")]
pub struct Outstanding {
    /// How many requests have been completed since the last reset.
    tail: AtomicU64,
    /// The `wr_id` of each slot. The poster writes one before the doorbell, the poller reads it
    /// after the completion. A DCA QP has them only while it needs them.
    ids: Cell<*mut Id>,
    /// The number of ids, less one.
    mask: Cell<u64>,
}

// SAFETY: only `unsafe` methods reach the cells. `allocate_ids` and `free_ids` write them, and only while no
// completion can come and no other thread is posting, so nothing reads them meanwhile.
unsafe impl Sync for Outstanding {}
// SAFETY: `ids` points to atomics that this queue owns, or to a static.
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

// Safety of `complete_next`, `complete_through`, `id_of` and `id`: no other thread allocates or frees the ids during
// the call. Neither happens while a completion may come, so a completion from the device is proof enough.

impl Outstanding {
    /// Completes the oldest request. Returns its id.
    #[inline(always)]
    pub unsafe fn complete_next(&self) -> u64 {
        let tail = self.tail.load(Relaxed);
        // SAFETY: the slot is masked, and the caller rules out a change to the ids.
        let id = unsafe { self.id(tail & self.mask.get()) };
        self.free_up_to(tail + 1, id)
    }

    /// Completes the request in slot `index`, and the unsignalled ones before it. Returns its id.
    #[inline(always)]
    pub unsafe fn complete_through(&self, index: u32) -> u64 {
        let mask = self.mask.get();
        let slot = u64::from(index) & mask;
        // SAFETY: `slot` is masked, and the caller rules out a change to the ids.
        let id = unsafe { self.id(slot) };
        let tail = self.tail.load(Relaxed);
        let skipped = slot.wrapping_sub(tail) & mask;
        self.free_up_to(tail + skipped + 1, id)
    }

    /// Moves the tail, and returns `id`, which has just been loaded from the last slot that this frees. A caller
    /// that has also read the slot's entry orders those loads itself.
    #[inline(always)]
    fn free_up_to(&self, tail: u64, id: u64) -> u64 {
        // The poller loads the id and then stores the tail; the poster loads the tail and then stores a new id.
        // If the poller's store passed its load, it could report the next request's id.
        fence::after_load(id);
        self.tail.store(tail, Relaxed);
        id
    }

    /// Completes the oldest request from number `first` on, if the published `head` is past it, and returns
    /// its id. The slots before `first` are freed either way. The queue has `depth` slots.
    ///
    /// # Safety
    ///
    /// The caller holds the CQ's lock. The ids of the requests from `first` up to `head` stay meanwhile.
    pub unsafe fn flush_oldest(&self, first: u64, head: u16, depth: u32) -> Option<u64> {
        let oldest = self.tail.load(Relaxed).max(first);
        self.tail.store(oldest, Release);
        // A request can complete before its poster has stored the head, which then lies behind.
        let waiting = head.wrapping_sub(oldest as u16);
        (1..=depth).contains(&waiting.into()).then(|| {
            // The poster stores the id and then the head; the poller has loaded the head and now loads the
            // id. Without the fence it could get the id of the slot's previous request.
            thread_fence(Acquire);
            // SAFETY: request `oldest` lies between `first` and `head`, so the caller keeps its id allocated.
            unsafe { self.complete_next() }
        })
    }

    /// The id of request `index`.
    pub unsafe fn id_of(&self, index: u64) -> u64 {
        // SAFETY: the slot is masked, and the caller rules out a change to the ids.
        unsafe { self.id(index & self.mask.get()) }
    }

    pub fn tail_address(&self) -> u64 {
        address_of(&self.tail)
    }

    /// The id in `slot`, which must have been masked.
    #[inline(always)]
    unsafe fn id(&self, slot: u64) -> u64 {
        // SAFETY: `ids` points to `mask + 1` ids, which stay during the call, and `slot` is at most `mask`.
        unsafe { (*self.ids.get().add(slot as usize)).load(Relaxed) }
    }

    /// The number of the oldest request. The poller is done with the earlier slots, which can be reused.
    #[inline(always)]
    pub fn tail(&self) -> u64 {
        self.tail.load(Acquire)
    }

    /// [`Self::tail`] for the poller, which has stored it and so needs no barrier.
    #[inline(always)]
    pub fn oldest(&self) -> u64 {
        self.tail.load(Relaxed)
    }

    pub(super) fn rewind(&self) {
        self.tail.store(0, Relaxed);
    }

    /// Where the ids start, if there are any.
    ///
    /// # Safety
    ///
    /// The caller is the poster. Only it allocates the ids, and `free_ids` requires that it is held off.
    #[inline(always)]
    pub(super) unsafe fn ids(&self) -> Option<*const Id> {
        Some(self.ids.get().cast_const()).filter(|&ids| ids != none())
    }

    /// Allocates `depth` ids, unless the queue has them already.
    ///
    /// # Safety
    ///
    /// The caller holds the queue's lock. `arena` outlives the ids, and `depth` is a power of two.
    #[inline(always)]
    pub(super) unsafe fn allocate_ids(&self, arena: &Arena, depth: u32) -> Result<()> {
        if self.ids.get() == none() {
            let ids = arena.take(depth as usize * size_of::<Id>())?;
            self.ids.set(ids.as_ptr().cast());
            self.mask.set(u64::from(depth) - 1);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The poster is held off, and closes its free run before it posts again. No completion of the queue is
    /// in the CQ or will come. `arena` is the one that the ids came from.
    pub unsafe fn free_ids(&self, arena: &Arena) {
        self.mask.set(0);
        if let Some(ids) =
            NonNull::new(self.ids.replace(none())).filter(|ids| ids.as_ptr() != none())
        {
            // SAFETY: `allocate_ids` took the ids from `arena`, and no post or poll uses them again.
            unsafe { arena.give_back(ids.cast()) }
        }
    }
}
