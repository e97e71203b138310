//! Work requests, and their two ways to the provider.

use std::ptr::null_mut;

use rdma_sys::*;

use super::{check, zeroed};
use crate::{Ah, Errno, PostApi, Qp, QpType, Remote, Sge};

/// What a send-queue request does. Immediates are in network order, as verbs has them.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// SEND.
    Send,
    /// SEND_WITH_IMM.
    SendImm(u32),
    /// SEND_WITH_INV of that key.
    SendInv(u32),
    /// RDMA_WRITE.
    Write(Remote),
    /// RDMA_WRITE_WITH_IMM.
    WriteImm(Remote, u32),
    /// RDMA_READ.
    Read(Remote),
    /// ATOMIC_CMP_AND_SWP: where, what to compare with, what to store.
    CompareSwap(Remote, u64, u64),
    /// ATOMIC_FETCH_AND_ADD.
    FetchAdd(Remote, u64),
    /// A bare opcode, for `ibv_post_send` only.
    Other(u32),
}

/// A request for the send queue.
#[derive(Clone)]
pub struct Wr {
    /// `wr_id`.
    pub id: u64,
    /// What it does.
    pub op: Op,
    /// Its local memory.
    pub sges: Vec<Sge>,
    flags: ibv_send_flags,
    datagram: Option<(Ah, u32, u32)>,
    xrc_srq: u32,
}

impl Wr {
    /// A signalled request.
    pub fn new(id: u64, op: Op, sges: impl IntoIterator<Item = Sge>) -> Self {
        Self {
            id,
            op,
            sges: sges.into_iter().collect(),
            flags: ibv_send_flags::IBV_SEND_SIGNALED,
            datagram: None,
            xrc_srq: 0,
        }
    }

    /// Sets or clears IBV_SEND_SIGNALED.
    #[must_use]
    pub fn signalled(mut self, signalled: bool) -> Self {
        let flag = ibv_send_flags::IBV_SEND_SIGNALED.0;
        self.flags.0 = self.flags.0 & !flag | if signalled { flag } else { 0 };
        self
    }

    /// Adds IBV_SEND_INLINE, or uses the inline setters.
    #[must_use]
    pub fn inline(mut self) -> Self {
        self.flags |= ibv_send_flags::IBV_SEND_INLINE;
        self
    }

    /// Adds IBV_SEND_FENCE.
    #[must_use]
    pub fn fenced(mut self) -> Self {
        self.flags |= ibv_send_flags::IBV_SEND_FENCE;
        self
    }

    /// Adds IBV_SEND_SOLICITED.
    #[must_use]
    pub fn solicited(mut self) -> Self {
        self.flags |= ibv_send_flags::IBV_SEND_SOLICITED;
        self
    }

    /// Addresses a datagram.
    #[must_use]
    pub fn to(mut self, ah: &Ah, qp_num: u32, qkey: u32) -> Self {
        self.datagram = Some((ah.clone(), qp_num, qkey));
        self
    }

    /// Names the SRQ of an XRC message.
    #[must_use]
    pub fn to_srq(mut self, number: u32) -> Self {
        self.xrc_srq = number;
        self
    }

    /// The C form, unlinked. It points into `sges`, or nowhere if there are none.
    pub fn to_c(&self, sges: &mut [ibv_sge]) -> ibv_send_wr {
        use ibv_wr_opcode::*;
        let mut wr: ibv_send_wr = zeroed();
        (wr.wr_id, wr.send_flags) = (self.id, self.flags.0);
        (wr.sg_list, wr.num_sge) = c_array(sges);
        wr.qp_type.xrc.remote_srqn = self.xrc_srq;
        let rdma = |at: Remote| wr_t {
            rdma: rdma_t {
                remote_addr: at.addr,
                rkey: at.rkey,
            },
        };
        let atomic = |at: Remote, compare_add, swap| wr_t {
            atomic: atomic_t {
                remote_addr: at.addr,
                compare_add,
                swap,
                rkey: at.rkey,
            },
        };
        let (opcode, immediate, target) = match self.op {
            Op::Send => (IBV_WR_SEND, 0, None),
            Op::SendImm(value) => (IBV_WR_SEND_WITH_IMM, value, None),
            Op::SendInv(rkey) => (IBV_WR_SEND_WITH_INV, rkey, None),
            Op::Write(at) => (IBV_WR_RDMA_WRITE, 0, Some(rdma(at))),
            Op::WriteImm(at, value) => (IBV_WR_RDMA_WRITE_WITH_IMM, value, Some(rdma(at))),
            Op::Read(at) => (IBV_WR_RDMA_READ, 0, Some(rdma(at))),
            Op::CompareSwap(at, a, b) => (IBV_WR_ATOMIC_CMP_AND_SWP, 0, Some(atomic(at, a, b))),
            Op::FetchAdd(at, add) => (IBV_WR_ATOMIC_FETCH_AND_ADD, 0, Some(atomic(at, add, 0))),
            Op::Other(opcode) => (opcode, 0, None),
        };
        wr.opcode = opcode;
        wr.imm_data_invalidated_rkey_union.imm_data = immediate;
        if let Some(target) = target {
            wr.wr = target;
        }
        if let Some((ah, remote_qpn, remote_qkey)) = &self.datagram {
            wr.wr.ud = ud_t {
                ah: ah.raw(),
                remote_qpn: *remote_qpn,
                remote_qkey: *remote_qkey,
            };
        }
        wr
    }
}

/// A request for a receive queue.
#[derive(Clone, Debug)]
pub struct Recv {
    /// `wr_id`.
    pub id: u64,
    /// Where the message goes.
    pub sges: Vec<Sge>,
}

impl Recv {
    /// A receive into `sges`.
    pub fn new(id: u64, sges: impl IntoIterator<Item = Sge>) -> Self {
        let sges = sges.into_iter().collect();
        Self { id, sges }
    }
}

/// A failed post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused {
    /// What it returned.
    pub errno: Errno,
    /// The index of `bad_wr`. An `ibv_wr_*` batch fails whole, so there it is 0.
    pub accepted: usize,
}

fn c_sges(sges: &[Sge]) -> Vec<ibv_sge> {
    sges.iter().copied().map(ibv_sge::from).collect()
}

fn c_array(sges: &mut [ibv_sge]) -> (*mut ibv_sge, i32) {
    match sges.len() {
        0 => (null_mut(), 0),
        count => (sges.as_mut_ptr(), count as i32),
    }
}

/// Links `list` through `link`, posts it, and finds `bad_wr` in it.
fn post_list<T>(
    list: &mut [T],
    link: impl Fn(&mut T, *mut T),
    post: impl FnOnce(*mut T, &mut *mut T) -> i32,
) -> Result<(), Refused> {
    let (count, first) = (list.len(), list.as_mut_ptr());
    assert!(count > 0, "an empty list");
    for index in 1..count {
        // SAFETY: both elements are in the list, which we borrow.
        unsafe { link(&mut *first.add(index - 1), first.add(index)) };
    }
    let mut bad = null_mut();
    check(post(first, &mut bad)).map_err(|errno| {
        let index = (0..count).find(|&index| first.wrapping_add(index) == bad);
        let accepted = index.expect("bad_wr names a request of the list");
        Refused { errno, accepted }
    })
}

pub(super) fn receive_list(
    receives: &[Recv],
    post: impl FnOnce(*mut ibv_recv_wr, &mut *mut ibv_recv_wr) -> i32,
) -> Result<(), Refused> {
    let mut sges: Vec<_> = receives.iter().map(|recv| c_sges(&recv.sges)).collect();
    let to_c = |(recv, sges): (&Recv, &mut Vec<ibv_sge>)| {
        let (sg_list, num_sge) = c_array(sges);
        ibv_recv_wr {
            wr_id: recv.id,
            next: null_mut(),
            sg_list,
            num_sge,
        }
    };
    let mut list: Vec<_> = receives.iter().zip(&mut sges).map(to_c).collect();
    post_list(&mut list, |wr, next| wr.next = next, post)
}

impl Qp {
    /// Posts one list or one batch, as the context's interface has it.
    pub fn post(&self, requests: &[Wr]) -> Result<(), Refused> {
        if self.context.api().post == PostApi::List {
            return self.post_send(requests);
        }
        let mut batch = self.batch();
        requests.iter().for_each(|wr| batch.push(wr));
        let accepted = 0;
        batch
            .complete()
            .map_err(|errno| Refused { errno, accepted })
    }

    /// `ibv_post_send`, which every QP has.
    pub fn post_send(&self, requests: &[Wr]) -> Result<(), Refused> {
        let mut sges: Vec<_> = requests.iter().map(|wr| c_sges(&wr.sges)).collect();
        let both = requests.iter().zip(&mut sges);
        let mut list: Vec<_> = both.map(|(wr, sges)| wr.to_c(sges)).collect();
        // SAFETY: the QP is live, and so is the list during the call.
        let post = |first, bad: &mut _| unsafe { ibv_post_send(self.raw(), first, bad) };
        post_list(&mut list, |wr, next| wr.next = next, post)
    }

    /// `ibv_post_recv`, as one list.
    pub fn post_recv(&self, receives: &[Recv]) -> Result<(), Refused> {
        // SAFETY: the QP is live, and so is the list during the call.
        receive_list(receives, |first, bad| unsafe {
            ibv_post_recv(self.raw(), first, bad)
        })
    }

    /// `ibv_wr_start`.
    pub fn batch(&self) -> Batch<'_> {
        let raw = self.raw_ex();
        // SAFETY: the QP is live and extended.
        unsafe { ibv_wr_start(raw) };
        Batch { qp: self, raw }
    }

    /// Goes on with a batch without `ibv_wr_start`, whether or not one was left open.
    pub fn resume_batch(&self) -> Batch<'_> {
        let raw = self.raw_ex();
        Batch { qp: self, raw }
    }
}

/// An open `ibv_wr_*` batch. Dropping it is `ibv_wr_abort`.
pub struct Batch<'a> {
    qp: &'a Qp,
    raw: *mut ibv_qp_ex,
}

impl Batch<'_> {
    /// Builds a request. One SGE takes the single setter, any other number the list setter.
    pub fn push(&mut self, wr: &Wr) {
        self.push_without_data(wr);
        let inline = (wr.flags & ibv_send_flags::IBV_SEND_INLINE).0 != 0;
        let buffer = |sge: &Sge| ibv_data_buf {
            addr: sge.addr as *mut _,
            length: sge.len,
        };
        let (qp, count) = (self.raw, wr.sges.len());
        // SAFETY: a request has just been begun in this open batch.
        unsafe {
            match (&wr.sges[..], inline) {
                ([sge], false) => ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.len as u32),
                ([sge], true) => ibv_wr_set_inline_data(qp, sge.addr as *mut _, sge.len),
                (sges, false) => ibv_wr_set_sge_list(qp, count, c_sges(sges).as_ptr()),
                (sges, true) => {
                    let buffers: Vec<_> = sges.iter().map(buffer).collect();
                    ibv_wr_set_inline_data_list(qp, count, buffers.as_ptr());
                }
            }
        }
    }

    /// Builds and addresses a request, but calls no data setter.
    pub fn push_without_data(&mut self, wr: &Wr) {
        let qp = self.raw;
        // SAFETY: the batch is open, and the QP was made with every operation of its transport.
        unsafe {
            (*qp).wr_id = wr.id;
            (*qp).wr_flags = wr.flags.0 & !ibv_send_flags::IBV_SEND_INLINE.0;
            match wr.op {
                Op::Send => ibv_wr_send(qp),
                Op::SendImm(value) => ibv_wr_send_imm(qp, value),
                Op::SendInv(rkey) => ibv_wr_send_inv(qp, rkey),
                Op::Write(at) => ibv_wr_rdma_write(qp, at.rkey, at.addr),
                Op::WriteImm(at, value) => ibv_wr_rdma_write_imm(qp, at.rkey, at.addr, value),
                Op::Read(at) => ibv_wr_rdma_read(qp, at.rkey, at.addr),
                Op::CompareSwap(at, a, b) => ibv_wr_atomic_cmp_swp(qp, at.rkey, at.addr, a, b),
                Op::FetchAdd(at, add) => ibv_wr_atomic_fetch_add(qp, at.rkey, at.addr, add),
                Op::Other(opcode) => panic!("opcode {opcode} has no builder"),
            }
            if let Some((ah, qp_num, qkey)) = &wr.datagram {
                ibv_wr_set_ud_addr(qp, ah.raw(), *qp_num, *qkey);
            }
            if self.qp.kind == QpType::XRC_SEND {
                ibv_wr_set_xrc_srqn(qp, wr.xrc_srq);
            }
        }
    }

    /// Neither completes nor aborts. See [`Qp::resume_batch`].
    pub fn leave_open(self) {
        std::mem::forget(self);
    }

    /// `ibv_wr_complete`.
    pub fn complete(self) -> crate::Result<()> {
        let batch = std::mem::ManuallyDrop::new(self);
        // SAFETY: the batch is open, and will not be aborted as well.
        check(unsafe { ibv_wr_complete(batch.raw) })
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        // SAFETY: the batch is open.
        unsafe { ibv_wr_abort(self.raw) };
    }
}
