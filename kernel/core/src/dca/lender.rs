//! Lending rings to QPs, and taking them back.
//!
//! A page returns to the pool only once no table names it, and the device has confirmed that the QP's
//! context does not either. While that is in doubt the QP keeps the page.

use core::fmt;
use core::time::Duration;

use hns_hw::{PAGE_SHIFT, PAGE_SIZE};
use hns_kernel_abi::dca::NO_SLOT;

use super::borrower::{Borrower, Offer, Run};
use super::pool::Pool;
use super::{ChunkMemory, Dca, DcaAttached, DcaIdle, DcaOffsets, DcaRun, Opener};
use crate::collections::{Arc, IdPool, Linked, Links, List, Vec};
use crate::memory::{Arena, Block, Geometry, Mtt, blocks, clip};
use crate::platform::{DmaMemory, PinnedMemory, Platform, Worker};
use crate::qp::{QpLayout, RECEIVE_SECTION, RingView};
use crate::verbs::QpState;
use crate::{Errno, Result};

/// How long a detached QP keeps its ring if nobody needs it.
const GRACE: Duration = Duration::from_secs(1);
/// How many detached QPs an attach may find still busy before it calls the pool short.
const BUSY_LIMIT: u32 = 8;
/// How many rings the worker looks at before it lets the pool's users in again.
const AGEING_BATCH: u32 = 64;

struct Seat<P: Platform> {
    borrower: Option<Borrower<P>>,
    /// Its place among the offers.
    links: Links<u32>,
}

struct Seats<P: Platform>(Vec<Seat<P>, P>);

impl<P: Platform> Seats<P> {
    fn get(&mut self, id: u32) -> Result<&mut Borrower<P>> {
        self.0[id as usize].borrower.as_mut().ok_or(Errno::EINVAL)
    }
}

impl<P: Platform> Linked<u32> for Seats<P> {
    fn links(&mut self, id: u32) -> &mut Links<u32> {
        &mut self.0[id as usize].links
    }
}

pub(super) struct Lender<P: Platform> {
    pub(super) pool: Pool<ChunkMemory<P>, P>,
    pub(super) opener: Opener,
    seats: Seats<P>,
    seat_ids: IdPool<P>,
    status_slots: IdPool<P>,
    /// The detached QPs that still have their rings. All wait equally long, so the first is due first.
    offers: List<u32>,
    /// The largest so far. It is the context's own, because the device may write to it.
    dummy: Option<Arc<Block<P>, P>>,
    attached: u32,
    attaches: u64,
    reclaims: u64,
}

impl<P: Platform> Lender<P> {
    pub(super) fn new(contiguous_rings: bool, status_slots: u32) -> Result<Self> {
        Ok(Self {
            pool: Pool::new(contiguous_rings)?,
            opener: Opener::default(),
            seats: Seats(Vec::new()),
            seat_ids: IdPool::new(0..u32::MAX),
            status_slots: IdPool::new(0..status_slots),
            offers: List::EMPTY,
            dummy: None,
            attached: 0,
            attaches: 0,
            reclaims: 0,
        })
    }

    pub(super) fn enrol(
        &mut self,
        platform: &P,
        arena: &Arena<P>,
        qpn: u32,
        layout: &QpLayout,
        geometry: Geometry,
    ) -> Result<u32> {
        // The device reads on from a contiguous ring's first page, so its dummy has to be as long.
        let bytes = if geometry.needs_contiguity() {
            geometry.bytes().next_power_of_two() as usize
        } else {
            PAGE_SIZE
        };
        let dummy = match &self.dummy {
            Some(dummy) if size_of_val(dummy.words()) >= bytes => dummy.clone(),
            _ => self
                .dummy
                .insert(Arc::new(arena.take(platform, bytes)?)?)
                .clone(),
        };
        let mut borrower = Borrower {
            qpn,
            layout: *layout,
            mtt: Mtt::new(platform, arena, geometry)?,
            dummy,
            receives: None,
            runs: Vec::new(),
            mapped: false,
            loan: 0,
            reported: false,
            offsets: DcaOffsets::default(),
            offer: None,
            slot: None,
        };
        borrower.point_at_dummy(platform)?;
        if self.seats.0.len() == self.seat_ids.in_use() as usize {
            self.seats.0.push(Seat {
                borrower: None,
                links: Links::NONE,
            })?;
        }
        let id = self.seat_ids.take()?;
        self.seats.0[id as usize].borrower = Some(borrower);
        Ok(id)
    }

    /// Enters the `pinned` pages, from `offset` on, as the QP's RQ for the rest of its life.
    pub(super) fn keep_receives(
        &mut self,
        dca: &Dca<P>,
        id: u32,
        pinned: P::Pinned,
        offset: u64,
    ) -> Result {
        let borrower = self.seats.get(id)?;
        dca.core.require(
            !borrower.can_return_ring() && borrower.runs.is_empty(),
            "an RQ gets its own pages once, while the QP has no ring",
        )?;
        let len = borrower.layout.receive.bytes();
        let pages = blocks(clip(pinned.runs(), offset, len), PAGE_SHIFT);
        let (platform, section) = (dca.core.platform(), RECEIVE_SECTION..RECEIVE_SECTION + 1);
        if let Err(error) = borrower.mtt.fill_sections(platform, section, pages) {
            return borrower.point_at_dummy(platform).and(Err(error));
        }
        borrower.receives = Some(pinned);
        Ok(())
    }

    /// Forgets a QP that the device has let go of.
    pub(super) fn dismiss(&mut self, dca: &Dca<P>, id: u32) {
        self.return_pages(dca, id);
        self.vacate_slot(dca, id);
        self.seats.0[id as usize].borrower = None;
        self.seat_ids.give_back(id);
        if self.seat_ids.in_use() == 0 {
            self.dummy = None;
        }
    }

    pub(super) fn view(&mut self, id: u32) -> Result<RingView<'_, P>> {
        self.seats.get(id).map(|borrower| Borrower::view(borrower))
    }

    pub(super) fn follow(
        &mut self,
        dca: &Dca<P>,
        id: u32,
        state: QpState,
        known_to_device: bool,
    ) -> u32 {
        if matches!(state, QpState::Reset | QpState::Error) {
            // If the device does not confirm, the QP keeps its ring until it next does.
            let _ = self.release(dca, id, known_to_device);
            self.vacate_slot(dca, id);
        }
        let Ok(borrower) = self.seats.get(id) else {
            return NO_SLOT;
        };
        if state == QpState::Reset {
            borrower.offsets = DcaOffsets::default();
        } else if state == QpState::Rtr && borrower.slot.is_none() {
            // Without a slot a QP still works, by attaching before every post.
            borrower.slot = self.status_slots.take().ok();
            dca.status.unlock(borrower.slot);
            dca.status
                .set_attached(borrower.slot, borrower.mapped && borrower.reported);
        }
        borrower.slot.unwrap_or(NO_SLOT)
    }

    fn vacate_slot(&mut self, dca: &Dca<P>, id: u32) {
        if let Some(slot) = self
            .seats
            .get(id)
            .ok()
            .and_then(|borrower| borrower.slot.take())
        {
            dca.status.set_attached(Some(slot), false);
            self.status_slots.give_back(slot);
        }
    }

    /// Returns the number of the QP's loan as well, for [`Self::mark_reported`].
    pub(super) fn attach(
        &mut self,
        dca: &Dca<P>,
        id: u32,
        preferred: &[u32],
        offsets: DcaOffsets,
    ) -> Result<(DcaAttached, u64)> {
        let core = &dca.core;
        let borrower = self.seats.get(id)?;
        core.require(
            borrower.admits(offsets),
            "each DCA offset is that of an entry of its section",
        )?;
        let has_pages = !borrower.runs.is_empty();
        self.cancel_offer(id);
        if !has_pages && !self.gather(dca, id, preferred)? {
            return Ok((
                DcaAttached {
                    new_pages: false,
                    pages: 0,
                },
                0,
            ));
        }
        let borrower = self.seats.get(id)?;
        if !borrower.mapped {
            let old_offsets = core::mem::replace(&mut borrower.offsets, offsets);
            let told = borrower
                .point_at_runs(core.platform(), &self.pool)
                .and_then(|()| borrower.announce(core));
            if let Err(error) = told {
                borrower.offsets = old_offsets;
                borrower.point_at_dummy(core.platform())?;
                // The context may name the pages after a time-out, now or in an earlier attempt.
                if error != Errno::ETIMEDOUT && !has_pages {
                    self.return_pages(dca, id);
                }
                return Err(error);
            }
            self.attaches += 1;
            (borrower.mapped, borrower.loan) = (true, self.attaches);
        }
        let attached = DcaAttached {
            new_pages: !borrower.reported,
            pages: borrower.pages(),
        };
        Ok((attached, borrower.loan))
    }

    /// Lets the process skip the next attach, if the ring is still where it has just been told.
    pub(super) fn mark_reported(&mut self, dca: &Dca<P>, id: u32, loan: u64) -> Result {
        let borrower = self.seats.get(id)?;
        if borrower.mapped && borrower.loan == loan {
            borrower.reported = true;
            dca.status.set_attached(borrower.slot, true);
        }
        Ok(())
    }

    /// Finds pages for a whole ring, taking back other QPs' as needed. False if the pool is short.
    /// The free pages of the `preferred` chunks come first, in that order.
    fn gather(&mut self, dca: &Dca<P>, id: u32, mut preferred: &[u32]) -> Result<bool> {
        let borrower = self.seats.get(id)?;
        let (pages, contiguous) = (borrower.pages(), borrower.mtt.geometry().needs_contiguity());
        let mut busy = 0;
        while !self.pool.can_lend(pages, contiguous) {
            let Some(oldest) = self.offers.first().filter(|_| busy < BUSY_LIMIT) else {
                return Ok(false);
            };
            busy += u32::from(!self.reclaim(dca, oldest)?);
        }
        self.seats.get(id)?.runs.reserve(1)?;
        self.attached += 1;
        let mut first_page = 0;
        while first_page < pages {
            let runs = &mut self.seats.get(id)?.runs;
            let extent = runs.reserve(1).and_then(|()| {
                let wanted = pages - first_page;
                while let [chunk, others @ ..] = preferred {
                    match self.pool.lend_from(*chunk, wanted, contiguous) {
                        Some(extent) => return Ok(extent),
                        None => preferred = others,
                    }
                }
                self.pool.lend(wanted, contiguous).ok_or(Errno::ENOMEM)
            });
            match extent
                .and_then(|extent| runs.push(Run { first_page, extent }).map(|()| extent.len))
            {
                Ok(len) => first_page += len,
                Err(error) => {
                    self.return_pages(dca, id);
                    return Err(error);
                }
            }
        }
        Ok(true)
    }

    pub(super) fn locate(&mut self, id: u32, page: u32) -> Result<DcaRun> {
        let borrower = self.seats.get(id)?;
        let extent = borrower
            .extent_from(page)
            .filter(|_| borrower.mapped)
            .ok_or(Errno::EINVAL)?;
        Ok(DcaRun {
            key: self.pool.key(extent.start.chunk),
            offset: extent.start.index << PAGE_SHIFT,
            pages: extent.len,
        })
    }

    /// Whether the QP has a ring to give back. Refuses one that never can.
    fn has_ring_to_return(&mut self, dca: &Dca<P>, id: u32) -> Result<bool> {
        let borrower = self.seats.get(id)?;
        dca.core.require(
            borrower.can_return_ring(),
            "a QP keeps a ring that has its RQ",
        )?;
        Ok(!borrower.runs.is_empty())
    }

    pub(super) fn release_now(&mut self, dca: &Dca<P>, id: u32, sq_index: u32) -> Result<DcaIdle> {
        if !self.has_ring_to_return(dca, id)? {
            return Ok(DcaIdle::NoRing);
        }
        self.release_if_idle(dca, id, sq_index)?
            .ok_or(Errno::EAGAIN)
    }

    pub(super) fn detach(&mut self, dca: &Dca<P>, id: u32, sq_index: u32) -> Result {
        if self.has_ring_to_return(dca, id)? {
            let worker_is_due = self.offers.first().is_some();
            self.queue_offer(dca.core.platform(), id, sq_index)?;
            if !worker_is_due {
                dca.core.platform().schedule_work(Worker::Processes);
            }
        }
        Ok(())
    }

    fn queue_offer(&mut self, platform: &P, id: u32, sq_index: u32) -> Result {
        self.cancel_offer(id);
        self.seats.get(id)?.offer = Some(Offer {
            sq_index,
            deadline: platform.now() + GRACE,
        });
        self.offers.push(&mut self.seats, id);
        Ok(())
    }

    fn cancel_offer(&mut self, id: u32) {
        if self
            .seats
            .get(id)
            .is_ok_and(|borrower| borrower.offer.take().is_some())
        {
            self.offers.remove(&mut self.seats, id);
        }
    }

    /// Takes back the rings that are due, and returns the next deadline.
    pub(super) fn age(&mut self, dca: &Dca<P>) -> Option<Duration> {
        let (now, mut turns) = (dca.core.platform().now(), 0..AGEING_BATCH);
        loop {
            let oldest = self.offers.first().filter(|_| dca.core.is_running())?;
            let deadline = self.seats.get(oldest).ok()?.offer?.deadline;
            if deadline > now || turns.next().is_none() {
                return Some(deadline);
            }
            // A failure has been logged, and the offer comes round again.
            let _ = self.reclaim(dca, oldest);
        }
    }

    /// Takes up a QP's offer if the QP is idle, and otherwise sends the offer to the back of the queue.
    fn reclaim(&mut self, dca: &Dca<P>, id: u32) -> Result<bool> {
        let offer = self.seats.get(id)?.offer.ok_or(Errno::EINVAL)?;
        let reclaimed = self
            .release_if_idle(dca, id, offer.sq_index)
            .map(|idle| idle.is_some());
        if reclaimed != Ok(true) {
            self.queue_offer(dca.core.platform(), id, offer.sq_index)?;
        }
        reclaimed
    }

    fn release_if_idle(&mut self, dca: &Dca<P>, id: u32, sq_index: u32) -> Result<Option<DcaIdle>> {
        let borrower = self.seats.get(id)?;
        let slot = borrower.slot;
        if !dca.status.try_lock(slot) {
            return Ok(None);
        }
        let released = match borrower.idleness(&dca.core, &self.pool, sq_index) {
            Ok(Some(idle)) => self.release(dca, id, true).map(|()| Some(idle)),
            otherwise => otherwise,
        };
        dca.status.unlock(slot);
        self.reclaims += u64::from(matches!(released, Ok(Some(_))));
        released
    }

    /// Points a QP at the dummy, and frees its pages once the device, if it has the QP, knows.
    fn release(&mut self, dca: &Dca<P>, id: u32, known_to_device: bool) -> Result {
        let borrower = self.seats.get(id)?;
        if borrower.runs.is_empty() {
            return Ok(());
        }
        // Should the rest fail, the process has to attach again, which maps the same pages anew.
        dca.status.set_attached(borrower.slot, false);
        borrower.reported = false;
        borrower.point_at_dummy(dca.core.platform())?;
        if known_to_device {
            borrower.announce(&dca.core)?;
        }
        self.return_pages(dca, id);
        Ok(())
    }

    fn return_pages(&mut self, dca: &Dca<P>, id: u32) {
        self.cancel_offer(id);
        let Ok(borrower) = self.seats.get(id) else {
            return;
        };
        dca.status.set_attached(borrower.slot, false);
        (borrower.mapped, borrower.reported) = (false, false);
        self.attached -= u32::from(!borrower.runs.is_empty());
        while let Some(run) = borrower.runs.pop() {
            self.pool.take_back(run.extent);
        }
    }
}

impl<P: Platform> fmt::Display for Lender<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            pool,
            attached,
            attaches,
            reclaims,
            ..
        } = self;
        let (total, free) = (
            pool.total_pages << PAGE_SHIFT,
            pool.free_pages << PAGE_SHIFT,
        );
        write!(
            f,
            "{} chunks={} bytes={total} free_bytes={free} ",
            self.opener,
            pool.chunk_count()
        )?;
        write!(
            f,
            "qps={} attached={attached} attaches={attaches} reclaims={reclaims}",
            self.seat_ids.in_use()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Fake;

    /// The model has too few QPs to show this through the verbs.
    #[test]
    fn qp_numbers_that_agree_in_their_low_22_bits_are_distinct_borrowers() {
        let mut lender = Lender::<Fake>::new(false, 0).unwrap();
        let ring = Geometry::shallowest(4, PAGE_SHIFT, PAGE_SHIFT).unwrap();
        let numbers = [5, (1 << 22) + 5];
        let seats = numbers.map(|qpn| {
            lender
                .enrol(
                    &Fake(PAGE_SHIFT),
                    &Fake::arena(),
                    qpn,
                    &QpLayout::default(),
                    ring,
                )
                .unwrap()
        });
        assert_eq!(seats.map(|id| lender.seats.get(id).unwrap().qpn), numbers);
    }
}
