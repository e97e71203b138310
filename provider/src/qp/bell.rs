//! How a send queue tells the kernel and the device how far it has come.

use hns_hw::doorbell::Doorbell;
use hns_hw::wqe::{Header, Sink};

use super::compose::{Stamp, Traits};
use crate::health::ResetWatch;
use crate::heap::Ref;
use crate::memory::Head;
use crate::memory::mmio::{self, Register};
use crate::queue::{Inbox, Wqe};

#[repr(C)]
pub struct Bell {
    /// The context's doorbell, or the QP's direct-WQE window.
    pub register: Register,
    pub record: Ref<Head>,
}

/// The bell, with the inbox and the reset page that it heeds.
#[derive(Clone, Copy)]
pub struct Ringer<'a> {
    pub bell: &'a Bell,
    pub inbox: &'a Inbox,
    pub reset: &'a ResetWatch,
}

impl Ringer<'_> {
    /// How many of the requests before `head` have yet to be published.
    #[inline(always)]
    pub fn unpublished(self, head: u16) -> u16 {
        head.wrapping_sub(self.bell.record.get())
    }

    /// Publishes the requests up to `head`, of a QP that had not failed when this call last looked.
    /// `lone` is the only new one's WQE, if there is but one. Returns false if news has come
    /// meanwhile, which the caller then has to act on.
    ///
    /// The record follows the doorbell. The kernel may flush the QP at any moment, up to the record,
    /// and the device must get no doorbell for a request that it has already flushed.
    #[inline(always)]
    pub fn ring(self, stamp: &Stamp, head: u16, lone: Option<Wqe<'_>>) -> bool {
        let register = self.bell.register;
        if self.reset.is_stopped() {
            crate::rarely();
            self.record_only(head);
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
        self.bell.record.set(head);
        !self.inbox.has_news_after_stores()
    }

    /// Publishes the requests up to `head` for a flush to find, and tells the device nothing.
    #[inline(always)]
    pub fn record_only(self, head: u16) {
        // Whoever flushes must find the requests' ids in memory.
        mmio::to_device();
        self.bell.record.set(head);
    }
}
