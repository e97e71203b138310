//! The enumerations of `verbs.h`. C may pass any number, so none is a Rust `enum`.

/// Defines one module of constants for each enumeration, and lists them all as `NUMBERS`.
macro_rules! numbers {
    ($($module:ident: $type:ty = $prefix:literal { $($name:ident = $value:expr),* $(,)? })*) => {
        $(pub mod $module { $(pub const $name: $type = $value;)* })*

        /// Every constant that we share with libibverbs, by its name in C.
        pub const NUMBERS: &[(&str, u64)] =
            &[$($((concat!($prefix, stringify!($name)), $module::$name as u64),)*)*];
    };
}

numbers! {
    wr_opcode: u32 = "IBV_WR_" {
        RDMA_WRITE = 0, RDMA_WRITE_WITH_IMM = 1, SEND = 2, SEND_WITH_IMM = 3, RDMA_READ = 4,
        ATOMIC_CMP_AND_SWP = 5, ATOMIC_FETCH_AND_ADD = 6, BIND_MW = 8, SEND_WITH_INV = 9,
    }
    send_flag: u32 = "IBV_SEND_" {
        FENCE = 1 << 0, SIGNALED = 1 << 1, SOLICITED = 1 << 2, INLINE = 1 << 3,
    }
    wc_opcode: u32 = "IBV_WC_" {
        SEND = 0, RDMA_WRITE = 1, RDMA_READ = 2, COMP_SWAP = 3, FETCH_ADD = 4, BIND_MW = 5,
        RECV = 128, RECV_RDMA_WITH_IMM = 129,
    }
    wc_flag: u32 = "IBV_WC_" { GRH = 1 << 0, WITH_IMM = 1 << 1, WITH_INV = 1 << 3 }
    wc_field: u64 = "IBV_WC_" { STANDARD_FLAGS = 0x7f, EX_WITH_CVLAN = 1 << 8 }
    cq_mask: u32 = "IBV_CQ_INIT_ATTR_MASK_" { FLAGS = 1 << 0, PD = 1 << 1 }
    cq_flag: u32 = "IBV_CREATE_CQ_ATTR_" { SINGLE_THREADED = 1 << 0, IGNORE_OVERRUN = 1 << 1 }
    qp_type: u32 = "IBV_QPT_" { RC = 2, UD = 4, XRC_SEND = 9, XRC_RECV = 10 }
    qp_state: u32 = "IBV_QPS_" { RESET = 0, INIT = 1, RTR = 2, ERR = 6 }
    qp_init_mask: u32 = "IBV_QP_INIT_ATTR_" { PD = 1 << 0, XRCD = 1 << 1, SEND_OPS_FLAGS = 1 << 6 }
    qp_mask: i32 = "IBV_QP_" { STATE = 1 << 0, QKEY = 1 << 6, AV = 1 << 7, PATH_MTU = 1 << 8 }
    qp_ex_mask: u32 = "VERBS_QP_" { EX = 1 << 1 }
    send_op: u64 = "IBV_QP_EX_WITH_" {
        RDMA_WRITE = 1 << 0, RDMA_WRITE_WITH_IMM = 1 << 1, SEND = 1 << 2, SEND_WITH_IMM = 1 << 3,
        RDMA_READ = 1 << 4, ATOMIC_CMP_AND_SWP = 1 << 5, ATOMIC_FETCH_AND_ADD = 1 << 6,
        SEND_WITH_INV = 1 << 9,
    }
    srq_type: u32 = "IBV_SRQT_" { BASIC = 0, XRC = 1 }
    srq_mask: u32 = "IBV_SRQ_INIT_ATTR_" { TYPE = 1 << 0, PD = 1 << 1, XRCD = 1 << 2, CQ = 1 << 3 }
    parent_mask: u32 = "IBV_PARENT_DOMAIN_INIT_ATTR_" { ALLOCATORS = 1 << 0, PD_CONTEXT = 1 << 1 }
    access: u32 = "IBV_ACCESS_" {
        LOCAL_WRITE = 1 << 0, REMOTE_WRITE = 1 << 1, REMOTE_READ = 1 << 2, REMOTE_ATOMIC = 1 << 3,
    }
    rereg: u32 = "IBV_REREG_MR_CHANGE_" { TRANSLATION = 1 << 0, PD = 1 << 1, ACCESS = 1 << 2 }
    mw_type: u32 = "IBV_MW_" { TYPE_1 = 1, TYPE_2 = 2 }
    event: u32 = "IBV_EVENT_" {
        QP_FATAL = 1, QP_REQ_ERR = 2, QP_ACCESS_ERR = 3, QP_LAST_WQE_REACHED = 16,
    }
    gid_type: u32 = "IBV_GID_TYPE_SYSFS_" { ROCE_V2 = 1 }
    device_match: u8 = "VERBS_MATCH_" { SENTINEL = 0, PCI = 1 }
}
