//! Under a limit of one ring, QPs take turns.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::fixtures::*;
use super::*;
use crate::process::{self, with_env};

cases! {
    a_qp_that_polls_each_completion_yields: Once | OnRequest | BeyondC,
    a_qp_that_always_has_requests_outstanding_yields: Once | OnRequest | BeyondC,
    destroying_unused_qps_starves_no_waiter: Once | OnRequest | BeyondC,
    time_spent_stopped_is_no_time_out: Once | OnRequest | BeyondC,
    a_stop_fails_none_of_several_waiters: Once | OnRequest | Slow | BeyondC,
}

/// Repeats `step` on another thread, with rising ids, while `waiter` takes its turns. Where turns are
/// quick it takes many. Returns how many steps there were.
fn beside(waiter: &(End, End), step: impl Fn(u64) + Sync) -> u64 {
    let (steps, done) = (AtomicU64::new(0), AtomicBool::new(false));
    let long_enough = Duration::from_millis(rounds(300, 10_000));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                step(steps.load(SeqCst));
                steps.fetch_add(1, SeqCst);
            }
        });
        let start = Instant::now();
        for id in 0.. {
            let before = steps.load(SeqCst);
            eventually("the other thread to go on", || {
                (steps.load(SeqCst) > before + 1).then_some(())
            });
            burst(waiter, id..id + 1);
            if start.elapsed() > long_enough {
                break;
            }
        }
        done.store(true, SeqCst);
    });
    steps.into_inner()
}

/// Under `hns-sim` a write runs within its post. With long ones the busy thread is hardly ever outside a call.
fn a_qp_that_polls_each_completion_yields() {
    const LONG: usize = 8 << 20;
    with_env(&[ON, ONE_RING], || {
        let rig = open_for(Feature::Dca);
        let (far, waiter) = (open_without_dca(), one_sender(&rig));
        let (busy, _peer) = links_to(&rig, &sender(), &far, 1).remove(0);
        let (source, target) = (rig.memory(LONG), far.memory(LONG));
        beside(&waiter, |id| {
            let request = Wr::new(id, Op::Write(target.at(0)), [source.sge(0, LONG)]);
            busy.qp.post(&[request]).unwrap();
            busy.send_cq.succeeds(id);
        });
    });
}

/// The peer takes one message at a time, more slowly than the QP sends them. So the ring is never
/// finished until the provider holds the QP's posts back.
fn a_qp_that_always_has_requests_outstanding_yields() {
    const OUTSTANDING: u64 = 16;
    with_env(&[ON, ONE_RING], || {
        let rig = open_for(Feature::Dca);
        let ((a, b), waiter) = (one_sender(&rig), one_sender(&rig));
        let post = |id| a.qp.post(&[Wr::new(id, Op::Send, [])]).unwrap();
        let done = AtomicBool::new(false);
        (0..OUTSTANDING).for_each(post);
        thread::scope(|scope| {
            scope.spawn(|| {
                b.qp.post_recv(&[Recv::new(0, [])]).unwrap();
                while !done.load(SeqCst) {
                    thread::sleep(Duration::from_millis(3));
                    if let [wc] = b.recv_cq.poll(1)[..] {
                        assert_eq!(wc.status, Status::SUCCESS);
                        b.qp.post_recv(&[Recv::new(0, [])]).unwrap();
                    }
                }
            });
            let polled = beside(&waiter, |id| {
                a.send_cq.succeeds(id);
                post(id + OUTSTANDING);
            });
            a.send_cq.all_succeed(polled..polled + OUTSTANDING);
            done.store(true, SeqCst);
        });
    });
}

/// openEuler's driver frees rings a second after the last DETACH, and the end of any DCA QP starts
/// that second again.
fn destroying_unused_qps_starves_no_waiter() {
    with_env(&[ON, ONE_RING], || {
        let rig = open_for(Feature::Dca);
        let (holder, waiter, cq) = (one_sender(&rig), one_sender(&rig), rig.cq(1));
        burst(&holder, 0..1);
        let (done, destroy_one) = (AtomicBool::new(false), || {
            drop(rig.pd.create_qp(&sender(), &cq, &cq).unwrap());
            thread::sleep(Duration::from_millis(20));
        });
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !done.load(SeqCst) {
                        destroy_one();
                    }
                });
            }
            beside(&waiter, |_| destroy_one());
            done.store(true, SeqCst);
        });
    });
}

/// The ring's holder waits for a peer in the same process, which answers soon after the stop.
fn time_spent_stopped_is_no_time_out() {
    /// No post waits for more than three seconds.
    const STOP: Duration = Duration::from_millis(3100);
    /// Nor does one give up in less than a second.
    const NO_TIME_OUT: Duration = Duration::from_millis(900);
    const A_FEW_RETRIES: Duration = Duration::from_millis(30);
    let attempt = || {
        let rig = open_for(Feature::Dca);
        let ((a, b), (c, d)) = (one_sender(&rig), one_sender(&rig));
        let (start, (sender, receiver)) = (Instant::now(), mpsc::channel());
        stall(&a);
        let ((outcome, time), stopped_at) = thread::scope(|scope| {
            let waiter = scope.spawn(|| {
                sender.send(()).unwrap();
                (c.qp.post(&[write(&c, &d, 1)]), start.elapsed())
            });
            receiver.recv().unwrap();
            thread::sleep(A_FEW_RETRIES);
            let stopped_at = start.elapsed();
            process::stop_for(STOP);
            thread::sleep(A_FEW_RETRIES);
            release(&a, &b);
            (waiter.join().unwrap(), stopped_at)
        });
        if outcome.is_err() {
            // A busy machine may have let the post time out while the process was running.
            let running = match time > stopped_at + STOP {
                true => time - STOP,
                false => time,
            };
            assert!(running >= NO_TIME_OUT, "{outcome:?} after {time:?}");
            return None;
        }
        c.send_cq.succeeds(1);
        assert_arrived(&d.mr, 1);
        Some(())
    };
    with_env(&[ON, ONE_RING], || {
        eventually("a post to outlast the stop", attempt)
    });
}

/// Each QP always has requests outstanding, so two of them are in line at any time. After the stop
/// they come back in any order.
fn a_stop_fails_none_of_several_waiters() {
    const OUTSTANDING: u64 = 4;
    with_env(&[ON, ONE_RING], || {
        let (links, done) = (senders(&open_for(Feature::Dca), 3), AtomicBool::new(false));
        let keep_busy = |(a, b): &(End, End)| {
            for id in (0..).take_while(|_| !done.load(SeqCst)) {
                a.qp.post(&[write(a, b, id)]).unwrap();
                if let Some(oldest) = id.checked_sub(OUTSTANDING) {
                    a.send_cq.succeeds(oldest);
                }
            }
        };
        thread::scope(|scope| {
            for link in &links {
                scope.spawn(|| keep_busy(link));
            }
            for _ in 0..4 {
                thread::sleep(Duration::from_millis(4500));
                process::stop_for(Duration::from_millis(3100));
            }
            thread::sleep(Duration::from_millis(4500));
            done.store(true, SeqCst);
        });
    });
}
