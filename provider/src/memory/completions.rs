//! The ring that the device writes completions to.

use hns_hw::cqe::Cqe;
use hns_hw::{Field, Layout};

use super::{Buffer, Slot, mmio};
use crate::sync::{AtomicU32, Guarded, Relaxed};

const OWNER: u32 = Cqe::OWNER.put(1) as u32;

/// The consumer's side of a CQ, under the CQ's lock.
pub struct CompletionRing {
    next: Guarded<*mut u8>,
    end: *mut u8,
    entry_bytes: usize,
    /// The owner bit of an entry that the device has written on this lap.
    lap: Guarded<u32>,
    /// Atomic, because arming reads it without the lock.
    consumed: AtomicU32,
    buffer: Buffer,
}

/// A completion that the device has finished writing.
#[derive(Clone, Copy)]
pub struct Entry {
    /// The first 32 bits, less the owner bit.
    head: u32,
    place: *mut u8,
}

impl Entry {
    /// Reads a field that lies within 32 bits.
    #[inline(always)]
    pub fn get(self, field: Field<Cqe>) -> u32 {
        self.word_from(field) & field.max() as u32
    }

    /// The same, with whatever follows the field in those 32 bits.
    #[inline(always)]
    pub fn word_from(self, field: Field<Cqe>) -> u32 {
        let (high, low) = (field.bits().high, field.bits().low);
        debug_assert!(high / u32::BITS == low / u32::BITS);
        let word = match low / u32::BITS {
            0 => self.head,
            index => Slot(self.place).word(index as usize * size_of::<u32>()),
        };
        word >> (low % u32::BITS)
    }

    /// The first 32 bits, for testing several of their fields at once.
    #[inline(always)]
    pub fn head(self) -> u32 {
        self.head
    }

    /// Where the entry lies, to find it again.
    #[inline(always)]
    pub fn slot(self) -> Slot {
        Slot(self.place)
    }

    /// The entry at `slot`, which came from [`Self::slot`] and has not been handed back.
    #[inline(always)]
    pub fn at(slot: Slot) -> Self {
        Self {
            head: slot.word(0),
            place: slot.0,
        }
    }

    pub fn decode(self) -> Cqe {
        let mut bytes = [0; Cqe::BYTES];
        self.slot().read(0, &mut bytes);
        Cqe::from_bytes(&bytes)
    }
}

impl CompletionRing {
    pub fn new(buffer: Buffer, depth: u32, entry_bytes: usize) -> Self {
        let bytes = depth as usize * entry_bytes;
        assert!(depth != 0 && entry_bytes >= Cqe::BYTES && bytes <= buffer.length);
        Self {
            next: Guarded::new(buffer.start.as_ptr()),
            end: buffer.start.as_ptr().wrapping_add(bytes),
            entry_bytes,
            lap: Guarded::new(OWNER),
            consumed: AtomicU32::new(0),
            buffer,
        }
    }

    pub fn address(&self) -> u64 {
        self.buffer.address()
    }

    pub fn depth(&self) -> u32 {
        ((self.end as usize - self.buffer.start.as_ptr() as usize)
            >> self.entry_bytes.trailing_zeros()) as u32
    }

    pub fn entry_bytes(&self) -> usize {
        self.entry_bytes
    }

    /// How many entries have been consumed, modulo 2^32.
    #[inline(always)]
    pub fn consumed(&self) -> u32 {
        self.consumed.load(Relaxed)
    }

    /// The oldest completion, if there is one.
    #[inline(always)]
    pub fn peek(&self) -> Option<Entry> {
        Self::written(self.next.get(), self.lap.get())
    }

    /// Whether [`Self::peek`] would find a completion.
    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        Self::head(self.next.get(), self.lap.get()) & OWNER == 0
    }

    #[inline(always)]
    fn head(place: *mut u8, lap: u32) -> u32 {
        // SAFETY: the place is an entry of the ring. The device may be writing it, hence volatile.
        lap ^ unsafe { place.cast::<u32>().read_volatile() }
    }

    #[inline(always)]
    fn written(place: *mut u8, lap: u32) -> Option<Entry> {
        let head = Self::head(place, lap);
        if head & OWNER != 0 {
            return None;
        }
        // The rest of the entry must not be read before the owner bit that vouches for it.
        mmio::from_device();
        Some(Entry { head, place })
    }

    /// Moves past `entry`, the oldest. The device may reuse it once it is told.
    #[inline(always)]
    pub fn consume(&self, entry: Entry) {
        let (next, lap) = self.after(entry.place, self.lap.get());
        self.next.set(next);
        if lap != self.lap.get() {
            self.lap.set(lap);
        }
        self.consumed
            .store(self.consumed().wrapping_add(1), Relaxed);
    }

    #[inline(always)]
    fn after(&self, place: *mut u8, lap: u32) -> (*mut u8, u32) {
        let next = place.wrapping_add(self.entry_bytes);
        if next == self.end {
            (self.buffer.start.as_ptr(), lap ^ OWNER)
        } else {
            (next, lap)
        }
    }

    fn before(&self, place: *mut u8) -> *mut u8 {
        let wrapped = place == self.buffer.start.as_ptr();
        (if wrapped { self.end } else { place }).wrapping_sub(self.entry_bytes)
    }

    /// Removes the completions that `unwanted` picks, and keeps the others in order. Returns
    /// whether any went.
    pub fn remove(&self, mut unwanted: impl FnMut(Entry) -> bool) -> bool {
        let (mut end, mut lap, mut pending) = (self.next.get(), self.lap.get(), 0);
        while (pending == 0 || end != self.next.get()) && Self::written(end, lap).is_some() {
            (end, lap) = self.after(end, lap);
            pending += 1;
        }
        // The survivors move towards the producer, so that the gap opens on the consumer's side.
        let (mut from, mut to, mut removed) = (end, end, 0);
        for _ in 0..pending {
            from = self.before(from);
            let entry = Entry::at(Slot(from));
            if unwanted(entry) {
                removed += 1;
                continue;
            }
            to = self.before(to);
            if removed != 0 {
                let owner = Slot(to).word(0) & OWNER;
                // SAFETY: two different entries, both written by the device and not handed back.
                unsafe {
                    to.copy_from_nonoverlapping(from, self.entry_bytes);
                    to.cast::<u32>().write(entry.head & !OWNER | owner);
                }
            }
        }
        for _ in 0..removed {
            self.consume(Entry::at(Slot(self.next.get())));
        }
        removed != 0
    }
}
