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

    /// Waits until the number's last owner is gone. The kernel may reuse a number while the thread
    /// that destroyed that owner is still removing its completions.
    pub fn await_vacancy(&self, number: u32) {
        while !self.0.entry(number).load(Acquire).is_null() {
            std::thread::yield_now();
        }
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
