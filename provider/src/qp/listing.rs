//! What a QP shows of itself: to `hnsctl` in its listing, and to tracers.

use std::cell::Cell;

use hns_hw::Layout;
use hns_hw::cqe::CqeStatus;
use hns_hw::wqe::{RcWqe, SendOpcode, UdWqe};
use hns_kernel_abi::registry::{Queue, dca};

use super::Qp;
use super::send_queue::{Sender, wqe};
use super::wqe_writer::SqFlags;
use crate::abi::{SendFlags, WrOpcode};
use crate::cq::{Cq, Side, WorkQueue};
use crate::heap::{Ref, Use};
use crate::memory::Record;
use crate::probes::probe;
use crate::registry::{self, address_of};
use crate::srq::Srq;

impl Qp {
    /// Publishes a QP that the kernel has created or opened.
    pub(super) fn list(&self, srq: Option<Ref<Srq>>, signals_all: bool) {
        let (listing, geometry) = (&self.listing, &self.geometry);
        let serial = |cq: &Option<Use<Cq>>| cq.as_ref().map_or(0, |cq| cq.listing.serial());
        listing.context.set(self.context.listing.serial());
        listing.number.set(self.number());
        listing.qp_type.set(self.kind.0 as u8);
        listing.signals_all.set(signals_all.into());
        listing.send_cq.set(serial(&self.send_cq));
        listing.recv_cq.set(serial(&self.recv_cq));
        listing
            .srq
            .set(srq.map_or(0, |srq| srq.ring.listing().serial()));
        let describe = |queue: &Queue, record: &Record, wq: &WorkQueue, depth, bytes: usize| {
            queue.head.set(address_of(&*record.head()));
            queue.tail.set(wq.outstanding.tail_address());
            queue.depth.set(depth);
            queue.ring_bytes.set(bytes as u32);
        };
        let (depth, bytes) = (geometry.send_depth, geometry.send_bytes());
        describe(
            &listing.sends,
            &self.send_record,
            &self.send_wq,
            depth,
            bytes,
        );
        if let Some(record) = &self.receive_record {
            let (depth, bytes) = (geometry.receive_depth, geometry.bytes() - bytes);
            describe(&listing.receives, record, &self.recv_wq, depth, bytes);
        }
        match (&self.pool_link, &self.buffer) {
            (Some(_), _) => listing.dca.set(dca::DETACHED),
            (None, buffer) => (listing.send_ring).set(buffer.as_ref().map_or(0, |it| it.address())),
        }
        listing.publish();
    }

    pub(super) fn note_error(&self, side: Side, wr_id: u64, status: CqeStatus, detail: u8) {
        let listing = &self.listing;
        if status != CqeStatus::WR_FLUSH_ERR || listing.error_status.get() == 0 {
            listing.error_wr_id.set(wr_id);
            listing.error_detail.set(detail);
            listing.error_is_receive.set((side == Side::Receive).into());
            listing.error_status.set(status.0);
        }
    }

    pub(super) fn note_refusal(&self) {
        registry::count_refusal(&self.listing.refused_posts);
    }
}

fn verbs_opcode(opcode: SendOpcode) -> WrOpcode {
    match opcode {
        SendOpcode::SEND_WITH_INV => WrOpcode::SEND_WITH_INV,
        SendOpcode::SEND_WITH_IMM => WrOpcode::SEND_WITH_IMM,
        SendOpcode::RDMA_WRITE => WrOpcode::RDMA_WRITE,
        SendOpcode::RDMA_WRITE_WITH_IMM => WrOpcode::RDMA_WRITE_WITH_IMM,
        SendOpcode::RDMA_READ => WrOpcode::RDMA_READ,
        SendOpcode::ATOM_CMP_AND_SWAP => WrOpcode::ATOMIC_CMP_AND_SWP,
        SendOpcode::ATOM_FETCH_AND_ADD => WrOpcode::ATOMIC_FETCH_AND_ADD,
        SendOpcode::BIND_MW => WrOpcode::BIND_MW,
        _ => WrOpcode::SEND,
    }
}

impl Sender<'_> {
    /// Fires `post_send` for the `nreq` requests before the head. It reads their WQEs, and so serves both APIs.
    #[cold]
    #[inline(never)]
    pub(super) fn trace_sends(&mut self, nreq: u64) {
        let (qp, head) = (self.owner(), self.head());
        let is_datagram = self.flags().contains(SqFlags::DATAGRAM);
        let level = self.parts().publisher.service_level();
        for index in head - nreq..head {
            // A failed DCA QP has no ring, and keeps nothing of a request but its id.
            let cells = (self.cursor().written(index))
                .map(|entry| Cell::<[u8]>::as_slice_of_cells(wqe(entry).bytes()));
            let bytes = std::array::from_fn::<_, { UdWqe::BYTES }, _>(|at| {
                cells.map_or(0, |it| it[at].get())
            });
            let (rc, ud) = (RcWqe::from_bytes(&bytes), UdWqe::from_bytes(&bytes));
            let opcode = verbs_opcode(SendOpcode::from_bits(rc.get(RcWqe::OPCODE)));
            let flag = |field, flag: SendFlags| u64::from(flag.bits()) * rc.get(field);
            let flags = flag(RcWqe::SO, SendFlags::FENCE)
                | flag(RcWqe::CQE, SendFlags::SIGNALED)
                | flag(RcWqe::SE, SendFlags::SOLICITED)
                | flag(RcWqe::INLINE, SendFlags::INLINE);
            // A bind and a short inline datagram have other things in these fields, the second its payload.
            let (sges, length) = match (rc.get(RcWqe::SGE_NUM), rc.get(RcWqe::MSG_LEN)) {
                _ if opcode == WrOpcode::BIND_MW => (0, 0),
                (_, length) if is_datagram && rc.is_set(RcWqe::INLINE) => (1, length & 0xffff),
                both => both,
            };
            let (peer, class) = match is_datagram {
                true => (ud.get(UdWqe::DQPN), ud.get(UdWqe::TCLASS)),
                false => (u32::MAX.into(), u8::MAX.into()),
            };
            // SAFETY: this thread is the poster, so nobody allocates or frees the ids.
            let wr_id = unsafe { qp.send_wq.outstanding.id_of(index) };
            probe!(
                post_send,
                qp.context.log,
                wr_id,
                sges,
                qp.number(),
                peer,
                flags,
                length,
                opcode.0,
                level,
                class
            );
        }
    }
}
