//! The shape of an MTR's page tables, worked out before anything is allocated.

use hns_hw::PAGE_SHIFT;

use super::ENTRY_SHIFT;
use crate::error::ensure;
use crate::{Errno, Result};

const MAX_HOPS: u32 = 3;
/// The largest page, of data or of a table, that a context's four bits can name.
const MAX_PAGE_SHIFT: u32 = PAGE_SHIFT + 15;

/// A part of an MTR with a table depth of its own. At zero hops it is contiguous.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "hns_roce_buf_region")]
pub(crate) struct Section {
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
    /// The geometry of a ring with one section.
    pub(crate) fn of(self, bytes: u64) -> Result<Geometry> {
        let pages =
            u32::try_from(bytes.div_ceil(1 << self.page_shift)).map_err(|_| Errno::EINVAL)?;
        Geometry::new(
            &[Section {
                pages,
                hops: self.hops,
            }],
            self.page_shift,
            self.table_shift,
        )
    }
}

/// Up to three sections, one after the other in the MTR, that share one root table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("hns_roce_buf_attr", "hns_roce_hem_cfg"))]
pub(crate) struct Geometry {
    /// An absent section has no pages and no hops.
    pub(crate) sections: [Section; 3],
    pub(crate) page_shift: u32,
    pub(crate) table_shift: u32,
}

impl Geometry {
    /// Uses the smallest table page, from `table_shift` up, whose root has room for every section.
    pub(crate) fn new(wanted: &[Section], page_shift: u32, table_shift: u32) -> Result<Self> {
        let mut sections = [Section::default(); 3];
        ensure(
            wanted.len() <= sections.len() && wanted.iter().all(|section| section.hops <= MAX_HOPS),
            Errno::EINVAL,
        )?;
        for (section, wanted) in sections
            .iter_mut()
            .zip(wanted)
            .filter(|(_, wanted)| wanted.pages > 0)
        {
            *section = *wanted;
        }
        let pages = sections
            .iter()
            .try_fold(0_u32, |sum, section| sum.checked_add(section.pages));
        ensure(pages.is_some_and(|pages| pages > 0), Errno::EINVAL)?;
        (table_shift.min(MAX_PAGE_SHIFT)..=MAX_PAGE_SHIFT)
            .map(|table_shift| Self {
                sections,
                page_shift,
                table_shift,
            })
            .find(|geometry| geometry.root_slots() <= geometry.fan_out())
            .ok_or(Errno::EINVAL)
    }

    /// One section, with as few hops as reach all of its pages.
    pub(crate) fn shallowest(pages: u64, page_shift: u32, table_shift: u32) -> Result<Self> {
        let pages = u32::try_from(pages).map_err(|_| Errno::EINVAL)?;
        let index_bits = u64::from(pages).next_power_of_two().ilog2();
        let hops = index_bits.div_ceil(table_shift - ENTRY_SHIFT).min(MAX_HOPS);
        Self::new(&[Section { pages, hops }], page_shift, table_shift)
    }

    /// The entries in a table page.
    pub(crate) fn fan_out(&self) -> usize {
        1 << (self.table_shift - ENTRY_SHIFT)
    }

    pub(crate) fn pages(&self) -> u32 {
        self.sections.iter().map(|section| section.pages).sum()
    }

    pub(crate) fn bytes(&self) -> u64 {
        u64::from(self.pages()) << self.page_shift
    }

    /// Whether there is no table at all, and the whole MTR is contiguous.
    pub(crate) fn is_direct(&self) -> bool {
        self.sections.iter().all(|section| section.hops == 0)
    }

    /// Whether any two pages have to be neighbours.
    pub(crate) fn needs_contiguity(&self) -> bool {
        let spans_pages = |section: &Section| section.hops == 0 && section.pages > 1;
        self.sections.iter().any(spans_pages) || (self.is_direct() && self.pages() > 1)
    }

    /// How many things a section has at `level` below the root: tables, or pages at its last level.
    pub(crate) fn width(&self, section: usize, level: u32) -> usize {
        let Section { pages, hops } = self.sections[section];
        let Some(levels_below) = hops.checked_sub(level) else {
            return 0;
        };
        u64::from(pages).div_ceil(1 << (levels_below * (self.table_shift - ENTRY_SHIFT))) as usize
    }

    /// The first root slot of a section.
    pub(crate) fn root_slot(&self, section: usize) -> usize {
        (0..section).map(|earlier| self.width(earlier, 1)).sum()
    }

    pub(crate) fn root_slots(&self) -> usize {
        self.root_slot(self.sections.len())
    }

    /// The sizes of the MTR's pages and of the tables', as its context states them.
    pub(crate) fn stated_shifts(&self) -> (u32, u32) {
        if !self.is_direct() {
            return (self.page_shift, self.table_shift);
        }
        // The device takes several sections without a table for parts of one large page.
        let shift = match self
            .sections
            .iter()
            .filter(|section| section.pages > 0)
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

    fn geometry(sections: &[(u32, u32)]) -> Result<Geometry> {
        let sections: std::vec::Vec<_> = sections
            .iter()
            .map(|&(pages, hops)| Section { pages, hops })
            .collect();
        Geometry::new(&sections, 12, 12)
    }

    #[test]
    fn a_section_starts_in_the_root_where_the_last_one_ended() {
        assert_eq!(geometry(&[(512, 2), (512, 2)]).unwrap().root_slot(1), 1);
        assert_eq!(
            geometry(&[(513, 2), (3, 1), (1, 3)]).unwrap().root_slot(2),
            5
        );
    }

    #[test]
    fn a_contiguous_section_takes_no_root_slot() {
        assert_eq!(geometry(&[(1, 2), (1, 0), (1, 2)]).unwrap().root_slot(2), 1);
    }

    #[test]
    fn the_table_page_grows_until_the_root_holds_every_section() {
        assert_eq!(geometry(&[(512, 1)]).unwrap().table_shift, 12);
        assert_eq!(geometry(&[(513, 1)]).unwrap().table_shift, 13);
        assert_eq!(geometry(&[(512, 1), (1, 2)]).unwrap().table_shift, 13);
        assert_eq!(geometry(&[(u32::MAX, 1)]), Err(Errno::EINVAL));
    }

    #[test]
    fn a_span_of_four_billion_pages_does_not_wrap() {
        let geometry = Geometry::new(
            &[Section {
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
    fn refuses_no_pages_too_many_sections_and_too_many_hops() {
        for sections in [
            &[][..],
            &[(0, 1)],
            &[(1, 1); 4],
            &[(1, 4)],
            &[(u32::MAX, 3), (1, 3)],
        ] {
            assert_eq!(geometry(sections), Err(Errno::EINVAL), "{sections:?}");
        }
    }

    #[test]
    fn a_hop_is_added_exactly_when_the_last_runs_out() {
        let hops = |pages| Geometry::shallowest(pages, 12, 14).unwrap().sections[0].hops;
        assert_eq!(
            [1, 2, 2048, 2049, 1 << 22, (1 << 22) + 1].map(hops),
            [0, 1, 1, 2, 2, 3]
        );
        assert_eq!(Geometry::shallowest(1 << 32, 12, 14), Err(Errno::EINVAL));
    }

    #[test]
    fn several_sections_without_tables_are_stated_as_one_large_page() {
        assert_eq!(
            geometry(&[(2, 0), (0, 1), (3, 0)]).unwrap().stated_shifts(),
            (15, 15)
        );
        assert_eq!(geometry(&[(4, 0)]).unwrap().stated_shifts(), (12, 12));
    }
}
