//! Tells one thread's credentials from another's. Linux takes a command by `write` only under the very
//! credentials that the file was opened with. A thread starts with its creator's, and each of these
//! calls makes new ones, except that those for effective ids do nothing if no id changes.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::system::{hide, next};

/// A number that rises with each change, in whichever thread.
pub type Credentials = u32;

static NEWEST: AtomicU32 = AtomicU32::new(0);
/// The C library repeats a change of ids in every thread, and each makes its own credentials, so all
/// before these are out of date. These are the caller's, and stand in for those of a thread whose
/// creator is not known.
static LAST_SHARED_CHANGE: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static OWN: Cell<Option<Credentials>> = const { Cell::new(None) };
}

pub fn current() -> Credentials {
    let shared = LAST_SHARED_CHANGE.load(Relaxed);
    match OWN.get() {
        Some(own) if own >= shared => own,
        Some(_) => renew(),
        None => inherit(shared),
    }
}

pub fn inherit(credentials: Credentials) -> Credentials {
    OWN.set(Some(credentials));
    credentials
}

fn renew() -> Credentials {
    inherit(NEWEST.fetch_add(1, Relaxed) + 1)
}

fn note(result: c_int) -> c_int {
    if result == 0 {
        LAST_SHARED_CHANGE.store(renew(), Relaxed);
    }
    result
}

fn note_for_this_thread(has_changed: bool) {
    if has_changed {
        renew();
    }
}

fn note_if_ids_change(call: impl FnOnce() -> c_int) -> c_int {
    let ids = || {
        let mut ids = [0; 6];
        let [a, b, c, d, e, f] = &mut ids;
        // SAFETY: each argument is room for an id.
        _ = unsafe { (libc::getresuid(a, b, c), libc::getresgid(d, e, f)) };
        ids
    };
    let (before, result) = (ids(), call());
    if ids() == before {
        result
    } else {
        note(result)
    }
}

hide! {
    fn seteuid | setegid: (id: u32) -> c_int, real {
        note_if_ids_change(|| real(id))
    }

    fn setuid | setgid: (id: u32) -> c_int, real {
        note(real(id))
    }

    fn setreuid | setregid: (own: u32, effective: u32) -> c_int, real {
        note(real(own, effective))
    }

    fn setresuid | setresgid: (own: u32, effective: u32, saved: u32) -> c_int, real {
        note_if_ids_change(|| real(own, effective, saved))
    }

    fn setgroups | initgroups: (first: *const c_void, second: *const c_void) -> c_int, real {
        note(real(first, second))
    }

    fn capset: (header: *const c_void, data: *const c_void) -> c_int, real {
        let result = real(header, data);
        note_for_this_thread(result == 0);
        result
    }

    fn setfsuid | setfsgid: (id: u32) -> c_int, real {
        let before = real(id);
        note_for_this_thread(real(u32::MAX) != before);
        before
    }

    fn prctl: (option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int, real {
        let result = real(option, a, b, c, d);
        let changes = [libc::PR_SET_KEEPCAPS, libc::PR_CAPBSET_DROP, libc::PR_SET_SECUREBITS];
        note_for_this_thread(result == 0 && changes.contains(&option));
        result
    }
}
