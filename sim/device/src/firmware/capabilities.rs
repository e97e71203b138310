//! What firmware tells the driver about the device.
//!
//! The numbers are those that Linux once assumed when firmware did not answer.

use hns_hw::Layout;
use hns_hw::caps::{CapsA, CapsB, CapsC, CapsD, CapsE, CapsF, Feature, Features, ZERO_HOPS};
use hns_hw::command::{CommandData, FuncResA, FuncResB, TimerRes};
use hns_hw::context::{Cqc, EqArmState, Mpt, Srqc};
use hns_hw::wqe::{RC_WQE_INLINE_BYTES, SEND_WQE_BYTES, Sge};

use crate::memory::Table;
use crate::queue::MAX_EVENT_QUEUES;
use crate::{Chip, Config};

pub(crate) const MAX_SGES: u64 = 64;
pub(crate) const MAX_INLINE: u64 = 1024;
/// The verbs code of 4096 bytes.
pub(crate) const MAX_MTU: u64 = 5;
pub(crate) const MIN_WQES: u64 = 8;
pub(crate) const SERVICE_LEVELS: u64 = 8;
pub(super) const MAX_CQ_SHIFT: u64 = 22;
pub(super) const MAX_EQ_SHIFT: u64 = 12;
pub(super) const GMV_PAGES: u64 = 2;
/// Each is one mailbox command at probe, and the model keeps no timer in them.
pub(super) const TIMER_PAGES: u64 = 4;
pub(super) const HIP08_GIDS: u64 = 16;
const MAX_WQ_SHIFT: u64 = 15;
/// Log2 of the number of CQs, of SRQs and of keys.
const OBJECTS_SHIFT: u64 = 20;

impl Config {
    pub(crate) fn objects(&self, table: Table) -> u32 {
        match table {
            Table::Qpc | Table::Sccc => self.qps,
            Table::Cqc | Table::Srqc | Table::Mpt => 1 << OBJECTS_SHIFT,
        }
    }

    pub(crate) fn root_slots(&self, table: Table) -> u64 {
        u64::from(self.root_slots) * if table == Table::Qpc { 4 } else { 1 }
    }

    /// The most SGE slots in a receive WQE. HIP08's lists end with a marker, which doubles that.
    pub(super) fn receive_slots(&self) -> u64 {
        match self.chip {
            Chip::Hip08 => 2 * MAX_SGES,
            Chip::Hip09 => MAX_SGES,
        }
    }

    pub(super) fn capabilities(&self) -> [CommandData; 6] {
        let hops = |count: u8| if count == 0 { ZERO_HOPS } else { count.into() };
        let inline = match self.chip {
            Chip::Hip08 => RC_WQE_INLINE_BYTES as u64,
            Chip::Hip09 => MAX_INLINE,
        };
        let a = CapsA::ZERO
            .with(CapsA::NUMBER_PORTS, 1)
            .with(CapsA::MAX_SQ_SG, MAX_SGES)
            .with(CapsA::MAX_RQ_SG, MAX_SGES)
            .with(CapsA::MAX_SRQ_SGES, MAX_SGES)
            .with(CapsA::MAX_SQ_INLINE, inline)
            .with(CapsA::NUM_QPC_TIMER, TIMER_PAGES)
            .with(CapsA::NUM_CQC_TIMER, TIMER_PAGES)
            .with(CapsA::NUM_AEQ_VECTORS, 1)
            .with(CapsA::NUM_OTHER_VECTORS, 1)
            .with(CapsA::MAX_SQ_DESC_SZ, SEND_WQE_BYTES as u64)
            .with(CapsA::MAX_RQ_DESC_SZ, Sge::BYTES as u64)
            .with(CapsA::CQE_SZ, 32);
        let b = CapsB::ZERO
            .with(CapsB::MTPT_ENTRY_SZ, Mpt::BYTES as u64)
            .with(CapsB::CQC_ENTRY_SZ, Cqc::BYTES as u64)
            .with(CapsB::SRQC_ENTRY_SZ, Srqc::BYTES as u64)
            .with(CapsB::IRRL_ENTRY_SZ, 64)
            .with(CapsB::TRRL_ENTRY_SZ, 100)
            .with(CapsB::IDX_ENTRY_SZ, 4)
            .with(CapsB::SCCC_SZ, 32)
            .with(CapsB::QPC_SZ, 256)
            .with(CapsB::QPC_TIMER_ENTRY_SZ, 4096)
            .with(CapsB::CQC_TIMER_ENTRY_SZ, 4096)
            .with(CapsB::MAX_MTU, MAX_MTU)
            .with(CapsB::MIN_CQES, 64)
            .with(CapsB::MIN_WQES, MIN_WQES)
            .with(CapsB::PAGE_SIZE_CAP, 0xfff_f000)
            .with(CapsB::PKEY_TABLE_LEN, 1)
            .with(CapsB::PHY_NUM_UARS, 1)
            .with(CapsB::CTX_HOP_NUM, hops(self.hops.contexts))
            .with(CapsB::PBL_HOP_NUM, hops(self.hops.buffers));
        let mut c = CapsC::ZERO
            .with(CapsC::NUM_PDS, 24)
            .with(CapsC::NUM_XRCDS, 24)
            .with(CapsC::NUM_CQS, OBJECTS_SHIFT)
            .with(CapsC::NUM_MRWS, OBJECTS_SHIFT)
            .with(CapsC::NUM_QPS, self.qps.ilog2().into())
            .with(CapsC::MAX_GID, HIP08_GIDS)
            .with(CapsC::MAX_ORD, 128)
            .with(CapsC::CQ_DEPTH, MAX_CQ_SHIFT)
            .with(CapsC::SQ_DEPTH, MAX_WQ_SHIFT)
            .with(CapsC::RQ_DEPTH, MAX_WQ_SHIFT);
        let mut d = CapsD::ZERO
            .with(CapsD::NUM_SRQS, OBJECTS_SHIFT)
            .with(CapsD::SRQ_DEPTH, MAX_WQ_SHIFT)
            .with(CapsD::SQWQE_HOP_NUM, self.hops.sq.into())
            .with(CapsD::EX_SGE_HOP_NUM, self.hops.sge.into())
            .with(CapsD::RQWQE_HOP_NUM, self.hops.rq.into())
            .with(
                CapsD::CONG_CAP,
                if self.chip == Chip::Hip09 {
                    0b1111
                } else {
                    0b1
                },
            )
            .with(CapsD::NUM_CEQS, self.completion_vectors.into())
            .with(CapsD::CEQ_DEPTH, MAX_EQ_SHIFT)
            .with(CapsD::AEQ_DEPTH, MAX_EQ_SHIFT)
            .with(CapsD::AEQ_ARM_ST, EqArmState::ALWAYS_ARMED.bits())
            .with(CapsD::CEQ_ARM_ST, EqArmState::ALWAYS_ARMED.bits())
            .with(CapsD::NUM_UARS, 8)
            .with(CapsD::RSV_QPS, 8);
        self.feature_bits().encode(&mut c, &mut d);
        let e = CapsE::ZERO
            .with(CapsE::RSV_MRWS, 1)
            .with(CapsE::CHUNK_SIZE_SHIFT, 18)
            .with(CapsE::CEQ_MAX_CNT, 1)
            .with(CapsE::AEQ_MAX_CNT, 1)
            .with(CapsE::CEQ_PERIOD, 16)
            .with(CapsE::AEQ_PERIOD, 16);
        [a.0, b.0, c.0, d.0, e.0, CapsF::ZERO.0]
    }

    fn feature_bits(&self) -> Features {
        let chosen = self.features;
        [
            (Feature::REREG_MR, true),
            (Feature::ROCE_V1_V2, true),
            (Feature::SRQ, true),
            (Feature::MW, true),
            (Feature::FRMR, true),
            (Feature::QP_FLOW_CTRL, true),
            (Feature::ATOMIC, true),
            (Feature::STASH, self.chip == Chip::Hip09),
            (Feature::RQ_INLINE, chosen.rq_inline),
            (Feature::CQE_INLINE, chosen.cqe_inline),
            (Feature::CQ_RECORD_DB, chosen.cq_record),
            (Feature::QP_RECORD_DB, chosen.qp_record),
            (Feature::SRQ_RECORD_DB, chosen.srq_record),
            (Feature::XRC, chosen.xrc),
            (Feature::DIRECT_WQE, chosen.direct_wqe),
            (Feature::SDI_MODE, chosen.owner_mode),
            (Feature::DCA_MODE, chosen.dca),
            (Feature::LIMIT_BANK, chosen.limit_bank),
        ]
        .into_iter()
        .fold(Features::default(), |bits, (feature, on)| {
            bits.with(feature, on)
        })
    }

    pub(super) fn resources(&self) -> [CommandData; 2] {
        let a = FuncResA::ZERO
            .with(FuncResA::QPC_BT_NUM, self.root_slots(Table::Qpc))
            .with(FuncResA::SRQC_BT_NUM, self.root_slots(Table::Srqc))
            .with(FuncResA::CQC_BT_NUM, self.root_slots(Table::Cqc))
            .with(FuncResA::MPT_BT_NUM, self.root_slots(Table::Mpt))
            .with(FuncResA::EQC_BT_NUM, MAX_EVENT_QUEUES.into());
        let b = FuncResB::ZERO
            .with(FuncResB::SMAC_NUM, 32)
            .with(FuncResB::SGID_NUM, 32)
            .with(FuncResB::QID_NUM, SERVICE_LEVELS)
            .with(FuncResB::SCCC_BT_NUM, self.root_slots(Table::Sccc))
            .with(
                FuncResB::GMV_BT_NUM,
                if self.chip == Chip::Hip09 {
                    GMV_PAGES
                } else {
                    0
                },
            );
        [a.0, b.0]
    }
}

pub(super) const TIMER_RESOURCES: TimerRes = TimerRes::ZERO
    .with(TimerRes::QPC_ITEM_NUM, TIMER_PAGES)
    .with(TimerRes::CQC_ITEM_NUM, TIMER_PAGES);
