//! The C structures of verbs objects. Each of our objects starts with one, its *head*.
//!
//! libibverbs and the application write them while we hold a shared reference, so whatever they
//! may write is an atomic.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU8, AtomicU32, AtomicU64};

use super::hnsdv::hnsdv_context_attr;
use super::{DataBuf, MatchKind, PollAttr, Sge, VerbsQpMask, zero_by_default};

type Pointer = AtomicPtr<c_void>;
type Mutex = [AtomicU64; size_of::<libc::pthread_mutex_t>() / size_of::<u64>()];
type Condition = [AtomicU64; size_of::<libc::pthread_cond_t>() / size_of::<u64>()];
type Reader<T> = Option<unsafe extern "C" fn(NonNull<IbvCqEx>) -> T>;

/// A method of `ibv_qp_ex`.
macro_rules! method {
    ($($argument:ty),*) => { Option<unsafe extern "C" fn(NonNull<IbvQpEx>, $($argument),*)> };
}

structures! {
    pub struct VerbsDevice = "verbs_device" {
        _head: [AtomicU64; 3],
        _name: [AtomicU8; 64],
        _paths: [AtomicU8; 576],
        ops: AtomicPtr<DeviceOps>,
        _rest: [AtomicU64; 5],
    }

    pub struct DeviceOps = "verbs_device_ops" {
        pub name: &'static u8,
        pub match_min_abi_version: u32,
        pub match_max_abi_version: u32,
        pub match_table: &'static [Match; hns_hw::PCI_DEVICE_IDS.len() + 1],
        pub static_providers: usize,
        pub match_device: usize,
        pub alloc_context: unsafe extern "C" fn(&VerbsDevice, c_int, Option<&hnsdv_context_attr>) -> *mut c_void,
        pub import_context: usize,
        pub alloc_device: extern "C" fn(*mut c_void) -> Option<Box<VerbsDevice>>,
        pub uninit_device: extern "C" fn(Box<VerbsDevice>),
    }

    #[derive(Clone, Copy)]
    pub struct Match = "verbs_match_ent" {
        pub driver_data: usize,
        pub u: u64,
        pub vendor: u16,
        pub device: u16,
        pub kind: MatchKind,
    }

    pub struct IbvContext = "ibv_context" {
        device: AtomicPtr<VerbsDevice>,
        pub ops: [AtomicU64; 32],
        pub cmd_fd: AtomicI32,
        async_fd: AtomicI32,
        num_comp_vectors: AtomicI32,
        mutex: Mutex,
        abi_compat: Pointer,
    }

    pub struct IbvPd = "ibv_pd" {
        context: Pointer,
        handle: AtomicU32,
    }

    pub struct IbvTd = "ibv_td" {
        context: AtomicPtr<IbvContext>,
    }

    pub struct VerbsXrcd = "verbs_xrcd" {
        xrcd: Pointer,
        comp_mask: AtomicU32,
        handle: AtomicU32,
    }

    pub struct IbvMr = "ibv_mr" {
        pub context: AtomicPtr<IbvContext>,
        pd: Pointer,
        addr: Pointer,
        pub length: AtomicU64,
        handle: AtomicU32,
        pub lkey: AtomicU32,
        pub rkey: AtomicU32,
    }

    pub struct VerbsMr = "verbs_mr" {
        pub ibv_mr: IbvMr,
        mr_type: AtomicU32,
        access: AtomicI32,
    }

    pub struct IbvMw = "ibv_mw" {
        context: Pointer,
        pd: Pointer,
        pub rkey: AtomicU32,
        handle: AtomicU32,
        pub r#type: AtomicU32,
    }

    pub struct IbvAh = "ibv_ah" {
        context: Pointer,
        pd: Pointer,
        handle: AtomicU32,
    }

    pub struct IbvCqEx = "ibv_cq_ex" {
        context: Pointer,
        channel: Pointer,
        cq_context: Pointer,
        handle: AtomicU32,
        pub cqe: AtomicI32,
        mutex: Mutex,
        cond: Condition,
        comp_events_completed: AtomicU32,
        async_events_completed: AtomicU32,
        comp_mask: AtomicU32,
        pub status: AtomicU32,
        pub wr_id: AtomicU64,
        pub start_poll: Option<unsafe extern "C" fn(NonNull<IbvCqEx>, &PollAttr) -> c_int>,
        pub next_poll: Reader<c_int>,
        pub end_poll: Reader<()>,
        pub read_opcode: Reader<u32>,
        pub read_vendor_err: Reader<u32>,
        pub read_byte_len: Reader<u32>,
        pub read_imm_data: Reader<u32>,
        pub read_qp_num: Reader<u32>,
        pub read_src_qp: Reader<u32>,
        pub read_wc_flags: Reader<u32>,
        pub read_slid: Reader<u32>,
        pub read_sl: Reader<u8>,
        pub read_dlid_path_bits: Reader<u8>,
        read_completion_ts: Pointer,
        pub read_cvlan: Reader<u16>,
        read_flow_tag: Pointer,
        read_tm_info: Pointer,
        read_completion_wallclock_ns: Pointer,
    }

    pub struct IbvSrq = "ibv_srq" {
        context: Pointer,
        pub srq_context: Pointer,
        pd: Pointer,
        handle: AtomicU32,
        mutex: Mutex,
        cond: Condition,
        events_completed: AtomicU32,
    }

    pub struct VerbsSrq = "verbs_srq" {
        pub srq: IbvSrq,
        srq_type: AtomicU32,
        xrcd: Pointer,
        cq: Pointer,
        srq_num: AtomicU32,
    }

    pub struct IbvQp = "ibv_qp" {
        context: Pointer,
        qp_context: Pointer,
        pd: Pointer,
        send_cq: Pointer,
        recv_cq: Pointer,
        srq: Pointer,
        pub handle: AtomicU32,
        pub qp_num: AtomicU32,
        /// For the application to read. The provider goes by its own copy.
        pub state: AtomicU32,
        qp_type: AtomicU32,
        mutex: Mutex,
        cond: Condition,
        events_completed: AtomicU32,
    }

    /// Only the members that every release has.
    pub struct IbvQpEx = "ibv_qp_ex" {
        pub qp_base: IbvQp,
        comp_mask: AtomicU64,
        pub wr_id: AtomicU64,
        pub wr_flags: AtomicU32,
        pub wr_atomic_cmp_swp: method!(u32, u64, u64, u64),
        pub wr_atomic_fetch_add: method!(u32, u64, u64),
        wr_bind_mw: Pointer,
        wr_local_inv: Pointer,
        pub wr_rdma_read: method!(u32, u64),
        pub wr_rdma_write: method!(u32, u64),
        pub wr_rdma_write_imm: method!(u32, u64, u32),
        pub wr_send: method!(),
        pub wr_send_imm: method!(u32),
        pub wr_send_inv: method!(u32),
        wr_send_tso: Pointer,
        pub wr_set_ud_addr: method!(*mut IbvAh, u32, u32),
        pub wr_set_xrc_srqn: method!(u32),
        pub wr_set_inline_data: method!(*const u8, usize),
        pub wr_set_inline_data_list: method!(usize, *const DataBuf),
        pub wr_set_sge: method!(u32, u64, u32),
        pub wr_set_sge_list: method!(usize, *const Sge),
        pub wr_start: method!(),
        pub wr_complete: Option<unsafe extern "C" fn(NonNull<IbvQpEx>) -> c_int>,
        pub wr_abort: method!(),
    }
}

/// `struct verbs_qp`, with room for its longest form.
#[repr(C)]
pub struct VerbsQp {
    pub qp_ex: IbvQpEx,
    /// Up to two more methods, by the release, then `comp_mask` and `xrcd`.
    tail: [AtomicU32; 8],
}

impl VerbsQp {
    /// Lets `ibv_qp_to_qp_ex` succeed. `comp_mask` lies `offset` bytes into the structure.
    pub fn mark_extended(&self, offset: usize) {
        self.tail[(offset - size_of::<IbvQpEx>()) / size_of::<u32>()]
            .fetch_or(VerbsQpMask::EX.bits(), Relaxed);
    }
}

impl VerbsDevice {
    pub fn name(&self) -> &CStr {
        // SAFETY: the name is all zeros, or a C string that libibverbs wrote once, before it listed the device.
        unsafe { CStr::from_ptr(self._name.as_ptr().cast::<c_char>()) }
    }

    /// The operations of the provider that has taken the device.
    pub fn ops(&self) -> *const DeviceOps {
        self.ops.load(Relaxed)
    }
}

impl IbvContext {
    pub fn device(&self) -> *mut VerbsDevice {
        self.device.load(Relaxed)
    }
}

impl IbvPd {
    /// The head for a parent domain of this PD, with the same context and kernel handle.
    pub fn stand_in(&self) -> Self {
        Self {
            context: self.context.load(Relaxed).into(),
            handle: self.handle.load(Relaxed).into(),
        }
    }
}

impl IbvTd {
    pub fn new(context: *mut IbvContext) -> Self {
        Self {
            context: context.into(),
        }
    }
}

zero_by_default!(
    VerbsDevice,
    IbvPd,
    VerbsXrcd,
    VerbsMr,
    IbvMw,
    IbvAh,
    IbvCqEx,
    VerbsSrq,
    VerbsQp
);
