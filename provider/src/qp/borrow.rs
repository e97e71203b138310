//! How a send queue gets a DCA ring, and gives it up.

use hns_hw::wqe::Header;

use super::Qp;
use super::control::is_working;
use super::send::{Parked, Sender, wqe};
use crate::abi::QpState;
use crate::cq::Side;
use crate::dca::{Account, Answer, Borrower, Offer, Position, Request};
use crate::errno::{Errno, Result};
use crate::heap::Ref;
use crate::sync::{AtomicU64, Relaxed, this_thread};

/// What a QP has if it borrows its ring.
pub struct Borrowing {
    pub account: Account,
    /// The thread that last opened a batch.
    pub batch_thread: AtomicU64,
}

impl Borrowing {
    pub fn new(account: Account) -> Self {
        Self {
            account,
            batch_thread: AtomicU64::new(0),
        }
    }
}

/// The send queue's part of that.
#[derive(Default)]
pub struct Tenancy {
    /// The requests before this number have been searched for any that asks for a completion.
    searched: u64,
    /// One more than the number of the last that does.
    signalled: u64,
    has_ring: bool,
    /// Whether it has its ids as well.
    pub is_complete: bool,
    /// Whether every request gets a completion, whatever its WQE says.
    pub signals_all: bool,
}

impl Tenancy {
    pub fn rewind(&mut self) {
        (self.searched, self.signalled) = (0, 0);
    }
}

impl Sender<'_> {
    /// Catches up before a post, and borrows a ring if the post will need one. A failed QP needs
    /// none, nor does any QP of a stopped device: a flush does not read it.
    #[inline(never)]
    pub(super) fn prepare(&mut self) -> Result<()> {
        let qp = self.owner();
        let mut control = self.lock_and_catch_up();
        if qp.borrowing.is_none() || self.may_send().is_err() {
            return Ok(());
        }
        let health = &qp.context.health;
        let needs_ring = !self.tenancy.has_ring && !health.is_stopped();
        if let Some(position) = self.position().filter(|_| needs_ring) {
            match self.attach(position, control.status_slot) {
                Err(errno) if health.explains(errno) => {}
                Err(errno) if !qp.kernel_says_failed(&control) => return Err(errno),
                Err(_) => {
                    qp.enter_failure(&mut control);
                    self.catch_up(&mut control);
                }
                Ok(()) => {}
            }
        }
        // SAFETY: the context outlives the QP.
        unsafe { self.cursor().provide_ids(&qp.context.arena) }?;
        self.tenancy.is_complete = self.tenancy.has_ring;
        Ok(())
    }

    fn attach(&mut self, position: Position, status_slot: u32) -> Result<()> {
        let qp = self.owner();
        let pool = qp.context.pool.as_ref().ok_or(Errno::EOPNOTSUPP)?;
        let request = Request {
            // SAFETY: a QP leaves the pool before it is freed.
            qp: unsafe { Ref::new(qp) },
            position,
            status_slot,
        };
        let unchanged = pool.attach(request, &qp.context.log, |pages, unchanged| {
            // SAFETY: the pool keeps the pages for us until we have dropped the ring.
            unsafe { self.lay_ring(pages) }.map(|()| unchanged)
        })?;
        let (head, depth) = (self.head(), self.producer.depth());
        (self.tenancy.has_ring, self.tenancy.searched) = (true, head);
        if qp.by_owner {
            // A slot of zeros is valid on every other lap. Outstanding ones are the device's.
            let tail = qp.sq_source.outstanding.tail();
            for index in head..depth + if unchanged { tail.min(head) } else { head } {
                self.change_header(index, |_| Header::owner(index, depth) ^ Header::OWNER);
            }
        }
        Ok(())
    }

    fn leave_ring(&mut self) {
        self.drop_ring();
        (self.tenancy.has_ring, self.tenancy.is_complete) = (false, false);
    }

    /// The QP has failed or been reset, and the kernel has taken any ring.
    pub(super) fn give_up_lost_ring(&mut self) {
        let qp = self.owner();
        if let (Some(borrowing), Some(pool)) = (&qp.borrowing, &qp.context.pool) {
            self.leave_ring();
            // SAFETY: the queue has no view.
            unsafe { pool.forget(&borrowing.account) };
        }
    }

    /// Whether the program has yet to poll a completion that it asked for. Posting keeps no note of
    /// that, so it is read from the ring while the QP has one.
    fn awaits_completion(&mut self) -> bool {
        let (head, tail) = (self.head(), self.owner().sq_source.outstanding.tail());
        let (first, all) = (self.tenancy.searched.max(tail), self.tenancy.signals_all);
        let is_signalled = |&index: &u64| {
            let header = self
                .cursor()
                .written(index)
                .map(|entry| wqe(entry).current_header());
            all || header.is_none_or(|header| header.0 & Header::SIGNALED.0 != 0)
        };
        if let Some(last) = (first..head).rfind(is_signalled) {
            self.tenancy.signalled = last + 1;
        }
        self.tenancy.searched = head;
        tail < self.tenancy.signalled
    }
}

impl Qp {
    /// # Safety
    ///
    /// The kernel does not have the QP, which is not used again.
    pub(super) unsafe fn leave_pool(&self) {
        if let (Some(borrowing), Some(pool)) = (&self.borrowing, &self.context.pool) {
            // SAFETY: the caller's promise.
            unsafe { pool.dismiss(&borrowing.account) };
        }
    }

    /// Sends a `command` after which the kernel has taken any ring.
    pub(super) fn end_loan_by<T>(
        &self,
        status_slot: u32,
        command: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match (&self.borrowing, &self.context.pool) {
            (Some(borrowing), Some(pool)) => {
                pool.end_loan_by(&borrowing.account, status_slot, command)
            }
            _ => command(),
        }
    }

    /// Has the send queue give up a ring that the kernel has taken, if it is idle. Otherwise its
    /// user does so.
    pub(super) fn return_lost_ring(&self) {
        if let Some(mut sq) = self.borrowing.as_ref().and_then(|_| Sender::if_idle(self)) {
            sq.act_on_news(false);
        }
    }

    /// Has a batch that this very thread has open catch up with a reset, and give up any ring.
    pub(super) fn tell_own_batch(&self) {
        if let Some(mut sq) = self.own_batch() {
            sq.act_on_news(false);
        }
    }

    fn own_batch(&self) -> Option<Parked<'_>> {
        let is_own = || match &self.borrowing {
            Some(borrowing) => borrowing.batch_thread.load(Relaxed) == this_thread(),
            // Only a verb that names the QP asks, and under a thread domain they come one at a time.
            None => !self.sq.is_real(),
        };
        // SAFETY: this thread has parked the lock. It is not within one of the batch's calls, since
        // those neither reset the QP nor attach while the QP has a ring.
        (self.sq.is_parked() && is_own()).then(|| unsafe { Parked::new(self) })
    }
}

// SAFETY: both methods have the send queue leave its ring before they say so.
unsafe impl Borrower for Qp {
    fn account(&self) -> &Account {
        let borrowing = self.borrowing.as_ref();
        &borrowing.expect("the pool knows only borrowers").account
    }

    fn handle(&self) -> u32 {
        self.verbs.qp_ex.qp_base.handle.load(Relaxed)
    }

    fn posted(&self) -> u16 {
        self.send_record.head().get()
    }

    fn offer_ring(&self, take: &mut dyn FnMut(Offer) -> bool) -> Answer {
        let Some(mut sq) = Sender::if_idle(self) else {
            return if self.sq.is_parked() {
                Answer::Kept
            } else {
                Answer::InUse
            };
        };
        let Some(mut control) = self.control.try_lock().filter(|control| !control.closing) else {
            return Answer::InUse;
        };
        let (head, tail) = (sq.head(), self.sq_source.outstanding.tail());
        let offer = Offer {
            send_index: sq.producer.slot_of(head),
            awaited: sq.awaits_completion(),
            full: head.wrapping_sub(tail) == sq.producer.depth(),
        };
        if !take(offer) {
            return Answer::Kept;
        }
        sq.leave_ring();
        // The kernel also takes the ring of a QP that has failed, whose requests then need a flush.
        if offer.awaited && !control.ring_lost && self.kernel_says_failed(&control) {
            self.enter_failure(&mut control);
        }
        drop(control);
        Answer::Taken
    }

    unsafe fn try_free_ids(&self) -> bool {
        let Some(mut sq) = Sender::if_idle(self) else {
            return false;
        };
        if sq.head() != self.sq_source.outstanding.tail() {
            // The kernel takes a ring that the device has finished with, or that of a failed QP.
            let settled =
                |control: &super::Control| !control.closing && is_working(control.state());
            let Some(mut control) = self.control.try_lock().filter(|it| settled(it)) else {
                return false;
            };
            match (!sq.awaits_completion())
                .then(|| self.state_in_kernel(&control))
                .flatten()
            {
                Some(QpState::ERR) => {
                    self.enter_failure(&mut control);
                    return false;
                }
                Some(_) => {}
                None => return false,
            }
            // The requests so far have ended well, and a flush in software must not look for their ids.
            if let Some(first) = &mut control.flush_from[Side::Send as usize] {
                *first = sq.head();
            }
        }
        // SAFETY: every request has been completed, or has ended well and asked for no completion.
        unsafe { sq.cursor().free_ids(&self.context.arena) };
        true
    }

    fn try_revoke_ring(&self) -> bool {
        let (mut own, mut idle) = (self.own_batch(), Sender::if_idle(self));
        let Some(sq) = own.as_deref_mut().or(idle.as_mut()) else {
            return false;
        };
        let Some(mut control) = self.control.try_lock() else {
            return false;
        };
        sq.leave_ring();
        if !control.ring_lost {
            self.enter_failure(&mut control);
        }
        true
    }
}
