//! The shared receive queue context.

layout! {
    /// An SRQ's context. Its index ring (`IDX`) holds the 32-bit numbers of posted WQEs.
    pub struct Srqc[64] {
        SRQ_ST = 1:0,
        WQE_HOP_NUM = 3:2,
        /// Log2 of the depth.
        SHIFT = 7:4,
        SRQN = 31:8,
        LIMIT_WL = 47:32,
        XRCD = 87:64,
        PRODUCER_IDX = 111:96,
        CONSUMER_IDX = 127:112,
        WQE_BT_BA = 188:128 >> 3,
        /// Set for XRC.
        SRQ_TYPE = 191:191,
        PD = 215:192,
        /// Log2 of the SGEs in a WQE.
        RQWS = 219:216,
        IDX_BT_BA = 284:224 >> 3,
        IDX_CUR_BLK_ADDR = 339:288 >> 12,
        IDX_HOP_NUM = 343:342,
        IDX_BA_PG_SZ = 347:344,
        IDX_BUF_PG_SZ = 351:348,
        IDX_NXT_BLK_ADDR = 403:352 >> 12,
        XRC_CQN = 439:416,
        WQE_BA_PG_SZ = 443:440,
        WQE_BUF_PG_SZ = 447:444,
        DB_RECORD_EN = 448:448,
        DB_RECORD_ADDR = 511:449 >> 1,
    }
}
