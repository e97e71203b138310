//! Counts the changes to the process's credentials. Linux takes a command by `write` only under the very
//! credentials that the file was opened with, and each of these calls makes new ones,
//! except that those for effective ids do nothing if no id changes.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::system::{hide, next};

static CHANGES: AtomicU32 = AtomicU32::new(0);

pub fn changes() -> u32 {
    CHANGES.load(Relaxed)
}

fn note(result: c_int) -> c_int {
    CHANGES.fetch_add((result == 0).into(), Relaxed);
    result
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

    fn setgroups | initgroups | capset: (first: *const c_void, second: *const c_void) -> c_int, real {
        note(real(first, second))
    }
}
