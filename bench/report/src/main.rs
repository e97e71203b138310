//! `cargo xtask bench`: ours beside the C provider, in one run, as Markdown tables.

mod case;
mod chart;
mod client;
mod counts;
mod dca;
mod objects;
mod regression;
mod table;
mod threads;
mod ucx;
mod verbs;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use client::Lab;

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// Instructions and time for each data-path verb.
    Verbs,
    /// Cache misses and time for one request on each of 1,000 QPs in turn.
    Cold,
    /// Instructions for each data-path verb on aarch64, under QEMU.
    Arm64,
    /// Two threads' rate over one's.
    Threads,
    /// System calls and memory of creating and destroying objects.
    Objects,
    /// The memory that DCA saves, and the instructions that it costs.
    Dca,
    /// Fail if a count of instructions or misses is more than 3% above bench/instructions.txt.
    Check,
    /// Write today's counts to bench/instructions.txt.
    Record,
}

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
    /// How many interleaved rounds the median time is taken from.
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Also draw charts into this directory.
    #[arg(long, value_name = "DIR")]
    charts: Option<PathBuf>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    for benchmark in &options.benchmarks {
        match benchmark {
            Benchmark::Verbs => verbs::native(&Lab::build()?, &options)?,
            Benchmark::Cold => verbs::cold(&Lab::build()?, &options)?,
            Benchmark::Arm64 => verbs::arm64(&Lab::build()?, &options)?,
            Benchmark::Threads => threads::run(&Lab::build()?, &options)?,
            Benchmark::Objects => objects::run(&Lab::build()?)?,
            Benchmark::Dca => dca::run(&Lab::build()?, &options)?,
            Benchmark::Check => regression::check()?,
            Benchmark::Record => regression::record()?,
        }
    }
    Ok(())
}
