//! Sharing SIGSEGV with the program.
//!
//! From the first mapping of device memory on, the kernel's handler is ours. The program still sets
//! and reads an action of its own, which gets every fault that is not a doorbell. The signal is kept
//! out of every mask, since the kernel kills a thread that faults with it blocked.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

use libc::{SIGSEGV, sighandler_t, siginfo_t, sigset_t};

use crate::doorbell;
use crate::system::{self, hide, keeping_errno, next};

type Action = libc::sigaction;
type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

const SEGV_ACCERR: c_int = 2;

/// The action that the program believes SIGSEGV to have, once the kernel has ours instead.
struct ProgramAction {
    locked: AtomicBool,
    action: UnsafeCell<Option<Action>>,
}

// SAFETY: `action` is reached only with `locked` held.
unsafe impl Sync for ProgramAction {}

static PROGRAM: ProgramAction = ProgramAction {
    locked: AtomicBool::new(false),
    action: UnsafeCell::new(None),
};

fn with_program_action<T>(work: impl FnOnce(&mut Option<Action>) -> T) -> T {
    // No handler may run on this thread while it holds the lock.
    let mask = change_mask(libc::SIG_SETMASK, &all_signals());
    while PROGRAM.locked.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
    // SAFETY: the lock is held.
    let value = work(unsafe { &mut *PROGRAM.action.get() });
    PROGRAM.locked.store(false, Ordering::Release);
    change_mask(libc::SIG_SETMASK, &mask);
    value
}

/// The thread that held the lock at the `fork`, if any, does not exist in the child.
pub fn unlock_in_forked_child() {
    PROGRAM.locked.store(false, Ordering::Release);
}

/// Unblocks the signal, in case the process or the thread has started with it blocked.
pub fn allow_faults() {
    let mut faults = default_action().sa_mask;
    // SAFETY: `faults` is a valid set.
    unsafe { libc::sigaddset(&mut faults, SIGSEGV) };
    change_mask(libc::SIG_UNBLOCK, &faults);
}

fn default_action() -> Action {
    // SAFETY: zeros are SIG_DFL with no flags and an empty mask.
    unsafe { mem::zeroed() }
}

fn all_signals() -> sigset_t {
    let mut set = default_action().sa_mask;
    // SAFETY: `set` is a valid set.
    unsafe { libc::sigfillset(&mut set) };
    set
}

fn without_faults(mut set: sigset_t) -> sigset_t {
    // SAFETY: `set` is a valid set.
    unsafe { libc::sigdelset(&mut set, SIGSEGV) };
    set
}

/// Changes the thread's mask, and returns the old one.
fn change_mask(how: c_int, set: &sigset_t) -> sigset_t {
    type Change = unsafe extern "C" fn(c_int, *const sigset_t, *mut sigset_t) -> c_int;
    let mut old = default_action().sa_mask;
    // SAFETY: both are valid sets.
    unsafe { next!(pthread_sigmask: Change)(how, set, &mut old) };
    old
}

/// Gives the kernel `action`, if any, and returns what it had.
fn exchange_kernel_action(action: Option<&Action>) -> Action {
    type Exchange = unsafe extern "C" fn(c_int, Option<&Action>, &mut Action) -> c_int;
    let mut old = default_action();
    // SAFETY: the handler is ours, or one that the program chose.
    unsafe { next!(sigaction: Exchange)(SIGSEGV, action, &mut old) };
    old
}

fn our_handler() -> sighandler_t {
    on_fault as Handler as sighandler_t
}

/// Installs our handler on the stack that the program's would run on.
fn install_in_front_of(program: &Action) {
    let mut ours = default_action();
    ours.sa_sigaction = our_handler();
    ours.sa_flags = libc::SA_SIGINFO | (program.sa_flags & (libc::SA_ONSTACK | libc::SA_RESTART));
    ours.sa_mask = all_signals();
    exchange_kernel_action(Some(&ours));
}

/// Puts our handler in front of whichever the kernel has. That may be a new one even after the first
/// call: UCX looks `sigaction` up behind this library.
pub fn claim_faults() {
    with_program_action(|program| {
        let current = exchange_kernel_action(None);
        if current.sa_sigaction != our_handler() {
            install_in_front_of(program.insert(current));
        }
    });
}

/// `sigaction` for SIGSEGV, as the program sees it.
fn exchange_program_action(new: Option<Action>) -> Action {
    with_program_action(|program| match (program, new) {
        (None, new) => exchange_kernel_action(new.as_ref()),
        (Some(program), Some(new)) if new.sa_sigaction != our_handler() => {
            install_in_front_of(&new);
            mem::replace(program, new)
        }
        (Some(program), _) => *program,
    })
}

unsafe extern "C-unwind" fn on_fault(_: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both structures to a handler with SA_SIGINFO, and a fault of this
    // kind has an address.
    unsafe {
        let doorbell = (*info).si_code == SEGV_ACCERR
            && keeping_errno(|| {
                doorbell::emulate((*info).si_addr() as usize, &mut *context.cast())
            });
        if !doorbell {
            pass_on(info, context.cast());
        }
    }
}

/// Does with a signal what the kernel would have done without us.
///
/// # Safety
/// The arguments are those of the running handler.
unsafe fn pass_on(info: *mut siginfo_t, context: *mut libc::ucontext_t) {
    let action = with_program_action(|program| {
        let action = program.unwrap_or_else(default_action);
        if action.sa_flags & libc::SA_RESETHAND != 0 {
            *program = Some(default_action());
        }
        action
    });
    // SAFETY: `info` and `context` are those that the kernel gave the signal handler.
    let (sent, interrupted_mask) = unsafe { ((*info).si_code <= 0, (*context).uc_sigmask) };
    match action.sa_sigaction {
        libc::SIG_IGN if sent => {}
        libc::SIG_IGN | libc::SIG_DFL => {
            // A real fault recurs when we return, so that the core dump shows the right place.
            exchange_kernel_action(Some(&default_action()));
            if sent {
                // SAFETY: takes no pointer.
                unsafe { libc::raise(SIGSEGV) };
            }
        }
        handler => {
            let mut mask = action.sa_mask;
            if action.sa_flags & libc::SA_NODEFER == 0 {
                // SAFETY: `mask` is a valid set.
                unsafe { libc::sigaddset(&mut mask, SIGSEGV) };
            }
            change_mask(libc::SIG_SETMASK, &interrupted_mask);
            change_mask(libc::SIG_BLOCK, &mask);
            // SAFETY: the program installed this as a handler. One without SA_SIGINFO ignores the
            // registers of the last two arguments.
            unsafe {
                mem::transmute::<sighandler_t, Handler>(handler)(SIGSEGV, info, context.cast())
            }
        }
    }
}

fn set_program_handler(handler: sighandler_t, flags: c_int) -> sighandler_t {
    let action = Action {
        sa_sigaction: handler,
        sa_flags: flags,
        ..default_action()
    };
    exchange_program_action(Some(action)).sa_sigaction
}

/// Calls `call` with a copy of `set` that lets faults through.
///
/// # Safety
/// `set` is null or a valid set.
unsafe fn with_faults_allowed(
    set: *const sigset_t,
    call: impl FnOnce(*const sigset_t) -> c_int,
) -> c_int {
    // SAFETY: as this function requires.
    let allowed = unsafe { set.as_ref() }.filter(|_| system::directory().is_some());
    call(
        allowed
            .map(|set| without_faults(*set))
            .as_ref()
            .map_or(set, ptr::from_ref),
    )
}

fn is_shared(signal: c_int) -> bool {
    signal == SIGSEGV && system::directory().is_some()
}

hide! {
    fn sigaction: (signal: c_int, new: *const Action, old: *mut Action) -> c_int, real {
        if is_shared(signal) {
            let previous = exchange_program_action(new.as_ref().copied());
            if !old.is_null() {
                old.write(previous);
            }
            return 0;
        }
        match new.as_ref().filter(|_| system::directory().is_some()) {
            Some(new) => real(signal, &Action { sa_mask: without_faults(new.sa_mask), ..*new }, old),
            None => real(signal, new, old),
        }
    }

    fn signal | bsd_signal: (number: c_int, handler: sighandler_t) -> sighandler_t, real {
        if is_shared(number) {
            return set_program_handler(handler, libc::SA_RESTART);
        }
        real(number, handler)
    }

    fn sysv_signal | __sysv_signal: (number: c_int, handler: sighandler_t) -> sighandler_t, real {
        if is_shared(number) {
            return set_program_handler(handler, libc::SA_RESETHAND | libc::SA_NODEFER);
        }
        real(number, handler)
    }

    fn sigprocmask | pthread_sigmask: (how: c_int, set: *const sigset_t, old: *mut sigset_t) -> c_int, real {
        match how {
            libc::SIG_UNBLOCK => real(how, set, old),
            _ => with_faults_allowed(set, |set| real(how, set, old)),
        }
    }

    // A handler that interrupts one of these runs with its mask.

    fn sigsuspend: (set: *const sigset_t) -> c_int, real {
        with_faults_allowed(set, |set| real(set))
    }

    fn ppoll: (fds: usize, count: usize, timeout: usize, set: *const sigset_t) -> c_int, real {
        with_faults_allowed(set, |set| real(fds, count, timeout, set))
    }

    fn __ppoll_chk: (fds: usize, count: usize, timeout: usize, set: *const sigset_t, room: usize) -> c_int, real {
        with_faults_allowed(set, |set| real(fds, count, timeout, set, room))
    }

    fn epoll_pwait: (fd: c_int, events: usize, room: c_int, timeout: c_int, set: *const sigset_t) -> c_int, real {
        with_faults_allowed(set, |set| real(fd, events, room, timeout, set))
    }

    fn pselect: (count: c_int, reads: usize, writes: usize, errors: usize, timeout: usize, set: *const sigset_t) -> c_int, real {
        with_faults_allowed(set, |set| real(count, reads, writes, errors, timeout, set))
    }
}
