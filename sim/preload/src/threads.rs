//! Gives a new thread its creator's credentials, and lets it ring doorbells whatever mask it starts with.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{mem, ptr};

use crate::credentials::{self, Credentials};
use crate::signals;
use crate::system::{self, hide, next};

type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
type Start = (Routine, *mut c_void, Credentials);

/// # Safety
/// `start` is a boxed [`Start`], and is given up.
unsafe extern "C-unwind" fn run_thread(start: *mut c_void) -> *mut c_void {
    // SAFETY: `pthread_create` made the box, and the routine is the program's own for this argument.
    unsafe {
        let (routine, argument, inherited) = *Box::from_raw(start.cast::<Start>());
        credentials::inherit(inherited);
        signals::allow_faults();
        routine(argument)
    }
}

/// The C library calls a timer's function in a thread that blocks every signal. The function's
/// argument is the program's, so each function needs an entry of its own.
static TIMER_FUNCTIONS: [AtomicUsize; 8] = [const { AtomicUsize::new(0) }; 8];
const TIMER_ENTRIES: [Routine; 8] = [
    run_timer::<0>,
    run_timer::<1>,
    run_timer::<2>,
    run_timer::<3>,
    run_timer::<4>,
    run_timer::<5>,
    run_timer::<6>,
    run_timer::<7>,
];

unsafe extern "C-unwind" fn run_timer<const N: usize>(value: *mut c_void) -> *mut c_void {
    signals::allow_faults();
    // SAFETY: `timer_create` has stored a function there that takes a word, and whose result is not used.
    unsafe { mem::transmute::<usize, Routine>(TIMER_FUNCTIONS[N].load(SeqCst))(value) }
}

fn entry_for(function: usize) -> Option<Routine> {
    let takes = |slot: &AtomicUsize| {
        let held = slot.compare_exchange(0, function, SeqCst, SeqCst);
        held.is_ok() || held == Err(function)
    };
    Some(TIMER_ENTRIES[TIMER_FUNCTIONS.iter().position(takes)?])
}

hide! {
    fn pthread_create: (thread: *mut c_void, attributes: *const c_void, routine: Routine, argument: *mut c_void) -> c_int, real {
        if system::directory().is_none() {
            return real(thread, attributes, routine, argument);
        }
        let start = Box::into_raw(Box::<Start>::new((routine, argument, credentials::current())));
        let error = real(thread, attributes, run_thread, start.cast());
        if error != 0 {
            drop(Box::from_raw(start));
        }
        error
    }
}

/// Before glibc 2.36, `dlsym` gives this function's oldest version, which has another ABI.
#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn timer_create(
    clock: c_int,
    event: *const libc::sigevent,
    timer: *mut c_void,
) -> c_int {
    type Create = unsafe extern "C" fn(c_int, *const libc::sigevent, *mut c_void) -> c_int;
    let version = if cfg!(target_arch = "x86_64") {
        c"GLIBC_2.3.3"
    } else {
        c"GLIBC_2.17"
    };
    // SAFETY: the caller keeps the C function's contract. In `sigevent` the function of a thread
    // shares its place with the thread id, which is aligned for it.
    unsafe {
        let real = libc::dlvsym(libc::RTLD_NEXT, c"timer_create".as_ptr(), version.as_ptr());
        let Some(real) = mem::transmute::<*mut c_void, Option<Create>>(real) else {
            return system::report::<i64>(Err(system::Errno(libc::ENOSYS))) as c_int;
        };
        let mut event = event.as_ref().copied();
        if let Some(event) = event
            .as_mut()
            .filter(|event| event.sigev_notify == libc::SIGEV_THREAD)
        {
            let place = ptr::from_mut(event)
                .byte_add(mem::offset_of!(libc::sigevent, sigev_notify_thread_id));
            let function = &mut *place.cast::<usize>();
            *function = entry_for(*function).map_or(*function, |entry| entry as usize);
        }
        real(
            clock,
            event.as_ref().map_or(ptr::null(), ptr::from_ref),
            timer,
        )
    }
}
