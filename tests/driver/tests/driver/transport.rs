//! The model's timers, sequence numbers and events, which only simulated time can pin down.

use std::time::Duration;

use hns_core::verbs::{AsyncEvent, Event, Operation, QpAttr, QpState, Sge};
use hns_device::Chip;
use hns_driver_tests::memory::{PAGE, START};
use hns_driver_tests::{EMPTY_WRITE, EVERY_ACCESS, NOWHERE, Rig, Setup, Shape, Wqe, local, remote};
use hns_hw::context::Qpc;
use hns_hw::cqe::CqeStatus;
use hns_hw::wqe::RcWqe;

use crate::{hip09, status};

/// The code for a timeout of 4.3 s.
const LONG_TIMEOUT: u8 = 20;

fn run_out_timers(rig: &Rig) -> Vec<Duration> {
    std::iter::from_fn(|| rig.next_timer()).collect()
}

fn sent_packets(rig: &Rig) -> u64 {
    let mut names = hns_core::COUNTER_NAMES.iter();
    rig.driver().counters().unwrap()[names.position(|&name| name == c"tx_rc_pkt").unwrap()]
}

#[test]
fn a_lost_request_is_sent_as_often_as_the_retry_count_allows() {
    for setup in Setup::of_each_chip() {
        let rig = setup.boot();
        let link = rig.link_with(|ours, _| (ours.timeout, ours.retry_count) = (LONG_TIMEOUT, 2));
        rig.model(|model, _| model.set_link(false));
        link.post(EMPTY_WRITE, &[]);
        link.post(EMPTY_WRITE, &[]);
        let waits: Vec<_> = run_out_timers(&rig)
            .iter()
            .map(|wait| wait.as_secs())
            .collect();
        assert!(
            waits.len() == 3 && waits.iter().max() == Some(&4),
            "{waits:?}"
        );
        // Polling the error is what starts the flush.
        assert_eq!(
            [link.statuses(), link.statuses()],
            [[status::RETRIES], [status::FLUSHED]]
        );
    }
}

#[test]
fn a_request_outlasts_a_short_loss_of_the_link() {
    let rig = hip09().boot();
    let link = rig.link();
    rig.model(|model, _| model.set_link(false));
    link.post(EMPTY_WRITE, &[]);
    rig.next_timer();
    assert_eq!(link.poll(), []);
    rig.model(|model, _| model.set_link(true));
    run_out_timers(&rig);
    assert_eq!(link.statuses(), [status::SUCCESS]);
}

#[test]
fn a_wrong_sequence_number_address_or_peer_gets_no_answer() {
    let mistakes: [fn(&mut QpAttr, &mut QpAttr); 5] = [
        |ours, _| ours.sq_psn = 7,
        |ours, _| ours.path.dmac[5] ^= 1,
        |ours, _| ours.path.dgid[15] ^= 1,
        |ours, _| ours.dest_qpn = 4000,
        |_, theirs| theirs.dest_qpn = 4000,
    ];
    let rig = hip09().boot();
    for mistake in mistakes {
        let link = rig.link_with(mistake);
        link.post(EMPTY_WRITE, &[]);
        run_out_timers(&rig);
        assert_eq!(link.statuses(), [status::RETRIES]);
    }
}

#[test]
fn sequence_numbers_count_packets_and_wrap() {
    let rig = hip09().boot();
    let (link, region) = (rig.link(), rig.region(PAGE));
    let first = link.requester.query().unwrap().sq_psn;
    link.fetch(remote(&region, START), 3 * 1024 + 1).unwrap();
    let expected = (first + 4) % (1 << 24);
    assert!(expected < first);
    assert_eq!(
        [
            link.requester.query().unwrap().sq_psn,
            link.responder.query().unwrap().rq_psn
        ],
        [expected; 2]
    );
}

#[test]
fn a_send_waits_for_a_receive_as_often_as_the_rnr_count_allows() {
    let rig = hip09().boot();
    let link = rig.link_with(|ours, _| ours.rnr_retry = 2);
    link.post(Operation::Send, &[]);
    run_out_timers(&rig);
    assert_eq!(sent_packets(&rig), 3);
    assert_eq!(link.statuses(), [status::RNR_RETRIES]);
}

#[test]
fn an_rnr_count_of_seven_waits_for_ever() {
    for setup in Setup::of_each_chip() {
        let rig = setup.boot();
        let link = rig.link();
        link.post(Operation::Send, &[]);
        assert!((0..20).all(|_| rig.next_timer().is_some()));
        link.responder.post_recv(1, &[]).unwrap();
        run_out_timers(&rig);
        assert_eq!(link.statuses(), [status::SUCCESS; 2]);
    }
}

#[test]
fn qps_that_wait_for_ever_share_a_rate_and_do_not_delay_another() {
    let rig = hip09().boot();
    let stuck = [(); 50].map(|()| rig.link());
    stuck
        .iter()
        .for_each(|link| link.post(Operation::Send, &[]));
    let time: Duration = (0..1000).filter_map(|_| rig.next_timer()).sum();
    let sent = sent_packets(&rig);
    assert!(
        sent < 200 + time.as_micros() as u64 / 190,
        "{sent} in {time:?}"
    );

    let link = rig.link();
    link.post(Operation::Send, &[]);
    link.responder.post_recv(1, &[]).unwrap();
    rig.machine.advance(Duration::from_millis(1));
    assert_eq!(link.statuses(), [status::SUCCESS; 2]);
}

#[test]
fn ends_that_disagree_on_the_mtu_fail_at_the_first_full_packet() {
    let rig = hip09().boot();
    let region = rig.region(PAGE);
    let place = remote(&region, START);
    for (operation, expected) in [
        (Operation::Write(place), status::INVALID_REQUEST),
        (Operation::Read(place), status::BAD_RESPONSE),
    ] {
        let link = rig.link_with(|_, theirs| theirs.path_mtu = 1);
        assert_eq!(
            link.run(operation, &[local(&region, START, 256)]),
            status::SUCCESS
        );
        assert_eq!(link.run(operation, &[local(&region, START, 257)]), expected);
    }
}

#[test]
fn a_bad_key_anywhere_in_a_request_moves_no_byte() {
    let rig = hip09().boot();
    let (source, target) = (rig.region(PAGE), rig.program.allocate(PAGE));
    let sink = rig.register(target, 64, EVERY_ACCESS).unwrap();
    let good = local(&source, START, 32);
    let write = Operation::Write(remote(&sink, target));
    let bad = Sge {
        lkey: good.lkey ^ 1,
        ..good
    };
    assert_eq!(
        rig.link().run(write, &[good, bad]),
        status::LOCAL_PROTECTION
    );
    assert_eq!(rig.async_events(), []);

    let link = rig.link();
    assert_eq!(
        link.run(write, &[good, Sge { length: 33, ..good }]),
        status::REMOTE_ACCESS
    );
    assert_eq!(rig.async_events(), [AsyncEvent::QpAccessError]);

    let link = rig.link();
    link.responder.post_recv(1, &[]).unwrap();
    link.post(
        Operation::WriteWithImmediate(remote(&sink, target + 33), 0),
        &[good],
    );
    assert_eq!(
        link.statuses(),
        [status::LOCAL_ACCESS, status::REMOTE_ACCESS]
    );
    assert_eq!(rig.program.read(target, 128), [0; 128]);
}

#[test]
fn the_first_request_to_a_qp_in_rtr_establishes_it_once() {
    let rig = hip09().boot();
    let link = rig.link();
    for state in [QpState::Reset, QpState::Init, QpState::Rtr] {
        Rig::move_to(
            &link.responder,
            state,
            &Rig::attributes(link.requester.number()),
        )
        .unwrap();
    }
    assert_eq!(
        [(); 2].map(|()| link.run(EMPTY_WRITE, &[])),
        [status::SUCCESS; 2]
    );
    assert_eq!(rig.async_events(), [AsyncEvent::CommunicationEstablished]);
}

#[test]
fn a_held_device_takes_one_request_a_step_from_each_qp_in_turn() {
    let rig = hip09().boot();
    let links = [rig.link(), rig.link()];
    rig.model(|model, _| model.hold());
    for index in [0, 0, 0, 1] {
        links[index].post(EMPTY_WRITE, &[]);
    }
    for expected in [[1, 0], [0, 1], [1, 0]] {
        assert!(rig.model(|model, bus| model.step(bus)));
        assert_eq!(links.each_ref().map(|link| link.poll().len()), expected);
    }
    rig.model(|model, bus| model.release(bus));
    assert_eq!(links[0].statuses(), [status::SUCCESS]);
    assert!(!rig.model(|model, bus| model.step(bus)));
}

#[test]
fn only_a_qp_in_owner_mode_is_prefetched_and_its_late_doorbell_does_no_harm() {
    for owner_mode in [false, true] {
        let rig = hip09()
            .with(|setup| {
                (setup.config.features.owner_mode, setup.settings.owner_mode) = (true, owner_mode)
            })
            .boot();
        let cq = rig.cq();
        let queue = rig.looped_qp(&cq, Shape::SMALL.with_sq(8));
        for _ in 0..10 {
            (0..3).for_each(|_| _ = queue.write(Wqe::empty()));
            rig.model(|model, bus| model.prefetch(bus));
            let early = cq.poll().len();
            queue.ring();
            assert_eq!(
                (early, cq.poll().len()),
                if owner_mode { (3, 0) } else { (0, 3) }
            );
        }
    }
}

#[test]
fn a_cq_fires_once_for_each_arming_even_if_the_entry_came_first() {
    let rig = Setup::new(Chip::Hip08).boot();
    let cq = rig.cq();
    let queue = rig.looped_qp(&cq, Shape::SMALL);
    queue.post(Wqe::empty());
    cq.arm(true);
    assert_eq!(rig.events(), []);
    cq.arm(false);
    queue.post(Wqe::empty());
    assert_eq!(rig.events(), [Event::Completion]);

    // An error counts as solicited.
    cq.poll();
    queue.post(Wqe::new(
        hns_hw::wqe::SendOpcode::SEND,
        Sge {
            addr: 0,
            length: 1,
            lkey: 0,
        },
        NOWHERE,
    ));
    cq.arm(true);
    assert_eq!(rig.events(), [Event::Completion]);
}

#[test]
fn one_entry_more_than_a_cq_holds_overflows_it_and_fails_the_qp() {
    let rig = hip09().boot();
    let cq = rig.cq();
    let queue = rig.looped_qp(&cq, Shape::SMALL);
    (0..64).for_each(|_| queue.post(Wqe::empty().with(RcWqe::CQE, 0)));
    assert_eq!(rig.events(), []);
    queue.post(Wqe::empty());
    assert_eq!(
        rig.async_events(),
        [AsyncEvent::CqError, AsyncEvent::QpFatal]
    );
    assert_eq!(cq.statuses(), [CqeStatus::SUCCESS; 64]);
}

#[test]
fn after_a_reset_the_device_has_no_timer_and_knows_no_context() {
    let rig = hip09().boot();
    let link = rig.link();
    link.post(Operation::Send, &[]);
    rig.machine.card.reset();
    assert_eq!(rig.next_timer(), None);
    assert!(
        rig.model(|model, bus| model.inspect(bus).qpc(link.requester.number()))
            .is_err()
    );
}

#[test]
fn owner_mode_follows_the_firmware_unless_it_is_turned_off_and_dca_mode_stays() {
    for (asked, allowed) in [(true, true), (true, false), (false, true)] {
        let rig = hip09()
            .with(|setup| {
                setup.config.features.owner_mode = asked;
                setup.settings.owner_mode &= allowed;
            })
            .boot();
        let cq = rig.cq();
        for (shape, is_dca) in [(Shape::SMALL, false), (Shape::DCA, true)] {
            let queue = rig.looped_qp(&cq, shape);
            let context = rig.qpc(&queue.qp);
            assert_eq!(
                [Qpc::OWNER_MODE, Qpc::DCA_MODE].map(|mode| context.is_set(mode)),
                [asked && allowed, is_dca]
            );
        }
    }
}
