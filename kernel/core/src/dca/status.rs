//! The status area: two bits for each QP, which the process maps.
//!
//! "Attached" lets a poster skip the system call. The lock bit keeps the driver from taking a ring
//! that is being written. A process that scribbles here can only confuse or pin its own QPs.

use core::sync::atomic::{AtomicU64, Ordering};

use hns_kernel_abi::dca::StatusSlot;

use crate::Result;
use crate::platform::{Platform, SharedMemory};

const SLOTS_PER_BYTE: usize = 4;

pub(super) struct StatusArea<P: Platform> {
    memory: Option<P::Shared>,
    slots: u32,
}

/// A slot's two bits.
struct Bits<'a> {
    attached: &'a AtomicU64,
    lock: &'a AtomicU64,
    mask: u64,
}

impl<P: Platform> StatusArea<P> {
    pub(super) fn new(platform: &P, wanted: Option<u32>, device_qps: u32) -> Result<Self> {
        let Some(wanted) = wanted else {
            return Ok(Self {
                memory: None,
                slots: 0,
            });
        };
        let wanted = if wanted == 0 {
            device_qps
        } else {
            wanted.min(device_qps)
        };
        let bytes = (wanted as usize)
            .div_ceil(SLOTS_PER_BYTE)
            .next_multiple_of(1 << platform.page_shift());
        Ok(Self {
            memory: Some(platform.alloc_shared(bytes)?),
            slots: device_qps.min((bytes * SLOTS_PER_BYTE) as u32),
        })
    }

    pub(super) fn memory(&self) -> Option<&P::Shared> {
        self.memory.as_ref()
    }

    pub(super) fn slots(&self) -> u32 {
        self.slots
    }

    pub(super) fn bytes(&self) -> usize {
        self.memory
            .as_ref()
            .map_or(0, |memory| size_of_val(memory.words()))
    }

    fn bits(&self, slot: Option<u32>) -> Option<Bits<'_>> {
        let (words, slot) = (
            self.memory.as_ref()?.words(),
            StatusSlot::locate(slot?, self.bytes())?,
        );
        Some(Bits {
            attached: words.get(slot.attached_word)?,
            lock: words.get(slot.lock_word)?,
            mask: slot.mask,
        })
    }

    pub(super) fn set_attached(&self, slot: Option<u32>, attached: bool) {
        match self.bits(slot) {
            Some(bits) if attached => bits.attached.fetch_or(bits.mask, Ordering::SeqCst),
            Some(bits) => bits.attached.fetch_and(!bits.mask, Ordering::SeqCst),
            None => return,
        };
    }

    /// Takes the lock bit if it is free. A QP without a slot has none, and attaches before every post.
    pub(super) fn try_lock(&self, slot: Option<u32>) -> bool {
        self.bits(slot)
            .is_none_or(|bits| bits.lock.fetch_or(bits.mask, Ordering::Acquire) & bits.mask == 0)
    }

    pub(super) fn unlock(&self, slot: Option<u32>) {
        if let Some(bits) = self.bits(slot) {
            bits.lock.fetch_and(!bits.mask, Ordering::Release);
        }
    }
}
