//! What `hnsctl inspect` says of this process, in each state that it is to name.

use std::thread;

use serde_json::{Value, json};

use super::prelude::*;
use crate::case::adopt;

cases! {
    no_receive_posted: Once | OnRequest | BeyondC,
    a_dead_peer: Once | OnRequest | BeyondC,
    a_bad_key: Once | OnRequest | BeyondC,
    a_full_send_queue: Once | OnRequest | BeyondC,
    an_unpolled_cq: Once | OnRequest | BeyondC,
    waiting_for_a_dca_ring: Once | OnRequest | BeyondC,
    an_idle_program_has_no_fault_and_an_estimate: Once | OnRequest | BeyondC,
    a_busy_sender_needs_no_receive: Once | OnRequest | BeyondC,
    objects_may_come_and_go_meanwhile: Once | OnRequest | BeyondC,
    a_used_up_xrc_srq_after_the_main_thread_has_ended: Once | OnRequest | BeyondC,
    a_device_that_is_gone: Once | OnRequest | BeyondC,
}

fn hnsctl(rig: &Rig, options: &[&str]) -> String {
    let output = rig
        .context
        .inspect()
        .args(options)
        .output()
        .expect("hnsctl");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn inspect(rig: &Rig) -> Value {
    serde_json::from_str(&hnsctl(rig, &["--json"])).unwrap()
}

/// Each finding's kind, with the numbers of its objects.
fn findings(report: &Value) -> Value {
    let all = report["findings"].as_array().unwrap().iter();
    all.map(|it| json!([it["kind"], it["numbers"]])).collect()
}

#[track_caller]
fn assert_first_says(report: &Value, words: &str) {
    let text = report["findings"][0]["text"].as_str().unwrap();
    assert!(text.contains(words), "{text}");
}

fn no_receives() -> QpSpec<'static> {
    QpSpec {
        recv_wr: 0,
        recv_sge: 0,
        ..QpSpec::default()
    }
}

fn no_receive_posted() {
    let rig = open();
    let a = rig.end(&no_receives());
    let b = rig.peer_of(&a);
    post_receives(&b, 0..3);
    send_all(&a, 0..3);
    b.recv_cq.all_succeed(0..3);
    stall(&a);
    let (report, [a, b]) = (inspect(&rig), [&a, &b].map(|end| end.qp.number()));
    assert_eq!(
        findings(&report),
        json!([["sends_stalled", [a]], ["no_receives", [b]]])
    );
    let counts = |queue: &Value| json!([queue["posted"], queue["completed"], queue["outstanding"]]);
    assert_eq!(counts(&report["qps"][0]["sends"]), json!([4, 3, 1]));
    assert_eq!(counts(&report["qps"][1]["receives"]), json!([3, 3, 0]));
    let address = std::net::Ipv6Addr::from(rig.context.gid()).to_canonical();
    assert_eq!(
        report["qps"][0]["peer"],
        json!({ "address": address, "qp": b })
    );
    let (text, finding) = (hnsctl(&rig, &[]), format!(", QP {a}: sends have not moved"));
    assert!(text.lines().nth(1).unwrap().contains(&finding), "{text}");
}

fn a_dead_peer() {
    let rig = open();
    let impatient = Path {
        timeout: 8,
        retries: 1,
        ..Path::default()
    };
    let (a, b) = rig.pair_over(&no_receives(), &impatient);
    let writes = each(5..8, |id| write(&a, &b, id));
    drop(b.qp);
    a.qp.post(&writes).unwrap();
    a.send_cq.ends(5, Status::RETRY_EXC_ERR);
    a.send_cq.all_end(6..8, FLUSHED);
    let report = inspect(&rig);
    assert_eq!(findings(&report), json!([["failed", [a.qp.number()]]]));
    assert_first_says(&report, "the peer does not answer");
    let (qp, totals) = (&report["qps"][0], &report["totals"]);
    assert_eq!(
        json!([
            qp["state"],
            qp["last_error"]["status"],
            qp["last_error"]["wr_id"]
        ]),
        json!(["ERR", "IBV_WC_RETRY_EXC_ERR", 5])
    );
    assert_eq!(
        json!([totals["error_completions"], totals["flushed_completions"]]),
        json!([1, 2])
    );
}

/// The error is found while it is still in the CQ, and a reset forgets it.
fn a_bad_key() {
    let rig = open();
    let (a, b) = rig.pair(&no_receives());
    post_writes(&a, &b, 0..40);
    a.send_cq.all_succeed(0..40);
    a.qp.post(&[forbidden_write(&a, &b, 9)]).unwrap();
    let report = eventually("the error", || {
        Some(inspect(&rig)).filter(|it| it["findings"][0]["kind"] == "failed")
    });
    assert_first_says(&report, "a bad key");
    assert_eq!(report["findings"][0]["numbers"], json!([a.qp.number()]));
    assert_eq!(report["qps"][0]["state"], "ERR");
    assert!(
        !report.to_string().contains(&BAD_KEY.to_string()),
        "{report}"
    );
    reconnect_after_refusal(&a, &b);
    let report = inspect(&rig);
    assert_eq!(
        (findings(&report), &report["qps"][0]["sends"]["posted"]),
        (json!([]), &json!(0))
    );
}

fn a_full_send_queue() {
    let rig = open();
    let (a, b) = rig.pair(&no_receives());
    a.qp.post(&each(0..64, |id| write(&a, &b, id).signalled(false)))
        .unwrap();
    assert_eq!(a.qp.post(&[write(&a, &b, 64)]), refused(Errno::ENOMEM, 0));
    let report = inspect(&rig);
    assert_eq!(
        findings(&report),
        json!([["send_queue_full", [a.qp.number()]]])
    );
    assert_first_says(&report, "none of its requests is signalled");
    assert_eq!(report["qps"][0]["refused_posts"], 1);
}

fn an_unpolled_cq() {
    let rig = open();
    let (_channel, cq) = notifying_cq(&rig, 64);
    let (a, b) = (
        rig.end_on(&no_receives(), &cq, &cq),
        rig.end(&no_receives()),
    );
    a.qp.join(&b.qp, &Path::default());
    post_writes(&a, &b, 0..50);
    cq.all_succeed(0..50);
    cq.arm(false);
    // These go round the ring's end.
    post_writes(&a, &b, 50..90);
    let is_found = |it: &Value| it["cqs"][0]["fill"] == 40 && it["findings"] != json!([]);
    let report = eventually("the completions", || Some(inspect(&rig)).filter(is_found));
    let shown = &report["cqs"][0];
    assert_eq!(
        findings(&report),
        json!([["cq_not_polled", [shown["number"]]]])
    );
    assert_eq!(
        json!([shown["polled"], shown["is_armed"]]),
        json!([50, true])
    );
    assert_eq!(report["qps"][0]["send_cq"], shown["number"]);
}

fn waiting_for_a_dca_ring() {
    crate::process::forget_settings();
    open_for(Feature::Dca);
    let one_ring = dv::ContextAttr::dca()
        .unit(page_size() as u32)
        .max(page_size() as u64);
    let rig = adopt(dv::open_device(Api::EXTENDED, one_ring).unwrap());
    let send_wr = page_size() as u32 / 64;
    let (a, b) = rig.pair(&QpSpec {
        send_wr,
        dv: Some(dv::QpAttr::DCA),
        ..no_receives()
    });
    // An open batch keeps the pool's only ring.
    let mut batch = a.qp.batch();
    batch.push(&write(&a, &b, 1));
    thread::scope(|all| {
        let waiter = all.spawn(|| while b.qp.post(&[write(&b, &a, 2)]).is_err() {});
        let waiting = json!([["waiting_for_ring", [b.qp.number()]]]);
        let report = eventually("the wait", || {
            Some(inspect(&rig)).filter(|it| findings(it) == waiting)
        });
        assert_eq!(
            json!([report["qps"][0]["dca"], report["qps"][1]["dca"]]),
            json!(["attached", "waiting"])
        );
        assert!(
            report["totals"]["dca_waits"].as_u64() >= Some(1),
            "{report}"
        );
        batch.complete().unwrap();
        a.send_cq.succeeds(1);
        clock::advance_until("the handover", || waiter.is_finished().then_some(()));
    });
    b.send_cq.succeeds(2);
}

fn an_idle_program_has_no_fault_and_an_estimate() {
    const RING: u64 = 1024 * 64;
    crate::process::forget_settings();
    let (rig, has_dca) = (open(), Feature::Dca.is_in(&open()));
    let (srq, spec) = (
        rig.pd.create_srq(64, 1).unwrap(),
        QpSpec {
            send_wr: 1024,
            ..no_receives()
        },
    );
    let pairs = each(0..5, |_| {
        rig.pair(&QpSpec {
            srq: Some(&srq),
            ..spec
        })
    });
    post_srq_receives(&srq, &pairs[0].1.mr, 0..7);
    // Sends that ask for no completion stay outstanding, which is no fault.
    for (a, b) in &pairs {
        a.qp.post(&each(0..3, |id| write(a, b, id).signalled(id == 0)))
            .unwrap();
        a.send_cq.succeeds(0);
    }
    let report = inspect(&rig);
    assert_eq!(findings(&report), json!([]));
    assert_eq!(report["srqs"][0]["receives"]["outstanding"], 7);
    assert_eq!(report["qps"][0]["sends"]["outstanding"], 2);
    assert_eq!(report["memory"]["send_rings"], 10 * RING);
    assert_eq!(report["memory"]["regions"], 10 * End::MEMORY);
    let dca = &report["dca"];
    match has_dca || dca["assumes_support"] == true {
        true => assert_eq!(dca["would_save"], 10 * (RING + 1024 * 8) - RING),
        false => assert_eq!(
            Vec::from_iter(dca["obstacles"].as_object().unwrap().values()),
            [10]
        ),
    }
    drop(pairs);
    assert_eq!(inspect(&rig)["memory"]["regions"], 0);
}

fn a_busy_sender_needs_no_receive() {
    let rig = open();
    let (a, b) = (rig.end(&QpSpec::default()), rig.end(&no_receives()));
    a.qp.join(&b.qp, &Path::default());
    thread::scope(|all| {
        let inspector = all.spawn(|| inspect(&rig));
        while !inspector.is_finished() {
            post_writes(&a, &b, 0..1);
            a.send_cq.succeeds(0);
        }
        let report = inspector.join().unwrap();
        assert_eq!(findings(&report), json!([]));
        assert_eq!(report["qps"][0]["receives"]["posted"], 0);
    });
}

fn objects_may_come_and_go_meanwhile() {
    let rig = open();
    thread::scope(|all| {
        let inspector = all.spawn(|| [(); 2].map(|()| inspect(&rig)));
        while !inspector.is_finished() {
            let (a, b) = rig.pair(&with_depth(4096));
            transfer(&a, &b, 1, 100);
        }
        for report in inspector.join().unwrap() {
            for qp in report["qps"].as_array().unwrap() {
                assert!(
                    qp["sends"]["posted"].as_u64() <= Some(1) && qp["last_error"].is_null(),
                    "{qp}"
                );
            }
        }
    });
}

fn a_used_up_xrc_srq_after_the_main_thread_has_ended() {
    thread::spawn(|| {
        let rig = open_for(Feature::Xrc);
        let xrcd = rig.context.open_xrcd(None).unwrap();
        let (sender, _target) = xrc_pair(&rig, &QpSpec::default(), &xrcd);
        let [queue, _unused] = [(); 2].map(|()| XrcQueue::new(&rig, &xrcd));
        (0..4).for_each(|id| queue.deliver(&sender, id));
        let report = inspect(&rig);
        assert_eq!(report["srqs"][0]["receives"]["unpolled"], 4);
        let found = findings(&report);
        assert_eq!(
            [&found[0][0], &found[2]],
            [&json!("cq_not_polled"), &Value::Null]
        );
        assert_eq!(found[1], json!(["no_receives", [queue.srq.number()]]));
        crate::process::exit(0);
    });
    crate::process::end_thread();
}

/// The program has not noticed, and its queues' faults are no longer worth naming.
fn a_device_that_is_gone() {
    let rig = open_for(Feature::Resets);
    let (a, _b) = rig.pair(&QpSpec::default());
    stall(&a);
    simulator::send("fatal");
    assert_eq!(findings(&inspect(&rig)), json!([["device_gone", []]]));
    crate::process::exit(0);
}
