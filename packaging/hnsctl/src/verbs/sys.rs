//! The little of `verbs.h` and `hnsdv.h` that we use. It is stable ABI, and is written out so that
//! building needs no bindgen. A test has the C compiler check every offset, size and constant.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

/// Declares the structures and constants, and lists what they claim of C. A field whose name starts
/// with `_` stands for members that we do not use. With `..`, C's structure goes on beyond ours.
macro_rules! declarations {
    (
        $(struct $name:ident { $($field:ident: $type:ty,)* $(.. $open:tt)? })*
        $(const $constant:ident = $value:expr;)*
    ) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)* })*
        $(pub const $constant: u32 = $value;)*

        #[cfg(test)]
        fn claims() -> Vec<String> {
            let mut claims = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                let name = stringify!($name);
                let relation = if stringify!($($open)?).is_empty() { "==" } else { ">=" };
                claims.push(format!("sizeof(struct {name}) {relation} {}", size_of::<$name>()));
                $(
                    let (field, span) = (stringify!($field), memoffset::span_of!($name, $field));
                    if !field.starts_with('_') {
                        claims.push(format!("offsetof(struct {name}, {field}) == {}", span.start));
                        // The last member of an open structure may be open itself.
                        let is_last = span.end == size_of::<$name>();
                        let relation = if is_last { relation } else { "==" };
                        let size = format!("sizeof(((struct {name} *)0)->{field})");
                        claims.push(format!("{size} {relation} {}", span.len()));
                    }
                )*
            )*
            claims
        }
    };
}

/// A mutex and a condition variable. They are larger on arm64 than on x86-64.
type Lock = [u8; size_of::<(libc::pthread_mutex_t, libc::pthread_cond_t)>()];

declarations! {
    struct ibv_context {
        _device: usize,
        ops: ibv_context_ops,
        .. {}
    }
    struct ibv_context_ops {
        _before_poll: [usize; 11],
        poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
        _before_srq: [usize; 8],
        post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
        _before_post: [usize; 4],
        post_send: Post<ibv_qp, ibv_send_wr>,
        post_recv: Post<ibv_qp, ibv_recv_wr>,
        .. {}
    }
    struct ibv_cq {
        _parents: [usize; 3],
        handle: u32,
        cqe: c_int,
        .. {}
    }
    struct ibv_cq_init_attr_ex {
        cqe: u32,
        _channel: [usize; 3],
        wc_flags: u64,
        _optional: [u64; 2],
        .. {}
    }
    struct ibv_cq_ex {
        _plain: [u64; 4],
        _lock: Lock,
        _events_and_mask: [u32; 3],
        status: u32,
        wr_id: u64,
        start_poll: unsafe extern "C" fn(*mut ibv_cq_ex, *mut u32) -> c_int,
        _next_poll: usize,
        end_poll: unsafe extern "C" fn(*mut ibv_cq_ex),
        _read_opcode: usize,
        read_vendor_err: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
        read_byte_len: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
        .. {}
    }
    struct ibv_qp_ex {
        _plain: [u64; 8],
        _lock: Lock,
        _events_and_mask: [u64; 2],
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64),
        wr_atomic_fetch_add: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64),
        _windows: [usize; 2],
        wr_rdma_read: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64),
        wr_rdma_write: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64),
        _write_imm: usize,
        wr_send: unsafe extern "C" fn(*mut ibv_qp_ex),
        _other_sends: [usize; 3],
        wr_set_ud_addr: unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32),
        wr_set_xrc_srqn: unsafe extern "C" fn(*mut ibv_qp_ex, u32),
        wr_set_inline_data: unsafe extern "C" fn(*mut ibv_qp_ex, u64, usize),
        _inline_list: usize,
        wr_set_sge: unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32),
        wr_set_sge_list: unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge),
        wr_start: unsafe extern "C" fn(*mut ibv_qp_ex),
        wr_complete: unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int,
        .. {}
    }
    struct ibv_xrcd_init_attr {
        comp_mask: u32,
        fd: c_int,
        oflags: c_int,
    }
    struct ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }
    // It starts as ibv_srq_init_attr does, and serves for both.
    struct ibv_srq_init_attr_ex {
        srq_context: usize,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: u32,
        pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd,
        cq: *mut ibv_cq,
        _tag_matching: u64,
    }
    struct ibv_device_attr {
        fw_ver: [u8; 64],
        _guids_and_sizes: [u64; 4],
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        _limits: [u32; 31],
    }
    // The exported ibv_query_port writes no more than this, however long the structure has become.
    struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: u32,
        _rest: [u32; 9],
        .. {}
    }
    struct ibv_gid_entry {
        gid: [u8; 16],
        _place: u64,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    struct ibv_mr {
        _parents: [usize; 2],
        addr: *mut u8,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    struct ibv_qp {
        _parents: [usize; 6],
        handle: u32,
        qp_num: u32,
        .. {}
    }
    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    // It starts as ibv_qp_init_attr does, and serves for both.
    struct ibv_qp_init_attr_ex {
        qp_context: usize,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd,
        _optional: [u64; 6],
        send_ops_flags: u64,
        .. {}
    }
    struct ibv_global_route {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    struct ibv_ah_attr {
        grh: ibv_global_route,
        _infiniband: [u8; 5],
        is_global: u8,
        port_num: u8,
        _alignment: [u64; 0],
    }
    struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        _migration: u32,
        qkey: u32,
        _psns: [u32; 2],
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        _pkeys_and_draining: [u8; 6],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate_path: [u8; 2],
        rate_limit: u32,
    }
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: Remote,
        qp_type: u32,
        _windows: [u64; 6],
    }
    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        _rest: [u32; 6],
    }
    struct hnsdv_context_attr {
        flags: u64,
        comp_mask: u64,
        _prime_qps: u32,
        dca_unit_size: u32,
        dca_max_size: u64,
        dca_min_size: u64,
    }
    struct hnsdv_qp_init_attr {
        comp_mask: u64,
        create_flags: u32,
        _congestion: u32,
    }
    struct hnsdv_dca_counters {
        pool_size: u64,
        free_size: u64,
        attached_qps: u64,
        attaches: u64,
        reclaims: u64,
    }

    const IBV_PORT_ACTIVE = 4;
    const IBV_GID_TYPE_ROCE_V2 = 2;
    const IBV_ACCESS_LOCAL_WRITE = 1 << 0;
    const IBV_ACCESS_REMOTE_WRITE = 1 << 1;
    const IBV_ACCESS_REMOTE_READ = 1 << 2;
    const IBV_ACCESS_REMOTE_ATOMIC = 1 << 3;
    const IBV_QPT_RC = 2;
    const IBV_QPT_UD = 4;
    const IBV_QPT_XRC_SEND = 9;
    const IBV_QPT_XRC_RECV = 10;
    const IBV_QP_INIT_ATTR_PD = 1 << 0;
    const IBV_QP_INIT_ATTR_XRCD = 1 << 1;
    const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6;
    const IBV_QP_EX_WITH_RDMA_WRITE = 1 << 0;
    const IBV_QP_EX_WITH_SEND = 1 << 2;
    const IBV_QP_EX_WITH_RDMA_READ = 1 << 4;
    const IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5;
    const IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6;
    const IBV_WC_EX_WITH_BYTE_LEN = 1 << 0;
    const IBV_XRCD_INIT_ATTR_FD = 1 << 0;
    const IBV_XRCD_INIT_ATTR_OFLAGS = 1 << 1;
    const IBV_SRQT_XRC = 1;
    const IBV_SRQ_INIT_ATTR_TYPE = 1 << 0;
    const IBV_SRQ_INIT_ATTR_PD = 1 << 1;
    const IBV_SRQ_INIT_ATTR_XRCD = 1 << 2;
    const IBV_SRQ_INIT_ATTR_CQ = 1 << 3;
    const IBV_QPS_ERR = 6;
    const IBV_QP_QKEY = 1 << 6;
    const IBV_QPS_INIT = 1;
    const IBV_QPS_RESET = 0;
    const IBV_QPS_RTR = 2;
    const IBV_QPS_RTS = 3;
    const IBV_QP_STATE = 1 << 0;
    const IBV_QP_ACCESS_FLAGS = 1 << 3;
    const IBV_QP_PKEY_INDEX = 1 << 4;
    const IBV_QP_PORT = 1 << 5;
    const IBV_QP_AV = 1 << 7;
    const IBV_QP_PATH_MTU = 1 << 8;
    const IBV_QP_TIMEOUT = 1 << 9;
    const IBV_QP_RETRY_CNT = 1 << 10;
    const IBV_QP_RNR_RETRY = 1 << 11;
    const IBV_QP_RQ_PSN = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER = 1 << 15;
    const IBV_QP_SQ_PSN = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17;
    const IBV_QP_DEST_QPN = 1 << 20;
    const IBV_WR_RDMA_WRITE = 0;
    const IBV_WR_SEND = 2;
    const IBV_WR_RDMA_READ = 4;
    const IBV_WR_ATOMIC_CMP_AND_SWP = 5;
    const IBV_WR_ATOMIC_FETCH_AND_ADD = 6;
    const IBV_SEND_SIGNALED = 1 << 1;
    const IBV_SEND_INLINE = 1 << 3;
    const IBV_WC_SUCCESS = 0;
    const IBV_WC_WR_FLUSH_ERR = 5;
    const IBV_WC_REM_ACCESS_ERR = 10;
    const HNSDV_CONTEXT_FLAGS_DCA = 1 << 0;
    const HNSDV_CONTEXT_MASK_DCA_UNIT_SIZE = 1 << 1;
    const HNSDV_CONTEXT_MASK_DCA_MAX_SIZE = 1 << 2;
    const HNSDV_CONTEXT_MASK_DCA_MIN_SIZE = 1 << 3;
    const HNSDV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1 << 0;
    const HNSDV_QP_CREATE_ENABLE_DCA_MODE = 1 << 0;
}

#[repr(C)]
pub struct ibv_device([u8; 0]);
#[repr(C)]
pub struct ibv_pd([u8; 0]);
#[repr(C)]
pub struct ibv_srq([u8; 0]);
#[repr(C)]
pub struct ibv_xrcd([u8; 0]);
#[repr(C)]
pub struct ibv_ah([u8; 0]);

/// The end of `verbs_context`, which grows at its start. The `ibv_context` follows.
#[repr(C)]
pub struct Extended {
    pub create_cq_ex: Option<Create<ibv_cq_init_attr_ex, ibv_cq>>,
    _others: [usize; 7],
    pub create_qp_ex: Option<Create<ibv_qp_init_attr_ex, ibv_qp>>,
    pub get_srq_num: Option<unsafe extern "C" fn(*mut ibv_srq, *mut u32) -> c_int>,
    pub create_srq_ex: Option<Create<ibv_srq_init_attr_ex, ibv_srq>>,
    pub open_xrcd: Option<Create<ibv_xrcd_init_attr, ibv_xrcd>>,
    pub close_xrcd: Option<unsafe extern "C" fn(*mut ibv_xrcd) -> c_int>,
    _size: [usize; 2],
}

/// The member `wr` of `ibv_send_wr`, whose types have no name in C.
#[repr(C)]
pub union Remote {
    pub rdma: Rdma,
    pub atomic: Atomic,
    pub ud: Datagram,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Datagram {
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Rdma {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Atomic {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

pub type Create<Attr, Object> = unsafe extern "C" fn(*mut ibv_context, *mut Attr) -> *mut Object;
type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

pub type hnsdv_open_device =
    unsafe extern "C" fn(*mut ibv_device, *mut hnsdv_context_attr) -> *mut ibv_context;
pub type hnsdv_query_dca =
    unsafe extern "C" fn(*mut ibv_context, *mut hnsdv_dca_counters, usize) -> c_int;
pub type hnsdv_create_qp = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_qp_init_attr_ex,
    *mut hnsdv_qp_init_attr,
) -> *mut ibv_qp;

#[link(name = "ibverbs")]
unsafe extern "C" {
    pub fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    pub fn ibv_free_device_list(list: *mut *mut ibv_device);
    pub fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    pub fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    pub fn ibv_close_device(context: *mut ibv_context) -> c_int;
    pub fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int;
    pub fn ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut ibv_port_attr) -> c_int;
    pub fn _ibv_query_gid_ex(
        context: *mut ibv_context,
        port: u32,
        index: u32,
        entry: *mut ibv_gid_entry,
        flags: u32,
        size: usize,
    ) -> c_int;
    pub fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    pub fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
    pub fn ibv_reg_mr(pd: *mut ibv_pd, at: *mut c_void, length: usize, access: u32) -> *mut ibv_mr;
    pub fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
    pub fn ibv_create_cq(
        context: *mut ibv_context,
        depth: c_int,
        cq_context: *mut c_void,
        channel: *mut c_void,
        vector: c_int,
    ) -> *mut ibv_cq;
    pub fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    pub fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
    pub fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> c_int;
    pub fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    pub fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex;
    pub fn ibv_create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq;
    pub fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int;
    pub fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah;
    pub fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int;
    pub fn ibv_wc_status_str(status: u32) -> *const c_char;
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    #[test]
    fn the_declarations_agree_with_the_c_headers() {
        let mut program = String::from("#include <stddef.h>\n#include <infiniband/hnsdv.h>\n");
        macro_rules! extended {
            ($($member:ident),*) => {[$(format!(
                "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {}) == {}",
                stringify!($member),
                size_of::<super::Extended>() - std::mem::offset_of!(super::Extended, $member),
            )),*]};
        }
        let extended = extended!(
            create_cq_ex,
            create_qp_ex,
            get_srq_num,
            create_srq_ex,
            open_xrcd,
            close_xrcd
        );
        for claim in super::claims().into_iter().chain(extended) {
            program += &format!("_Static_assert({claim}, {claim:?});\n");
        }
        let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        fs::write(&file, program).unwrap();
        let mut cc = Command::new("cc");
        cc.arg("-I../../provider/include");
        let output = cc.arg("-fsyntax-only").arg(file.path()).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{errors}");
    }
}
