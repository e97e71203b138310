//! How a send queue tells the kernel and the device how far it has come.

use hns_hw::doorbell::Doorbell;
use hns_hw::wqe::{Header, Sink};

use super::compose::{Stamp, Traits};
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

/// The bell, with the inbox that it heeds.
#[derive(Clone, Copy)]
pub struct Ringer<'a> {
    pub bell: &'a Bell,
    pub inbox: &'a Inbox,
}

impl Ringer<'_> {
    /// How many of the requests before `head` have yet to be published.
    #[inline(always)]
    pub fn unpublished(self, head: u16) -> u16 {
        head.wrapping_sub(self.bell.record.get())
    }

    /// Publishes the requests up to `head`. `lone` is the only new one's WQE, if there is but one.
    /// Returns false if there is news, and then the send queue's `ring_with_news` has to follow.
    #[inline(always)]
    pub fn ring(self, stamp: &Stamp, head: u16, lone: Option<Wqe<'_>>) -> bool {
        let Some(mut wqe) = lone.filter(|_| stamp.traits.contains(Traits::DIRECT)) else {
            return self.record_then(head, |register| {
                register.ring({ stamp.doorbell }.producer(head))
            });
        };
        let level = { stamp.doorbell }.get(Doorbell::SL) as u8;
        wqe.header(wqe.current_header() | Header::direct(level, head));
        self.record_then(head, |register| register.push(wqe.bytes()))
    }

    /// The record comes first, so that whoever leaves news from now on flushes these requests too.
    #[inline(always)]
    fn record_then(self, head: u16, tell_device: impl FnOnce(Register)) -> bool {
        // The WQEs must be in memory before anything points at them.
        mmio::to_device();
        self.bell.record.set(head);
        if self.inbox.has_news_after_stores() {
            return false;
        }
        tell_device(self.bell.register);
        true
    }
}
