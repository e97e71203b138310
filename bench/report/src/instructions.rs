//! Counts the instructions of each row: with callgrind on this machine, with QEMU for aarch64.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, ensure};
use debian_archive::{Arch, Packages, Suite};
use hns_bench_client::{FINISHED, MEASURED, Row};
use nix::sys::stat::Mode;
use xtask::cross::{self, Toolchain};
use xtask::shell::Run;

use crate::client::{self, Client, Lab, Provider};

/// `hns-sim`'s options for measuring the provider alone.
pub const PLAIN: &[&str] = &["--plain-doorbells"];

/// The operations in a round whose instructions are counted.
const COUNTED: usize = 1024;

/// A row, with or without a thread domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub row: Row,
    pub lockless: bool,
}

impl Case {
    /// Every case whose row's name contains `text`: first all with locks, then all without.
    pub fn matching(text: &str) -> Result<Vec<Self>> {
        let rows = Row::all()
            .into_iter()
            .filter(|row| *row != Row::PostAndPoll && row.to_string().contains(text));
        let cases = [false, true].map(|lockless| {
            rows.clone()
                .map(|row| Self { row, lockless })
                .collect::<Vec<_>>()
        });
        ensure!(!cases[0].is_empty(), "no row's name contains `{text}`");
        Ok(cases.concat())
    }

    /// Runs one round of `count`. Returns its operations, nanoseconds and measured calls.
    pub fn run(self, client: &mut Client, count: usize) -> Result<[u64; 3]> {
        let index = Row::all()
            .iter()
            .position(|&row| row == self.row)
            .context("an unlisted row")?;
        client.ask(&format!(
            "row {index} {} {count}",
            if self.lockless { "lockless" } else { "locked" }
        ))
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.row, if self.lockless { ", TD" } else { "" })
    }
}

/// Runs each case twice and keeps the second round, which is free of first-use costs. Once the
/// client has ended, `totals` gives the instructions of each measured call.
fn per_operation(
    mut client: Client,
    cases: &[Case],
    totals: impl FnOnce() -> Result<Vec<u64>>,
) -> Result<Vec<f64>> {
    let mut rounds = Vec::new();
    for case in cases {
        rounds.extend([
            case.run(&mut client, COUNTED)?,
            case.run(&mut client, COUNTED)?,
        ]);
    }
    client.finish()?;
    let totals = totals()?;
    let expected: u64 = rounds.iter().map(|[_, _, calls]| calls).sum();
    ensure!(
        totals.len() as u64 == expected,
        "{} of {expected} measured calls were counted",
        totals.len()
    );

    let mut totals = totals.into_iter();
    let mut mean = |[operations, _, calls]: [u64; 3]| {
        totals.by_ref().take(calls as usize).sum::<u64>() as f64 / operations as f64
    };
    let means: Vec<f64> = rounds.into_iter().map(&mut mean).collect();
    Ok(means.into_iter().skip(1).step_by(2).collect())
}

/// Instructions for each operation on this machine. `environment` holds `NAME=VALUE` settings.
pub fn native(
    lab: &Lab,
    provider: Provider,
    cases: &[Case],
    environment: &[&str],
) -> Result<Vec<f64>> {
    let profile = tempfile::NamedTempFile::new()?;
    let mut valgrind: Vec<OsString> = ["env"].iter().chain(environment).map(Into::into).collect();
    valgrind.extend(
        [
            "valgrind",
            "--tool=callgrind",
            "--trace-children=yes",
            "--collect-atstart=no",
            "--combine-dumps=yes",
        ]
        .map(Into::into),
    );
    valgrind.extend(
        ["--toggle-collect", "--dump-after"].map(|option| format!("{option}={MEASURED}").into()),
    );
    valgrind.push(format!("--callgrind-out-file={}", profile.path().display()).into());
    let valgrind: Vec<_> = valgrind.iter().map(OsString::as_os_str).collect();

    per_operation(lab.start(provider, PLAIN, &valgrind)?, cases, || {
        let text = fs::read_to_string(&profile)?;
        let totals = text
            .lines()
            .filter_map(|line| line.strip_prefix("totals: ")?.parse().ok());
        // The dump at exit is empty.
        Ok(totals.filter(|&total| total != 0).collect())
    })
}

/// Instructions for each operation on aarch64, under Debian unstable's libibverbs.
pub fn arm64(lab: &Lab, provider: Provider, cases: &[Case]) -> Result<Vec<f64>> {
    let toolchain = Toolchain::fetch()?;
    let program = toolchain.program("hns-bench-client", "hns-bench-client")?;
    toolchain
        .cargo("build")
        .args(["--release", "-p", "hns-sim-preload"])
        .run()?;
    let preload = cross::output("release").join("libhns_sim_preload.so");
    let root = client::rdma_core(Suite::Unstable, Arch::Arm64)?;
    let drivers = match provider {
        Provider::Ours => {
            let prefix = cross::output("dist");
            xtask::provider::build(
                toolchain.cargo("rustc"),
                &cross::output("provider"),
                toolchain.gcc(),
                &prefix,
            )?;
            prefix.join("lib/libhns").display().to_string()
        }
        _ => "hns".to_owned(),
    };
    let qemu = Packages::new(Suite::Trixie, Arch::HOST, ["qemu-user"])
        .fetch()?
        .path("usr/bin/qemu-aarch64");

    let directory = tempfile::tempdir()?;
    let log = directory.path().join("log");
    nix::unistd::mkfifo(&log, Mode::S_IRWXU)?;
    let mut sim = lab.dist.sim();
    sim.args(PLAIN)
        .args(["--provider", provider.kind(), "--"])
        .arg(qemu)
        .arg("-L")
        .arg(root.root());
    sim.args([
        "-cpu",
        "neoverse-n1",
        "-U",
        "LD_LIBRARY_PATH",
        "-E",
        &format!("RDMAV_DRIVERS={drivers}"),
    ]);
    sim.args(["-E", &format!("LD_PRELOAD={}", preload.display())]);
    sim.args(["-d", "in_asm,exec,nochain", "-D"])
        .arg(&log)
        .arg(program)
        .arg(provider.kind());

    let reader = thread::spawn(move || count_blocks(&log));
    per_operation(Client::start(&mut sim)?, cases, || {
        reader.join().expect("the log's reader")
    })
}

/// Adds up the translated blocks that QEMU logs as executed within each measured call.
fn count_blocks(log: &Path) -> Result<Vec<u64>> {
    let mut lengths = std::collections::HashMap::<String, u64>::new();
    let (mut translated, mut total, mut totals) = (0, None, Vec::new());
    let (mut log, mut line) = (BufReader::new(File::open(log)?), String::new());
    while log.read_line(&mut line)? != 0 {
        if line.starts_with("0x") {
            translated += 1;
        } else if let Some((block, symbol)) = line
            .strip_prefix("Trace ")
            .and_then(|rest| rest.split_once(']'))
        {
            // A block runs first straight after the listing of its instructions.
            if translated != 0 {
                lengths.insert(block.to_owned(), std::mem::take(&mut translated));
            }
            match symbol.trim() {
                MEASURED => _ = total.get_or_insert(0),
                FINISHED => totals.extend(total.take()),
                _ => {}
            }
            if let Some(total) = &mut total {
                *total += lengths
                    .get(block)
                    .context("QEMU ran a block that it had not listed")?;
            }
        }
        line.clear();
    }
    Ok(totals)
}
