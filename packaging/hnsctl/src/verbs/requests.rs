//! Posts requests and takes completions, through either pair of interfaces.

use std::ffi::{CStr, c_int};
use std::{fmt, io, mem, ptr};

use anyhow::{Result, ensure};

use super::queues::{Api, End, QKEY};
use super::{Context, Span, check, sys};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    InlineSend,
    Write,
    WriteWithBadKey,
    Read,
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
}

/// A request for a send queue. A send's `remote` is unused.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub id: u64,
    pub operation: Operation,
    pub local: &'a [Span],
    pub remote: Span,
    pub signalled: bool,
}

/// How a request has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Outcome(u32);

impl Outcome {
    pub const SUCCESS: Self = Self(sys::IBV_WC_SUCCESS);
    pub const FLUSHED: Self = Self(sys::IBV_WC_WR_FLUSH_ERR);
    pub const REFUSED: Self = Self(sys::IBV_WC_REM_ACCESS_ERR);
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the call returns a static string for any value.
        write!(f, "{:?}", unsafe {
            CStr::from_ptr(sys::ibv_wc_status_str(self.0))
        })
    }
}

pub struct Completion {
    pub id: u64,
    pub outcome: Outcome,
    pub vendor_code: u32,
    pub length: u32,
}

impl Completion {
    /// Fails unless it is as given. Returns its length.
    pub fn expect(&self, id: u64, expected: Outcome) -> Result<usize> {
        let (outcome, code) = (self.outcome, self.vendor_code);
        ensure!(
            outcome == expected,
            "it completed with {outcome} (vendor code {code:#x})"
        );
        ensure!(self.id == id, "request {} completed, not {id}", self.id);
        Ok(self.length as usize)
    }
}

/// What a request needs to know of the other end.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Connected,
    Datagram(*mut sys::ibv_ah, u32),
    SharedQueue(u32),
}

/// A [`Request`] with its addresses and keys.
pub(super) struct Resolved<'a> {
    pub request: &'a Request<'a>,
    pub sges: Vec<sys::ibv_sge>,
    pub remote_addr: u64,
    pub rkey: u32,
}

impl Resolved<'_> {
    fn flags(&self) -> u32 {
        u32::from(self.request.signalled) * sys::IBV_SEND_SIGNALED
    }

    fn lay_out(&mut self, target: Target) -> sys::ibv_send_wr {
        let (remote_addr, rkey) = (self.remote_addr, self.rkey);
        let rdma = sys::Remote {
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
        let (opcode, wr) = match self.request.operation {
            Operation::Send | Operation::InlineSend => (sys::IBV_WR_SEND, rdma),
            Operation::Write | Operation::WriteWithBadKey => (sys::IBV_WR_RDMA_WRITE, rdma),
            Operation::Read => (sys::IBV_WR_RDMA_READ, rdma),
            Operation::FetchAdd(add) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(add, 0)),
            Operation::CompareSwap { compare, swap } => {
                (sys::IBV_WR_ATOMIC_CMP_AND_SWP, atomic(compare, swap))
            }
        };
        let inline =
            u32::from(self.request.operation == Operation::InlineSend) * sys::IBV_SEND_INLINE;
        let mut request = sys::ibv_send_wr {
            wr_id: self.request.id,
            sg_list: self.sges.as_mut_ptr(),
            num_sge: self.sges.len() as c_int,
            opcode,
            send_flags: self.flags() | inline,
            wr,
            // SAFETY: zeroes are a valid request.
            ..unsafe { mem::zeroed() }
        };
        match target {
            Target::Connected => {}
            Target::Datagram(ah, remote_qpn) => {
                request.wr.ud = sys::Datagram {
                    ah,
                    remote_qpn,
                    remote_qkey: QKEY,
                }
            }
            Target::SharedQueue(number) => request.qp_type = number,
        }
        request
    }

    /// # Safety
    /// `qp` has a batch open.
    unsafe fn build(&self, qp: *mut sys::ibv_qp_ex, target: Target) {
        let (rkey, address) = (self.rkey, self.remote_addr);
        // SAFETY: the caller's promise, and the QP was made for these operations.
        unsafe {
            ((*qp).wr_id, (*qp).wr_flags) = (self.request.id, self.flags());
            match self.request.operation {
                Operation::Send | Operation::InlineSend => ((*qp).wr_send)(qp),
                Operation::Write | Operation::WriteWithBadKey => {
                    ((*qp).wr_rdma_write)(qp, rkey, address)
                }
                Operation::Read => ((*qp).wr_rdma_read)(qp, rkey, address),
                Operation::FetchAdd(add) => ((*qp).wr_atomic_fetch_add)(qp, rkey, address, add),
                Operation::CompareSwap { compare, swap } => {
                    ((*qp).wr_atomic_cmp_swp)(qp, rkey, address, compare, swap)
                }
            }
            match target {
                Target::Connected => {}
                Target::Datagram(ah, number) => ((*qp).wr_set_ud_addr)(qp, ah, number, QKEY),
                Target::SharedQueue(number) => ((*qp).wr_set_xrc_srqn)(qp, number),
            }
            match (self.request.operation, &self.sges[..]) {
                (Operation::InlineSend, [sge]) => {
                    ((*qp).wr_set_inline_data)(qp, sge.addr, sge.length as usize)
                }
                (_, [sge]) => ((*qp).wr_set_sge)(qp, sge.lkey, sge.addr, sge.length),
                (_, sges) => ((*qp).wr_set_sge_list)(qp, sges.len(), sges.as_ptr()),
            }
        }
    }
}

/// Requests that are ready to be posted in one call, any number of times.
pub struct List<'a> {
    requests: Vec<Resolved<'a>>,
    linked: Vec<sys::ibv_send_wr>,
    target: Target,
}

impl<'a> List<'a> {
    pub(super) fn new(mut requests: Vec<Resolved<'a>>, target: Target) -> Self {
        let mut linked: Vec<_> = requests
            .iter_mut()
            .map(|request| request.lay_out(target))
            .collect();
        for next in 1..linked.len() {
            linked[next - 1].next = &raw mut linked[next];
        }
        Self {
            requests,
            linked,
            target,
        }
    }
}

impl End {
    /// # Safety
    /// The end is `context`'s, and made for `api`. The list's memory outlives its requests.
    pub(super) unsafe fn post(
        &self,
        context: &Context,
        api: Api,
        list: &mut List<'_>,
    ) -> io::Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe {
            if api == Api::Classic {
                (context.ops().post_send)(
                    self.qp.raw(),
                    list.linked.as_mut_ptr(),
                    &mut ptr::null_mut(),
                )
            } else {
                let qp = sys::ibv_qp_to_qp_ex(self.qp.raw());
                if qp.is_null() {
                    return check(libc::EOPNOTSUPP);
                }
                ((*qp).wr_start)(qp);
                list.requests
                    .iter()
                    .for_each(|request| request.build(qp, list.target));
                ((*qp).wr_complete)(qp)
            }
        })
    }

    /// # Safety
    /// As for [`Self::post`].
    pub(super) unsafe fn post_recv(
        &self,
        context: &Context,
        wr_id: u64,
        sges: &mut [sys::ibv_sge],
    ) -> io::Result<()> {
        let mut request = sys::ibv_recv_wr {
            wr_id,
            next: ptr::null_mut(),
            sg_list: sges.as_mut_ptr(),
            num_sge: sges.len() as c_int,
        };
        let (ops, bad) = (context.ops(), &mut ptr::null_mut());
        // SAFETY: the caller's promise.
        check(unsafe {
            match &self.srq {
                Some(srq) => (ops.post_srq_recv)(srq.raw(), &mut request, bad),
                None => (ops.post_recv)(self.qp.raw(), &mut request, bad),
            }
        })
    }

    /// # Safety
    /// The end is `context`'s, and made for `api`.
    pub(super) unsafe fn poll(&self, context: &Context, api: Api) -> Result<Option<Completion>> {
        // SAFETY: the caller's promise. Zeroes are a valid completion, and the calls come in order.
        unsafe {
            if api == Api::Classic {
                let mut wc: sys::ibv_wc = mem::zeroed();
                let count = (context.ops().poll_cq)(self.cq.raw(), 1, &mut wc);
                ensure!(matches!(count, 0 | 1), "polling the CQ returned {count}");
                return Ok((count == 1).then_some(Completion {
                    id: wc.wr_id,
                    outcome: Outcome(wc.status),
                    vendor_code: wc.vendor_err,
                    length: wc.byte_len,
                }));
            }
            let cq = self.cq.raw().cast::<sys::ibv_cq_ex>();
            match ((*cq).start_poll)(cq, &mut 0) {
                libc::ENOENT => return Ok(None),
                code => ensure!(code == 0, "polling the CQ returned {code}"),
            }
            let completion = Completion {
                id: (*cq).wr_id,
                outcome: Outcome((*cq).status),
                vendor_code: ((*cq).read_vendor_err)(cq),
                length: ((*cq).read_byte_len)(cq),
            };
            ((*cq).end_poll)(cq);
            Ok(Some(completion))
        }
    }
}
