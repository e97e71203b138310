//! How `hnsctl status` finds that a context is ours, and its pool's statistics, whatever the kernel.

use std::io::{Cursor, Write};
use std::mem;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hns_kernel_abi::marker::{
    ADDRESS_PREFIX, NAME_PREFIX, PEAK, POOL_SIGNATURE, SAVED, SIGNATURE, SIZE, WORDS,
};

use crate::abi::hnsdv::hnsdv_dca_counters;
use crate::errno::{Errno, Result};
use crate::heap::Ref;
use crate::log::Log;
use crate::memory::{Arena, ArenaVec, Mapping};
use crate::os::uncancellable;

/// Shows that a context is ours. One with a pool's `statistics` gets a marker of its own. The others share one,
/// which stays, since making a marker costs as much as the rest of an open.
pub fn mark_context(device: &str, statistics: Option<usize>) -> Option<Mapping> {
    static IS_MARKED: AtomicBool = AtomicBool::new(false);
    if statistics.is_some() {
        return map_marker(device, statistics).ok();
    }
    if !IS_MARKED.swap(true, Relaxed) && map_marker(device, None).map(mem::forget).is_err() {
        IS_MARKED.store(false, Relaxed);
    }
    None
}

/// Maps a [marker](hns_kernel_abi::marker). The file stays empty, since `RLIMIT_FSIZE` applies to it and kills a
/// process that exceeds it.
fn map_marker(device: &str, statistics: Option<usize>) -> Result<Mapping> {
    let mut name = [0; 128];
    let mut cursor = Cursor::new(&mut name[..127]);
    write!(cursor, "{NAME_PREFIX}{device}")
        .and_then(|()| statistics.map_or(Ok(()), |at| write!(cursor, "{ADDRESS_PREFIX}{at:x}")))
        .or(Err(Errno::EINVAL))?;
    // SAFETY: the name's last byte is still zero, and the descriptor is new, so nothing else owns it.
    let file = unsafe {
        match libc::memfd_create(name.as_ptr().cast(), libc::MFD_CLOEXEC) {
            -1 => return Err(Errno::last()),
            fd => OwnedFd::from_raw_fd(fd),
        }
    };
    uncancellable(move || Mapping::inaccessible(file.as_raw_fd()))
}

/// A DCA pool's statistics.
pub struct Statistics {
    /// What `hnsctl status` reads from another process.
    words: ArenaVec<u64>,
    /// The most that the pool's QPs would have taken without DCA.
    peak_demand: u64,
    pub attaches: u64,
    pub reclaims: u64,
}

impl Statistics {
    /// `arena` is the pool's, which is zeros in a forked child, so `hnsctl status` shows no pool there.
    pub fn new(arena: Ref<Arena>) -> Result<Self> {
        let mut words = ArenaVec::new_in(arena);
        words.try_reserve_exact(WORDS)?;
        words.resize(WORDS, 0);
        words[SIGNATURE] = POOL_SIGNATURE;
        Ok(Self {
            words,
            peak_demand: 0,
            attaches: 0,
            reclaims: 0,
        })
    }

    pub fn address(&self) -> usize {
        self.words.as_ptr().addr()
    }

    pub fn publish(&mut self, size: u64, demand: u64) {
        self.peak_demand = self.peak_demand.max(demand);
        self.words[SIZE] = size;
        self.words[PEAK] = self.words[PEAK].max(size);
        self.words[SAVED] = demand.saturating_sub(size);
    }

    pub fn report(&self, now: &hnsdv_dca_counters, log: &Log) {
        let peak = self.words[PEAK];
        log.note(format_args!(
            "DCA counters: pool_size {}, free_size {}, attached_qps {}, attaches {}, reclaims {}, peak_size {peak}, saved_at_peak {}",
            now.pool_size, now.free_size, now.attached_qps, now.attaches, now.reclaims, self.peak_demand.saturating_sub(peak)
        ));
    }
}
