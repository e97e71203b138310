//! Runs a command with a modelled hns RoCE device.
//!
//! A [`machine::Machine`] is the real driver on the [`platform`] of a process, bound to the model.
//! `uverbs` puts ib_core's interface on it, and `session` offers that to a command's processes
//! through the preload library. [`vfio`] offers the bare model to QEMU instead.

pub mod machine;
mod options;
pub mod platform;
pub mod port;
mod session;
mod task;
mod uverbs;
pub mod vfio;

use std::fmt::Display;
use std::process::ExitCode;

pub use options::Options;

/// The exit status when `hns-sim` itself fails, as with `env` and `timeout`.
pub const FAILURE: u8 = 125;

/// Does what `options` say, and returns the exit status.
pub fn run(options: &Options) -> anyhow::Result<ExitCode> {
    let model = options.model()?;
    match &options.vfio_user {
        Some(socket) => vfio::serve(socket, model).map(|()| ExitCode::SUCCESS),
        None => session::run(options, model),
    }
}

/// Ends `hns-sim` from any thread. What a session leaves is cleared up as after SIGKILL.
pub fn abandon(reason: impl Display) -> ! {
    use std::io::Write;
    _ = writeln!(std::io::stderr(), "hns-sim: {reason}");
    std::process::exit(FAILURE.into())
}
