//! Each allocation, mapping and kernel call of each creation fails in turn.

use std::cell::RefCell;

use super::prelude::*;
use crate::interpose::{COMMAND_ERROR, Call, Plan, watch};

cases! {
    failed_creations_leak_nothing,
    failed_creations_give_their_cause: CDefect,
    failed_open_leaks_nothing: Once,
    failed_destruction_leaves_the_object_usable,
    failed_transition_changes_nothing,
    failed_changes_and_queries_give_their_cause: Once | BeyondC,
    data_path_neither_allocates_nor_calls_the_kernel,
}

const CALLS: [Call; 3] = [Call::Allocation, Call::Mapping, Call::Command];

fn failing(call: Call, after: u64) -> Plan {
    Plan {
        fail: Some((call, after)),
        ..Plan::default()
    }
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Fails each call of `create` in turn, twice over: the first time a provider may fill a cache,
/// the second time nothing may be left. A creation may also get by without the call.
fn sweep(what: &str, create: &dyn Fn() -> Result<()>, judge: &dyn Fn(&str, Call, Errno)) {
    let mut failures = 0;
    for warm in [false, true] {
        for call in CALLS {
            for after in 0.. {
                let descriptors = open_descriptors();
                let (outcome, seen) = watch(failing(call, after), create);
                if warm {
                    let left = (seen.blocks, seen.mapped);
                    assert_eq!(left, (0, 0), "{what} leaked after {call:?} {after} failed");
                    assert_eq!(open_descriptors(), descriptors, "{what}: {call:?} {after}");
                }
                if !seen.failed_one {
                    outcome.unwrap();
                    break;
                }
                if let Err(errno) = outcome {
                    judge(what, call, errno);
                    failures += 1;
                }
            }
        }
    }
    assert!(failures > 0, "no call of {what} was seen");
}

/// Destroys what was made, with no more failures.
fn undo<T>(made: Result<T>) -> Result<()> {
    crate::interpose::disarm();
    made.map(drop)
}

fn sweep_all(judge: &dyn Fn(&str, Call, Errno)) {
    let rig = open();
    let (a, b) = rig.pair(&QpSpec::default());
    let (Rig { context, pd, .. }, cq) = (&rig, &a.send_cq);
    let sweep = |what, create: &dyn Fn() -> Result<()>| sweep(what, create, judge);
    sweep("a PD", &|| undo(context.alloc_pd()));
    sweep("an MR", &|| undo(pd.register(&a.mr, Access::ALL)));
    sweep("a CQ", &|| undo(context.create_cq(&CqSpec::of(64))));
    sweep("a QP", &|| undo(pd.create_qp(&with_sges(4), cq, cq)));
    sweep("an SRQ", &|| undo(pd.create_srq(64, 2)));
    if context.alloc_td(0).is_ok() {
        sweep("a thread domain", &|| undo(context.alloc_td(0)));
        sweep("a parent domain", &|| undo(pd.parent_domain(None)));
    }
    if Feature::Windows.is_in(&rig) {
        sweep("a window", &|| undo(pd.alloc_mw()));
    }
    if Feature::Ud.is_in(&rig) {
        sweep("an AH", &|| undo(pd.create_ah(context.own_address())));
    }
    if Feature::Xrc.is_in(&rig) {
        let xrcd = context.open_xrcd(None).unwrap();
        let target = xrcd.create_qp(|_| ()).unwrap();
        sweep("an XRCD", &|| undo(context.open_xrcd(None)));
        sweep("an XRC SRQ", &|| {
            undo(pd.create_srq_with(64, 1, Some((&xrcd, cq)), |_| ()))
        });
        sweep("an XRC QP", &|| undo(xrcd.create_qp(|_| ())));
        sweep("an opened QP", &|| undo(xrcd.open_qp(target.number())));
    }
    transfer(&a, &b, 1, 100);
}

fn failed_creations_leak_nothing() {
    sweep_all(&|_, _, _| ());
}

fn failed_creations_give_their_cause() {
    sweep_all(&|what, call, errno| {
        let cause = if call == Call::Command {
            Errno(COMMAND_ERROR)
        } else {
            Errno::ENOMEM
        };
        assert_eq!(errno, cause, "{what}, when a {call:?} failed");
    });
}

fn failed_open_leaks_nothing() {
    let rig = open();
    let reopen = || undo(rig.context.reopen());
    sweep("a context", &reopen, &|_, call, errno| {
        assert!(errno.0 > 0, "{call:?}: {errno:?}")
    });
}

fn failed_destruction_leaves_the_object_usable() {
    let rig = open();
    let (a, b) = rig.pair(&QpSpec::default());
    let (cq, srq) = (rig.cq(1), rig.pd.create_srq(4, 1).unwrap());
    a.qp.post(&[write(&a, &b, 1)]).unwrap();
    let attempts: [&dyn Fn() -> Errno; 4] = [
        &|| a.qp.refused_destroy(),
        &|| a.mr.refused_destroy(),
        &|| cq.refused_destroy(),
        &|| srq.refused_destroy(),
    ];
    for attempt in attempts {
        assert_eq!(
            watch(failing(Call::Command, 0), attempt).0,
            Errno(COMMAND_ERROR)
        );
    }
    a.send_cq.succeeds(1);
    transfer(&a, &b, 2, 100);
    srq.post_recv(&[receive(&b.mr, 3)]).unwrap();
    cq.expect_none();
}

fn failed_transition_changes_nothing() {
    let (a, b) = open().pair(&QpSpec::default());
    for (id, state) in [(1, State::RESET), (2, State::ERR)] {
        a.qp.post(&[write(&a, &b, id)]).unwrap();
        let step = || a.qp.try_step(state, 0, &Path::default());
        assert_eq!(
            watch(failing(Call::Command, 0), step).0,
            Err(Errno(COMMAND_ERROR))
        );
        a.send_cq.succeeds(id);
        transfer(&a, &b, id, 100);
    }
}

fn failed_changes_and_queries_give_their_cause() {
    let rig = open();
    let (a, b) = rig.pair(&QpSpec::default());
    let (srq, spare) = (
        rig.pd.create_srq(4, 1).unwrap(),
        RefCell::new(rig.memory(4096)),
    );
    let verbs: [(&str, &dyn Fn() -> Result<()>); 5] = [
        ("modify_cq", &|| a.send_cq.moderate(1, 1)),
        ("modify_srq", &|| srq.set_limit(0)),
        ("rereg_mr", &|| {
            spare.borrow_mut().reregister(None, None, Some(Access::ALL))
        }),
        ("query_device", &|| rig.context.query_device().map(drop)),
        ("query_port", &|| rig.context.query_port(1).map(drop)),
    ];
    for (what, verb) in verbs {
        sweep(what, verb, &|what, _, errno| {
            assert_eq!(errno, Errno(COMMAND_ERROR), "{what}")
        });
    }
    transfer(&a, &b, 1, 100);
}

fn data_path_neither_allocates_nor_calls_the_kernel() {
    let (a, b) = open().pair(&QpSpec::default());
    let ping_pong = |id| {
        transfer(&a, &b, id, 20);
        transfer(&b, &a, id, 2000);
    };
    // Under DCA a QP has a ring to itself once it has come back for one.
    (0..2).for_each(ping_pong);
    let ((), seen) = watch(Plan::default(), || (2..100).for_each(ping_pong));
    assert_eq!(CALLS.map(|call| seen.count(call)), [0; 3]);
}
