//! The poster's end of a send or receive queue.
//!
//! A poster works within a *free run*: the free slots from the head on that are consecutive in
//! memory and on one lap. One comparison with the run's end stands for every rare case at once: a
//! full queue, the ring's end, a page's end, a ring that is not attached, and news in the inbox.

use std::ptr;
use std::sync::atomic::AtomicU64;

use super::ring::entry_at;
use super::{Inbox, Outstanding, Ring, SEGMENT_SHIFT, Segment};
use crate::errno::Result;
use crate::heap::try_slice;
use crate::memory::Arena;
use crate::sync::Relaxed;

/// The device's indices have 16 bits, and must tell a full queue from an empty one.
pub const MAX_DEPTH: u32 = 1 << 15;

#[repr(C)]
#[doc(alias = "hns_roce_wq")]
pub struct Producer {
    /// How many requests have been written since the last reset. It does not wrap.
    head: u64,
    /// Where the slot and the id of request 0 would be, if the free run reached back so far.
    slots: *const Segment,
    ids: *const AtomicU64,
    /// The entry that was drafted last, or `scratch` if the ring has changed since.
    newest: *const Segment,
    ring: Ring,
    depth: u32,
    /// One entry, which takes what is posted to a failed QP that has lost its ring.
    scratch: Vec<Segment>,
}

// SAFETY: its pointers lead to its own ring and scratch entry, and to atomics.
unsafe impl Send for Producer {}

impl Producer {
    /// Has no ring yet. `depth` is a power of two or 0, and an entry has `1 << shift` bytes.
    pub fn new(depth: u32, shift: u32) -> Result<Self> {
        assert!(depth <= MAX_DEPTH && shift >= SEGMENT_SHIFT);
        let scratch = try_slice(1 << (shift - SEGMENT_SHIFT), Segment::default)?.into_vec();
        Ok(Self {
            head: 0,
            slots: ptr::null(),
            ids: ptr::null(),
            newest: scratch.as_ptr(),
            ring: Ring::default(),
            depth,
            scratch,
        })
    }

    #[inline(always)]
    pub fn head(&self) -> u64 {
        self.head
    }

    #[inline(always)]
    pub fn depth(&self) -> u64 {
        self.depth.into()
    }

    /// The slot of request `index`.
    #[inline(always)]
    pub fn slot_of(&self, index: u64) -> u32 {
        index as u32 & self.depth.wrapping_sub(1)
    }

    /// # Safety
    ///
    /// `shift` is what the producer was made with. `inbox` and `outstanding` are the same each
    /// time, and no other producer's.
    #[inline(always)]
    pub unsafe fn cursor<'a>(
        &'a mut self,
        inbox: &'a Inbox,
        outstanding: &'a Outstanding,
        shift: u32,
    ) -> Cursor<'a> {
        Cursor {
            producer: self,
            inbox,
            outstanding,
            shift,
        }
    }
}

/// A producer, with the parts of its queue that are outside the lock.
pub struct Cursor<'a> {
    producer: &'a mut Producer,
    inbox: &'a Inbox,
    outstanding: &'a Outstanding,
    shift: u32,
}

impl<'a> Cursor<'a> {
    /// The free run, unless it is closed or used up.
    #[inline(always)]
    pub fn free_run(self) -> Option<FreeRun<'a>> {
        let stop = self.inbox.stop.load(Relaxed);
        (self.producer.head < stop).then(|| FreeRun::new(self.producer, stop, self.shift))
    }

    /// Gets the memory for the ids, unless it is there.
    ///
    /// # Safety
    ///
    /// `arena` outlives the queue.
    #[inline(always)]
    pub unsafe fn provide_ids(self, arena: &Arena) -> Result<()> {
        match self.producer.depth {
            0 => Ok(()),
            // SAFETY: the caller's promise, and a cursor is the poster's.
            depth => unsafe { self.outstanding.provide_ids(arena, depth) },
        }
    }

    /// Opens a free run of up to `most` slots at the head, unless the queue is full or has no ids.
    /// While there is news, it serves only the caller.
    #[inline(always)]
    pub fn open(self, most: u64) -> Option<FreeRun<'a>> {
        let (head, depth) = (self.producer.head, self.producer.depth());
        let full_at = self.outstanding.tail() + depth;
        // SAFETY: a cursor is the poster's.
        let ids = unsafe { self.outstanding.ids() }.filter(|_| head < full_at && most != 0)?;
        let (producer, index) = (self.producer, head & (depth - 1));
        let mut segments = producer
            .ring
            .from((index << self.shift) as usize >> SEGMENT_SHIFT);
        if size_of_val(segments) >> self.shift == 0 {
            segments = &producer.scratch;
        }
        let unbroken = (size_of_val(segments) >> self.shift) as u64;
        let stop = full_at.min(head + unbroken.min(depth - index).min(most));
        producer.slots = segments
            .as_ptr()
            .wrapping_byte_sub((head << self.shift) as usize);
        producer.ids = ids.wrapping_sub((head - index) as usize);
        self.inbox.stop.store(stop, Relaxed);
        if self.inbox.has_news_after_stores() {
            self.inbox.close();
        }
        Some(FreeRun::new(producer, stop, self.shift))
    }

    /// The entry that [`FreeRun::draft`] gave last.
    #[inline(always)]
    pub fn newest(self) -> &'a [Segment] {
        // SAFETY: it is an entry of the present ring, or the scratch one.
        unsafe { entry_at(self.producer.newest, self.shift) }
    }

    /// The entry of request `index`, if there is a ring.
    #[inline(always)]
    pub fn written(self, index: u64) -> Option<&'a [Segment]> {
        let segments = 1 << (self.shift - SEGMENT_SHIFT);
        let first = self.producer.slot_of(index) as usize * segments;
        self.producer.ring.from(first).get(..segments)
    }

    /// Forgets the requests from `head` on, which the device has not been told of.
    pub fn retreat(self, head: u64) {
        // The free run may have moved on to the next lap.
        self.inbox.close();
        self.producer.head = head;
    }

    /// Empties the queue. Its completions must be gone from the CQ.
    pub fn rewind(self) {
        self.outstanding.rewind();
        self.retreat(0);
    }

    pub fn set_ring(self, ring: Ring) {
        self.inbox.close();
        self.producer.ring = ring;
        self.producer.scratch.iter().for_each(Segment::erase);
        self.producer.newest = self.producer.scratch.as_ptr();
    }

    /// Frees the memory for the ids.
    ///
    /// # Safety
    ///
    /// No completion is there or will come for any request so far. The ids came from `arena`.
    pub unsafe fn free_ids(self, arena: &Arena) {
        self.inbox.close();
        // SAFETY: the caller's promise. A cursor is the poster's, and the run is closed.
        unsafe { self.outstanding.free_ids(arena) };
    }
}

/// A place in the free run, which a loop can keep in registers. The head moves only when it ends.
pub struct FreeRun<'a> {
    producer: &'a mut Producer,
    /// The request to write, which is below `stop`.
    index: u64,
    stop: u64,
    slots: *const Segment,
    ids: *const AtomicU64,
    shift: u32,
}

impl<'a> FreeRun<'a> {
    #[inline(always)]
    fn new(producer: &'a mut Producer, stop: u64, shift: u32) -> Self {
        Self {
            index: producer.head,
            stop,
            slots: producer.slots,
            ids: producer.ids,
            shift,
            producer,
        }
    }

    #[inline(always)]
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Notes the id of the request in this place, and gives its entry.
    #[inline(always)]
    pub fn label(&self, id: u64) -> &[Segment] {
        // SAFETY: the place is within the run, whose ring and ids change only once it is closed.
        unsafe {
            (*self.ids.wrapping_add(self.index as usize)).store(id, Relaxed);
            let entry = self
                .slots
                .wrapping_byte_add((self.index << self.shift) as usize);
            entry_at(entry, self.shift)
        }
    }

    /// Goes on to the next place. At the run's end it returns what [`Self::leave`] would.
    #[inline(always)]
    pub fn step(mut self) -> std::result::Result<Self, u64> {
        self.index += 1;
        if self.index < self.stop {
            Ok(self)
        } else {
            Err(self.leave())
        }
    }

    /// Moves the head up to this place. Returns how many requests it has passed.
    #[inline(always)]
    pub fn leave(self) -> u64 {
        self.index - std::mem::replace(&mut self.producer.head, self.index)
    }

    /// Moves the head past this place, and returns it.
    #[inline(always)]
    pub fn take(self) -> u64 {
        self.producer.head = self.index + 1;
        self.index + 1
    }

    /// Labels and takes the place, for a request that later calls will add to.
    #[inline(always)]
    pub fn draft(self, id: u64) -> &'a [Segment] {
        let (entry, shift) = (self.label(id).as_ptr(), self.shift);
        self.producer.newest = entry;
        self.take();
        // SAFETY: as in `label`. The producer stays borrowed.
        unsafe { entry_at(entry, shift) }
    }
}
