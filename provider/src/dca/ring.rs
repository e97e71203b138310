//! The state of one QP's ring, and all that the pool knows of the QP.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use hns_hw::PAGE_SIZE;

use super::chunks::RingMemory;
use super::driver::LockBit;
use super::policy::{History, RingState, Sample};
use super::pool::State;
use crate::errno::Result;
use crate::heap::Ref;
use crate::memory::{Arena, ArenaVec, RingPages};

#[derive(Default)]
pub enum Ring {
    #[default]
    None,
    /// The QP may write to it.
    Attached(RingMemory, LockBit),
    /// The QP has no view of it, but the device may be reading it. It goes when the kernel frees it,
    /// unless the QP posts again first.
    Detached(RingMemory),
    /// The QP was stopped during a post or a batch, so the kernel has freed pages that the QP may still write
    /// to. Other QPs get their rings from other pages until that post or batch has ended.
    Orphaned(RingMemory),
}

impl Ring {
    pub fn memory(&self) -> Option<&RingMemory> {
        match self {
            Self::None => None,
            Self::Attached(memory, _) | Self::Detached(memory) | Self::Orphaned(memory) => {
                Some(memory)
            }
        }
    }

    /// Takes out any pages and any lock bit.
    fn take(&mut self) -> (Option<RingMemory>, Option<LockBit>) {
        match std::mem::take(self) {
            Self::None => (None, None),
            Self::Attached(memory, lock) => (Some(memory), Some(lock)),
            Self::Detached(memory) | Self::Orphaned(memory) => (Some(memory), None),
        }
    }

    /// Puts the ring, if there is one, into another state. Returns any lock bit that it held.
    pub fn change(&mut self, state: impl FnOnce(RingMemory) -> Self) -> Option<LockBit> {
        let (memory, lock) = self.take();
        *self = memory.map_or(Self::None, state);
        lock
    }
}

/// A QP that takes its ring from the pool. The pool calls it from any thread, with its lock held.
///
/// # Safety
///
/// After [`IdleQp::revoke_view`], the QP does not use its view of the ring again.
pub unsafe trait PooledQp: Sync {
    fn link(&self) -> &PoolLink;

    /// The QP's name in commands to the kernel.
    fn handle(&self) -> u32;

    /// The send queue's published head, and how many requests polled completions cover.
    fn progress(&self) -> (u16, u64);

    /// Tells `hnsctl` and tracers that the QP has been given these pages, or has lost its ring.
    fn show_ring(&self, pages: Option<RingPages<'_>>);

    /// Runs `work`, unless the QP is in use. While `work` runs, the QP neither posts nor sends a command.
    fn while_idle(&self, work: &mut dyn FnMut(&mut dyn IdleQp));
}

pub trait IdleQp {
    fn revoke_view(&mut self);

    /// The number of the last outstanding request that asks for a completion.
    ///
    /// # Safety
    ///
    /// `pages` are the QP's ring, which has the requests from number `first` on.
    unsafe fn last_signalled(&self, pages: RingPages<'_>, first: u64) -> Option<u64>;

    /// Asks the kernel whether the QP is still working, which is to say in neither ERR nor RESET.
    fn is_healthy(&self) -> bool;

    /// Frees the `wr_id`s unless a completion may need them, and returns whether it has.
    ///
    /// # Safety
    ///
    /// With `succeeded`, every outstanding request has succeeded and is unsignalled. `arena` is the pool's.
    unsafe fn free_ids(&mut self, succeeded: bool, arena: &Arena) -> bool;
}

/// The pool's data within a QP. It changes only under the pool's lock.
pub struct PoolLink {
    /// One more than the index of the QP's entry; 0 if it has none.
    entry: AtomicU32,
    /// When, by the pool's clock, its ring last went to another QP; 0 if never. It wraps.
    pub(super) evicted_at: AtomicU32,
    pub(super) depth: u32,
    pages: u16,
    /// Whether the device may run a WQE that it finds in the ring, with no doorbell.
    pub owner_mode: bool,
    /// Whether every request gets a completion, whatever its WQE says.
    pub signals_all: bool,
}

impl PoolLink {
    pub fn new(ring_bytes: u64, depth: u32, signals_all: bool) -> Self {
        Self {
            entry: AtomicU32::new(0),
            evicted_at: AtomicU32::new(0),
            depth,
            pages: (ring_bytes / PAGE_SIZE as u64) as u16,
            owner_mode: false,
            signals_all,
        }
    }

    pub(super) fn pages(&self) -> usize {
        self.pages.into()
    }

    pub(super) fn bytes(&self) -> u64 {
        (self.pages() * PAGE_SIZE) as u64
    }

    pub(super) fn entry(&self) -> Option<usize> {
        (self.entry.load(Relaxed) as usize).checked_sub(1)
    }
}

/// A QP that has a ring, or `wr_id`s that a completion may need.
pub struct Entry {
    pub qp: Ref<dyn PooledQp>,
    pub ring: Ring,
    pub history: History,
    /// The QP's place in the kernel's status area.
    pub status_slot: u32,
    /// The number of the first request that was written to these pages.
    pub first: u64,
    /// One more than the number of the last request that is known to be signalled.
    pub signalled: u64,
}

impl State {
    /// The index of `qp`'s entry, which is made if need be.
    pub fn open_entry(&mut self, qp: Ref<dyn PooledQp>) -> Result<usize> {
        if let Some(index) = qp.link().entry() {
            return Ok(index);
        }
        self.entries.try_reserve(1)?;
        self.entries.push(Entry {
            qp,
            ring: Ring::None,
            history: History::default(),
            status_slot: 0,
            first: 0,
            signalled: 0,
        });
        qp.link().entry.store(self.entries.len() as u32, Relaxed);
        Ok(self.entries.len() - 1)
    }

    /// Closes an entry that has no ring.
    pub fn close_entry(&mut self, index: usize) {
        let closed = self.entries.swap_remove(index);
        closed.qp.link().entry.store(0, Relaxed);
        if let Some(moved) = self.entries.get(index) {
            moved.qp.link().entry.store(index as u32 + 1, Relaxed);
        }
        let (mut smaller, count) = (ArenaVec::new_in(self.arena), self.entries.len());
        if 4 * count.max(16) < self.entries.capacity() && smaller.try_reserve(2 * count).is_ok() {
            smaller.append(&mut self.entries);
            self.entries = smaller;
        }
    }

    /// Takes back any pages that an entry has, which the kernel has freed.
    ///
    /// # Safety
    ///
    /// The entry's QP uses no view of its ring any more.
    pub unsafe fn take_back(&mut self, index: usize) {
        let Entry { qp, ring, .. } = &mut self.entries[index];
        self.chunks.orphans -= usize::from(matches!(ring, Ring::Orphaned(_)));
        if let (Some(memory), _) = ring.take() {
            qp.show_ring(None);
            // In owner-bit mode the pages are zeroed: if this QP got them again, the device would take
            // its old WQEs for new ones.
            // SAFETY: only this entry's QP can have had a view, and our caller says that it uses none now.
            unsafe { self.chunks.take_back(memory, qp.link().owner_mode) };
        }
    }

    pub fn ring_state(&self, entry: &Entry) -> RingState {
        match &entry.ring {
            Ring::None => RingState::None,
            Ring::Attached(_, lock) => RingState::Attached {
                has_slot: lock.has_slot(),
            },
            Ring::Detached(_) => RingState::Detached {
                freed: self.driver.has_freed(entry.status_slot),
            },
            Ring::Orphaned(_) => RingState::Orphaned,
        }
    }

    /// Samples an entry's QP, and notes in its history whether it has posted.
    pub fn sample(&mut self, index: usize) -> Sample {
        let (now, ring_state) = (self.clock(), self.ring_state(&self.entries[index]));
        let entry = &mut self.entries[index];
        let (head, tail) = entry.qp.progress();
        let outstanding = u32::from(head.wrapping_sub(tail as u16));
        if !entry.history.observe(head, outstanding == 0, now) {
            self.schedule.busy_rounds = 0;
        }
        let first = entry.ring.memory().and_then(|ring| ring.extents().next());
        Sample {
            ring_state,
            history: entry.history,
            drained: outstanding == 0,
            full: outstanding == entry.qp.link().depth,
            completion_pending: tail < entry.signalled,
            in_sparse_chunk: first.is_some_and(|first| self.chunks.free_bytes_of(first.key) != 0),
        }
    }
}
