//! The driver-independent part of uverbs, as far as hns uses it.
//!
//! A structure is named as in `ib_user_verbs.h`, without `ib_uverbs_`. The driver's payload from
//! [`hns`](crate::hns) follows it.

/// Defines modules of constants, which keep C's names without the prefix.
macro_rules! numbers {
    ($($(#[$doc:meta])* $module:ident: $type:ty = $prefix:literal { $($name:ident = $value:expr),* $(,)? })*) => {$(
        $(#[$doc])*
        #[allow(missing_docs)]
        pub mod $module {
            $(pub const $name: $type = $value;)*
            /// All of these.
            pub const ALL: &[$type] = &[$($name),*];
            /// Their names in C, in the same order.
            pub const C_NAMES: &[&str] = &[$(concat!($prefix, stringify!($name))),*];
        }
    )*};
}

mod device;
pub mod ioctl;
mod memory;
mod qp;
mod queues;

pub use device::*;
pub use memory::*;
pub use qp::*;
pub use queues::*;

/// The version that sysfs reports for the written commands.
pub const ABI_VERSION: u32 = 6;

numbers! {
    /// Commands that are written to the device file, or wrapped in an ioctl.
    command: u32 = "IB_USER_VERBS_CMD_" {
        GET_CONTEXT = 0, QUERY_DEVICE = 1, QUERY_PORT = 2, ALLOC_PD = 3, DEALLOC_PD = 4,
        CREATE_AH = 5, DESTROY_AH = 8, REG_MR = 9, REREG_MR = 11, DEREG_MR = 13, ALLOC_MW = 14,
        DEALLOC_MW = 16, CREATE_COMP_CHANNEL = 17, CREATE_CQ = 18, DESTROY_CQ = 20, CREATE_QP = 24,
        QUERY_QP = 25, MODIFY_QP = 26, DESTROY_QP = 27, CREATE_SRQ = 32, MODIFY_SRQ = 33,
        QUERY_SRQ = 34, DESTROY_SRQ = 35, OPEN_XRCD = 37, CLOSE_XRCD = 38, CREATE_XSRQ = 39,
        OPEN_QP = 40, COMMAND_MASK = 0xff, FLAG_EXTENDED = 1 << 31,
    }
    /// Commands that go with [`command::FLAG_EXTENDED`].
    extended: u32 = "IB_USER_VERBS_EX_CMD_" {
        QUERY_DEVICE = 1, CREATE_CQ = 18, CREATE_QP = 24, MODIFY_QP = 26, MODIFY_CQ = 57,
    }
    /// Access flags beyond those that the device itself knows.
    access: u32 = "IB_UVERBS_ACCESS_" {
        ON_DEMAND = 1 << 6, HUGETLB = 1 << 7, FLUSH_GLOBAL = 1 << 8, FLUSH_PERSISTENT = 1 << 9,
        OPTIONAL_RANGE = 0x3ff << 20,
    }
    /// The transports that user space can ask for.
    qp_type: u8 = "IB_UVERBS_QPT_" {
        RC = 2, UC = 3, UD = 4, RAW_PACKET = 8, XRC_INI = 9, XRC_TGT = 10, DRIVER = 0xff,
    }
    /// Flags for creating a QP.
    qp_flag: u32 = "IB_UVERBS_QP_CREATE_" { SQ_SIG_ALL = 1 << 12 }
    /// The types of SRQ.
    srq_type: u32 = "IB_UVERBS_SRQT_" { BASIC = 0, XRC = 1 }
    /// How packets from a GID are framed.
    gid_type: u32 = "IB_UVERBS_GID_TYPE_" { ROCE_V1 = 1, ROCE_V2 = 2 }
    /// A port's capabilities.
    port_cap: u32 = "IB_UVERBS_PCF_" {
        CM_SUP = 1 << 16, REINIT_SUP = 1 << 18, VENDOR_CLASS_SUP = 1 << 20, BOOT_MGMT_SUP = 1 << 23,
        IP_BASED_GIDS = 1 << 26,
    }
    /// What a kernel tells libibverbs that it can do.
    core_support: u64 = "IB_UVERBS_CORE_SUPPORT_" { OPTIONAL_MR_ACCESS = 1 << 0 }
}
