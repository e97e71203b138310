//! `cargo xtask bench`: ours beside the C provider, in one run, as Markdown tables.

mod arm64;
mod case;
mod chart;
mod client;
mod control;
mod counts;
mod dca;
mod inspection;
mod objects;
mod regression;
mod simulator;
mod slowest;
mod table;
mod targets;
mod threads;
mod ucx;
mod verbs;
mod wake;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use client::Lab;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// Instructions and time for each data-path verb.
    Verbs,
    /// Cache misses and time for one request on each of many QPs.
    Cold,
    /// Instructions, modelled cycles, barriers and atomics for each data-path verb on aarch64, under QEMU.
    Arm64,
    /// Two threads, each on its own queues and both on one.
    Threads,
    /// The provider's share of creating, resetting and destroying objects.
    Control,
    /// System calls and memory of creating and destroying objects.
    Objects,
    /// The time that `hnsctl inspect` takes, and whether it holds up the process.
    Inspect,
    /// The rate of hns-sim itself, and how its costs grow.
    Simulator,
    /// The memory that DCA saves, and the instructions that it costs: the next seven tables, or those of them that are named.
    Dca,
    /// DCA: the instructions of a QP that has its ring.
    Attached,
    /// DCA: the system calls of QPs that are used in turn.
    Turns,
    /// DCA: the memory of programs whose QPs fall quiet.
    Quiet,
    /// DCA: the commands to the kernel in the slowest call.
    Slowest,
    /// DCA: the cost of a post on a QP whose ring has gone back.
    Wake,
    /// DCA: the memory of UCX's io_demo.
    Ucx,
    /// DCA: the peak memory of a sweep over many QPs.
    Sweep,
    /// Fail if a count of instructions, misses, barriers or atomics is more than 3% above bench/instructions.txt.
    Check,
    /// Write today's counts to bench/instructions.txt.
    Record,
}

const DCA_TABLES: [Benchmark; 7] = {
    use Benchmark::{Attached, Quiet, Slowest, Sweep, Turns, Ucx, Wake};
    [Attached, Turns, Quiet, Slowest, Wake, Ucx, Sweep]
};

/// Measures our provider beside the C one. The figures are the provider's CPU and memory cost on
/// a modelled device, not the card's throughput.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
pub struct Options {
    /// What to measure.
    #[arg(default_value = "verbs")]
    benchmarks: Vec<Benchmark>,
    /// Only the rows whose name contains this text.
    #[arg(long, value_name = "TEXT", default_value = "")]
    rows: String,
    /// Also run each row on queues that a second thread has used ("shared"), and in a thread domain ("TD").
    #[arg(long)]
    all_locks: bool,
    /// How many interleaved rounds the median time is taken from.
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Also draw charts into this directory.
    #[arg(long, value_name = "DIR")]
    charts: Option<PathBuf>,
}

fn run(benchmark: Benchmark, options: &Options) -> Result<()> {
    let named = |table| options.benchmarks.contains(table);
    match benchmark {
        Benchmark::Verbs => verbs::native(&Lab::build()?, options),
        Benchmark::Cold => verbs::cold(&Lab::build()?, options),
        Benchmark::Arm64 => arm64::run(&Lab::build()?, options),
        Benchmark::Threads => threads::run(&Lab::build()?, options),
        Benchmark::Control => control::run(&Lab::build()?, options),
        Benchmark::Objects => objects::run(&Lab::build()?),
        Benchmark::Inspect => inspection::run(&Lab::build()?),
        Benchmark::Simulator => simulator::run(&Lab::build()?, options),
        Benchmark::Dca if DCA_TABLES.iter().any(named) => Ok(()),
        Benchmark::Dca => DCA_TABLES.iter().try_for_each(|&table| run(table, options)),
        Benchmark::Attached => dca::attached(&Lab::build()?),
        Benchmark::Turns => dca::turns(&Lab::build()?),
        Benchmark::Quiet => dca::quiet(&Lab::build()?),
        Benchmark::Slowest => slowest::run(&Lab::build()?),
        Benchmark::Wake => wake::run(&Lab::build()?),
        Benchmark::Ucx => ucx::run(&Lab::build()?),
        Benchmark::Sweep => dca::sweep(&Lab::build()?, options),
        Benchmark::Check => regression::check(),
        Benchmark::Record => regression::record(),
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    options
        .benchmarks
        .iter()
        .try_for_each(|&benchmark| run(benchmark, &options))
}
