//! When the pool lends, takes back, grows and shrinks.

use std::ffi::c_int;
use std::mem::replace;
use std::time::Duration;

use hns_hw::PAGE_SIZE;
use hns_kernel_abi::dca::{LARGEST_RING, NO_SLOT};
use hns_kernel_abi::hns::{AllocContextResp, context_config};

use super::chunks::Chunks;
use super::config::{Config, LARGEST_CHUNK};
use super::driver::{Driver, Extent, Position};
use crate::abi::hnsdv::hnsdv_dca_counters;
use crate::errno::{Errno, Result};
use crate::libibverbs::Library;
use crate::log::Log;
use crate::memory::{Ref, try_push};
use crate::qp::QueuePair;
use crate::sync::{
    AtomicBool, AtomicU32, AtomicU64, Guarded, Mutex, Relaxed, Release, SpinLock, coarse_time,
    yield_now,
};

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

/// What a QP that borrows its ring keeps for the pool.
pub struct Borrower {
    /// Keeps the QP's commands to the kernel apart.
    pub commands: SpinLock,
    pub attached: AtomicBool,
    /// Whether the ring may be given back while the QP works. One with a receive queue may not.
    pub returnable: bool,
    /// The QP's place in the status area, from RTR on.
    pub slot: AtomicU32,
    pages: usize,
    /// The rest is under the pool's lock. This is the QP's index in `State::loans`.
    loan: Guarded<usize>,
    /// The count of attaches until which a return shows that the ring was taken too early.
    busy_until: Guarded<u64>,
}

impl Borrower {
    pub fn new(ring_bytes: usize) -> Self {
        Self {
            commands: SpinLock::new(true),
            attached: AtomicBool::new(false),
            returnable: false,
            slot: AtomicU32::new(NO_SLOT),
            pages: ring_bytes / PAGE_SIZE,
            loan: Guarded::new(0),
            busy_until: Guarded::new(0),
        }
    }

    fn bytes(&self) -> u64 {
        (self.pages * PAGE_SIZE) as u64
    }
}

struct Loan {
    qp: Ref<QueuePair>,
    extents: Vec<Extent>,
    /// The slot whose lock bit we hold.
    lease: Option<u32>,
    /// How many requests the QP had posted when a round last came by.
    posted: u64,
    /// Which round that was. Loans move as others end, so the hand can meet one twice.
    round: u64,
}

#[derive(Default)]
struct State {
    chunks: Chunks,
    /// Those that cannot be returned, then those that can.
    loans: [Vec<Loan>; 2],
    /// Goes round the returnable loans.
    hand: usize,
    /// The loans that the current round has still to look at.
    round_left: usize,
    rounds: u64,
    attaches: u64,
    reclaims: u64,
}

pub struct Pool {
    config: Config,
    state: Mutex<State>,
    /// When `tend` next has work, in milliseconds.
    due: AtomicU64,
    driver: Driver,
}

/// Why the pages that the kernel has lent cannot be used.
enum Setback {
    /// A failed QP's thread is still at them.
    Occupied,
    Failed(Errno),
}

impl<T: Into<Errno>> From<T> for Setback {
    fn from(errno: T) -> Self {
        Self::Failed(errno.into())
    }
}

impl Pool {
    /// `None`, with the reason in the log, if the context has to do without.
    pub fn open(
        library: &'static Library,
        fd: c_int,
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

    /// Gets `qp` a ring. The caller holds its command lock, and the lock of the queue it posts to.
    pub fn attach(&self, qp: &QueuePair, position: Position) -> Result<()> {
        let slot = qp.borrower().slot.load(Relaxed);
        let lease = (qp.borrower().returnable && self.driver.lease(slot)?).then_some(slot);
        let mut tries = 0;
        let errno = loop {
            // The lock is dropped between tries, since the other thread may be waiting for it.
            let outcome = self.try_attach(&mut self.state.lock(), qp, position, lease);
            match outcome {
                Ok(()) => return Ok(()),
                Err(Setback::Failed(errno)) => break errno,
                Err(Setback::Occupied) if tries < REVOKE_TRIES => yield_now(),
                Err(Setback::Occupied) => {
                    self.decline_pages(qp, position);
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

    fn try_attach(
        &self,
        state: &mut State,
        qp: &QueuePair,
        position: Position,
        lease: Option<u32>,
    ) -> std::result::Result<(), Setback> {
        let borrower = qp.borrower();
        state.loans[usize::from(borrower.returnable)].try_reserve(1)?;
        self.obtain_pages(state, qp, position)?;
        let extents = self.occupy_pages(state, qp).inspect_err(|setback| {
            if matches!(setback, Setback::Failed(_)) {
                self.decline_pages(qp, position);
            }
        })?;

        extents
            .iter()
            .for_each(|&extent| state.chunks.assign(extent, Some(Ref::new(qp))));
        let loans = &mut state.loans[usize::from(borrower.returnable)];
        borrower.loan.set(loans.len());
        loans.push(Loan {
            qp: Ref::new(qp),
            extents,
            lease,
            posted: u64::MAX,
            round: 0,
        });
        borrower.attached.store(true, Release);
        state.attaches += 1;
        self.schedule_round();
        Ok(())
    }

    /// Offers back pages that `qp` cannot use, which would otherwise stay until it next posts.
    fn decline_pages(&self, qp: &QueuePair, position: Position) {
        if qp.borrower().returnable {
            let index = position.send / hns_hw::wqe::SEND_WQE_BYTES as u32;
            let _ = self.driver.detach(qp.handle(), index);
        }
    }

    /// Makes room as needed, until the kernel has lent `qp` its pages.
    fn obtain_pages(&self, state: &mut State, qp: &QueuePair, position: Position) -> Result<()> {
        let (needed, mut growths) = (qp.borrower().bytes(), 0);
        let mut spare_others = state.attaches < qp.borrower().busy_until.get();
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
        state.chunks.add(&self.driver, bytes)
    }

    /// Learns which pages `qp` has been lent, clears them of any old holder, and lays its ring.
    fn occupy_pages(
        &self,
        state: &mut State,
        qp: &QueuePair,
    ) -> std::result::Result<Vec<Extent>, Setback> {
        let (mut extents, mut runs, mut known) = (Vec::new(), Vec::new(), 0);
        while known < qp.borrower().pages {
            let mut extent = self.driver.query(qp.handle(), known)?;
            extent.pages = extent.pages.min(qp.borrower().pages - known);
            try_push(
                &mut runs,
                state
                    .chunks
                    .run(extent)
                    .filter(|_| extent.pages != 0)
                    .ok_or(Errno::EIO)?,
            )?;
            try_push(&mut extents, extent)?;
            known += extent.pages;
            while let Some(old) = state.chunks.holder(extent) {
                if !old.try_revoke_ring() {
                    return Err(Setback::Occupied);
                }
                state.end_loan(&old);
            }
        }
        qp.ring().lay_over(&runs)?;
        Ok(extents)
    }

    /// Takes the ring of the next idle QP: one of a few, or if `urgent` any.
    fn reclaim_one(&self, state: &mut State, urgent: bool) -> bool {
        let most = if urgent { usize::MAX } else { SWEEP };
        (0..most.min(state.returnable().len())).any(|_| {
            let taken = self.visit(state, urgent, |_, _| true);
            taken
                .inspect(|qp| qp.borrower().busy_until.set(state.attaches + BUSY_DISTANCE))
                .is_some()
        })
    }

    /// Moves the hand on by one loan, and ends it if its QP is idle and `wanted` agrees.
    fn visit(
        &self,
        state: &mut State,
        urgent: bool,
        wanted: impl FnOnce(&mut Loan, u64) -> bool,
    ) -> Option<Ref<QueuePair>> {
        let hand = if state.hand < state.returnable().len() {
            state.hand
        } else {
            0
        };
        let qp = state.returnable().get(hand)?.qp;
        let taken = qp.offer_ring(urgent, |posted, send_index| {
            if !wanted(&mut state.returnable()[hand], posted)
                || self.driver.detach(qp.handle(), send_index).is_err()
            {
                return false;
            }
            // Within the QP's locks, so that its next post finds the loan ended and the bit free.
            let lease = state.end_loan(&qp).and_then(|loan| loan.lease);
            lease
                .into_iter()
                .for_each(|slot| self.driver.end_lease(slot));
            state.reclaims += 1;
            true
        });
        // An ended loan's place goes to the newest, which is the least likely to be idle.
        state.hand = hand + 1;
        taken.then_some(qp)
    }

    /// Notes that the kernel has taken `qp`'s ring, and its status slot with the lock bit.
    pub fn forget(&self, qp: &QueuePair) {
        let mut state = self.state.lock();
        qp.borrower().slot.store(NO_SLOT, Relaxed);
        if state.end_loan(qp).is_some() {
            self.shrink(&mut state);
        }
    }

    /// Takes back the rings of QPs that have long been idle, and shrinks, if it is time to.
    #[inline(always)]
    pub fn tend(&self) {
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
            self.visit(&mut state, false, |loan, posted| {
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

    fn end_loan(&mut self, qp: &QueuePair) -> Option<Loan> {
        let borrower = qp.borrower();
        if !borrower.attached.swap(false, Relaxed) {
            return None;
        }
        let (loans, index) = (
            &mut self.loans[usize::from(borrower.returnable)],
            borrower.loan.get(),
        );
        let loan = loans.swap_remove(index);
        if let Some(moved) = loans.get(index) {
            moved.qp.borrower().loan.set(index);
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
