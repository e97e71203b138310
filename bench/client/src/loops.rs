//! The measured loops. Each calls the provider as verbs.h's inline functions do.
//!
//! They rest on one invariant: the handles passed in keep their C objects alive, libibverbs fills
//! every operation that we call, and a request list is not moved once it is linked.

use std::hint::black_box;
use std::ptr::{self, null_mut};
use std::time::Instant;

use hns_bench_client::Request;
use hns_verbs::sys::*;
use hns_verbs::{Cq, Qp, Sge, Srq, Wr, zeroed};

#[unsafe(no_mangle)]
#[inline(never)]
fn hns_bench_measured(work: &mut dyn FnMut()) {
    work();
    // Keeps the call above from becoming a jump, so that this function has a return to see.
    black_box(());
}

#[unsafe(no_mangle)]
#[inline(never)]
fn hns_bench_finished() {
    black_box(0);
}

/// Adds up the measured parts of a round.
#[derive(Default)]
pub struct Meter {
    pub nanoseconds: u64,
    pub calls: u64,
}

impl Meter {
    pub fn measure(&mut self, mut work: impl FnMut()) {
        let start = Instant::now();
        hns_bench_measured(&mut work);
        hns_bench_finished();
        self.nanoseconds += start.elapsed().as_nanos() as u64;
        self.calls += 1;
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

    /// Posts the list until `total` requests are posted.
    pub fn post(&mut self, qp: &Qp, total: usize) {
        let (qp, first, mut bad, mut status) =
            (qp.raw(), self.requests.as_mut_ptr(), null_mut(), 0);
        for _ in 0..total / self.requests.len() {
            // SAFETY: the module's invariant.
            status |=
                unsafe { (*(*qp).context).ops.post_send.unwrap_unchecked()(qp, first, &mut bad) };
        }
        assert_eq!(status, 0);
    }

    /// Posts the list on each QP in turn, `laps` times over.
    pub fn post_in_turn(&mut self, qps: &[*mut ibv_qp], laps: usize) {
        let (first, mut bad) = (self.requests.as_mut_ptr(), null_mut());
        // SAFETY: the module's invariant.
        in_turn(qps, laps, |qp| unsafe {
            (*(*qp).context).ops.post_send.unwrap_unchecked()(qp, first, &mut bad)
        });
    }

    /// The same for one write through `ibv_wr_*`.
    pub fn build_in_turn(&self, qps: &[*mut ibv_qp], laps: usize) {
        let (wr, sge) = (&self.requests[0], &self.sges[0]);
        // SAFETY: as in `build`. An extended QP starts with its `ibv_qp`.
        in_turn(qps, laps, |qp| unsafe {
            let (qp, to) = (qp.cast::<ibv_qp_ex>(), &wr.wr.rdma);
            (*qp).wr_start.unwrap_unchecked()(qp);
            ((*qp).wr_id, (*qp).wr_flags) = (wr.wr_id, wr.send_flags);
            (*qp).wr_rdma_write.unwrap_unchecked()(qp, to.rkey, to.remote_addr);
            (*qp).wr_set_sge.unwrap_unchecked()(qp, sge.lkey, sge.addr, sge.length);
            (*qp).wr_complete.unwrap_unchecked()(qp)
        });
    }

    /// Does what [`Self::post`] does through `ibv_wr_*`.
    pub fn build(&self, qp: &Qp, shape: Request, total: usize) {
        let (qp, wr, sge) = (qp.raw_ex(), &self.requests[0], &self.sges[0]);
        // SAFETY: the module's invariant. `Wr::to_c` filled the member of the union that we read.
        unsafe {
            let write = || {
                (*qp).wr_rdma_write.unwrap_unchecked()(qp, wr.wr.rdma.rkey, wr.wr.rdma.remote_addr)
            };
            let one_sge =
                || (*qp).wr_set_sge.unwrap_unchecked()(qp, sge.lkey, sge.addr, sge.length);
            match shape {
                Request::OneSge | Request::Direct | Request::Cold => {
                    batches::<1>(qp, total, || {
                        write();
                        one_sge();
                    })
                }
                Request::List => batches::<16>(qp, total, || {
                    write();
                    one_sge();
                }),
                Request::Inline(_) => batches::<1>(qp, total, || {
                    write();
                    (*qp).wr_set_inline_data.unwrap_unchecked()(
                        qp,
                        sge.addr as *mut _,
                        sge.length as usize,
                    );
                }),
                Request::FourSges => batches::<1>(qp, total, || {
                    write();
                    (*qp).wr_set_sge_list.unwrap_unchecked()(
                        qp,
                        self.sges.len(),
                        self.sges.as_ptr(),
                    );
                }),
                Request::Atomic => batches::<1>(qp, total, || {
                    let on = &wr.wr.atomic;
                    (*qp).wr_atomic_fetch_add.unwrap_unchecked()(
                        qp,
                        on.rkey,
                        on.remote_addr,
                        on.compare_add,
                    );
                    one_sge();
                }),
                Request::Datagram => batches::<1>(qp, total, || {
                    let to = &wr.wr.ud;
                    (*qp).wr_send.unwrap_unchecked()(qp);
                    (*qp).wr_set_ud_addr.unwrap_unchecked()(
                        qp,
                        to.ah,
                        to.remote_qpn,
                        to.remote_qkey,
                    );
                    one_sge();
                }),
            }
        }
    }
}

#[inline(always)]
fn in_turn(qps: &[*mut ibv_qp], laps: usize, mut post: impl FnMut(*mut ibv_qp) -> i32) {
    let mut status = 0;
    for _ in 0..laps {
        qps.iter().for_each(|&qp| status |= post(qp));
    }
    assert_eq!(status, 0);
}

/// # Safety
/// `qp` is a live extended QP.
#[inline(never)]
unsafe fn batches<const SIZE: usize>(qp: *mut ibv_qp_ex, total: usize, request: impl Fn()) {
    let mut status = 0;
    for id in 0..total / SIZE {
        // SAFETY: the caller's promise, and the calls come in the documented order.
        unsafe {
            (*qp).wr_start.unwrap_unchecked()(qp);
            for _ in 0..SIZE {
                ((*qp).wr_id, (*qp).wr_flags) = (id as u64, ibv_send_flags::IBV_SEND_SIGNALED.0);
                request();
            }
            status |= (*qp).wr_complete.unwrap_unchecked()(qp);
        }
    }
    assert_eq!(status, 0);
}

impl List<ibv_recv_wr> {
    pub fn receives(sge: Sge, count: usize) -> Self {
        let mut sges = vec![sge.into()];
        let (sg_list, next) = (sges.as_mut_ptr(), null_mut());
        let mut requests: Vec<_> = (0..count as u64)
            .map(|wr_id| ibv_recv_wr {
                wr_id,
                next,
                sg_list,
                num_sge: 1,
            })
            .collect();
        for index in 1..count {
            requests[index - 1].next = &raw mut requests[index];
        }
        Self { requests, sges }
    }

    pub fn post(&mut self, qp: &Qp, total: usize) {
        let (qp, first, mut bad, mut status) =
            (qp.raw(), self.requests.as_mut_ptr(), null_mut(), 0);
        for _ in 0..total / self.requests.len() {
            // SAFETY: the module's invariant.
            status |=
                unsafe { (*(*qp).context).ops.post_recv.unwrap_unchecked()(qp, first, &mut bad) };
        }
        assert_eq!(status, 0);
    }

    pub fn post_in_turn(&mut self, qps: &[*mut ibv_qp], laps: usize) {
        let (first, mut bad) = (self.requests.as_mut_ptr(), null_mut());
        // SAFETY: the module's invariant.
        in_turn(qps, laps, |qp| unsafe {
            (*(*qp).context).ops.post_recv.unwrap_unchecked()(qp, first, &mut bad)
        });
    }

    pub fn post_shared(&mut self, srq: &Srq, total: usize) {
        let (srq, first, mut bad, mut status) =
            (srq.raw(), self.requests.as_mut_ptr(), null_mut(), 0);
        for _ in 0..total / self.requests.len() {
            // SAFETY: the module's invariant.
            status |= unsafe {
                (*(*srq).context).ops.post_srq_recv.unwrap_unchecked()(srq, first, &mut bad)
            };
        }
        assert_eq!(status, 0);
    }
}

/// Makes `calls` calls for up to `most` entries, and returns how many there were.
pub fn poll_cq(cq: &Cq, most: usize, calls: usize, entries: &mut [ibv_wc; 16]) -> usize {
    assert!(most <= entries.len());
    let (cq, mut found) = (cq.raw(), 0);
    for _ in 0..calls {
        // SAFETY: the module's invariant, and there is room for `most` entries.
        found += unsafe {
            (*(*cq).context).ops.poll_cq.unwrap_unchecked()(cq, most as i32, entries.as_mut_ptr())
        };
    }
    assert_eq!(entries[0].status, ibv_wc_status::IBV_WC_SUCCESS);
    found as usize
}

/// Room for [`poll_cq`]'s entries.
pub fn entries() -> [ibv_wc; 16] {
    std::array::from_fn(|_| zeroed())
}

/// [`poll_cq`] through the extended interface, reading each entry's status, and a receive's length.
pub fn start_poll<const RECEIVES: bool>(cq: &Cq, most: usize, calls: usize) -> usize {
    let (cq, mut found, mut status) = (cq.raw_ex(), 0, 0);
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
