//! The rings that are out, and the steps by which one comes back.

use super::chunks::Chunks;
use super::driver::{Driver, Extent};
use super::{Answer, Borrower, Offer};
use crate::errno::Result;
use crate::heap::Ref;
use crate::sync::Relaxed;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The QP may write to its ring. If the kernel ages rings, we hold the QP's lock bit.
    Lent,
    /// The QP has let go of it, but the kernel has yet to, and the device may still be reading it.
    Detached,
    /// The pages are back. The QP still has the `wr_id`s of its last requests.
    Returned,
}

pub struct Loan {
    pub qp: Ref<dyn Borrower>,
    stage: Stage,
    extents: Vec<Extent>,
    /// The QP's place in the kernel's status area.
    pub status_slot: u32,
    /// Whether the QP has shown that it comes back, and so keeps its ring until it falls quiet.
    pub regular: bool,
    /// What [`Borrower::posted`] said when a round last saw it change, and when that was.
    pub seen: Option<(u16, u64)>,
}

impl Loan {
    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }
}

/// The loans, and the memory that they are of. A loan's index changes when another is closed.
#[derive(Default)]
pub struct Loans {
    pub all: Vec<Loan>,
    pub chunks: Chunks,
    /// How many are at each [`Stage`].
    counts: [usize; 3],
    pub attaches: u64,
    pub reclaims: u64,
}

impl Loans {
    pub fn count(&self, stage: Stage) -> usize {
        self.counts[stage as usize]
    }

    fn advance(&mut self, index: usize, stage: Stage) {
        let old = std::mem::replace(&mut self.all[index].stage, stage);
        let detached = &self.all[index].qp.account().detached;
        detached.store(stage == Stage::Detached, Relaxed);
        self.counts[old as usize] -= 1;
        self.counts[stage as usize] += 1;
    }

    /// The index of `qp`'s loan. A new one has no pages.
    pub fn open(&mut self, qp: Ref<dyn Borrower>) -> Result<usize> {
        if let Some(index) = qp.account().loan() {
            return Ok(index);
        }
        self.all.try_reserve(1)?;
        qp.account().set_loan(Some(self.all.len()));
        self.all.push(Loan {
            qp,
            stage: Stage::Returned,
            extents: Vec::new(),
            status_slot: 0,
            regular: false,
            seen: None,
        });
        self.counts[Stage::Returned as usize] += 1;
        Ok(self.all.len() - 1)
    }

    /// Gives a loan that has no pages `extents`, which no other has.
    pub fn lend(&mut self, index: usize, extents: Vec<Extent>) {
        let loan = &mut self.all[index];
        for &extent in &extents {
            self.chunks.assign(extent, Some(loan.qp));
        }
        loan.extents = extents;
        self.attaches += 1;
        self.renew(index);
    }

    pub fn renew(&mut self, index: usize) {
        self.all[index].seen = None;
        self.advance(index, Stage::Lent);
    }

    /// Offers a ring that is lent to the kernel, if `wanted` agrees.
    pub fn recall(&mut self, driver: &Driver, index: usize, wanted: fn(Offer) -> bool) -> Answer {
        let (qp, slot) = (self.all[index].qp, self.all[index].status_slot);
        // The command is sent within the QP's locks, so that it overlaps no other.
        let answer =
            qp.offer_ring(&mut |offer| wanted(offer) && driver.offer(qp.handle(), slot, offer));
        match answer {
            Answer::Taken if driver.ages() => self.advance(index, Stage::Detached),
            Answer::Taken => {
                self.reclaims += 1;
                // SAFETY: the QP has said so.
                unsafe { self.take_back(index) };
            }
            _ => {}
        }
        answer
    }

    /// Sees whether the kernel has freed a ring that is detached.
    pub fn collect(&mut self, driver: &Driver, index: usize) -> bool {
        let loan = &self.all[index];
        let freed = loan.stage == Stage::Detached && !driver.is_attached(loan.status_slot);
        if freed {
            self.reclaims += 1;
            // SAFETY: a QP has no view of a ring that is detached.
            unsafe { self.take_back(index) };
        }
        freed
    }

    /// Notes that the kernel has taken a loan's pages, if it had any.
    ///
    /// # Safety
    ///
    /// The QP has no view of them.
    pub unsafe fn take_back(&mut self, index: usize) {
        let erase = self.all[index].qp.account().by_owner;
        for extent in std::mem::take(&mut self.all[index].extents) {
            if let Some(pages) = self.chunks.pages(extent).filter(|_| erase) {
                // The QP might get them again, and the device find its old WQEs valid.
                // SAFETY: the caller's promise, and no other QP has a view until it is their holder.
                unsafe { pages.start().write_bytes(0, pages.length()) };
            }
            self.chunks.assign(extent, None);
        }
        self.advance(index, Stage::Returned);
    }

    /// Closes a loan whose pages are back, if its QP needs its `wr_id`s no more.
    pub fn settle(&mut self, index: usize) {
        let loan = &self.all[index];
        // SAFETY: that is what the stage means.
        if loan.stage == Stage::Returned && unsafe { loan.qp.try_free_ids() } {
            self.close(index);
        }
    }

    /// Closes a loan whose pages are back.
    pub fn close(&mut self, index: usize) {
        let loan = self.all.swap_remove(index);
        self.counts[loan.stage as usize] -= 1;
        loan.qp.account().set_loan(None);
        if let Some(moved) = self.all.get(index) {
            moved.qp.account().set_loan(Some(index));
        }
    }
}
