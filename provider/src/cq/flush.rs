//! Flushing in software, once the device is [gone](crate::device_state).
//!
//! A CQ first hands out all that the device has written. When it is next found empty it leaves its
//! ring for good. From then on each poll completes, as flushed, a request that one of its queues has
//! published and not yet completed. Posting therefore needs no case for a device that is gone.

use hns_hw::cqe::{Cqe, CqeStatus};

use super::poll::Completed;
use super::ring::Entry;
use super::{Cq, Poller, Side};
use crate::context::Context;
use crate::registry;

/// The empty polls between two runs of the idle checks. With DCA it is 1, since they do the pool's work too.
pub(super) fn polls_per_check(context: &Context) -> u8 {
    if context.pool.is_some() { 1 } else { u8::MAX }
}

/// A request to complete as flushed.
struct Flushed {
    side: Side,
    qp: u32,
    wr_id: u64,
}

impl Cq {
    /// Whether the device has completed a receive here that has yet to be polled.
    pub fn holds_receive(&self) -> bool {
        self.ring.any_pending(Cqe::S_R, 1)
    }
}

impl<'a> Poller<'a> {
    /// Counts a poll that has found nothing. Returns whether [`Self::run_idle_checks`] has to follow.
    #[inline(always)]
    pub(super) fn count_empty_poll(&mut self) -> bool {
        self.polls_until_check = self.polls_until_check.wrapping_sub(1);
        self.polls_until_check == 0 || self.may_have_to_flush()
    }

    /// Uses an empty poll to check for a dead device, and to do the DCA pool's work. Returns the guard if the
    /// caller should poll again, and otherwise releases the lock.
    #[inline(always)]
    pub(super) fn run_idle_checks(mut self) -> Option<Self> {
        let cq = self.owner();
        self.polls_until_check = polls_per_check(&cq.context);
        if self.start_flush_if_gone() {
            return Some(self);
        }
        drop(self);
        cq.context.reclaim_rings();
        None
    }

    /// Whether a poll that has run out of completions must first check for a dead device. A program takes
    /// a short count to mean that the CQ is empty, and no event will tell it of a flush in software.
    #[inline(always)]
    pub(super) fn may_have_to_flush(&self) -> bool {
        self.owner().reset.is_stopped()
    }

    /// Abandons a ring that has been found empty, if the device is gone. Returns whether there is now
    /// something to poll for.
    #[inline(never)]
    pub(super) fn start_flush_if_gone(&mut self) -> bool {
        let cq = self.owner();
        let starts = cq.context.device_state.is_gone() && !cq.ring.is_abandoned();
        // The device may have written completions since the empty poll, before it went. Those go out first.
        if starts && !self.is_pending() {
            self.abandon_ring();
        }
        starts
    }

    /// Completes one outstanding request as flushed, if any is left. The ring has been abandoned.
    #[cold]
    #[inline(never)]
    pub(super) fn flush_one(&mut self) -> Option<(Entry<'a>, Completed)> {
        let Flushed { side, qp, wr_id } = self.find_outstanding()?;
        registry::count(|totals| &totals.flushes);
        let entry = Cqe::ZERO
            .with(Cqe::STATUS, CqeStatus::WR_FLUSH_ERR.bits())
            .with(Cqe::S_R, (side == Side::Receive).into())
            .with(Cqe::LCL_QPN, qp.into());
        let completed = Completed {
            wr_id,
            status: CqeStatus::WR_FLUSH_ERR,
            datagram: false,
        };
        Some((self.make_entry(entry), completed))
    }

    /// Completes one request, searching the QP tables' buckets and the XRC SRQs from where the last was
    /// found.
    fn find_outstanding(&mut self) -> Option<Flushed> {
        let cq = self.owner();
        for (qp_table, view) in cq.qp_tables.iter().zip(&mut self.qp_tables) {
            // SAFETY: the poller's views are those of the CQ's QP tables, in the same order.
            unsafe { qp_table.update(view) };
        }
        let [sends, receives] = self.qp_tables.each_ref().map(|view| view.buckets());
        let places = sends + receives + cq.xrc_srqs.len();
        let flush_bucket = |side: Side, bucket: usize| {
            // SAFETY: a table keeps its view's buckets, and the CQ's lock is held, so no queue is removed.
            let mut chain = unsafe { self.qp_tables[side as usize].chain(bucket) };
            chain.find_map(|wq| {
                // SAFETY: this is the CQ of `wq`'s side, and its lock is held.
                let (qp, wr_id) = (wq.number(), unsafe { wq.owner()?.flush_oldest(side) }?);
                Some(Flushed { side, qp, wr_id })
            })
        };
        let flush_place = |place: usize| match place.checked_sub(sends + receives) {
            None if place < sends => flush_bucket(Side::Send, place),
            None => flush_bucket(Side::Receive, place - sends),
            // An XRC SRQ's request belongs to no QP until a message arrives, so the completion names none.
            Some(index) => cq.xrc_srqs.flush_oldest(index).map(|wr_id| Flushed {
                side: Side::Receive,
                qp: 0,
                wr_id,
            }),
        };
        let (place, flushed) = (0..places)
            .map(|step| (self.flush_place + step) % places)
            .find_map(|place| Some((place, flush_place(place)?)))?;
        self.flush_place = place;
        Some(flushed)
    }
}
