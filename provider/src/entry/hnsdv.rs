//! The library's exports. A device that another libhns has taken is passed on to that library.
//!
//! # Safety
//!
//! For every `unsafe fn` here: a device is null or from `ibv_get_device_list`, a context is null or open,
//! and any other pointer is null or as the manual page asks. The exports' doc comments go into `hnsdv.h`.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute_copy;
use std::ptr::{self, NonNull};

use super::{OpenContext, library_of, or_errno, status};
use crate::abi::hnsdv::hnsdv_query_context_comp_mask::HNSDV_CONTEXT_MASK_CONGEST_TYPE;
use crate::abi::hnsdv::{
    hnsdv_context, hnsdv_context_attr, hnsdv_dca_counters, hnsdv_qp_init_attr,
};
use crate::abi::{
    IbvContext as ibv_context, QpInitEx as ibv_qp_init_attr_ex, VerbsDevice as ibv_device,
};
use crate::context::Context;
use crate::errno::{Errno, Result};
use crate::heap::Ref;
use crate::libibverbs::{Library, SharedObject};
use crate::qp::Qp;

type ibv_qp = c_void;

/// Who serves a device or a context.
enum Owner<T, F> {
    Us(T),
    /// Another library, with its function of the same name.
    Other(F),
}

/// `F` must be the type of a pointer to the C function `name`.
unsafe fn owner_of_device<'a, F>(
    device: *mut ibv_device,
    name: &CStr,
) -> Result<Owner<(&'a ibv_device, &'static Library), F>> {
    // SAFETY: the device is null or from libibverbs' list, and so is valid during the call.
    let device = unsafe { device.as_ref() }.ok_or(Errno::EINVAL)?;
    if let Some(library) = library_of(device) {
        return Ok(Owner::Us((device, library)));
    }
    // The provider that took the device is the library in which its operations lie.
    // SAFETY: libibverbs never unloads a provider.
    let function = unsafe { SharedObject::containing(device.ops().cast()) }
        .and_then(|other| other.symbol(name, None));
    // SAFETY: `function` is the address of `name`, and our caller gives that function's type as `F`.
    Ok(Owner::Other(unsafe {
        transmute_copy::<NonNull<c_void>, F>(&function.ok_or(Errno::EOPNOTSUPP)?)
    }))
}

/// `F` must be the type of a pointer to the C function `name`.
unsafe fn owner_of_context<F>(
    context: *mut ibv_context,
    name: &CStr,
) -> Result<Owner<Ref<Context>, F>> {
    // SAFETY: an open context has a live device. If that is ours, `open` made the context an `OpenContext`.
    unsafe {
        let device = context.as_ref().ok_or(Errno::EINVAL)?.device();
        Ok(match owner_of_device(device, name)? {
            Owner::Us(_) => Owner::Us((*context.cast::<OpenContext>()).context()),
            Owner::Other(function) => Owner::Other(function),
        })
    }
}

/// Whether the other hnsdv calls work on this device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hnsdv_is_supported(device: *mut ibv_device) -> bool {
    // SAFETY: the device is null or valid. Another libhns has this prototype too, and gets the same argument.
    unsafe {
        match owner_of_device::<unsafe extern "C" fn(_) -> _>(device, c"hnsdv_is_supported") {
            Ok(Owner::Us(_)) => true,
            Ok(Owner::Other(function)) => function(device),
            Err(_) => false,
        }
    }
}

/// Opens a device, with a pool of rings if attr asks for one. Returns NULL
/// and sets errno on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hnsdv_open_device(
    device: *mut ibv_device,
    attr: *mut hnsdv_context_attr,
) -> *mut ibv_context {
    // SAFETY: both pointers are null or valid, and `open_device` gets only a device of ours. Another
    // libhns has this prototype too, and gets the same arguments.
    unsafe {
        match or_errno(owner_of_device::<unsafe extern "C" fn(_, _) -> _>(
            device,
            c"hnsdv_open_device",
        )) {
            Some(Owner::Us((device, library))) => library.open_device(device, attr.as_ref()).cast(),
            Some(Owner::Other(function)) => function(device, attr),
            None => ptr::null_mut(),
        }
    }
}

/// Reports what the device has beyond verbs. Returns 0 or an errno value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hnsdv_query_device(
    ctx_in: *mut ibv_context,
    attrs_out: *mut hnsdv_context,
) -> c_int {
    // SAFETY: the context is null or open, and `attrs_out` is written only if it is not null. Another
    // libhns has this prototype too, and gets the same arguments.
    unsafe {
        match owner_of_context::<unsafe extern "C" fn(_, _) -> _>(ctx_in, c"hnsdv_query_device") {
            _ if attrs_out.is_null() => status(Err(Errno::EINVAL)),
            Ok(Owner::Us(context)) => {
                let comp_mask = HNSDV_CONTEXT_MASK_CONGEST_TYPE as u64;
                attrs_out.write(hnsdv_context {
                    comp_mask,
                    flags: 0,
                    congest_type: context.congestion,
                    reserved: [0; 7],
                });
                0
            }
            Ok(Owner::Other(function)) => function(ctx_in, attrs_out),
            Err(errno) => status(Err(errno)),
        }
    }
}

/// Creates a QP like ibv_create_qp_ex, with the choices in hns_qp_attr, which
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hnsdv_create_qp(
    context: *mut ibv_context,
    qp_attr: *mut ibv_qp_init_attr_ex,
    hns_qp_attr: *mut hnsdv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the context is null or open, and the attributes are null or as ibv_create_qp_ex(3) and
    // hnsdv_create_qp(3) ask. Another libhns has this prototype too, and gets the same arguments.
    unsafe {
        match or_errno(owner_of_context::<unsafe extern "C" fn(_, _, _) -> _>(
            context,
            c"hnsdv_create_qp",
        )) {
            Some(Owner::Us(context)) => {
                let attr = qp_attr.as_mut().ok_or(Errno::EINVAL);
                let qp =
                    or_errno(attr.and_then(|attr| Qp::create(context, attr, hns_qp_attr.as_ref())));
                qp.map_or(ptr::null_mut(), |qp| qp.to_c().as_ptr())
            }
            Some(Owner::Other(function)) => function(context, qp_attr, hns_qp_attr),
            None => ptr::null_mut(),
        }
    }
}

/// Reads the counters of a context's pool of rings. size is sizeof(*counters).
/// Returns 0, EOPNOTSUPP if the context has no pool, or another errno value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hnsdv_query_dca(
    context: *mut ibv_context,
    counters: *mut hnsdv_dca_counters,
    size: usize,
) -> c_int {
    // SAFETY: the context is null or open. `counters` has `size` bytes, and is written only if those hold
    // the structure. Another libhns has this prototype too, and gets the same arguments.
    unsafe {
        match owner_of_context::<unsafe extern "C" fn(_, _, _) -> _>(context, c"hnsdv_query_dca") {
            _ if counters.is_null() || size < size_of::<hnsdv_dca_counters>() => {
                status(Err(Errno::EINVAL))
            }
            Ok(Owner::Us(context)) => {
                context.reclaim_rings();
                let pool = context.pool.as_ref().ok_or(Errno::EOPNOTSUPP);
                status(pool.and_then(|pool| pool.counters()).map(|now| {
                    // A program that was built with a later header reads zeros in the fields that we lack.
                    counters.cast::<u8>().write_bytes(0, size);
                    counters.write(now);
                }))
            }
            Ok(Owner::Other(function)) => function(context, counters, size),
            Err(errno) => status(Err(errno)),
        }
    }
}
