//! Kernels and completions that no guest of ours has, and the pool's policy step by step.

use std::os::unix::fs::FileExt;

use hns_hw::cqe::{Cqe, RecvOpcode};
use hns_hw::{Layout, PAGE_SIZE};
use hns_kernel_abi::dca::{StatusSlot, reg};
use hns_kernel_abi::hns::context_config;

use super::kernel::{self, STATUS_AREA, STATUS_BYTES, Traits};
use super::rig::{self, Rig, fetch, pool, sender, write};
use crate::abi::{PollAttr, QpCap, pair, qp_state, qp_type, wc_flag};
use crate::memory::system_page_size;
use crate::qp::{QueuePair, post_recv};

/// A QP whose ring is one system page.
fn qp(rig: &Rig) -> Box<QueuePair> {
    rig.qp(qp_type::RC, sender(system_page_size() as u32 / 64), None)
}

fn rings(traits: Traits, most: u64) -> Rig {
    let page = system_page_size() as u64;
    Rig::new(traits, Some(pool(page as u32, most * page, 0)))
}

/// Posts request number `index`, and polls its completion.
fn round_trip(rig: &Rig, qp: &QueuePair, index: u64) {
    assert_eq!(write(qp, index + 1), 0);
    rig.complete_send(qp, index);
    assert_eq!(rig.poll(1).unwrap()[0].wr_id, index + 1);
}

fn ioctls() -> usize {
    kernel::with(|kernel| kernel.ioctls)
}

#[test]
fn the_pool_works_with_either_set_of_reg_ids() {
    for ids in [reg::CURRENT, reg::EARLY] {
        let rig = rings(
            Traits {
                dca: Some(ids),
                ..Traits::default()
            },
            1,
        );
        let qp = qp(&rig);
        assert_eq!((write(&qp, 7), fetch(&qp, 0)), (0, Some(7)));
    }
}

#[test]
fn a_kernel_without_dca_gives_ordinary_qps() {
    let bit_means_something_else = Traits {
        dca: None,
        ..Traits::default()
    };
    let mainline = Traits {
        config: !context_config::DCA,
        ..bit_means_something_else
    };
    for traits in [
        bit_means_something_else,
        mainline,
        Traits {
            strict: true,
            ..mainline
        },
    ] {
        let rig = rings(traits, 1);
        let qp = qp(&rig);
        assert!(rig.context.pool.is_none());
        assert_ne!(
            kernel::with(|kernel| kernel.qp(qp.handle()).request.buf_addr),
            0
        );
        round_trip(&rig, &qp, 0);
    }
}

#[test]
fn a_kernel_that_sizes_by_sges_alone_is_asked_for_room_for_inline_data() {
    let rig = Rig::new(
        Traits {
            config: 0,
            ..Traits::default()
        },
        None,
    );
    let qp = rig.qp(
        qp_type::RC,
        QpCap {
            max_send_wr: 256,
            max_send_sge: 4,
            max_inline_data: 64,
            ..QpCap::default()
        },
        None,
    );
    let asked = kernel::with(|kernel| kernel.qp(qp.handle()).cap);
    assert_eq!((asked.max_send_sge - 2) * 16, 64);
}

#[test]
fn an_invalidated_key_is_in_host_order_through_both_polling_apis() {
    const KEY: u32 = 0x0102_0304;
    let rig = Rig::new(Traits::default(), None);
    let qp = rig.qp(
        qp_type::RC,
        QpCap {
            max_recv_wr: 2,
            max_recv_sge: 1,
            ..sender(1)
        },
        None,
    );
    let mut bytes = [0; 2 * Cqe::BYTES];
    let entry = Cqe::ZERO
        .with(Cqe::S_R, 1)
        .with(Cqe::OPCODE, RecvOpcode::SEND_WITH_INV.bits());
    entry
        .with(Cqe::LCL_QPN, qp.number().into())
        .with(Cqe::RKEY_IMMTDATA, KEY.into())
        .write_bytes(&mut bytes);
    for wr_id in [1, 2] {
        assert_eq!(post_recv(&qp, Some(&rig::request(wr_id, &[])), None), 0);
        rig.complete(&bytes);
    }

    let wc = rig.poll(1).unwrap()[0];
    assert_eq!(
        (wc._imm_data_qp_num, wc._src_qp_wc_flags),
        (pair(KEY, qp.number()), pair(0, wc_flag::WITH_INV))
    );
    let verbs = rig.cq.verbs();
    assert_eq!(
        verbs.start_poll.get().unwrap()(&rig.cq, &PollAttr { comp_mask: 0 }),
        0
    );
    let read =
        [&verbs.read_imm_data, &verbs.read_wc_flags].map(|read| read.get().unwrap()(&rig.cq));
    assert_eq!((verbs.wr_id.get(), read), (2, [KEY, wc_flag::WITH_INV]));
}

#[test]
fn a_stray_completion_is_reported_without_losing_those_around_it() {
    let rig = Rig::new(Traits::default(), None);
    let qp = qp(&rig);
    assert_eq!([write(&qp, 1), write(&qp, 2)], [0; 2]);
    rig.complete_send(&qp, 0);
    rig.complete(&[0; 2 * Cqe::BYTES]);
    rig.complete_send(&qp, 1);
    let ids = || {
        rig.poll(4)
            .map(|all| all.iter().map(|wc| wc.wr_id).collect::<Vec<_>>())
    };
    assert_eq!(
        [ids(), ids(), ids()],
        [Ok(vec![1]), Err(-libc::EIO), Ok(vec![2])]
    );
}

#[test]
fn memory_is_in_whole_system_pages_and_rings_in_the_devices_whatever_the_page_size() {
    for page in [4096, 16384, 65536] {
        super::PAGE_SIZE.set(Some(page));
        let rig = Rig::new(Traits::default(), Some(pool(1, u64::MAX, 0)));
        let _own_ring = rig.qp(qp_type::UD, sender(64), None);
        // Rings of one device page each, so that one system page holds them all.
        let qps: Vec<_> = (0..page / PAGE_SIZE)
            .map(|_| rig.qp(qp_type::RC, sender(64), None))
            .collect();
        assert!(qps.iter().all(|qp| write(qp, qp.number().into()) == 0));
        assert!(
            qps.iter()
                .all(|qp| fetch(qp, 0) == Some(qp.number().into()))
        );
        let counters = rig.context.pool.as_ref().unwrap().counters();
        assert_eq!((counters.pool_size, counters.free_size), (page as u64, 0));
        // The probe's page, the CQ, the records, the UD ring and the pool.
        let lengths = kernel::with(|kernel| kernel.kept_from_children.clone());
        assert!(
            lengths.len() == 5 && lengths.iter().all(|length| length % page == 0),
            "{lengths:?}"
        );
    }
}

#[test]
fn a_scattered_ring_is_written_page_by_page() {
    let rig = Rig::new(Traits::default(), Some(pool(1 << 16, 1 << 16, 0)));
    let qp = rig.qp(qp_type::RC, sender(4 * PAGE_SIZE as u32 / 64), None);
    for index in 0..256 {
        assert_eq!(
            (write(&qp, index + 1), fetch(&qp, index as usize)),
            (0, Some(index + 1))
        );
    }
    assert_eq!(write(&qp, 0), libc::ENOMEM);
}

#[test]
fn the_lock_bit_is_held_for_as_long_as_the_ring() {
    let rig = rings(
        Traits {
            status_area: true,
            ..Traits::default()
        },
        1,
    );
    let locked = |qp: &QueuePair| {
        let (slot, mut word) = (
            StatusSlot::locate(qp.handle(), STATUS_BYTES as usize).unwrap(),
            [0; 8],
        );
        rig.file
            .read_exact_at(&mut word, STATUS_AREA + 8 * slot.lock_word as u64)
            .unwrap();
        u64::from_le_bytes(word) & slot.mask != 0
    };
    let (first, second) = (qp(&rig), qp(&rig));
    round_trip(&rig, &first, 0);
    assert!(locked(&first));
    assert_eq!((write(&second, 1), write(&first, 2)), (0, libc::ENOMEM));
    assert!(locked(&second) && !locked(&first));
}

#[test]
fn no_ring_is_borrowed_while_the_kernel_holds_the_lock_bit() {
    let traits = Traits {
        status_area: true,
        ..Traits::default()
    };
    let rig = rings(traits, 1);
    let qp = qp(&rig);
    let slot = StatusSlot::locate(qp.handle(), STATUS_BYTES as usize).unwrap();
    let store = |word: u64| {
        let offset = STATUS_AREA + 8 * slot.lock_word as u64;
        rig.file.write_all_at(&word.to_le_bytes(), offset).unwrap();
    };
    store(slot.mask);
    assert_eq!(write(&qp, 1), libc::EBUSY);
    store(0);
    round_trip(&rig, &qp, 0);
}

#[test]
fn a_qp_beyond_the_status_area_borrows_without_a_lock_bit() {
    let traits = Traits {
        status_area: true,
        ..Traits::default()
    };
    let rig = rings(traits, 1);
    kernel::with(|kernel| kernel.numbers += 4 * STATUS_BYTES);
    let qps = [qp(&rig), qp(&rig)];
    (0..3).for_each(|index| qps.iter().for_each(|qp| round_trip(&rig, qp, index)));
}

#[test]
fn qps_that_take_turns_settle_with_a_ring_each_and_no_ioctl() {
    let rig = rings(Traits::default(), 100);
    let qps = [qp(&rig), qp(&rig), qp(&rig)];
    let turn = |index| qps.iter().for_each(|qp| round_trip(&rig, qp, index));
    (0..4).for_each(turn);
    let before = ioctls();
    (4..200).for_each(turn);
    assert_eq!(ioctls(), before);
}

#[test]
fn a_sweep_over_many_qps_uses_one_ring() {
    let rig = rings(Traits::default(), 100);
    let qps: Vec<_> = (0..100).map(|_| qp(&rig)).collect();
    (0..3).for_each(|index| qps.iter().for_each(|qp| round_trip(&rig, qp, index)));
    let counters = rig.context.pool.as_ref().unwrap().counters();
    assert_eq!(
        (counters.pool_size, counters.attaches, counters.reclaims),
        (system_page_size() as u64, 300, 299)
    );
}

#[test]
fn only_a_qp_that_was_idle_for_a_whole_round_is_aged() {
    for first_to_post in 0..3 {
        age_one_of_three(first_to_post);
    }
}

fn age_one_of_three(first_to_post: usize) {
    let rig = rings(Traits::default(), 3);
    let pool = rig.context.pool.as_ref().unwrap();
    let (idle, active, waiting) = (qp(&rig), qp(&rig), qp(&rig));
    let mut order = [&idle, &waiting, &active];
    order.rotate_left(first_to_post);
    assert_eq!(order.map(|qp| write(qp, 1)), [0; 3]);
    [&idle, &active]
        .into_iter()
        .for_each(|qp| rig.complete_send(qp, 0));
    assert_eq!(rig.poll(2).unwrap().len(), 2);
    for index in 1..5 {
        pool.go_round();
        round_trip(&rig, &active, index);
    }
    assert_eq!(
        (pool.counters().attached_qps, pool.counters().reclaims),
        (2, 1)
    );
    assert_eq!(fetch(&waiting, 0), Some(1));
}

#[test]
fn a_qp_that_failed_unnoticed_is_kept_off_the_pages_that_it_lost() {
    let rig = rings(Traits::default(), 1);
    let (failed, heir) = (qp(&rig), qp(&rig));
    assert_eq!(write(&failed, 1), 0);
    kernel::with(|kernel| kernel.enter(failed.handle(), qp_state::ERR));
    assert_eq!(
        [write(&heir, 2), write(&heir, 3), write(&failed, 4)],
        [0; 3]
    );
    assert_eq!([fetch(&heir, 0), fetch(&heir, 1)], [Some(2), Some(3)]);
    assert_eq!(
        kernel::with(|kernel| kernel.qp(failed.handle()).flushed_to),
        2
    );
    rig::destroy(heir);
    assert_eq!(rig.context.pool.as_ref().unwrap().counters().pool_size, 0);
}

#[test]
fn a_number_is_reused_while_its_destroyer_waits_for_an_event_to_be_acknowledged() {
    let rig = rings(Traits::default(), 1);
    let old = qp(&rig);
    assert_eq!(write(&old, 7), 0);
    rig.complete_send(&old, 0);
    kernel::with(|kernel| {
        kernel.qps.remove(&old.handle());
        kernel.numbers = old.number() - 1;
    });
    let new = qp(&rig);
    assert_eq!(new.number(), old.number());
    old.retire();
    round_trip(&rig, &new, 0);
    assert!(rig.poll(1).unwrap().is_empty());
}
