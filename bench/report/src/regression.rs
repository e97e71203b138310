//! Holds our instruction counts to the recorded ones.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::client::{Lab, Provider};
use crate::instructions::{self, Case};

/// How far a count may rise.
const TOLERANCE: f64 = 1.03;

type Counts = BTreeMap<String, f64>;

fn file() -> PathBuf {
    xtask::shell::root().join("bench/instructions.txt")
}

/// Counts by architecture and case.
fn measure(lab: &Lab) -> Result<Counts> {
    let cases = Case::matching("")?;
    let counts = instructions::native(lab, Provider::Ours, &cases, &[])?;
    Ok(cases
        .iter()
        .map(|case| format!("{ARCH} {case}"))
        .zip(counts)
        .collect())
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
        Some(before) => Some(format!("{case}: from {before:.1} to {now:.1}")),
        None => Some(format!("{case}: not recorded")),
    };
    now.iter().filter_map(rise).collect()
}

pub fn check(lab: &Lab) -> Result<()> {
    let now = measure(lab)?;
    let rises = rises(&recorded()?, &now).join("\n");
    ensure!(
        rises.is_empty(),
        "instruction counts rose by more than 3%:\n{rises}\nIf that is meant, run `cargo xtask bench record`."
    );
    println!(
        "{} instruction counts are within 3% of the recorded ones",
        now.len()
    );
    Ok(())
}

pub fn record(lab: &Lab) -> Result<()> {
    let mut counts = recorded()?;
    counts.retain(|case, _| !case.starts_with(ARCH));
    counts.extend(measure(lab)?);
    let lines: Vec<_> = counts
        .iter()
        .map(|(case, count)| format!("{case}: {count:.1}\n"))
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
            ["new: not recorded", "rose: from 100.0 to 103.1"]
        );
    }
}
