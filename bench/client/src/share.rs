//! The provider's share of a control verb: its time, less that of waiting for `hns-sim`.
//!
//! The preload library sends each command with `syscall`, and this program's definition of that comes first.
//! Faulting in the pages that a command pins is not a wait, so it counts whoever causes it.

use std::ffi::c_long;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

type Syscall = unsafe extern "C" fn(c_long, usize, usize, usize, usize, usize, usize) -> c_long;

static WAITED: AtomicU64 = AtomicU64::new(0);

/// # Safety
///
/// The arguments are valid for the system call. Both targets pass variadic ones as they pass fixed ones.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: the next `syscall` is the preload library's or the C library's, and has this prototype.
    static NEXT: LazyLock<Syscall> = LazyLock::new(|| unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"syscall".as_ptr()))
    });
    let start = matches!(number, libc::SYS_sendto | libc::SYS_recvmsg).then(Instant::now);
    // SAFETY: the arguments are the caller's.
    let result = unsafe { NEXT(number, a, b, c, d, e, f) };
    WAITED.fetch_add(
        start.map_or(0, |start| start.elapsed().as_nanos() as u64),
        Relaxed,
    );
    result
}

/// Runs `work`, and returns its result and the provider's share of its nanoseconds.
pub fn share_of<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let (waited, start) = (WAITED.load(Relaxed), Instant::now());
    let (result, elapsed) = (work(), start.elapsed().as_nanos() as u64);
    assert_ne!(
        WAITED.load(Relaxed),
        waited,
        "no command to hns-sim was seen"
    );
    (result, elapsed - (WAITED.load(Relaxed) - waited))
}
