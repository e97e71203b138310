//! What the provider asks of libc and the kernel, apart from memory and the device.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

// The `libc` crate has neither for Linux.
const PTHREAD_CANCEL_DISABLE: c_int = 1;
unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

/// Runs `work` with thread cancellation disabled. A cancelled thread would unwind through our frames and
/// leave its locks held, so every call that may reach a cancellation point, such as `write`, goes through here.
pub fn uncancellable<T>(work: impl FnOnce() -> T) -> T {
    let mut before = 0;
    // SAFETY: the call changes only this thread's own state, and leaves `errno` alone.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
    let result = work();
    // SAFETY: `before` is the valid state that the first call gave, and `errno` is again left alone.
    unsafe { pthread_setcancelstate(before, &mut 0) };
    result
}

/// Keeps signal handlers off this thread until it is dropped.
///
/// A handler may post. If it interrupted the holder of a lock that its post needs, it would wait for
/// that lock for ever.
pub struct SignalsBlocked(MaybeUninit<libc::sigset_t>);

impl SignalsBlocked {
    pub fn new() -> Self {
        use libc::{SIGBUS, SIGSEGV, SIGSYS, SIGTRAP};
        let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: `sigfillset` initialises the first set, and `pthread_sigmask` the second.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            // The kernel kills a thread that has blocked a signal which its own instruction raises.
            for fault in [SIGSEGV, SIGBUS, SIGSYS, SIGTRAP] {
                libc::sigdelset(blocked.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
        }
        Self(before)
    }
}

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        // SAFETY: `new` has initialised the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, self.0.as_ptr(), std::ptr::null_mut()) };
    }
}

/// An even number that no other running thread has, and never 0: the address of this thread's control block.
#[cfg(not(feature = "loom"))]
#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: this reads a register, or on x86-64 the block's first word, where the ELF ABI puts its address.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nomem, nostack, preserves_flags));
    }
    pointer
}

/// loom runs all of its threads on one of the system's, so here each draws a number.
#[cfg(feature = "loom")]
pub fn thread_pointer() -> usize {
    static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(2);
    loom::thread_local!(static NUMBER: usize = NEXT.fetch_add(2, Relaxed));
    NUMBER.with(|&number| number)
}

/// How many forks lie between the process that loaded the provider and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from the ancestors whose state it has inherited. A process id would not do: it can
/// repeat, and asking for it takes a system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// Has libc tell us of each fork. Returns false if it lacks the memory for that.
    pub fn watch_forks() -> bool {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        // SAFETY: the library is never unloaded, and the handler only changes an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) == 0 }
    }

    #[inline(always)]
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }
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

/// [`coarse_time`] in milliseconds, or in a unit test the scripted time.
#[inline(always)]
pub fn milliseconds() -> u64 {
    #[cfg(any(test, feature = "fuzzing"))]
    if let Some(now) = advance_scripted_time(0) {
        return now;
    }
    let now = coarse_time();
    now.as_secs() * 1000 + u64::from(now.subsec_millis())
}

/// Sleeps for longer each time. It counts sleeps, not time, so a process that is stopped does not time out.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    /// Returns false once the sleeps add up to two seconds.
    pub fn sleep(&mut self) -> bool {
        pause(Duration::from_micros(20 << self.0.min(8)));
        self.0 = self.0.saturating_add(1);
        self.0 < 400
    }
}

/// Sleeps, so that other threads, the kernel and the device can make progress.
pub fn pause(time: Duration) {
    #[cfg(any(test, feature = "fuzzing"))]
    // loom tries every order of the steps, so there a wait must take few.
    if advance_scripted_time(if cfg!(feature = "loom") { 250 } else { 50 }).is_some() {
        #[cfg(feature = "loom")]
        loom::thread::yield_now();
        return;
    }
    uncancellable(|| std::thread::sleep(time));
}

#[cfg(any(test, feature = "fuzzing"))]
thread_local! {
    /// The milliseconds on a clock that moves only when a test moves it, or in a pause. A test's
    /// threads share one, and one of them can stop it by holding its lock.
    pub static SCRIPTED_TIME: std::cell::RefCell<Option<std::sync::Arc<std::sync::Mutex<u64>>>> = const { std::cell::RefCell::new(None) };
}

/// Advances the scripted time, if the thread has one, and returns it.
#[cfg(any(test, feature = "fuzzing"))]
pub fn advance_scripted_time(by: u64) -> Option<u64> {
    SCRIPTED_TIME.with_borrow(|clock| {
        let mut now = clock.as_ref()?.lock().unwrap();
        *now += by;
        Some(*now)
    })
}
