//! Locks, fences and atomics. Under the `loom` feature they are loom's.

mod cache_line;
pub mod fence;
mod guard;
mod lock;

use std::sync::PoisonError;

#[cfg(feature = "loom")]
use loom as base;
#[cfg(not(feature = "loom"))]
use std as base;

pub use base::sync::MutexGuard;
pub use base::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
pub use base::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU16, AtomicU64, AtomicUsize, fence as thread_fence,
};
pub use base::thread::yield_now;
pub use cache_line::{CACHE_LINE, CacheAligned, padding};
pub(crate) use guard::owns;
pub use guard::{Guard, HeldGuard, Owns};
pub use lock::{QueueLock, Sharing};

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
        // loom blocks a thread that it has preempted in `try_lock`, and then reports a deadlock.
        #[cfg(feature = "loom")]
        loom::stop_exploring();
        let guard = self.0.try_lock().ok();
        #[cfg(feature = "loom")]
        loom::explore();
        guard
    }
}
