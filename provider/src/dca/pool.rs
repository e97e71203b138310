//! The pool: its lock, its QPs and its counters.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use hns_kernel_abi::dca::Obstacle;
use hns_kernel_abi::hns::{AllocContextResp, context_config};
use hns_kernel_abi::registry;

use super::chunks::Chunks;
use super::driver::{self, Driver, File};
use super::policy::Waiter;
use super::reclaim::{NEVER, Schedule};
use super::ring::Entry;
use super::size::Limit;
use super::statistics::Statistics;
use super::{Config, PoolLink, PooledQp};
use crate::abi::hnsdv::hnsdv_dca_counters;
use crate::device_state::ResetWatch;
use crate::errno::{Errno, Result};
use crate::heap::{Owned, Ref, try_box};
use crate::log::Log;
use crate::memory::{Arena, ArenaVec, Pages};
use crate::os::{Process, SignalsBlocked};
use crate::sync::Mutex;

pub struct Pool {
    /// The state, and the arena that holds its tables and so must outlive it. A forked child neither uses
    /// nor drops them: the tables are zeros there, and a thread that no longer exists may hold a lock.
    inner: ManuallyDrop<(Mutex<State>, Owned<Arena>)>,
    process: Process,
    /// When there is next work to do, in milliseconds.
    pub(super) due: AtomicU64,
    /// How many threads are waiting for the lock. Reclaiming is put off while there are any.
    contenders: AtomicU32,
}

pub(super) struct State {
    pub config: Config,
    pub arena: Ref<Arena>,
    pub reset: ResetWatch,
    pub chunks: Chunks,
    /// An entry's index changes when another is closed.
    pub entries: ArenaVec<Entry>,
    /// Dropped after the entries, whose lock bits point into its status area.
    pub driver: Box<dyn Driver>,
    pub waiters: ArenaVec<Waiter>,
    /// Each size that the QPs' rings have, in bytes, and how many have it.
    pub ring_sizes: ArenaVec<(u64, u64)>,
    pub schedule: Schedule,
    pub statistics: Statistics,
}

impl Pool {
    /// Fails with EOPNOTSUPP if the kernel driver or the chip does not offer DCA.
    pub fn open(
        file: File,
        reset: ResetWatch,
        config: Config,
        reply: &AllocContextResp,
        listed: Ref<registry::Context>,
    ) -> Result<Self> {
        if reply.config & context_config::DCA == 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let owned_arena = Owned::from(try_box(Arena::for_pool())?);
        // SAFETY: the arena is boxed, and `inner` drops it after the state, which has every copy of this `Ref`.
        let arena = unsafe { Ref::new(&*owned_arena) };
        let driver = driver::probe(file, reset, reply)?;
        let statistics = Statistics::new(listed, config.max, driver.keeps_receives());
        let state = State {
            config,
            arena,
            reset,
            chunks: Chunks::new(arena),
            entries: ArenaVec::new_in(arena),
            driver,
            waiters: ArenaVec::new_in(arena),
            ring_sizes: ArenaVec::new_in(arena),
            schedule: Schedule::default(),
            statistics,
        };
        Ok(Self {
            inner: ManuallyDrop::new((Mutex::new(state), owned_arena)),
            process: Process::current(),
            due: AtomicU64::new(NEVER),
            contenders: AtomicU32::new(0),
        })
    }

    /// Runs `work` under the lock. Fails with EOPNOTSUPP in a forked child.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> Result<T> {
        let signals = self.process.is_current().then(SignalsBlocked::new);
        let _signals = signals.ok_or(Errno::EOPNOTSUPP)?;
        self.contenders.fetch_add(1, Relaxed);
        let mut state = self.inner.0.lock();
        self.contenders.fetch_sub(1, Relaxed);
        Ok(self.run(&mut state, work))
    }

    /// Runs `work` under the lock, unless another thread holds the lock or is waiting for it.
    pub(super) fn if_free(&self, work: impl FnOnce(&mut State)) {
        if !self.process.is_current() {
            self.due.store(NEVER, Relaxed);
        } else if self.contenders.load(Relaxed) == 0 {
            let _signals = SignalsBlocked::new();
            if let Some(mut state) = self.inner.0.try_lock() {
                self.run(&mut state, work);
            }
        }
    }

    fn run<T>(&self, state: &mut State, work: impl FnOnce(&mut State) -> T) -> T {
        let result = work(state);
        self.due.store(state.next_work(), Relaxed);
        state.statistics.publish(state.chunks.size, state.demand());
        result
    }

    /// Whether a QP is to take its send ring, of `ring` bytes, from the pool. Its receive queue has `receives`
    /// bytes. Fails with EINVAL if the program has `asked` for DCA and the ring could never fit.
    pub fn should_pool(&self, asked: bool, ring: u64, receives: u64, log: &Log) -> Result<bool> {
        let decline = |refuse: bool, why: &dyn fmt::Display| {
            log.note(format_args!("DCA has no ring of {ring} bytes: {why}"));
            (!refuse).then_some(false).ok_or(Errno::EINVAL)
        };
        let Ok((config, keeps)) = self.with(|state| (state.config, state.driver.keeps_receives()))
        else {
            return decline(false, &"the pool is the parent process's");
        };
        match Obstacle::of(ring, receives, keeps, config.max) {
            _ if !asked && !config.every_qp => Ok(false),
            Some(Obstacle::ReceiveQueue) => decline(
                false,
                &"this kernel could never take back one with a receive queue",
            ),
            Some(Obstacle::TooLarge) => decline(asked, &"its QP's queues have over 4 MiB"),
            Some(Obstacle::OverLimit) => decline(asked, &Limit::Maximum(config.max)),
            None => Ok(true),
        }
    }

    /// Adds a QP that [is to use the pool](Self::should_pool). From now on the pool is large enough for its
    /// ring, so that no limit can ever keep the QP from sending.
    pub fn add_qp(&self, ring: u64, log: &Log) -> Result<()> {
        self.with(|state| {
            state.ring_sizes.try_reserve(1)?;
            state.count_ring(ring, 1);
            let lacking = ring.saturating_sub(state.chunks.size);
            if let Some(Err(limit)) = (lacking != 0).then(|| state.grow(lacking, ring)) {
                state.count_ring(ring, -1);
                log.note(format_args!("create_qp: no room for its ring: {limit}"));
                return Err(Errno::ENOMEM);
            }
            Ok(())
        })?
    }

    /// Gives a new QP's receive queue its `pages`.
    ///
    /// # Safety
    ///
    /// `pages` stay allocated to the QP's receive queue until the QP is destroyed.
    pub unsafe fn keep_receives(&self, qp: &dyn PooledQp, pages: Pages) -> Result<()> {
        // SAFETY: our caller keeps the pages for this QP's receive queue until the QP is destroyed.
        self.with(|state| unsafe { state.driver.keep_receives(qp.handle(), pages) })?
    }

    /// Removes a QP, and gives back what memory only it needed. `free_ids` is given the pool's arena.
    ///
    /// # Safety
    ///
    /// The kernel has destroyed the QP or never created it, and the QP is not used again.
    pub unsafe fn remove_qp(&self, link: &PoolLink, free_ids: impl FnOnce(&Arena)) {
        let _ = self.with(|state| {
            if let Some(index) = link.entry() {
                // SAFETY: the QP is not used again, so neither is its view.
                unsafe { state.take_back(index) };
                state.close_entry(index);
            }
            free_ids(&state.arena);
            state.count_ring(link.bytes(), -1);
            state.reclaim(super::reclaim::COMMANDS_IN_A_CALL, 0);
        });
    }

    pub fn counters(&self) -> Result<hnsdv_dca_counters> {
        self.with(|state| state.counters())
    }

    pub fn report(&self, log: &Log) {
        let _ = self.with(|state| state.statistics.report(&state.counters(), log));
    }
}

impl State {
    /// Adds `change` to the count of rings of `bytes`. For a new size, the caller has reserved room.
    fn count_ring(&mut self, bytes: u64, change: i64) {
        match self.ring_sizes.iter_mut().find(|(size, _)| *size == bytes) {
            Some((_, count)) => *count = count.wrapping_add_signed(change),
            None => self.ring_sizes.push((bytes, 1)),
        }
        self.ring_sizes.retain(|&(_, count)| count != 0);
    }

    fn counters(&self) -> hnsdv_dca_counters {
        let rings = self.entries.iter().filter_map(|entry| entry.ring.memory());
        hnsdv_dca_counters {
            pool_size: self.chunks.size,
            free_size: self.chunks.free_bytes(),
            attached_qps: rings.count() as u64,
            attaches: self.statistics.attaches,
            reclaims: self.statistics.reclaims,
        }
    }
}

impl Drop for Pool {
    /// Removes the unused chunks. The kernel frees the others, and any QPs left, when the file is closed.
    fn drop(&mut self) {
        if self
            .with(|state| while state.remove_unused(u64::MAX) {})
            .is_ok()
        {
            // SAFETY: the pool is being dropped, so `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
