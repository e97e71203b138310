//! Locks, and the cells and atomics that go with them. Under the `loom` feature they are loom's.

use std::sync::PoisonError;
use std::time::Duration;

#[cfg(feature = "loom")]
use loom as base;
#[cfg(not(feature = "loom"))]
use std as base;

pub use base::cell::Cell as Guarded;
pub use base::sync::atomic::Ordering::{Acquire, Relaxed, Release};
pub use base::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use base::sync::{Mutex as Inner, MutexGuard};
pub use base::thread::yield_now;

/// How often a waiter looks at a lock before it offers the holder its CPU.
const SPINS_BEFORE_YIELD: u32 = if cfg!(feature = "loom") { 0 } else { 1000 };

/// Guards a queue's [`Guarded`] fields, unless the application has promised to use one thread.
///
/// The data path hands a held lock from one function to the next, and `ibv_wr_start` returns with
/// one, so there are plain `acquire` and `release` beside the guard.
pub struct SpinLock {
    word: AtomicU32,
    needed: bool,
}

impl SpinLock {
    pub fn new(needed: bool) -> Self {
        Self {
            word: AtomicU32::new(0),
            needed,
        }
    }

    /// Takes the lock if that needs no wait. It may fail on a free lock.
    #[inline(always)]
    #[must_use]
    pub fn acquire_quickly(&self) -> bool {
        !self.needed || test_and_set(&self.word)
    }

    #[inline(always)]
    pub fn acquire(&self) {
        if !self.acquire_quickly() {
            self.wait();
        }
    }

    #[cold]
    fn wait(&self) {
        let mut spins = SPINS_BEFORE_YIELD;
        while self.word.load(Relaxed) != 0 || !test_and_set(&self.word) {
            if spins != 0 {
                spins -= 1;
                std::hint::spin_loop();
            } else {
                yield_now();
            }
        }
    }

    #[inline(always)]
    pub fn release(&self) {
        // On x86-64 a releasing store is a plain one, and cheaper than asking.
        if cfg!(target_arch = "x86_64") || self.needed {
            self.word.store(0, Release);
        }
    }

    #[inline(always)]
    pub fn hold(&self) -> Held<'_> {
        self.acquire();
        Held(self)
    }

    pub fn try_hold(&self) -> Option<Held<'_>> {
        (!self.needed || self.word.compare_exchange(0, 1, Acquire, Relaxed).is_ok())
            .then(|| Held(self))
    }
}

/// Releases a [`SpinLock`] when dropped.
pub struct Held<'a>(&'a SpinLock);

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.release();
    }
}

#[cfg(any(not(target_arch = "aarch64"), feature = "loom"))]
#[inline(always)]
fn test_and_set(word: &AtomicU32) -> bool {
    // loom lets a swap that lost be seen after the holder's release, and so would spin for ever.
    if cfg!(feature = "loom") {
        word.compare_exchange(0, 1, Acquire, Relaxed).is_ok()
    } else {
        word.swap(1, Acquire) == 0
    }
}

/// The compiler's own swap is a call that picks its instructions at run time, and a call would
/// make every fast path save its registers.
#[cfg(all(target_arch = "aarch64", not(feature = "loom")))]
#[inline(always)]
fn test_and_set(word: &AtomicU32) -> bool {
    let failed: u32;
    // SAFETY: an acquiring exclusive pair on a live, aligned atomic: a weak compare-and-swap.
    unsafe {
        std::arch::asm!(
            "ldaxr {failed:w}, [{word}]",
            "cbnz {failed:w}, 2f",
            "stxr {failed:w}, {one:w}, [{word}]",
            "2:",
            word = in(reg) word.as_ptr(),
            one = in(reg) 1u32,
            failed = out(reg) failed,
            options(nostack, preserves_flags),
        );
    }
    failed == 0
}

/// A sleeping lock. A panic aborts, so it is never poisoned.
#[derive(Default)]
pub struct Mutex<T>(Inner<T>);

impl<T> Mutex<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

/// The time since boot, to within a scheduler tick. Reading it takes no system call.
pub fn coarse_time() -> Duration {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `now` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
