//! The arguments of control verbs.
//!
//! A pointer whose `comp_mask` bit is clear may be junk, so it is a [`Masked`].

use std::ffi::{c_int, c_void};

use super::{Xrcd, zero_by_default};
use crate::cq::CompletionQueue;
use crate::domain::{Domain, ThreadDomain};
use crate::memory::Ref;
use crate::qp::QueuePair;
use crate::srq::SharedQueue;

/// An argument that means something only under a condition, and is otherwise never read.
#[repr(transparent)]
pub struct Masked<T>(std::mem::MaybeUninit<T>);

impl<T: Copy> Masked<T> {
    pub fn new(value: T) -> Self {
        Self(std::mem::MaybeUninit::new(value))
    }

    /// The argument, if `mask` has `bit`.
    pub fn under(&self, mask: impl Into<u64>, bit: impl Into<u64>) -> Option<T> {
        // SAFETY: by setting the bit, the application says that it has set the argument.
        (mask.into() & bit.into() != 0).then(|| unsafe { self.0.assume_init() })
    }
}

pub type Allocate = unsafe extern "C" fn(&Domain, *mut c_void, usize, usize, u64) -> *mut c_void;
pub type Free = unsafe extern "C" fn(&Domain, *mut c_void, *mut c_void, u64);

structures! {
    pub struct DeviceAttr = "ibv_device_attr" {
        pub fw_ver: [u8; 64],
        _identity: [u64; 5],
        pub hw_ver: u32,
        max_qp: u32,
        pub max_qp_wr: u32,
        device_cap_flags: u32,
        pub max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        pub max_cqe: u32,
        pub max_mr: u32,
        _other_limits: [u32; 18],
        pub max_srq: u32,
        pub max_srq_wr: u32,
        pub max_srq_sge: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    pub struct TdInit = "ibv_td_init_attr" {
        pub comp_mask: u32,
    }

    pub struct ParentInit = "ibv_parent_domain_init_attr" {
        pub pd: Option<Ref<Domain>>,
        pub td: Option<Ref<ThreadDomain>>,
        pub comp_mask: u32,
        pub alloc: Masked<Option<Allocate>>,
        pub free: Masked<Option<Free>>,
        pub pd_context: Masked<*mut c_void>,
    }

    pub struct CqInit = "ibv_cq_init_attr_ex" {
        pub cqe: u32,
        pub cq_context: *mut c_void,
        pub channel: *mut c_void,
        pub comp_vector: u32,
        pub wc_flags: u64,
        pub comp_mask: u32,
        pub flags: Masked<u32>,
        pub parent_domain: Masked<Option<Ref<Domain>>>,
    }

    pub struct PollAttr = "ibv_poll_cq_attr" {
        pub comp_mask: u32,
    }

    #[derive(Clone, Copy, Default)]
    pub struct SrqAttr = "ibv_srq_attr" {
        pub max_wr: u32,
        pub max_sge: u32,
        pub srq_limit: u32,
    }

    pub struct SrqInit = "ibv_srq_init_attr" {
        pub srq_context: *mut c_void,
        pub attr: SrqAttr,
    }

    pub struct SrqInitEx = "ibv_srq_init_attr_ex" {
        pub srq_context: *mut c_void,
        pub attr: SrqAttr,
        pub comp_mask: u32,
        pub srq_type: Masked<u32>,
        pub pd: Masked<Option<Ref<Domain>>>,
        pub xrcd: Masked<Option<Ref<Xrcd>>>,
        pub cq: Masked<Option<Ref<CompletionQueue>>>,
        pub tm_cap: Masked<[u32; 2]>,
    }

    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct QpCap = "ibv_qp_cap" {
        pub max_send_wr: u32,
        pub max_recv_wr: u32,
        pub max_send_sge: u32,
        pub max_recv_sge: u32,
        pub max_inline_data: u32,
    }

    pub struct QpInit = "ibv_qp_init_attr" {
        pub qp_context: *mut c_void,
        pub send_cq: Option<Ref<CompletionQueue>>,
        pub recv_cq: Option<Ref<CompletionQueue>>,
        pub srq: Option<Ref<SharedQueue>>,
        pub cap: QpCap,
        pub qp_type: u32,
        pub sq_sig_all: c_int,
    }

    pub struct QpInitEx = "ibv_qp_init_attr_ex" {
        pub qp_context: *mut c_void,
        pub send_cq: Option<Ref<CompletionQueue>>,
        pub recv_cq: Option<Ref<CompletionQueue>>,
        pub srq: Option<Ref<SharedQueue>>,
        pub cap: QpCap,
        pub qp_type: u32,
        pub sq_sig_all: c_int,
        pub comp_mask: u32,
        pub pd: Masked<Option<Ref<Domain>>>,
        pub xrcd: Masked<Option<Ref<Xrcd>>>,
        pub _unsupported: Masked<[u64; 6]>,
        pub send_ops_flags: Masked<u64>,
    }

    pub struct GlobalRoute = "ibv_global_route" {
        pub dgid: [u64; 2],
        pub flow_label: u32,
        pub sgid_index: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
    }

    pub struct AhAttr = "ibv_ah_attr" {
        pub grh: GlobalRoute,
        dlid: u16,
        pub sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        pub is_global: u8,
        pub port_num: u8,
    }

    pub struct QpAttr = "ibv_qp_attr" {
        pub qp_state: u32,
        cur_qp_state: u32,
        pub path_mtu: u32,
        path_mig_state: u32,
        pub qkey: u32,
        _connection: [u32; 4],
        pub cap: QpCap,
        pub ah_attr: AhAttr,
        alt_ah_attr: AhAttr,
        _timers: [u32; 4],
        rate_limit: u32,
    }

    pub struct AsyncEvent = "ibv_async_event" {
        element: *const c_void,
        event_type: u32,
    }
}

impl AsyncEvent {
    /// The QP that, by this event, has gone to the error state.
    pub fn failed_qp(&self) -> Option<&QueuePair> {
        use super::event::{QP_ACCESS_ERR, QP_FATAL, QP_LAST_WQE_REACHED, QP_REQ_ERR};
        let failed = matches!(
            self.event_type,
            QP_FATAL | QP_REQ_ERR | QP_ACCESS_ERR | QP_LAST_WQE_REACHED
        );
        // SAFETY: these events name a QP, which cannot be freed until the event is acknowledged.
        failed
            .then(|| unsafe { self.element.cast::<QueuePair>().as_ref() })
            .flatten()
    }
}

zero_by_default!(DeviceAttr, CqInit, SrqInitEx, QpInit, QpInitEx, QpAttr);
