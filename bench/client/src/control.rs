//! The provider's share of the verbs that create, reset and destroy objects.

use hns_bench_client::Locking;
use hns_verbs::{Api, Cq, Qp, QpSpec, Rig, State};
use nix::sys::resource::{UsageWho, getrusage};

use crate::loops::List;
use crate::meter::nanoseconds;
use crate::queues::{Bench, run_on_each};
use crate::share::share_of;

/// The objects that exist at once in a bulk row, and the completions in a full CQ.
const MANY: usize = 4000;
/// How often a round repeats a quick operation.
const REPEATS: usize = 50;
/// The depth of each queue, which is perftest's.
const DEPTH: u32 = 128;

/// Runs one round of `work`. Returns its operations, their nanoseconds, and their page faults if those count.
pub fn round(rig: &Rig, work: &str) -> [u64; 3] {
    let bench = Bench::new(rig, Api::CLASSIC, Locking::OneThread, MANY);
    let spec = QpSpec {
        send_wr: DEPTH,
        recv_wr: DEPTH,
        ..QpSpec::default()
    };
    let cq = bench.cq();
    let (qp, other_cq) = (|| rig.qp(&spec, &cq), || rig.cq(2 * DEPTH));
    let repeat = |once: &dyn Fn() -> u64| [REPEATS as u64, (0..REPEATS).map(|_| once()).sum(), 0];
    let looped = || bench.looped(&spec, &cq, &cq);
    match work {
        "qp" => repeat(&|| share_of(|| drop(qp())).1),
        "cq" => repeat(&|| share_of(|| drop(other_cq())).1),
        "qps" => in_bulk(qp),
        "cqs" => in_bulk(other_cq),
        "open" => repeat(&|| share_of(|| drop(rig.context.reopen().expect("ibv_open_device"))).1),
        "destroy" => {
            let _busy = fill(&bench, &cq);
            repeat(&|| {
                let idle = looped();
                share_of(|| drop(idle)).1
            })
        }
        "reset" => {
            let _busy = fill(&bench, &cq);
            repeat(&|| {
                // Its completion is the newest, so removing it moves all the others.
                let qp = looped();
                run_on_each([&qp], &bench.write(1, 64), 1);
                share_of(|| qp.force(State::RESET)).1
            })
        }
        "post" => first_posts(&bench, &Vec::from_iter((0..=REPEATS).map(|_| looped()))),
        _ => panic!("unknown work: {work}"),
    }
}

fn in_bulk<T>(create: impl Fn() -> T) -> [u64; 3] {
    let ((), time) = share_of(|| drop(Vec::from_iter((0..MANY).map(|_| create()))));
    [MANY as u64, time, 0]
}

/// Leaves [`MANY`] completions in `cq`, of the QP that it returns.
fn fill(bench: &Bench, cq: &Cq) -> Qp {
    let qp = bench.sender(cq);
    run_on_each([&qp], &bench.write(1, 64), MANY);
    qp
}

/// Posts once on each of `qps`. The first does not count, since it may load the provider's code.
fn first_posts(bench: &Bench, qps: &[Qp]) -> [u64; 3] {
    let faults = || {
        getrusage(UsageWho::RUSAGE_THREAD)
            .expect("getrusage")
            .minor_page_faults() as u64
    };
    let mut write = List::sends(&bench.write(1, 64), 1);
    let mut post = |qp: &Qp| assert_eq!(write.try_post(qp.raw()), 0);
    post(&qps[0]);
    let before = faults();
    let elapsed = nanoseconds(|| qps[1..].iter().for_each(post));
    [qps.len() as u64 - 1, elapsed, faults() - before]
}
