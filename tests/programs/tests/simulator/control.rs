//! The control channel.

use hns_verbs::{Access, Buffer, EventKind, Op, Path, QpSpec, Status, Wr};

use crate::inside::{control, counts, held, hip09, rig, under, write_across};

#[test]
fn a_held_model_executes_one_request_a_step() {
    under(&hip09(), || {
        let (a, b) = rig().pair(&QpSpec::default());
        assert_eq!(control("hold"), "ok");
        a.qp.post(&[1, 2, 3].map(|id| Wr::new(id, Op::Write(b.mr.at(0)), [])))
            .unwrap();
        a.send_cq.expect_none();
        assert_eq!(control("step"), "ok steps=1");
        a.send_cq.succeeds(1);
        a.send_cq.expect_none();
        assert_eq!(control("release"), "ok");
        a.send_cq.all_succeed([2, 3]);
        assert_eq!(control("step 5"), "ok steps=0");
    });
}

#[test]
fn a_link_that_is_down_loses_packets_until_it_is_up() {
    under(&hip09(), || {
        let rig = rig();
        let (a, b) = rig.pair_over(
            &QpSpec::default(),
            &Path {
                timeout: 8,
                ..Path::default()
            },
        );
        assert_eq!(control("link down"), "ok");
        rig.context.wait_for(EventKind::PORT_ERR);
        a.qp.post(&[Wr::new(1, Op::Write(b.mr.at(0)), [])]).unwrap();
        a.send_cq.ends(1, Status::RETRY_EXC_ERR);

        assert_eq!(control("link up"), "ok");
        rig.context.wait_for(EventKind::PORT_ACTIVE);
        let (a, b) = rig.pair(&QpSpec::default());
        write_across(&a, &b, 2);
    });
}

#[test]
fn an_injected_fault_fails_one_call_and_leaves_nothing() {
    under(&hip09(), || {
        let (rig, buffer) = (rig(), Buffer::new(1 << 20));
        let _first = rig.memory(1);
        let before = held();
        for kind in ["alloc", "dma", "pin", "command"] {
            assert_eq!(control(&format!("fail {kind} 1")), "ok");
            assert!(rig.pd.register(&buffer, Access::ALL).is_err(), "{kind}");
            assert_eq!(control("fail none"), "ok fired=1");
            assert_eq!(held()["pinned_pages"], before["pinned_pages"], "{kind}");
        }
        assert_eq!(control("fail pin 2"), "ok");
        rig.pd.register(&buffer, Access::ALL).unwrap();
        assert_eq!(control("fail none"), "ok fired=0");
    });
}

fn rings_only_when_told() {
    let (a, b) = rig().pair(&QpSpec::default());
    a.qp.post(&[Wr::new(1, Op::Write(b.mr.at(0)), [])]).unwrap();
    a.send_cq.expect_none();
    assert_eq!(counts()["doorbells"], 0);
    assert_eq!([control("ring"), control("ring")], ["ok", "ok"]);
    assert_eq!(counts()["doorbells"], 1);
    a.send_cq.succeeds(1);
}

#[test]
fn a_plain_doorbell_rings_only_when_told() {
    under(&hip09().switch("--plain-doorbells"), rings_only_when_told);
}

#[test]
fn a_plain_window_rings_only_when_told() {
    let direct = hip09().switch("--enable=direct-wqe");
    under(&direct.switch("--plain-doorbells"), rings_only_when_told);
}

#[test]
fn a_bad_line_is_answered_with_its_cause() {
    under(&hip09(), || {
        for (line, cause) in [
            ("", "expected hold"),
            ("step 0", "from 1 up"),
            ("fail disk 1", "alloc, dma"),
            ("ring", "--plain-doorbells"),
            (&"x".repeat(100_000), "at most 256 bytes"),
        ] {
            let answer = control(line);
            assert!(
                answer.starts_with("error ") && answer.contains(cause),
                "{answer}"
            );
        }
        assert_eq!(control("  hold \r"), "ok");
    });
}
