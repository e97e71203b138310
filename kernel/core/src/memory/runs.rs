//! From pinned runs to the device's pages, as streams: no list of pages is ever built.

use crate::platform::{DmaAddr, DmaRun};

/// The `len` bytes from `skip` bytes into `runs` on, with neighbouring runs merged.
pub(crate) fn clip(
    runs: impl Iterator<Item = DmaRun>,
    mut skip: u64,
    mut len: u64,
) -> impl Iterator<Item = DmaRun> {
    let mut clipped = runs
        .filter_map(move |run| {
            let skipped = skip.min(run.len);
            let kept = len.min(run.len - skipped);
            skip -= skipped;
            len -= kept;
            (kept > 0).then_some(DmaRun {
                addr: run.addr.offset(skipped),
                len: kept,
            })
        })
        .peekable();
    core::iter::from_fn(move || {
        let mut run = clipped.next()?;
        while let Some(next) = clipped.next_if(|next| next.addr == run.addr.offset(run.len)) {
            run.len += next.len;
        }
        Some(run)
    })
}

/// The aligned pages of `1 << shift` bytes that each run touches.
pub(crate) fn blocks(
    runs: impl Iterator<Item = DmaRun>,
    shift: u32,
) -> impl Iterator<Item = DmaAddr> {
    runs.flat_map(move |run| {
        let (first, last) = (run.addr.0 >> shift, run.addr.offset(run.len - 1).0 >> shift);
        (first..last + 1).map(move |block| DmaAddr(block << shift))
    })
}

/// The best of `sizes`, one bit each, for the `len` bytes that [`clip`] left, known by `iova`.
///
/// A page size fits if each byte has the same offset in its page on both sides, and runs meet only at
/// page boundaries. The largest wins, up to the first that holds the whole range in one page.
pub(crate) fn best_page_shift(
    runs: impl Iterator<Item = DmaRun>,
    iova: u64,
    len: u64,
    sizes: u64,
) -> Option<u32> {
    let varying = iova ^ iova.wrapping_add(len - 1);
    let covering = u64::MAX
        .checked_shl(u64::BITS - varying.leading_zeros())
        .unwrap_or(0);
    // Each bit that is set here rules out every larger size.
    let mut limits = sizes & covering;
    let mut at = iova;
    for (index, run) in runs.enumerate() {
        limits |= (run.addr.0 ^ at) | if index > 0 { at } else { 0 };
        at = at.wrapping_add(run.len);
    }
    (sizes & (limits ^ limits.wrapping_sub(1))).checked_ilog2()
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;
    use crate::testing::Random;

    const SIZES: u64 = 0xfff_f000;

    fn runs(list: &[(u64, u64)]) -> impl Iterator<Item = DmaRun> + Clone {
        list.iter().map(|&(addr, len)| DmaRun {
            addr: DmaAddr(addr),
            len,
        })
    }

    #[test]
    fn clipping_cuts_both_ends_and_merges_neighbours() {
        let pinned = runs(&[
            (0x1000, 0x1000),
            (0x8000, 0x1000),
            (0x9000, 0x1000),
            (0x3000, 0x1000),
        ]);
        assert!(clip(pinned, 0x1010, 0x2000).eq(runs(&[(0x8010, 0x1ff0), (0x3000, 0x10)])));
    }

    #[test]
    fn huge_pages_are_used_only_where_both_sides_line_up() {
        let huge = runs(&[(0x20_0000, 0x20_0000), (0x80_0000, 0x20_0000)]);
        assert_eq!(
            best_page_shift(huge.clone(), 0x40_0000, 0x40_0000, SIZES),
            Some(21)
        );
        assert_eq!(
            best_page_shift(huge.clone(), 0x40_4000, 0x40_0000, SIZES),
            Some(14)
        );
        assert_eq!(best_page_shift(huge, 0x40_0010, 0x40_0000, SIZES), None);
    }

    #[test]
    fn a_small_range_gets_the_smallest_page_that_holds_it() {
        assert_eq!(
            best_page_shift(runs(&[(0x10_0000, 100)]), 0x10_0000, 100, SIZES),
            Some(12)
        );
        assert_eq!(
            best_page_shift(runs(&[(0x10_0000, 0x3000)]), 0x10_0000, 0x3000, SIZES),
            Some(14)
        );
    }

    #[test]
    fn every_byte_is_found_through_the_chosen_pages() {
        let mut random = Random::new(7);
        for _ in 0..2000 {
            let unit = 1 << (12 + random.below(8));
            let pinned: Vec<_> = (0..1 + random.below(5))
                .map(|_| (random.below(64) * unit, (1 + random.below(3)) * unit))
                .collect();
            let total: u64 = pinned.iter().map(|run| run.1).sum();
            let skip = random.below(total);
            let len = 1 + random.below(total - skip);
            let iova = (random.below(1024) << (12 + random.below(8))) + skip;

            let shift = best_page_shift(clip(runs(&pinned), skip, len), iova, len, SIZES).unwrap();
            let pages: Vec<_> = blocks(clip(runs(&pinned), skip, len), shift).collect();
            assert_eq!(
                pages.len() as u64,
                ((iova + len - 1) >> shift) - (iova >> shift) + 1
            );
            for byte in [0, random.below(len), len - 1] {
                let page = pages[(((iova + byte) >> shift) - (iova >> shift)) as usize];
                let expected = clip(runs(&pinned), skip + byte, 1).next().unwrap().addr;
                assert_eq!(page.offset((iova + byte) % (1 << shift)), expected);
            }
        }
    }
}
