//! The cost of each data-path verb, beside the C provider's.

use anyhow::Result;
use hns_bench_client::{Request, Row};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::client::{Lab, Provider};
use crate::instructions::{self, Case, PLAIN};
use crate::table::{self, judged, median};
use crate::{Options, chart};

/// The operations in a timed round. The model runs before each and leaves the caches and predictors
/// cold, which costs either provider some 3 µs, as much as a thousand operations.
const TIMED: usize = 8192;

/// What a row is held to. An infinite share is no limit.
struct Target {
    share_of_c65: f64,
    share_of_c44: f64,
    share_on_arm64: f64,
    speed_up: f64,
}

impl Target {
    fn of(row: Row) -> Self {
        let classic = |speed_up| Self {
            share_of_c65: 0.50,
            share_of_c44: 0.65,
            share_on_arm64: 0.55,
            speed_up,
        };
        let other = |share_of_c65| Self {
            share_of_c65,
            share_of_c44: f64::INFINITY,
            share_on_arm64: f64::INFINITY,
            speed_up: 1.4,
        };
        match row {
            Row::PostSend(Request::List) | Row::PostRecv(16) => classic(1.7),
            Row::PostSend(_) | Row::PostRecv(_) | Row::PollCq(..) => classic(2.0),
            Row::Builder(Request::List) => other(0.75),
            _ => other(0.65),
        }
    }
}

/// Median nanoseconds for each operation, and the median of the pairs' ratios.
struct Times {
    theirs: f64,
    ours: f64,
    speed_up: f64,
}

/// Alternates between the two providers on one core, so that both meet the same noise.
fn times(lab: &Lab, cases: &[Case], rounds: u16) -> Result<Vec<Times>> {
    let (this, mut one_core) = (Pid::this(), CpuSet::new());
    let all_cores = sched_getaffinity(this)?;
    one_core.set(sched_getcpu()?)?;
    sched_setaffinity(this, &one_core)?;
    let (mut theirs, mut ours) = (
        lab.start(Provider::C65, PLAIN, &[])?,
        lab.start(Provider::Ours, PLAIN, &[])?,
    );
    let mut times = Vec::new();
    for case in cases {
        let once = |client: &mut _| {
            case.run(client, TIMED)
                .map(|[operations, time, _]| time as f64 / operations as f64)
        };
        let pairs = (0..=rounds)
            .map(|_| Ok((once(&mut theirs)?, once(&mut ours)?)))
            .collect::<Result<Vec<_>>>()?;
        let warm = &pairs[1..];
        times.push(Times {
            theirs: median(warm.iter().map(|pair| pair.0)),
            ours: median(warm.iter().map(|pair| pair.1)),
            speed_up: median(warm.iter().map(|pair| pair.0 / pair.1)),
        });
    }
    sched_setaffinity(this, &all_cores)?;
    theirs.finish()?;
    ours.finish()?;
    Ok(times)
}

const LEGEND: &str = "for each request or completion, caller's loop included. TD: in a thread domain. *: misses its target.";

pub fn native(lab: &Lab, options: &Options) -> Result<()> {
    let cases = Case::matching(&options.rows)?;
    let locked = &cases[..cases.len() / 2];
    eprintln!("Counting instructions under callgrind");
    let c44 = instructions::native(lab, Provider::C44, locked, &[])?;
    let c65 = instructions::native(lab, Provider::C65, &cases, &[])?;
    let ours = instructions::native(lab, Provider::Ours, &cases, &[])?;
    eprintln!("Timing {} interleaved rounds of each row", options.rounds);
    let times = times(lab, &cases, options.rounds)?;

    let line = |(index, case): (usize, &Case)| {
        // Release 44 has no thread domains, so both cases of a row stand beside its locked one.
        let (c44, c65, ours, time) = (
            c44[index % locked.len()],
            c65[index],
            ours[index],
            &times[index],
        );
        let target = Target::of(case.row);
        vec![
            case.to_string(),
            format!("{c44:.0}"),
            format!("{c65:.0}"),
            format!("{ours:.0}"),
            judged(ours / c44, ours / c44 <= target.share_of_c44),
            judged(ours / c65, ours / c65 <= target.share_of_c65),
            format!("{:.1}", time.theirs),
            format!("{:.1}", time.ours),
            judged(time.speed_up, time.speed_up >= target.speed_up),
        ]
    };
    let header = [
        "Verb", "C 44", "C 65", "Ours", "of C 44", "of C 65", "C 65, ns", "Ours, ns", "Speed-up",
    ];
    let lines: Vec<_> = cases.iter().enumerate().map(line).collect();
    table::print(&format!("Instructions and time {LEGEND}"), &header, &lines);

    if let Some(directory) = &options.charts {
        let names: Vec<_> = locked.iter().map(Case::to_string).collect();
        chart::bars(&directory.join("instructions.svg"), &names, &c65, &ours)?;
    }
    Ok(())
}

pub fn arm64(lab: &Lab, options: &Options) -> Result<()> {
    let cases = Case::matching(&options.rows)?;
    eprintln!("Counting aarch64 instructions under QEMU");
    let theirs = instructions::arm64(lab, Provider::C65, &cases)?;
    let ours = instructions::arm64(lab, Provider::Ours, &cases)?;
    let line = |(case, (theirs, ours)): (&Case, (f64, f64))| {
        let share = judged(
            ours / theirs,
            ours / theirs <= Target::of(case.row).share_on_arm64,
        );
        vec![
            case.to_string(),
            format!("{theirs:.0}"),
            format!("{ours:.0}"),
            share,
        ]
    };
    let lines: Vec<_> = cases
        .iter()
        .zip(theirs.into_iter().zip(ours))
        .map(line)
        .collect();
    table::print(
        &format!("aarch64 instructions {LEGEND}"),
        &["Verb", "C 65", "Ours", "of C 65"],
        &lines,
    );
    Ok(())
}
