//! What each row costs on arm64, from QEMU's log of the instructions that it has executed.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::rc::Rc;
use std::{str, thread};

use anyhow::{Context, Result};
use debian_archive::{Arch, Packages, Suite, Tree};
use hns_bench_client::{FINISHED, MEASURED};
use nix::sys::stat::Mode;
use xtask::cross::Toolchain;
use xtask::shell::Run;

use crate::case::{Case, by_card};
use crate::client::{Client, Lab, Provider};
use crate::counts::{COUNTED, per_operation};
use crate::table::{self, judged, marked};
use crate::{Options, targets};

/// The cycles of an uncontended atomic on a Kunpeng 920, which llvm-mca takes for a plain instruction.
const ATOMIC_CYCLES: f64 = 17.0;

/// The cost of one operation.
#[derive(Clone, Copy)]
pub struct Cost {
    pub instructions: f64,
    /// `dmb` and `dsb`, releasing stores and acquiring loads.
    pub barriers: f64,
    /// Exclusive pairs, and LSE's swaps and additions.
    pub atomics: f64,
    /// With [`ATOMIC_CYCLES`], and only if they have been asked for.
    cycles: f64,
}

/// A block that QEMU has translated.
#[derive(Default)]
struct Block {
    /// The bytes of each instruction on a line, as llvm-mc reads them.
    bytes: String,
    /// Instructions, barriers and atomics.
    counts: [u64; 3],
}

impl Block {
    /// Adds the instruction on a line such as `0x5500001234:  d10043ff  sub sp, sp, #0x10`.
    fn add(&mut self, line: &str) -> Option<()> {
        let mut words = line.split_whitespace().skip(1);
        let [a, b, c, d] = u32::from_str_radix(words.next()?, 16).ok()?.to_le_bytes();
        self.bytes += &format!("{a} {b} {c} {d}\n");
        let mnemonic = words.next()?;
        let is_any = |prefixes: &[&str]| prefixes.iter().any(|prefix| mnemonic.starts_with(prefix));
        self.counts[0] += 1;
        self.counts[1] += u64::from(is_any(&["dmb", "dsb", "stlr", "ldar", "ldapr"]));
        self.counts[2] += u64::from(is_any(&[
            "ldxr", "ldaxr", "swp", "cas", "ldadd", "ldset", "ldclr",
        ]));
        Some(())
    }
}

/// The cycles that `blocks` take in llvm-mca's model of Kunpeng 920's core, which knows no cache miss.
fn modelled_cycles(llvm: &Tree, blocks: &[Rc<Block>]) -> Result<u64> {
    // The model is slow, and a round repeats one operation, so an eighth of it stands for the whole.
    let (whole, blocks) = (total(blocks, 0), &blocks[..blocks.len() / 8]);
    let folder = tempfile::tempdir()?;
    let (bytes, assembly) = (folder.path().join("bytes"), folder.path().join("assembly"));
    fs::write(
        &bytes,
        String::from_iter(blocks.iter().map(|block| &block.bytes[..])),
    )?;
    llvm.command("usr/lib/llvm-19/bin/llvm-mc")
        .args(["--disassemble", "--triple=aarch64", "--mcpu=tsv110", "-o"])
        .args([&assembly, &bytes])
        .run()?;
    // The trace has each call's callee in it already, so the call itself costs no more than a branch.
    let report = llvm
        .command("usr/lib/llvm-19/bin/llvm-mca")
        .args([
            "--mtriple=aarch64",
            "--mcpu=tsv110",
            "--iterations=1",
            "--call-latency=1",
        ])
        .args(["--instruction-info=false", "--resource-pressure=false"])
        // The model lacks LSE's instructions, so those cost only `ATOMIC_CYCLES`.
        .arg("--skip-unsupported-instructions=lack-sched")
        .arg(&assembly)
        .output()?;
    let cycles = (str::from_utf8(&report.stdout)?.lines())
        .find_map(|line| line.strip_prefix("Total Cycles:"))
        .with_context(|| format!("llvm-mca: {}", String::from_utf8_lossy(&report.stderr)))?;
    Ok(cycles.trim().parse::<u64>()? * whole / total(blocks, 0))
}

/// The sum of one of [`Block::counts`].
fn total(blocks: &[Rc<Block>], index: usize) -> u64 {
    blocks.iter().map(|block| block.counts[index]).sum()
}

/// Adds up the blocks that QEMU logs as executed within each measured call. Every other call gets its cycles from
/// `llvm`, since the first of a row's two rounds does not count.
fn read_log(log: &Path, llvm: Option<&Tree>) -> Result<Vec<[u64; 4]>> {
    let (mut blocks, mut listed) = (HashMap::<u64, Rc<Block>>::new(), None::<(u64, Block)>);
    let (mut executed, mut totals) = (None::<Vec<Rc<Block>>>, Vec::new());
    let (mut log, mut line) = (BufReader::new(File::open(log)?), String::new());
    let address = |text: &str| u64::from_str_radix(text, 16).context("an address in QEMU's log");
    while log.read_line(&mut line)? != 0 {
        if let Some((start, _)) = line
            .strip_prefix("0x")
            .and_then(|rest| rest.split_once(':'))
        {
            let (_, block) = listed.get_or_insert((address(start)?, Block::default()));
            block
                .add(&line)
                .with_context(|| format!("QEMU lists `{line}`"))?;
        } else if let Some((start, block)) = listed.take() {
            // An empty line ends the listing.
            blocks.insert(start, block.into());
        } else if let Some((name, symbol)) =
            (line.strip_prefix("Trace 0:")).and_then(|rest| rest.split_once(']'))
        {
            // The main thread has run a block, whose address is the second part of `name`.
            if symbol.trim() == MEASURED {
                executed.get_or_insert_default();
            } else if let Some(run) = executed.take_if(|_| symbol.trim() == FINISHED) {
                let sum = |index| total(&run, index);
                let cycles = llvm
                    .filter(|_| totals.len() % 2 == 1)
                    .map(|llvm| modelled_cycles(llvm, &run));
                totals.push([sum(0), sum(1), sum(2), cycles.transpose()?.unwrap_or(0)]);
            }
            if let Some(run) = &mut executed {
                let block = blocks.get(&address(name.split('/').nth(1).unwrap_or(name))?);
                run.push(
                    block
                        .context("QEMU ran a block that it had not listed")?
                        .clone(),
                );
            }
        }
        line.clear();
    }
    Ok(totals)
}

/// The cost of each case. `llvm` is needed for the cycles alone.
pub fn costs(
    lab: &Lab,
    provider: Provider,
    cases: &[Case],
    llvm: Option<&Tree>,
) -> Result<Vec<Cost>> {
    let toolchain = Toolchain::fetch()?;
    let program = toolchain
        .build(&["hns-bench-client"])?
        .join("hns-bench-client");
    let preload = toolchain
        .build(&["hns-sim-preload"])?
        .join("libhns_sim_preload.so");
    // libibverbs has no part in what is counted, so ours needs no suite that moves.
    let (suite, drivers) = match provider {
        Provider::Ours => (Suite::Trixie, toolchain.provider()?.join("lib/libhns")),
        _ => (Suite::Unstable, "hns".into()),
    };
    let libraries = ["ibverbs-providers", "librdmacm1t64", "libgcc-s1"];
    let root = Packages::new(suite, Arch::Arm64, libraries)
        .with_dependencies()
        .fetch()?;
    let qemu = Packages::new(Suite::Trixie, Arch::HOST, ["qemu-user"]).fetch()?;

    by_card(cases, |card, cases| {
        let directory = tempfile::tempdir()?;
        let log = directory.path().join("log");
        nix::unistd::mkfifo(&log, Mode::S_IRWXU)?;
        let mut sim = lab.dist.sim();
        sim.args(card.options(true))
            .args(["--provider", provider.kind(), "--"])
            .arg(qemu.path("usr/bin/qemu-aarch64"))
            .arg("-L")
            .arg(root.root())
            .args(["-cpu", "neoverse-n1", "-U", "LD_LIBRARY_PATH"])
            .args(["-E", &format!("RDMAV_DRIVERS={}", drivers.display())])
            .args(["-E", &format!("LD_PRELOAD={}", preload.display())])
            .args(["-d", "in_asm,exec,nochain", "-D"])
            .args([&log, &program])
            .arg(provider.kind());

        let llvm = llvm.cloned();
        let reader = thread::spawn(move || read_log(&log, llvm.as_ref()));
        let totals = || reader.join().expect("the log's reader");
        let cost = |[instructions, barriers, atomics, cycles]: [f64; 4]| Cost {
            instructions,
            barriers,
            atomics,
            cycles: cycles + atomics * ATOMIC_CYCLES,
        };
        let means = per_operation(Client::start(&mut sim)?, cases, |_| COUNTED, totals)?;
        Ok(means.into_iter().map(cost).collect())
    })
}

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    let cases = Case::warm(options)?;
    let llvm = Packages::new(Suite::Trixie, Arch::HOST, ["llvm-19"])
        .runnable()
        .fetch()?;
    eprintln!("Tracing aarch64 instructions under QEMU");
    let theirs = costs(lab, Provider::C65, &cases, Some(&llvm))?;
    let ours = costs(lab, Provider::Ours, &cases, Some(&llvm))?;
    let line = |((case, theirs), ours): ((&Case, Cost), Cost)| {
        let (target, speed_up) = (targets::of(*case), theirs.cycles / ours.cycles);
        let share = ours.instructions / theirs.instructions;
        let has_no_more = ours.barriers < theirs.barriers + 0.01;
        vec![
            case.to_string(),
            format!("{:.0}", theirs.instructions),
            format!("{:.0}", ours.instructions),
            judged(share, share <= target.share_on_arm64),
            format!("{:.1}", theirs.cycles),
            format!("{:.1}", ours.cycles),
            judged(speed_up, speed_up >= target.speed_up_on_arm64),
            format!("{:.2}, {:.2}", theirs.barriers, theirs.atomics),
            marked(
                format!("{:.2}, {:.2}", ours.barriers, ours.atomics),
                has_no_more,
            ),
        ]
    };
    let header = [
        "Verb",
        "C 65",
        "Ours",
        "of C 65",
        "C 65, cycles",
        "Ours",
        "Speed-up",
        "C 65, barriers and atomics",
        "Ours",
    ];
    let lines = Vec::from_iter(cases.iter().zip(theirs).zip(ours).map(line));
    table::print(
        &format!("aarch64 instructions and modelled cycles {}", table::LEGEND),
        &header,
        &lines,
    );
    Ok(())
}
