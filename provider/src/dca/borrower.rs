//! All that the pool knows of a QP.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use hns_hw::PAGE_SIZE;

const NO_LOAN: u32 = u32::MAX;

/// A ring that nobody is writing to.
#[derive(Clone, Copy)]
pub struct Offer {
    /// The slot of the QP's next request.
    pub send_index: u32,
    /// Whether the program has yet to poll a completion that it asked for.
    pub awaited: bool,
    /// Whether every slot is outstanding. The ring's indices then look as they do when none is.
    pub full: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Taken,
    /// It was offered and left, or a batch is open on it.
    Kept,
    /// Another thread is within a call on the QP.
    InUse,
}

/// A QP that borrows its ring. The pool calls it with its own lock held, from any thread.
///
/// # Safety
///
/// After [`Answer::Taken`], and a revocation that succeeds, the QP has no view of its pages.
pub unsafe trait Borrower: Sync {
    fn account(&self) -> &Account;

    /// The QP's name in commands to the kernel.
    fn handle(&self) -> u32;

    /// A number that changes as the QP posts.
    fn posted(&self) -> u16;

    /// Offers the ring to `take`, which may send a command for the QP, and says whether it took it.
    fn offer_ring(&self, take: &mut dyn FnMut(Offer) -> bool) -> Answer;

    /// Frees the memory for the `wr_id`s unless a completion may still need it, and says whether it has.
    ///
    /// # Safety
    ///
    /// The kernel has taken the QP's last ring.
    unsafe fn try_free_ids(&self) -> bool;

    /// Stops the QP from writing to pages that the kernel has lent to another, which shows that it
    /// has failed. Does nothing, and returns false, if another thread is using it.
    fn try_revoke_ring(&self) -> bool;
}

/// What a borrower keeps on the pool's behalf. It changes only under the pool's lock.
pub struct Account {
    /// When, by the pool's clock, its ring last went to another QP; 0 if never.
    pub(super) displaced: AtomicU64,
    /// The QP's index among the pool's loans.
    loan: AtomicU32,
    pages: u16,
    /// Whether the kernel may be freeing its ring at any moment.
    pub(super) detached: AtomicBool,
    /// Whether the device may run a WQE that it finds in the ring, with no doorbell.
    pub by_owner: bool,
}

impl Account {
    /// For a ring that [`super::Pool::enrol`] has accepted.
    pub(super) fn new(ring_bytes: u64) -> Self {
        Self {
            displaced: AtomicU64::new(0),
            loan: AtomicU32::new(NO_LOAN),
            pages: (ring_bytes / PAGE_SIZE as u64) as u16,
            detached: AtomicBool::new(false),
            by_owner: false,
        }
    }

    pub(super) fn pages(&self) -> usize {
        self.pages.into()
    }

    pub(super) fn bytes(&self) -> u64 {
        (self.pages() * PAGE_SIZE) as u64
    }

    pub(super) fn loan(&self) -> Option<usize> {
        let index = self.loan.load(Relaxed);
        (index != NO_LOAN).then_some(index as usize)
    }

    pub(super) fn set_loan(&self, index: Option<usize>) {
        self.loan
            .store(index.map_or(NO_LOAN, |index| index as u32), Relaxed);
    }
}
