//! All that the pool knows of a QP.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use hns_hw::PAGE_SIZE;

const NO_LOAN: usize = usize::MAX;

/// A QP that borrows its ring. The pool calls it with its own lock held, from any thread.
///
/// # Safety
///
/// When a method returns true, the QP has dropped every view of its pages.
pub unsafe trait Borrower: Sync {
    fn account(&self) -> &Account;

    /// The QP's name in commands to the kernel.
    fn handle(&self) -> u32;

    /// Offers the ring, if nobody is using the QP and it has nothing outstanding. `take` gets the
    /// count of requests posted and the ring index, and says whether it took it.
    ///
    /// If `patient`, a query or a modify that is under way is waited for.
    fn offer_ring(&self, patient: bool, take: &mut dyn FnMut(u64, u32) -> bool) -> bool;

    /// Stops the QP from writing to pages that the kernel has lent to another, which shows that it
    /// has failed. Does nothing, and returns false, if another thread is using it.
    fn try_revoke_ring(&self) -> bool;
}

/// What a borrower keeps on the pool's behalf. It changes only under the pool's lock.
pub struct Account {
    /// Whether the ring may be given back while the QP works. One with a receive queue may not.
    pub returnable: bool,
    pub(super) pages: usize,
    /// The QP's index among the pool's loans.
    loan: AtomicUsize,
    /// The count of attaches until which a return shows that the ring was taken too early.
    pub(super) busy_until: AtomicU64,
}

impl Account {
    pub fn new(ring_bytes: usize) -> Self {
        Self {
            returnable: false,
            pages: ring_bytes / PAGE_SIZE,
            loan: AtomicUsize::new(NO_LOAN),
            busy_until: AtomicU64::new(0),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        (self.pages * PAGE_SIZE) as u64
    }

    pub(super) fn loan(&self) -> Option<usize> {
        Some(self.loan.load(Relaxed)).filter(|&index| index != NO_LOAN)
    }

    pub(super) fn set_loan(&self, index: Option<usize>) {
        self.loan.store(index.unwrap_or(NO_LOAN), Relaxed);
    }
}
