//! Taking back the rings of QPs that have fallen quiet, and giving their memory to the system.
//!
//! The provider has no thread. So a *round* over the loans is made in turns, within whatever verbs
//! the program calls. All times are in milliseconds.

use super::driver::Extent;
use super::loans::Stage;
use super::pool::{MOST_COMMANDS, NEVER, Pool, State};
use super::{Answer, Pace};
use crate::os::milliseconds;
use crate::sync::Relaxed;

/// A QP that has posted nothing for so long gives its ring back. One that sends each second does not.
pub(super) const IDLE: u64 = 1200;
/// The same for joining a batch of DETACHes, rather than waiting for the next. A QP that sends each
/// second is back before the kernel frees its ring.
const IDLE_FOR_A_BATCH: u64 = 2 * ROUND;
pub(super) const ROUND: u64 = 200;
/// openEuler's driver frees rings a second after the last DETACH of any. This lets it do so.
const AGEING: u64 = 1100;
/// How many loans and chunks a turn may look at for each command that it may send.
const LOOKS_PER_COMMAND: usize = 16;
/// Free pages between rings are put up with while they are less than one in so many.
const TOLERATED_WASTE: u64 = 16;

#[derive(Default)]
pub(super) struct Rounds {
    /// The loans, and then the chunks, that the current round has yet to look at.
    loans_left: usize,
    chunks_left: usize,
    under_way: bool,
    started: u64,
    /// Whether the current round may offer rings. Its offers are one batch.
    offers: bool,
    /// Whether it has begun a batch.
    batching: bool,
    pub last_detach: u64,
    /// When a round last found that the kernel had freed a ring.
    last_freed: u64,
}

impl State {
    /// Whether a DETACH now would not put off the freeing of earlier ones. Those that are still
    /// there after their time hold unfinished requests, and are not waited for.
    pub(super) fn may_detach(&self, now: u64) -> bool {
        let (rounds, none_pending) = (&self.rounds, self.loans.count(Stage::Detached) == 0);
        none_pending || now >= (rounds.last_detach + AGEING).max(rounds.last_freed + ROUND)
    }
}

impl Pool {
    /// Takes a turn at the current round, if one is due.
    #[inline(always)]
    pub fn tend(&self) {
        if self.due.load(Relaxed) != NEVER {
            self.tend_at(milliseconds());
        }
    }

    /// The same for a queue that is posting. Returns after how many posts it is to call again.
    #[inline(never)]
    pub fn tend_in_stride(&self, pace: &Pace) -> u64 {
        let now = milliseconds();
        self.tend_at(now);
        pace.look(now, now >= self.due.load(Relaxed)).into()
    }

    #[inline(always)]
    fn tend_at(&self, now: u64) {
        if now >= self.due.load(Relaxed) {
            self.take_turn(now);
        }
    }

    pub(super) fn schedule_round(&self) {
        if self.due.load(Relaxed) == NEVER {
            self.due.store(milliseconds() + ROUND, Relaxed);
        }
    }

    #[cold]
    fn take_turn(&self, now: u64) {
        let Some(mut state) = self.state.try_lock() else {
            return;
        };
        let state = &mut *state;
        if !state.rounds.under_way {
            (state.rounds.offers, state.rounds.batching) = (state.may_detach(now), false);
            state.rounds.loans_left = state.loans.all.len();
            state.rounds.chunks_left = state.loans.chunks.keys();
            (state.rounds.under_way, state.rounds.started) = (true, now);
        }
        let mut effort = 0;
        while effort < MOST_COMMANDS * LOOKS_PER_COMMAND {
            let Some(commands) = self.step(state, now) else {
                state.rounds.under_way = false;
                let at_rest = state.loans.all.is_empty() && !self.is_wasteful(state);
                let next = state.rounds.started + ROUND;
                return self.due.store(if at_rest { NEVER } else { next }, Relaxed);
            };
            effort += 1 + commands * LOOKS_PER_COMMAND;
        }
    }

    /// Returns about how many commands it has sent, or `None` if the round is over.
    fn step(&self, state: &mut State, now: u64) -> Option<usize> {
        // It goes from the last loan to the first, so that closing one moves none that is to come.
        state.rounds.loans_left = state.rounds.loans_left.min(state.loans.all.len());
        if let Some(index) = state.rounds.loans_left.checked_sub(1) {
            state.rounds.loans_left = index;
            return Some(self.look_at_loan(state, index, now));
        }
        if self.shrink(state, 1) != 0 {
            return Some(1);
        }
        let key = state.rounds.chunks_left.checked_sub(1)?;
        state.rounds.chunks_left = key;
        self.is_wasteful(state).then(|| self.evacuate(state, key))
    }

    fn look_at_loan(&self, state: &mut State, index: usize, now: u64) -> usize {
        let (clock, loan) = (state.lending.clock(now), &mut state.loans.all[index]);
        let idle = if state.rounds.batching {
            IDLE_FOR_A_BATCH
        } else {
            IDLE
        };
        if loan.stage() == Stage::Lent {
            let posted = loan.qp.posted();
            let Some((_, since)) = loan.seen.filter(|&(seen, _)| seen == posted) else {
                loan.regular |= loan.seen.replace((posted, clock)).is_some();
                return 0;
            };
            if clock < since + idle || !state.rounds.offers {
                return 0;
            }
            self.offer_back(state, index);
            if state.loans.all[index].stage() == Stage::Detached && !state.rounds.batching {
                (state.rounds.batching, state.rounds.loans_left) = (true, state.loans.all.len());
            }
        } else if state.loans.collect(&self.driver, index) {
            state.rounds.last_freed = now;
        } else if state.loans.all[index].stage() == Stage::Detached {
            return 0;
        }
        state.loans.settle(index);
        1
    }

    pub(super) fn offer_back(&self, state: &mut State, index: usize) {
        if state.loans.recall(&self.driver, index, |_| true) == Answer::Taken {
            state.rounds.last_detach = milliseconds();
        }
    }

    /// Whether the pool could do with a good deal less, if its rings lay closer together.
    fn is_wasteful(&self, state: &State) -> bool {
        let size = state.loans.chunks.size;
        size.saturating_sub(self.floor(state)) >= self.config.unit.max(size / TOLERATED_WASTE)
    }

    /// Frees a chunk that is partly empty, by taking its rings if the device has finished with them.
    /// Their QPs borrow other pages when they next post. Returns how many commands it has sent.
    fn evacuate(&self, state: &mut State, key: usize) -> usize {
        let (bytes, held) = state.loans.chunks.use_of(key);
        // A kernel that ages would give a QP its old ring again.
        if bytes == held || held != 0 && self.driver.ages() {
            return 0;
        }
        let whole = Extent {
            key,
            first: 0,
            pages: usize::MAX,
        };
        let mut commands = 1;
        while let Some(index) = state
            .loans
            .chunks
            .holder(whole)
            .and_then(|qp| qp.account().loan())
        {
            if commands > MOST_COMMANDS || self.displace(state, index, |_| true) != Answer::Taken {
                return commands;
            }
            commands += 1;
        }
        let lacking = self
            .floor(state)
            .saturating_sub(state.loans.chunks.size - bytes);
        if lacking.next_multiple_of(self.config.unit) < bytes && self.grow(state, lacking).is_ok() {
            state.loans.chunks.remove(&self.driver, key);
            self.publish(state);
        }
        commands + 1
    }
}
