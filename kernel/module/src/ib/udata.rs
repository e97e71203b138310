// SPDX-License-Identifier: GPL-2.0-only
//! What a process sends with a verb, and gets back.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use bindings as c;
use hns_core::{Context, Errno, Result, User};
use hns_kernel_abi::Plain;

use super::object::Live;
use crate::ffi::{FromC, check};
use crate::linux::Linux;

/// The driver's part of a command from a process. A consumer in the kernel has none.
#[derive(Clone, Copy)]
pub struct Udata<'a>(Option<NonNull<c::ib_udata>>, PhantomData<&'a c::ib_udata>);

impl FromC for Udata<'_> {
    type C = *mut c::ib_udata;

    unsafe fn from_c(raw: Self::C) -> Self {
        Self(NonNull::new(raw), PhantomData)
    }
}

/// A process's request to create an object.
pub struct Request<'a, R> {
    context: &'a Context<Linux>,
    payload: R,
}

impl<R> Request<'_, R> {
    pub fn user(&self) -> User<'_, Linux, R> {
        User {
            context: self.context,
            caller: &(),
            request: &self.payload,
        }
    }
}

impl<'a> Udata<'a> {
    pub fn is_user(self) -> bool {
        self.0.is_some()
    }

    /// The context of the process.
    pub fn context(self) -> Option<Live<'a, c::ib_ucontext>> {
        // SAFETY: udata is part of a bundle, whose context is null or complete during the command.
        unsafe {
            let context = NonNull::new(c::glue_udata_context(self.0?.as_ptr()))?;
            Some(Live::from_c(context.as_ptr()))
        }
    }

    /// Reads the payload, of which an older provider sends only the start.
    pub fn read<R: Plain>(self) -> Result<R> {
        let (udata, mut payload) = (self.0.ok_or(Errno::EINVAL)?, R::default());
        // SAFETY: the udata is alive, and any bytes make an `R`.
        check(unsafe {
            c::glue_read_request(
                ptr::from_mut(&mut payload).cast(),
                size_of::<R>(),
                udata.as_ptr(),
            )
        })?;
        Ok(payload)
    }

    /// Reads the request, if there is a process.
    pub fn request<R: Plain>(self) -> Result<Option<Request<'a, R>>> {
        if !self.is_user() {
            return Ok(None);
        }
        let context = &self.context().ok_or(Errno::EINVAL)?.get().context;
        Ok(Some(Request {
            context,
            payload: self.read()?,
        }))
    }

    /// Writes as much of `response` as the process has room for, if there is a process.
    pub fn respond<R: Plain>(self, response: &R) -> Result {
        let Some(udata) = self.0 else { return Ok(()) };
        // SAFETY: the udata is alive, and an `R` has no padding to leak.
        check(unsafe {
            c::glue_write_response(
                udata.as_ptr(),
                ptr::from_ref(response).cast(),
                size_of::<R>(),
            )
        })
    }
}

/// The attributes of an ioctl, which ib_core has checked against the method's declaration.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(
    *mut c::uverbs_attr_bundle,
    PhantomData<&'a c::uverbs_attr_bundle>,
);

impl FromC for Attributes<'_> {
    type C = *mut c::uverbs_attr_bundle;

    unsafe fn from_c(raw: Self::C) -> Self {
        Self(raw, PhantomData)
    }
}

/// What an attribute can hold.
pub trait Integer: Default {}
impl Integer for u32 {}
impl Integer for u64 {}

impl<'a> Attributes<'a> {
    /// A consumer in the kernel passes no bundle, and so has no udata.
    pub fn udata(self) -> Udata<'a> {
        // SAFETY: the bundle is null or alive.
        unsafe { Udata::from_c(c::glue_bundle_udata(self.0)) }
    }

    pub fn as_ptr(self) -> Result<*mut c::uverbs_attr_bundle> {
        if self.0.is_null() {
            Err(Errno::EINVAL)
        } else {
            Ok(self.0)
        }
    }

    pub fn get<T: Integer>(self, id: u16) -> Result<T> {
        let mut value = T::default();
        // SAFETY: the bundle is alive, and any bytes make an integer.
        check(unsafe {
            c::glue_read_attribute(
                self.as_ptr()?,
                id,
                ptr::from_mut(&mut value).cast(),
                size_of::<T>(),
            )
        })?;
        Ok(value)
    }

    pub fn put<T: Integer>(self, id: u16, value: T) -> Result {
        // SAFETY: the bundle is alive.
        check(unsafe {
            c::glue_write_attribute(
                self.as_ptr()?,
                id,
                ptr::from_ref(&value).cast(),
                size_of::<T>(),
            )
        })
    }
}
