//! loom runs the real post, poll, reclaim and destroy code in every order, on a pool of one ring.
//!
//! Besides what each test asserts, loom reports any race on a queue's cells and any deadlock, and
//! the kernel any command that overlaps another on one QP or comes after its end.

use std::rc::Rc;

use loom::thread::{Builder, JoinHandle};

use super::kernel::{self, Traits};
use super::rig::{self, Rig, fetch, pool, sender, write};
use crate::abi::{QpAttr, QpInit, qp_mask, qp_state, qp_type};
use crate::memory::{Ref, system_page_size};
use crate::qp::QueuePair;

const PREEMPTIONS: usize = 3;
const STACK_BYTES: usize = 1 << 16;

/// loom's threads all run on one of the system's.
struct Shared<T>(T);
// SAFETY: see the type.
unsafe impl<T> Send for Shared<T> {}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    let work = Shared(work);
    Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(move || { work }.0())
        .unwrap()
}

/// Runs `scene` with two QPs, of which the first has the ring and one write outstanding.
fn explore(scene: fn(&Rc<Rig>, Box<QueuePair>, Box<QueuePair>)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(PREEMPTIONS), 10_000);
    model.check(move || {
        let whole = move || {
            let page = system_page_size() as u32;
            let rig = Rc::new(Rig::new(
                Traits::default(),
                Some(pool(page, page.into(), page.into())),
            ));
            let [holder, other] = [(); 2].map(|()| rig.qp(qp_type::RC, sender(page / 64), None));
            assert_eq!(write(&holder, 1), 0);
            scene(&rig, holder, other);
        };
        spawn(whole).join().unwrap();
    });
}

fn drain(rig: &Rig, holder: &QueuePair) {
    rig.complete_send(holder, 0);
    assert_eq!(rig.poll(1).unwrap()[0].wr_id, 1);
}

fn write_meanwhile(qp: &QueuePair, wr_id: u64) -> JoinHandle<i32> {
    let qp = Ref::new(qp);
    spawn(move || write(&qp, wr_id))
}

/// A write was either put where the device will look for it, or refused for want of a ring.
fn check(qp: &QueuePair, index: usize, wr_id: u64, status: i32) -> bool {
    match status {
        0 => assert_eq!(fetch(qp, index), Some(wr_id)),
        other => assert_eq!(other, libc::ENOMEM),
    }
    status == 0
}

#[test]
fn a_post_and_a_reclaim_leave_the_ring_with_exactly_one_qp() {
    explore(|rig, holder, other| {
        drain(rig, &holder);
        let rival = write_meanwhile(&other, 3);
        let (own, rival) = (write(&holder, 2), rival.join().unwrap());
        assert_ne!(check(&holder, 1, 2, own), check(&other, 0, 3, rival));
    });
}

#[test]
fn a_ring_is_not_reclaimed_before_its_last_id_is_polled() {
    explore(|rig, holder, other| {
        let rival = write_meanwhile(&other, 3);
        drain(rig, &holder);
        if !check(&other, 0, 3, rival.join().unwrap()) {
            assert!(check(&other, 0, 3, write(&other, 3)));
        }
    });
}

#[test]
fn ageing_never_takes_a_ring_from_under_a_post() {
    explore(|rig, holder, _| {
        drain(rig, &holder);
        let pool = rig.context.pool.as_ref().unwrap();
        pool.go_round();
        let poster = write_meanwhile(&holder, 2);
        pool.go_round();
        assert!(check(&holder, 1, 2, poster.join().unwrap()));
    });
}

#[test]
fn a_reclaim_never_touches_a_qp_that_is_being_destroyed() {
    explore(|rig, holder, other| {
        drain(rig, &holder);
        let rival = write_meanwhile(&other, 3);
        rig::destroy(holder);
        if !check(&other, 0, 3, rival.join().unwrap()) {
            assert!(check(&other, 0, 3, write(&other, 3)));
        }
    });
}

#[test]
fn a_query_and_a_reset_never_overlap_a_detach() {
    explore(|rig, holder, other| {
        drain(rig, &holder);
        let rival = write_meanwhile(&other, 3);
        holder
            .query(
                &mut QpAttr::default(),
                qp_mask::STATE,
                &mut QpInit::default(),
            )
            .unwrap();
        rig::move_to(&holder, qp_state::RESET);
        check(&other, 0, 3, rival.join().unwrap());
    });
}

#[test]
fn a_failed_qps_post_is_flushed_and_spares_the_rings_next_holder() {
    explore(|_, failed, heir| {
        kernel::with(|kernel| kernel.enter(failed.handle(), qp_state::ERR));
        let late = write_meanwhile(&failed, 2);
        assert_eq!(
            [write(&heir, 3), write(&heir, 4), late.join().unwrap()],
            [0; 3]
        );
        assert_eq!([fetch(&heir, 0), fetch(&heir, 1)], [Some(3), Some(4)]);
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
        rig::move_to(&holder, qp_state::ERR);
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
        rig::move_to(&qp, qp_state::ERR);
        let poster = write_meanwhile(&qp, 2);
        rig::move_to(&qp, qp_state::RESET);
        rig::move_to(&qp, qp_state::INIT);
        poster.join().unwrap();
        let state = kernel::with(|kernel| kernel.qp(qp.handle()).state);
        assert_eq!(state, qp_state::INIT);
    });
}
