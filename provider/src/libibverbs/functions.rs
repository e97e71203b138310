//! The functions of libibverbs that we call, and their prototypes.

use std::ffi::{c_int, c_uint, c_ulong, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use super::release::Release;
use crate::abi::{self, hnsdv::hnsdv_context_attr};

pub type Any = *mut c_void;
pub type Size = usize;

/// Defines [`Library`] from C prototypes.
macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The functions of the libibverbs in this process.
        pub struct Library {
            pub release: Release,
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        /// The size of each argument of each function, for checking against the headers.
        pub const PROTOTYPES: &[(&str, &[usize])] =
            &[$((stringify!($name), &[$(size_of::<$argument>()),*])),*];

        impl Library {
            /// Looks up every function, or names one that is missing.
            pub fn resolve(
                release: Release,
                find: impl Fn(&'static str) -> Option<NonNull<c_void>>,
            ) -> std::result::Result<Self, &'static str> {
                Ok(Self {
                    release,
                    $($name: {
                        let address = find(stringify!($name)).ok_or(stringify!($name))?;
                        // SAFETY: `tests/provider` checks the prototypes against the headers.
                        unsafe { transmute::<NonNull<c_void>, unsafe extern "C" fn($($argument),*) -> $result>(address) }
                    },)*
                })
            }
        }
    };
}

/// A function whose prototype depends on the release. Below, it has no arguments.
pub type Varying = unsafe extern "C" fn();

functions! {
    fn ioctl(c_int, c_ulong, Any) -> c_int;
    fn verbs_register_driver(&'static abi::DeviceOps) -> ();
    fn _verbs_init_and_alloc_context(&abi::Device, c_int, Size, Size, u32) -> Any;
    fn verbs_uninit_context(Any) -> ();
    fn verbs_set_ops(Any, *const *const ()) -> ();
    fn verbs_open_device(&abi::Device, Option<&hnsdv_context_attr>) -> Any;
    fn ibv_dontfork_range(Any, Size) -> c_int;
    fn ibv_dofork_range(Any, Size) -> c_int;
    fn ibv_query_gid_type(&abi::Context, u8, c_uint, &mut u32) -> c_int;
    fn ibv_resolve_eth_l2_from_gid(&abi::Context, &abi::AhAttr, &mut [u8; 6], Any) -> c_int;
    fn ibv_cmd_get_context() -> ();
    fn ibv_cmd_query_device_any(&abi::Context, Any, *mut abi::DeviceAttr, Size, Any, &mut Size) -> c_int;
    fn ibv_cmd_query_port(&abi::Context, u8, Any, Any, Size) -> c_int;
    fn ibv_cmd_alloc_pd(&abi::Context, &abi::Pd, Any, Size, Any, Size) -> c_int;
    fn ibv_cmd_dealloc_pd(&abi::Pd) -> c_int;
    fn ibv_cmd_open_xrcd(&abi::Context, &abi::Xrcd, c_int, Any, Any, Size, Any, Size) -> c_int;
    fn ibv_cmd_close_xrcd(&abi::Xrcd) -> c_int;
    fn ibv_cmd_reg_mr(&abi::Pd, Any, Size, u64, c_int, &abi::VerbsMr, Any, Size, Any, Size) -> c_int;
    fn ibv_cmd_rereg_mr(&abi::VerbsMr, u32, Any, Size, u64, c_int, Option<&abi::Pd>, Any, Size, Any, Size) -> c_int;
    fn ibv_cmd_dereg_mr(&abi::VerbsMr) -> c_int;
    fn ibv_cmd_alloc_mw(&abi::Pd, u32, &abi::Mw, Any, Size, Any, Size) -> c_int;
    fn ibv_cmd_dealloc_mw(&abi::Mw) -> c_int;
    fn ibv_cmd_create_cq_ex() -> ();
    fn ibv_cmd_modify_cq(&abi::Cq, Any, Any, Size) -> c_int;
    fn ibv_cmd_destroy_cq(&abi::Cq) -> c_int;
    fn ibv_cmd_create_srq_ex(&abi::Context, &abi::VerbsSrq, &mut abi::SrqInitEx, Any, Size, Any, Size) -> c_int;
    fn ibv_cmd_modify_srq(&abi::VerbsSrq, Any, c_int, Any, Size) -> c_int;
    fn ibv_cmd_query_srq(&abi::VerbsSrq, &mut abi::SrqAttr, Any, Size) -> c_int;
    fn ibv_cmd_destroy_srq(&abi::VerbsSrq) -> c_int;
    fn ibv_cmd_create_qp_ex2() -> ();
    fn ibv_cmd_open_qp(&abi::Context, &abi::VerbsQp, c_int, Any, Any, Size, Any, Size) -> c_int;
    fn ibv_cmd_query_qp(&abi::VerbsQp, &mut abi::QpAttr, c_int, &mut abi::QpInit, Any, Size) -> c_int;
    fn ibv_cmd_modify_qp_ex(&abi::VerbsQp, &abi::QpAttr, c_int, Any, Size, Any, Size) -> c_int;
    fn ibv_cmd_destroy_qp(&abi::VerbsQp) -> c_int;
    fn ibv_cmd_create_ah(&abi::Pd, &abi::Ah, &abi::AhAttr, Any, Size) -> c_int;
    fn ibv_cmd_destroy_ah(&abi::Ah) -> c_int;
}
