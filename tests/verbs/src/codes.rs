//! The numbers of the verbs API, as open enumerations that print by name.

#![allow(
    missing_docs,
    reason = "each constant is verbs.h's, without its prefix"
)]

use std::fmt;
use std::ops::BitOr;

use rdma_sys::{
    ibv_access_flags as access, ibv_event_type::*, ibv_mtu::*, ibv_qp_state::*, ibv_qp_type::*,
    ibv_wc_flags as wc_flags, ibv_wc_opcode::*, ibv_wc_status::*,
};

macro_rules! codes {
    ($(#[$doc:meta])* $name:ident($repr:ty) { $($code:ident = $value:expr),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub struct $name(pub $repr);

        impl $name {
            $(pub const $code: Self = Self($value);)*
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$code => f.write_str(stringify!($code)),)*
                    Self(other) => write!(f, "{}({other})", stringify!($name)),
                }
            }
        }
    };
}

codes! {
    /// An error exactly as the provider gave it, be it zero or negative.
    Errno(i32) {
        EACCES = libc::EACCES,
        EBADF = libc::EBADF,
        EBUSY = libc::EBUSY,
        EFAULT = libc::EFAULT,
        EINVAL = libc::EINVAL,
        EIO = libc::EIO,
        ENODEV = libc::ENODEV,
        ENOMEM = libc::ENOMEM,
        EOPNOTSUPP = libc::EOPNOTSUPP,
    }
}

codes! {
    /// How a work request ended.
    Status(u32) {
        SUCCESS = IBV_WC_SUCCESS,
        LOC_LEN_ERR = IBV_WC_LOC_LEN_ERR,
        LOC_QP_OP_ERR = IBV_WC_LOC_QP_OP_ERR,
        LOC_PROT_ERR = IBV_WC_LOC_PROT_ERR,
        WR_FLUSH_ERR = IBV_WC_WR_FLUSH_ERR,
        MW_BIND_ERR = IBV_WC_MW_BIND_ERR,
        LOC_ACCESS_ERR = IBV_WC_LOC_ACCESS_ERR,
        REM_INV_REQ_ERR = IBV_WC_REM_INV_REQ_ERR,
        REM_ACCESS_ERR = IBV_WC_REM_ACCESS_ERR,
        REM_OP_ERR = IBV_WC_REM_OP_ERR,
        RETRY_EXC_ERR = IBV_WC_RETRY_EXC_ERR,
        RNR_RETRY_EXC_ERR = IBV_WC_RNR_RETRY_EXC_ERR,
        REM_INV_RD_REQ_ERR = IBV_WC_REM_INV_RD_REQ_ERR,
        GENERAL_ERR = IBV_WC_GENERAL_ERR,
    }
}

codes! {
    /// What a completion reports.
    Opcode(u32) {
        SEND = IBV_WC_SEND,
        RDMA_WRITE = IBV_WC_RDMA_WRITE,
        RDMA_READ = IBV_WC_RDMA_READ,
        COMP_SWAP = IBV_WC_COMP_SWAP,
        FETCH_ADD = IBV_WC_FETCH_ADD,
        BIND_MW = IBV_WC_BIND_MW,
        RECV = IBV_WC_RECV,
        RECV_RDMA_WITH_IMM = IBV_WC_RECV_RDMA_WITH_IMM,
    }
}

codes! {
    /// The flags of a completion.
    WcFlags(u32) {
        NONE = 0,
        GRH = wc_flags::IBV_WC_GRH.0,
        WITH_IMM = wc_flags::IBV_WC_WITH_IMM.0,
        WITH_INV = wc_flags::IBV_WC_WITH_INV.0,
    }
}

codes! {
    /// What an asynchronous event reports.
    EventKind(u32) {
        CQ_ERR = IBV_EVENT_CQ_ERR as u32,
        QP_FATAL = IBV_EVENT_QP_FATAL as u32,
        QP_REQ_ERR = IBV_EVENT_QP_REQ_ERR as u32,
        QP_ACCESS_ERR = IBV_EVENT_QP_ACCESS_ERR as u32,
        COMM_EST = IBV_EVENT_COMM_EST as u32,
        DEVICE_FATAL = IBV_EVENT_DEVICE_FATAL as u32,
        PORT_ACTIVE = IBV_EVENT_PORT_ACTIVE as u32,
        PORT_ERR = IBV_EVENT_PORT_ERR as u32,
        SRQ_ERR = IBV_EVENT_SRQ_ERR as u32,
        SRQ_LIMIT_REACHED = IBV_EVENT_SRQ_LIMIT_REACHED as u32,
        QP_LAST_WQE_REACHED = IBV_EVENT_QP_LAST_WQE_REACHED as u32,
    }
}

codes! {
    /// The state of a QP.
    State(u32) {
        RESET = IBV_QPS_RESET,
        INIT = IBV_QPS_INIT,
        RTR = IBV_QPS_RTR,
        RTS = IBV_QPS_RTS,
        ERR = IBV_QPS_ERR,
    }
}

codes! {
    /// The transport of a QP.
    QpType(u32) {
        RC = IBV_QPT_RC,
        UC = IBV_QPT_UC,
        UD = IBV_QPT_UD,
        RAW_PACKET = IBV_QPT_RAW_PACKET,
        XRC_SEND = IBV_QPT_XRC_SEND,
        XRC_RECV = IBV_QPT_XRC_RECV,
    }
}

codes! {
    /// A path MTU.
    Mtu(u32) {
        B256 = IBV_MTU_256,
        B1024 = IBV_MTU_1024,
        B4096 = IBV_MTU_4096,
    }
}

codes! {
    /// The rights of a region, a window or a QP.
    Access(u32) {
        LOCAL_READ = 0,
        LOCAL_WRITE = access::IBV_ACCESS_LOCAL_WRITE.0,
        REMOTE_WRITE = access::IBV_ACCESS_REMOTE_WRITE.0,
        REMOTE_READ = access::IBV_ACCESS_REMOTE_READ.0,
        REMOTE_ATOMIC = access::IBV_ACCESS_REMOTE_ATOMIC.0,
        MW_BIND = access::IBV_ACCESS_MW_BIND.0,
        ZERO_BASED = access::IBV_ACCESS_ZERO_BASED.0,
        RELAXED_ORDERING = access::IBV_ACCESS_RELAXED_ORDERING.0,
        ALL = Self::LOCAL_WRITE.0
            | Self::REMOTE_WRITE.0
            | Self::REMOTE_READ.0
            | Self::REMOTE_ATOMIC.0,
    }
}

impl Access {
    /// These rights, less `others`.
    #[must_use]
    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOr for WcFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
