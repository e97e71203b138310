//! The measured loops. Each calls the provider as verbs.h's inline functions do.
//!
//! They rest on one invariant: the targets that a loop calls are live, libibverbs fills every operation that we
//! call, and a request list is not moved once it is linked.

use std::ptr::{self, null_mut};

use hns_bench_client::Request;
use hns_verbs::sys::*;
use hns_verbs::{Qp, Sge, Wr, zeroed};

use crate::meter::Targets;

/// Calls an operation of the context that `$object` belongs to.
macro_rules! call {
    ($operation:ident($object:expr, $($argument:expr),*)) => {
        // SAFETY: the module's invariant.
        unsafe { (*(*$object).context).ops.$operation.unwrap_unchecked()($object, $($argument),*) }
    };
}

impl Targets {
    pub fn qp(qp: &Qp) -> Self {
        Self {
            qps: vec![qp.raw()],
            ..Self::default()
        }
    }

    /// Makes `calls` calls on the one QP, or one on each of several. All must return 0.
    #[inline(always)]
    fn post_on_each(&self, calls: usize, mut post: impl FnMut(*mut ibv_qp) -> i32) {
        let mut status = 0;
        match self.qps[..] {
            [qp] => (0..calls).for_each(|_| status |= post(qp)),
            _ => self.qps.iter().for_each(|&qp| status |= post(qp)),
        }
        assert_eq!(status, 0);
    }

    /// Takes each queue's lock so many times, and changes nothing. The CQ is empty.
    pub fn take_locks(&self, times: usize, has_receives: bool) {
        let (mut bad_send, mut bad_recv, mut wc) = (null_mut(), null_mut(), zeroed());
        for _ in 0..times {
            for &qp in &self.qps {
                match has_receives {
                    true => call!(post_recv(qp, null_mut(), &mut bad_recv)),
                    false => call!(post_send(qp, null_mut(), &mut bad_send)),
                };
            }
            if !self.cq.is_null() {
                assert_eq!(call!(poll_cq(self.cq, 1, &mut wc)), 0);
            }
            if !self.srq.is_null() {
                call!(post_srq_recv(self.srq, null_mut(), &mut bad_recv));
            }
        }
    }
}

/// A linked list of like requests, over one list of SGEs.
pub struct List<T> {
    requests: Vec<T>,
    sges: Vec<ibv_sge>,
}

impl List<ibv_send_wr> {
    pub fn sends(wr: &Wr, count: usize) -> Self {
        let mut sges: Vec<ibv_sge> = wr.sges.iter().map(|&sge| sge.into()).collect();
        let mut requests: Vec<_> = (0..count).map(|_| wr.to_c(&mut sges)).collect();
        for index in 1..count {
            requests[index - 1].next = &raw mut requests[index];
        }
        Self { requests, sges }
    }

    /// Posts the list once, and returns the status.
    #[inline(always)]
    pub fn try_post(&mut self, qp: *mut ibv_qp) -> i32 {
        call!(post_send(qp, self.requests.as_mut_ptr(), &mut null_mut()))
    }

    /// Posts the list until `total` requests are posted.
    pub fn post(&mut self, targets: &Targets, total: usize) {
        let (first, mut bad) = (self.requests.as_mut_ptr(), null_mut());
        targets.post_on_each(total / self.requests.len(), |qp| {
            call!(post_send(qp, first, &mut bad))
        });
    }

    /// Posts one request and polls for one, `total` times. The CQ holds that many completions already.
    pub fn post_and_poll(&mut self, targets: &Targets, total: usize) {
        let (first, mut bad, mut wc) = (self.requests.as_mut_ptr(), null_mut(), zeroed::<ibv_wc>());
        let cq = targets.cq;
        targets.post_on_each(total, |qp| {
            call!(post_send(qp, first, &mut bad))
                | (call!(poll_cq(cq, 1, &mut wc)) - 1)
                | wc.status as i32
        });
    }

    /// Does what [`Self::post`] does through `ibv_wr_*`.
    pub fn build(&self, targets: &Targets, shape: Request, total: usize) {
        let (wr, sge) = (&self.requests[0], &self.sges[0]);
        // SAFETY: the module's invariant. `Wr::to_c` filled the member of the union that we read.
        unsafe {
            let write = |qp: *mut ibv_qp_ex| {
                (*qp).wr_rdma_write.unwrap_unchecked()(qp, wr.wr.rdma.rkey, wr.wr.rdma.remote_addr)
            };
            let one_sge = |qp: *mut ibv_qp_ex| {
                (*qp).wr_set_sge.unwrap_unchecked()(qp, sge.lkey, sge.addr, sge.length)
            };
            match shape {
                Request::OneSge | Request::Direct | Request::Cold(_) | Request::InTurn => {
                    batches::<1>(targets, wr, total, |qp| {
                        write(qp);
                        one_sge(qp);
                    })
                }
                Request::List => batches::<16>(targets, wr, total, |qp| {
                    write(qp);
                    one_sge(qp);
                }),
                Request::Inline(_) => batches::<1>(targets, wr, total, |qp| {
                    write(qp);
                    let (data, length) = (sge.addr as *mut _, sge.length as usize);
                    (*qp).wr_set_inline_data.unwrap_unchecked()(qp, data, length);
                }),
                Request::Sges(_) => batches::<1>(targets, wr, total, |qp| {
                    write(qp);
                    (*qp).wr_set_sge_list.unwrap_unchecked()(qp, self.sges.len(), sge);
                }),
                Request::Atomic => batches::<1>(targets, wr, total, |qp| {
                    let (on, add) = (&wr.wr.atomic, (*qp).wr_atomic_fetch_add);
                    add.unwrap_unchecked()(qp, on.rkey, on.remote_addr, on.compare_add);
                    one_sge(qp);
                }),
                Request::Datagram => batches::<1>(targets, wr, total, |qp| {
                    let (to, address) = (&wr.wr.ud, (*qp).wr_set_ud_addr);
                    (*qp).wr_send.unwrap_unchecked()(qp);
                    address.unwrap_unchecked()(qp, to.ah, to.remote_qpn, to.remote_qkey);
                    one_sge(qp);
                }),
            }
        }
    }
}

/// # Safety
/// The targets are extended QPs.
#[inline(never)]
unsafe fn batches<const SIZE: usize>(
    targets: &Targets,
    wr: &ibv_send_wr,
    total: usize,
    request: impl Fn(*mut ibv_qp_ex),
) {
    let (id, flags) = (wr.wr_id, wr.send_flags);
    // SAFETY: an extended QP starts with its `ibv_qp`, and the calls come in the documented order.
    targets.post_on_each(
        total / SIZE,
        #[inline(always)]
        |qp| unsafe {
            let qp = qp.cast::<ibv_qp_ex>();
            (*qp).wr_start.unwrap_unchecked()(qp);
            for _ in 0..SIZE {
                ((*qp).wr_id, (*qp).wr_flags) = (id, flags);
                request(qp);
            }
            (*qp).wr_complete.unwrap_unchecked()(qp)
        },
    );
}

impl List<ibv_recv_wr> {
    pub fn receives(sges: impl IntoIterator<Item = Sge>, count: usize) -> Self {
        let mut sges = Vec::from_iter(sges.into_iter().map(ibv_sge::from));
        let (sg_list, num_sge, next) = (sges.as_mut_ptr(), sges.len() as i32, null_mut());
        let request = |wr_id| ibv_recv_wr {
            wr_id,
            next,
            sg_list,
            num_sge,
        };
        let mut requests = Vec::from_iter((0..count as u64).map(request));
        for index in 1..count {
            requests[index - 1].next = &raw mut requests[index];
        }
        Self { requests, sges }
    }

    /// Posts the list until `total` requests are posted, on the SRQ if there is one.
    pub fn post(&mut self, targets: &Targets, total: usize) {
        let (first, mut bad) = (self.requests.as_mut_ptr(), null_mut());
        let (srq, calls) = (targets.srq, total / self.requests.len());
        match targets.qps.is_empty() {
            true => {
                let post = |status, _| status | call!(post_srq_recv(srq, first, &mut bad));
                assert_eq!((0..calls).fold(0, post), 0);
            }
            false => targets.post_on_each(calls, |qp| call!(post_recv(qp, first, &mut bad))),
        }
    }
}

/// Polls once for one entry.
#[inline(always)]
pub fn try_poll(cq: *mut ibv_cq, wc: &mut ibv_wc) -> i32 {
    call!(poll_cq(cq, 1, wc))
}

/// Makes `calls` calls for up to `most` entries, and returns how many there were.
pub fn poll_cq(cq: *mut ibv_cq, most: usize, calls: usize, entries: &mut [ibv_wc; 16]) -> usize {
    assert!(most <= entries.len());
    let mut found = 0;
    for _ in 0..calls {
        found += call!(poll_cq(cq, most as i32, entries.as_mut_ptr()));
    }
    assert_eq!(entries[0].status, ibv_wc_status::IBV_WC_SUCCESS);
    found as usize
}

/// Room for [`poll_cq`]'s entries.
pub fn entries() -> [ibv_wc; 16] {
    std::array::from_fn(|_| zeroed())
}

/// [`poll_cq`] on an extended CQ, reading each entry's status, and a receive's length.
pub fn start_poll<const RECEIVES: bool>(cq: *mut ibv_cq, most: usize, calls: usize) -> usize {
    let (cq, mut found, mut status) = (cq.cast::<ibv_cq_ex>(), 0, 0);
    let mut attr = ibv_poll_cq_attr { comp_mask: 0 };
    for _ in 0..calls {
        // SAFETY: the module's invariant, and the calls come in the documented order.
        unsafe {
            if (*cq).start_poll.unwrap_unchecked()(cq, ptr::from_mut(&mut attr)) != 0 {
                continue;
            }
            let mut left = most;
            loop {
                status |= (*cq).status;
                if RECEIVES {
                    (*cq).read_byte_len.unwrap_unchecked()(cq);
                }
                left -= 1;
                if left == 0 || (*cq).next_poll.unwrap_unchecked()(cq) != 0 {
                    break;
                }
            }
            found += most - left;
            (*cq).end_poll.unwrap_unchecked()(cq);
        }
    }
    assert_eq!(status, ibv_wc_status::IBV_WC_SUCCESS);
    found
}
