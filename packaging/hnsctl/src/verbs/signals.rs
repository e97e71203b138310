//! The two signals whose inherited handling this program changes, and gives back to a program that it becomes.
//!
//! Rust ignores SIGPIPE before `main`, and restores the default for a new program, but systemd's services expect
//! it ignored. With SIGCHLD ignored, we could not wait for a child.

use std::ffi::c_int;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

const SIGNALS: [c_int; 2] = [libc::SIGPIPE, libc::SIGCHLD];
static INHERITED: OnceLock<[libc::sighandler_t; 2]> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = set_defaults;

extern "C" fn set_defaults() {
    // SAFETY: no handler is installed.
    INHERITED.get_or_init(|| SIGNALS.map(|signal| unsafe { libc::signal(signal, libc::SIG_DFL) }));
}

/// Becomes `command`, or says why not.
pub fn exec(command: &mut Command) -> io::Error {
    let restore = || {
        for (signal, &action) in SIGNALS
            .into_iter()
            .zip(INHERITED.get().into_iter().flatten())
        {
            // SAFETY: a program starts with no handler, so `action` is SIG_IGN or SIG_DFL.
            unsafe { libc::signal(signal, action) };
        }
        Ok(())
    };
    // SAFETY: `exec` does not fork, so `restore` runs in an ordinary process.
    unsafe { command.pre_exec(restore) }.exec()
}
