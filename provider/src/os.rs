//! What the provider asks of libc and the kernel, apart from memory and the device.

use std::ffi::{CStr, c_int};
use std::time::Duration;

// The `libc` crate has neither for Linux.
const PTHREAD_CANCEL_DISABLE: c_int = 1;
unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

/// Runs `work` with no cancellation point in it. A cancelled thread would unwind through our frames,
/// and take its locks with it. So every call that may reach `open`, `write` or their kin goes here.
pub fn uncancellable<T>(work: impl FnOnce() -> T) -> T {
    let mut before = 0;
    // SAFETY: the call changes only this thread's own state, and leaves `errno` alone.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
    let result = work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(before, &mut 0) };
    result
}

/// Passes an environment variable's value to `read`. A set-uid program sees none.
pub fn with_variable<T>(name: &CStr, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    // SAFETY: `getenv` gives null or a string, which lasts as long as nobody sets the variable.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        let trusted = libc::getauxval(libc::AT_SECURE) == 0;
        (trusted && !value.is_null()).then(|| read(CStr::from_ptr(value).to_bytes()))
    }
}

pub fn page_size() -> usize {
    #[cfg(test)]
    if let Some(bytes) = ASSUMED_PAGE_SIZE.get() {
        return bytes;
    }
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(test)]
thread_local! {
    /// A system page size to assume instead of this machine's.
    pub static ASSUMED_PAGE_SIZE: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) };
}

/// The time since boot, to within a scheduler tick. Reading it takes no system call.
pub fn coarse_time() -> Duration {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `now` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// [`coarse_time`], for the DCA pool's policy.
#[inline(always)]
pub fn milliseconds() -> u64 {
    #[cfg(any(test, feature = "fuzzing"))]
    if let Some(now) = SCRIPTED_TIME.get() {
        return now;
    }
    let now = coarse_time();
    now.as_secs() * 1000 + u64::from(now.subsec_millis())
}

/// Lets other threads, the kernel and the device get on.
pub fn pause(time: Duration) {
    #[cfg(any(test, feature = "fuzzing"))]
    if let Some(now) = SCRIPTED_TIME.get() {
        SCRIPTED_TIME.set(Some(now + 50));
        #[cfg(feature = "loom")]
        loom::thread::yield_now();
        return;
    }
    uncancellable(|| std::thread::sleep(time));
}

#[cfg(any(test, feature = "fuzzing"))]
thread_local! {
    /// The milliseconds on a clock that moves only when a test moves it, or in a pause.
    pub static SCRIPTED_TIME: std::cell::Cell<Option<u64>> = const { std::cell::Cell::new(None) };
}
