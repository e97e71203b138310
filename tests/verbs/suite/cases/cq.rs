//! Completion queues: their depth, their order, and what a departing QP leaves in them.

use hns_verbs::sys::ibv_create_cq_wc_flags as with;

use super::prelude::*;
use crate::interpose::{Plan, watch};

cases! {
    completions_name_their_operation,
    cleaning_keeps_other_qps_in_order,
    cleaning_makes_room,
    reset_cleans_both_cqs,
    holds_what_was_asked_for,
    reports_at_least_what_was_asked_for: CDefect,
    resizing_succeeds_within_the_ring: BeyondC,
    a_reserve_leaves_room_to_grow: BeyondC,
    overflow_raises_an_event,
    lowest_and_highest_qp_numbers,
    only_the_requested_fields_are_needed: Once,
}

fn resizing_succeeds_within_the_ring() {
    let rig = open();
    let cq = rig.cq(65);
    let (a, b) = pair_on_cq(&rig, &cq);
    assert_eq!([1, 128].map(|entries| cq.resize(entries)), [Ok(()); 2]);
    post_receives(&b, 0..10);
    send_all(&a, 0..10);
    let (invalid, unsupported) = (Err(Errno::EINVAL), Err(Errno::EOPNOTSUPP));
    eventually("the completions", || {
        (cq.resize(9) == invalid).then_some(())
    });
    let answers = [0, 10, 129, u32::MAX].map(|entries| cq.resize(entries));
    assert_eq!(answers, [invalid, Ok(()), unsupported, invalid]);
    cq.all_succeed(0..10);
    assert_eq!(cq.reported_depth(), 128);
}

fn a_reserve_leaves_room_to_grow() {
    crate::process::use_settings(&[("HNS_CQ_RESERVE", "1k")]);
    let rig = open();
    let cq = rig.cq(1);
    let a = rig.end_on(&with_depth(1024), &cq, &cq);
    let b = rig.peer_of(&a);
    assert_eq!(
        [1024, 1025].map(|entries| cq.resize(entries)),
        [Ok(()), Err(Errno::EOPNOTSUPP)]
    );
    post_writes(&a, &b, 0..1024);
    eventually("a full CQ", || cq.resize(1023).err());
    cq.all_succeed(0..1024);
}

fn completions_name_their_operation() {
    let (a, b) = open().pair(&QpSpec::default());
    let at = b.mr.at(1024);
    let kinds = [
        (Op::Send, Opcode::SEND),
        (Op::SendImm(1), Opcode::SEND),
        (Op::Write(at), Opcode::RDMA_WRITE),
        (Op::WriteImm(at, 1), Opcode::RDMA_WRITE),
        (Op::Read(at), Opcode::RDMA_READ),
        (Op::FetchAdd(at, 1), Opcode::FETCH_ADD),
        (Op::CompareSwap(at, 1, 1), Opcode::COMP_SWAP),
    ];
    post_receives(&b, 0..3);
    for (id, (op, opcode)) in (0xfedc_ba98_7654_3210..).zip(kinds) {
        a.post_op(id, op, 8);
        let wc = a.send_cq.succeeds(id);
        assert_eq!((wc.opcode, wc.qp_num), (opcode, a.qp.number()));
    }
    assert_eq!(b.recv_cq.poll(0), []);
    b.recv_cq.all_succeed(0..3);
}

fn deliver(a: &End, b: &End, id: u64) {
    post_receives(b, [id]);
    a.complete(send(a, id));
}

/// The twenty completions straddle the end of the ring, and may hold their payloads.
fn cleaning_keeps_other_qps_in_order() {
    let rig = open();
    let shared = rig.cq(64);
    let [stays, goes] = [(); 2].map(|()| rig.end_on(&QpSpec::default(), &shared, &shared));
    let senders = [rig.peer_of(&stays), rig.peer_of(&goes)];
    (0..55).for_each(|id| transfer(&senders[0], &stays, id, 8));
    for id in 100..110 {
        deliver(&senders[0], &stays, id);
        deliver(&senders[1], &goes, id + 100);
    }
    drop(goes);
    for wc in shared.all_succeed(100..110) {
        assert_eq!((wc.qp_num, wc.byte_len), (stays.qp.number(), SLOT as u32));
        assert_arrived(&stays.mr, wc.id);
    }
    shared.expect_none();
    (0..70).for_each(|id| transfer(&senders[0], &stays, id, 8));
}

fn cleaning_makes_room() {
    let rig = open();
    let cq = rig.cq(64);
    let b = rig.end(&QpSpec::default());
    for _ in 0..rounds(8, 100) {
        let qp = rig.qp(&QpSpec::default(), &cq);
        b.qp.force(State::RESET);
        qp.join(&b.qp, &Path::default());
        qp.post_recv(&each(0..60, |id| Recv::new(id, []))).unwrap();
        b.qp.post(&each(0..60, |id| Wr::new(id, Op::Send, [])))
            .unwrap();
        b.send_cq.all_succeed(0..60);
    }
    cq.expect_none();
    assert_eq!(rig.context.try_event(), None);
}

fn reset_cleans_both_cqs() {
    let (a, b) = open().pair(&QpSpec::default());
    for (from, to) in [(&a, &b), (&b, &a)] {
        post_receives(to, 0..5);
        from.qp.post(&each(0..5, |id| send(from, id))).unwrap();
    }
    b.send_cq.all_succeed(0..5);
    b.recv_cq.all_succeed(0..5);
    settle();
    reconnect(&a, &b);
    a.send_cq.expect_none();
    a.recv_cq.expect_none();
    transfer(&a, &b, 10, 100);
    transfer(&b, &a, 11, 100);
}

/// Leaves `count` completions of receives in `cq`.
fn load(rig: &Rig, cq: &Cq, count: u64) -> (End, End) {
    let spec = with_depth(count as u32);
    let (a, b) = (rig.end(&spec), rig.end_on(&spec, &rig.cq(1), cq));
    a.qp.join(&b.qp, &Path::default());
    b.qp.post_recv(&each(0..count, |id| Recv::new(id, [])))
        .unwrap();
    a.qp.post(&each(0..count, |id| Wr::new(id, Op::Send, [])))
        .unwrap();
    (a, b)
}

fn holds_what_was_asked_for() {
    let rig = open();
    for asked in [1, 64, 65, 256] {
        let cq = rig.cq(asked);
        let count = u64::from(cq.reported_depth().max(asked));
        let (a, _b) = load(&rig, &cq, count);
        a.send_cq.all_succeed(0..count);
        cq.all_succeed(0..count);
    }
    assert_eq!(rig.context.try_event(), None);
}

fn reports_at_least_what_was_asked_for() {
    let rig = open();
    for asked in [1, 63, 64, 65, 4096] {
        let reported = rig.cq(asked).reported_depth();
        assert!(reported >= asked, "asked for {asked}, was told {reported}");
    }
}

fn overflow_raises_an_event() {
    let rig = open();
    let cq = rig.cq(64);
    let _pair = load(&rig, &cq, u64::from(cq.reported_depth()) + 8);
    assert_eq!(rig.context.wait_for(EventKind::CQ_ERR), cq.raw().addr());
}

/// On a device with few QPs this takes them all, so the last number is among them.
fn lowest_and_highest_qp_numbers() {
    let (rig, _) = watch(
        Plan {
            odd_qp_limit: true,
            ..Plan::default()
        },
        open,
    );
    let (cq, mr) = (rig.cq(64), rig.memory(End::MEMORY));
    let create = |_| rig.pd.create_qp(&QpSpec::default(), &cq, &cq).ok();
    let mut qps: Vec<Qp> = (0..rounds(120, 5000)).map_while(create).collect();
    qps.sort_by_key(Qp::number);
    for (id, (low, high)) in (0..4).zip(qps.iter().zip(qps.iter().rev())) {
        low.join(high, &Path::default());
        high.post_recv(&[receive(&mr, id)]).unwrap();
        low.post(&[Wr::new(id + 100, Op::Send, [])]).unwrap();
        let mut ends: Vec<_> = cq.take(2).iter().map(|wc| (wc.id, wc.qp_num)).collect();
        ends.sort_unstable();
        assert_eq!(ends, [(id, high.number()), (id + 100, low.number())]);
    }
}

/// `ibv_poll_cq` works on an extended CQ, whichever fields that was made with.
fn only_the_requested_fields_are_needed() {
    let rig = open();
    let rare = with::IBV_WC_EX_WITH_CVLAN
        | with::IBV_WC_EX_WITH_SLID
        | with::IBV_WC_EX_WITH_DLID_PATH_BITS;
    for fields in [0, rare.0] {
        let cq = try_cq(&rig, |attr| attr.wc_flags = fields.into()).unwrap();
        let (a, b) = pair_on_cq(&rig, &cq);
        transfer(&a, &b, 1, 100);
    }
}
