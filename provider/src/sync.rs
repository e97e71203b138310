//! Locks, fences and atomics. Under the `loom` feature they are loom's.

mod apart;
pub mod fence;
mod lock;

use std::sync::PoisonError;

#[cfg(feature = "loom")]
use loom as base;
#[cfg(not(feature = "loom"))]
use std as base;

pub use apart::{APART, Apart, gap};
pub use base::sync::MutexGuard;
pub use base::sync::atomic::Ordering::{Acquire, Relaxed, Release};
pub use base::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU64, fence as order};
pub use base::thread::yield_now;
pub(crate) use lock::owns;
pub use lock::{Guard, Owns, PARKED, QueueLock, Resumed, Sharing};

/// A sleeping lock. A panic aborts, so it is never poisoned.
#[derive(Default)]
pub struct Mutex<T>(base::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(base::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

/// A number that no other running thread has, and that is not 0.
#[cfg(not(feature = "loom"))]
#[inline(always)]
pub fn this_thread() -> u64 {
    let pointer;
    // SAFETY: both ABIs keep the thread pointer there. `pthread_self` would be a call.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(readonly, nostack, preserves_flags));
    }
    pointer
}

#[cfg(feature = "loom")]
pub fn this_thread() -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(loom::thread::current().id())
}
