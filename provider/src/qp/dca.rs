//! How a send queue gets a ring from the DCA pool, and how the pool takes it away.
//!
//! The pool never takes the queue's lock. It holds the control, sets `state_changed` so that the next post
//! needs the control too, and checks that no post is under way. A post that comes meanwhile sleeps on the
//! control, and then drops the queue's view of the ring before it writes anything.

use hns_hw::wqe::{Header, SEND_WQE_BYTES};
use hns_kernel_abi::registry::dca;

use super::Qp;
use super::control::{Control, is_working};
use super::send_queue::{Sender, wqe};
use crate::cq::Side;
use crate::dca::{Attach, IdleQp, Pool, PoolLink, PooledQp};
use crate::errno::Result;
use crate::heap::Ref;
use crate::memory::{Arena, RingPages};
use crate::probes::probe;
use crate::queue::{Ring, Segment};
use crate::registry;
use crate::sync::Relaxed;

impl Sender<'_> {
    /// Syncs the state before a post, and gets a DCA ring if the post will need one. With `may_unlock`,
    /// nothing has been written under the lock, which is then released for any work on other QPs' rings.
    #[inline(never)]
    pub(super) fn prepare(&mut self, may_unlock: bool) -> Result<()> {
        let qp = self.owner();
        if qp.sq.shared.state_changed() {
            self.sync_and_flush(false);
        }
        let Some(pool) = &qp.context.pool else {
            return Ok(());
        };
        let needs_ring = !self.has_ring && self.position().is_some();
        if may_unlock && (needs_ring || self.timer.found_work()) {
            self.unlocked(|| pool.reclaim_in_post(qp.pool_link.as_ref(), needs_ring));
        }
        if self.has_ring && !qp.sq.shared.state_changed() {
            return Ok(());
        }
        // SAFETY: a QP never moves, and `leave_pool` withdraws the pool's references before it is freed.
        let mut attach = Attach::new(pool, unsafe { Ref::new(qp) });
        (self.attach_or_wait(&mut attach, may_unlock))
            .inspect_err(|_| registry::count(|totals| &totals.dca_failures))
    }

    fn attach_or_wait(&mut self, attach: &mut Attach<'_>, may_unlock: bool) -> Result<()> {
        let qp = self.owner();
        if self.try_attach(attach, Ok(()))? {
            return Ok(());
        }
        probe!(dca_wait, qp.context.log, qp.number());
        registry::count(|totals| &totals.dca_waits);
        qp.listing.waiting_posts.add(1);
        let outcome = loop {
            let mut wait = || attach.wait(&qp.context.log);
            let waited = match may_unlock {
                true => self.unlocked(wait),
                false => wait(),
            };
            match self.try_attach(attach, waited) {
                Ok(false) => {}
                outcome => break outcome.map(drop),
            }
        };
        qp.listing.waiting_posts.add(1u8.wrapping_neg());
        outcome
    }

    /// Tries to get a ring, and returns false if the post must wait. `waited` is the last wait's result.
    /// A failed QP needs no ring, nor does any QP of a stopped device: a flush does not read it.
    fn try_attach(&mut self, attach: &mut Attach<'_>, waited: Result<()>) -> Result<bool> {
        let (qp, mut control) = (self.owner(), self.lock_and_sync_state());
        let device_state = &qp.context.device_state;
        if self.has_ring || self.may_send().is_err() {
            return Ok(true);
        }
        // SAFETY: the arena is the pool's, which outlives the context's QPs.
        attach.allocate_ids(|arena| unsafe { self.cursor().allocate_ids(arena) })?;
        if let Some(position) = self.position().filter(|_| !device_state.is_stopped()) {
            // SAFETY: this thread holds the queue and the control, and `has_ring` is false, so there is no
            // view. The pages stay this queue's until the pool revokes the view.
            let attached = waited.and_then(|()| unsafe {
                attach.try_attach(position, control.status_slot, |pages, unchanged| {
                    self.set_ring(pages)?;
                    self.invalidate_free_slots(unchanged);
                    Ok(())
                })
            });
            match attached {
                Err(errno) if device_state.is_cause_of(errno) => {}
                Err(_) if qp.kernel_says_failed(&control) => {
                    qp.notify_queues(&mut control, true);
                    qp.enter_failure(&mut control);
                    self.sync_state(&mut control);
                }
                other => return other,
            }
        }
        Ok(true)
    }

    /// Gives each free slot the invalid owner bit, since a slot of zeros is valid on every other lap. If the
    /// ring is `unchanged` since its detach, the device may still read the outstanding slots, so they stay.
    fn invalidate_free_slots(&mut self, unchanged: bool) {
        let (qp, head, depth) = (self.owner(), self.head(), self.producer.depth());
        if qp.owner_mode {
            let tail = qp.send_wq.outstanding.tail();
            for index in head..depth + if unchanged { tail.min(head) } else { head } {
                self.change_header(index, |_| Header::owner(index, depth) ^ Header::OWNER);
            }
        }
    }
}

impl Qp {
    /// The pool and the QP's link to it, if the send ring comes from the pool.
    pub(super) fn pool(&self) -> Option<(&Pool, &PoolLink)> {
        self.context.pool.as_ref().zip(self.pool_link.as_ref())
    }

    /// # Safety
    ///
    /// The kernel does not have the QP, which is in no CQ's table and is not used again.
    pub(super) unsafe fn leave_pool(&self) {
        match self.pool() {
            // SAFETY: the kernel does not have the QP, and no post or completion can come, as this function
            // requires. `try_attach` took the ids from the pool's arena.
            Some((pool, link)) => unsafe {
                pool.remove_qp(link, |arena| self.send_wq.outstanding.free_ids(arena))
            },
            None => self.context.reclaim_rings(),
        }
    }

    /// Makes the next post wait for the control. Returns whether the queue is free of posts and batches now.
    fn hold_off_posts(&self, control: &mut Control) -> bool {
        self.notify_queues(control, false);
        self.sq.is_idle()
    }

    /// Prepares for a `command` that makes the kernel free any DCA ring, and returns a closure that sends it.
    ///
    /// # Safety
    ///
    /// If the command succeeds, the caller revokes the view before it releases the control, or the QP is
    /// never used again.
    pub(super) unsafe fn before_stop<T, F: FnOnce() -> Result<T>>(
        &self,
        control: &mut Control,
        command: F,
    ) -> impl FnOnce() -> Result<T> + use<'_, T, F> {
        let is_posting = self.pool_link.is_some() && !self.hold_off_posts(control);
        control.view_revoked |= self.pool_link.is_some() && !is_posting;
        let slot = control.status_slot;
        move || match self.pool() {
            // SAFETY: without `is_posting` the view has just been revoked. With it, this function requires the
            // caller to revoke the view after a success, or never to use the QP again.
            Some((pool, link)) => unsafe { pool.stop_qp(link, slot, is_posting, command) },
            None => command(),
        }
    }
}

// SAFETY: `revoke_view` sets `view_revoked` while posts are held off, and the next post drops the view first.
unsafe impl PooledQp for Qp {
    fn link(&self) -> &PoolLink {
        (self.pool_link.as_ref()).expect("the pool knows only its own QPs")
    }

    fn handle(&self) -> u32 {
        self.verbs.qp_ex.qp_base.handle.load(Relaxed)
    }

    fn progress(&self) -> (u16, u64) {
        (
            self.send_record.head().get(),
            self.send_wq.outstanding.tail(),
        )
    }

    fn show_ring(&self, pages: Option<RingPages<'_>>) {
        let (listing, log) = (&self.listing, &self.context.log);
        let bytes = self.geometry.send_bytes() as u64;
        listing.send_ring.set(match pages {
            Some(RingPages::Contiguous(pages)) => pages.start().addr() as u64,
            _ => 0,
        });
        if pages.is_some() {
            listing.dca.set(dca::ATTACHED);
            registry::count(|totals| &totals.dca_attaches);
            probe!(dca_attach, log, self.number(), bytes);
        } else {
            listing.dca.set(dca::DETACHED);
            probe!(dca_detach, log, self.number(), bytes);
        }
    }

    fn while_idle(&self, work: &mut dyn FnMut(&mut dyn IdleQp)) {
        // Testing `is_idle` first spares a busy QP the slow path. It still revokes another thread's bias.
        let control = self.sq.is_idle().then(|| self.control.try_lock()).flatten();
        if let Some(mut control) = control.filter(|control| !control.is_changing()) {
            if self.hold_off_posts(&mut control) {
                work(&mut Idle(self, &mut control));
            }
        }
    }
}

/// A QP and its locked control, while [`Qp::hold_off_posts`] keeps its poster out.
struct Idle<'a>(&'a Qp, &'a mut Control);

impl Idle<'_> {
    /// The numbers of the requests that no polled completion covers.
    fn outstanding(&self) -> std::ops::Range<u64> {
        let (head, tail) = self.0.progress();
        // After a reset the record is at 0, while the queue has yet to start again.
        let count =
            self.1.flush_from[Side::Send as usize].map_or(0, |_| head.wrapping_sub(tail as u16));
        tail..tail + u64::from(count)
    }
}

impl IdleQp for Idle<'_> {
    fn revoke_view(&mut self) {
        self.1.view_revoked = true;
    }

    /// Posts do not record which requests are signalled, so this reads the WQEs' headers.
    unsafe fn last_signalled(&self, pages: RingPages<'_>, first: u64) -> Option<u64> {
        let (qp, outstanding) = (self.0, self.outstanding());
        // SAFETY: `pages` are this QP's ring, as required, and no poster can use them while `Idle` exists.
        let ring = unsafe { Ring::over(pages, qp.geometry.send()) }.unwrap_or_default();
        let is_signalled = |&index: &u64| {
            let slot = (index % u64::from(qp.geometry.send_depth)) as usize;
            let entry = ring.from(slot * SEND_WQE_BYTES / size_of::<Segment>());
            entry.is_empty() || wqe(entry).current_header().0 & Header::SIGNALED.0 != 0
        };
        (outstanding.start.max(first)..outstanding.end)
            .rfind(|index| qp.link().signals_all || is_signalled(index))
    }

    fn is_healthy(&self) -> bool {
        is_working(self.1.state()) && self.0.state_in_kernel(self.1).is_some_and(is_working)
    }

    unsafe fn free_ids(&mut self, succeeded: bool, arena: &Arena) -> bool {
        let outstanding = self.outstanding();
        // A stopped device takes posts without a ring, and flushes them all in software.
        if !outstanding.is_empty() && !succeeded || self.0.context.device_state.is_stopped() {
            return false;
        }
        // A later flush in software must skip these requests, whose ids are about to be freed.
        (self.1.flush_from[Side::Send as usize].iter_mut())
            .for_each(|first| *first = outstanding.end);
        self.revoke_view();
        // SAFETY: the poster is held off, and closes its free run when it drops the view. No completion can
        // come: nothing is outstanding, or all has `succeeded` unsignalled. The ids are from `arena`.
        unsafe { self.0.send_wq.outstanding.free_ids(arena) };
        true
    }
}
