//! Threads of one context, each on its own core with its own QP and CQ.

use std::hint::{black_box, spin_loop};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use hns_verbs::{Api, Rig};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::loops::{self, List};
use crate::rows::Bench;

/// Deep enough that a run is long beside the error in starting together.
const DEPTH: usize = 8192;

/// Runs `verb` on `count` threads at once. Returns the operations, and the slowest thread's time.
///
/// `arithmetic` touches no memory, and shows what this machine's cores give at best.
pub fn race(rig: &Rig, verb: &str, count: usize) -> [u64; 2] {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).expect("our own affinity");
    let cores: Vec<_> = (0..CpuSet::count())
        .filter(|&core| allowed.is_set(core) == Ok(true))
        .collect();
    assert!(cores.len() >= count, "{count} cores are needed");
    // All threads store their doorbells in one plain word, so they take turns to set up.
    let (turn, ready, finished) = (Mutex::new(()), AtomicUsize::new(0), AtomicUsize::new(0));
    let meet = |counter: &AtomicUsize| {
        counter.fetch_add(1, SeqCst);
        while counter.load(SeqCst) < count {
            spin_loop();
        }
    };

    let run = |core| {
        let mut only = CpuSet::new();
        only.set(core)
            .and_then(|()| sched_setaffinity(this_thread, &only))
            .expect("a core of ours");
        let setting_up = turn.lock();
        let bench = Bench::new(rig, Api::CLASSIC, false, DEPTH);
        let (end, mut entries) = (bench.receiver(None), loops::entries());
        let mut write = List::sends(&bench.write(1, 64), 1);
        let mut receive = List::receives(bench.mr.sge(1024, 64), 1);
        if verb == "poll_cq" {
            receive.post(&end.qp, DEPTH);
            bench.deliver(&end, 64);
        }
        drop(setting_up);

        meet(&ready);
        let start = Instant::now();
        match verb {
            "post_send" => write.post(&end.qp, DEPTH),
            "post_recv" => receive.post(&end.qp, DEPTH),
            "poll_cq" => assert_eq!(loops::poll_cq(&end.recv_cq, 1, DEPTH, &mut entries), DEPTH),
            "arithmetic" => (0..16 * DEPTH).for_each(|step| _ = black_box(step.wrapping_mul(step))),
            _ => panic!("unknown verb: {verb}"),
        }
        let elapsed = start.elapsed();
        meet(&finished);
        elapsed
    };
    let slowest = thread::scope(|scope| {
        let threads: Vec<_> = cores[..count]
            .iter()
            .map(|&core| scope.spawn(move || run(core)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a thread failed"))
            .max()
    });
    [
        (count * DEPTH) as u64,
        slowest.unwrap_or_default().as_nanos() as u64,
    ]
}
