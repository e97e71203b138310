//! The cost of each data-path verb, beside the C provider's.

use anyhow::Result;
use hns_bench_client::{COLD, Completions, Locking, Receives, Request, Row};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::case::Case;
use crate::client::{Lab, Provider};
use crate::table::{self, LEGEND, judged, median};
use crate::{Options, chart, counts, targets};

/// The operations in a timed round. The model runs before each and leaves the caches and predictors
/// cold, which costs either provider some 3 µs, as much as a thousand operations.
const TIMED: usize = 8192;

/// The rows that docs/performance.md shows, and its chart.
const CHARTED: [Row; 12] = [
    Row::PostSend(Request::OneSge),
    Row::PostSend(Request::Inline(32)),
    Row::PostSend(Request::Inline(256)),
    Row::PostSend(Request::List),
    Row::Builder(Request::OneSge),
    Row::Builder(Request::Direct),
    Row::Builder(Request::List),
    Row::PostRecv(Receives { list: 1, sges: 1 }),
    Row::PostSrqRecv(Receives { list: 1, sges: 1 }),
    Row::PollCq(Completions::Sends, 1),
    Row::PollCq(Completions::Receives, 16),
    Row::PollCq(Completions::None, 1),
];

/// The headings of [`times`].
const TIMES: [&str; 5] = ["C 65, ns", "Ours, ns", "Empty, ns", "Speed-up", "of empty"];

/// The median nanoseconds of an operation on each provider and on empty functions, and the medians of their ratios
/// in each round. Everything runs on one core.
fn times(lab: &Lab, case: Case, rounds: u16) -> Result<[String; 5]> {
    let (this, mut one_core) = (Pid::this(), CpuSet::new());
    let all_cores = sched_getaffinity(this)?;
    one_core.set(sched_getcpu()?)?;
    sched_setaffinity(this, &one_core)?;
    let turns = lab.alternate(
        |provider| provider.options(case.card()),
        rounds,
        |client| {
            let [operations, time, _, floor] = case.run(client, TIMED, true)?;
            Ok([time, floor].map(|total| total as f64 / operations as f64))
        },
    )?;
    sched_setaffinity(this, &all_cores)?;

    let of = |figure: fn([f64; 3]) -> f64| {
        median(
            turns
                .iter()
                .map(|&[[theirs, _], [ours, floor]]| figure([theirs, ours, floor])),
        )
    };
    let (speed_up, of_floor) = (
        of(|[theirs, ours, _]| theirs / ours),
        of(|[_, ours, floor]| ours / floor),
    );
    let target = targets::of(case);
    Ok([
        format!("{:.1}", of(|all| all[0])),
        format!("{:.1}", of(|all| all[1])),
        format!("{:.1}", of(|all| all[2])),
        judged(
            speed_up,
            speed_up >= target.speed_up || of_floor <= target.of_floor,
        ),
        format!("{of_floor:.2}"),
    ])
}

pub fn native(lab: &Lab, options: &Options) -> Result<()> {
    let cases = Case::warm(options)?;
    eprintln!("Counting instructions under callgrind");
    let theirs = counts::instructions(lab, Provider::C65, &cases, &[])?;
    let ours = counts::instructions(lab, Provider::Ours, &cases, &[])?;
    eprintln!("Timing {} interleaved rounds of each row", options.rounds);
    let line = |(index, &case): (usize, &Case)| {
        let (theirs, ours) = (theirs[index], ours[index]);
        let share = judged(ours / theirs, ours / theirs <= targets::of(case).share);
        let counts = [
            case.to_string(),
            format!("{theirs:.0}"),
            format!("{ours:.0}"),
            share,
        ];
        Ok([&counts[..], &times(lab, case, options.rounds)?].concat())
    };
    let header = [&["Verb", "C 65", "Ours", "of C 65"][..], &TIMES].concat();
    let lines = cases
        .iter()
        .enumerate()
        .map(line)
        .collect::<Result<Vec<_>>>()?;
    table::print(&format!("Instructions and time {LEGEND}"), &header, &lines);

    if let Some(directory) = &options.charts {
        let is_charted =
            |case: &Case| case.locking == Locking::OneThread && CHARTED.contains(&case.row);
        let charted = || (0..cases.len()).filter(|&index| is_charted(&cases[index]));
        let names = Vec::from_iter(charted().map(|index| cases[index].to_string()));
        let [theirs, ours] =
            [theirs, ours].map(|counts| Vec::from_iter(charted().map(|index| counts[index])));
        chart::bars(&directory.join("instructions.svg"), &names, &theirs, &ours)?;
    }
    Ok(())
}

/// Whether a cold row's misses are counted. With more QPs or in turn they are the same, and take long to count.
pub fn has_misses(case: &Case) -> bool {
    !matches!(case.row, Row::PostSend(Request::Cold(qps)) if qps > COLD)
        && case.row != Row::PostSend(Request::InTurn)
}

pub fn cold(lab: &Lab, options: &Options) -> Result<()> {
    let line = |case: Case| {
        let mut misses = [String::new(), String::new()];
        if has_misses(&case) {
            let count = |provider| anyhow::Ok(counts::misses(lab, provider, &[case])?[0]);
            let (theirs, ours) = (count(Provider::C65)?, count(Provider::Ours)?);
            misses = [
                format!("{theirs:.2}"),
                judged(ours, ours <= targets::most_misses(case.row)),
            ];
        }
        Ok([
            &[case.to_string()][..],
            &misses,
            &times(lab, case, options.rounds)?,
        ]
        .concat())
    };
    let cases = Case::matching(&options.rows, true, &[Locking::OneThread])?;
    let lines = cases.into_iter().map(line).collect::<Result<Vec<_>>>()?;
    let header = [&["Verb", "C 65, misses", "Ours"][..], &TIMES].concat();
    table::print(&format!("Cache misses and time {LEGEND}"), &header, &lines);
    Ok(())
}
