//! A pair of fences, of which the frequent side costs no instruction.
//!
//! Two threads each store, fence, and load what the other stores. If one uses [`light`] and the
//! other [`heavy`], at least one of them sees the other's store.

use std::sync::atomic::Ordering::SeqCst;

#[inline(always)]
pub fn light() {
    #[cfg(feature = "loom")]
    loom::sync::atomic::fence(SeqCst);
    std::sync::atomic::compiler_fence(SeqCst);
}

/// Has the kernel run a full fence on each CPU that is running one of the process's threads.
///
/// A sandbox may refuse. What then remains is that the caller goes on to a firmware command, which
/// takes far longer than a CPU holds back a store.
#[cfg(not(feature = "loom"))]
pub fn heavy() {
    // SAFETY: the call takes no pointer.
    let membarrier =
        |command: libc::c_int| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) } == 0;
    // Registering takes a grace period, so a process does it only once it needs to.
    let _ = membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
        || membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
            && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}

#[cfg(feature = "loom")]
pub fn heavy() {
    loom::sync::atomic::fence(SeqCst);
}
