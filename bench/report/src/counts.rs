//! Counts each row's instructions and cache misses, with callgrind.

use std::{array, fs};

use anyhow::{Context, Result, ensure};
use hns_bench_client::{MEASURED, Row};

use crate::case::{Case, by_card};
use crate::client::{Client, Lab, Provider};

/// The operations in a round whose instructions are counted.
pub const COUNTED: usize = 1024;
/// Those in a round of posts whose misses are. The second such round passes each ring's end.
const MISSED: usize = 32 * COUNTED;

/// Runs each case twice and keeps the second round, which is free of first-use costs. Once the
/// client has ended, `totals` gives the counts of each measured call.
pub fn per_operation<const N: usize>(
    mut client: Client,
    cases: &[Case],
    length: fn(Row) -> usize,
    totals: impl FnOnce() -> Result<Vec<[u64; N]>>,
) -> Result<Vec<[f64; N]>> {
    let twice = cases.iter().flat_map(|case| [case; 2]);
    let rounds = twice.map(|case| case.run(&mut client, length(case.row), false));
    let rounds = rounds.collect::<Result<Vec<_>>>()?;
    client.finish()?;
    let totals = totals()?;
    let expected: u64 = rounds.iter().map(|[_, _, calls, _]| calls).sum();
    ensure!(
        totals.len() as u64 == expected,
        "{} of {expected} measured calls were counted",
        totals.len()
    );

    let mut totals = totals.into_iter();
    let mean = |[operations, _, calls, _]: [u64; 4]| {
        let own = Vec::from_iter(totals.by_ref().take(calls as usize));
        array::from_fn(|index| {
            own.iter().map(|counts| counts[index]).sum::<u64>() as f64 / operations as f64
        })
    };
    let means = Vec::from_iter(rounds.into_iter().map(mean));
    Ok(means.into_iter().skip(1).step_by(2).collect())
}

/// Runs the client under callgrind, and adds up these `events`.
fn callgrind(
    lab: &Lab,
    provider: Provider,
    cases: &[Case],
    length: fn(Row) -> usize,
    command: &[&str],
    events: &[&str],
) -> Result<Vec<f64>> {
    by_card(cases, |card, cases| {
        let profile = tempfile::NamedTempFile::new()?;
        let options = [
            "--tool=callgrind",
            "--trace-children=yes",
            "--collect-atstart=no",
            "--combine-dumps=yes",
            &format!("--toggle-collect={MEASURED}"),
            &format!("--dump-after={MEASURED}"),
            &format!("--callgrind-out-file={}", profile.path().display()),
        ];
        let wrapper = [command, &options].concat();
        let client = lab.start(provider, provider.options(card), &wrapper)?;
        let totals = || totals(&fs::read_to_string(&profile)?, events);
        Ok(per_operation(client, cases, length, totals)?.concat())
    })
}

/// The sum of `events` in each dump of a callgrind profile.
fn totals(profile: &str, events: &[&str]) -> Result<Vec<[u64; 1]>> {
    let lines = |key| {
        profile
            .lines()
            .filter_map(move |line| line.strip_prefix(key))
    };
    let names = lines("events: ")
        .next()
        .context("callgrind names no events")?;
    let sum = |figures: &str| {
        let named = names.split(' ').zip(figures.split(' '));
        named
            .filter(|(name, _)| events.contains(name))
            .map(|(_, figure)| Ok(figure.parse::<u64>()?))
            .sum::<Result<u64>>()
            .map(|sum| [sum])
    };
    // The dump at exit is empty.
    lines("totals: ")
        .filter(|&figures| figures != "0")
        .map(sum)
        .collect()
}

/// Instructions for each operation on this machine. `environment` holds `NAME=VALUE` settings.
pub fn instructions(
    lab: &Lab,
    provider: Provider,
    cases: &[Case],
    environment: &[&str],
) -> Result<Vec<f64>> {
    let command = [&["env"], environment, &["valgrind"]].concat();
    callgrind(lab, provider, cases, |_| COUNTED, &command, &["Ir"])
}

/// Misses for each operation, in a simulated data cache like Kunpeng 920's first.
pub fn misses(lab: &Lab, provider: Provider, cases: &[Case]) -> Result<Vec<f64>> {
    let length = |row| {
        if matches!(row, Row::PollCq(..)) {
            COUNTED
        } else {
            MISSED
        }
    };
    let command = [
        "valgrind",
        "--cache-sim=yes",
        "--D1=65536,4,64",
        "--I1=65536,4,64",
        "--LL=8388608,16,64",
    ];
    callgrind(lab, provider, cases, length, &command, &["D1mr", "D1mw"])
}
