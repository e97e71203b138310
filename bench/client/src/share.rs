//! The provider's share of a control verb: its time, less that of the simulated kernel.
//!
//! This program's `ioctl`, `syscall` and `madvise` come before the preload library's and the C library's. A command
//! is the kernel's time, and so is any other message to `hns-sim`. Faulting in the pages that a command pins is
//! not, since a provider may as well do that itself.

use std::ffi::c_long;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::meter::{nanoseconds, time};

/// The nanoseconds in the simulated kernel, and in `madvise`.
static WAITED: AtomicU64 = AtomicU64::new(0);
static ADVISED: AtomicU64 = AtomicU64::new(0);

/// Defines a C function as `$body`, in which `$call()` calls its next definition.
macro_rules! interpose {
    ($name:ident($($argument:ident),*), |$call:ident| $body:expr) => {
        /// # Safety
        ///
        /// The arguments are valid for the C function. Both targets pass each in a register, variadic or not.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: c_long),*) -> c_long {
            type Next = unsafe extern "C" fn($($argument: c_long),*) -> c_long;
            // SAFETY: the name is a C string, and its next definition takes these arguments.
            static NEXT: LazyLock<Next> = LazyLock::new(|| unsafe {
                let name = concat!(stringify!($name), "\0");
                std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()))
            });
            let mut result = 0;
            // SAFETY: the arguments are the caller's.
            let mut $call = || result = unsafe { NEXT($($argument),*) };
            $body;
            result
        }
    };
}

interpose!(madvise(start, length, advice), |call| ADVISED
    .fetch_add(nanoseconds(&mut call), Relaxed));
interpose!(syscall(number, a, b, c, d, e, f), |call| match number {
    libc::SYS_sendto | libc::SYS_recvmsg => _ = WAITED.fetch_add(nanoseconds(&mut call), Relaxed),
    _ => call(),
});
interpose!(ioctl(file, request, argument), |call| {
    let (waited, advised) = (WAITED.load(Relaxed), ADVISED.load(Relaxed));
    let elapsed = nanoseconds(&mut call);
    WAITED.store(
        waited + elapsed - (ADVISED.load(Relaxed) - advised),
        Relaxed,
    )
});

/// Runs `work`, and returns its result and the provider's share of its nanoseconds.
pub fn share_of<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let waited = WAITED.load(Relaxed);
    let (result, elapsed) = time(work);
    assert_ne!(
        WAITED.load(Relaxed),
        waited,
        "no command to hns-sim was seen"
    );
    (
        result,
        elapsed.as_nanos() as u64 - (WAITED.load(Relaxed) - waited),
    )
}
