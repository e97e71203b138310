//! Holds our counts of instructions and cache misses to the recorded ones.
//!
//! They depend on the compiler, so what is counted is built with Debian 13's, whatever this machine has.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use debian_archive::Arch;

use crate::case::Case;
use crate::client::{Lab, Provider};
use crate::counts;

/// How far a count may rise.
const TOLERANCE: f64 = 1.03;

type Counts = BTreeMap<String, f64>;

fn file() -> PathBuf {
    xtask::shell::root().join("bench/instructions.txt")
}

/// Counts by architecture and case. QEMU gives aarch64's on any machine, and x86-64's need such a one.
fn measure() -> Result<Counts> {
    let (lab, warm, cold) = (
        Lab::with_fixed_compiler()?,
        Case::warm("")?,
        Case::cold("")?,
    );
    let named = |what: &str, cases: &[Case], counts: Vec<f64>| {
        let names = cases.iter().map(|case| format!("{what} {case}"));
        names.zip(counts).collect::<Counts>()
    };
    let mut all = named(
        "aarch64",
        &warm,
        counts::arm64(&lab, Provider::Ours, &warm)?,
    );
    if Arch::HOST == Arch::Amd64 {
        let both = [&warm[..], &cold].concat();
        all.extend(named(
            "x86_64",
            &both,
            counts::instructions(&lab, Provider::Ours, &both, &[])?,
        ));
        all.extend(named(
            "x86_64 misses of",
            &cold,
            counts::misses(&lab, Provider::Ours, &cold)?,
        ));
    }
    Ok(all)
}

fn recorded() -> Result<Counts> {
    let entry = |line: &str| {
        let (case, count) = line.rsplit_once(": ")?;
        Some((case.to_owned(), count.parse().ok()?))
    };
    let text = fs::read_to_string(file())?;
    text.lines()
        .map(|line| entry(line).with_context(|| format!("{}: bad line `{line}`", file().display())))
        .collect()
}

fn rises(recorded: &Counts, now: &Counts) -> Vec<String> {
    let rise = |(case, now): (&String, &f64)| match recorded.get(case) {
        Some(before) if *now <= before * TOLERANCE => None,
        Some(before) => Some(format!("{case}: from {before:.2} to {now:.2}")),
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
        .map(|(case, count)| format!("{case}: {count:.2}\n"))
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
                .map(|&(name, count)| (name.to_owned(), count))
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
            ["new: not recorded", "rose: from 100.00 to 103.10"]
        );
    }
}
