//! Work queue entries.
//!
//! A send WQE is 64 bytes. What does not fit goes into the QP's extended SGE ring, from
//! `MSG_START_SGE_IDX` on. A receive WQE is a list of [`Sge`]s.

mod compose;

pub use compose::{Binding, Header, Operands, Sink};

layout! {
    /// The first half of an RC or XRC send WQE. Two [`Sge`]s or 32 inline bytes follow.
    pub struct RcWqe[32] {
        /// A [`SendOpcode`].
        OPCODE = 4:0,
        /// Direct WQE: the service level's low bits.
        DB_SL_L = 6:5,
        /// DCA: the QP number's low bits.
        SQPN_L = 6:5,
        /// 1 on the ring's first lap.
        OWNER = 7:7,
        /// Asks for a completion.
        CQE = 8:8,
        /// The weak fence, which does not wait for a read's data. Verbs' fence is `SO`.
        FENCE = 9:9,
        /// Strong ordering.
        SO = 10:10,
        /// Solicited event.
        SE = 11:11,
        INLINE = 12:12,
        /// Direct WQE: the service level's high bits.
        DB_SL_H = 14:13,
        /// Direct WQE: the new producer index.
        WQE_IDX = 30:15,
        /// DCA: the QP number's high bits.
        SQPN_H = 30:13,
        /// Marks a direct WQE.
        FLAG = 31:31,
        MSG_LEN = 63:32,
        /// The key to invalidate, a window's new key, or the immediate swapped from wire order.
        INV_KEY_IMMTDATA = 95:64,
        XRC_SRQN = 119:96,
        SGE_NUM = 127:120,
        MSG_START_SGE_IDX = 151:128,
        /// The inline data is in the extended SGE ring.
        INLINE_TYPE = 159:159,
        RKEY = 191:160,
        VA = 255:192,
        /// Fast registration: the page table's address.
        PBL_BA = 95:32,
        /// Fast registration and window binding: the range's length.
        RANGE_LEN = 159:96,
    }

    /// The last 16 bytes of an atomic's WQE, after its one [`Sge`].
    pub struct AtomicSegment[16] {
        SWAP_ADD = 63:0,
        COMPARE = 127:64,
    }

    /// Follows the [`RcWqe`] of a fast registration.
    pub struct FrmrSegment[8] {
        PBL_SIZE = 31:0,
        BLOCK_SIZE = 35:32,
        PBL_BUF_PG_SZ = 39:36,
        BLK_MODE = 40:40,
        ZBVA = 41:41,
        BIND_EN = 42:42,
        ATOMIC = 43:43,
        RR = 44:44,
        RW = 45:45,
        LW = 46:46,
    }

    /// Follows the [`RcWqe`] of a window binding.
    pub struct BindSegment[8] {
        /// 0 for a window of type 1.
        MW_TYPE = 0:0,
        /// Remote atomics.
        MW_RA_EN = 2:2,
        MW_RR_EN = 3:3,
        MW_RW_EN = 4:4,
    }

    /// A UD send WQE. Its SGEs are all in the extended ring.
    pub struct UdWqe[64] {
        /// A [`SendOpcode`].
        OPCODE = 4:0,
        DB_SL_L = 6:5,
        OWNER = 7:7,
        CQE = 8:8,
        SE = 11:11,
        INLINE = 12:12,
        DB_SL_H = 14:13,
        WQE_IDX = 30:15,
        FLAG = 31:31,
        /// With up to 8 inline bytes, only the low 16 bits are the length.
        MSG_LEN = 63:32,
        IMMTDATA = 95:64,
        PD = 119:96,
        SGE_NUM = 127:120,
        MSG_START_SGE_IDX = 151:128,
        /// The inline data is in the extended SGE ring, not in the `INLINE_DATA` fields.
        INLINE_TYPE = 159:159,
        UDPSPN = 191:176,
        QKEY = 223:192,
        DQPN = 247:224,
        VLAN = 271:256,
        HOPLIMIT = 279:272,
        TCLASS = 287:280,
        FLOW_LABEL = 307:288,
        SL = 311:308,
        PORTN = 314:312,
        UD_VLAN_EN = 318:318,
        /// Loop back.
        LBI = 319:319,
        DMAC = 367:320,
        GMV_IDX = 383:368,
        /// The destination GID's first 8 bytes, in memory order.
        DGID_FIRST = 447:384,
        DGID_LAST = 511:448,
        INLINE_DATA_15_0 = 63:48,
        INLINE_DATA_23_16 = 127:120,
        INLINE_DATA_47_24 = 151:128,
        INLINE_DATA_63_48 = 175:160,
    }

    /// A scatter/gather entry.
    pub struct Sge[16] {
        LEN = 31:0,
        LKEY = 63:32,
        ADDR = 127:64,
    }
}

/// The size of a send WQE.
pub const SEND_WQE_BYTES: usize = 64;
/// The SGEs that fit within an RC WQE.
pub const RC_WQE_SGES: usize = 2;
/// The inline bytes that fit within an RC WQE.
pub const RC_WQE_INLINE_BYTES: usize = 32;
/// The inline bytes that fit within a UD WQE.
pub const UD_WQE_INLINE_BYTES: usize = 8;
/// The length that ends a receive list on HIP08, where a length of 0 does not always.
pub const HIP08_LAST_SGE_LEN: u32 = 0x8000_0000;

codes! {
    /// What a send WQE does.
    pub struct SendOpcode(u8) {
        SEND = 0x0,
        SEND_WITH_INV = 0x1,
        SEND_WITH_IMM = 0x2,
        RDMA_WRITE = 0x3,
        RDMA_WRITE_WITH_IMM = 0x4,
        RDMA_READ = 0x5,
        ATOM_CMP_AND_SWAP = 0x6,
        ATOM_FETCH_AND_ADD = 0x7,
        FAST_REG_PMR = 0xa,
        BIND_MW = 0xc,
    }
}

impl RcWqe {
    /// Whether it is marked as a request of QP `qpn`, as under DCA it has to be. The mark has only
    /// the low 20 bits of the number.
    pub const fn names_qp(&self, qpn: u32) -> bool {
        self.0[0] as u32 & Header::dca(u32::MAX).0 == Header::dca(qpn).0
    }
}
