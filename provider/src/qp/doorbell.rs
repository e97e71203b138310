//! How a send queue tells the kernel and the device how far it has come.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hns_hw::doorbell::Doorbell;
use hns_hw::wqe::{Header, Sink};

use super::wqe_writer::{SqFlags, WqeTemplate};
use crate::device_state::ResetWatch;
use crate::heap::Ref;
use crate::memory::Indices;
use crate::memory::mmio::{self, Register};
use crate::queue::{SharedFlags, Wqe};

/// A send queue's doorbell, and the reset page that says whether it may be rung. They lie beside the queue's
/// record, so that a post needs no further cache line for them.
#[repr(C)]
pub struct SqDoorbell {
    reset: ResetWatch,
    /// The context's doorbell, or the QP's direct-WQE page.
    register: Register,
    /// What is stored there, less the head. Only the poster uses it.
    value: AtomicU64,
}

impl SqDoorbell {
    pub fn new(reset: ResetWatch, register: Register) -> Self {
        let value = AtomicU64::new(0);
        Self {
            reset,
            register,
            value,
        }
    }

    #[inline(always)]
    pub fn set_value(&self, value: Doorbell) {
        self.value.store(value.0[0], Relaxed);
    }

    #[inline(always)]
    fn value(&self) -> Doorbell {
        Doorbell([self.value.load(Relaxed)])
    }
}

/// Rings the doorbell, stores the record, and then checks for a state change.
#[derive(Clone, Copy)]
pub struct Publisher<'a> {
    pub record: &'a Ref<Indices<SqDoorbell>>,
    pub shared: &'a SharedFlags,
}

impl Publisher<'_> {
    /// How many of the requests before `head` have yet to be published.
    #[inline(always)]
    pub fn unpublished(self, head: u16) -> u16 {
        head.wrapping_sub(self.record.head.get())
    }

    #[inline(always)]
    pub fn service_level(self) -> u8 {
        self.record.extra.value().get(Doorbell::SL) as u8
    }

    /// Publishes the requests up to `head`, on a QP that had not failed when the caller last checked. If only
    /// one is new, `single` may be its WQE. Returns false if `state_changed` has been set meanwhile: the
    /// caller must then sync the state, and flush if need be.
    ///
    /// The record follows the doorbell. The kernel may flush the QP at any moment, up to the record,
    /// and the device must get no doorbell for a request that it has already flushed.
    #[inline(always)]
    pub fn ring_doorbell(self, template: &WqeTemplate, head: u16, single: Option<Wqe<'_>>) -> bool {
        let record = *self.record;
        let doorbell = &record.extra;
        if doorbell.reset.is_stopped() {
            crate::rarely();
            // The poster stores the ids and then the record. A poller that flushes in software reads the
            // record and then the ids, and without the barrier could report an earlier lap's `wr_id`.
            mmio::to_device();
        } else if let Some(mut wqe) = single.filter(|_| template.flags.contains(SqFlags::DIRECT)) {
            let level = doorbell.value().get(Doorbell::SL) as u8;
            wqe.header(wqe.current_header() | Header::direct(level, head));
            // The CPU writes the ring and then the direct-WQE page. The device may then read the ring's
            // copy or the extended SGEs, and without the barrier could find the last lap's.
            mmio::to_device();
            doorbell.register.push(wqe.bytes());
        } else {
            // The CPU writes the WQEs and then the doorbell. The device fetches them when it is rung, and
            // without the barrier could find the last lap's.
            mmio::to_device();
            doorbell.register.ring(doorbell.value().producer(head));
        }
        record.head.set(head);
        !self.shared.state_changed_after_stores()
    }

    /// Publishes the requests up to `head` for a flush to find, and tells the device nothing.
    #[inline(always)]
    pub fn record_only(self, head: u16) {
        // The poster stores the ids and then the record, and a flush reads them in the opposite order.
        // Without the barrier it could report an earlier lap's `wr_id`.
        mmio::to_device();
        self.record.head.set(head);
    }
}
