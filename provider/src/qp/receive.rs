//! A QP's own receive queue, and `ibv_post_recv`.

use std::ffi::c_int;

use hns_hw::cqe::{Cqe, CqeStatus};
use hns_hw::doorbell::{Doorbell, DoorbellKind};

use super::geometry::Geometry;
use super::{QueuePair, RECEIVE_RECORD};
use crate::abi::{BadRequest, RecvWr, Sge, qp_state};
use crate::cq::CompletionQueue;
use crate::errno::{Errno, Result};
use crate::memory::{Entry, Place, Ref, Shadow, Slot, Window, WorkQueue, mmio};
use crate::receive::{self, EntryFormat, Payload, SGE_SHIFT};

type Bad<'a> = BadRequest<'a, RecvWr>;

/// Which routine suits the queue.
#[derive(Clone, Copy)]
enum Routine {
    /// Entries of one SGE.
    Narrow,
    /// Entries whose list has to be ended.
    Wide,
    /// Entries that are written twice.
    Shadowed,
    /// No queue, or one that has a doorbell to ring.
    General,
}

#[repr(C, align(64))]
pub struct ReceiveQueue {
    pub queue: WorkQueue,
    routine: Routine,
    /// The CQ, if a completion there needs nothing but its slot freed: so not for UD or an SRQ.
    plain_cq: Option<Ref<CompletionQueue>>,
    format: EntryFormat,
    offset: u32,
    /// Whether the device reads the head from the record.
    recorded: bool,
    shadow: Option<Shadow>,
}

impl ReceiveQueue {
    pub fn new(geometry: &Geometry, locked: bool, shadowed: bool) -> Result<Self> {
        Ok(Self {
            queue: WorkQueue::new(geometry.receive_depth, locked),
            routine: Routine::General,
            plain_cq: None,
            format: geometry.receive_format,
            offset: geometry.receive_offset() as u32,
            recorded: false,
            shadow: (shadowed && geometry.receive_depth != 0)
                .then(|| Shadow::new(geometry.receive_bytes()))
                .transpose()?,
        })
    }

    /// Writes a request as number `index`, if it has one SGE and a place.
    #[inline(always)]
    fn append_single<const WIDE: bool, const SHADOWED: bool>(
        &self,
        request: &RecvWr,
        window: Window,
        index: u64,
    ) -> Option<()> {
        let sge = (request.num_sge == 1)
            .then(|| request.sg_list.first())
            .filter(|sge| sge.length != 0)?;
        let place = window.place(index, if WIDE { self.format.shift } else { SGE_SHIFT })?;
        let fill = |mut entry: Slot| {
            entry.copy_sge(0, sge);
            if WIDE {
                self.format.end_list(entry, size_of::<Sge>());
            }
        };
        fill(place.label(request.wr_id));
        if let (true, Some(shadow)) = (SHADOWED, &self.shadow) {
            fill(shadow.slot(self.entry_offset(index as u32)));
        }
        Some(())
    }

    fn exists(&self) -> bool {
        self.format.sges != 0
    }

    #[inline(always)]
    fn entry_offset(&self, index: u32) -> usize {
        ((index & self.queue.ids.mask()) as usize) << self.format.shift
    }
}

impl QueuePair {
    pub(super) fn adopt_receive_queue(&mut self, recorded: bool) {
        let plain = self.rq.exists() && !self.is_datagram();
        let rq = &mut self.rq;
        rq.recorded = recorded;
        rq.plain_cq = self.recv_cq.as_ref().filter(|_| plain).map(|cq| cq.get());
        rq.routine = match (rq.format.room(), &rq.shadow) {
            _ if !recorded || !rq.exists() => Routine::General,
            (1, None) => Routine::Narrow,
            (_, None) => Routine::Wide,
            (_, Some(_)) => Routine::Shadowed,
        };
    }

    #[inline(always)]
    pub fn receives_plainly_on(&self, cq: &CompletionQueue) -> bool {
        self.rq.plain_cq.map(Ref::as_ptr) == Some(Ref::new(cq).as_ptr())
    }

    /// Frees the oldest receive's slot, and gives its id.
    #[inline(always)]
    pub fn complete_receive(&self) -> u64 {
        self.rq.queue.complete_next()
    }

    /// The payload that the device wrote over the oldest receive's WQE, if it is there and fits.
    pub fn payload_in_ring(&self, entry: Entry) -> Option<Payload> {
        let (rq, length) = (&self.rq, entry.get(Cqe::BYTE_CNT));
        let present = entry.get(Cqe::RQ_INLINE) != 0
            && rq.exists()
            && self.buffer.is_some()
            && length <= 1 << rq.format.shift;
        present.then(|| Payload {
            slot: self
                .ring
                .contiguous_slot(rq.offset as usize + rq.entry_offset(rq.queue.oldest())),
            offset: 0,
            length,
        })
    }

    /// Delivers a payload that arrived inline for the oldest receive.
    pub fn scatter(&self, payload: Payload) -> CqeStatus {
        let rq = &self.rq;
        let (Some(regions), Some(domain), true) =
            (&self.context.regions, &self.domain, rq.exists())
        else {
            return CqeStatus::LOCAL_QP_OP_ERR;
        };
        let offset = rq.entry_offset(rq.queue.oldest());
        let entry = match &rq.shadow {
            Some(shadow) => shadow.slot(offset),
            None => self.ring.contiguous_slot(rq.offset as usize + offset),
        };
        rq.format.scatter(entry, regions, domain.number, payload)
    }

    /// The head's place, through a new window.
    fn reopen_receive_queue(&self) -> std::result::Result<Place, (Errno, &'static str)> {
        let rq = &self.rq;
        self.provide_ring(&rq.queue)
            .map_err(|errno| (errno, "the DCA pool has no ring for it"))?;
        let place = rq
            .queue
            .open(&self.ring, rq.offset as usize, rq.format.shift);
        if self.has_failed() {
            rq.queue.close();
        }
        place.ok_or((Errno::ENOMEM, "the queue is full"))
    }

    #[inline(always)]
    fn append_receive(&self, request: &RecvWr) -> std::result::Result<(), (Errno, &'static str)> {
        let (rq, head) = (&self.rq, self.rq.queue.head.get());
        if self.state() == qp_state::RESET {
            return Err((Errno::EINVAL, "the QP is in the reset state"));
        }
        if !rq.exists() {
            return Err((Errno::EOPNOTSUPP, "the QP has no receive queue"));
        }
        if !rq.format.allows(request) {
            return Err((Errno::EINVAL, "it has too many SGEs"));
        }
        let place = rq
            .queue
            .place(rq.format.shift)
            .map_or_else(|| self.reopen_receive_queue(), Ok)?;
        let sges = request.sg_list.of(request.num_sge as usize);
        rq.format.write(place.label(request.wr_id), sges);
        if let Some(shadow) = &rq.shadow {
            rq.format
                .write(shadow.slot(rq.entry_offset(head as u32)), sges);
        }
        rq.queue.head.set(head + 1);
        Ok(())
    }
}

pub extern "C" fn post_recv(qp: &QueuePair, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
    match qp.rq.routine {
        Routine::Narrow => post::<false, false>(qp, list, bad),
        _ => post_other(qp, list, bad),
    }
}

#[inline(never)]
extern "C" fn post_other(qp: &QueuePair, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
    match qp.rq.routine {
        Routine::Wide => post::<true, false>(qp, list, bad),
        Routine::Shadowed => post_shadowed(qp, list, bad),
        _ => post_any(qp, list, bad),
    }
}

#[inline(never)]
extern "C" fn post_shadowed(qp: &QueuePair, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
    post::<true, true>(qp, list, bad)
}

/// Posts requests of one SGE within the window, and calls nothing to do so.
#[inline(always)]
fn post<const WIDE: bool, const SHADOWED: bool>(
    qp: &QueuePair,
    list: Option<&RecvWr>,
    bad: Bad<'_>,
) -> c_int {
    let rq = &qp.rq;
    let Some(mut request) = list.filter(|_| rq.queue.lock.acquire_quickly()) else {
        return post_any(qp, list, bad);
    };
    let (window, mut head) = (rq.queue.window(), rq.queue.head.get());
    loop {
        if rq
            .append_single::<WIDE, SHADOWED>(request, window, head)
            .is_none()
        {
            return post_rest(qp, Some(request), bad, head);
        }
        head += 1;
        let Some(next) = request.next() else { break };
        request = next;
    }
    rq.queue.head.set(head);
    // The entries must be in memory before the index that covers them.
    mmio::to_device();
    qp.record.set_head::<RECEIVE_RECORD>(head);
    rq.queue.lock.release();
    0
}

#[inline(never)]
extern "C" fn post_any(qp: &QueuePair, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
    qp.rq.queue.lock.acquire();
    post_rest(qp, list, bad, qp.rq.queue.head.get())
}

/// Takes over with the lock held, and with requests written up to `head` but not yet published.
#[inline(never)]
extern "C" fn post_rest(
    qp: &QueuePair,
    mut list: Option<&RecvWr>,
    bad: Bad<'_>,
    head: u64,
) -> c_int {
    let rq = &qp.rq;
    let published = rq.queue.head.replace(head);
    let mut refusal = None;
    while let (Some(request), None) = (list, refusal) {
        refusal = qp.append_receive(request).err().map(|why| (request, why));
        list = request.next();
    }
    let head = rq.queue.head.get();
    if head != published {
        mmio::to_device();
        qp.record.set_head::<RECEIVE_RECORD>(head);
        if qp.has_failed() {
            qp.flush();
        } else if !rq.recorded {
            qp.context
                .doorbell
                .ring(Doorbell::new(DoorbellKind::RQ, qp.number()).producer(head as u16));
        }
    }
    rq.queue.lock.release();
    refusal.map_or(0, |(request, (errno, why))| {
        let (asked, limits) = (request.num_sge, &qp.granted);
        let (sges, depth) = (limits.max_recv_sge, limits.max_recv_wr);
        receive::refuse(
            &qp.context,
            qp,
            request,
            bad,
            errno,
            format_args!("{why} (num_sge {asked}, max_recv_sge {sges}, max_recv_wr {depth})"),
        )
    })
}
