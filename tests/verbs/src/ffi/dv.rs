//! `hnsdv.h`, declared afresh so that a change to its ABI fails a test. The calls are looked up
//! in the library that drives the device, so one program runs on every provider.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute_copy;

use rdma_sys::{ibv_context, ibv_device, ibv_qp, ibv_qp_init_attr_ex};

use super::check;
use crate::{Api, Context, Result};

/// Only this project's library has it.
const QUERY_DCA: &CStr = c"hnsdv_query_dca";

/// `struct hnsdv_qp_init_attr`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct QpAttr {
    /// Bit 0 for `create_flags`, bit 1 for `congest_type`.
    pub comp_mask: u64,
    /// Bit 0 asks for DCA.
    pub create_flags: u32,
    /// One bit of [`DeviceAttr::congest_type`].
    pub congest_type: u8,
    /// Zero.
    pub reserved: [u8; 3],
}

impl QpAttr {
    /// Asks for a QP that borrows its ring.
    pub const DCA: Self = Self {
        comp_mask: 1 << 0,
        create_flags: 1 << 0,
        congest_type: 0,
        reserved: [0; 3],
    };

    /// Asks for a congestion control algorithm.
    pub fn congestion(congest_type: u8) -> Self {
        Self {
            comp_mask: 1 << 1,
            congest_type,
            ..Self::default()
        }
    }
}

/// `struct hnsdv_context`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceAttr {
    /// Bit 0 for `congest_type`.
    pub comp_mask: u64,
    /// None is defined.
    pub flags: u64,
    /// A bit each for DCQCN, LDCP, HC3 and DIP.
    pub congest_type: u8,
    /// Zero.
    pub reserved: [u8; 7],
}

/// `struct hnsdv_context_attr`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ContextAttr {
    /// Bit 0 asks for a DCA pool.
    pub flags: u64,
    /// A bit for each field below, in order.
    pub comp_mask: u64,
    /// How many QPs get a status slot.
    pub dca_prime_qps: u32,
    /// The step by which the pool grows.
    pub dca_unit_size: u32,
    /// The most that it grows to.
    pub dca_max_size: u64,
    /// The free bytes that it keeps.
    pub dca_min_size: u64,
}

impl ContextAttr {
    /// A pool with every size left to the provider.
    pub fn dca() -> Self {
        Self {
            flags: 1,
            ..Self::default()
        }
    }

    /// Sets `dca_prime_qps`.
    #[must_use]
    pub fn prime_qps(mut self, count: u32) -> Self {
        (self.comp_mask, self.dca_prime_qps) = (self.comp_mask | 1 << 0, count);
        self
    }

    /// Sets `dca_unit_size`.
    #[must_use]
    pub fn unit(mut self, bytes: u32) -> Self {
        (self.comp_mask, self.dca_unit_size) = (self.comp_mask | 1 << 1, bytes);
        self
    }

    /// Sets `dca_max_size`.
    #[must_use]
    pub fn max(mut self, bytes: u64) -> Self {
        (self.comp_mask, self.dca_max_size) = (self.comp_mask | 1 << 2, bytes);
        self
    }

    /// Sets `dca_min_size`.
    #[must_use]
    pub fn min(mut self, bytes: u64) -> Self {
        (self.comp_mask, self.dca_min_size) = (self.comp_mask | 1 << 3, bytes);
        self
    }
}

/// `struct hnsdv_dca_counters`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DcaCounters {
    /// The size of the pool.
    pub pool_size: u64,
    /// What no QP holds of it.
    pub free_size: u64,
    /// The QPs that hold a ring.
    pub attached_qps: u64,
    /// How often a QP got a ring.
    pub attaches: u64,
    /// How often one gave it back.
    pub reclaims: u64,
}

type CreateQp =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut QpAttr) -> *mut ibv_qp;
type OpenDevice = unsafe extern "C" fn(*mut ibv_device, *mut ContextAttr) -> *mut ibv_context;
type IsSupported = unsafe extern "C" fn(*mut ibv_device) -> bool;
type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *mut DeviceAttr) -> c_int;
type QueryDca = unsafe extern "C" fn(*mut ibv_context, *mut DcaCounters, usize) -> c_int;

fn find(context: &Context, name: &CStr) -> *mut c_void {
    let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD;
    // SAFETY: both strings are terminated, and the library is loaded already and stays so.
    unsafe {
        let library = libc::dlopen(context.provider_path().as_ptr(), flags);
        assert!(!library.is_null(), "the provider is not loaded");
        libc::dlsym(library, name.as_ptr())
    }
}

/// # Safety
/// `F` is the type of the function `name`.
unsafe fn function<F>(context: &Context, name: &CStr) -> F {
    let address = find(context, name);
    assert!(!address.is_null(), "the provider has no {name:?}");
    // SAFETY: the caller vouches for the type.
    unsafe { transmute_copy(&address) }
}

pub(super) fn is_ours(context: &Context) -> bool {
    !find(context, QUERY_DCA).is_null()
}

pub(super) fn create_qp(context: &Context) -> CreateQp {
    // SAFETY: that is its prototype.
    unsafe { function(context, c"hnsdv_create_qp") }
}

/// Whether the provider has hnsdv at all, as the C one has from rdma-core 51.
pub fn exists(context: &Context) -> bool {
    !find(context, c"hnsdv_is_supported").is_null()
}

/// `hnsdv_is_supported`, of the context's device.
pub fn is_supported(context: &Context) -> bool {
    // SAFETY: that is its prototype, and the context is live.
    unsafe { function::<IsSupported>(context, c"hnsdv_is_supported")((*context.raw()).device) }
}

/// `hnsdv_query_device`.
pub fn query_device(context: &Context) -> Result<DeviceAttr> {
    let mut attr = DeviceAttr::default();
    // SAFETY: that is its prototype, and the context is live.
    check(unsafe {
        function::<QueryDevice>(context, c"hnsdv_query_device")(context.raw(), &mut attr)
    })?;
    Ok(attr)
}

/// `hnsdv_query_dca`.
pub fn query_dca(context: &Context) -> Result<DcaCounters> {
    let mut counters = DcaCounters::default();
    // SAFETY: that is its prototype, and the context is live.
    check(unsafe {
        function::<QueryDca>(context, QUERY_DCA)(
            context.raw(),
            &mut counters,
            size_of::<DcaCounters>(),
        )
    })?;
    Ok(counters)
}

/// `hnsdv_open_device`.
pub fn open_device(api: Api, attr: ContextAttr) -> Result<Context> {
    // SAFETY: that is its prototype. The ordinary context serves only to find the library.
    let open: OpenDevice = unsafe { function(&Context::open(api)?, c"hnsdv_open_device") };
    // SAFETY: the device comes from the list that `open_by` holds.
    Context::open_by(api, |device| unsafe { open(device, &mut { attr }) })
}
