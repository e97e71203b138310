//! `cargo xtask bench`: ours beside the C provider, in one run, as Markdown tables.

mod chart;
mod client;
mod dca;
mod instructions;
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
    /// Instructions for each data-path verb on aarch64, under QEMU.
    Arm64,
    /// Two threads' rate over one's.
    Threads,
    /// System calls and memory of creating and destroying objects.
    Objects,
    /// The memory that DCA saves, and the instructions that it costs.
    Dca,
    /// Fail if an instruction count is more than 3% above bench/instructions.txt.
    Check,
    /// Write today's instruction counts to bench/instructions.txt.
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
    let lab = Lab::build()?;
    for benchmark in &options.benchmarks {
        match benchmark {
            Benchmark::Verbs => verbs::native(&lab, &options)?,
            Benchmark::Arm64 => verbs::arm64(&lab, &options)?,
            Benchmark::Threads => threads::run(&lab, &options)?,
            Benchmark::Objects => objects::run(&lab)?,
            Benchmark::Dca => dca::run(&lab, &options)?,
            Benchmark::Check => regression::check(&lab)?,
            Benchmark::Record => regression::record(&lab)?,
        }
    }
    Ok(())
}
