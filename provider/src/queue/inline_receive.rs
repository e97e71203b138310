//! The fast path for a payload that has arrived in its completion.

use std::cell::Cell;

use hns_hw::wqe;

use super::Entries;
use crate::heap::Ref;
use crate::keys::{Keys, Region, WriteTag};
use crate::sync::fence;

/// What a poller needs to deliver to a receive's first buffer.
pub struct InlineReceive {
    /// The SGE list of each posted receive.
    lists: Entries,
    write_tag: WriteTag,
    /// The MR that the last payload went to, which saves a search while the key stays the same.
    region: Cell<Ref<Region>>,
    keys: Ref<Keys>,
}

// SAFETY: only `deliver` reaches the cell, and its callers exclude each other by a lock.
unsafe impl Sync for InlineReceive {}

impl InlineReceive {
    pub fn new(lists: Entries, keys: Ref<Keys>, pd: u32) -> Self {
        Self {
            lists,
            write_tag: WriteTag::of(pd),
            region: Cell::new(Region::none()),
            keys,
        }
    }

    /// Copies `payload` to the first buffer of receive `index`, if it fits and the key allows it.
    ///
    /// # Safety
    ///
    /// The caller holds the lock under which the queue's slots are freed. The device has completed receive
    /// `index`, whose slot is not yet free.
    #[inline(always)]
    pub unsafe fn deliver(&self, index: u32, payload: &[u8]) -> Option<()> {
        // SAFETY: the lists last as long as the queue. The caller is the poller, and has yet to free this one.
        let sge = unsafe { self.lists.get(index) }.first()?;
        (payload.len() as u32 <= sge.field(wqe::Sge::LEN) as u32).then_some(())?;
        let lkey = sge.field(wqe::Sge::LKEY) as u32;
        let mut region = self.region.get();
        if !region.allows(lkey, self.write_tag) {
            region = self.keys.try_map(
                #[inline(always)]
                |keys| keys.region(lkey, self.write_tag),
            )?;
            self.region.set(region);
        }
        let address = sge.field(wqe::Sge::ADDR);
        // SAFETY: `region` allows `lkey`, by the test above or by the search.
        unsafe { region.target(address, payload) }?.copy_short();
        // The poller reads the SGE and then frees its slot, after which the poster overwrites it.
        fence::after_load(address ^ sge.field(wqe::Sge::LEN) ^ u64::from(lkey));
        Some(())
    }
}
