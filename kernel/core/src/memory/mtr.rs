//! A memory translate region (MTR): a ring or an MR's pages, with the tables that lead the device there.

use hns_hw::Layout;

use super::runs::best_page_shift;
use super::{Geometry, Mtt, blocks, clip, load, load_word, store};
use crate::collections::{Arc, Vec};
use crate::error::ensure;
use crate::platform::{DmaMemory, DmaRun, PinnedMemory, Platform};
use crate::verbs::UserRange;
use crate::{Errno, Result};

/// An MR's table pages are this many times, as a shift, the system's.
const MR_TABLE_ORDER: u32 = 2;

/// Memory that is held for the device, and its [`Mtt`].
#[doc(alias("hns_roce_mtr", "hns_roce_mtr_create"))]
pub(crate) struct Mtr<P: Platform> {
    pub(crate) mtt: Mtt<P>,
    _memory: Memory<P>,
}

#[expect(dead_code, reason = "held for the device, and only ever dropped")]
enum Memory<P: Platform> {
    User(P::Pinned),
    Kernel(Arc<KernelPages<P>, P>),
}

impl<P: Platform> Mtr<P> {
    /// Maps a ring that a process has at `addr`.
    pub(crate) fn user_ring(
        platform: &P,
        caller: &P::Caller,
        addr: u64,
        geometry: Geometry,
    ) -> Result<Self> {
        ensure(addr % (1 << geometry.page_shift) == 0, Errno::EINVAL)?;
        let len = geometry.bytes();
        let pinned = pin(platform, caller, addr, len, true)?;
        let mut mtt = Mtt::new(platform, geometry)?;
        let runs = clip(pinned.runs(), addr % (1 << platform.page_shift()), len);
        mtt.fill(platform, blocks(runs, geometry.page_shift))?;
        Ok(Self {
            mtt,
            _memory: Memory::User(pinned),
        })
    }

    /// Allocates a ring for the driver itself, and returns its memory as well.
    pub(crate) fn kernel_ring(
        platform: &P,
        geometry: Geometry,
    ) -> Result<(Self, Arc<KernelPages<P>, P>)> {
        Self::repeating_ring(platform, geometry, geometry.bytes())
    }

    /// As [`Self::kernel_ring`], but unless it has to be contiguous its pages repeat after `most`
    /// bytes. That is for a ring that a context must name and nothing uses.
    pub(crate) fn repeating_ring(
        platform: &P,
        geometry: Geometry,
        most: u64,
    ) -> Result<(Self, Arc<KernelPages<P>, P>)> {
        let pages = Arc::new(KernelPages::new(platform, &geometry, most)?)?;
        let mut mtt = Mtt::new(platform, geometry)?;
        mtt.fill(platform, blocks(pages.runs().cycle(), geometry.page_shift))?;
        Ok((
            Self {
                mtt,
                _memory: Memory::Kernel(pages.clone()),
            },
            pages,
        ))
    }

    /// Maps a memory region, with the best of `page_sizes` and as few hops as it takes.
    pub(crate) fn user_mr(
        platform: &P,
        caller: &P::Caller,
        range: UserRange,
        writable: bool,
        page_sizes: u64,
    ) -> Result<Self> {
        let UserRange { start, len, iova } = range;
        let last = len
            .checked_sub(1)
            .and_then(|extent| iova.checked_add(extent))
            .ok_or(Errno::EINVAL)?;
        // Pinning comes first, so that tables are only ever as large as memory that was accounted for.
        let pinned = pin(platform, caller, start, len, writable)?;
        let runs = || clip(pinned.runs(), start % (1 << platform.page_shift()), len);

        let shift = best_page_shift(runs(), iova, len, page_sizes).ok_or(Errno::EINVAL)?;
        let pages = (last >> shift) - (iova >> shift) + 1;
        let geometry = Geometry::shallowest(pages, shift, Self::mr_table_shift(platform))?;
        let mut mtt = Mtt::new(platform, geometry)?;
        mtt.fill(platform, blocks(runs(), shift))?;
        Ok(Self {
            mtt,
            _memory: Memory::User(pinned),
        })
    }

    pub(crate) fn mr_table_shift(platform: &P) -> u32 {
        platform.page_shift() + MR_TABLE_ORDER
    }
}

/// Pins a range, unless it is empty or its last page wraps.
pub(crate) fn pin<P: Platform>(
    platform: &P,
    caller: &P::Caller,
    addr: u64,
    len: u64,
    writable: bool,
) -> Result<P::Pinned> {
    let end = addr
        .checked_add(len)
        .and_then(|end| end.checked_next_multiple_of(1 << platform.page_shift()));
    ensure(len > 0 && end.is_some(), Errno::EINVAL)?;
    platform.pin(caller, addr, len, writable)
}

/// A ring of the driver's own, in equal pieces. No access crosses a 4 KiB boundary.
#[doc(alias = "hns_roce_buf")]
pub(crate) struct KernelPages<P: Platform> {
    pieces: Vec<P::Dma, P>,
    piece_bytes: usize,
}

impl<P: Platform> KernelPages<P> {
    fn new(platform: &P, geometry: &Geometry, most: u64) -> Result<Self> {
        let (bytes, piece_bytes) = match geometry.bytes() as usize {
            bytes if geometry.needs_contiguity() => (bytes, bytes.next_power_of_two()),
            bytes => (bytes.min(most as usize), 1 << platform.page_shift()),
        };
        let pieces = Vec::from_fn(bytes.div_ceil(piece_bytes), |_| {
            platform.alloc_dma(piece_bytes)
        })?;
        Ok(Self {
            pieces,
            piece_bytes,
        })
    }

    fn runs(&self) -> impl Iterator<Item = DmaRun> + Clone {
        self.pieces.iter().map(|piece| DmaRun {
            addr: piece.addr(),
            len: self.piece_bytes as u64,
        })
    }

    fn locate(&self, offset: usize) -> (&P::Dma, usize) {
        (
            &self.pieces[offset >> self.piece_bytes.trailing_zeros()],
            offset & (self.piece_bytes - 1),
        )
    }

    pub(crate) fn store(&self, offset: usize, words: &[u64]) {
        let (piece, offset) = self.locate(offset);
        store(piece, offset, words);
    }

    pub(crate) fn load<L: Layout>(&self, offset: usize) -> L {
        let (piece, offset) = self.locate(offset);
        load(piece, offset)
    }

    pub(crate) fn load_u32(&self, offset: usize) -> u32 {
        let (piece, offset) = self.locate(offset);
        (load_word(piece, offset) >> half_shift(offset)) as u32
    }

    /// Rewrites the other half of the word too, so only for rings that have one writer.
    pub(crate) fn store_u32(&self, offset: usize, value: u32) {
        let (piece, offset) = self.locate(offset);
        let other_half = load_word(piece, offset) & !(u64::from(u32::MAX) << half_shift(offset));
        store(
            piece,
            offset,
            &[other_half | u64::from(value) << half_shift(offset)],
        );
    }
}

fn half_shift(offset: usize) -> usize {
    offset % size_of::<u64>() * 8
}
