//! The indices of a send or receive queue.
//!
//! A poster works within a *window*: the run of free slots from the head on that are consecutive
//! in memory and on one lap. One comparison with the window's end stands for every rare case at
//! once: a full queue, the ring's end, a page's end, a wrong state, a ring that is not attached.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr;

use super::{Ring, Slot};
use crate::errno::{Errno, Result};
use crate::sync::{Acquire, AtomicPtr, AtomicU64, Guarded, Relaxed, Release, SpinLock};

/// The device's indices have 16 bits, and must tell a full queue from an empty one.
pub const MAX_DEPTH: u32 = 1 << 15;
const CACHE_LINE: usize = 64;

/// Stands in for the ids of a queue that has none, so that no completion can lead astray.
static NO_IDS: [std::sync::atomic::AtomicU64; MAX_DEPTH as usize] =
    [const { std::sync::atomic::AtomicU64::new(0) }; MAX_DEPTH as usize];

/// The `wr_id` of each slot. The poster writes one before the doorbell, the poller reads it after
/// the completion.
pub struct RequestIds {
    ids: AtomicPtr<u64>,
    mask: u32,
}

impl RequestIds {
    /// Has no memory yet. `depth` is a power of two, or 0.
    pub fn new(depth: u32) -> Self {
        assert!(depth <= MAX_DEPTH);
        Self {
            ids: AtomicPtr::new(Self::none()),
            mask: depth.saturating_sub(1),
        }
    }

    fn none() -> *mut u64 {
        NO_IDS.as_ptr().cast_mut().cast()
    }

    fn layout(&self) -> Layout {
        let bytes = ((self.mask as usize + 1) * size_of::<u64>()).next_multiple_of(CACHE_LINE);
        // SAFETY: the alignment is a power of two, and the size is small.
        unsafe { Layout::from_size_align_unchecked(bytes, CACHE_LINE) }
    }

    /// Gets the memory, unless it is there.
    pub fn provide(&self) -> Result<()> {
        if self.ids.load(Relaxed) == Self::none() {
            // SAFETY: the layout is not empty.
            let ids =
                ptr::NonNull::new(unsafe { alloc_zeroed(self.layout()) }).ok_or(Errno::ENOMEM)?;
            self.ids.store(ids.as_ptr().cast(), Relaxed);
        }
        Ok(())
    }

    /// Frees the memory. No request may be outstanding.
    fn release(&self) {
        let ids = self.ids.swap(Self::none(), Relaxed);
        if ids != Self::none() {
            // SAFETY: `provide` allocated it with this layout.
            unsafe { dealloc(ids.cast(), self.layout()) }
        }
    }

    #[inline(always)]
    pub fn mask(&self) -> u32 {
        self.mask
    }

    #[inline(always)]
    fn place(&self, index: u32) -> *mut u64 {
        self.ids
            .load(Relaxed)
            .wrapping_add((index & self.mask) as usize)
    }

    #[inline(always)]
    pub fn get(&self, index: u32) -> u64 {
        // SAFETY: both the allocation and `NO_IDS` have an entry for every masked index.
        unsafe { self.place(index).read() }
    }

    #[inline(always)]
    pub fn set(&self, index: u32, id: u64) {
        // SAFETY: as in `get`.
        unsafe { self.place(index).write(id) }
    }
}

impl Drop for RequestIds {
    fn drop(&mut self) {
        self.release();
    }
}

/// A free slot, not yet taken.
pub struct Place {
    slot: Slot,
    id: *mut u64,
}

impl Place {
    /// Notes the request's id. The slot stays free until the head moves past it.
    #[inline(always)]
    pub fn label(self, id: u64) -> Slot {
        // SAFETY: a window's ids are live, and no completion refers to a free slot.
        unsafe { self.id.write(id) };
        self.slot
    }
}

/// A copy of a queue's window, which a loop can keep in registers.
#[derive(Clone, Copy)]
pub struct Window {
    stop: u64,
    slots: *mut u8,
    labels: *mut u64,
}

impl Window {
    /// The place of request `index`, the head or beyond, if it is in the window.
    #[inline(always)]
    pub fn place(self, index: u64, entry_shift: u32) -> Option<Place> {
        (index < self.stop).then(|| self.place_within(index, entry_shift))
    }

    #[inline(always)]
    fn place_within(self, index: u64, entry_shift: u32) -> Place {
        Place {
            slot: Slot(self.slots.wrapping_add((index << entry_shift) as usize)),
            id: self.labels.wrapping_add(index as usize),
        }
    }
}

/// One cache line, with all that a poster or a poller needs of the queue's indices.
///
/// The indices count requests since the last reset, and do not wrap.
#[repr(C)]
pub struct WorkQueue {
    /// Guards everything but `tail`, which the CQ's lock guards.
    pub lock: SpinLock,
    pub head: Guarded<u64>,
    /// The window's end; 0 while it is closed. Atomic because under a thread domain, with no lock,
    /// another thread's poll or event may still close it.
    stop: AtomicU64,
    /// Where the slot and the id of request 0 would be, if the window reached back so far.
    slots: Guarded<*mut u8>,
    labels: Guarded<*mut u64>,
    tail: AtomicU64,
    pub ids: RequestIds,
}

impl WorkQueue {
    pub fn new(depth: u32, locked: bool) -> Self {
        Self {
            lock: SpinLock::new(locked),
            head: Guarded::new(0),
            stop: AtomicU64::new(0),
            slots: Guarded::new(ptr::null_mut()),
            labels: Guarded::new(ptr::null_mut()),
            tail: AtomicU64::new(0),
            ids: RequestIds::new(depth),
        }
    }

    #[inline(always)]
    pub fn depth(&self) -> u64 {
        u64::from(self.ids.mask) + 1
    }

    /// The window as it stands, for a poster that holds the lock.
    #[inline(always)]
    pub fn window(&self) -> Window {
        Window {
            stop: self.stop.load(Relaxed),
            slots: self.slots.get(),
            labels: self.labels.get(),
        }
    }

    /// The head's place, if it is in the window.
    #[inline(always)]
    pub fn place(&self, entry_shift: u32) -> Option<Place> {
        self.window().place(self.head.get(), entry_shift)
    }

    /// Opens the window at the head, for a queue that starts at `offset` in `ring`. Returns the
    /// head's place, unless the queue is full.
    #[inline(always)]
    pub fn open(&self, ring: &Ring, offset: usize, entry_shift: u32) -> Option<Place> {
        let head = self.head.get();
        // Acquire: the poller has read the ids of the slots that it freed.
        let full_at = self.tail.load(Acquire) + self.depth();
        if head >= full_at {
            return None;
        }
        let index = head & u64::from(self.ids.mask);
        let (slot, unbroken) = ring.locate(offset + (index << entry_shift) as usize);
        let run = (self.depth() - index).min(unbroken as u64 >> entry_shift);
        self.slots
            .set(slot.wrapping_sub((head << entry_shift) as usize));
        self.labels
            .set(self.ids.place(0).wrapping_sub((head - index) as usize));
        self.stop.store(full_at.min(head + run), Relaxed);
        Some(self.window().place_within(head, entry_shift))
    }

    /// Sends the next post down the slow path.
    #[inline(always)]
    pub fn close(&self) {
        self.stop.store(0, Relaxed);
    }

    /// Completes the oldest request. Returns its id.
    #[inline(always)]
    pub fn complete_next(&self) -> u64 {
        let tail = self.tail.load(Relaxed);
        let id = self.ids.get(tail as u32);
        self.tail.store(tail + 1, Release);
        id
    }

    /// Completes the request in slot `index`, and the unsignalled ones before it. Returns its id.
    #[inline(always)]
    pub fn complete_through(&self, index: u32) -> u64 {
        let id = self.ids.get(index);
        let tail = self.tail.load(Relaxed);
        let skipped = index.wrapping_sub(tail as u32) & self.ids.mask;
        self.tail.store(tail + u64::from(skipped) + 1, Release);
        id
    }

    /// The slot of the oldest request.
    pub fn oldest(&self) -> u32 {
        self.tail.load(Relaxed) as u32 & self.ids.mask
    }

    /// Whether every request's completion has been polled.
    pub fn is_drained(&self) -> bool {
        self.tail.load(Acquire) == self.head.get()
    }

    /// Frees the ids of a drained queue.
    pub fn release_ids(&self) {
        self.close();
        self.ids.release();
    }

    /// Empties the queue. Its completions must be gone from the CQ.
    pub fn rewind(&self) {
        self.close();
        self.head.set(0);
        self.tail.store(0, Relaxed);
    }
}
