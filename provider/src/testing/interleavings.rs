//! loom runs the real post, poll, event, reset, reclaim and destroy code in every order: on a pool
//! of one ring, on a pool of two chunks that may shrink, under both drivers' rules, and on a QP under a
//! thread domain. The scenarios at the end run again with a lock's bias, and with one about to be granted.
//!
//! Besides what each test asserts, loom reports any race on a queue's cells and any deadlock, and
//! the kernel any command that overlaps another on one QP or comes after its end.

use std::mem::MaybeUninit;
use std::rc::Rc;
use std::sync::Arc;

use hns_hw::Layout;
use hns_hw::cqe::{Cqe, CqeStatus};
use loom::thread::{Builder, JoinHandle};

use super::fixture::{self, Fixture, fetch, pool, sender, write};
use super::kernel::{self, KernelSpec};
use crate::abi::{MaybeSet, ParentInit, ParentMask, QpMask, QpState, QpType, TdInit};
use crate::dca::PooledQp;
use crate::domain::{Pd, Td};
use crate::heap::{Handle, Ref};
use crate::os::page_size;
use crate::qp::{Qp, post_send};
use crate::sync::{Acquire, AtomicBool, Guard, QueueLock, Release, Sharing};

const PREEMPTIONS: usize = 3;
const STACK_BYTES: usize = 1 << 16;

/// Lets a closure that is not `Send` go to one of loom's threads.
struct Shared<T>(T);
// SAFETY: loom runs all of its threads on one of the system's, so the value never leaves that.
unsafe impl<T> Send for Shared<T> {}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    let work = Shared(work);
    Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(move || { work }.0())
        .unwrap()
}

fn in_every_order(whole: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(PREEMPTIONS), 10_000);
    model.check(move || spawn(whole).join().unwrap());
}

/// Runs `scenario` with two QPs, of which the first has the ring and one write outstanding.
fn explore(scenario: impl Fn(&Rc<Fixture>, Handle<Qp>, Handle<Qp>) + Copy + Send + Sync + 'static) {
    in_every_order(move || {
        let page = page_size() as u32;
        let fx = Rc::new(Fixture::new(
            KernelSpec::default(),
            Some(pool(page, page.into(), page.into())),
        ));
        let [holder, other] = [(); 2].map(|()| fx.qp(QpType::RC, sender(page / 64), None));
        assert_eq!(write(&holder, 1), 0);
        scenario(&fx, holder, other);
    });
}

/// Runs `scenario` on each driver, in a pool that may shrink and has at most `rings`. The first two QPs
/// each have a chunk and one write outstanding, and the third has neither.
fn explore_chunks(rings: u64, scenario: fn(&Rc<Fixture>, [Handle<Qp>; 3])) {
    for openeuler in [false, true] {
        in_every_order(move || {
            let (page, spec) = (page_size() as u32, KernelSpec::driver(openeuler));
            let fx = Rc::new(Fixture::new(
                spec,
                Some(pool(page, rings * u64::from(page), 0)),
            ));
            let qps = [(); 3].map(|()| fx.qp(QpType::RC, sender(page / 64), None));
            assert_eq!([write(&qps[0], 1), write(&qps[1], 1)], [0; 2]);
            scenario(&fx, qps);
            let size = fx.counters().pool_size;
            assert_eq!(
                size as usize,
                kernel::with(|it| it.pool_pages()) * hns_hw::PAGE_SIZE
            );
        });
    }
}

/// Runs `scenario` with a QP that the kernel has just failed, with a send and a receive outstanding.
/// It does so under a thread domain, and under none.
fn explore_failure(scenario: fn(&Rc<Fixture>, &Qp)) {
    for thread_domain in [true, false] {
        in_every_order(move || {
            let fx = Rc::new(Fixture::new(KernelSpec::default(), None));
            let td = Td::allocate(fx.context, &TdInit { comp_mask: 0 }).unwrap();
            let attr = ParentInit {
                pd: fx.pd.to_c().as_ptr(),
                td: if thread_domain {
                    td.to_c().as_ptr()
                } else {
                    std::ptr::null_mut()
                },
                comp_mask: ParentMask::empty(),
                alloc: MaybeSet::new(None),
                free: MaybeSet::new(None),
                pd_context: MaybeSet::new(std::ptr::null_mut()),
            };
            // SAFETY: only the scenario's own thread posts, and loom reports it if another comes in.
            let pd = unsafe { Pd::allocate_parent(fx.context, &attr) }.unwrap();
            let cap = fixture::duplex(1, 1);
            let qp = fx.qp_in(&pd, QpType::RC, cap, None);
            assert_eq!([write(&qp, 1), fixture::receive(&qp, 1, &[])], [0; 2]);
            kernel::with(|kernel| kernel.enter(qp.handle(), QpState::ERR));
            scenario(&fx, &qp);
            qp.destroy().unwrap();
            pd.destroy().unwrap();
            td.destroy().unwrap();
        });
    }
}

fn meanwhile<T: Send + 'static>(qp: &Qp, act: impl FnOnce(&Qp) -> T + 'static) -> JoinHandle<T> {
    // SAFETY: each scenario joins its threads before it lets the QP go.
    let qp = unsafe { Ref::new(qp) };
    spawn(move || act(&qp))
}

type FailurePath = fn(&Rc<Fixture>, &Qp) -> JoinHandle<()>;

/// The two ways in which another thread learns of the failure: an event, and a completion.
const FAILURE_PATHS: [FailurePath; 2] = [
    |_, qp| meanwhile(qp, Qp::check_for_failure),
    |fx, qp| {
        let (fx, mut bytes) = (fx.clone(), [0; 2 * Cqe::BYTES]);
        let entry = Cqe::ZERO.with(Cqe::STATUS, CqeStatus::LOCAL_PROT_ERR.bits());
        entry
            .with(Cqe::LCL_QPN, qp.number().into())
            .write_bytes(&mut bytes);
        fx.complete(&bytes);
        spawn(move || drop(fx.poll(1).unwrap()))
    },
];

fn flushed_to(qp: &Qp) -> (u32, u32) {
    kernel::with(|kernel| {
        let qp = kernel.qp(qp.handle());
        (qp.flushed_to, qp.receives_flushed_to)
    })
}

fn drain(fx: &Fixture, holder: &Qp) {
    fx.complete_send(holder, 0);
    assert_eq!(fx.poll(1).unwrap()[0].wr_id, 1);
}

fn write_meanwhile(qp: &Qp, wr_id: u64) -> JoinHandle<i32> {
    meanwhile(qp, move |qp| write(qp, wr_id))
}

/// A write was either put where the device will look for it, or refused for want of a ring.
fn check(qp: &Qp, index: usize, wr_id: u64, status: i32) -> bool {
    match status {
        0 => assert_eq!(fetch(qp, index), Some(wr_id)),
        other => assert_eq!(other, libc::ENOMEM),
    }
    status == 0
}

#[test]
fn a_post_and_a_reclaim_leave_the_ring_with_exactly_one_qp() {
    explore(|fx, holder, other| {
        drain(fx, &holder);
        let rival = write_meanwhile(&other, 3);
        let (own, rival) = (write(&holder, 2), rival.join().unwrap());
        assert_ne!(check(&holder, 1, 2, own), check(&other, 0, 3, rival));
    });
}

#[test]
fn an_id_outlasts_its_ring_until_it_is_polled() {
    explore(|fx, holder, other| {
        let rival = write_meanwhile(&other, 3);
        drain(fx, &holder);
        if !check(&other, 0, 3, rival.join().unwrap()) {
            assert!(check(&other, 0, 3, write(&other, 3)));
        }
    });
}

#[test]
fn ageing_never_takes_a_ring_from_under_a_post() {
    explore(|fx, holder, _| {
        drain(fx, &holder);
        fx.wait(2000);
        let poster = write_meanwhile(&holder, 2);
        fx.wait(2000);
        assert!(check(&holder, 1, 2, poster.join().unwrap()));
    });
}

#[test]
fn a_reclaim_never_touches_a_qp_that_is_being_destroyed() {
    explore(|fx, holder, other| {
        drain(fx, &holder);
        let rival = write_meanwhile(&other, 3);
        holder.destroy().unwrap();
        assert!(check(&other, 0, 3, rival.join().unwrap()));
    });
}

#[test]
fn a_post_that_is_about_to_wait_gets_a_ring_that_comes_free_meanwhile() {
    explore_chunks(2, |fx, [quiet, _busy, new]| {
        // A QP that has posted twice is not evicted, so the new one has to wait.
        fx.wait(200);
        assert_eq!(write(&quiet, 2), 0);
        fx.complete_send(&quiet, 1);
        assert_eq!(fx.poll(1).unwrap().len(), 1);
        fx.wait(600);
        let rival = write_meanwhile(&new, 3);
        fixture::move_to(&quiet, QpState::ERR);
        fx.wait(200);
        assert!(check(&new, 0, 3, rival.join().unwrap()));
    });
}

#[test]
fn a_query_and_a_reset_never_overlap_a_detach() {
    explore(|fx, holder, other| {
        drain(fx, &holder);
        let rival = write_meanwhile(&other, 3);
        holder
            .query(
                &mut MaybeUninit::uninit(),
                QpMask::STATE,
                &mut MaybeUninit::uninit(),
            )
            .unwrap();
        fixture::move_to(&holder, QpState::RESET);
        check(&other, 0, 3, rival.join().unwrap());
    });
}

#[test]
fn a_failed_qps_post_is_flushed_and_spares_the_rings_next_holder() {
    explore(|_, failed, second| {
        kernel::with(|kernel| kernel.enter(failed.handle(), QpState::ERR));
        let late = write_meanwhile(&failed, 2);
        assert_eq!(
            [write(&second, 3), write(&second, 4), late.join().unwrap()],
            [0; 3]
        );
        assert_eq!([fetch(&second, 0), fetch(&second, 1)], [Some(3), Some(4)]);
        failed.check_for_failure();
        assert_eq!(
            kernel::with(|kernel| kernel.qp(failed.handle()).flushed_to),
            2
        );
    });
}

#[test]
fn a_post_that_races_with_the_move_to_error_is_flushed() {
    explore(|_, holder, _| {
        let poster = write_meanwhile(&holder, 2);
        fixture::move_to(&holder, QpState::ERR);
        assert_eq!(poster.join().unwrap(), 0);
        assert_eq!(
            kernel::with(|kernel| kernel.qp(holder.handle()).flushed_to),
            2
        );
    });
}

#[test]
fn a_flush_never_fails_the_next_connection() {
    explore(|_, _holder, qp| {
        fixture::move_to(&qp, QpState::ERR);
        let poster = write_meanwhile(&qp, 2);
        fixture::move_to(&qp, QpState::RESET);
        fixture::move_to(&qp, QpState::INIT);
        poster.join().unwrap();
        let state = kernel::with(|kernel| kernel.qp(qp.handle()).state);
        assert_eq!(state, QpState::INIT);
    });
}

#[test]
fn a_chunk_that_the_kernel_has_just_attached_is_not_removed() {
    for rings in [2, 3] {
        explore_chunks(rings, |fx, [failed, busy, new]| {
            let rival = write_meanwhile(&new, 3);
            fixture::move_to(&failed, QpState::ERR);
            fx.wait(200);
            check(&new, 0, 3, rival.join().unwrap());
            assert_eq!(fetch(&busy, 0), Some(1));
        });
    }
}

#[test]
fn with_no_limit_a_destroy_never_fails_another_qps_post() {
    explore_chunks(3, |_, [old, busy, new]| {
        let rival = write_meanwhile(&new, 3);
        old.destroy().unwrap();
        assert_eq!(rival.join().unwrap(), 0);
        assert_eq!([fetch(&new, 0), fetch(&busy, 0)], [Some(3), Some(1)]);
    });
}

#[test]
#[ignore = "long: 20 seconds"]
fn with_no_limit_a_qp_that_fails_in_a_batch_never_fails_another_qps_post() {
    explore_chunks(9, |_, [failed, _busy, new]| {
        let batch = meanwhile(&failed, |qp| fixture::write_in_batch(qp, 2, || ()));
        fixture::move_to(&failed, QpState::ERR);
        let start = crate::os::milliseconds();
        assert_eq!([write(&new, 3), write(&new, 4)], [0; 2]);
        assert_eq!(
            (crate::os::milliseconds(), batch.join().unwrap()),
            (start, 0)
        );
        assert_eq!([fetch(&new, 0), fetch(&new, 1)], [Some(3), Some(4)]);
    });
}

#[test]
fn a_quiet_qp_that_posts_while_its_ring_is_freed_has_a_ring() {
    explore_chunks(3, |fx, [quiet, busy, _]| {
        drain(fx, &quiet);
        fx.wait(200);
        let poster = write_meanwhile(&quiet, 2);
        fx.wait(2000);
        kernel::with(kernel::Kernel::age);
        fx.wait(200);
        assert_eq!(poster.join().unwrap(), 0);
        assert_eq!([fetch(&quiet, 1), fetch(&busy, 0)], [Some(2), Some(1)]);
    });
}

fn posts_beside<const PATH: usize>(fx: &Rc<Fixture>, qp: &Qp) {
    let thread = FAILURE_PATHS[PATH](fx, qp);
    let sge = crate::abi::Sge {
        addr: 0,
        length: 1,
        lkey: 0,
    };
    assert_eq!([write(qp, 2), fixture::receive(qp, 2, &[sge])], [0; 2]);
    thread.join().unwrap();
    assert_eq!(flushed_to(qp), (2, 2));
}

#[test]
fn a_post_that_overlaps_another_threads_flush_is_flushed_too() {
    explore_failure(posts_beside::<0>);
    explore_failure(posts_beside::<1>);
}

fn batch_beside<const PATH: usize>(fx: &Rc<Fixture>, qp: &Qp) {
    let thread = FAILURE_PATHS[PATH](fx, qp);
    assert_eq!(fixture::write_in_batch(qp, 2, || ()), 0);
    thread.join().unwrap();
    assert_eq!(flushed_to(qp), (2, 1));
}

#[test]
fn a_batch_that_overlaps_another_threads_flush_is_flushed_too() {
    explore_failure(batch_beside::<0>);
    explore_failure(batch_beside::<1>);
}

fn batch_awaiting<const PATH: usize>(fx: &Rc<Fixture>, qp: &Qp) {
    let learn = || FAILURE_PATHS[PATH](fx, qp).join().unwrap();
    assert_eq!(
        (fixture::write_in_batch(qp, 2, learn), flushed_to(qp)),
        (0, (2, 1))
    );
}

#[test]
fn whoever_learns_of_a_failure_does_not_wait_for_an_open_batch() {
    explore_failure(batch_awaiting::<0>);
    explore_failure(batch_awaiting::<1>);
}

fn reconnection_beside<const PATH: usize>(fx: &Rc<Fixture>, qp: &Qp) {
    let thread = FAILURE_PATHS[PATH](fx, qp);
    fixture::move_to(qp, QpState::RESET);
    fixture::connect(qp);
    assert_eq!(write(qp, 2), 0);
    thread.join().unwrap();
    assert_eq!(
        kernel::with(|kernel| kernel.qp(qp.handle()).state),
        QpState::RTS
    );
    fx.complete_send(qp, 0);
    assert_eq!(
        fx.poll(2)
            .unwrap()
            .iter()
            .map(|wc| wc.wr_id)
            .collect::<Vec<_>>(),
        [2]
    );
}

#[test]
fn a_failure_never_reaches_the_next_connection() {
    explore_failure(reconnection_beside::<0>);
    explore_failure(reconnection_beside::<1>);
}

#[test]
#[ignore = "long: 20 seconds"]
fn a_reset_waits_for_no_batch_and_leaves_none_for_the_next_connection() {
    fn starts_afresh(qp: &Qp) {
        fixture::connect(qp);
        assert_eq!((write(qp, 3), fetch(qp, 0)), (0, Some(3)));
    }
    explore(|_, holder, _| {
        let batch = meanwhile(&holder, |qp| fixture::write_in_batch(qp, 2, || ()));
        fixture::move_to(&holder, QpState::RESET);
        assert!([0, libc::EINVAL].contains(&batch.join().unwrap()));
        starts_afresh(&holder);
    });
    explore(|_, holder, _| {
        let reset = || meanwhile(&holder, |qp| fixture::move_to(qp, QpState::RESET));
        let status = fixture::write_in_batch(&holder, 2, || reset().join().unwrap());
        assert_eq!(status, libc::EINVAL);
        starts_afresh(&holder);
    });
}

#[test]
fn no_completion_outlasts_either_of_two_resets() {
    in_every_order(|| {
        let fx = Rc::new(Fixture::new(KernelSpec::default(), None));
        let qp = fx.qp(QpType::RC, sender(1), None);
        assert_eq!(write(&qp, 1), 0);
        fx.complete_send(&qp, 0);
        let other = meanwhile(&qp, |qp| fixture::move_to(qp, QpState::RESET));
        fixture::move_to(&qp, QpState::RESET);
        assert_eq!(fx.poll(1).map(|found| found.len()), Ok(0));
        other.join().unwrap();
    });
}

/// Runs `post` on a thread that owns the bias of `qp`'s send queue, or that earns it with this very call.
fn with_bias(qp: &Qp, has_it_already: bool, post: fn(&Qp) -> i32) -> JoinHandle<i32> {
    let ready = Arc::new(AtomicBool::new(false));
    let signal = ready.clone();
    let thread = meanwhile(qp, move |qp| {
        qp.skip_streaks();
        if has_it_already {
            // SAFETY: there is no request.
            assert_eq!(unsafe { post_send(qp, None, None) }, 0);
        }
        signal.store(true, Release);
        post(qp)
    });
    while !ready.load(Acquire) {
        loom::thread::yield_now();
    }
    thread
}

type StartOwner<'a> = &'a dyn Fn() -> JoinHandle<i32>;

/// Has `scenario` race with a post and with a batch of request 2, each with the bias and about to get it.
fn explore_bias(scenario: fn(&Rc<Fixture>, &Qp, &Qp, StartOwner)) {
    let posts: [fn(&Qp) -> i32; 2] = [
        |qp| write(qp, 2),
        |qp| fixture::write_in_batch(qp, 2, || ()),
    ];
    for (post, has_it_already) in posts
        .into_iter()
        .flat_map(|post| [(post, false), (post, true)])
    {
        explore(move |fx, holder, other| {
            scenario(fx, &holder, &other, &|| {
                with_bias(&holder, has_it_already, post)
            })
        });
    }
}

#[test]
fn a_post_that_revokes_a_bias_never_overlaps_the_owners() {
    explore_bias(|_, qp, _, start_owner| {
        let owner = start_owner();
        assert_eq!([write(qp, 3), owner.join().unwrap()], [0; 2]);
        let mut posted = [fetch(qp, 1), fetch(qp, 2)];
        posted.sort();
        assert_eq!(posted, [Some(2), Some(3)]);
    });
}

#[test]
#[ignore = "long: half a minute"]
fn a_flush_that_revokes_a_bias_covers_the_owners_post() {
    explore_bias(|_, qp, _, start_owner| {
        let owner = start_owner();
        fixture::move_to(qp, QpState::ERR);
        assert_eq!((owner.join().unwrap(), flushed_to(qp).0), (0, 2));
    });
}

#[test]
fn a_reclaim_that_revokes_a_bias_leaves_the_ring_with_exactly_one_qp() {
    explore_bias(|fx, holder, other, start_owner| {
        drain(fx, holder);
        let owner = start_owner();
        let (rival, own) = (write(other, 3), owner.join().unwrap());
        assert_ne!(check(holder, 1, 2, own), check(other, 0, 3, rival));
    });
}

#[test]
#[ignore = "long: 20 seconds"]
fn an_owners_own_flush_and_reclaim_meet_the_post_that_revokes_its_bias() {
    let earn_bias = |qp: &Qp| {
        qp.skip_streaks();
        // SAFETY: there is no request.
        assert_eq!(unsafe { post_send(qp, None, None) }, 0);
    };
    explore(move |_, qp, _| {
        earn_bias(&qp);
        let revoker = write_meanwhile(&qp, 2);
        fixture::move_to(&qp, QpState::ERR);
        assert_eq!((revoker.join().unwrap(), flushed_to(&qp).0), (0, 2));
    });
    explore(move |fx, holder, other| {
        drain(fx, &holder);
        earn_bias(&holder);
        let revoker = write_meanwhile(&holder, 2);
        let (rival, own) = (write(&other, 3), revoker.join().unwrap());
        assert_ne!(check(&holder, 1, 2, own), check(&other, 0, 3, rival));
    });
}

#[test]
#[ignore = "long: it has three threads"]
fn two_revokers_and_a_stalled_owner_lose_no_call() {
    in_every_order(|| {
        let lock = Rc::new(QueueLock::<u32>::new(Sharing::ANY_THREAD, 0, 0));
        let call = |lock: &QueueLock<u32>| *Guard::lock(lock) += 1;
        lock.skip_streak();
        call(&lock);
        // Only the owner waits, since loom never finishes with two threads that yield to each other.
        let revoke = move |lock: Rc<QueueLock<u32>>| {
            spawn(move || {
                let guard = lock.is_idle().then(|| Guard::try_lock(&*lock)).flatten();
                guard.map(|mut calls| *calls += 1).into_iter().count()
            })
        };
        let revokers = [lock.clone(), lock.clone()].map(revoke);
        call(&lock);
        let calls: usize = revokers.into_iter().map(|it| it.join().unwrap()).sum();
        assert_eq!(*Guard::lock(&*lock), 2 + calls as u32);
    });
}
