//! Getting a QP a ring: from the free pages, from another QP, by growth, or by waiting.

use std::time::Duration;

use super::ageing::IDLE;
use super::driver::{Attached, Position};
use super::loans::Stage;
use super::pool::{Limit, MOST_COMMANDS, Pool, State};
use super::{Account, Answer, Borrower, Offer};
use crate::errno::{Errno, Result};
use crate::heap::{Ref, try_push};
use crate::log::Log;
use crate::memory::Pages;
use crate::os::{milliseconds, pause};
use crate::sync::Relaxed;

/// How many loans a post looks through for a newcomer's, and how many of those it asks the kernel for.
const NEWCOMER_SEARCH: (usize, usize) = (256, 128);
/// How often an attach grows the pool in a row. Once is enough, unless the ring must be contiguous.
const GROWTHS: u32 = 3;

// How many milliseconds a post waits, by what it waits for.
/// A request takes microseconds, unless it waits for its peer.
const FOR_THE_DEVICE: u64 = 100;
/// A call or two firmware commands, by a thread that may have lost its CPU.
const FOR_A_THREAD: u64 = 1000;
/// The rest of the kernel's second for earlier offers, and then a whole one.
const FOR_AGEING: u64 = 3000;
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// What a QP tells the pool when it wants a ring.
#[derive(Clone, Copy)]
pub struct Request {
    pub qp: Ref<dyn Borrower>,
    pub position: Position,
    /// The QP's place in the kernel's status area.
    pub status_slot: u32,
}

#[derive(Default)]
pub(super) struct Lending {
    /// The handles of the QPs that wait for a ring. Only the first may get one, so none starves.
    waiting: Vec<u32>,
    /// Whether the last post waited for the device in vain. The next then does not.
    stalled: bool,
    /// The loan to ask for next. It goes round them.
    next: usize,
    /// The pool's size when this post could not grow it, and why. openEuler's driver logs each try.
    refused: Option<(u64, Limit)>,
    /// The milliseconds that lending has taken.
    time_spent: u64,
}

impl Lending {
    /// The clock that QPs are judged by stands still during an attach. Otherwise a program with
    /// many QPs could be slowed so much by their attaches that each QP looked idle again.
    pub fn clock(&self, now: u64) -> u64 {
        now.saturating_sub(self.time_spent)
    }
}

/// Why a QP has no ring yet.
enum Delay {
    Queued,
    /// The pool cannot grow, and a ring may come free within so many milliseconds.
    Short(Limit, u64),
    /// A failed QP's thread is still at the pages that the kernel has lent.
    Occupied,
    LockBit,
    Failed(Errno),
}

impl<T: Into<Errno>> From<T> for Delay {
    fn from(errno: T) -> Self {
        Self::Failed(errno.into())
    }
}

type Attempt<T> = std::result::Result<T, Delay>;

impl Pool {
    /// Gets a QP a ring, and has `lay` make its views. That is told whether the pages are as the QP
    /// left them. The QP holds its send queue's lock and its control.
    ///
    /// The pages stay mapped until [`Self::forget`], [`Self::dismiss`], or the [`Borrower`]'s consent.
    pub fn attach<T>(
        &self,
        request: Request,
        log: &Log,
        lay: impl FnOnce(&[Pages], bool) -> Result<T>,
    ) -> Result<T> {
        let handle = request.qp.handle();
        let (mut first_since, mut rest) = (None, SHORTEST_PAUSE);
        let mut state = self.state.lock();
        try_push(&mut state.lending.waiting, handle)?;
        state.lending.refused = None;
        let outcome = loop {
            let (start, first) = (milliseconds(), state.lending.waiting[0] == handle);
            let attempt = match first {
                true => self.try_attach(&mut state, request),
                false => Err(Delay::Queued),
            };
            let now = milliseconds();
            state.lending.time_spent += now - start;
            let waited = match first {
                true => now - *first_since.get_or_insert(start),
                false => 0,
            };
            match attempt {
                Ok(unchanged) => break Ok(unchanged),
                Err(Delay::Failed(errno)) => break Err(errno),
                Err(Delay::LockBit) if waited >= FOR_A_THREAD => break Err(Errno::EBUSY),
                Err(Delay::Occupied) if waited >= FOR_A_THREAD => {
                    self.decline_pages(&mut state, request);
                    break Err(Errno::ENOMEM);
                }
                Err(Delay::Short(limit, patience)) if waited >= patience => {
                    state.lending.stalled = true;
                    break Err(log.refuse(
                        Errno::ENOMEM,
                        format_args!("every ring holds unfinished requests, and {limit}"),
                    ));
                }
                Err(_) => {}
            }
            // Whoever is waited for may be waiting for the lock.
            drop(state);
            pause(rest);
            rest = LONGEST_PAUSE.min(rest * 2);
            state = self.state.lock();
        };
        state.lending.waiting.retain(|&other| other != handle);
        self.schedule_round();
        let (unchanged, mut runs) = (outcome?, Vec::new());
        state.lending.stalled = false;
        let index = state.loans.open(request.qp)?;
        for &extent in state.loans.all[index].extents() {
            try_push(
                &mut runs,
                state.loans.chunks.pages(extent).ok_or(Errno::EIO)?,
            )?;
        }
        lay(&runs, unchanged)
    }

    /// Sends a `command` that makes the kernel take the QP's ring and its status slot. openEuler's
    /// worker keeps no QP alive while it frees one's ring, so it is kept off by the lock bit.
    pub fn end_loan_by<T>(
        &self,
        account: &Account,
        status_slot: u32,
        command: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (start, mut leased) = (milliseconds(), false);
        while !leased && account.detached.load(Relaxed) && milliseconds() < start + FOR_A_THREAD {
            leased = self.driver.try_lease(status_slot);
            if !leased {
                pause(SHORTEST_PAUSE);
            }
        }
        command().inspect_err(|_| {
            if leased {
                self.driver.end_lease(status_slot);
            }
        })
    }

    /// Returns whether the ring is the one that the QP had.
    fn try_attach(&self, state: &mut State, request: Request) -> Attempt<bool> {
        let index = state.loans.open(request.qp)?;
        if state.loans.all[index].stage() == Stage::Lent {
            return Ok(true);
        }
        if !self.driver.try_lease(request.status_slot) {
            return Err(Delay::LockBit);
        }
        state.loans.collect(&self.driver, index);
        let attempt = self.obtain_pages(state, request).and_then(|attached| {
            // Other loans may have been closed meanwhile.
            let index = state.loans.open(request.qp)?;
            let unchanged =
                attached == Attached::AsBefore && state.loans.all[index].stage() == Stage::Detached;
            if unchanged {
                state.loans.renew(index);
            } else {
                self.occupy_pages(state, request, index)?;
            }
            let (displaced, clock) = (
                request.qp.account().displaced.swap(0, Relaxed),
                state.lending.clock(milliseconds()),
            );
            let loan = &mut state.loans.all[index];
            loan.regular = displaced != 0 && clock < displaced + IDLE;
            loan.status_slot = request.status_slot;
            Ok(unchanged)
        });
        if attempt.is_err() {
            self.driver.end_lease(request.status_slot);
        }
        attempt
    }

    /// Makes room as needed, until the kernel has lent the QP its pages.
    fn obtain_pages(&self, state: &mut State, request: Request) -> Attempt<Attached> {
        let (qp, needed) = (request.qp, request.qp.account().bytes());
        let attach = || self.driver.attach(qp.handle(), request.position);
        let index = state.loans.open(qp)?;
        if state.loans.all[index].stage() == Stage::Detached {
            if let Some(attached) = attach()? {
                return Ok(attached);
            }
            // SAFETY: the QP has no view, or it would not be here.
            unsafe { state.loans.take_back(index) };
        }
        let mut growths = 0;
        loop {
            let mut lacking = needed.saturating_sub(state.loans.chunks.free_bytes());
            if lacking == 0 {
                if let Some(attached) = attach()? {
                    return Ok(attached);
                }
                // Those pages are no use: not contiguous, or leaked by openEuler's driver.
                self.shrink_to(state, 0, MOST_COMMANDS);
                lacking = needed;
            } else if self.displace_newcomer(state) {
                continue;
            }
            let size = state.loans.chunks.size;
            let limit = match state.lending.refused {
                Some((refused_at, limit)) if refused_at <= size => limit,
                _ if growths == GROWTHS => Limit::System(Errno(libc::ENOBUFS)),
                _ => match self.grow(state, lacking) {
                    Ok(()) => {
                        growths += 1;
                        continue;
                    }
                    Err(limit) => state.lending.refused.insert((size, limit)).1,
                },
            };
            let Some(patience) = self.squeeze(state) else {
                (growths, state.lending.refused) = (0, None);
                continue;
            };
            // The kernel may have the pages of a QP that has just failed.
            return attach()?.ok_or(Delay::Short(limit, patience));
        }
    }

    /// Takes the ring of a QP that has sent one burst and may never send another, so that a sweep
    /// over many QPs needs few rings. A kernel that ages would not free it in time.
    fn displace_newcomer(&self, state: &mut State) -> bool {
        let (mut looks, mut tries) = NEWCOMER_SEARCH;
        looks = looks.min(state.loans.all.len());
        while !self.driver.ages() && looks != 0 && tries != 0 {
            looks -= 1;
            let index = state.next_loan();
            let loan = &state.loans.all[index];
            if loan.stage() == Stage::Lent && !loan.regular {
                tries -= 1;
                if self.displace(state, index, |offer| !offer.awaited) == Answer::Taken {
                    return true;
                }
            }
        }
        false
    }

    pub(super) fn displace(
        &self,
        state: &mut State,
        index: usize,
        wanted: fn(Offer) -> bool,
    ) -> Answer {
        let answer = state.loans.recall(&self.driver, index, wanted);
        if answer == Answer::Taken {
            let (account, clock) = (
                state.loans.all[index].qp.account(),
                state.lending.clock(milliseconds()),
            );
            account.displaced.store(clock, Relaxed);
            state.loans.settle(index);
        }
        answer
    }

    /// Gets any ring at all back, since a post is about to fail. Failing that, it says for how many
    /// milliseconds it is worth trying.
    fn squeeze(&self, state: &mut State) -> Option<u64> {
        if self.driver.ages() {
            return (!self.squeeze_by_ageing(state)).then_some(FOR_AGEING);
        }
        let mut patience = if state.lending.stalled {
            0
        } else {
            FOR_THE_DEVICE
        };
        for _ in 0..state.loans.all.len() {
            let index = state.next_loan();
            if state.loans.all[index].stage() == Stage::Lent {
                match self.displace(state, index, |_| true) {
                    Answer::Taken => return None,
                    Answer::InUse => patience = FOR_A_THREAD,
                    Answer::Kept => {}
                }
            }
        }
        Some(patience)
    }

    /// Returns whether a ring has come back. Otherwise it offers every one, since a batch takes as
    /// long as a single offer.
    fn squeeze_by_ageing(&self, state: &mut State) -> bool {
        let (all, loans) = (0..state.loans.all.len(), &mut state.loans);
        if all
            .clone()
            .filter(|&index| loans.collect(&self.driver, index))
            .count()
            != 0
        {
            return true;
        }
        if state.may_detach(milliseconds()) {
            for index in all {
                if state.loans.all[index].stage() == Stage::Lent {
                    self.offer_back(state, index);
                }
            }
        }
        false
    }

    /// Learns which pages the QP has been lent, and clears them of any old holder.
    fn occupy_pages(&self, state: &mut State, request: Request, index: usize) -> Attempt<()> {
        // SAFETY: the QP has no view, or it would not be here.
        unsafe { state.loans.take_back(index) };
        let (qp, pages) = (request.qp, request.qp.account().pages());
        let (mut extents, mut known) = (Vec::new(), 0);
        // Most rings are one extent, and a push would make room for four.
        let _ = extents.try_reserve_exact(1);
        while known < pages {
            let found = self
                .driver
                .query(qp.handle(), known)
                .and_then(|mut extent| {
                    extent.pages = extent.pages.min(pages - known);
                    let ours = extent.pages != 0 && state.loans.chunks.pages(extent).is_some();
                    try_push(&mut extents, ours.then_some(extent).ok_or(Errno::EIO)?)?;
                    Ok(extent)
                });
            let extent = found.inspect_err(|_| self.decline_pages(state, request))?;
            known += extent.pages;
            while let Some(old) = state.loans.chunks.holder(extent) {
                let old_index = state.loans.open(old)?;
                let detached = state.loans.all[old_index].stage() == Stage::Detached;
                if !detached && !old.try_revoke_ring() {
                    return Err(Delay::Occupied);
                }
                state.loans.reclaims += u64::from(detached);
                // SAFETY: either way the old holder has no view.
                unsafe { state.loans.take_back(old_index) };
            }
        }
        state.loans.lend(index, extents);
        Ok(())
    }

    /// Offers back pages that the QP cannot use, which would otherwise stay until it next posts.
    fn decline_pages(&self, state: &mut State, request: Request) {
        let offer = Offer {
            send_index: request.position.send / hns_hw::wqe::SEND_WQE_BYTES as u32,
            awaited: false,
            full: false,
        };
        if self
            .driver
            .offer(request.qp.handle(), request.status_slot, offer)
        {
            state.rounds.last_detach = milliseconds();
        }
    }
}

impl State {
    /// Moves on to the next loan, of which there is at least one. A closed loan's place goes to the
    /// newest, which is the least likely to be idle.
    fn next_loan(&mut self) -> usize {
        let index = self.lending.next % self.loans.all.len();
        self.lending.next = index + 1;
        index
    }
}
