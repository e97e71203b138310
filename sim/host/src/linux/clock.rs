//! The kernel's coarse clock, which a test can stop and move. Programs read it as
//! `CLOCK_MONOTONIC_COARSE`, through a file that the preload library maps.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result};
use hns_sim_protocol::{CLOCK_FILE, ClockState};
use memmap2::MmapRaw;
use nix::time::ClockId;

/// About a century, which leaves a [`ClockState`] room to run on.
const LATEST: Duration = Duration::from_secs(3_000_000_000);

pub struct Clock(MmapRaw);

fn real_nanoseconds() -> i64 {
    let now = ClockId::CLOCK_MONOTONIC_COARSE.now();
    Duration::from(now.expect("Linux has this clock")).as_nanos() as i64
}

impl Clock {
    /// A clock that agrees with the real one.
    pub fn create(directory: &Path) -> io::Result<Self> {
        let file = File::create_new(directory.join(CLOCK_FILE))?;
        // A daemon may have dropped root before its `exec`.
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.set_len(size_of::<AtomicI64>() as u64)?;
        MmapRaw::map_raw(&file).map(Self)
    }

    #[allow(unsafe_code)]
    fn state(&self) -> &AtomicI64 {
        // SAFETY: the mapping is page-aligned, holds one word and lasts as long as `self`. Other
        // processes only load that word, atomically.
        unsafe { AtomicI64::from_ptr(self.0.as_mut_ptr().cast()) }
    }

    pub fn now(&self) -> Duration {
        let state = ClockState(self.state().load(SeqCst));
        Duration::from_nanos(state.time(real_nanoseconds()) as u64)
    }

    /// Stops the clock, or lets it run on from the time that it shows.
    pub fn set_stopped(&self, stopped: bool) {
        _ = self.state().fetch_update(SeqCst, SeqCst, |state| {
            let real = real_nanoseconds();
            Some(ClockState::showing(ClockState(state).time(real), real, stopped).0)
        });
    }

    pub fn advance(&self, by: Duration) -> Result<()> {
        let advanced = self.state().fetch_update(SeqCst, SeqCst, |state| {
            let (state, real) = (ClockState(state), real_nanoseconds());
            let time = Duration::from_nanos(state.time(real) as u64).saturating_add(by);
            (time <= LATEST)
                .then(|| ClockState::showing(time.as_nanos() as i64, real, state.is_stopped()).0)
        });
        advanced
            .map(drop)
            .ok()
            .context("the clock does not go that far")
    }
}
