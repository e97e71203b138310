//! Alters a verbs ioctl on its way, to meet the provider with a kernel that is not to be had.

use std::ffi::{c_int, c_ulong, c_void};
use std::slice;

use super::Plan;

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

/// Objects and methods.
const GET_CONTEXT: (u16, u16) = (0, 3);

/// Attributes.
const DRIVER_INPUT: u16 = 0x1000;
const DRIVER_OUTPUT: u16 = 0x1001;

/// `struct ib_uverbs_ioctl_hdr`.
#[repr(C)]
struct Header {
    _length: u16,
    object: u16,
    method: u16,
    attributes: u16,
    _rest: [u64; 2],
}

/// `struct ib_uverbs_attr`. Input of up to eight bytes is in `data`, and all else behind it.
#[repr(C)]
struct Attribute {
    id: u16,
    len: u16,
    _flags: u32,
    data: u64,
}

/// The object and the method of a verbs ioctl.
///
/// # Safety
/// `argument` is what `request` needs.
pub unsafe fn method_of(request: c_ulong, argument: *mut c_void) -> Option<(u16, u16)> {
    let header = argument.cast::<Header>();
    // SAFETY: the argument of a verbs ioctl begins with a header.
    (request as u32 == RDMA_VERBS_IOCTL).then(|| unsafe { ((*header).object, (*header).method) })
}

/// Makes `call` as `plan` would have it.
///
/// # Safety
/// `argument` is what `request` needs.
pub unsafe fn ioctl(
    plan: &Plan,
    request: c_ulong,
    argument: *mut c_void,
    call: impl FnOnce() -> c_int,
) -> c_int {
    let find = |planned: bool, method, id| {
        let header = argument.cast::<Header>();
        // SAFETY: a verbs ioctl has a header, followed by as many attributes as that says.
        unsafe {
            let is_verbs = planned && request as u32 == RDMA_VERBS_IOCTL;
            if !is_verbs || ((*header).object, (*header).method) != method {
                return None;
            }
            let (first, count) = (header.add(1).cast::<Attribute>(), (*header).attributes);
            slice::from_raw_parts_mut(first, count.into())
                .iter_mut()
                .find(|attribute| attribute.id == id)
        }
    };
    if let Some(input) = find(plan.old_kernel, GET_CONTEXT, DRIVER_INPUT) {
        assert_eq!(input.len, 8, "mainline's request");
        input.data = 0;
    }
    let result = call();
    if let Some(output) = find(plan.odd_qp_limit, GET_CONTEXT, DRIVER_OUTPUT) {
        // SAFETY: this points to the caller's response, which begins with `qp_tab_size`.
        unsafe { *(output.data as *mut u32) += 1 };
    }
    result
}
