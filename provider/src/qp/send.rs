//! The send queue: its window, its doorbell and its limits.

use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_hw::wqe::{Header, RC_WQE_INLINE_BYTES, SEND_WQE_BYTES, Sink};

use super::batch::Batch;
use super::compose::{Composed, Refusal};
use super::geometry::Geometry;
use super::{QueuePair, SEND_RECORD};
use crate::abi::{qp_state, qp_type};
use crate::memory::mmio::{self, Register};
use crate::memory::{Place, Slot, WorkQueue};
use crate::sync::Guarded;

pub const WQE_SHIFT: u32 = SEND_WQE_BYTES.ilog2();

#[repr(C, align(64))]
pub struct SendQueue {
    pub queue: WorkQueue,
    register: Register,
    /// The doorbell, less its service level and its head.
    tag: Doorbell,
    /// The doorbell, less its head.
    doorbell: Guarded<Doorbell>,
    /// The QP's type.
    pub kind: u32,
    /// What every header in the window has: the lap's owner bit and, under DCA, the QP's number.
    pub header: Guarded<Header>,
    /// The same for a request that must not run yet.
    pub draft_header: Guarded<Header>,
    pub next_extended: Guarded<u32>,
    pub extended_mask: u32,
    pub extended_offset: u32,
    pub inline_limit: Guarded<u32>,
    /// The limit for inline data within an RC WQE.
    pub short_inline_limit: Guarded<u32>,
    pub qkey: Guarded<u32>,
    /// Whether a lone WQE is written to `register` whole.
    direct: bool,
    /// Whether the device may run a WQE as soon as its owner bit is valid, doorbell or not.
    pub by_owner: bool,
    /// Whether the kernel picks the service level.
    pub by_dscp: Guarded<bool>,
    pub batch: Batch,
}

impl SendQueue {
    pub fn new(geometry: &Geometry, kind: u32, locked: bool, register: Register) -> Self {
        Self {
            queue: WorkQueue::new(geometry.send_depth, locked),
            register,
            tag: Doorbell::ZERO,
            doorbell: Guarded::new(Doorbell::ZERO),
            kind,
            header: Guarded::new(Header::NONE),
            draft_header: Guarded::new(Header::NONE),
            next_extended: Guarded::new(0),
            extended_mask: geometry.extended_sges.saturating_sub(1),
            extended_offset: geometry.extended_offset() as u32,
            inline_limit: Guarded::new(0),
            short_inline_limit: Guarded::new(0),
            qkey: Guarded::new(0),
            direct: false,
            by_owner: false,
            by_dscp: Guarded::new(false),
            batch: Batch::new(),
        }
    }
}

impl QueuePair {
    pub(super) fn adopt_send_queue(&mut self, by_owner: bool) {
        if let Some(window) = &self.direct_window {
            (self.sq.register, self.sq.direct) = (Register::within(window, 0), true);
        }
        self.sq.by_owner = by_owner;
        self.sq.tag = Doorbell::new(DoorbellKind::SQ, self.number());
        self.set_service_level(0);
        self.limit_inline(u32::MAX);
    }

    pub(super) fn limit_inline(&self, mtu: u32) {
        let limit = self.granted.max_inline_data.min(mtu);
        self.sq.inline_limit.set(limit);
        self.sq
            .short_inline_limit
            .set(limit.min(RC_WQE_INLINE_BYTES as u32));
    }

    #[inline(always)]
    pub(super) fn set_service_level(&self, level: u8) {
        self.sq.doorbell.set(self.sq.tag.service_level(level));
    }

    pub(super) fn rewind_send_queue(&self) {
        let sq = &self.sq;
        if sq.by_owner {
            // The first lap's owner bits would be valid again.
            for index in 0..sq.queue.depth().min(sq.queue.head.get()) {
                self.send_slot(index).header(Header::NONE);
            }
        }
        sq.queue.rewind();
        sq.next_extended.set(0);
        self.limit_inline(u32::MAX);
    }

    /// The slot of request `index`, in a ring that is not borrowed.
    #[inline(always)]
    pub(super) fn send_slot(&self, index: u64) -> Slot {
        self.ring
            .contiguous_slot(((index as u32 & self.sq.queue.ids.mask()) as usize) << WQE_SHIFT)
    }

    /// Frees the slot that a completion names, and gives its id.
    #[inline(always)]
    pub fn complete_send(&self, index: u32) -> u64 {
        self.sq.queue.complete_through(index)
    }

    pub(super) fn may_send(&self) -> Composed {
        match self.state() {
            _ if self.sq.kind == qp_type::XRC_RECV => Err(Refusal::NoQueue),
            qp_state::RESET | qp_state::INIT | qp_state::RTR => Err(Refusal::State),
            _ => Ok(()),
        }
    }

    /// The head's place, through a new window. A failed QP's closes again at once, so that every
    /// post to it comes by here and ends in a flush.
    #[inline(always)]
    pub(super) fn reopen_send_queue(&self) -> Composed<Place> {
        let sq = &self.sq;
        self.may_send()?;
        self.provide_ring(&sq.queue).map_err(Refusal::NoRing)?;
        let place = sq
            .queue
            .open(&self.ring, 0, WQE_SHIFT)
            .ok_or(Refusal::Full)?;
        let name = if self.borrower.is_some() {
            Header::dca(self.number())
        } else {
            Header::NONE
        };
        let header = Header::owner(sq.queue.head.get(), sq.queue.depth()) | name;
        sq.header.set(header);
        sq.draft_header.set(if sq.by_owner {
            header ^ Header::OWNER
        } else {
            header
        });
        if self.has_failed() {
            sq.queue.close();
        }
        Ok(place)
    }

    /// Tells the device of the requests up to `head`. If `lone`, only the last is new.
    #[inline(always)]
    pub(super) fn ring_send_doorbell(&self, head: u64, lone: impl FnOnce() -> bool) {
        let sq = &self.sq;
        if sq.direct && lone() {
            let (mut wqe, level) = (
                self.send_slot(head - 1),
                sq.doorbell.get().get(Doorbell::SL),
            );
            wqe.header(wqe.current_header() | Header::direct(level as u8, head as u16));
            self.record_send_head(head);
            sq.register.push(wqe);
        } else {
            self.record_send_head(head);
            sq.register.ring(sq.doorbell.get().producer(head as u16));
        }
    }

    /// The record comes before the doorbell, so that a flush covers all that the device knows of.
    #[inline(always)]
    fn record_send_head(&self, head: u64) {
        // The WQEs must be in memory before anything points at them.
        mmio::to_device();
        self.record.set_head::<SEND_RECORD>(head);
    }

    /// Publishes the requests from `first` on, whatever the QP's state, and releases the lock.
    #[inline(always)]
    pub(super) fn finish_sending(&self, first: u64) {
        let head = self.sq.queue.head.get();
        if head != first && self.has_failed() {
            self.record_send_head(head);
            self.flush();
        } else if head != first {
            self.ring_send_doorbell(head, || first + 1 == head);
        }
        self.sq.queue.lock.release();
    }
}
