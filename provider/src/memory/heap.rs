//! Objects on the heap, whose lifetime the application decides.

use std::alloc::{Layout, alloc};
use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

use crate::errno::{Errno, Result};
use crate::sync::{Acquire, Relaxed, Release};

/// `Box::new`, but for running out of memory.
pub fn try_box<T>(value: T) -> Result<Box<T>> {
    const { assert!(size_of::<T>() != 0) };
    // SAFETY: the layout is not empty.
    let place = NonNull::new(unsafe { alloc(Layout::new::<T>()) })
        .ok_or(Errno::ENOMEM)?
        .cast::<T>();
    // SAFETY: the place is fresh from the global allocator, with `T`'s layout.
    unsafe {
        place.write(value);
        Ok(Box::from_raw(place.as_ptr()))
    }
}

/// `Vec::push`, but for running out of memory.
pub fn try_push<T>(list: &mut Vec<T>, value: T) -> Result<()> {
    list.try_reserve(1)?;
    list.push(value);
    Ok(())
}

/// An object as it crosses to C when created, and back when destroyed. Dropping it frees nothing.
#[repr(transparent)]
pub struct Handle<T>(NonNull<T>);

impl<T> Handle<T> {
    pub fn new(object: Box<T>) -> Self {
        Self(NonNull::from(Box::leak(object)))
    }

    /// Frees the object if `destroy` succeeds. Otherwise the application can go on using it.
    pub fn free_after(self, destroy: impl FnOnce(&T) -> Result<()>) -> Result<()> {
        destroy(&self)?;
        // SAFETY: the pointer is a leaked box, and the application has given the object up.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        Ok(())
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: only `free_after` frees the object, and it consumes the handle.
        unsafe { self.0.as_ref() }
    }
}

/// A pointer to an object that outlives it by the rules of verbs, or that is withdrawn first.
///
/// A context outlives its objects. The tables and the DCA pool forget a QP before it is freed.
#[repr(transparent)]
pub struct Ref<T>(NonNull<T>);

impl<T> Ref<T> {
    /// `object` must be on the heap for good.
    pub fn new(object: &T) -> Self {
        Self(NonNull::from(object))
    }

    #[inline(always)]
    pub fn is(self, object: &T) -> bool {
        std::ptr::eq(self.0.as_ptr(), object)
    }

    pub fn as_ptr(self) -> *mut c_void {
        self.0.as_ptr().cast()
    }
}

impl<T> Clone for Ref<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ref<T> {}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: see the type.
        unsafe { self.0.as_ref() }
    }
}

/// How many other objects depend on this one.
#[derive(Default)]
pub struct Users(AtomicU32);

impl Users {
    /// Refuses to destroy an object that is in use.
    pub fn none(&self) -> Result<()> {
        if self.0.load(Acquire) == 0 {
            Ok(())
        } else {
            Err(Errno::EBUSY)
        }
    }
}

/// An object that others may depend on.
pub trait Counted {
    fn users(&self) -> &Users;
}

/// Keeps an object from being destroyed.
pub struct Use<T: Counted>(Ref<T>);

impl<T: Counted> Use<T> {
    pub fn new(object: Ref<T>) -> Self {
        object.users().0.fetch_add(1, Relaxed);
        Self(object)
    }

    #[inline(always)]
    pub fn get(&self) -> Ref<T> {
        self.0
    }
}

impl<T: Counted> Deref for Use<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Counted> Drop for Use<T> {
    fn drop(&mut self) {
        self.users().0.fetch_sub(1, Release);
    }
}
