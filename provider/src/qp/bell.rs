//! How a send queue tells the kernel and the device how far it has come.

use hns_hw::doorbell::Doorbell;
use hns_hw::wqe::{Header, Sink};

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

impl Bell {
    /// How many of the requests before `head` have yet to be recorded.
    #[inline(always)]
    pub fn unpublished(&self, head: u16) -> u16 {
        head.wrapping_sub(self.record.get())
    }

    /// Records `head`, and then tells the device unless there is news. Returns whether it has.
    /// `direct` is the last request's WQE, if that is to go in place of the doorbell.
    ///
    /// The record comes first, so that whoever leaves news from now on flushes these requests too.
    #[inline(always)]
    pub fn ring_unless_news(
        &self,
        inbox: &Inbox,
        doorbell: impl Fn() -> Doorbell,
        head: u16,
        direct: Option<Wqe<'_>>,
    ) -> bool {
        if let Some(mut wqe) = direct {
            let level = doorbell().get(Doorbell::SL) as u8;
            wqe.header(wqe.current_header() | Header::direct(level, head));
        }
        // The WQEs must be in memory before anything points at them.
        mmio::to_device();
        self.record.set(head);
        if inbox.has_news_after_stores() {
            return false;
        }
        match direct {
            Some(wqe) => self.register.push(wqe.bytes()),
            None => self.register.ring(doorbell().producer(head)),
        }
        true
    }
}
