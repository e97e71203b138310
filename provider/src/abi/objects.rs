//! The public heads of verbs objects. Each of our objects starts with one.
//!
//! libibverbs writes them while we hold a shared reference, so every field is a cell.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicU32;

use super::{DataBuf, PollAttr, SgeList, zero_by_default};
use crate::address::AddressHandle;
use crate::cq::CompletionQueue;
use crate::memory::Ref;
use crate::qp::QueuePair;

type Pointer = Cell<*mut c_void>;
type Mutex = UnsafeCell<libc::pthread_mutex_t>;
type Condition = UnsafeCell<libc::pthread_cond_t>;
type Reader<T> = Cell<Option<extern "C" fn(&CompletionQueue) -> T>>;
type Method<F> = Cell<Option<F>>;
type Q = QueuePair;

structures! {
    pub struct Device = "verbs_device" {
        _head: UnsafeCell<[u64; 3]>,
        _name: UnsafeCell<[c_char; 64]>,
        _paths: UnsafeCell<[c_char; 576]>,
        pub ops: Cell<*const DeviceOps>,
        _rest: UnsafeCell<[u64; 5]>,
    }

    pub struct DeviceOps = "verbs_device_ops" {
        pub name: *const c_char,
        pub match_min_abi_version: u32,
        pub match_max_abi_version: u32,
        pub match_table: *const Match,
        pub static_providers: usize,
        pub match_device: usize,
        pub alloc_context: extern "C" fn(&'static Device, c_int, Option<&super::hnsdv::hnsdv_context_attr>) -> *mut c_void,
        pub import_context: usize,
        pub alloc_device: extern "C" fn(*mut c_void) -> Option<crate::memory::Handle<Device>>,
        pub uninit_device: extern "C" fn(crate::memory::Handle<Device>),
    }

    #[derive(Clone, Copy)]
    pub struct Match = "verbs_match_ent" {
        pub driver_data: usize,
        pub u: u64,
        pub vendor: u16,
        pub device: u16,
        pub kind: u8,
    }

    pub struct Context = "ibv_context" {
        pub device: Cell<Option<&'static Device>>,
        pub ops: [Cell<usize>; 32],
        pub cmd_fd: Cell<c_int>,
        async_fd: Cell<c_int>,
        num_comp_vectors: Cell<c_int>,
        mutex: Mutex,
        abi_compat: Pointer,
    }

    pub struct Pd = "ibv_pd" {
        pub context: Pointer,
        pub handle: Cell<u32>,
    }

    pub struct Td = "ibv_td" {
        pub context: Pointer,
    }

    pub struct Xrcd = "verbs_xrcd" {
        xrcd: Pointer,
        comp_mask: Cell<u32>,
        handle: Cell<u32>,
    }

    pub struct Mr = "ibv_mr" {
        pub context: Cell<Option<Ref<crate::context::Opened>>>,
        pd: Pointer,
        pub addr: Pointer,
        length: Cell<usize>,
        handle: Cell<u32>,
        pub lkey: Cell<u32>,
        pub rkey: Cell<u32>,
    }

    pub struct VerbsMr = "verbs_mr" {
        pub ibv_mr: Mr,
        mr_type: Cell<u32>,
        access: Cell<c_int>,
    }

    pub struct Mw = "ibv_mw" {
        context: Pointer,
        pd: Pointer,
        pub rkey: Cell<u32>,
        handle: Cell<u32>,
        pub r#type: Cell<u32>,
    }

    pub struct Ah = "ibv_ah" {
        context: Pointer,
        pd: Pointer,
        handle: Cell<u32>,
    }

    pub struct Cq = "ibv_cq_ex" {
        context: Pointer,
        channel: Pointer,
        cq_context: Pointer,
        handle: Cell<u32>,
        pub cqe: Cell<c_int>,
        mutex: Mutex,
        cond: Condition,
        comp_events_completed: Cell<u32>,
        async_events_completed: Cell<u32>,
        comp_mask: Cell<u32>,
        pub status: Cell<u32>,
        pub wr_id: Cell<u64>,
        pub start_poll: Method<extern "C" fn(&CompletionQueue, &PollAttr) -> c_int>,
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

    pub struct Srq = "ibv_srq" {
        context: Pointer,
        pub srq_context: Pointer,
        pd: Pointer,
        handle: Cell<u32>,
        mutex: Mutex,
        cond: Condition,
        events_completed: Cell<u32>,
    }

    pub struct VerbsSrq = "verbs_srq" {
        pub srq: Srq,
        srq_type: Cell<u32>,
        xrcd: Pointer,
        cq: Pointer,
        srq_num: Cell<u32>,
    }

    pub struct Qp = "ibv_qp" {
        context: Pointer,
        qp_context: Pointer,
        pd: Pointer,
        send_cq: Pointer,
        recv_cq: Pointer,
        srq: Pointer,
        pub handle: Cell<u32>,
        pub qp_num: Cell<u32>,
        /// For the application to read. The provider goes by its own copy.
        pub state: AtomicU32,
        qp_type: Cell<u32>,
        mutex: Mutex,
        cond: Condition,
        events_completed: Cell<u32>,
    }

    /// As much of it as every release has.
    pub struct QpEx = "ibv_qp_ex" {
        pub qp_base: Qp,
        comp_mask: Cell<u64>,
        pub wr_id: Cell<u64>,
        pub wr_flags: Cell<u32>,
        pub wr_atomic_cmp_swp: Method<extern "C" fn(&Q, u32, u64, u64, u64)>,
        pub wr_atomic_fetch_add: Method<extern "C" fn(&Q, u32, u64, u64)>,
        wr_bind_mw: Pointer,
        wr_local_inv: Pointer,
        pub wr_rdma_read: Method<extern "C" fn(&Q, u32, u64)>,
        pub wr_rdma_write: Method<extern "C" fn(&Q, u32, u64)>,
        pub wr_rdma_write_imm: Method<extern "C" fn(&Q, u32, u64, u32)>,
        pub wr_send: Method<extern "C" fn(&Q)>,
        pub wr_send_imm: Method<extern "C" fn(&Q, u32)>,
        pub wr_send_inv: Method<extern "C" fn(&Q, u32)>,
        wr_send_tso: Pointer,
        pub wr_set_ud_addr: Method<extern "C" fn(&Q, Option<&AddressHandle>, u32, u32)>,
        pub wr_set_xrc_srqn: Method<extern "C" fn(&Q, u32)>,
        pub wr_set_inline_data: Method<extern "C" fn(&Q, super::Bytes, usize)>,
        pub wr_set_inline_data_list: Method<extern "C" fn(&Q, usize, super::List<DataBuf>)>,
        pub wr_set_sge: Method<extern "C" fn(&Q, u32, u64, u32)>,
        pub wr_set_sge_list: Method<extern "C" fn(&Q, usize, SgeList)>,
        pub wr_start: Method<extern "C" fn(&Q)>,
        pub wr_complete: Method<extern "C" fn(&Q) -> c_int>,
        pub wr_abort: Method<extern "C" fn(&Q)>,
        wr_atomic_write: Pointer,
    }
}

/// `struct verbs_qp`, with room for its longest form.
#[repr(C)]
pub struct VerbsQp {
    pub qp_ex: QpEx,
    /// `wr_flush` from release 45 on, then `comp_mask` and `xrcd`.
    tail: [Cell<u32>; 6],
}

impl VerbsQp {
    /// The `comp_mask` that lies `offset` bytes into the structure.
    pub fn comp_mask(&self, offset: usize) -> &Cell<u32> {
        &self.tail[(offset - size_of::<QpEx>()) / size_of::<u32>()]
    }
}

impl Device {
    pub fn name(&self) -> &CStr {
        // SAFETY: libibverbs stores a terminated name before anyone sees the device, and keeps it.
        unsafe { CStr::from_ptr(self._name.get().cast()) }
    }
}

zero_by_default!(
    Device, Context, Pd, Td, Xrcd, VerbsMr, Mw, Ah, Cq, VerbsSrq, VerbsQp
);
