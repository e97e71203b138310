//! Orderings between threads that cost the fast paths no barrier. docs/barriers.md argues each use.
//!
//! [`light`] and [`heavy`] are an asymmetric pair: the first costs no instruction, and the second a system call.
//! Together they order two threads as a full fence in each would.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::time::Duration;

use crate::os::pause;

/// Whether the kernel offers [`heavy`]. A forked child inherits the registration.
static IS_AVAILABLE: AtomicBool = AtomicBool::new(cfg!(feature = "loom"));

fn membarrier(command: c_int) -> bool {
    // SAFETY: `membarrier` takes no pointer, and changes no memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Asks the kernel for [`heavy`]. That takes a microsecond in a process of one thread, and milliseconds in any
/// other. So it is done as early as we can, when the provider is loaded, and never in a post or a poll.
pub fn register() {
    let is_granted = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    IS_AVAILABLE.store(is_granted, Relaxed);
}

pub fn is_available() -> bool {
    IS_AVAILABLE.load(Relaxed)
}

#[inline(always)]
pub fn light() {
    #[cfg(feature = "loom")]
    loom::sync::atomic::fence(SeqCst);
    compiler_fence(SeqCst);
}

/// Has the kernel run a full fence on each CPU that is running one of the process's threads.
///
/// If a sandbox refuses the call, a sleep takes its place, which is far longer than a CPU holds back a store.
pub fn heavy() {
    light();
    if !cfg!(feature = "loom") && !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        IS_AVAILABLE.store(false, Relaxed);
        pause(Duration::from_millis(1));
    }
}

/// Keeps later stores behind the loads that `value` was computed from.
///
/// On arm64 that is a branch which depends on the value and is never taken: no CPU lets a store be seen before
/// it has resolved the branches ahead of it. x86-64 keeps every store behind every load.
#[inline(always)]
pub fn after_load(_value: u64) {
    #[cfg(feature = "loom")]
    loom::sync::atomic::fence(std::sync::atomic::Ordering::Release);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: both ways lead to the next instruction, and only the flags change.
    unsafe {
        std::arch::asm!("cmp {0}, {0}", "b.ne 2f", "2:", in(reg) _value, options(nostack));
    }
    compiler_fence(SeqCst);
}
