//! The memory that holds a queue's WQEs.

use std::cell::UnsafeCell;
use std::ptr;

use hns_hw::Layout;
use hns_hw::PAGE_SIZE;
use hns_hw::wqe::{Header, RC_WQE_INLINE_BYTES, RcWqe, Sink};

use super::Buffer;
use crate::abi::Sge;
use crate::errno::Result;
use crate::sync::Guarded;

/// Takes what is written to a ring that has no pages. Nothing depends on what it holds.
#[repr(align(64))]
struct Void(UnsafeCell<[u8; PAGE_SIZE]>);
// SAFETY: the bytes have no invalid value, and theirs matters to no thread.
unsafe impl Sync for Void {}
static VOID: Void = Void(UnsafeCell::new([0; PAGE_SIZE]));

/// Consecutive device pages of a buffer.
#[derive(Clone, Copy)]
pub struct Run {
    start: *mut u8,
    pages: usize,
}

impl Run {
    /// `None` if the pages are not all within `buffer`.
    pub fn within(buffer: &Buffer, first: usize, pages: usize) -> Option<Self> {
        let start = buffer.start.as_ptr().wrapping_add(first * PAGE_SIZE);
        ((first + pages) * PAGE_SIZE <= buffer.length).then_some(Self { start, pages })
    }
}

/// A ring's bytes by offset: one buffer, borrowed pages, or nothing.
///
/// Callers keep offsets within the ring's size, and the pages alive. Changing the pages needs every
/// lock under which the ring is written.
pub struct Ring {
    /// Null unless the ring is contiguous.
    start: Guarded<*mut u8>,
    scattered: UnsafeCell<Box<[*mut u8]>>,
}

impl Ring {
    pub fn new(buffer: Option<&Buffer>) -> Self {
        Self {
            start: Guarded::new(buffer.map_or(ptr::null_mut(), |buffer| buffer.start.as_ptr())),
            scattered: UnsafeCell::default(),
        }
    }

    /// Lays the ring over `runs`, which together are its size.
    pub fn lay_over(&self, runs: &[Run]) -> Result<()> {
        if let [run] = runs {
            self.start.set(run.start);
            return Ok(());
        }
        let mut pages = Vec::new();
        pages.try_reserve_exact(runs.iter().map(|run| run.pages).sum())?;
        pages.extend(runs.iter().flat_map(|run| {
            (0..run.pages).map(move |page| run.start.wrapping_add(page * PAGE_SIZE))
        }));
        // SAFETY: the caller excludes every other user of the ring.
        unsafe { *self.scattered.get() = pages.into_boxed_slice() };
        Ok(())
    }

    /// Lets go of borrowed pages. Whatever is written from now on is dropped.
    pub fn clear(&self) {
        self.start.set(ptr::null_mut());
        // SAFETY: as in `lay_over`.
        unsafe { *self.scattered.get() = Box::default() };
    }

    /// The place of `offset`, and how many bytes follow it without a break.
    #[inline(always)]
    pub(super) fn locate(&self, offset: usize) -> (*mut u8, usize) {
        let start = self.start.get();
        if !start.is_null() {
            return (start.wrapping_add(offset), usize::MAX);
        }
        // SAFETY: the caller's queue lock keeps the table from changing.
        let page = unsafe { &*self.scattered.get() }.get(offset / PAGE_SIZE);
        let page = page.copied().unwrap_or(VOID.0.get().cast());
        (
            page.wrapping_add(offset % PAGE_SIZE),
            PAGE_SIZE - offset % PAGE_SIZE,
        )
    }

    /// The entry at `offset`, in a ring that has a buffer of its own.
    #[inline(always)]
    pub fn contiguous_slot(&self, offset: usize) -> Slot {
        debug_assert!(!self.start.get().is_null());
        Slot(self.start.get().wrapping_add(offset))
    }

    /// The place of `bytes` from `offset` on, if they follow one another in memory.
    #[inline(always)]
    pub fn unbroken(&self, offset: usize, bytes: usize) -> Option<Slot> {
        let (start, unbroken) = self.locate(offset);
        (bytes <= unbroken).then_some(Slot(start))
    }

    /// The entry at `offset`. Entries are powers of two, so none straddles a page.
    #[inline(always)]
    pub fn slot(&self, offset: usize) -> Slot {
        Slot(self.locate(offset).0)
    }

    /// Copies `bytes` to `offset` and beyond.
    #[inline(always)]
    pub fn write(&self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (place, room) = self.locate(offset);
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            Slot(place).write(0, now);
            (offset, bytes) = (offset + now.len(), later);
        }
    }
}

/// An entry of a ring that is software's to write. Offsets stay within the entry.
#[derive(Clone, Copy)]
pub struct Slot(pub(super) *mut u8);

impl Sink for Slot {
    #[inline(always)]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the slot is live, and not the device's until a header or a doorbell says so.
        unsafe {
            self.0
                .add(offset)
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    #[inline(always)]
    fn header(&mut self, header: Header) {
        // SAFETY: as in `write`. The device may be watching this word, so it changes in one store.
        unsafe { self.0.cast::<u32>().write_volatile(header.0) }
    }

    #[inline(always)]
    fn seal(&mut self, header: Header, length: u32) {
        // SAFETY: as in `header`.
        unsafe {
            self.0
                .cast::<u64>()
                .write_volatile(header.with_length(length))
        }
    }
}

impl Slot {
    /// A slot that leads nowhere.
    pub fn void() -> Self {
        Self(VOID.0.get().cast())
    }

    /// Reads the entry from `offset` on.
    #[inline(always)]
    pub fn read(self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: the slot is live, and the device is not writing it.
        unsafe {
            self.0
                .add(offset)
                .copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len())
        }
    }

    #[inline(always)]
    pub fn word(self, offset: usize) -> u32 {
        let mut bytes = [0; size_of::<u32>()];
        self.read(offset, &mut bytes);
        u32::from_le_bytes(bytes)
    }

    /// Copies an SGE of the application's to `offset`, as two words. Returns its length.
    #[inline(always)]
    pub fn copy_sge(&mut self, offset: usize, sge: &Sge) -> u32 {
        let word = sge.length_and_key();
        self.sge(offset, sge.addr, word as u32, (word >> u32::BITS) as u32);
        word as u32
    }

    /// Zeroes an SGE. Volatile, or a loop of these would become a call to `memset`.
    #[inline(always)]
    pub fn erase_sge(&mut self, offset: usize) {
        // SAFETY: as in `write`; entries are aligned to an SGE.
        unsafe { self.0.add(offset).cast::<[u64; 2]>().write_volatile([0; 2]) }
    }

    /// The header of a send WQE.
    #[inline(always)]
    pub fn current_header(self) -> Header {
        Header(self.word(0))
    }

    /// Fills an RC WQE's inline area with two moves that may overlap, where `memcpy` would be a call.
    #[inline(always)]
    pub fn inline_data(&mut self, bytes: &[u8]) {
        debug_assert!(bytes.len() <= RC_WQE_INLINE_BYTES);
        let _ = self.both_ends::<16>(bytes)
            || self.both_ends::<8>(bytes)
            || self.both_ends::<4>(bytes)
            || self.both_ends::<2>(bytes)
            || self.both_ends::<1>(bytes);
    }

    #[inline(always)]
    fn both_ends<const N: usize>(&mut self, bytes: &[u8]) -> bool {
        let (Some(first), Some(last)) = (bytes.first_chunk::<N>(), bytes.last_chunk::<N>()) else {
            return false;
        };
        self.write(RcWqe::BYTES, first);
        self.write(RcWqe::BYTES + bytes.len() - N, last);
        true
    }
}

/// Copies a payload that arrived inline to where the device would have put it. The caller has
/// checked that `address` and `length` lie within a region that is registered for writing.
pub fn copy_to_application(address: u64, from: Slot, offset: usize, length: usize) {
    // SAFETY: by registering the region and posting the receive, the application asked for this.
    unsafe { (address as *mut u8).copy_from_nonoverlapping(from.0.add(offset), length) }
}

/// A private copy of a ring's entries, for when the ring itself may not keep them.
pub struct Shadow(Vec<UnsafeCell<u64>>);

impl Shadow {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut words = Vec::new();
        words.try_reserve_exact(bytes / size_of::<u64>())?;
        words.resize_with(bytes / size_of::<u64>(), UnsafeCell::default);
        Ok(Self(words))
    }

    /// The entry at `offset`, as in [`Ring::contiguous_slot`].
    #[inline(always)]
    pub fn slot(&self, offset: usize) -> Slot {
        Slot(
            UnsafeCell::raw_get(self.0.as_ptr())
                .cast::<u8>()
                .wrapping_add(offset),
        )
    }
}
