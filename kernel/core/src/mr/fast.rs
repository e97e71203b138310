//! Fast registration: a region whose pages a work request supplies.

use hns_hw::caps::Feature;
use hns_hw::context::{Mpt, MptState};
use hns_hw::{PAGE_SHIFT, PAGE_SIZE};

use super::{Backing, Mr};
use crate::constants::MAX_FAST_PAGES;
use crate::error::ensure;
use crate::memory::{Block, ENTRY_SHIFT, Mtr, page_size_field, store};
use crate::platform::{DmaMemory, DmaRun, Platform};
use crate::verbs::PageList;
use crate::{Device, Errno, Pd, Result};

const OFFSET_ALIGNMENT: u32 = 128;
const PAGE_SHIFTS: core::ops::RangeInclusive<u32> = PAGE_SHIFT..=27;

pub(super) struct FastList<P: Platform> {
    table: Block<P>,
    capacity: u32,
    mapped: PageList,
}

impl<P: Platform> FastList<P> {
    /// Takes entries for as long as they form one range of pages, and there is room.
    fn map(
        &mut self,
        entries: impl Iterator<Item = DmaRun>,
        offset: &mut u32,
        page_size: u32,
    ) -> Result<usize> {
        let page_shift = page_size.trailing_zeros();
        ensure(
            page_size.is_power_of_two() && PAGE_SHIFTS.contains(&page_shift),
            Errno::EINVAL,
        )?;
        ensure(*offset % OFFSET_ALIGNMENT == 0, Errno::EINVAL)?;
        let page_size = u64::from(page_size);
        self.mapped = PageList {
            table: self.table.addr(),
            page_shift,
            ..PageList::default()
        };
        let list = &mut self.mapped;

        let (mut taken, mut previous_end) = (0, None);
        for entry in entries {
            let end = entry.addr.0.checked_add(entry.len).ok_or(Errno::EINVAL)?;
            let start = entry.addr.0.saturating_add((*offset).into());
            ensure(start <= end, Errno::EINVAL)?;
            let mut page = start - start % page_size;
            match previous_end {
                None => list.iova = start,
                Some(previous) if previous % page_size == 0 && page == start => {}
                // It goes on in the page where the last one ended.
                Some(previous) if previous == start => page = page.saturating_add(page_size),
                Some(_) => break,
            }
            while page < end && list.pages < self.capacity {
                store(&self.table, (list.pages as usize) << ENTRY_SHIFT, &[page]);
                list.pages += 1;
                page = page.saturating_add(page_size);
            }
            let reached = page.clamp(start, end);
            list.length += reached - start;
            if reached < end {
                *offset = (reached - entry.addr.0) as u32;
                return Ok(taken);
            }
            (taken, previous_end, *offset) = (taken + 1, Some(end), 0);
        }
        ensure(taken > 0, Errno::EINVAL).map(|()| taken)
    }
}

impl<P: Platform> Device<P> {
    /// Makes a region for fast registrations of up to `max_pages`. Sleeps.
    #[doc(alias = "hns_roce_alloc_mr")]
    pub fn alloc_mr(&self, pd: &Pd<P>, max_pages: u32) -> Result<Mr<P>> {
        let (core, platform) = (&self.core, self.platform());
        core.caps.need(Feature::FRMR)?;
        core.require(
            (1..=MAX_FAST_PAGES).contains(&max_pages),
            "a fast registration has 1 to 512 pages",
        )?;
        let list = FastList {
            table: core.arena.take(platform, PAGE_SIZE)?,
            capacity: max_pages,
            mapped: PageList::default(),
        };
        let entry = Mpt::ZERO
            .with(Mpt::ST, MptState::FREE.bits())
            .with(Mpt::FRE, 1)
            .with(Mpt::BPD, 1)
            .with(Mpt::RA_EN, 1)
            .with(Mpt::R_INV_EN, 1)
            .with(Mpt::PBL_HOP_NUM, 1)
            .with(Mpt::PBL_BA, list.table.addr().0)
            .with(
                Mpt::PBL_BA_PG_SZ,
                page_size_field(Mtr::mr_table_shift(platform)),
            )
            .with(Mpt::PBL_BUF_PG_SZ, page_size_field(platform.page_shift()))
            .with(Mpt::PBL_SIZE, max_pages.into());
        Mr::install(core, pd, entry, Backing::Fast(list))
    }
}

impl<P: Platform> Mr<P> {
    /// Prepares a fast registration of a scatter list, from `offset` bytes into its first entry.
    ///
    /// Returns how many entries it took whole, and leaves in `offset` how much it took of the next.
    /// The count is 0 if even the first does not fit: SRP goes on from there in another region. Never sleeps.
    #[doc(alias = "hns_roce_map_mr_sg")]
    pub fn map_sg(
        &mut self,
        entries: impl Iterator<Item = DmaRun>,
        offset: &mut u32,
        page_size: u32,
    ) -> Result<usize> {
        match &mut self.entry.parts_mut()?.backing {
            Backing::Fast(list) => list.map(entries, offset, page_size),
            _ => Err(Errno::EINVAL),
        }
    }

    /// What [`Self::map_sg`] last prepared. It is empty for any other kind of region.
    pub fn page_list(&self) -> PageList {
        match self.entry.parts().map(|parts| &parts.backing) {
            Some(Backing::Fast(list)) => list.mapped,
            _ => PageList::default(),
        }
    }
}
