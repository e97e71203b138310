//! The lock of a queue, which owns the queue's state.
//!
//! Most queues are used by one thread, and then the lock costs no atomic instruction and no barrier. After a
//! streak of calls from one thread it is *biased* to that thread, the *owner*, which takes it by a plain store.
//! The first other thread that needs the lock revokes the bias, for good.
//!
//! | `word` | The lock is | Next |
//! |---|---|---|
//! | `FREE`, `HELD` | a spin lock | `BIASED`, at the end of a streak |
//! | `BIASED` | held while `owner` is `IN_USE` | `REVOKING` |
//! | `REVOKING` | the same, but the owner cannot take it again | `FREE`, once the owner is out |
//! | `SINGLE_THREADED` | in a thread domain, where any caller takes it at once | |
//!
//! The bias is granted only once. A former owner can stall just before it stores `IN_USE`, for any length of
//! time, and that store would corrupt a later owner's state.

use std::time::Duration;

use super::base::cell::UnsafeCell;
use super::{
    AcqRel, Acquire, AtomicU8, AtomicU16, AtomicUsize, Relaxed, Release, fence, yield_now,
};
use crate::os::{pause, thread_pointer};
use crate::rarely;

/// How often a waiter looks at a lock before it offers the holder its CPU.
const LOOKS_BEFORE_YIELD: u32 = if cfg!(feature = "loom") { 0 } else { 1000 };
/// How often a waiter yields before it sleeps. A real-time thread yields only to its equals, so a holder of
/// lower priority would never run.
const YIELDS_BEFORE_SLEEP: u32 = 1000;
/// The pause instructions after a waiter's first look. Each look takes the lock's cache line from the holder,
/// so looking seldom lets more calls through. Later pauses are shorter, which favours the longest waiter.
const FIRST_PAUSE: u32 = 64;

// The values of `QueueLock::word`.
const FREE: u8 = 0;
const HELD: u8 = 1 << 0;
const REVOKING: u8 = 1 << 1;
const BIASED: u8 = 1 << 2;
const SINGLE_THREADED: u8 = BIASED | 1 << 3;

// The values of `QueueLock::owner`, besides a thread pointer. Thread pointers are even.
const IN_USE: usize = 0;
const NOBODY: usize = 1;
/// Added to the pointer of a thread that is on a streak, and has no bias yet.
const ON_STREAK: usize = 1;

/// How many calls in a row from one thread earn it the bias.
const STREAK: u16 = 64;
/// In `QueueLock::calls_until_bias`: the bias has been revoked, or `membarrier` is unavailable.
const NEVER: u16 = u16::MAX;

/// Which threads may use a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Sharing(u8);

impl Sharing {
    pub const ANY_THREAD: Self = Self(FREE);

    /// # Safety
    ///
    /// The calls that take a lock made with this value come one at a time, as a thread domain promises. For a
    /// QP those are its posts. For a CQ they are its polls, and resetting or destroying a QP that uses it. For
    /// an SRQ they are its posts.
    pub unsafe fn one_thread() -> Self {
        Self(SINGLE_THREADED)
    }
}

#[repr(C)]
#[doc(alias = "hns_roce_spinlock")]
pub struct QueueLock<T, I = ()> {
    /// The thread that has the bias, or is on a streak. Once there is a bias, only its owner stores here.
    owner: AtomicUsize,
    word: AtomicU8,
    /// The state of an open batch, or 0. In a batch the holder has returned to the application, and may keep
    /// the lock for any length of time. Only the holder stores here.
    pub(super) batch: AtomicU8,
    /// The calls left until the bias is granted, or `NEVER`. At 0, `release` stores to `owner` instead of `word`.
    calls_until_bias: AtomicU16,
    /// Flags that any thread may set without the lock. The holder finds them in the lock's cache line.
    pub shared: I,
    state: UnsafeCell<T>,
    /// Whether a guard exists, to catch a second thread in a single-threaded queue.
    #[cfg(debug_assertions)]
    in_call: std::sync::atomic::AtomicBool,
}

// SAFETY: `T` is reached only through a guard, and there is one guard at a time. The lock ensures that itself,
// unless it is single-threaded, and then it is the condition of `Sharing::one_thread`.
unsafe impl<T: Send, I: Sync> Sync for QueueLock<T, I> {}

impl<T, I: Default> QueueLock<T, I> {
    /// Whether the lock and the first `bytes` of its state fit one line of the nearest cache.
    pub const fn fits_a_line(bytes: usize) -> bool {
        // loom's atomics are larger.
        cfg!(feature = "loom") || std::mem::offset_of!(Self, state) + bytes <= 64
    }

    /// The first streak must be longer by `setup_calls`, since one thread often fills a receive queue for another.
    pub fn new(sharing: Sharing, setup_calls: u32, state: T) -> Self {
        let calls_until_bias = match sharing.0 {
            SINGLE_THREADED => 0,
            _ if !fence::is_available() => NEVER,
            _ => (setup_calls + u32::from(STREAK)).min((NEVER - 1).into()) as u16,
        };
        Self {
            owner: AtomicUsize::new(NOBODY),
            word: AtomicU8::new(sharing.0),
            batch: AtomicU8::new(0),
            calls_until_bias: AtomicU16::new(calls_until_bias),
            shared: I::default(),
            #[cfg(debug_assertions)]
            in_call: false.into(),
            state: UnsafeCell::new(state),
        }
    }

    /// Takes the lock if that needs no wait. On arm64 it may fail even though the lock is free.
    #[inline(always)]
    pub(super) fn try_take(&self) -> bool {
        if self.owner.load(Relaxed) == thread_pointer() {
            self.owner.store(IN_USE, Relaxed);
            // The owner stores `IN_USE` and then reads the word. A revoker changes the word, runs the heavy
            // fence, and then reads `owner`. Without the fences both could go into the queue.
            fence::light();
            if self.word.load(Relaxed) & BIASED != 0 {
                return true;
            }
            rarely();
            self.owner.store(NOBODY, Relaxed);
        }
        rarely();
        take_weakly(&self.word)
    }

    /// Takes the lock after [`Self::try_take`] has failed.
    #[cold]
    pub(super) fn take_slowly(&self) {
        wait_until(|| match self.word.load(Relaxed) {
            FREE => take_contended(&self.word),
            HELD => false,
            SINGLE_THREADED => {
                self.owner.store(IN_USE, Relaxed);
                true
            }
            _ => self.revoke_bias(|| false) && take_contended(&self.word),
        });
    }

    /// Releases the lock. That may be another thread than took it, if a goroutine or a fiber has moved in the
    /// middle of a batch or a poll session. A bias then moves with it.
    ///
    /// # Safety
    ///
    /// The caller holds the lock, and does not use the state again.
    #[inline(always)]
    pub(super) unsafe fn release(&self) {
        let calls = self.calls_until_bias.load(Relaxed);
        if calls == 0 {
            // The owner writes the queue and then stores here. A revoker reads this, runs the heavy fence, and
            // then reads the queue. Without the fences it could find the queue half written.
            fence::light();
            return self.owner.store(thread_pointer(), Relaxed);
        }
        rarely();
        let word = match calls {
            NEVER => FREE,
            _ => self.count_call(calls),
        };
        self.word.store(word, Release);
    }

    /// Adds the holder's call to its streak. Returns the word that releases the lock, and perhaps biases it.
    #[inline(always)]
    fn count_call(&self, calls: u16) -> u8 {
        let on_streak = thread_pointer() + ON_STREAK;
        let calls = match self.owner.load(Relaxed) == on_streak {
            true => calls - 1,
            false => calls.max(STREAK - 1),
        };
        self.calls_until_bias.store(calls, Relaxed);
        let (owner, word) = match calls {
            0 => (on_streak - ON_STREAK, BIASED),
            _ => (on_streak, FREE),
        };
        self.owner.store(owner, Relaxed);
        word
    }

    /// Ends any bias. Returns false if `give_up` has ended the wait for the owner to leave the queue. The owner
    /// still cannot come in again, and the next thread that needs the lock finishes the work.
    fn revoke_bias(&self, give_up: impl Fn() -> bool) -> bool {
        let revoking = |word| matches!(word, BIASED | REVOKING).then_some(REVOKING);
        if self.word.fetch_update(AcqRel, Relaxed, revoking).is_err() {
            return true;
        }
        fence::heavy();
        let mut is_out = false;
        wait_until(|| {
            is_out = self.owner.load(Relaxed) != IN_USE;
            is_out || give_up()
        });
        if is_out {
            fence::heavy();
            self.calls_until_bias.store(NEVER, Relaxed);
            // This fails if another revoker has come first.
            let _ = self.word.compare_exchange(REVOKING, FREE, Release, Relaxed);
        }
        is_out
    }

    /// Whether a thread holds it as a spin lock.
    #[inline(always)]
    pub fn is_held_unbiased(&self) -> bool {
        self.word.load(Relaxed) == HELD
    }

    #[inline(always)]
    pub fn is_batch_open(&self) -> bool {
        self.batch.load(Acquire) != 0
    }

    /// Whether the lock is free, and not single-threaded. If so, its last holder's stores are visible to this
    /// thread, and this thread's to its next holder. It revokes another thread's bias, but does not take the
    /// lock, so nobody can spin on this thread.
    pub fn is_idle(&self) -> bool {
        self.becomes_idle(|| true)
    }

    fn becomes_idle(&self, give_up: impl Fn() -> bool) -> bool {
        // An owner has stored to `shared` and now reads the word. A revoker changes the word, runs the heavy
        // fence, and then reads `shared`. Without the fences it could miss that store after the owner had gone on.
        fence::light();
        self.owner.load(Relaxed) == thread_pointer() && self.word.load(Relaxed) == BIASED
            || self.revoke_bias(give_up)
                && (self.word.compare_exchange(FREE, FREE, AcqRel, Relaxed)).is_ok()
    }

    /// Waits for the call that holds the lock to return, but not for an open batch or in a thread domain.
    pub fn wait_for_call(&self) {
        self.wait_for_call_unless(|| false);
    }

    /// [`Self::wait_for_call`], which also ends when `is_harmless` says that the holder may be ignored.
    pub fn wait_for_call_unless(&self, is_harmless: impl Fn() -> bool) {
        let may_ignore = || self.is_batch_open() || is_harmless();
        if self.word.load(Relaxed) != SINGLE_THREADED {
            wait_until(|| self.becomes_idle(may_ignore) || may_ignore());
        }
    }

    #[inline(always)]
    pub(super) fn check_one_caller(&self, _begins: bool) {
        #[cfg(debug_assertions)]
        assert!(
            self.in_call.swap(_begins, Relaxed) != _begins || std::thread::panicking(),
            "two threads are in a queue that the application has promised to use from one"
        );
    }

    #[inline(always)]
    pub(super) fn state(&self) -> *mut T {
        #[cfg(feature = "loom")]
        return self.state.with_mut(|state| state);
        #[cfg(not(feature = "loom"))]
        self.state.get()
    }

    /// Puts the calling thread one call short of the bias, unless the lock is single-threaded.
    #[cfg(all(test, feature = "loom"))]
    pub fn skip_streak(&self) {
        if self.word.load(Relaxed) == FREE {
            self.owner.store(thread_pointer() + ON_STREAK, Relaxed);
            self.calls_until_bias.store(1, Relaxed);
        }
    }
}

fn wait_until(mut done: impl FnMut() -> bool) {
    let (mut looks, mut yields) = (0..LOOKS_BEFORE_YIELD, 0..YIELDS_BEFORE_SLEEP);
    while !done() {
        if let Some(look) = looks.next() {
            (0..FIRST_PAUSE.div_ceil(look + 1)).for_each(|_| std::hint::spin_loop());
        } else if yields.next().is_some() {
            yield_now();
        } else {
            pause(Duration::from_micros(100));
        }
    }
}

#[inline(always)]
fn take(word: &AtomicU8) -> bool {
    word.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
}

#[cfg(any(not(target_arch = "aarch64"), feature = "loom"))]
use {take as take_weakly, take as take_contended};

/// Makes one attempt at the lock. On arm64 the compiler's compare-and-swap is a call that picks its
/// instructions at run time, and a call would make every fast path save its registers.
#[cfg(all(target_arch = "aarch64", not(feature = "loom")))]
#[inline(always)]
fn take_weakly(word: &AtomicU8) -> bool {
    let failed: u32;
    // SAFETY: the instructions access only `word`, a live atomic, as an acquiring weak compare-and-swap.
    unsafe {
        std::arch::asm!(
            "ldaxrb {failed:w}, [{word}]",
            "cbnz {failed:w}, 2f",
            "stxrb {failed:w}, {held:w}, [{word}]",
            "2:",
            word = in(reg) word.as_ptr(),
            held = in(reg) u32::from(HELD),
            failed = out(reg) failed,
            options(nostack, preserves_flags),
        );
    }
    failed == 0
}

/// Makes a waiter's attempt at the lock. Exclusive pairs make waiters fail each other, where LSE's `casa` lets
/// one through. Whether the compiler's compare-and-swap uses LSE depends on how its runtime was built.
#[cfg(all(target_arch = "aarch64", not(feature = "loom")))]
fn take_contended(word: &AtomicU8) -> bool {
    /// Safety: the CPU has LSE.
    #[target_feature(enable = "lse")]
    unsafe fn take_with_lse(word: &AtomicU8) -> bool {
        take(word)
    }

    if std::arch::is_aarch64_feature_detected!("lse") {
        // SAFETY: the CPU has LSE, as has just been detected.
        unsafe { take_with_lse(word) }
    } else {
        take_weakly(word)
    }
}

#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use std::thread;

    use super::super::Guard;
    use super::*;

    fn lock(setup_calls: u32) -> QueueLock<u64> {
        fence::register();
        QueueLock::new(Sharing::ANY_THREAD, setup_calls, 0)
    }

    fn call(lock: &QueueLock<u64>, times: u16) {
        (0..times).for_each(|_| *Guard::lock(lock) += 1);
    }

    fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|all| all.spawn(work).join().unwrap())
    }

    fn is_biased(lock: &QueueLock<u64>) -> bool {
        lock.word.load(Relaxed) == BIASED
    }

    #[test]
    fn a_streak_earns_the_bias_and_another_thread_ends_it_for_good() {
        let lock = lock(0);
        call(&lock, STREAK);
        elsewhere(|| call(&lock, 1));
        call(&lock, STREAK - 1);
        assert!(!is_biased(&lock));
        call(&lock, 1);
        assert!(lock.is_idle() && is_biased(&lock));
        elsewhere(|| call(&lock, 1));
        call(&lock, u16::MAX);
        assert!(!is_biased(&lock));
    }

    #[test]
    fn the_thread_that_fills_a_queue_leaves_the_bias_to_the_next() {
        let lock = lock(1 << 15);
        elsewhere(|| call(&lock, 1 << 15));
        call(&lock, STREAK + 2);
        assert!(is_biased(&lock));
    }

    #[test]
    fn the_bias_moves_with_a_call_that_ends_on_another_thread() {
        let lock = lock(0);
        call(&lock, STREAK + 1);
        let guard = Guard::lock(&lock);
        elsewhere(|| {
            drop(guard);
            call(&lock, 1);
        });
        assert!(is_biased(&lock));
        call(&lock, 1);
        assert!(!is_biased(&lock));
    }

    #[test]
    fn a_revoker_that_gives_up_leaves_the_owner_to_finish() {
        let lock = lock(0);
        call(&lock, STREAK + 1);
        let guard = Guard::lock(&lock);
        assert!(!elsewhere(|| lock.is_idle()));
        assert!(elsewhere(|| Guard::try_lock(&lock).is_none()));
        drop(guard);
        call(&lock, 1);
        assert_eq!(lock.word.load(Relaxed), FREE);
    }

    #[test]
    fn no_call_is_lost_while_a_bias_is_revoked() {
        let locks = Vec::from_iter((0..2000).map(|_| lock(0)));
        let pass = || locks.iter().for_each(|lock| call(lock, 4 * STREAK));
        thread::scope(|all| [(); 3].map(|()| all.spawn(pass)).len());
        let calls = u64::from(3 * 4 * STREAK);
        assert!(locks.iter().all(|lock| *Guard::lock(lock) == calls));
    }

    #[test]
    #[cfg(debug_assertions)]
    fn a_second_thread_in_a_single_threaded_queue_is_caught() {
        // SAFETY: the test breaks the rule of one call at a time, but panics before a second guard exists.
        let lock = QueueLock::<_>::new(unsafe { Sharing::one_thread() }, 0, 0);
        let enter = || thread::scope(|all| all.spawn(|| call(&lock, 1)).join());
        assert!(enter().is_ok());
        let guard = Guard::lock(&lock);
        assert!(!lock.is_idle());
        assert!(enter().is_err());
        assert_eq!(*guard, 1);
    }
}
