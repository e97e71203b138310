//! `hnsctl inspect`: compares two snapshots of a process, and says what looks wrong and what DCA would save.

mod findings;
mod saving;
mod text;

use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use hns_kernel_abi::dca::DEFAULT_IDLE;
use serde::Serialize;

use crate::snapshot::{Footprint, Registry, Snapshot, Unreadable};
use crate::{processes, verbs};
use findings::Finding;
use saving::{Devices, Saving};

/// The time between two snapshots. A QP that posts nothing for so long would lose its ring under DCA.
const INTERVAL: Duration = Duration::from_millis(DEFAULT_IDLE);

#[derive(clap::Args)]
pub struct Options {
    /// The process. `hnsctl status` lists those that use a device.
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    pid: u32,
    /// Print JSON, on one line.
    #[arg(long)]
    json: bool,
    /// Go on until the process ends.
    #[arg(long)]
    watch: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    pid: u32,
    command: &'a str,
    findings: Vec<Finding>,
    memory: Footprint,
    dca: Saving,
    #[serde(flatten)]
    snapshot: &'a Snapshot,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let (pid, mut out) = (options.pid, BufWriter::new(out));
    let explain = |why: Unreadable| anyhow!("process {pid} {why}");
    let mut registry = Registry::of(pid).map_err(explain)?;
    let command = processes::command_of(pid).map_err(|error| explain(error.into()))?;
    let mut due = Instant::now() + INTERVAL;
    let mut earlier = registry.examine().map_err(explain)?;
    let devices = Devices::probe();
    loop {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        due = Instant::now() + INTERVAL;
        let snapshot = match registry.examine() {
            Err(Unreadable::Gone) if options.watch => {
                eprintln!("hnsctl: process {pid} has ended");
                return Ok(());
            }
            snapshot => snapshot.map_err(explain)?,
        };
        let report = Report {
            pid,
            command: &command,
            findings: findings::between(&earlier, &snapshot),
            memory: snapshot.footprint(),
            dca: Saving::between(&earlier, &snapshot, &devices),
            snapshot: &snapshot,
        };
        if options.json {
            serde_json::to_writer(&mut out, &report).map_err(io::Error::from)?;
            writeln!(out)?;
        } else if !options.watch {
            text::print(&report, &mut out)?;
        } else if let Some(size) = verbs::terminal_size() {
            text::show(&report, size, &mut out)?;
        } else {
            text::print(&report, &mut out)?;
            writeln!(out)?;
        }
        out.flush()?;
        if !options.watch {
            return Ok(());
        }
        earlier = snapshot;
    }
}

/// Finds the object of a listing among a snapshot's, which are in the order of their serial numbers.
fn same<T>(objects: &[T], serial: u32, serial_of: impl FnMut(&T) -> u32) -> Option<&T> {
    objects.get(objects.binary_search_by_key(&serial, serial_of).ok()?)
}
