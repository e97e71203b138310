//! Getting a QP a ring: from the free pages, by growth, or under a limit by waiting for its turn.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::PooledQp;
use super::chunks::RingMemory;
use super::driver::{Attached, Position};
use super::policy::{History, RingState};
use super::pool::{Pool, State};
use super::ring::Ring;
use super::size::{Limit, PageSource};
use super::waiters::{Shortage, WaitStep};
use crate::errno::{Errno, Result};
use crate::heap::Ref;
use crate::log::Log;
use crate::memory::{Arena, RingPages};
use crate::os::{Backoff, milliseconds};

/// The most growths of the pool in one attach. One is enough, unless the ring must be contiguous.
const GROWTHS: usize = 3;

/// Why a QP has no ring yet.
#[derive(Clone, Copy)]
enum Delay {
    /// Another post is ahead in the line.
    Queued,
    /// The pool has too few free pages, and cannot grow.
    Short(Shortage),
    /// openEuler's worker holds the QP's lock bit, or a failed QP is still writing to the pages just attached.
    Busy,
    Failed(Errno),
}

impl From<Errno> for Delay {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

type Attempt<T> = std::result::Result<T, Delay>;

/// One post's attempt to get a ring. The post calls [`Self::try_attach`] and [`Self::wait`] in turn.
pub struct Attach<'a> {
    pool: &'a Pool,
    qp: Ref<dyn PooledQp>,
    /// Why the last try got no ring.
    delay: Delay,
    /// The post's id in the line of waiters, once it has joined that.
    id: Option<u32>,
    in_line: Backoff,
    while_busy: Backoff,
}

impl<'a> Attach<'a> {
    pub fn new(pool: &'a Pool, qp: Ref<dyn PooledQp>) -> Self {
        Self {
            pool,
            qp,
            delay: Delay::Queued,
            id: None,
            in_line: Backoff::default(),
            while_busy: Backoff::default(),
        }
    }

    /// Calls `provide` to allocate the QP's `wr_id`s from the pool's arena. The pool frees them when it can.
    pub fn allocate_ids(&self, provide: impl FnOnce(&Arena) -> Result<()>) -> Result<()> {
        (self.pool).with(|state| {
            state
                .open_entry(self.qp)
                .and_then(|_| provide(&state.arena))
        })?
    }

    /// Attaches a ring if that needs no waiting, and returns whether it has. It then gives `make_view` the
    /// pages, and whether they are as the QP left them. The pages stay until the view is revoked.
    ///
    /// # Safety
    ///
    /// The caller holds the QP's send queue and control, and the queue has no view.
    pub unsafe fn try_attach(
        &mut self,
        position: Position,
        status_slot: u32,
        make_view: impl FnOnce(RingPages<'_>, bool) -> Result<()>,
    ) -> Result<bool> {
        self.pool.with(|state| {
            let (index, start) = (state.open_entry(self.qp)?, milliseconds());
            // SAFETY: our caller's queue has no view, and `index` is that QP's entry.
            let attempt = unsafe { self.attach(state, index, position, status_slot) };
            state.schedule.busy_rounds = 0;
            state.schedule.clock_lag += milliseconds() - start;
            let unchanged = match attempt.inspect_err(|&delay| self.delay = delay) {
                Ok(unchanged) => unchanged,
                Err(Delay::Failed(errno)) => return Err(errno),
                Err(_) => return Ok(false),
            };
            let (now, evicted_at) = (state.clock(), self.qp.link().evicted_at.swap(0, Relaxed));
            let away_for = u64::from((now as u32 | 1).wrapping_sub(evicted_at));
            let entry = &mut state.entries[index];
            entry.history = History::new(now, evicted_at != 0 && away_for < state.config.idle);
            if !unchanged {
                entry.first = position.head;
            }
            let pages = entry.ring.memory().and_then(RingMemory::pages);
            make_view(pages.ok_or(Errno::EIO)?, unchanged).map(|()| true)
        })?
    }

    /// Sends ATTACH, growing the pool if need be. Returns whether the pages are as the QP left them.
    ///
    /// # Safety
    ///
    /// The QP, whose entry is at `index`, has no view.
    unsafe fn attach(
        &self,
        state: &mut State,
        index: usize,
        at: Position,
        slot: u32,
    ) -> Attempt<bool> {
        let first = state.first_waiter().map(|place| state.waiters[place].id);
        let ring_state = state.ring_state(&state.entries[index]);
        match ring_state {
            // A move to ERR or RESET revoked the view, and then failed.
            RingState::Attached { .. } => return Ok(true),
            _ if first.is_some() && first != self.id => return Err(Delay::Queued),
            _ => state.entries[index].status_slot = slot,
        }
        let lock = state.driver.try_lock(slot).ok_or(Delay::Busy)?;
        let mut answer = match ring_state {
            RingState::Detached { freed: false } => {
                state.driver.attach(self.qp.handle(), at, None)?
            }
            _ => Attached::PoolIsShort,
        };
        let old = &mut state.entries[index].ring;
        if answer == Attached::SamePages && old.memory().is_some_and(|ring| ring.missing() == 0) {
            old.change(|memory| Ring::Attached(memory, lock));
            return Ok(true);
        }
        // SAFETY: our caller's QP, whose entry this is, has no view.
        unsafe { state.take_back(index) };
        let mut tries = 0..=GROWTHS;
        while answer == Attached::PoolIsShort {
            let pages_unusable = self.shortage(state, Limit::System(Errno(libc::ENOBUFS)));
            let chunk = self.find_pages(state, tries.next().ok_or(pages_unusable)? != 0)?;
            let chunk = chunk.and_then(|key| state.chunks.id_of(key));
            answer = state.driver.attach(self.qp.handle(), at, chunk)?;
        }
        let mut memory = state.chunks.start_ring(self.qp.link().pages());
        if let Err(delay) = self.claim_pages(state, &mut memory) {
            let head = at.head as u32 % self.qp.link().depth;
            state.driver.detach(self.qp.handle(), head);
            state.entries[index].ring = Ring::Detached(memory);
            return Err(delay);
        }
        self.qp.show_ring(memory.pages());
        state.entries[index].ring = Ring::Attached(memory, lock);
        state.statistics.attaches += 1;
        Ok(false)
    }

    /// Makes sure that the pool has pages for the ring. Returns the key of the chunk to take them from, if that
    /// matters. `refused` is whether the kernel has just found the free pages of no use: they are not
    /// contiguous, or openEuler's driver has leaked them.
    fn find_pages(&self, state: &mut State, refused: bool) -> Attempt<Option<usize>> {
        let bytes = self.qp.link().bytes();
        let lacking = match state.source_for(bytes) {
            _ if refused => bytes,
            PageSource::Any => return Ok(None),
            PageSource::Chunk(key) => return Ok(Some(key)),
            PageSource::Growth { lacking } => lacking,
        };
        let has_shrunk = refused && state.remove_unused(u64::MAX);
        let grown = match self.delay {
            // openEuler's driver logs each failure, so growth is not tried again until pages have come back.
            Delay::Short(last) if !has_shrunk && state.chunks.held_bytes >= last.held => {
                Err(last.limit)
            }
            _ => state.grow(lacking, bytes),
        };
        match grown {
            Err(limit) if lacking != 0 => Err(self.shortage(state, limit)),
            grown => Ok(grown.ok()),
        }
    }

    fn shortage(&self, state: &State, limit: Limit) -> Delay {
        let (ring, held) = (self.qp.link().bytes(), state.chunks.held_bytes);
        Delay::Short(Shortage { limit, ring, held })
    }

    /// Asks which pages the kernel has attached, and takes each back from any ring that the pool still lists
    /// it in. Such a ring is a detached one that the kernel has freed. It could be in another state only if a
    /// driver chose an orphaned ring's pages, or freed a failed QP's ring unasked, and neither does so today.
    fn claim_pages(&self, state: &mut State, memory: &mut RingMemory) -> Attempt<()> {
        while memory.missing() != 0 {
            let known = self.qp.link().pages() - memory.missing();
            let mut extent = state.driver.file().query(self.qp.handle(), known)?;
            extent.pages = extent.pages.min(memory.missing());
            while let Some(holder) = state.chunks.holder(extent) {
                let index = holder.link().entry().ok_or(Errno::EIO)?;
                let mut has_view = match state.entries[index].ring {
                    Ring::None => return Err(Errno::EIO.into()),
                    ref ring => !matches!(ring, Ring::Detached(_)),
                };
                holder.while_idle(&mut |idle| {
                    idle.revoke_view();
                    has_view = false;
                });
                (!has_view).then_some(()).ok_or(Delay::Busy)?;
                // SAFETY: the holder has no view, since its ring was detached or the view is now revoked.
                unsafe { state.take_back(index) };
                state.statistics.reclaims += 1;
            }
            state.chunks.claim(memory, extent, self.qp)?;
        }
        Ok(())
    }

    /// Waits for what the last [`Self::try_attach`] lacked. The caller holds no control, and has released its
    /// queue's lock unless it has already written requests under that.
    pub fn wait(&mut self, log: &Log) -> Result<()> {
        static WAITS: AtomicU32 = AtomicU32::new(0);
        let shortage = match self.delay {
            Delay::Busy => return self.while_busy.sleep().then_some(()).ok_or(Errno::EBUSY),
            Delay::Short(shortage) => Some(shortage),
            _ => None,
        };
        let id = *self.id.get_or_insert_with(|| WAITS.fetch_add(1, Relaxed));
        let step = self.pool.with(|state| state.wait_in_line(id, shortage))??;
        match (step, shortage) {
            (WaitStep::Fail, Some(Shortage { limit, .. })) => {
                log.note(format_args!(
                    "the rings hold unfinished requests, and {limit}"
                ));
                return Err(Errno::ENOMEM);
            }
            (WaitStep::Retry, _) => self.in_line = Backoff::default(),
            _ => _ = self.in_line.sleep(),
        }
        Ok(())
    }
}

impl Drop for Attach<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let leave = |state: &mut State| state.waiters.retain(|waiter| waiter.id != id);
            let _ = self.pool.with(leave);
        }
    }
}
