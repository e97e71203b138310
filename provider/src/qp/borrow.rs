//! How a queue catches up with its QP's control, and with that gets a DCA ring or gives it up.
//!
//! The control keeps the loan. Each queue takes its own view of the pages from there, and the pool
//! hears that a lost ring is free only once every view has been dropped.

use super::Qp;
use super::control::Control;
use super::receive::Receiver;
use super::send::{Parked, Sender};
use crate::abi::QpState;
use crate::dca::{Account, Borrower, Position, Request};
use crate::errno::{Errno, Result};
use crate::heap::Ref;
use crate::memory::Pages;
use crate::queue::Ring;
use crate::sync::{AtomicU64, Relaxed, this_thread, yield_now};

/// How often a post yields to another thread's batch, which has been open since before a reset.
const PATIENCE: u32 = 10_000;

/// What a QP has if it borrows its ring.
pub struct Borrowing {
    pub account: Account,
    /// The thread that last opened a batch.
    pub batch_thread: AtomicU64,
}

/// The three parts of a ring, until the queues take them.
#[derive(Default)]
pub struct Views {
    pub send: Ring,
    pub extended: Ring,
    pub receive: Ring,
}

pub struct Loan {
    views: Views,
    /// How many of the two queues have taken theirs.
    viewers: u32,
    /// Whether the kernel has taken the pages back.
    pub lost: bool,
}

/// A queue whose lock is held.
pub trait Held {
    fn qp(&self) -> &Qp;
    /// Brings the queue up to date with the control. It clears the news unless posts must go on
    /// coming by the slow path, as they must when they are refused or flushed.
    fn follow(&mut self, control: &Control);
    /// Whether the queue has a view of the loan.
    fn borrows(&mut self) -> &mut bool;
    /// Takes its parts of `views`, in place of those that it has.
    fn take_views(&mut self, views: &mut Views);
    /// Where the device is to go on, if the QP's state lets a post reach the device.
    fn position(&self) -> Option<Position>;

    /// Returns whether it had a view.
    fn drop_view(&mut self) -> bool {
        let had = std::mem::take(self.borrows());
        if had {
            self.take_views(&mut Views::default());
        }
        had
    }

    fn catch_up(&mut self, control: &mut Control) {
        if let Some(loan) = control.loan.as_mut().filter(|loan| loan.lost) {
            loan.viewers -= u32::from(self.drop_view());
            if loan.viewers == 0 {
                control.loan = None;
                // SAFETY: no queue has a view.
                unsafe { self.qp().leave_pool() };
            }
        }
        self.follow(control);
    }

    /// Acts on news that has come during a call. If that has `published` requests, and the QP has
    /// failed, they are flushed.
    #[cold]
    #[inline(never)]
    fn act_on_news(&mut self, published: bool) {
        // SAFETY: the QP outlives its queue's guard.
        let qp = unsafe { Ref::new(self.qp()) };
        let mut control = qp.control.lock();
        self.catch_up(&mut control);
        if published {
            qp.flush_if_failed(&control);
        }
    }

    /// Catches up before a post, and borrows a ring if the post will need one. A failed QP needs
    /// none: the device flushes without reading it.
    #[inline(never)]
    fn prepare(&mut self) -> Result<()> {
        // SAFETY: the QP outlives its queue's guard.
        let qp = unsafe { Ref::new(self.qp()) };
        for _ in 0..PATIENCE {
            let mut control = qp.control.lock();
            self.catch_up(&mut control);
            let lacks_ring = qp.borrowing.is_some() && !*self.borrows();
            let Some(position) = self.position().filter(|_| lacks_ring) else {
                return Ok(());
            };
            match &mut control.loan {
                Some(loan) if !loan.lost => {
                    self.join(loan);
                    return Ok(());
                }
                Some(_) => {
                    drop(control);
                    qp.return_lost_ring();
                    yield_now();
                }
                None => match qp.attach(position, control.status_slot) {
                    Ok(loan) => {
                        self.join(control.loan.insert(loan));
                        return Ok(());
                    }
                    Err(errno) if errno != Errno::ENOMEM && qp.kernel_says_failed(&control) => {
                        qp.enter_failure(&mut control);
                    }
                    Err(errno) => return Err(errno),
                },
            }
        }
        Err(Errno::ENOMEM)
    }

    fn join(&mut self, loan: &mut Loan) {
        self.take_views(&mut loan.views);
        *self.borrows() = true;
        loan.viewers += 1;
    }
}

impl Qp {
    /// # Safety
    ///
    /// The pages outlive the views, and are no other QP's.
    pub(super) unsafe fn views(&self, pages: &[Pages]) -> Result<Views> {
        // SAFETY: the caller's promise. The parts do not overlap.
        let part = |range| unsafe { Ring::over(pages, range) };
        Ok(Views {
            send: part(self.geometry.send())?,
            extended: part(self.geometry.extended())?,
            receive: part(self.geometry.receive())?,
        })
    }

    fn attach(&self, position: Position, status_slot: u32) -> Result<Loan> {
        let pool = self.context.pool.as_ref().ok_or(Errno::EOPNOTSUPP)?;
        let request = Request {
            // SAFETY: a QP leaves the pool before it is freed.
            qp: unsafe { Ref::new(self) },
            position,
            status_slot,
        };
        Ok(Loan {
            // SAFETY: the pool keeps the pages for us until every view has been dropped.
            views: pool.attach(request, |pages| unsafe { self.views(pages) })?,
            viewers: 0,
            lost: false,
        })
    }

    /// # Safety
    ///
    /// No queue will use a view of the loan again.
    pub(super) unsafe fn leave_pool(&self) {
        if let (Some(_), Some(pool)) = (&self.borrowing, &self.context.pool) {
            // SAFETY: the caller's promise.
            unsafe { pool.forget(self) };
        }
    }

    /// Has the queues that are idle give up a ring that the kernel has taken. The user of one that
    /// is not does so itself.
    pub(super) fn return_lost_ring(&self) {
        if self.borrowing.is_some() {
            Sender::if_idle(self)
                .into_iter()
                .for_each(|mut sq| sq.act_on_news(false));
            Receiver::if_idle(self)
                .into_iter()
                .for_each(|mut rq| rq.act_on_news(false));
        }
    }

    /// The same for a send queue on which this very thread has a batch open.
    pub(super) fn return_own_batchs_ring(&self) {
        self.own_batch()
            .into_iter()
            .for_each(|mut sq| sq.act_on_news(false));
    }

    fn own_batch(&self) -> Option<Parked<'_>> {
        let thread = &self.borrowing.as_ref()?.batch_thread;
        // SAFETY: this thread has parked the lock. It is not within one of the batch's calls, since
        // those neither reset the QP nor come to the pool while the QP has a loan.
        (self.sq.lock.is_parked() && thread.load(Relaxed) == this_thread())
            .then(|| unsafe { Parked::new(self) })
    }
}

// SAFETY: both methods drop the queues' views, and the loan's own, before they return true.
unsafe impl Borrower for Qp {
    fn account(&self) -> &Account {
        &self
            .borrowing
            .as_ref()
            .expect("the pool knows only borrowers")
            .account
    }

    fn handle(&self) -> u32 {
        self.verbs.qp_ex.qp_base.handle.load(Relaxed)
    }

    /// The pool asks only a QP with no receive queue. So with the send queue's lock ours, no holder
    /// of the control lock can be waiting for the pool.
    fn offer_ring(&self, patient: bool, take: &mut dyn FnMut(u64, u32) -> bool) -> bool {
        let Some(mut sq) = Sender::if_idle(self).filter(|_| self.account().returnable) else {
            return false;
        };
        if !sq.cursor().is_drained() {
            return false;
        }
        let control = if patient {
            Some(self.control.lock())
        } else {
            self.control.try_lock()
        };
        let working = |control: &Control| {
            !control.closing && control.loan.as_ref().is_some_and(|loan| !loan.lost)
        };
        let Some(mut control) = control.filter(|control| working(control)) else {
            return false;
        };
        let head = sq.producer.head();
        let taken = take(head, sq.producer.slot_of(head));
        if taken {
            control.loan = None;
            sq.drop_view();
            sq.cursor().spare_ids();
        }
        taken
    }

    fn try_revoke_ring(&self) -> bool {
        let (mut own, mut idle) = (self.own_batch(), Sender::if_idle(self));
        let sq = own.as_deref_mut().or(idle.as_mut());
        let (Some(sq), Some(mut rq)) = (sq, Receiver::if_idle(self)) else {
            return false;
        };
        let Some(mut control) = self.control.try_lock() else {
            return false;
        };
        sq.drop_view();
        rq.drop_view();
        if control.loan.take().is_some_and(|loan| !loan.lost) {
            self.enter_failure(&mut control);
        }
        true
    }
}

/// Whether a post in `state` reaches the device, if the queue takes it at all.
pub fn is_working(state: QpState) -> bool {
    !matches!(state, QpState::RESET | QpState::ERR)
}
