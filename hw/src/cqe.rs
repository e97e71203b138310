//! Completion queue entries.

layout! {
    /// A completion. HIP09's has 32 more bytes, which hold an inline payload.
    pub struct Cqe[32] {
        /// A [`SendOpcode`](crate::wqe::SendOpcode), or with `S_R` set a [`RecvOpcode`].
        OPCODE = 4:0,
        /// The payload was written over the receive WQE.
        RQ_INLINE = 5:5,
        /// Set for a receive.
        S_R = 6:6,
        /// 1 on the ring's first lap. Written last.
        OWNER = 7:7,
        /// A [`CqeStatus`].
        STATUS = 15:8,
        WQE_IDX = 31:16,
        /// The invalidated key, or the immediate swapped from wire order.
        RKEY_IMMTDATA = 63:32,
        XRC_SRQN = 87:64,
        /// The payload is in the entry's second half.
        CQE_INLINE = 89:88,
        LCL_QPN = 119:96,
        SUB_STATUS = 127:120,
        BYTE_CNT = 159:128,
        SMAC = 207:160,
        /// The packet's [`GidType`](crate::command::GidType).
        PORT_TYPE = 209:208,
        VID = 221:210,
        VID_VLD = 222:222,
        RMT_QPN = 247:224,
        SL = 250:248,
        PORTN = 253:251,
        GRH = 254:254,
        LPK = 255:255,
    }
}

codes! {
    /// What consumed a receive WQE.
    pub struct RecvOpcode(u8) {
        RDMA_WRITE_IMM = 0,
        SEND = 1,
        SEND_WITH_IMM = 2,
        SEND_WITH_INV = 3,
    }

    /// How a work request ended.
    pub struct CqeStatus(u8) {
        SUCCESS = 0x00,
        LOCAL_LENGTH_ERR = 0x01,
        LOCAL_QP_OP_ERR = 0x02,
        LOCAL_PROT_ERR = 0x04,
        WR_FLUSH_ERR = 0x05,
        MW_BIND_ERR = 0x06,
        BAD_RESP_ERR = 0x10,
        LOCAL_ACCESS_ERR = 0x11,
        REMOTE_INVAL_REQ_ERR = 0x12,
        REMOTE_ACCESS_ERR = 0x13,
        REMOTE_OP_ERR = 0x14,
        TRANSPORT_RETRY_EXC_ERR = 0x15,
        RNR_RETRY_EXC_ERR = 0x16,
        REMOTE_ABORT_ERR = 0x22,
        /// The one error that leaves the QP working.
        GENERAL_ERR = 0x23,
        XRC_VIOLATION_ERR = 0x24,
    }
}

impl CqeStatus {
    /// The matching `ibv_wc_status`, whose numbers the kernel's `ib_wc_status` shares.
    pub const fn verbs_status(self) -> u32 {
        match self {
            Self::SUCCESS => 0,
            Self::LOCAL_LENGTH_ERR => 1,
            Self::LOCAL_QP_OP_ERR => 2,
            Self::LOCAL_PROT_ERR => 4,
            Self::WR_FLUSH_ERR => 5,
            Self::MW_BIND_ERR => 6,
            Self::BAD_RESP_ERR => 7,
            Self::LOCAL_ACCESS_ERR => 8,
            Self::REMOTE_INVAL_REQ_ERR => 9,
            Self::REMOTE_ACCESS_ERR => 10,
            Self::REMOTE_OP_ERR => 11,
            Self::TRANSPORT_RETRY_EXC_ERR => 12,
            Self::RNR_RETRY_EXC_ERR => 13,
            Self::XRC_VIOLATION_ERR => 15,
            Self::REMOTE_ABORT_ERR => 16,
            _ => 21,
        }
    }

    /// Whether the QP has stopped, so that software must have the rest of its requests flushed.
    pub const fn stops_qp(self) -> bool {
        !matches!(self, Self::SUCCESS | Self::GENERAL_ERR)
    }
}
