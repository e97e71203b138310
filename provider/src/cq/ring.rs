//! The ring that the device writes completions to.
//!
//! An entry that the device may be writing is read only by volatile or atomic loads. Whatever an entry
//! says, every access stays within the ring.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

use hns_hw::cqe::{Cqe, CqeStatus};
use hns_hw::{Field, Layout};

use super::{Poller, Side};
use crate::memory::{Buffer, SHORT_BYTES, mmio};
use crate::rarely;
use crate::registry::address_of;

const OWNER: u32 = Cqe::OWNER.put(1) as u32;
const CQE_WORDS: usize = Cqe::BYTES / size_of::<u32>();

/// The part of the ring's state that any thread may read without the CQ's lock.
#[repr(C)]
pub struct CqRing {
    /// How many entries have been consumed, modulo 2^32. Only the poller changes it.
    consumed: AtomicU32,
    depth: u32,
    entry_bytes: usize,
    buffer: Buffer,
    is_abandoned: AtomicBool,
    /// Two entries that take the place of an abandoned ring. Software writes its completions to the first.
    /// The second always looks like the oldest completion, and like an error of QP 0, which is nobody's. So
    /// every poll falls back to `complete_oldest`, and the fast paths need no test for a dead device.
    sw_entries: [[AtomicU32; CQE_WORDS]; 2],
}

/// The poller's place in the ring. Each pointer but `end` is to one of its entries, or to a software entry.
#[repr(C)]
pub struct Consumer {
    next: *const u32,
    end: *const u32,
    /// A copy of [`CqRing::entry_bytes`], beside `end` so that one load gets both.
    entry_bytes: usize,
    /// The completion that the `ibv_wc_read_*` calls are about.
    current: *const u32,
    /// The owner bit of an entry that the device has written on this lap.
    lap: u32,
    /// The most bytes that can arrive in an entry.
    payload_room: u32,
}

// SAFETY: the pointers lead into the CQ's own memory, which any thread may read while it holds the CQ's lock.
unsafe impl Send for Consumer {}

/// A completion that the device has finished writing.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    /// The first 32 bits. The owner bit in this copy means nothing.
    head: u32,
    place: *const u32,
    ring: PhantomData<&'a CqRing>,
}

impl Entry<'_> {
    /// Reads a field that lies within 32 bits.
    #[inline(always)]
    pub fn get(self, field: Field<Cqe>) -> u32 {
        let (high, low) = (field.bits().high, field.bits().low);
        assert!(high / u32::BITS == low / u32::BITS);
        self.word(low / u32::BITS) >> (low % u32::BITS) & field.max() as u32
    }

    /// Loads word `index` from the entry. For word 0 too, that is cheaper than keeping `head` in a register.
    #[inline(always)]
    pub fn word(self, index: u32) -> u32 {
        assert!((index as usize) < CQE_WORDS);
        // SAFETY: `index` is within a CQE, and the device leaves the entry alone until it is consumed.
        unsafe { self.place.add(index as usize).read() }
    }

    /// The QP's number, unmasked. The rest of its word is the sub-status, which is 0 on success.
    #[inline(always)]
    pub fn qpn_if_success(self) -> u32 {
        self.word(Cqe::LCL_QPN.bits().low / u32::BITS)
    }

    /// The first 32 bits, for testing several of their fields at once.
    #[inline(always)]
    pub fn head(self) -> u32 {
        self.head
    }

    #[inline(always)]
    pub fn side(self) -> Side {
        if self.head & Cqe::S_R.put(1) as u32 == 0 {
            Side::Send
        } else {
            Side::Receive
        }
    }

    pub fn decode(self) -> Cqe {
        // SAFETY: every entry has at least `Cqe::BYTES`, and the device has finished writing this one.
        Cqe::from_bytes(&unsafe { self.place.cast::<[u8; Cqe::BYTES]>().read() })
    }
}

impl CqRing {
    /// A ring, and its only consumer. `depth` is a power of two.
    pub fn new(buffer: Buffer, depth: u32, entry_bytes: usize) -> (Self, Consumer) {
        let (bytes, start) = (
            depth as usize * entry_bytes,
            buffer.pages().start().cast::<u32>(),
        );
        assert!(depth != 0 && entry_bytes != 0 && entry_bytes % Cqe::BYTES == 0);
        assert!(bytes <= buffer.pages().length());
        let consumer = Consumer {
            next: start,
            end: start.wrapping_byte_add(bytes),
            entry_bytes,
            current: start,
            lap: OWNER,
            payload_room: (entry_bytes - Cqe::BYTES).min(SHORT_BYTES) as u32,
        };
        let ring = Self {
            consumed: AtomicU32::new(0),
            depth,
            entry_bytes,
            buffer,
            is_abandoned: AtomicBool::new(false),
            sw_entries: Default::default(),
        };
        (ring, consumer)
    }

    pub fn address(&self) -> u64 {
        self.buffer.address()
    }

    pub fn describe(&self, listing: &hns_kernel_abi::registry::Cq) {
        listing.ring.set(self.address());
        listing.consumed.set(address_of(&self.consumed));
        listing.depth.set(self.depth);
        listing.entry_bytes.set(self.entry_bytes as u32);
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    #[inline(always)]
    pub fn consumed(&self) -> u32 {
        self.consumed.load(Relaxed)
    }

    /// Whether the device is gone, and the poller no longer reads the ring.
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    /// The 64-bit words of completion number `index`. They are atomics, as the device or a poller may write them.
    #[inline(always)]
    fn words(&self, index: u32) -> &[AtomicU64] {
        let offset = (index & (self.depth - 1)) as usize * self.entry_bytes;
        // SAFETY: the index is masked, and `new` has checked that the buffer holds `depth` entries, each
        // of at least a CQE.
        unsafe {
            let start = self.buffer.pages().start().add(offset);
            std::hint::assert_unchecked(self.entry_bytes >= Cqe::BYTES);
            std::slice::from_raw_parts(start.cast(), self.entry_bytes / size_of::<u64>())
        }
    }

    /// Whether completion number `index` has the owner bit of its lap.
    #[inline(always)]
    fn has_owner_bit(&self, index: u32) -> bool {
        (self.words(index)[0].load(Relaxed) as u32 & OWNER != 0) == (index & self.depth == 0)
    }

    #[inline(always)]
    fn is_written(&self, index: u32) -> bool {
        let written = self.has_owner_bit(index);
        // The device writes the owner bit last. If the caller's loads passed this one, they could be stale.
        mmio::from_device();
        written && !self.is_abandoned()
    }

    /// Whether more than `count` completions have been waiting at some moment during the call. It needs no lock.
    pub fn holds_more_than(&self, count: u32) -> bool {
        let index = self.consumed();
        count < self.depth && self.is_written(index.wrapping_add(count)) && self.consumed() == index
    }

    /// Whether the ring has had no completion at some moment during the call. It needs no lock.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        let index = self.consumed();
        // If the index has moved on, the device may have reused the entry for the next lap.
        !self.is_written(index) && self.consumed() == index
    }

    /// Whether a completion that has not been consumed has `value` in `field`. It needs no lock: a
    /// poller may make it wrongly true, but not wrongly false, since entries only ever move forwards.
    pub fn any_pending(&self, field: Field<Cqe>, value: u32) -> bool {
        let (word, shift) = (field.bits().low / u64::BITS, field.bits().low % u64::BITS);
        let mut index = self.consumed.load(Acquire);
        // A busy ring may never be seen to end. Two laps cover every entry that was pending at the start.
        for _ in 0..2 * self.depth {
            if self.is_written(index) {
                if self.words(index)[word as usize].load(Acquire) >> shift & field.max()
                    == value.into()
                {
                    return true;
                }
                index = index.wrapping_add(1);
            } else {
                // This is the end, unless the poller has passed `index` and the device has reused the entry.
                let consumed = self.consumed.load(Acquire);
                if consumed.wrapping_sub(index) as i32 <= 0 {
                    break;
                }
                index = consumed;
            }
        }
        false
    }
}

impl<'a> Poller<'a> {
    /// The next entry's first word, with the owner bit clear if the device has written the entry on this lap.
    #[inline(always)]
    fn next_head(&self) -> u32 {
        // SAFETY: `next` points to a ring or software entry. The device may be writing it, hence volatile.
        self.consumer.lap ^ unsafe { self.consumer.next.read_volatile() }
    }

    /// The oldest completion, if there is one.
    #[inline(always)]
    pub(super) fn peek(&self) -> Option<Entry<'a>> {
        let (head, place) = (self.next_head(), self.consumer.next);
        if head & OWNER != 0 {
            return None;
        }
        // The device writes the entry's body and then its owner bit; the CPU reads the bit and then the body.
        // If the body's loads came first, they could return the previous lap's completion.
        mmio::from_device();
        Some(Entry {
            head,
            place,
            ring: PhantomData,
        })
    }

    /// Whether [`Self::peek`] would find a completion.
    #[inline(always)]
    pub(super) fn is_pending(&self) -> bool {
        self.next_head() & OWNER == 0
    }

    /// Passes and counts `entry`. The device may reuse it once it is told the count that this returns.
    ///
    /// # Safety
    ///
    /// `entry` is the oldest that the device has written to this CQ, or comes from [`Self::make_entry`].
    /// It is never the placeholder that follows that one in `sw_entries`.
    #[inline(always)]
    pub(super) unsafe fn consume(&mut self, entry: Entry<'a>) -> u32 {
        // SAFETY: the caller passes the device's oldest entry, or one from `make_entry`.
        unsafe { self.pass(entry) };
        self.count(1)
    }

    /// Moves past `entry` without counting it, for a loop that counts its entries at the end.
    /// Safety: `entry` is the device's oldest, or comes from [`Self::make_entry`].
    #[inline(always)]
    pub(super) unsafe fn pass(&mut self, entry: Entry<'a>) {
        let (ring, consumer) = (&self.owner().ring, &mut self.consumer);
        let mut next = entry.place.wrapping_byte_add(consumer.entry_bytes);
        if next == consumer.end {
            rarely();
            next = ring.buffer.pages().start().cast();
            consumer.lap ^= OWNER;
        }
        consumer.next = next;
    }

    /// Adds `passed` entries to the consumer index, and returns the new index.
    #[inline(always)]
    pub(super) fn count(&mut self, passed: u32) -> u32 {
        let consumed = self.owner().ring.consumed().wrapping_add(passed);
        self.owner().ring.consumed.store(consumed, Relaxed);
        consumed
    }

    /// Passes `entry`, and keeps it for the `ibv_wc_read_*` calls.
    /// Safety: `entry` is the device's oldest, or comes from [`Self::make_entry`].
    #[inline(always)]
    pub(super) unsafe fn make_current(&mut self, entry: Entry<'a>) {
        self.consumer.current = entry.place;
        // SAFETY: the caller passes the device's oldest entry, or one from `make_entry`.
        unsafe { self.pass(entry) };
    }

    #[inline(always)]
    pub(super) fn current(&self) -> Entry<'a> {
        // SAFETY: `current` always points to a ring or software entry, and both last as long as the CQ.
        unsafe { entry_at(self.consumer.current) }
    }

    /// The payload in `entry`'s second half, if it fits there.
    ///
    /// # Safety
    ///
    /// `entry` is the CQ's oldest, and a success, so it is in the ring: software writes only errors.
    #[inline(always)]
    pub(super) unsafe fn payload(&self, entry: Entry<'a>) -> Option<&[u8]> {
        let (length, room) = (entry.get(Cqe::BYTE_CNT), self.consumer.payload_room);
        // SAFETY: `CqRing::new` limits `payload_room` to `SHORT_BYTES` and to the entry's size. The device
        // leaves the entry alone until it is consumed, which cannot happen while the result borrows the
        // poller.
        (length <= room).then(|| unsafe {
            std::hint::assert_unchecked(length as usize <= SHORT_BYTES);
            std::slice::from_raw_parts(entry.place.cast::<u8>().add(Cqe::BYTES), length as usize)
        })
    }

    /// The oldest completion, without checking its owner bit again.
    ///
    /// # Safety
    ///
    /// [`Self::peek`] has returned this completion, and it has not been passed since.
    #[inline(always)]
    pub(super) unsafe fn oldest(&self) -> Entry<'a> {
        // SAFETY: `next` points to an entry of this CQ, and the caller's `peek` has found it fully written.
        unsafe { entry_at(self.consumer.next) }
    }

    /// Stops reading the ring, for good. The kernel reports a device's removal a moment before it stops the
    /// QPs, and a completion written in that moment would complete a flushed request a second time.
    pub(super) fn abandon_ring(&mut self) {
        let ring = &self.owner().ring;
        ring.is_abandoned.store(true, Relaxed);
        let oldest = &ring.sw_entries[1];
        oldest[0].store(
            Cqe::STATUS.put(CqeStatus::WR_FLUSH_ERR.bits()) as u32,
            Relaxed,
        );
        let consumer = &mut self.consumer;
        (consumer.next, consumer.end) = (oldest.as_ptr().cast(), std::ptr::null());
        (consumer.entry_bytes, consumer.lap) = (Cqe::BYTES, 0);
    }

    /// Writes a completion for an abandoned ring. Passing it leads back to the second software entry.
    pub(super) fn make_entry(&mut self, completion: Cqe) -> Entry<'a> {
        let sw_entries = &self.owner().ring.sw_entries;
        let halves = completion
            .0
            .into_iter()
            .flat_map(|word| [word, word >> u32::BITS]);
        for (place, half) in sw_entries[0].iter().zip(halves) {
            place.store(half as u32, Relaxed);
        }
        // SAFETY: a software entry is as long as a CQE, and lasts as long as the CQ.
        unsafe { entry_at(sw_entries.as_ptr().cast()) }
    }

    /// Removes the completions that `unwanted` picks, and keeps the others in order. Returns
    /// whether any went.
    pub(super) fn remove(&mut self, mut unwanted: impl FnMut(Entry<'_>) -> bool) -> bool {
        let ring = &self.owner().ring;
        let oldest = ring.consumed();
        let nth = |offset| oldest.wrapping_add(offset);
        let room = if ring.is_abandoned() { 0 } else { ring.depth };
        let pending = (0..room)
            .take_while(|&offset| ring.has_owner_bit(nth(offset)))
            .count();
        // The device writes each owner bit last. If the loads below passed those above, they could be stale.
        mmio::from_device();
        // The survivors move towards the producer, so that the gap opens on the consumer's side.
        let mut removed = 0;
        for offset in (0..pending as u32).rev() {
            let from = ring.words(nth(offset));
            // SAFETY: `from` is an entry of this CQ's ring, and its owner bit has shown it complete.
            let entry = unsafe { entry_at(from.as_ptr().cast()) };
            if unwanted(entry) {
                removed += 1;
            } else if removed != 0 {
                let to = ring.words(nth(offset + removed));
                // The entry's new place keeps its owner bit, since it may be on another lap.
                let owner = u64::from(OWNER);
                to[0].store(
                    from[0].load(Relaxed) & !owner | to[0].load(Relaxed) & owner,
                    Relaxed,
                );
                let copy = |word: usize| to[word].store(from[word].load(Relaxed), Relaxed);
                let payload_start = Cqe::BYTES / size_of::<u64>();
                (1..payload_start).for_each(copy);
                if entry.get(Cqe::CQE_INLINE) != 0 {
                    (payload_start..from.len()).for_each(copy);
                }
                // This thread writes the copy and later overwrites the original; `any_pending` reads the
                // original's place and then the copy's. Without the fence it could miss both.
                fence(Release);
            }
        }
        for _ in 0..removed {
            // SAFETY: the oldest `removed` entries are among the `pending` ones that the device has written.
            unsafe { self.consume(entry_at(self.consumer.next)) };
        }
        removed != 0
    }
}

/// # Safety
///
/// `place` points to a ring or software entry of a CQ that lasts for `'a`.
#[inline(always)]
unsafe fn entry_at<'a>(place: *const u32) -> Entry<'a> {
    Entry {
        // SAFETY: `place` points to a live entry, which is aligned and longer than a word.
        head: unsafe { place.read() },
        place,
        ring: PhantomData,
    }
}
