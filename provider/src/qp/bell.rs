//! How a send queue tells the kernel and the device how far it has come.

use hns_hw::doorbell::Doorbell;
use hns_hw::wqe::{Header, Sink};

use super::compose::{Stamp, Traits};
use crate::health::ResetWatch;
use crate::heap::Ref;
use crate::memory::Indices;
use crate::memory::mmio::{self, Register};
use crate::queue::{Inbox, Wqe};

/// Where a send queue rings, and whether it may. It lies beside the queue's record, so that a post
/// needs no cache line for it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Bell {
    pub reset: ResetWatch,
    /// The context's doorbell, or the QP's direct-WQE window.
    pub register: Register,
}

/// The record and the bell, with the inbox that they heed.
#[derive(Clone, Copy)]
pub struct Ringer<'a> {
    pub record: &'a Ref<Indices<Bell>>,
    pub inbox: &'a Inbox,
}

impl Ringer<'_> {
    /// How many of the requests before `head` have yet to be published.
    #[inline(always)]
    pub fn unpublished(self, head: u16) -> u16 {
        head.wrapping_sub(self.record.head.get())
    }

    /// Publishes the requests up to `head`, of a QP that had not failed when this call last looked.
    /// `lone` is the only new one's WQE, if there is but one. Returns false if news has come
    /// meanwhile, which the caller then has to act on.
    ///
    /// The record follows the doorbell. The kernel may flush the QP at any moment, up to the record,
    /// and the device must get no doorbell for a request that it has already flushed.
    #[inline(always)]
    pub fn ring(self, stamp: &Stamp, head: u16, lone: Option<Wqe<'_>>) -> bool {
        let record = *self.record;
        let Bell { reset, register } = &record.extra;
        if reset.is_stopped() {
            crate::rarely();
            // The flush in software must find the requests' ids in memory.
            mmio::to_device();
        } else if let Some(mut wqe) = lone.filter(|_| stamp.traits.contains(Traits::DIRECT)) {
            let level = { stamp.doorbell }.get(Doorbell::SL) as u8;
            wqe.header(wqe.current_header() | Header::direct(level, head));
            // The WQEs must be in memory before anything points at them.
            mmio::to_device();
            register.push(wqe.bytes());
        } else {
            mmio::to_device();
            register.ring({ stamp.doorbell }.producer(head));
        }
        record.head.set(head);
        !self.inbox.has_news_after_stores()
    }

    /// Publishes the requests up to `head` for a flush to find, and tells the device nothing.
    #[inline(always)]
    pub fn record_only(self, head: u16) {
        // Whoever flushes must find the requests' ids in memory.
        mmio::to_device();
        self.record.head.set(head);
    }
}
