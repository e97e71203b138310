//! A QP's side of DCA: getting a ring, and giving it up.

use hns_hw::Layout;
use hns_hw::wqe::{SEND_WQE_BYTES, Sge};

use super::QueuePair;
use crate::abi::qp_state;
use crate::dca::{Borrower, Position};
use crate::errno::{Errno, Result};
use crate::memory::{Ring, WorkQueue};
use crate::sync::{Acquire, Relaxed};

impl QueuePair {
    pub fn borrower(&self) -> &Borrower {
        self.borrower
            .as_deref()
            .expect("the pool knows only borrowers")
    }

    pub fn handle(&self) -> u32 {
        self.verbs.qp_ex.qp_base.handle.get()
    }

    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Makes sure that `queue`, whose lock is held, has somewhere to write.
    #[inline(always)]
    pub(super) fn provide_ring(&self, queue: &WorkQueue) -> Result<()> {
        match &self.borrower {
            Some(borrower) => self.borrow(borrower, queue),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn borrow(&self, borrower: &Borrower, queue: &WorkQueue) -> Result<()> {
        queue.ids.provide()?;
        // A failed QP needs no ring: the device flushes without reading one.
        if borrower.attached.load(Acquire) || self.has_failed() {
            return Ok(());
        }
        let Some(pool) = &self.context.pool else {
            return Ok(());
        };
        let attached = {
            let _held = borrower.commands.hold();
            // The QP's other queue may have got there first.
            if borrower.attached.load(Acquire) {
                Ok(())
            } else {
                pool.attach(self, self.position())
            }
        };
        match attached {
            Err(errno) if errno != Errno::ENOMEM && self.kernel_says_failed() => {
                self.enter(qp_state::ERR);
                Ok(())
            }
            Err(errno) if borrower.returnable && queue.is_drained() => {
                queue.release_ids();
                Err(errno)
            }
            other => other,
        }
    }

    /// Where the device is to go on. A QP that keeps its ring only attaches before its first post.
    fn position(&self) -> Position {
        if !self.borrower().returnable {
            return Position::default();
        }
        Position {
            send: self.send_index() * SEND_WQE_BYTES as u32,
            extended: self.sq.next_extended.get() * Sge::BYTES as u32,
        }
    }

    fn send_index(&self) -> u32 {
        self.sq.queue.head.get() as u32 & self.sq.queue.ids.mask()
    }

    /// Offers the pool the ring of a QP that nobody is using and that has nothing outstanding.
    /// `take` gets the count of requests posted and the ring index, and says whether it took it.
    ///
    /// If `urgent`, a query or a modify that is under way is waited for. With the queue's lock
    /// ours, no holder of the command lock can be waiting for the pool.
    pub fn offer_ring(&self, urgent: bool, take: impl FnOnce(u64, u32) -> bool) -> bool {
        let Some(_queue) = self.sq.queue.lock.try_hold() else {
            return false;
        };
        if !self.sq.queue.is_drained() || self.closing.load(Relaxed) {
            return false;
        }
        let commands = &self.borrower().commands;
        let held = if urgent {
            Some(commands.hold())
        } else {
            commands.try_hold()
        };
        let taken = held.is_some() && take(self.sq.queue.head.get(), self.send_index());
        if taken {
            self.sq.queue.release_ids();
            self.ring.clear();
        }
        taken
    }

    /// Stops the QP from writing to pages that the kernel has lent to another, which shows that it
    /// has failed. Does nothing, and returns false, if another thread is using it.
    pub fn try_revoke_ring(&self) -> bool {
        let locks = [
            &self.sq.queue.lock,
            &self.rq.queue.lock,
            &self.borrower().commands,
        ];
        let held = locks.map(|lock| lock.try_hold());
        let free = held.iter().all(Option::is_some);
        if free {
            self.enter(qp_state::ERR);
            self.ring.clear();
            self.send_flush();
        }
        free
    }

    /// Notes that the kernel has taken the ring, as it does at an error, a reset and the end.
    pub(super) fn surrender_ring(&self) {
        if let (Some(_), Some(pool)) = (&self.borrower, &self.context.pool) {
            pool.forget(self);
            self.ring.clear();
        }
    }
}
