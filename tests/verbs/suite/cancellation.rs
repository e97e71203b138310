//! Threads that have been asked to end by `pthread_cancel`.
//!
//! Unwinding Rust's frames by force is undefined. So a thread that acts on the request ends the
//! whole process first, with a status that its parent knows.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::thread;

use crate::process::{self, Ending};

const STATUS: i32 = 90;
/// How the process ends if the thread meets a cancellation point.
pub const CANCELLED: Ending = Ending::Status(STATUS);

const PTHREAD_CANCEL_ENABLE: c_int = 0;
const PTHREAD_CANCEL_DISABLE: c_int = 1;

/// Room for `struct _pthread_cleanup_buffer`.
type Cleanup = [usize; 4];

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    fn _pthread_cleanup_push(
        buffer: *mut Cleanup,
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut Cleanup, execute: c_int);
}

extern "C" fn end_process(_: *mut c_void) {
    process::exit(STATUS);
}

/// Keeps this thread from being cancelled, and says whether it could have been.
pub fn disable() -> bool {
    let mut old = PTHREAD_CANCEL_DISABLE;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old);
    old == PTHREAD_CANCEL_ENABLE
}

/// Runs `body` in a new thread, and gives it a function that asks for that thread's cancellation.
pub fn in_a_thread(body: impl FnOnce(fn()) + Send) {
    fn request() {
        // SAFETY: the request is deferred, and the handler below comes before any unwinding.
        assert_eq!(unsafe { libc::pthread_cancel(libc::pthread_self()) }, 0);
    }
    // glibc runs a handler once the unwinder has passed its buffer. One that is not on the
    // thread's stack counts as passed at the first frame.
    let mut cleanup = Cleanup::default();
    thread::scope(|scope| {
        scope.spawn(|| {
            let buffer = &raw mut cleanup;
            // SAFETY: the buffer outlives the thread, and nothing else uses it.
            unsafe { _pthread_cleanup_push(buffer, end_process, null_mut()) };
            body(request);
            assert!(disable(), "cancellation was left disabled");
            // SAFETY: it is the buffer that was pushed last.
            unsafe { _pthread_cleanup_pop(buffer, 0) };
        });
    });
}
