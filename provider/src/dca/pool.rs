//! When the pool lends, takes back, grows and shrinks.

use std::ffi::c_int;
use std::mem::replace;
use std::time::Duration;

use hns_kernel_abi::dca::LARGEST_RING;
use hns_kernel_abi::hns::{AllocContextResp, context_config};

use super::Borrower;
use super::chunks::Chunks;
use super::config::{Config, LARGEST_CHUNK};
use super::driver::{Driver, Extent, Position};
use crate::abi::hnsdv::hnsdv_dca_counters;
use crate::errno::{Errno, Result};
use crate::heap::{Ref, try_push};
use crate::libibverbs::Library;
use crate::log::Log;
use crate::memory::{Arena, Pages};
use crate::os::coarse_time;
use crate::sync::{AtomicU64, Mutex, Relaxed, yield_now};

/// A QP that posts nothing between two rounds gives its ring back.
const ROUND: Duration = Duration::from_millis(500);
/// The most QPs that one call looks at, so that no call's cost grows with the pool.
const SWEEP: usize = 256;
/// The most chunks that one call frees.
const SHRINKS: usize = 64;
/// A QP that wants its ring again within this many attaches was busy after all. The pool then
/// grows, rather than have a few QPs take one ring from each other for ever.
const BUSY_DISTANCE: u64 = 32;
/// How often one attach grows the pool. Once is enough, unless the ring must be contiguous.
const GROWTHS: u32 = 3;
/// How long an attach waits for a failed QP's thread to leave the pages that it has been given.
const REVOKE_TRIES: u32 = 10_000;
const NEVER: u64 = u64::MAX;

/// What a QP tells the pool when it wants a ring.
#[derive(Clone, Copy)]
pub struct Request {
    pub qp: Ref<dyn Borrower>,
    pub position: Position,
    /// The QP's place in the kernel's status area.
    pub status_slot: u32,
}

struct Loan {
    qp: Ref<dyn Borrower>,
    extents: Vec<Extent>,
    /// The slot whose lock bit we hold.
    lease: Option<u32>,
    /// How many requests the QP had posted when a round last came by.
    posted: u64,
    /// Which round that was. Loans move as others end, so a round can meet one twice.
    round: u64,
}

#[derive(Default)]
struct State {
    chunks: Chunks,
    /// Those that cannot be returned, then those that can.
    loans: [Vec<Loan>; 2],
    /// The returnable loan to try next. It goes round them.
    next: usize,
    /// The loans that the current round has still to look at.
    round_left: usize,
    rounds: u64,
    attaches: u64,
    reclaims: u64,
}

pub struct Pool {
    config: Config,
    state: Mutex<State>,
    /// When `reclaim_if_due` next has work, in milliseconds.
    due: AtomicU64,
    driver: Driver,
    arena: Ref<Arena>,
}

/// Why the pages that the kernel has lent cannot be used.
enum AttachError {
    /// A failed QP's thread is still at them.
    Occupied,
    Failed(Errno),
}

impl<T: Into<Errno>> From<T> for AttachError {
    fn from(errno: T) -> Self {
        Self::Failed(errno.into())
    }
}

impl Pool {
    /// `None`, with the reason in the log, if the context has to do without.
    pub fn open(
        library: &'static Library,
        fd: c_int,
        arena: Ref<Arena>,
        config: Config,
        reply: &AllocContextResp,
        log: &Log,
    ) -> Option<Self> {
        if reply.config & context_config::DCA == 0 {
            log.note(format_args!(
                "DCA is off, since the kernel driver or the chip does not offer it"
            ));
            return None;
        }
        let explain = |errno: &Errno| {
            log.note(format_args!(
                "DCA is off, since registering a pool fails with errno {}",
                errno.0
            ))
        };
        let driver = Driver::probe(library, fd, reply)
            .inspect_err(explain)
            .ok()?;
        Some(Self {
            config,
            state: Mutex::default(),
            due: AtomicU64::new(NEVER),
            driver,
            arena,
        })
    }

    /// Whether a QP that has not asked to should borrow its ring of `bytes`.
    pub fn takes_unasked(&self, bytes: usize, log: &Log) -> bool {
        let fits = bytes as u64 <= self.config.max.min(LARGEST_RING);
        if self.config.every_qp && !fits {
            log.note(format_args!(
                "a QP keeps its own ring, since {bytes} bytes are over 4 MiB or the DCA pool's maximum"
            ));
        }
        self.config.every_qp && fits
    }

    pub fn counters(&self) -> hnsdv_dca_counters {
        let state = self.state.lock();
        hnsdv_dca_counters {
            pool_size: state.chunks.size,
            free_size: state.chunks.free_bytes(),
            attached_qps: state.loans.iter().map(Vec::len).sum::<usize>() as u64,
            attaches: state.attaches,
            reclaims: state.reclaims,
        }
    }

    pub fn report(&self, log: &Log) {
        let hnsdv_dca_counters {
            pool_size,
            free_size,
            attached_qps,
            attaches,
            reclaims,
        } = self.counters();
        log.note(format_args!(
            "DCA counters: pool_size {pool_size}, free_size {free_size}, attached_qps {attached_qps}, attaches {attaches}, reclaims {reclaims}"
        ));
    }

    /// Gets a QP a ring, and has `lay` make its views of the pages. The QP holds its control lock,
    /// and the lock of the queue that it posts to.
    ///
    /// The pages stay mapped until the loan ends: by [`Self::forget`], or by a [`Borrower`]'s consent.
    pub fn attach<T>(&self, request: Request, lay: impl Fn(&[Pages]) -> Result<T>) -> Result<T> {
        let slot = request.status_slot;
        let lease = (request.qp.account().returnable && self.driver.lease(slot)?).then_some(slot);
        let mut tries = 0;
        let errno = loop {
            // The lock is dropped between tries, since the other thread may be waiting for it.
            let outcome = self.try_attach(&mut self.state.lock(), request, lease, &lay);
            match outcome {
                Ok(views) => return Ok(views),
                Err(AttachError::Failed(errno)) => break errno,
                Err(AttachError::Occupied) if tries < REVOKE_TRIES => yield_now(),
                Err(AttachError::Occupied) => {
                    self.decline_pages(&*request.qp, request.position);
                    break Errno::ENOMEM;
                }
            }
            tries += 1;
        };
        lease
            .into_iter()
            .for_each(|slot| self.driver.end_lease(slot));
        Err(errno)
    }

    fn try_attach<T>(
        &self,
        state: &mut State,
        Request { qp, position, .. }: Request,
        lease: Option<u32>,
        lay: impl Fn(&[Pages]) -> Result<T>,
    ) -> std::result::Result<T, AttachError> {
        let account = qp.account();
        state.loans[usize::from(account.returnable)].try_reserve(1)?;
        self.obtain_pages(state, &*qp, position)?;
        let (extents, views) = self.occupy_pages(state, &*qp, lay).inspect_err(|error| {
            if matches!(error, AttachError::Failed(_)) {
                self.decline_pages(&*qp, position);
            }
        })?;

        extents
            .iter()
            .for_each(|&extent| state.chunks.assign(extent, Some(qp)));
        let loans = &mut state.loans[usize::from(account.returnable)];
        account.set_loan(Some(loans.len()));
        loans.push(Loan {
            qp,
            extents,
            lease,
            posted: u64::MAX,
            round: 0,
        });
        state.attaches += 1;
        self.schedule_round();
        Ok(views)
    }

    /// Offers back pages that `qp` cannot use, which would otherwise stay until it next posts.
    fn decline_pages(&self, qp: &dyn Borrower, position: Position) {
        if qp.account().returnable {
            let index = position.send / hns_hw::wqe::SEND_WQE_BYTES as u32;
            let _ = self.driver.detach(qp.handle(), index);
        }
    }

    /// Makes room as needed, until the kernel has lent `qp` its pages.
    fn obtain_pages(&self, state: &mut State, qp: &dyn Borrower, position: Position) -> Result<()> {
        let (needed, mut growths) = (qp.account().bytes(), 0);
        let mut spare_others = state.attaches < qp.account().busy_until.load(Relaxed);
        loop {
            // Free bytes may be no use to the kernel: it knows of scattered runs, and of its ageing.
            if state.chunks.free_bytes() >= needed
                && self.driver.attach(qp.handle(), position)? != 0
            {
                return Ok(());
            }
            if !spare_others && self.reclaim_one(state, false) {
                continue;
            }
            growths += 1;
            if growths <= GROWTHS && self.grow(state, needed).is_ok() {
                continue;
            }
            spare_others = false;
            // The post is about to fail, which is worth a look at every QP.
            if !self.reclaim_one(state, true) {
                // The kernel may yet have the pages of a QP that has failed without our knowing.
                let may_have = state.chunks.free_bytes() < needed && state.chunks.size >= needed;
                return (may_have && self.driver.attach(qp.handle(), position)? != 0)
                    .then_some(())
                    .ok_or(Errno::ENOMEM);
            }
        }
    }

    fn grow(&self, state: &mut State, needed: u64) -> Result<()> {
        let room = self.config.max.saturating_sub(state.chunks.size);
        let bytes = needed
            .next_multiple_of(self.config.unit)
            .min(room)
            .min(LARGEST_CHUNK);
        if bytes == 0 || bytes + state.chunks.free_bytes() < needed {
            return Err(Errno::ENOMEM);
        }
        state.chunks.add(&self.driver, self.arena, bytes)
    }

    /// Learns which pages `qp` has been lent, clears them of any old holder, and lays its ring.
    fn occupy_pages<T>(
        &self,
        state: &mut State,
        qp: &dyn Borrower,
        lay: impl Fn(&[Pages]) -> Result<T>,
    ) -> std::result::Result<(Vec<Extent>, T), AttachError> {
        let (mut extents, mut runs, mut known) = (Vec::new(), Vec::new(), 0);
        while known < qp.account().pages {
            let mut extent = self.driver.query(qp.handle(), known)?;
            extent.pages = extent.pages.min(qp.account().pages - known);
            try_push(
                &mut runs,
                state
                    .chunks
                    .pages(extent)
                    .filter(|_| extent.pages != 0)
                    .ok_or(Errno::EIO)?,
            )?;
            try_push(&mut extents, extent)?;
            known += extent.pages;
            while let Some(old) = state.chunks.holder(extent) {
                if !old.try_revoke_ring() {
                    return Err(AttachError::Occupied);
                }
                state.end_loan(&*old);
            }
        }
        Ok((extents, lay(&runs)?))
    }

    /// Takes the ring of the next idle QP: one of a few, or if `must_succeed` any at all.
    fn reclaim_one(&self, state: &mut State, must_succeed: bool) -> bool {
        let most = if must_succeed { usize::MAX } else { SWEEP };
        (0..most.min(state.returnable().len())).any(|_| {
            let taken = self.try_next_loan(state, must_succeed, |_, _| true);
            taken
                .inspect(|qp| {
                    qp.account()
                        .busy_until
                        .store(state.attaches + BUSY_DISTANCE, Relaxed)
                })
                .is_some()
        })
    }

    /// Moves on to the next returnable loan, and ends it if its QP is idle and `wanted` agrees.
    fn try_next_loan(
        &self,
        state: &mut State,
        must_succeed: bool,
        wanted: impl Fn(&mut Loan, u64) -> bool,
    ) -> Option<Ref<dyn Borrower>> {
        let index = if state.next < state.returnable().len() {
            state.next
        } else {
            0
        };
        let qp = state.returnable().get(index)?.qp;
        let taken = qp.offer_ring(must_succeed, &mut |posted, send_index| {
            if !wanted(&mut state.returnable()[index], posted)
                || self.driver.detach(qp.handle(), send_index).is_err()
            {
                return false;
            }
            // Within the QP's locks, so that its next post finds the loan ended and the bit free.
            let lease = state.end_loan(&*qp).and_then(|loan| loan.lease);
            lease
                .into_iter()
                .for_each(|slot| self.driver.end_lease(slot));
            state.reclaims += 1;
            true
        });
        // An ended loan's place goes to the newest, which is the least likely to be idle.
        state.next = index + 1;
        taken.then_some(qp)
    }

    /// Notes that the kernel has taken `qp`'s ring, and its status slot with the lock bit.
    ///
    /// # Safety
    ///
    /// `qp` no longer uses any view of the pages.
    pub unsafe fn forget(&self, qp: &dyn Borrower) {
        let mut state = self.state.lock();
        if state.end_loan(qp).is_some() {
            self.shrink(&mut state);
        }
    }

    /// Takes back the rings of QPs that have long been idle, and shrinks, if it is time to.
    #[inline(always)]
    pub fn reclaim_if_due(&self) {
        let due = self.due.load(Relaxed);
        if due != NEVER && coarse_time().as_millis() as u64 >= due {
            self.go_round();
        }
    }

    #[cold]
    pub(crate) fn go_round(&self) {
        let Some(mut state) = self.state.try_lock() else {
            return;
        };
        if state.round_left == 0 {
            state.round_left = state.returnable().len();
            state.rounds += 1;
        }
        let round = state.rounds;
        for _ in 0..state.round_left.min(SWEEP) {
            state.round_left -= 1;
            self.try_next_loan(&mut state, false, |loan, posted| {
                replace(&mut loan.round, round) != round
                    && replace(&mut loan.posted, posted) == posted
            });
        }
        // Until the round is over and the pool has shrunk, the next call goes on with it.
        if state.round_left == 0 && self.shrink(&mut state) {
            self.due.store(NEVER, Relaxed);
            if !state.returnable().is_empty() || self.reserve(&state).is_some() {
                self.schedule_round();
            }
        }
    }

    fn schedule_round(&self) {
        if self.due.load(Relaxed) == NEVER {
            self.due
                .store((coarse_time() + ROUND).as_millis() as u64, Relaxed);
        }
    }

    /// The free bytes that the kernel must keep, if by our count a chunk can go.
    fn reserve(&self, state: &State) -> Option<u64> {
        let chunks = &state.chunks;
        // The kernel picks the chunk, so the minimum must survive the loss of the largest.
        let keep = match self.config.min? {
            0 => 0,
            min => min.saturating_add(chunks.largest).saturating_sub(1),
        };
        (chunks.unused != 0 && chunks.free_bytes() > keep).then_some(keep)
    }

    /// Returns whether it has done all that can be done for now.
    fn shrink(&self, state: &mut State) -> bool {
        let done = (0..SHRINKS).any(|_| {
            self.reserve(state)
                .and_then(|keep| state.chunks.shrink(&self.driver, keep))
                .is_none()
        });
        if self.reserve(state).is_some() {
            self.schedule_round();
        }
        done
    }
}

impl State {
    fn returnable(&mut self) -> &mut Vec<Loan> {
        &mut self.loans[usize::from(true)]
    }

    fn end_loan(&mut self, qp: &dyn Borrower) -> Option<Loan> {
        let account = qp.account();
        let (index, loans) = (
            account.loan()?,
            &mut self.loans[usize::from(account.returnable)],
        );
        account.set_loan(None);
        let loan = loans.swap_remove(index);
        if let Some(moved) = loans.get(index) {
            moved.qp.account().set_loan(Some(index));
        }
        loan.extents
            .iter()
            .for_each(|&extent| self.chunks.assign(extent, None));
        Some(loan)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.state.lock().chunks.close(&self.driver);
    }
}
