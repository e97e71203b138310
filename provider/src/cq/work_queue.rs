//! All that a CQ knows of a QP: its send queue and its receive queue.

use std::sync::OnceLock;

use hns_hw::cqe::CqeStatus;

use super::qp_table::Link;
use crate::heap::Ref;
use crate::queue::{InlineReceive, Outstanding, SrqRing};
use crate::sync::CacheAligned;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Send,
    Receive,
}

/// The QP that a [`WorkQueue`] is part of. The poller calls it with the CQ's lock held.
pub trait WorkQueueOwner: Sync {
    /// Acts on a completion with an error, which may say that the QP has stopped.
    fn handle_error(&self, side: Side, wr_id: u64, status: CqeStatus, detail: u8);

    /// Completes the oldest outstanding request of one side, in place of a device that is gone.
    /// Returns its id.
    ///
    /// # Safety
    ///
    /// The caller holds the lock of that side's CQ.
    unsafe fn flush_oldest(&self, side: Side) -> Option<u64>;

    /// Delivers the payload of the oldest receive: `in_completion`, or else the `length` bytes that
    /// the device wrote over the WQE.
    ///
    /// # Safety
    ///
    /// The device has completed that receive, and its slot has not been freed.
    unsafe fn deliver(&self, in_completion: Option<&[u8]>, length: usize) -> CqeStatus;
}

#[repr(C)]
pub struct WorkQueue {
    /// First, so that the QP table can cast a pointer to the link into one to the queue.
    pub(super) link: Link,
    pub outstanding: Outstanding,
    /// Present if payloads may arrive in this queue's completions.
    pub(super) inline_recv: Option<Box<CacheAligned<InlineReceive>>>,
    pub(super) side: Side,
    pub(super) datagram: bool,
    /// Whether it is the receive queue of a UD QP, or of one with an SRQ, so that no completion is plain.
    pub(super) is_srq_or_ud: bool,
    /// Where the QP's receives come from, if it has no queue of its own.
    pub(super) srq: Option<Ref<SrqRing>>,
    owner: OnceLock<Ref<dyn WorkQueueOwner>>,
}

impl WorkQueue {
    pub fn new(
        side: Side,
        datagram: bool,
        srq: Option<Ref<SrqRing>>,
        inline_recv: Option<Box<CacheAligned<InlineReceive>>>,
    ) -> Self {
        let datagram = datagram && side == Side::Receive;
        Self {
            link: Link::default(),
            outstanding: Outstanding::default(),
            inline_recv,
            side,
            datagram,
            is_srq_or_ud: datagram || srq.is_some(),
            srq,
            owner: OnceLock::new(),
        }
    }

    /// # Safety
    ///
    /// No other thread knows the queue yet.
    pub(super) unsafe fn init(&self, number: u32, owner: Ref<dyn WorkQueueOwner>) {
        self.owner.get_or_init(|| owner);
        // SAFETY: no other thread knows the queue yet, so none knows its link.
        unsafe { self.link.set_key(number) };
    }

    pub(super) fn is_added(&self) -> bool {
        self.owner.get().is_some()
    }

    pub(super) fn number(&self) -> u32 {
        self.link.number()
    }

    #[inline(always)]
    pub(super) fn owner(&self) -> Option<&dyn WorkQueueOwner> {
        self.owner.get().map(|owner| &**owner)
    }
}
