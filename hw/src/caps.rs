//! The reply to `QUERY_PF_CAPS_NUM`: five descriptors on HIP08, six on HIP09.
//!
//! In descriptors C and D, the `NUM_*` fields but for `NUM_CEQS`, and every `*_DEPTH`, are
//! logarithms.

layout! {
    /// Limits of work requests.
    pub struct CapsA[24] {
        NUMBER_PORTS = 7:0,
        LOCAL_CA_ACK_DELAY = 15:8,
        MAX_SQ_SG = 31:16,
        MAX_SQ_INLINE = 47:32,
        MAX_RQ_SG = 63:48,
        NUM_QPC_TIMER = 111:96,
        NUM_CQC_TIMER = 127:112,
        MAX_SRQ_SGES = 143:128,
        NUM_AEQ_VECTORS = 151:144,
        NUM_OTHER_VECTORS = 159:152,
        MAX_SQ_DESC_SZ = 167:160,
        MAX_RQ_DESC_SZ = 175:168,
        CQE_SZ = 191:184,
    }

    /// Entry sizes and hop counts.
    pub struct CapsB[24] {
        MTPT_ENTRY_SZ = 7:0,
        IRRL_ENTRY_SZ = 15:8,
        TRRL_ENTRY_SZ = 23:16,
        CQC_ENTRY_SZ = 31:24,
        SRQC_ENTRY_SZ = 39:32,
        IDX_ENTRY_SZ = 47:40,
        SCCC_SZ = 55:48,
        MAX_MTU = 63:56,
        QPC_SZ = 79:64,
        QPC_TIMER_ENTRY_SZ = 95:80,
        CQC_TIMER_ENTRY_SZ = 111:96,
        MIN_CQES = 119:112,
        MIN_WQES = 127:120,
        PAGE_SIZE_CAP = 159:128,
        PKEY_TABLE_LEN = 167:160,
        PHY_NUM_UARS = 175:168,
        /// Hops of the context tables, or [`ZERO_HOPS`].
        CTX_HOP_NUM = 183:176,
        /// Hops of CQ and SRQ buffers, or [`ZERO_HOPS`]. Despite its name, not of MRs.
        PBL_HOP_NUM = 191:184,
    }

    /// Object counts.
    pub struct CapsC[24] {
        NUM_PDS = 19:0,
        /// Bits 0 to 11 of the [`Features`].
        CAP_FLAGS = 31:20,
        NUM_CQS = 51:32,
        MAX_GID = 60:52,
        CQ_DEPTH = 86:64,
        NUM_XRCDS = 91:87,
        NUM_MRWS = 115:96,
        NUM_QPS = 147:128,
        MAX_ORD = 155:148,
        SQ_DEPTH = 175:160,
        RQ_DEPTH = 191:176,
    }

    /// More counts, and the hops of a QP's three regions.
    pub struct CapsD[24] {
        NUM_SRQS = 19:0,
        RQWQE_HOP_NUM = 21:20,
        EX_SGE_HOP_NUM = 23:22,
        SQWQE_HOP_NUM = 25:24,
        /// One bit for each congestion control algorithm.
        CONG_CAP = 29:26,
        SRQ_DEPTH = 47:32,
        /// The [`Features`] from bit 12 on.
        CAP_FLAGS_EX = 63:48,
        CEQ_DEPTH = 85:64,
        NUM_CEQS = 95:86,
        AEQ_DEPTH = 117:96,
        AEQ_ARM_ST = 119:118,
        CEQ_ARM_ST = 121:120,
        DEFAULT_ALG = 127:122,
        RSV_PDS = 147:128,
        NUM_UARS = 155:148,
        RSV_QPS = 179:160,
        RSV_UARS = 187:180,
    }

    /// Reserved numbers and event moderation.
    pub struct CapsE[24] {
        RSV_MRWS = 19:0,
        CHUNK_SIZE_SHIFT = 31:20,
        RSV_CQS = 51:32,
        RSV_XRCDS = 63:52,
        RSV_SRQS = 83:64,
        RSV_LKEYS = 115:96,
        CEQ_MAX_CNT = 143:128,
        CEQ_PERIOD = 159:144,
        AEQ_MAX_CNT = 175:160,
        AEQ_PERIOD = 191:176,
    }

    /// HIP09's extra descriptor.
    pub struct CapsF[24] {
        MAX_ACK_REQ_MSG_LEN = 31:0,
    }
}

/// How [`CapsB`] spells zero hops. There, 0 means that the device is told no address at all.
pub const ZERO_HOPS: u64 = 0xff;

codes! {
    /// An optional capability, as its bit number in [`Features`].
    pub struct Feature(u8) {
        REREG_MR = 0,
        ROCE_V1_V2 = 1,
        RQ_INLINE = 2,
        CQ_RECORD_DB = 3,
        QP_RECORD_DB = 4,
        SRQ = 5,
        XRC = 6,
        MW = 7,
        FRMR = 8,
        QP_FLOW_CTRL = 9,
        ATOMIC = 10,
        DIRECT_WQE = 12,
        /// Owner-bit mode.
        SDI_MODE = 14,
        /// Known only from openEuler's driver.
        DCA_MODE = 15,
        STASH = 17,
        CQE_INLINE = 19,
        BOND = 21,
        SRQ_RECORD_DB = 22,
        LIMIT_BANK = 23,
    }
}

/// A set of [`Feature`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u32);

impl Features {
    const EXTENDED_SHIFT: u32 = 12;

    /// Joins the two fields that carry the set.
    pub const fn decode(c: &CapsC, d: &CapsD) -> Self {
        Self((c.get(CapsC::CAP_FLAGS) | d.get(CapsD::CAP_FLAGS_EX) << Self::EXTENDED_SHIFT) as u32)
    }

    /// Splits the set over the two fields that carry it.
    pub fn encode(self, c: &mut CapsC, d: &mut CapsD) {
        c.set_wrapping(CapsC::CAP_FLAGS, self.0);
        d.set(CapsD::CAP_FLAGS_EX, self.0 >> Self::EXTENDED_SHIFT);
    }

    /// Whether the set has `feature`.
    pub const fn has(self, feature: Feature) -> bool {
        self.0 & 1 << feature.0 != 0
    }

    /// The set with `feature` switched on or off.
    #[must_use]
    pub const fn with(self, feature: Feature, on: bool) -> Self {
        Self(self.0 & !(1 << feature.0) | (on as u32) << feature.0)
    }
}
