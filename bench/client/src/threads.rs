//! Threads of one context, each on its own core: with queues of their own, or on one that they share.

use std::hint::{black_box, spin_loop};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use hns_bench_client::Locking;
use hns_verbs::{Api, QpType, Rig};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::loops::{self, List};
use crate::meter::{Targets, time};
use crate::queues::Bench;

/// Deep enough that a run is long beside the error in starting together.
const DEPTH: usize = 8192;
/// The deepest send queue.
const SHARED_DEPTH: usize = 32768;

/// Runs `work` on `count` cores. Each thread gets a function that returns once all have called it as often.
fn on_cores<T: Send>(count: usize, work: impl Fn(&mut dyn FnMut()) -> T + Sync) -> Vec<T> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).expect("our own affinity");
    let cores =
        Vec::from_iter((0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)));
    assert!(cores.len() >= count, "{count} cores are needed");
    let arrivals = AtomicUsize::new(0);
    let run = |core| {
        let (mut only, mut expected) = (CpuSet::new(), 0);
        (only
            .set(core)
            .and_then(|()| sched_setaffinity(this_thread, &only)))
        .expect("a core of ours");
        work(&mut || {
            expected += count;
            arrivals.fetch_add(1, SeqCst);
            while arrivals.load(SeqCst) < expected {
                spin_loop();
            }
        })
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(
            cores[..count]
                .iter()
                .map(|&core| scope.spawn(move || run(core))),
        );
        Vec::from_iter(
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a thread failed")),
        )
    })
}

fn nanoseconds(time: Option<Duration>) -> u64 {
    time.unwrap_or_default().as_nanos() as u64
}

/// Runs `verb` on `count` threads at once. Returns the operations, and the slowest thread's time.
///
/// `arithmetic` touches no memory, and shows what this machine's cores give at best.
pub fn race(rig: &Rig, verb: &str, count: usize) -> [u64; 2] {
    // All threads store their doorbells in one plain word, so they take turns to set up.
    let turn = Mutex::new(());
    let times = on_cores(count, |meet| {
        let setting_up = turn.lock();
        let bench = Bench::new(rig, Api::CLASSIC, Locking::OneThread, DEPTH);
        let (end, mut entries) = (bench.receiver(QpType::RC, 1, None), loops::entries());
        let qp = bench.settle(Targets::qp(&end.qp), Some(bench.depth));
        let (mut write, mut receive) = (List::sends(&bench.write(1, 64), 1), bench.receives(1, 1));
        if verb == "poll_cq" {
            receive.post(&qp, DEPTH);
            bench.deliver(&end, &bench.send(64));
        }
        drop(setting_up);

        meet();
        let ((), elapsed) = time(|| match verb {
            "post_send" => write.post(&qp, DEPTH),
            "post_recv" => receive.post(&qp, DEPTH),
            "poll_cq" => assert_eq!(
                loops::poll_cq(end.recv_cq.raw(), 1, DEPTH, &mut entries),
                DEPTH
            ),
            "arithmetic" => (0..16 * DEPTH).for_each(|step| _ = black_box(step.wrapping_mul(step))),
            _ => panic!("unknown verb: {verb}"),
        });
        meet();
        elapsed
    });
    [(count * DEPTH) as u64, nanoseconds(times.into_iter().max())]
}

/// Has two threads call `verb` on one queue, for [`SHARED_DEPTH`] calls or until it is full. Returns the calls,
/// the slower thread's time, and the calls of the thread that got fewer. If each call `is_timed`, which spaces
/// them out, it also returns the time that 999 of 1,000 stay below, and the longest.
pub fn contend(rig: &Rig, verb: &str, is_timed: bool) -> [u64; 5] {
    let bench = Bench::new(rig, Api::CLASSIC, Locking::OneThread, SHARED_DEPTH);
    let cq = bench.cq();
    let qp = bench.sender(&cq);
    let targets = bench.settle(
        Targets {
            cq: cq.raw(),
            ..Targets::qp(&qp)
        },
        None,
    );
    let threads = on_cores(2, |meet| {
        let (targets, mut wc) = (&targets, hns_verbs::zeroed());
        let mut list = List::sends(
            &bench.write(1, 64),
            if verb == "post_list" { 16 } else { 1 },
        );
        let (polls, qp) = (verb == "poll_cq", targets.qps[0]);
        let mut call = || match polls {
            true => loops::try_poll(targets.cq, &mut wc) == 0,
            false => list.try_post(qp) == 0,
        };
        // The first call revokes the bias, which is not what this measures.
        call();
        let mut waits = vec![Duration::MAX; SHARED_DEPTH];
        meet();
        let (calls, elapsed) = time(|| match is_timed {
            false => (0..SHARED_DEPTH).take_while(|_| call()).count(),
            true => (waits.iter_mut().map_while(|wait| {
                let (is_done, took) = time(&mut call);
                is_done.then(|| *wait = took)
            }))
            .count(),
        });
        waits.truncate(if is_timed { calls } else { 0 });
        (calls as u64, elapsed, waits)
    });
    let mut waits = Vec::from_iter(threads.iter().flat_map(|(.., waits)| waits).copied());
    waits.sort();
    let calls = threads.iter().map(|&(calls, ..)| calls);
    [
        calls.clone().sum(),
        nanoseconds(threads.iter().map(|&(_, elapsed, _)| elapsed).max()),
        calls.min().unwrap_or(0),
        nanoseconds(waits.get(waits.len() * 999 / 1000).copied()),
        nanoseconds(waits.pop()),
    ]
}
