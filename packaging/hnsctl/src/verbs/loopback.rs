//! Two connected RC QPs of one context, and one registered buffer. One request is in flight at a time.

use std::ffi::{CStr, c_int};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use anyhow::{Context as _, Result, ensure};

use super::device::PORT;
use super::{Context, Owned, Route, check, sys};

/// Well past the QPs' own retries, so that their error comes first.
const PATIENCE: Duration = Duration::from_secs(30);

/// 4.096 us << 16, about a quarter of a second.
const ACK_TIMEOUT: u8 = 16;
/// 7 would mean for ever, for RNR.
const RETRIES: u8 = 6;
/// 0.64 ms.
const RNR_DELAY: u8 = 12;

const ACCESS: u32 = sys::IBV_ACCESS_LOCAL_WRITE
    | sys::IBV_ACCESS_REMOTE_WRITE
    | sys::IBV_ACCESS_REMOTE_READ
    | sys::IBV_ACCESS_REMOTE_ATOMIC;

/// A part of the buffer.
#[derive(Clone, Copy)]
pub struct Span {
    pub offset: usize,
    pub length: usize,
}

impl Span {
    pub fn new(offset: usize, length: usize) -> Self {
        Self { offset, length }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    InlineSend,
    Write,
    /// Counts as done when it ends in a remote access error.
    WriteWithBadKey,
    Read,
    FetchAdd(u64),
    CompareSwap {
        compare: u64,
        swap: u64,
    },
}

struct End {
    qp: Owned<sys::ibv_qp>,
    cq: Owned<sys::ibv_cq>,
}

/// Fields drop from first to last: children before their parents, and the buffer once unregistered.
pub struct Loopback<'context> {
    requester: End,
    responder: End,
    mr: Owned<sys::ibv_mr>,
    _pd: Owned<sys::ibv_pd>,
    /// The device writes here, so it is reached through pointers only.
    buffer: Vec<u64>,
    context: &'context Context,
    requests: u64,
}

impl<'context> Loopback<'context> {
    /// The depth of every queue, and the least that the device has.
    pub const DEPTH: usize = 64;
    pub const SGES: usize = 4;
    /// The most that HIP08 takes.
    pub const INLINE: usize = 32;

    pub fn connect(context: &'context Context, route: &Route, bytes: usize) -> Result<Self> {
        let mut buffer = vec![0; bytes.div_ceil(size_of::<u64>())];
        // SAFETY: each call gets live parents and its own destructor. Locals drop in reverse, and
        // the fields in the order that the type explains.
        let loopback = unsafe {
            let pd = Owned::new(sys::ibv_alloc_pd(context.raw()), sys::ibv_dealloc_pd)
                .context("cannot allocate a PD")?;
            let mr = sys::ibv_reg_mr(pd.raw(), buffer.as_mut_ptr().cast(), bytes, ACCESS);
            let mr = Owned::new(mr, sys::ibv_dereg_mr).with_context(|| {
                format!("cannot register {} KiB (see `ulimit -l`)", bytes >> 10)
            })?;
            Self {
                requester: End::new(context, &pd, 0)?,
                responder: End::new(context, &pd, Self::DEPTH as u32)?,
                mr,
                _pd: pd,
                buffer,
                context,
                requests: 0,
            }
        };
        loopback.requester.connect(&loopback.responder, route)?;
        loopback.responder.connect(&loopback.requester, route)?;
        Ok(loopback)
    }

    fn address(&self, span: Span) -> *mut u8 {
        assert!(span.offset + span.length <= self.buffer.len() * size_of::<u64>());
        // SAFETY: the region is live.
        unsafe { (*self.mr.raw()).addr }.wrapping_add(span.offset)
    }

    pub fn store(&mut self, offset: usize, bytes: &[u8]) {
        let to = self.address(Span::new(offset, bytes.len()));
        // SAFETY: `address` has checked the bounds.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub fn load(&self, offset: usize, length: usize) -> Vec<u8> {
        let (from, mut bytes) = (self.address(Span::new(offset, length)), vec![0; length]);
        // SAFETY: `address` has checked the bounds.
        unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), length) };
        bytes
    }

    fn sge(&self, span: Span) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.address(span) as u64,
            length: span.length as u32,
            // SAFETY: the region is live.
            lkey: unsafe { (*self.mr.raw()).lkey },
        }
    }

    /// Runs one request to its end, and checks its completions. A send is received at `remote`.
    pub fn execute(&mut self, operation: Operation, local: &[Span], remote: Span) -> Result<()> {
        self.requests += 1;
        let is_received = matches!(operation, Operation::Send | Operation::InlineSend);
        if is_received {
            self.post_recv(remote).context("cannot post a receive")?;
        }
        self.post_send(operation, local, remote)
            .context("cannot post")?;

        let expected = match operation {
            Operation::WriteWithBadKey => sys::IBV_WC_REM_ACCESS_ERR,
            _ => sys::IBV_WC_SUCCESS,
        };
        self.complete(&self.requester, expected)?;
        if is_received {
            let received = self.complete(&self.responder, sys::IBV_WC_SUCCESS);
            let length = received.context("the receive")?.byte_len as usize;
            ensure!(length == remote.length, "{length} bytes were received");
        }
        Ok(())
    }

    fn post_recv(&self, span: Span) -> std::io::Result<()> {
        let mut sge = self.sge(span);
        let mut request = sys::ibv_recv_wr {
            wr_id: self.requests,
            next: ptr::null_mut(),
            sg_list: &mut sge,
            num_sge: 1,
        };
        let (post, qp) = (self.context.ops().post_recv, self.responder.qp.raw());
        // SAFETY: the QP is live, and the request names registered memory that outlives it.
        check(unsafe { post(qp, &mut request, &mut ptr::null_mut()) })
    }

    fn post_send(&self, operation: Operation, local: &[Span], remote: Span) -> std::io::Result<()> {
        /// The part of a key that tells one use of its slot from the next.
        const KEY_VARIANT: u32 = 0xff;
        let mut sges: Vec<_> = local.iter().map(|&span| self.sge(span)).collect();
        // SAFETY: the region is live.
        let (remote_addr, rkey) = (self.address(remote) as u64, unsafe {
            (*self.mr.raw()).rkey
        });
        let rdma = |rkey| sys::Remote {
            rdma: sys::Rdma { remote_addr, rkey },
        };
        let atomic = |compare_add, swap| sys::Remote {
            atomic: sys::Atomic {
                remote_addr,
                compare_add,
                swap,
                rkey,
            },
        };
        let (opcode, wr) = match operation {
            Operation::Send | Operation::InlineSend => (sys::IBV_WR_SEND, rdma(0)),
            Operation::Write => (sys::IBV_WR_RDMA_WRITE, rdma(rkey)),
            Operation::WriteWithBadKey => (sys::IBV_WR_RDMA_WRITE, rdma(rkey ^ KEY_VARIANT)),
            Operation::Read => (sys::IBV_WR_RDMA_READ, rdma(rkey)),
            Operation::FetchAdd(add) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(add, 0)),
            Operation::CompareSwap { compare, swap } => {
                (sys::IBV_WR_ATOMIC_CMP_AND_SWP, atomic(compare, swap))
            }
        };
        let mut request = sys::ibv_send_wr {
            wr_id: self.requests,
            sg_list: sges.as_mut_ptr(),
            num_sge: sges.len() as c_int,
            opcode,
            send_flags: match operation {
                Operation::InlineSend => sys::IBV_SEND_SIGNALED | sys::IBV_SEND_INLINE,
                _ => sys::IBV_SEND_SIGNALED,
            },
            wr,
            // SAFETY: zeroes are a valid request.
            ..unsafe { mem::zeroed() }
        };
        let (post, qp) = (self.context.ops().post_send, self.requester.qp.raw());
        // SAFETY: the QP is live, and the request names registered memory that outlives it.
        check(unsafe { post(qp, &mut request, &mut ptr::null_mut()) })
    }

    fn complete(&self, end: &End, expected: u32) -> Result<sys::ibv_wc> {
        let start = Instant::now();
        // SAFETY: zeroes are a valid completion.
        let mut wc: sys::ibv_wc = unsafe { mem::zeroed() };
        loop {
            // SAFETY: the CQ is live, and there is room for one entry.
            match unsafe { (self.context.ops().poll_cq)(end.cq.raw(), 1, &mut wc) } {
                1 => break,
                count => ensure!(count == 0, "polling the CQ returned {count}"),
            }
            ensure!(start.elapsed() < PATIENCE, "no completion in {PATIENCE:?}");
            thread::sleep(Duration::from_micros(100));
        }
        // SAFETY: the call returns a static string for any value.
        let status = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(wc.status)) };
        ensure!(
            wc.status == expected,
            "it completed with {status:?} (vendor code {:#x})",
            wc.vendor_err
        );
        let (found, posted) = (wc.wr_id, self.requests);
        ensure!(found == posted, "request {found} completed, not {posted}");
        Ok(wc)
    }
}

impl End {
    /// # Safety
    /// `context` and `pd` outlive the result.
    unsafe fn new(context: &Context, pd: &Owned<sys::ibv_pd>, receives: u32) -> Result<Self> {
        let (depth, none) = (Loopback::DEPTH as c_int, ptr::null_mut());
        // SAFETY: the parents are live, the destructors match, zeroes are valid attributes, and
        // that is the direct verb's prototype.
        unsafe {
            let cq = sys::ibv_create_cq(context.raw(), depth, none, none, 0);
            let cq = Owned::new(cq, sys::ibv_destroy_cq).context("cannot create a CQ")?;
            let mut attr = sys::ibv_qp_init_attr_ex {
                send_cq: cq.raw(),
                recv_cq: cq.raw(),
                cap: sys::ibv_qp_cap {
                    max_send_wr: Loopback::DEPTH as u32,
                    max_recv_wr: receives,
                    max_send_sge: Loopback::SGES as u32,
                    max_recv_sge: receives.min(1),
                    max_inline_data: Loopback::INLINE as u32,
                },
                qp_type: sys::IBV_QPT_RC,
                comp_mask: sys::IBV_QP_INIT_ATTR_PD,
                pd: pd.raw(),
                ..mem::zeroed()
            };
            let qp = if context.has_pool {
                let create = context.direct_verb::<sys::hnsdv_create_qp>(c"hnsdv_create_qp")?;
                let mut borrowing = sys::hnsdv_qp_init_attr {
                    comp_mask: sys::HNSDV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
                    create_flags: sys::HNSDV_QP_CREATE_ENABLE_DCA_MODE,
                    ..mem::zeroed()
                };
                create(context.raw(), &mut attr, &mut borrowing)
            } else {
                sys::ibv_create_qp(pd.raw(), &mut attr)
            };
            let qp = Owned::new(qp, sys::ibv_destroy_qp).context("cannot create a QP")?;
            Ok(Self { qp, cq })
        }
    }

    fn connect(&self, peer: &Self, route: &Route) -> Result<()> {
        const INIT: u32 = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        const RTR: u32 = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        const RTS: u32 = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;

        // SAFETY: zeroes are valid attributes, and the peer is live.
        let mut attr = unsafe {
            sys::ibv_qp_attr {
                path_mtu: route.mtu,
                dest_qp_num: (*peer.qp.raw()).qp_num,
                qp_access_flags: ACCESS,
                max_rd_atomic: 1,
                max_dest_rd_atomic: 1,
                min_rnr_timer: RNR_DELAY,
                port_num: PORT,
                timeout: ACK_TIMEOUT,
                retry_cnt: RETRIES,
                rnr_retry: RETRIES,
                ..mem::zeroed()
            }
        };
        let path = &mut attr.ah_attr;
        (path.is_global, path.port_num) = (1, PORT);
        (path.grh.dgid, path.grh.sgid_index) = (route.gid.octets(), route.index);
        path.grh.hop_limit = 1;
        for (name, state, mask) in [
            ("INIT", sys::IBV_QPS_INIT, INIT),
            ("RTR", sys::IBV_QPS_RTR, RTR),
            ("RTS", sys::IBV_QPS_RTS, RTS),
        ] {
            attr.qp_state = state;
            // SAFETY: the QP is live.
            check(unsafe {
                sys::ibv_modify_qp(self.qp.raw(), &mut attr, sys::IBV_QP_STATE | mask)
            })
            .with_context(|| format!("cannot move a QP to {name}"))?;
        }
        Ok(())
    }
}
