//! The completion queue context.

layout! {
    /// A CQ's context.
    pub struct Cqc[64] {
        CQ_ST = 1:0,
        OVER_IGNORE = 4:4,
        /// A [`CqArmState`].
        ARM_ST = 7:6,
        /// Log2 of the depth.
        SHIFT = 12:8,
        CMD_SN = 14:13,
        CEQN = 23:15,
        CQN = 55:32,
        /// 0 for 32-byte entries, 1 for 64.
        CQE_SIZE = 60:59,
        STASH = 63:63,
        CQE_CUR_BLK_ADDR = 115:64 >> 12,
        CQE_HOP_NUM = 127:126,
        CQE_NEX_BLK_ADDR = 179:128 >> 12,
        CQE_BAR_PG_SZ = 187:184,
        CQE_BUF_PG_SZ = 191:188,
        CQ_PRODUCER_IDX = 215:192,
        CQ_CONSUMER_IDX = 247:224,
        CQE_BA = 316:256 >> 3,
        DB_RECORD_EN = 320:320,
        CQE_DB_RECORD_ADDR = 383:321 >> 1,
        CQE_CNT = 407:384,
        /// Moderation: completions for each event.
        CQ_MAX_CNT = 431:416,
        /// Moderation: the longest delay of an event.
        CQ_PERIOD = 447:432,
        SE_CQE_IDX = 503:480,
    }
}

codes! {
    /// Which completion raises a CQ's next event.
    pub struct CqArmState(u8) {
        DISARMED = 0,
        NEXT = 2,
        NEXT_SOLICITED = 3,
    }
}
