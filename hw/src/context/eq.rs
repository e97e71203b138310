//! The event queue context.

layout! {
    /// The context of the AEQ or of a CEQ.
    pub struct Eqc[64] {
        EQ_ST = 1:0,
        EQE_HOP_NUM = 3:2,
        OVER_IGNORE = 4:4,
        COALESCE = 5:5,
        /// An [`EqArmState`].
        ARM_ST = 7:6,
        EQN = 15:8,
        EQE_CNT = 31:16,
        EQE_BA_PG_SZ = 35:32,
        EQE_BUF_PG_SZ = 39:36,
        EQ_PROD_INDX = 63:40,
        EQ_MAX_CNT = 79:64,
        EQ_PERIOD = 95:80,
        EQE_BA = 188:128 >> 3,
        /// Log2 of the depth.
        SHIFT = 199:192,
        MSI_INDX = 207:200,
        CUR_EQE_BA = 259:208 >> 12,
        EQ_CONS_INDX = 287:264,
        NEX_EQE_BA = 339:288 >> 12,
        /// 1 for 64-byte entries.
        EQE_SIZE = 341:340,
    }
}

codes! {
    /// Whether an event queue's next entry raises an interrupt.
    pub struct EqArmState(u8) {
        FIRED = 0,
        ARMED = 1,
        ALWAYS_ARMED = 3,
    }
}
