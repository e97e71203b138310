//! Arrays indexed by the device's object numbers, which readers use without a lock.

use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::Mapping;
use crate::errno::Result;
use crate::sync::{Acquire, Relaxed, Release};

/// Atomics, for which all-zero bytes are a value.
///
/// # Safety
///
/// Only for such types.
pub unsafe trait Zeroable {}
// SAFETY: a null pointer.
unsafe impl<T> Zeroable for AtomicPtr<T> {}
// SAFETY: integers.
unsafe impl<const N: usize> Zeroable for [AtomicU64; N] {}

/// Has an entry for every number, but takes memory only for the pages that are written.
pub struct Sparse<T> {
    view: View<T>,
    _pages: Mapping,
}

struct View<T> {
    entries: *const T,
    mask: u32,
}

impl<T: Zeroable> Sparse<T> {
    /// The device's numbers have 24 bits.
    const MOST_ENTRIES: u32 = 1 << 24;

    pub fn new(numbers: u32) -> Result<Self> {
        let entries = numbers.clamp(1, Self::MOST_ENTRIES).next_power_of_two();
        let pages = Mapping::sparse(entries as usize * size_of::<T>())?;
        let view = View {
            entries: pages.start.as_ptr().cast(),
            mask: entries - 1,
        };
        Ok(Self {
            view,
            _pages: pages,
        })
    }

    #[inline(always)]
    pub fn entry(&self, number: u32) -> &T {
        self.view.entry(number)
    }
}

impl<T> Clone for View<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<T> {}

impl<T> View<T> {
    #[inline(always)]
    fn entry(&self, number: u32) -> &T {
        // SAFETY: the mask keeps the index within the mapping, whose zero bytes are values.
        unsafe { &*self.entries.add((number & self.mask) as usize) }
    }
}

/// Finds an object by the number in a completion. It is a view of a context's [`Sparse`] table,
/// so that each CQ can have it at hand.
///
/// An object is removed only after its completions are, and under their CQ's lock. So a poller
/// may use what it finds for as long as it holds that lock.
pub struct Directory<T>(View<AtomicPtr<T>>);

impl<T> Clone for Directory<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Directory<T> {}

impl<T> Directory<T> {
    pub fn of(table: &Sparse<AtomicPtr<T>>) -> Self {
        Self(table.view)
    }

    /// The low bits of `number`, which are all that tell one object from another.
    #[inline(always)]
    pub fn index(&self, number: u32) -> u32 {
        number & self.0.mask
    }

    #[inline(always)]
    pub fn find(&self, number: u32) -> Option<&T> {
        // SAFETY: see the type. The completion itself orders this load after the insertion.
        unsafe { self.0.entry(number).load(Relaxed).as_ref() }
    }

    /// Removes the number's owner if `is_meant`, once `clean` has removed its completions.
    ///
    /// The kernel frees a number long before libibverbs lets its destroyer go on, which waits for
    /// events to be acknowledged. So the number's next owner may have to do this in its place.
    pub fn evict(
        &self,
        locks: &NumberLocks,
        number: u32,
        is_meant: impl FnOnce(&T) -> bool,
        clean: impl FnOnce(&T),
    ) {
        locks.with(number, || {
            // SAFETY: an owner is freed only after it has been through here.
            let owner = unsafe { self.0.entry(number).load(Acquire).as_ref() };
            if let Some(owner) = owner.filter(|owner| is_meant(owner)) {
                clean(owner);
                self.remove(number);
            }
        });
    }

    pub fn insert(&self, number: u32, object: &T) {
        self.0
            .entry(number)
            .store(ptr::from_ref(object).cast_mut(), Release);
    }

    pub fn remove(&self, number: u32) {
        self.0.entry(number).store(ptr::null_mut(), Release);
    }
}

/// A lock for each number, so that whoever waits for a CQ under one holds up no other object.
pub struct NumberLocks(Sparse<[AtomicU64; 1]>);

impl NumberLocks {
    pub fn new(numbers: u32) -> Result<Self> {
        Sparse::new(numbers.div_ceil(u64::BITS)).map(Self)
    }

    fn with(&self, number: u32, act: impl FnOnce()) {
        let ([word], bit) = (self.0.entry(number / u64::BITS), 1 << (number % u64::BITS));
        while word.fetch_or(bit, Acquire) & bit != 0 {
            std::thread::yield_now();
        }
        act();
        word.fetch_and(!bit, Release);
    }
}
