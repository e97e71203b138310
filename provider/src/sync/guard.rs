//! The guards of a [`QueueLock`].
//!
//! They differ from a mutex's in two ways. A guard is one pointer, to the verbs object, so that a function can
//! pass it on in a tail call. And the lock can stay held while the application has control, as in a batch or a
//! poll session.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use super::{QueueLock, Relaxed, fence};

/// An object with a queue of type `T`.
///
/// # Safety
///
/// `queue_lock` always gives the same lock.
pub unsafe trait Owns<T> {
    type Shared: Default;

    fn queue_lock(&self) -> &QueueLock<T, Self::Shared>;
}

// SAFETY: `queue_lock` always returns `self`.
unsafe impl<T, I: Default> Owns<T> for QueueLock<T, I> {
    type Shared = I;

    #[inline(always)]
    fn queue_lock(&self) -> &Self {
        self
    }
}

/// Says which field of `$owner` is the lock of its `$queue`.
macro_rules! owns {
    ($owner:ty, $($field:tt).+: $queue:ty) => {
        owns!($owner, $($field).+: $queue, ());
    };
    ($owner:ty, $($field:tt).+: $queue:ty, $shared:ty) => {
        // SAFETY: `queue_lock` always returns the same field of `self`.
        unsafe impl $crate::sync::Owns<$queue> for $owner {
            type Shared = $shared;

            #[inline(always)]
            fn queue_lock(&self) -> &$crate::sync::QueueLock<$queue, $shared> {
                &self.$($field).+
            }
        }
    };
}
pub(crate) use owns;

/// Holds the lock of `O`'s queue `T`, and releases it when dropped. A lock has one guard at a time.
#[repr(transparent)]
pub struct Guard<'a, O: Owns<T>, T> {
    owner: &'a O,
    state: PhantomData<&'a mut T>,
}

impl<'a, O: Owns<T>, T> Guard<'a, O, T> {
    #[inline(always)]
    fn new(owner: &'a O) -> Self {
        owner.queue_lock().check_one_caller(true);
        Self {
            owner,
            state: PhantomData,
        }
    }

    /// Takes the lock if that needs no wait. It may fail even though the lock is free.
    #[inline(always)]
    pub fn try_lock(owner: &'a O) -> Option<Self> {
        owner.queue_lock().try_take().then(|| Self::new(owner))
    }

    #[inline(always)]
    pub fn lock(owner: &'a O) -> Self {
        Self::try_lock(owner).unwrap_or_else(|| {
            owner.queue_lock().take_slowly();
            Self::new(owner)
        })
    }

    /// Releases the lock for the time of `work`.
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        drop(Self { ..*self });
        let result = work();
        std::mem::forget(Self::lock(self.owner));
        result
    }

    #[inline(always)]
    pub fn owner(&self) -> &'a O {
        self.owner
    }

    /// Gives up the guard but leaves the lock held, for a later call to resume with [`HeldGuard::new`].
    #[inline(always)]
    pub fn keep_locked(self) {
        drop(HeldGuard(ManuallyDrop::new(self)));
    }

    /// Leaves the lock held, and shows other threads an open batch in `state`. The store is relaxed.
    #[inline(always)]
    pub fn hold_for_batch(mut self, state: u8) {
        self.set_batch_state(state);
        self.keep_locked();
    }

    /// The open batch's state, or 0 if there is none.
    #[inline(always)]
    pub fn batch(&self) -> u8 {
        let batch = &self.owner.queue_lock().batch;
        #[cfg(feature = "loom")]
        // SAFETY: only the holder stores the state, and this guard holds the lock. loom checks that.
        return unsafe { batch.unsync_load() };
        #[cfg(not(feature = "loom"))]
        // SAFETY: only the holder stores the state, and this guard holds the lock. An atomic load would cost an
        // instruction more.
        unsafe {
            *batch.as_ptr()
        }
    }

    /// Changes the open batch's state.
    #[inline(always)]
    pub fn set_batch_state(&mut self, state: u8) {
        self.owner.queue_lock().batch.store(state, Relaxed);
    }
}

impl<O: Owns<T>, T> Deref for Guard<'_, O, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the state is reached only through the lock's one guard, which the result borrows.
        unsafe { &*self.owner.queue_lock().state() }
    }
}

impl<O: Owns<T>, T> DerefMut for Guard<'_, O, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the state is reached only through the lock's one guard, which the result borrows mutably.
        unsafe { &mut *self.owner.queue_lock().state() }
    }
}

impl<O: Owns<T>, T> Drop for Guard<'_, O, T> {
    #[inline(always)]
    fn drop(&mut self) {
        let lock = self.owner.queue_lock();
        lock.check_one_caller(false);
        // SAFETY: this guard holds the lock, and is the only way to the state.
        unsafe { lock.release() };
    }
}

/// A lock that an earlier call has left held. It stays held when this is dropped.
#[repr(transparent)]
pub struct HeldGuard<'a, O: Owns<T>, T>(ManuallyDrop<Guard<'a, O, T>>);

impl<'a, O: Owns<T>, T> HeldGuard<'a, O, T> {
    /// # Safety
    ///
    /// An earlier call of the caller's batch or poll session has left the lock held, and no other guard exists.
    #[inline(always)]
    pub unsafe fn new(owner: &'a O) -> Self {
        Self(ManuallyDrop::new(Guard::new(owner)))
    }

    /// Makes a guard that releases the lock again, after [`Guard::keep_locked`].
    #[inline(always)]
    pub fn into_guard(self) -> Guard<'a, O, T> {
        Guard {
            owner: ManuallyDrop::new(self).owner(),
            state: PhantomData,
        }
    }

    /// Ends the batch that [`Guard::hold_for_batch`] opened, and makes a guard that releases the lock again.
    #[inline(always)]
    pub fn end_batch(mut self) -> Guard<'a, O, T> {
        self.set_batch_state(0);
        // This thread ends the batch, and then reads `state_changed`. A thread that stops the QP sets that
        // flag, runs the heavy fence, and then reads the batch's state. Without the fences it could see an open batch
        // and not wait, while this thread missed the flag and rang the doorbell of a stopped QP.
        fence::light();
        self.into_guard()
    }
}

impl<'a, O: Owns<T>, T> Deref for HeldGuard<'a, O, T> {
    type Target = Guard<'a, O, T>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<O: Owns<T>, T> DerefMut for HeldGuard<'_, O, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<O: Owns<T>, T> Drop for HeldGuard<'_, O, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.owner().queue_lock().check_one_caller(false);
    }
}
