//! The memory protection table entry.

layout! {
    /// Describes a memory region or window. A key's bits above the low byte index the table.
    pub struct Mpt[64] {
        /// An [`MptState`].
        ST = 1:0,
        PBL_HOP_NUM = 3:2,
        PBL_BA_PG_SZ = 7:4,
        PD = 31:8,
        RA_EN = 32:32,
        /// A peer may invalidate the key.
        R_INV_EN = 33:33,
        L_INV_EN = 34:34,
        /// Windows may be bound to the region.
        BIND_EN = 35:35,
        ATOMIC_EN = 36:36,
        RR_EN = 37:37,
        RW_EN = 38:38,
        LW_EN = 39:39,
        MW_CNT = 63:40,
        /// Fast registration may fill the entry.
        FRE = 64:64,
        /// Addresses are bus addresses, and the length is no bound.
        PA = 65:65,
        ZBVA = 66:66,
        /// Set for a window.
        MR_MW = 68:68,
        /// Bound to its PD.
        BPD = 69:69,
        /// Bound to a QP: a window of type 2.
        BQP = 70:70,
        /// `PA0` and `PA1` are valid.
        INNER_PA_VLD = 71:71,
        MW_BIND_QPN = 95:72,
        /// The key of the region under a window.
        BOUND_LKEY = 127:96,
        LEN = 191:128,
        LKEY = 223:192,
        VA = 287:224,
        /// The number of pages.
        PBL_SIZE = 319:288,
        PBL_BA = 380:320 >> 3,
        BLK_MODE = 381:381,
        PA0 = 441:384 >> 6,
        PA1 = 505:448 >> 6,
        PERSIST_EN = 506:506,
        PBL_BUF_PG_SZ = 511:508,
    }
}

codes! {
    /// Whether a key gives access.
    pub struct MptState(u8) {
        VALID = 1,
        /// Waiting for a fast registration or a binding.
        FREE = 2,
    }
}
