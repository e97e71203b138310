//! The verbs program that every benchmark runs, on each provider, under `hns-sim`.
//!
//! Its argument says whose provider must answer: `rust` or `system`. It answers each line of input
//! with a line of numbers, so that the caller can interleave several providers.
//!
//! | Request | Answer |
//! |---|---|
//! | `row INDEX LOCKING COUNT counted\|timed` | operations, nanoseconds, measured calls, and if timed the nanoseconds of empty functions |
//! | `contend VERB timed\|untimed` | calls, nanoseconds, the calls of the thread that got fewer, and if timed the nanoseconds of a slow call and of the slowest |
//! | `control WORK` | operations, the provider's nanoseconds, page faults |
//! | `threads VERB COUNT` | operations, nanoseconds |
//! | `objects KIND COUNT` | growth of resident memory in bytes, uverbs commands |
//! | `idle QPS` | growth of peak resident memory, and of the driver's memory, in bytes |
//! | `quiet WORKLOAD QPS SECONDS` | growth of resident and of pinned memory, and what `hnsctl inspect` says that DCA would save, in bytes |
//! | `inspect QPS text\|json` | nanoseconds of `hnsctl inspect`, and how often a polling thread has slept meanwhile |
//! | `simulator WORK OTHERS`, `rate BYTES` | operations, nanoseconds |
//! | `turns QPS` | uverbs commands, messages |
//! | `slowest quiet\|stuck posts\|others QPS` | QPs with a ring, milliseconds, 1 if it ended in time, uverbs commands in all, and in the slowest of each kind of call |
//! | `first QPS` | uverbs commands in all first posts, and in the slowest |
//! | `wake WORKLOAD POOLS` | bytes of a ring, pools that grew, and medians: uverbs commands, nanoseconds of a waking post and of an ordinary one |

mod control;
mod inspection;
#[allow(unsafe_code)]
mod loops;
mod memory;
#[allow(unsafe_code)]
mod meter;
mod model;
mod program;
mod queues;
mod rows;
#[allow(unsafe_code)]
mod share;
#[allow(unsafe_code)]
mod simulator;
mod slowest;
mod threads;
mod wake;
mod workloads;

use std::{env, io};

use hns_bench_client::{Locking, Row};
use hns_verbs::{Api, Context, Provider, Rig};

fn main() {
    let context = Context::open(Api::CLASSIC).expect("an hns device");
    let expected = match env::args().nth(1).as_deref() {
        Some("rust") => Provider::Rust,
        Some("system") => Provider::System,
        _ => panic!("usage: hns-bench-client rust|system"),
    };
    assert_eq!(
        context.provider(),
        expected,
        "{:?} answered",
        context.provider_path()
    );
    let rig = Rig::new(context);
    println!("0");

    let mut prepared: Option<(String, rows::Round)> = None;
    for line in io::stdin().lines().map(Result::unwrap) {
        let number = |word: &str| word.parse::<usize>().expect("a number");
        let answer = match line.split(' ').collect::<Vec<_>>()[..] {
            ["row", index, locking, count, how] => {
                prepared.take_if(|(request, _)| *request != line);
                let (_, round) = prepared.get_or_insert_with(|| {
                    let row = Row::all()[number(index)];
                    (
                        line.clone(),
                        rows::prepare(&rig, row, Locking::ALL[number(locking)], number(count)),
                    )
                });
                let mut meter = meter::Meter {
                    floor: (how == "timed").then_some(0),
                    ..Default::default()
                };
                let operations = round(&mut meter) as u64;
                vec![
                    operations,
                    meter.nanoseconds,
                    meter.calls,
                    meter.floor.unwrap_or(0),
                ]
            }
            ["threads", verb, count] => threads::race(&rig, verb, number(count)).to_vec(),
            ["contend", verb, how] => threads::contend(&rig, verb, how == "timed").to_vec(),
            ["control", work] => control::round(&rig, work).to_vec(),
            ["objects", kind, count] => memory::objects(&rig, kind, number(count)).to_vec(),
            ["idle", qps] => memory::idle_connections(&rig, number(qps)).to_vec(),
            ["quiet", workload, qps, seconds] => {
                let quiet = std::time::Duration::from_secs(number(seconds) as u64);
                workloads::after_quiet(&rig, workload, number(qps), quiet).to_vec()
            }
            ["inspect", qps, format] => inspection::cost(&rig, number(qps), format).to_vec(),
            ["simulator", work, others] => simulator::cost(&rig, work, number(others)).to_vec(),
            ["rate", bytes] => simulator::rate(&rig, number(bytes)).to_vec(),
            ["turns", qps] => workloads::in_turn(&rig, number(qps)).to_vec(),
            ["slowest", "quiet", calls, qps] => slowest::among_quiet(&rig, calls, number(qps)),
            ["slowest", "stuck", calls, qps] => slowest::among_stuck(&rig, calls, number(qps)),
            ["first", qps] => slowest::first_posts(&rig, number(qps)).to_vec(),
            ["wake", workload, pools] => wake::cost(workload, number(pools)).to_vec(),
            _ => panic!("unknown request: {line}"),
        };
        println!(
            "{}",
            answer
                .iter()
                .map(u64::to_string)
                .collect::<Vec<_>>()
                .join(" ")
        );
    }
}
