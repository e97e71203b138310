// SPDX-License-Identifier: GPL-2.0-only
//! Turns safe functions into the callbacks that the kernel's tables hold.
//!
//! A parameter's Rust type states what the kernel promises of that argument, and the compiler checks
//! the resulting C signature against the table's.
#![allow(unsafe_code)]

use core::ffi::{c_int, c_long};
use core::mem;
use core::ptr::NonNull;

use bindings as c;
use hns_core::{Errno, Result};

/// Pointers in the last page of the address space are error numbers.
const MAX_ERRNO: c_long = 4095;

pub const EPERM: Errno = Errno(1);
pub const ENODEV: Errno = Errno(19);

/// Fails with `error` unless `condition` holds.
pub fn ensure(condition: bool, error: Errno) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

/// Reads the return value of a kernel function that gives 0 or a negative error number.
pub fn check(status: c_int) -> Result {
    if status < 0 {
        Err(Errno(-status))
    } else {
        Ok(())
    }
}

/// Reads the return value of a kernel function that gives a pointer, null or an `ERR_PTR`.
pub fn check_pointer<T>(pointer: *mut T) -> Result<NonNull<T>> {
    match pointer as c_long {
        error if (-MAX_ERRNO..0).contains(&error) => Err(Errno(-error as i32)),
        _ => NonNull::new(pointer).ok_or(Errno::ENOMEM),
    }
}

/// A parameter of a callback.
pub trait FromC {
    type C;

    /// # Safety
    /// `raw` is what the implementing type describes, for as long as the result lives.
    unsafe fn from_c(raw: Self::C) -> Self;
}

macro_rules! by_value {
    ($($type:ty),*) => {$(
        impl FromC for $type {
            type C = Self;

            unsafe fn from_c(raw: Self) -> Self {
                raw
            }
        }
    )*};
}

by_value!(bool, u16, i32, u32, u64);

/// A pointer that a callback only hands back to the kernel, or ignores.
impl<T> FromC for *mut T {
    type C = Self;

    unsafe fn from_c(raw: Self) -> Self {
        raw
    }
}

/// A structure that the caller lends for the call.
impl<T> FromC for &mut T {
    type C = *mut T;

    unsafe fn from_c(raw: *mut T) -> Self {
        // SAFETY: the caller's promise.
        unsafe { &mut *raw }
    }
}

/// Structures that the caller lends for reading.
macro_rules! by_reference {
    ($($type:ty),*) => {$(
        impl FromC for &$type {
            type C = *const $type;

            unsafe fn from_c(raw: Self::C) -> Self {
                // SAFETY: the caller's promise.
                unsafe { &*raw }
            }
        }
    )*};
}

by_reference!(c::ib_cq_init_attr, c::ib_gid_attr);

/// The result of a callback.
pub trait IntoC {
    type C;

    fn into_c(self) -> Self::C;
}

impl IntoC for () {
    type C = ();

    fn into_c(self) {}
}

impl IntoC for u32 {
    type C = u32;

    fn into_c(self) -> u32 {
        self
    }
}

impl<T> IntoC for *mut T {
    type C = Self;

    fn into_c(self) -> Self {
        self
    }
}

impl IntoC for Result {
    type C = c_int;

    fn into_c(self) -> c_int {
        self.map(|()| 0).into_c()
    }
}

/// A count, which is no more than a `c_int` that the caller gave.
impl IntoC for Result<usize> {
    type C = c_int;

    fn into_c(self) -> c_int {
        self.map_or_else(|error| -error.0, |count| count as c_int)
    }
}

impl<T> IntoC for Result<*mut T> {
    type C = *mut T;

    fn into_c(self) -> *mut T {
        self.unwrap_or_else(|error| -c_long::from(error.0) as *mut T)
    }
}

/// A function that C can call through `ENTRY`.
pub trait Callback<Parameters>: Copy {
    type Entry;
    const ENTRY: Self::Entry;
}

/// The entry for `function` in a table of the kernel's. Calling it is unsafe; making it is not.
pub const fn callback<F: Callback<P>, P>(_function: F) -> Option<F::Entry> {
    const { assert!(size_of::<F>() == 0, "a callback cannot capture") };
    Some(F::ENTRY)
}

macro_rules! callbacks {
    ($(($($name:ident: $P:ident),*))*) => {$(
        impl<F: Fn($($P),*) -> R + Copy, R: IntoC, $($P: FromC),*> Callback<($($P,)*)> for F {
            type Entry = unsafe extern "C" fn($($P::C),*) -> R::C;

            const ENTRY: Self::Entry = {
                unsafe extern "C" fn entry<F: Fn($($P),*) -> R, R: IntoC, $($P: FromC),*>(
                    $($name: $P::C),*
                ) -> R::C {
                    // SAFETY: `callback` was given a value of `F`, which is `Copy` and has no bytes.
                    // The kernel's contract for the table's entry is the promise that `from_c` needs.
                    unsafe { mem::zeroed::<F>()($($P::from_c($name)),*).into_c() }
                }
                entry::<F, R, $($P),*>
            };
        }
    )*};
}

callbacks! {
    (a: A)
    (a: A, b: B)
    (a: A, b: B, c: C)
    (a: A, b: B, c: C, d: D)
    (a: A, b: B, c: C, d: D, e: E)
    (a: A, b: B, c: C, d: D, e: E, g: G, h: H, i: I)
}
