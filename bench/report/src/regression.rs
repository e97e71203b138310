//! Holds our counts of instructions, cache misses, barriers and atomics to the recorded ones.
//!
//! They depend on the compiler, so what is counted is built with Debian 13's, whatever this machine has.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use debian_archive::Arch;
use hns_bench_client::Locking;

use crate::case::Case;
use crate::client::{Lab, Provider};
use crate::{arm64, counts, verbs};

/// How far a count may rise.
const TOLERANCE: f64 = 1.03;

/// An aarch64 row has its instructions, barriers and atomics. Any other has one count.
type Counts = BTreeMap<String, Vec<f64>>;

fn file() -> PathBuf {
    xtask::shell::root().join("bench/instructions.txt")
}

/// Counts by architecture and case. QEMU gives aarch64's on any machine, and x86-64's need such a one.
fn measure() -> Result<Counts> {
    let lab = Lab::with_fixed_compiler()?;
    // In a thread domain we run the same code as for one thread, and a shared lock adds the same to each row.
    let mut warm = Case::matching("", false, &[Locking::OneThread])?;
    warm.extend(Case::matching("by turns", false, &[Locking::Revoked])?);
    let mut cold = Case::matching("", true, &[Locking::OneThread])?;
    cold.retain(verbs::has_misses);
    let mut all = Counts::new();
    let mut add = |what: &str, cases: &[Case], counts: Vec<f64>| {
        let rounded = Vec::from_iter(counts.iter().map(|count| (count * 100.0).round() / 100.0));
        let names = cases.iter().map(|case| format!("{what} {case}"));
        all.extend(names.zip(rounded.chunks(rounded.len() / cases.len()).map(Vec::from)));
    };
    let costs = arm64::costs(&lab, Provider::Ours, &warm, None)?.into_iter();
    add(
        "aarch64",
        &warm,
        costs
            .flat_map(|cost| [cost.instructions, cost.barriers, cost.atomics])
            .collect(),
    );
    if Arch::HOST == Arch::Amd64 {
        let both = [&warm[..], &cold].concat();
        add(
            "x86_64",
            &both,
            counts::instructions(&lab, Provider::Ours, &both, &[])?,
        );
        add(
            "x86_64 misses of",
            &cold,
            counts::misses(&lab, Provider::Ours, &cold)?,
        );
    }
    Ok(all)
}

fn recorded() -> Result<Counts> {
    let entry = |line: &str| {
        let (case, counts) = line.rsplit_once(": ")?;
        let counts = counts.split(' ').map(|count| count.parse().ok());
        Some((case.to_owned(), counts.collect::<Option<_>>()?))
    };
    let text = fs::read_to_string(file())?;
    text.lines()
        .map(|line| entry(line).with_context(|| format!("{}: bad line `{line}`", file().display())))
        .collect()
}

fn rises(recorded: &Counts, now: &Counts) -> Vec<String> {
    let rise = |(case, now): (&String, &Vec<f64>)| match recorded.get(case) {
        Some(before)
            if now
                .iter()
                .zip(before)
                .all(|(now, before)| *now <= before * TOLERANCE) =>
        {
            None
        }
        Some(before) => Some(format!("{case}: from {before:.2?} to {now:.2?}")),
        None => Some(format!("{case}: not recorded")),
    };
    now.iter().filter_map(rise).collect()
}

pub fn check() -> Result<()> {
    let now = measure()?;
    let rises = rises(&recorded()?, &now).join("\n");
    ensure!(
        rises.is_empty(),
        "counts rose by more than 3%:\n{rises}\nIf that is meant, run `cargo xtask bench record`."
    );
    println!("{} counts are within 3% of the recorded ones", now.len());
    Ok(())
}

pub fn record() -> Result<()> {
    let mut counts = recorded()?;
    counts.retain(|case, _| Arch::HOST != Arch::Amd64 && case.starts_with("x86_64"));
    counts.extend(measure()?);
    let lines: Vec<_> = counts
        .iter()
        .map(|(case, counts)| {
            let counts = String::from_iter(counts.iter().map(|count| format!(" {count:.2}")));
            format!("{case}:{counts}\n")
        })
        .collect();
    Ok(fs::write(file(), lines.concat())?)
}

#[cfg(test)]
mod tests {
    use super::{Counts, rises};

    #[test]
    fn only_a_rise_past_three_percent_or_a_new_row_is_reported() {
        let counts = |rows: &[(&str, f64)]| {
            rows.iter()
                .map(|&(name, count)| (name.to_owned(), vec![1.0, count]))
                .collect::<Counts>()
        };
        let recorded = counts(&[("fell", 100.0), ("level", 100.0), ("rose", 100.0)]);
        let now = counts(&[
            ("fell", 50.0),
            ("level", 103.0),
            ("new", 1.0),
            ("rose", 103.1),
        ]);
        assert_eq!(
            rises(&recorded, &now),
            [
                "new: not recorded",
                "rose: from [1.00, 100.00] to [1.00, 103.10]"
            ]
        );
    }
}
