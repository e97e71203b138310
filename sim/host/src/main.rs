//! The `hns-sim` program.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    // A thread that died alone would leave a program waiting for its answer.
    std::panic::set_hook(Box::new(|panic| match Backtrace::capture() {
        trace if trace.status() == BacktraceStatus::Captured => {
            hns_sim::abandon(format_args!("{panic}\n{trace}"))
        }
        _ => hns_sim::abandon(panic),
    }));
    match hns_sim::Options::try_parse() {
        Ok(options) => hns_sim::run(&options)
            .unwrap_or_else(|error| hns_sim::abandon(format_args!("{error:#}"))),
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            _ = error.print();
            hns_sim::FAILURE.into()
        }
    }
}
