//! The pool: its borrowers, its size and its figures. `lending` and `ageing` have its policy.

use std::ffi::c_int;
use std::fmt;

use hns_kernel_abi::dca::LARGEST_RING;
use hns_kernel_abi::hns::{AllocContextResp, context_config};

use super::ageing::Rounds;
use super::config::{Config, LARGEST_CHUNK};
use super::driver::Driver;
use super::lending::Lending;
use super::loans::{Loans, Stage};
use super::{Account, Borrower};
use crate::abi::hnsdv::hnsdv_dca_counters;
use crate::board::Board;
use crate::errno::{Errno, Result};
use crate::health::ResetWatch;
use crate::heap::{Ref, try_push};
use crate::libibverbs::Library;
use crate::log::Log;
use crate::memory::Arena;
use crate::os::page_size;
use crate::sync::{AtomicU64, Mutex};

/// How many rings or chunks a turn deals with, so that a call's cost does not grow with the pool.
pub(super) const MOST_COMMANDS: usize = 256;
pub(super) const NEVER: u64 = u64::MAX;

pub struct Pool {
    pub(super) config: Config,
    pub(super) state: Mutex<State>,
    /// When a round next has work, in milliseconds.
    pub(super) due: AtomicU64,
    pub(super) driver: Driver,
    arena: Ref<Arena>,
    board: Option<Board>,
}

#[derive(Default)]
pub(super) struct State {
    pub loans: Loans,
    pub demand: Demand,
    pub rounds: Rounds,
    pub lending: Lending,
}

/// The rings of the borrowers that exist.
#[derive(Default)]
pub(super) struct Demand {
    /// Each size in bytes, and how many QPs have it.
    sizes: Vec<(u64, usize)>,
    total: u64,
    peak: u64,
}

impl Demand {
    fn add(&mut self, bytes: u64) -> Result<()> {
        match self.sizes.iter_mut().find(|(size, _)| *size == bytes) {
            Some((_, count)) => *count += 1,
            None => try_push(&mut self.sizes, (bytes, 1))?,
        }
        self.total += bytes;
        self.peak = self.peak.max(self.total);
        Ok(())
    }

    fn remove(&mut self, bytes: u64) {
        self.sizes.retain_mut(|(size, count)| {
            *count -= usize::from(*size == bytes);
            *count != 0
        });
        self.total -= bytes;
    }

    pub fn largest(&self) -> u64 {
        self.sizes.iter().map(|&(size, _)| size).max().unwrap_or(0)
    }
}

/// What keeps the pool from growing.
#[derive(Clone, Copy)]
pub(super) enum Limit {
    Maximum(u64),
    System(Errno),
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Maximum(bytes) => write!(
                f,
                "the DCA pool's maximum is {bytes} bytes (HNS_DCA_MAX_SIZE, or dca_max_size)"
            ),
            Self::System(Errno(errno)) => write!(
                f,
                "the DCA pool gets no more locked memory (errno {errno}; see ulimit -l)"
            ),
        }
    }
}

impl Pool {
    /// `None`, with the reason in the log, if the context has to do without.
    pub fn open(
        library: &'static Library,
        fd: c_int,
        arena: Ref<Arena>,
        reset: ResetWatch,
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
                "DCA is off, since setting up a pool fails with errno {}",
                errno.0
            ))
        };
        let driver = Driver::probe(library, fd, reset, reply)
            .inspect_err(explain)
            .ok()?;
        Some(Self {
            config,
            state: Mutex::default(),
            due: AtomicU64::new(NEVER),
            driver,
            arena,
            board: Board::new(log.device()).ok(),
        })
    }

    /// Whether a QP is to borrow its send ring, of `ring` bytes. Its receive queue has `receives`
    /// bytes. A QP that has `asked` to borrow is refused if it never could.
    pub fn takes(&self, asked: bool, ring: u64, receives: u64, log: &Log) -> Result<bool> {
        if !asked && !self.config.every_qp {
            return Ok(false);
        }
        if receives != 0 && !self.driver.keeps_receives() {
            log.note(format_args!(
                "a QP keeps its own ring, since this kernel could never take back one with a receive queue"
            ));
            return Ok(false);
        }
        let refuse = |why: fmt::Arguments<'_>| {
            let outcome = if asked { "cannot borrow" } else { "keeps" };
            log.note(format_args!(
                "a QP {outcome} its ring of {ring} bytes: {why}"
            ));
            if asked { Err(Errno::EINVAL) } else { Ok(false) }
        };
        if ring + receives > LARGEST_RING {
            refuse(format_args!("a borrower's queues have at most 4 MiB"))
        } else if ring > self.config.max {
            refuse(format_args!("{}", Limit::Maximum(self.config.max)))
        } else {
            Ok(true)
        }
    }

    /// Opens the account of a QP that the pool [takes](Self::takes). From now on the pool is large
    /// enough for its ring, so that no limit can ever keep the QP from sending.
    pub fn enrol(&self, ring: u64, log: &Log) -> Result<Account> {
        let state = &mut *self.state.lock();
        state.demand.add(ring)?;
        if let Err(limit) = self.grow(state, ring.saturating_sub(state.loans.chunks.size)) {
            state.demand.remove(ring);
            let errno = match limit {
                Limit::System(errno) => errno,
                Limit::Maximum(_) => Errno::ENOMEM,
            };
            return Err(log.refuse(
                errno,
                format_args!("create_qp: there is no room for a ring of {ring} bytes: {limit}"),
            ));
        }
        self.publish(state);
        Ok(Account::new(ring))
    }

    /// Gives a new QP's receive queue the pages at `address`.
    ///
    /// # Safety
    ///
    /// They are that queue's for the QP's life.
    pub unsafe fn keep_receives(&self, qp: &dyn Borrower, address: u64) -> Result<()> {
        self.driver.keep_receives(qp.handle(), address)
    }

    /// Notes that the kernel has taken the QP's ring, and its status slot with the lock bit.
    ///
    /// # Safety
    ///
    /// The QP no longer uses any view of the pages.
    pub unsafe fn forget(&self, account: &Account) {
        let state = &mut *self.state.lock();
        if let Some(index) = account.loan() {
            // SAFETY: the caller's promise.
            unsafe { state.loans.take_back(index) };
            self.shrink(state, MOST_COMMANDS);
        }
    }

    /// Closes an account.
    ///
    /// # Safety
    ///
    /// The kernel does not have the QP, which is not used again.
    pub unsafe fn dismiss(&self, account: &Account) {
        let state = &mut *self.state.lock();
        if let Some(index) = account.loan() {
            // SAFETY: the caller's promise.
            unsafe { state.loans.take_back(index) };
            state.loans.close(index);
        }
        state.demand.remove(account.bytes());
        self.shrink(state, MOST_COMMANDS);
        self.schedule_round();
    }

    /// Adds at least `bytes`: in whole units, or under a limit in whole pages.
    pub(super) fn grow(&self, state: &mut State, bytes: u64) -> std::result::Result<(), Limit> {
        let chunks = &mut state.loans.chunks;
        let room = self
            .config
            .max
            .saturating_sub(chunks.size)
            .min(LARGEST_CHUNK);
        let least = bytes.next_multiple_of(page_size() as u64);
        if least > room {
            return Err(Limit::Maximum(self.config.max));
        }
        let whole = bytes.next_multiple_of(self.config.unit).min(room);
        let mut add = |bytes| chunks.add(&self.driver, self.arena, bytes);
        if bytes != 0 {
            add(whole)
                .or_else(|errno| {
                    if least < whole {
                        add(least)
                    } else {
                        Err(errno)
                    }
                })
                .map_err(Limit::System)?;
            self.publish(state);
        }
        Ok(())
    }

    /// The size below which the pool does not shrink now.
    pub(super) fn floor(&self, state: &State) -> u64 {
        let reserve = self.config.min.unwrap_or(u64::MAX);
        (state.loans.chunks.held_bytes.saturating_add(reserve)).max(state.demand.largest())
    }

    /// Frees some of the `most` chunks that fell unused last. Returns how many.
    pub(super) fn shrink(&self, state: &mut State, most: usize) -> usize {
        self.shrink_to(state, self.floor(state), most)
    }

    /// The same, down to `floor` bytes.
    pub(super) fn shrink_to(&self, state: &mut State, floor: u64, most: usize) -> usize {
        let chunks = &mut state.loans.chunks;
        let places = (0..chunks.unused().len()).rev().take(most);
        let freed = places
            .filter(|&place| {
                let key = chunks.unused()[place];
                chunks.size - chunks.use_of(key).0 >= floor && chunks.remove(&self.driver, key)
            })
            .count();
        self.publish(state);
        freed
    }

    pub(super) fn publish(&self, State { loans, demand, .. }: &State) {
        let (size, peak) = (loans.chunks.size, loans.chunks.peak);
        if let Some(board) = &self.board {
            board.show(size, peak, demand.total.saturating_sub(size));
        }
    }

    pub fn counters(&self) -> hnsdv_dca_counters {
        let loans = &mut self.state.lock().loans;
        if loans.count(Stage::Detached) != 0 {
            (0..loans.all.len()).for_each(|index| _ = loans.collect(&self.driver, index));
        }
        hnsdv_dca_counters {
            pool_size: loans.chunks.size,
            free_size: loans.chunks.free_bytes(),
            attached_qps: (loans.count(Stage::Lent) + loans.count(Stage::Detached)) as u64,
            attaches: loans.attaches,
            reclaims: loans.reclaims,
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
        let state = self.state.lock();
        let peak = state.loans.chunks.peak;
        let saved = state.demand.peak.saturating_sub(peak);
        log.note(format_args!(
            "DCA counters: pool_size {pool_size}, free_size {free_size}, attached_qps {attached_qps}, attaches {attaches}, reclaims {reclaims}, peak_size {peak}, saved_at_peak {saved}"
        ));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.state.lock().loans.chunks.close(&self.driver);
    }
}
