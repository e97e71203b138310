//! The shape of a buffer's page tables, worked out before anything is allocated.

use hns_hw::PAGE_SHIFT;

use super::ENTRY_SHIFT;
use crate::error::ensure;
use crate::{Errno, Result};

const MAX_HOPS: u32 = 3;
/// The largest page, of a buffer or of a table, that a context's four bits can name.
const MAX_PAGE_SHIFT: u32 = PAGE_SHIFT + 15;

/// A part of a buffer with a table depth of its own. At zero hops it is contiguous.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Region {
    pub(crate) pages: u32,
    pub(crate) hops: u32,
}

/// How a kind of ring is mapped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) page_shift: u32,
    /// The smallest table page to use.
    pub(crate) table_shift: u32,
    pub(crate) hops: u32,
}

impl Shape {
    /// The geometry of a ring with one region.
    pub(crate) fn of(self, bytes: u64) -> Result<Geometry> {
        let pages =
            u32::try_from(bytes.div_ceil(1 << self.page_shift)).map_err(|_| Errno::EINVAL)?;
        Geometry::new(
            &[Region {
                pages,
                hops: self.hops,
            }],
            self.page_shift,
            self.table_shift,
        )
    }
}

/// Up to three regions, one after the other in the buffer, that share one root table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    /// An absent region has no pages and no hops.
    pub(crate) regions: [Region; 3],
    pub(crate) page_shift: u32,
    pub(crate) table_shift: u32,
}

impl Geometry {
    /// Uses the smallest table page, from `table_shift` up, whose root has room for every region.
    pub(crate) fn new(wanted: &[Region], page_shift: u32, table_shift: u32) -> Result<Self> {
        let mut regions = [Region::default(); 3];
        ensure(
            wanted.len() <= regions.len() && wanted.iter().all(|region| region.hops <= MAX_HOPS),
            Errno::EINVAL,
        )?;
        for (region, wanted) in regions
            .iter_mut()
            .zip(wanted)
            .filter(|(_, wanted)| wanted.pages > 0)
        {
            *region = *wanted;
        }
        let pages = regions
            .iter()
            .try_fold(0_u32, |sum, region| sum.checked_add(region.pages));
        ensure(pages.is_some_and(|pages| pages > 0), Errno::EINVAL)?;
        (table_shift.min(MAX_PAGE_SHIFT)..=MAX_PAGE_SHIFT)
            .map(|table_shift| Self {
                regions,
                page_shift,
                table_shift,
            })
            .find(|geometry| geometry.root_slots() <= geometry.fan_out())
            .ok_or(Errno::EINVAL)
    }

    /// One region, with as few hops as reach all of its pages.
    pub(crate) fn shallowest(pages: u64, page_shift: u32, table_shift: u32) -> Result<Self> {
        let pages = u32::try_from(pages).map_err(|_| Errno::EINVAL)?;
        let index_bits = u64::from(pages).next_power_of_two().ilog2();
        let hops = index_bits.div_ceil(table_shift - ENTRY_SHIFT).min(MAX_HOPS);
        Self::new(&[Region { pages, hops }], page_shift, table_shift)
    }

    /// The entries in a table page.
    pub(crate) fn fan_out(&self) -> usize {
        1 << (self.table_shift - ENTRY_SHIFT)
    }

    pub(crate) fn pages(&self) -> u32 {
        self.regions.iter().map(|region| region.pages).sum()
    }

    pub(crate) fn bytes(&self) -> u64 {
        u64::from(self.pages()) << self.page_shift
    }

    /// Whether there is no table at all, and the whole buffer is contiguous.
    pub(crate) fn is_direct(&self) -> bool {
        self.regions.iter().all(|region| region.hops == 0)
    }

    /// Whether any two pages have to be neighbours.
    pub(crate) fn needs_contiguity(&self) -> bool {
        let spans_pages = |region: &Region| region.hops == 0 && region.pages > 1;
        self.regions.iter().any(spans_pages) || (self.is_direct() && self.pages() > 1)
    }

    /// How many things a region has at `level` below the root: tables, or pages at its last level.
    pub(crate) fn width(&self, region: usize, level: u32) -> usize {
        let Region { pages, hops } = self.regions[region];
        let Some(levels_below) = hops.checked_sub(level) else {
            return 0;
        };
        u64::from(pages).div_ceil(1 << (levels_below * (self.table_shift - ENTRY_SHIFT))) as usize
    }

    /// The first root slot of a region.
    pub(crate) fn root_slot(&self, region: usize) -> usize {
        (0..region).map(|earlier| self.width(earlier, 1)).sum()
    }

    pub(crate) fn root_slots(&self) -> usize {
        self.root_slot(self.regions.len())
    }

    /// The sizes of the buffer's pages and of the tables', as its context states them.
    pub(crate) fn stated_shifts(&self) -> (u32, u32) {
        if !self.is_direct() {
            return (self.page_shift, self.table_shift);
        }
        // The device takes several regions without a table for parts of one large page.
        let shift = match self
            .regions
            .iter()
            .filter(|region| region.pages > 0)
            .count()
        {
            1 => self.page_shift,
            _ => self.bytes().next_power_of_two().ilog2(),
        };
        (shift, shift)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn geometry(regions: &[(u32, u32)]) -> Result<Geometry> {
        let regions: std::vec::Vec<_> = regions
            .iter()
            .map(|&(pages, hops)| Region { pages, hops })
            .collect();
        Geometry::new(&regions, 12, 12)
    }

    #[test]
    fn a_region_starts_in_the_root_where_the_last_one_ended() {
        assert_eq!(geometry(&[(512, 2), (512, 2)]).unwrap().root_slot(1), 1);
        assert_eq!(
            geometry(&[(513, 2), (3, 1), (1, 3)]).unwrap().root_slot(2),
            5
        );
    }

    #[test]
    fn a_contiguous_region_takes_no_root_slot() {
        assert_eq!(geometry(&[(1, 2), (1, 0), (1, 2)]).unwrap().root_slot(2), 1);
    }

    #[test]
    fn the_table_page_grows_until_the_root_holds_every_region() {
        assert_eq!(geometry(&[(512, 1)]).unwrap().table_shift, 12);
        assert_eq!(geometry(&[(513, 1)]).unwrap().table_shift, 13);
        assert_eq!(geometry(&[(512, 1), (1, 2)]).unwrap().table_shift, 13);
        assert_eq!(geometry(&[(u32::MAX, 1)]), Err(Errno::EINVAL));
    }

    #[test]
    fn a_span_of_four_billion_pages_does_not_wrap() {
        let geometry = Geometry::new(
            &[Region {
                pages: 70_000,
                hops: 3,
            }],
            12,
            19,
        )
        .unwrap();
        assert_eq!(
            [1, 2, 3].map(|level| geometry.width(0, level)),
            [1, 2, 70_000]
        );
    }

    #[test]
    fn refuses_no_pages_too_many_regions_and_too_many_hops() {
        for regions in [
            &[][..],
            &[(0, 1)],
            &[(1, 1); 4],
            &[(1, 4)],
            &[(u32::MAX, 3), (1, 3)],
        ] {
            assert_eq!(geometry(regions), Err(Errno::EINVAL), "{regions:?}");
        }
    }

    #[test]
    fn a_hop_is_added_exactly_when_the_last_runs_out() {
        let hops = |pages| Geometry::shallowest(pages, 12, 14).unwrap().regions[0].hops;
        assert_eq!(
            [1, 2, 2048, 2049, 1 << 22, (1 << 22) + 1].map(hops),
            [0, 1, 1, 2, 2, 3]
        );
        assert_eq!(Geometry::shallowest(1 << 32, 12, 14), Err(Errno::EINVAL));
    }

    #[test]
    fn several_regions_without_tables_are_stated_as_one_large_page() {
        assert_eq!(
            geometry(&[(2, 0), (0, 1), (3, 0)]).unwrap().stated_shifts(),
            (15, 15)
        );
        assert_eq!(geometry(&[(4, 0)]).unwrap().stated_shifts(), (12, 12));
    }
}
