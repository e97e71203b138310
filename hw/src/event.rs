//! Event queue entries.

layout! {
    /// A completion event: 4 bytes on HIP08, padded to 64 on HIP09.
    pub struct Ceqe[8] {
        CQN = 23:0,
        /// 1 on the ring's first lap. Written last.
        OWNER = 31:31,
    }

    /// An asynchronous event: 16 bytes on HIP08, padded to 64 on HIP09.
    pub struct Aeqe[16] {
        /// An [`EventType`].
        EVENT_TYPE = 7:0,
        SUB_TYPE = 15:8,
        /// 1 on the ring's first lap. Written last.
        OWNER = 31:31,
        /// The QP, CQ or SRQ concerned.
        EVENT_QUEUE_NUM = 55:32,
        /// Mailbox completion: the command's result.
        OUT_PARAM = 95:32,
        /// Mailbox completion: the token that was posted.
        TOKEN = 111:96,
        /// Mailbox completion: 1 for success.
        STATUS = 119:112,
    }
}

codes! {
    /// What an [`Aeqe`] reports.
    pub struct EventType(u8) {
        PATH_MIG = 0x01,
        PATH_MIG_FAILED = 0x02,
        COMM_EST = 0x03,
        SQ_DRAINED = 0x04,
        WQ_CATAS_ERROR = 0x05,
        INV_REQ_LOCAL_WQ_ERROR = 0x06,
        LOCAL_WQ_ACCESS_ERROR = 0x07,
        SRQ_LIMIT_REACH = 0x08,
        SRQ_LAST_WQE_REACH = 0x09,
        SRQ_CATAS_ERROR = 0x0a,
        CQ_ACCESS_ERROR = 0x0b,
        CQ_OVERFLOW = 0x0c,
        DB_OVERFLOW = 0x12,
        /// A mailbox command has finished.
        MB = 0x13,
        FLR = 0x15,
        XRCD_VIOLATION = 0x16,
        INVALID_XRCETH = 0x17,
    }
}
