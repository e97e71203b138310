//! Objects on the heap, whose lifetime the application decides.

use std::alloc::{Layout, alloc};
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::errno::{Errno, Result};
use crate::log::Log;

/// Boxes `value`, or fails with ENOMEM where `Box::new` would abort.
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

/// `length` values from `make`, or ENOMEM.
pub fn try_slice<T>(length: usize, make: impl FnMut() -> T) -> Result<Box<[T]>> {
    let mut all = Vec::new();
    all.try_reserve_exact(length)?;
    all.resize_with(length, make);
    Ok(all.into_boxed_slice())
}

/// A pointer to an object that outlives every use of it.
#[repr(transparent)]
pub struct Ref<T: ?Sized>(NonNull<T>);

// SAFETY: a `Ref` gives only `&T`, which is `Send` if `T` is `Sync`.
unsafe impl<T: Sync + ?Sized> Send for Ref<T> {}
// SAFETY: a `Ref` gives only `&T`, which is `Sync` if `T` is.
unsafe impl<T: Sync + ?Sized> Sync for Ref<T> {}

impl<T: ?Sized> Ref<T> {
    /// # Safety
    ///
    /// `object` neither moves nor is freed while the result, or anything made from it, is used.
    pub unsafe fn new(object: &T) -> Self {
        Self(NonNull::from(object))
    }

    /// A part of the object.
    pub fn map<U: ?Sized>(self, part: impl FnOnce(&T) -> &U) -> Ref<U> {
        Ref(NonNull::from(part(&self)))
    }

    /// A part that the object may lack.
    #[inline(always)]
    pub fn try_map<U>(self, part: impl FnOnce(&T) -> Option<&U>) -> Option<Ref<U>> {
        part(&self).map(|part| Ref(NonNull::from(part)))
    }
}

impl<T> Ref<T> {
    /// The object that starts with the C structure at `head`, unless that is null.
    ///
    /// # Safety
    ///
    /// `head` is null or the start of a `T`, which neither moves nor is freed while the result is used. Verbs
    /// lets no application destroy an object during a call that names it, and a [`Use`] keeps it after that.
    #[inline(always)]
    pub unsafe fn from_c<Head>(head: *mut Head) -> Option<Self> {
        NonNull::new(head.cast()).map(Self)
    }

    /// A pointer to the C structure that the object starts with.
    pub fn to_c<Head>(self) -> *mut Head {
        self.0.as_ptr().cast()
    }
}

impl<T: ?Sized> Clone for Ref<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Ref<T> {}

impl<T: ?Sized> Deref for Ref<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: whoever made the `Ref` has vouched that the object stays in place while it is used.
        unsafe { self.0.as_ref() }
    }
}

/// A box that others may point into: its contents never move, and are never borrowed mutably.
#[repr(transparent)]
pub struct Owned<T>(NonNull<T>);

// SAFETY: the new thread drops the `T`, which is `Send`, and until then `Ref`s share it, which `Sync` allows.
unsafe impl<T: Send + Sync> Send for Owned<T> {}
// SAFETY: a shared `Owned` gives only `&T`.
unsafe impl<T: Sync> Sync for Owned<T> {}

impl<T> From<Box<T>> for Owned<T> {
    fn from(object: Box<T>) -> Self {
        Self(NonNull::from(Box::leak(object)))
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: only `drop` frees the object.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and this is its only owner.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A verbs object, which any thread may use.
pub trait Object: Sync + Sized {
    /// Drops the object, and frees its box.
    ///
    /// # Safety
    ///
    /// The object is a [`Handle`]'s, and is not used again.
    unsafe fn free(object: NonNull<Self>) {
        drop(Owned(object));
    }

    /// Destroys the kernel's part, and withdraws every pointer that the provider has to the object.
    ///
    /// # Safety
    ///
    /// The object is a [`Handle`]'s, and if this succeeds it is not used again.
    unsafe fn destroy(&self) -> Result<()>;
}

/// Owns a fully created object, as the pointer that the application holds. Dropping it frees nothing.
#[repr(transparent)]
pub struct Handle<T>(Ref<T>);

impl<T: Object> Handle<T> {
    /// # Safety
    ///
    /// If the kernel has a part in the object, that has been created and libibverbs has filled in the head.
    pub unsafe fn new(object: Box<T>) -> Self {
        Self(Ref(NonNull::from(Box::leak(object))))
    }

    /// # Safety
    ///
    /// The object meets the condition of [`Self::new`], has no other owner, and lies in an allocation that its
    /// [`Object::free`] frees.
    pub unsafe fn from_raw(object: NonNull<T>) -> Self {
        Self(Ref(object))
    }

    /// Frees the object. If that fails the application can go on using it.
    pub fn destroy(self) -> Result<()> {
        // SAFETY: the object is this handle's, which is its only one and is consumed here.
        unsafe {
            T::destroy(&self)?;
            T::free(self.0.0);
        }
        Ok(())
    }

    /// Destroys an object that the application has not seen. If the kernel refuses, the object is leaked,
    /// since the device may still reach its memory.
    pub fn discard(self) {
        let _ = self.destroy();
    }

    /// A pointer to the C structure that the object starts with.
    pub fn to_c<Head>(&self) -> NonNull<Head> {
        self.0.0.cast()
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Calls `create` until it gives an object that `suits`, and then destroys the others.
///
/// The kernel gives out a number again as soon as it has destroyed the object, while a CQ may still
/// know the number as the old one's. Cleaning that CQ would mean waiting for its user. Holding on to
/// the new object makes the kernel pick another number instead.
pub fn create_until<T: Object>(
    mut create: impl FnMut() -> Result<Handle<T>>,
    suits: impl Fn(&T) -> bool,
) -> Result<Handle<T>> {
    let mut unsuitable = Vec::new();
    let result = loop {
        match create() {
            Ok(object) if !suits(&object) => {
                if unsuitable.try_reserve(1).is_err() {
                    object.discard();
                    break Err(Errno::ENOMEM);
                }
                unsuitable.push(object);
            }
            other => break other,
        }
    };
    unsuitable.into_iter().for_each(Handle::discard);
    result
}

/// How many other objects depend on this one.
#[derive(Default)]
pub struct Users(AtomicU32);

impl Users {
    /// Refuses to destroy `what` while it is in use.
    pub fn none(&self, log: &Log, what: &str) -> Result<()> {
        match self.0.load(Acquire) {
            0 => Ok(()),
            _ => Err(log.refuse(Errno::EBUSY, format_args!("the {what} is still in use"))),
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
