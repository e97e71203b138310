//! Sets up each row of the table. The model runs between the measured parts, and every request
//! must complete with success.

use hns_bench_client::{COLD, Completions, Locking, Receives, Request, Row, SPREAD};
use hns_verbs::{Api, Cq, Op, Qp, QpType, Rig, Wr};

use crate::loops::{self, List};
use crate::meter::{Meter, Targets};
use crate::model::{drain, ring};
use crate::queues::{Bench, SHALLOW, run_on_each};

/// Runs one round, and returns how many operations it measured.
pub type Round = Box<dyn FnMut(&mut Meter) -> usize>;

/// A round has `count` operations, a multiple of [`SPREAD`]. A cold one has a lap of its QPs for each [`COLD`].
pub fn prepare(rig: &Rig, row: Row, locking: Locking, count: usize) -> Round {
    let extended = matches!(row, Row::Builder(_) | Row::StartPoll(..));
    let api = if extended {
        Api::EXTENDED
    } else {
        Api::CLASSIC
    };
    let bench = Bench::new(rig, api, locking, count);
    match row {
        Row::PostSend(Request::Cold(qps)) | Row::Builder(Request::Cold(qps)) => {
            cold_sends(bench, qps, extended, shuffled_targets)
        }
        Row::PostSend(Request::InTurn) => cold_sends(bench, COLD, false, |qps, laps| Targets {
            qps: Vec::from_iter(qps.iter().map(Qp::raw)).repeat(laps),
            ..Targets::default()
        }),
        Row::ColdRecv => cold_receives(bench, false),
        Row::Refill => cold_receives(bench, true),
        Row::PostSend(shape) | Row::Builder(shape) => sends(bench, shape, extended),
        Row::PostRecv(shape) | Row::Hip08Recv(shape) => receives(bench, shape, false),
        Row::PostSrqRecv(shape) => receives(bench, shape, true),
        Row::PollCq(held, most) | Row::StartPoll(held, most) => polls(bench, held, most, extended),
        Row::Perftest => perftest(bench),
        Row::PostAndPoll => post_and_poll(bench),
    }
}

/// Each of `qps` once in each of `laps` laps, in an order that is random but the same in every run.
fn shuffled(qps: &[Qp], laps: usize) -> Vec<&Qp> {
    let (mut random, mut order) = (
        fastrand::Rng::with_seed(1),
        Vec::from_iter(qps).repeat(laps),
    );
    order
        .chunks_mut(qps.len())
        .for_each(|lap| random.shuffle(lap));
    order
}

fn shuffled_targets(qps: &[Qp], laps: usize) -> Targets {
    let qps = shuffled(qps, laps).into_iter().map(Qp::raw).collect();
    Targets {
        qps,
        ..Targets::default()
    }
}

fn sends(bench: Bench, shape: Request, extended: bool) -> Round {
    let count = bench.depth as usize;
    let (cq, mut spec) = (bench.cq(), bench.sender_spec());
    match shape {
        Request::Inline(bytes) => spec.inline = bytes,
        Request::Sges(sges) => spec.send_sge = sges,
        Request::Datagram => spec.kind = QpType::UD,
        _ => {}
    }
    let qp = bench.looped(&spec, &cq, &cq);
    let wr = match shape {
        Request::OneSge | Request::List | Request::Direct | Request::Cold(_) | Request::InTurn => {
            bench.write(1, 64)
        }
        Request::Inline(bytes) => bench.write(1, bytes as usize).inline(),
        Request::Atomic => Wr::new(0, Op::FetchAdd(bench.mr.at(2048), 1), [bench.mr.sge(0, 8)]),
        Request::Sges(sges) => bench.write(sges as usize, 16),
        Request::Datagram => bench.datagram(&qp),
    };
    let targets = bench.settle(Targets::qp(&qp), None);
    let mut list = List::sends(&wr, if shape == Request::List { 16 } else { 1 });
    Box::new(move |meter| {
        let _still_needed = (&bench, &qp, &wr);
        match extended {
            true => meter.measure(&targets, |on| list.build(on, shape, count)),
            false => meter.measure(&targets, |on| list.post(on, count)),
        }
        ring();
        drain(&cq, count);
        count
    })
}

fn cold_sends(
    bench: Bench,
    qps: usize,
    extended: bool,
    order: fn(&[Qp], usize) -> Targets,
) -> Round {
    let (laps, cq) = (bench.depth as usize / COLD, bench.cq());
    let qps = bench.crowd(qps, false, &cq);
    bench.settle(shuffled_targets(&qps, 1), None);
    let (targets, count) = (order(&qps, laps), laps * qps.len());
    let mut list = List::sends(&bench.write(1, 64).signalled(false), 1);
    Box::new(move |meter| {
        match extended {
            true => meter.measure(&targets, |on| list.build(on, Request::OneSge, count)),
            false => meter.measure(&targets, |on| list.post(on, count)),
        }
        // Plain memory keeps only the last doorbell, so each QP has to ring again.
        for some in qps.chunks(COLD) {
            run_on_each(some, &bench.write(1, 64), 1);
            drain(&cq, some.len());
        }
        count
    })
}

fn cold_receives(bench: Bench, kept_full: bool) -> Round {
    let laps = if kept_full {
        1
    } else {
        bench.depth as usize / COLD
    };
    let cq = bench.cq();
    let qps = bench.crowd(COLD, true, &cq);
    bench.settle(shuffled_targets(&qps, 1), Some(SHALLOW));
    let (targets, mut list) = (shuffled_targets(&qps, laps), bench.receives(1, 1));
    if kept_full {
        // One round has only one post on each, which is not to be the rare one at the ring's end.
        list.post(&shuffled_targets(&qps, SHALLOW as usize), 0);
        run_on_each(&qps, &bench.send(64), 1);
        drain(&cq, 2 * COLD);
    }
    Box::new(move |meter| {
        meter.measure(&targets, |on| list.post(on, laps * COLD));
        run_on_each(&qps, &bench.send(64), laps);
        drain(&cq, 2 * laps * COLD);
        laps * COLD
    })
}

/// The QP's receive queue, or its SRQ.
fn receive_targets(qp: &Qp, srq: Option<&hns_verbs::Srq>) -> Targets {
    match srq {
        Some(srq) => Targets {
            srq: srq.raw(),
            ..Targets::default()
        },
        None => Targets::qp(qp),
    }
}

fn receives(bench: Bench, shape: Receives, shared: bool) -> Round {
    let count = bench.depth as usize;
    let srq = shared.then(|| bench.srq(shape.sges));
    let end = bench.receiver(QpType::RC, shape.sges, srq.as_ref());
    let targets = bench.settle(receive_targets(&end.qp, srq.as_ref()), Some(bench.depth));
    let mut list = bench.receives(shape.sges, shape.list);
    Box::new(move |meter| {
        meter.measure(&targets, |on| list.post(on, count));
        srq.iter().for_each(|_| ring());
        bench.deliver(&end, &bench.send(64));
        drain(&end.recv_cq, count);
        count
    })
}

/// Fills a CQ with a round of completions.
type Fill = Box<dyn FnMut(&Bench)>;

fn source(bench: &Bench, held: Completions) -> (Cq, Fill) {
    use Completions::{Cold, Datagrams, Inline, Receives, Sends, Shared, Spread};
    let count = bench.depth as usize;
    if matches!(held, Receives | Inline | Shared | Datagrams) {
        let srq = (held == Shared).then(|| bench.srq(1));
        let kind = if held == Datagrams {
            QpType::UD
        } else {
            QpType::RC
        };
        let end = bench.receiver(kind, 1, srq.as_ref());
        let wr = match held {
            Datagrams => bench.datagram(&end.qp),
            Inline => bench.send(32),
            _ => bench.send(64),
        };
        let cq = end.recv_cq.clone();
        let fill = move |bench: &Bench| {
            (bench.receives(1, 1)).post(&receive_targets(&end.qp, srq.as_ref()), count);
            srq.iter().for_each(|_| ring());
            bench.deliver(&end, &wr);
        };
        return (cq, Box::new(fill));
    }
    let cq = bench.cq();
    let qps: Vec<Qp> = match held {
        Sends => vec![bench.sender(&cq)],
        Spread => bench.crowd(SPREAD, false, &cq),
        Cold => bench.crowd(COLD, false, &cq),
        _ => Vec::new(),
    };
    let fill = move |bench: &Bench| match qps.len() {
        0 => {}
        1 => run_on_each(&qps, &bench.write(1, 64), count),
        many => run_on_each(shuffled(&qps, count / many), &bench.write(1, 64), 1),
    };
    (cq, Box::new(fill))
}

fn polls(bench: Bench, held: Completions, most: usize, extended: bool) -> Round {
    use Completions::{Cold, Sends, Spread};
    let mut count = bench.depth as usize;
    if held == Cold {
        count -= count % COLD;
    }
    let ((cq, mut fill), cq_is_empty) = (source(&bench, held), held == Completions::None);
    let targets = bench.settle(
        Targets {
            cq: cq.raw(),
            cq_is_empty,
            ..Targets::default()
        },
        None,
    );
    let (calls, mut entries) = (count / most, loops::entries());
    Box::new(move |meter| {
        let _still_needed = &cq;
        fill(&bench);
        meter.measure(&targets, |on| {
            let found = match (extended, held) {
                (false, _) => loops::poll_cq(on.cq, most, calls, &mut entries),
                (true, Sends | Spread) => loops::start_poll::<false>(on.cq, most, calls),
                (true, _) => loops::start_poll::<true>(on.cq, most, calls),
            };
            assert_eq!(found, if cq_is_empty { 0 } else { count });
        });
        count
    })
}

/// Each round polls the completions of the round before.
fn perftest(bench: Bench) -> Round {
    let (count, cq, mut spec) = (bench.depth as usize, bench.cq(), bench.sender_spec());
    spec.send_wr *= 2;
    let qp = bench.looped(&spec, &cq, &cq);
    let targets = bench.settle(
        Targets {
            cq: cq.raw(),
            ..Targets::qp(&qp)
        },
        None,
    );
    run_on_each([&qp], &bench.write(1, 64), count);
    Box::new(move |meter| {
        let _still_needed = (&qp, &cq);
        let mut write = List::sends(&bench.write(1, 64), 1);
        meter.measure(&targets, |on| write.post_and_poll(on, count));
        ring();
        count
    })
}

fn post_and_poll(bench: Bench) -> Round {
    // Enough to span several of the free runs that a DCA pool allows, and the time between its rounds.
    const TRIPS: usize = 1024;
    let cq = bench.cq();
    let (qp, mut entries) = (bench.sender(&cq), loops::entries());
    let targets = Targets {
        cq: cq.raw(),
        ..Targets::qp(&qp)
    };
    Box::new(move |meter| {
        let _still_needed = (&qp, &cq);
        let mut write = List::sends(&bench.write(1, 64), 1);
        for _ in 0..TRIPS {
            meter.measure(&targets, |on| write.post(on, 1));
            ring();
            meter.measure(&targets, |on| {
                assert_eq!(loops::poll_cq(on.cq, 1, 1, &mut entries), 1)
            });
        }
        TRIPS
    })
}
