//! Attributes of the device and its objects.

use super::flags;
use crate::{Errno, Result};

flags! {
    /// What a memory region or a QP allows.
    Access {
        /// The device may write for the owner.
        LOCAL_WRITE = 0,
        /// Peers may write.
        REMOTE_WRITE = 1,
        /// Peers may read.
        REMOTE_READ = 2,
        /// Peers may use atomics.
        REMOTE_ATOMIC = 3,
        /// Windows may be bound to it.
        MW_BIND = 4,
        /// Pages are faulted in on demand, which this device cannot do.
        ON_DEMAND = 6,
    }
}

flags! {
    /// Which members of a [`QpAttr`] count.
    QpMask {
        /// `state`
        STATE = 0,
        /// `current_state`
        CUR_STATE = 1,
        /// `access`
        ACCESS_FLAGS = 3,
        /// `pkey_index`
        PKEY_INDEX = 4,
        /// `port`
        PORT = 5,
        /// `qkey`
        QKEY = 6,
        /// `path`
        AV = 7,
        /// `path_mtu`
        PATH_MTU = 8,
        /// `timeout`
        TIMEOUT = 9,
        /// `retry_count`
        RETRY_CNT = 10,
        /// `rnr_retry`
        RNR_RETRY = 11,
        /// `rq_psn`
        RQ_PSN = 12,
        /// `max_rd_atomic`
        MAX_QP_RD_ATOMIC = 13,
        /// `min_rnr_timer`
        MIN_RNR_TIMER = 15,
        /// `sq_psn`
        SQ_PSN = 16,
        /// `max_dest_rd_atomic`
        MAX_DEST_RD_ATOMIC = 17,
        /// `dest_qpn`
        DEST_QPN = 20,
    }
}

/// What `query_device` and `query_port` report, and which optional verbs exist.
#[derive(Clone, Copy, Debug)]
#[allow(
    missing_docs,
    reason = "the members of ib_device_attr and ib_port_attr, by their names"
)]
pub struct DeviceAttr {
    pub fw_ver: u64,
    pub hw_ver: u32,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub device_cap_flags: u64,
    pub page_size_cap: u64,
    pub max_mr_size: u64,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_sge_rd: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    pub max_ah: u32,
    pub max_qp_rd_atom: u32,
    pub max_qp_init_rd_atom: u32,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub max_fast_reg_page_list_len: u32,
    pub local_ca_ack_delay: u8,
    pub max_cq_moderation_count: u16,
    pub max_cq_moderation_period: u16,
    pub num_comp_vectors: u32,
    pub max_mtu: u8,
    pub max_msg_sz: u32,
    pub gid_tbl_len: u32,
    pub has_atomics: bool,
    pub has_roce_v2: bool,
    pub has_rereg_mr: bool,
    pub has_mw: bool,
    pub has_frmr: bool,
    pub has_srq: bool,
    pub has_xrc: bool,
    pub has_dca: bool,
    pub has_counters: bool,
}

/// How packets from a GID are framed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GidType {
    /// Directly on Ethernet.
    RoceV1,
    /// In UDP, over IPv4 if the GID is a mapped IPv4 address.
    #[default]
    RoceV2,
}

/// An entry of the port's GID table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GidEntry {
    /// The address, in network order.
    pub gid: [u8; 16],
    /// Its framing.
    pub kind: GidType,
    /// The MAC address of its network device.
    pub mac: [u8; 6],
    /// The VLAN of its network device.
    pub vlan: Option<u16>,
}

/// A resolved route to a peer: `rdma_ah_attr` with its source GID's entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// The peer's GID, in network order.
    pub dgid: [u8; 16],
    /// The next hop's MAC address.
    pub dmac: [u8; 6],
    /// The source's index in the GID table.
    pub sgid_index: u8,
    /// The entry at that index. A query leaves it at its default.
    pub source: GidEntry,
    /// The 20-bit flow label.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class, DSCP and ECN.
    pub traffic_class: u8,
    /// The service level.
    pub sl: u8,
    /// The rate limit, as `enum ib_rate`.
    pub static_rate: u8,
}

/// The transports that the device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    /// QP 1.
    Gsi = 1,
    /// Reliable connected.
    Rc = 2,
    /// Unreliable datagram.
    Ud = 4,
    /// The sending end of XRC.
    XrcInitiator = 9,
    /// The receiving end of XRC.
    XrcTarget = 10,
}

impl TryFrom<u32> for QpType {
    type Error = Errno;

    fn try_from(number: u32) -> Result<Self> {
        [
            Self::Gsi,
            Self::Rc,
            Self::Ud,
            Self::XrcInitiator,
            Self::XrcTarget,
        ]
        .into_iter()
        .find(|kind| *kind as u32 == number)
        .ok_or(Errno::EOPNOTSUPP)
    }
}

/// The type of a memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MwType {
    /// Serves its whole domain, and may be bound again at any time.
    One,
    /// Serves only the QP that bound it, until that QP's peer invalidates it.
    Two,
}

impl TryFrom<u32> for MwType {
    type Error = crate::Errno;

    fn try_from(number: u32) -> crate::Result<Self> {
        match number {
            1 => Ok(Self::One),
            2 => Ok(Self::Two),
            _ => Err(crate::Errno::EINVAL),
        }
    }
}

/// The state of a QP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    /// New, or reset.
    #[default]
    Reset = 0,
    /// Takes receive requests.
    Init = 1,
    /// Ready to receive.
    Rtr = 2,
    /// Ready to send.
    Rts = 3,
    /// The send queue is drained. The driver never enters it.
    Sqd = 4,
    /// The send queue has failed.
    Sqe = 5,
    /// Failed: every request is flushed.
    Error = 6,
}

impl TryFrom<u32> for QpState {
    type Error = Errno;

    fn try_from(number: u32) -> Result<Self> {
        [
            Self::Reset,
            Self::Init,
            Self::Rtr,
            Self::Rts,
            Self::Sqd,
            Self::Sqe,
            Self::Error,
        ]
        .into_iter()
        .find(|state| *state as u32 == number)
        .ok_or(Errno::EINVAL)
    }
}

/// The sizes of a QP's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the members of ib_qp_cap, by their names")]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// What `modify_qp` sets and `query_qp` reports. [`QpMask`] names the members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the members of ib_qp_attr")]
pub struct QpAttr {
    pub state: QpState,
    pub current_state: QpState,
    pub access: Access,
    pub pkey_index: u16,
    pub port: u8,
    pub qkey: u32,
    pub path: Path,
    /// As `enum ib_mtu`: 1 is 256 bytes, 5 is 4096.
    pub path_mtu: u8,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub dest_qpn: u32,
}

/// The sizes of an SRQ, and its limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the members of ib_srq_attr, by their names")]
pub struct SrqAttr {
    pub max_wr: u32,
    pub max_sge: u32,
    pub srq_limit: u32,
}

/// A range of a process's memory, and the address that requests will know it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UserRange {
    /// Where it starts in the process.
    pub start: u64,
    /// Its length in bytes.
    pub len: u64,
    /// Where it starts to the device. It has the same offset in its page as `start`.
    pub iova: u64,
}
