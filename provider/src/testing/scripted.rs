//! Kernels and completions that no guest of ours has.

use hns_hw::cqe::{Cqe, RecvOpcode};
use hns_hw::{Layout, PAGE_SIZE};
use hns_kernel_abi::dca::reg;
use hns_kernel_abi::hns::context_config;

use super::fixture::{self, Fixture, fetch, pool, sender, write};
use super::kernel::{self, KernelSpec};
use crate::abi::{QpCap, QpState, QpType, VerbsXrcd, WcFlags, pair};
use crate::dca::PooledQp;
use crate::heap::Handle;
use crate::os::{ASSUMED_PAGE_SIZE, Process, milliseconds, page_size};
use crate::qp::Qp;
use crate::sync::Relaxed;

/// A QP whose ring is one system page.
pub(super) fn qp(fx: &Fixture) -> Handle<Qp> {
    fx.qp(QpType::RC, sender(page_size() as u32 / 64), None)
}

pub(super) fn rings(spec: KernelSpec, most: u64) -> Fixture {
    let page = page_size() as u64;
    Fixture::new(spec, Some(pool(page as u32, most * page, 0)))
}

/// Posts request number `index`, and polls its completion.
pub(super) fn round_trip(fx: &Fixture, qp: &Qp, index: u64) {
    assert_eq!(write(qp, index + 1), 0);
    fx.complete_send(qp, index);
    assert_eq!(fx.poll(1).unwrap()[0].wr_id, index + 1);
}

#[test]
fn the_pool_works_with_either_set_of_reg_ids() {
    for ids in [reg::CURRENT, reg::EARLY] {
        let fx = rings(
            KernelSpec {
                dca: Some(ids),
                ..KernelSpec::default()
            },
            1,
        );
        let qp = qp(&fx);
        assert_eq!((write(&qp, 7), fetch(&qp, 0)), (0, Some(7)));
    }
}

#[test]
fn a_kernel_without_dca_gives_ordinary_qps() {
    let bit_means_something_else = KernelSpec {
        dca: None,
        ..KernelSpec::default()
    };
    let mainline = KernelSpec {
        config: !context_config::DCA,
        ..bit_means_something_else
    };
    for spec in [
        bit_means_something_else,
        mainline,
        KernelSpec {
            strict: true,
            ..mainline
        },
    ] {
        let fx = rings(spec, 1);
        let qp = qp(&fx);
        assert!(fx.context.pool.is_none());
        assert_ne!(
            kernel::with(|kernel| kernel.qp(qp.handle()).request.buf_addr),
            0
        );
        round_trip(&fx, &qp, 0);
    }
}

#[test]
fn a_kernel_that_sizes_by_sges_alone_is_asked_for_room_for_inline_data() {
    let fx = Fixture::new(
        KernelSpec {
            config: 0,
            ..KernelSpec::default()
        },
        None,
    );
    let qp = fx.qp(
        QpType::RC,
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
    let fx = Fixture::new(KernelSpec::default(), None);
    let qp = fx.qp(QpType::RC, fixture::duplex(2, 1), None);
    let mut bytes = [0; 2 * Cqe::BYTES];
    let entry = Cqe::ZERO
        .with(Cqe::S_R, 1)
        .with(Cqe::OPCODE, RecvOpcode::SEND_WITH_INV.bits());
    entry
        .with(Cqe::LCL_QPN, qp.number().into())
        .with(Cqe::RKEY_IMMTDATA, KEY.into())
        .write_bytes(&mut bytes);
    for wr_id in [1, 2] {
        assert_eq!(fixture::receive(&qp, wr_id, &[]), 0);
        fx.complete(&bytes);
    }

    let wc = fx.poll(1).unwrap()[0];
    assert_eq!(
        (wc._imm_data_qp_num, wc._src_qp_wc_flags),
        (pair(KEY, qp.number()), pair(0, WcFlags::WITH_INV.bits()))
    );
    let mut seen = Vec::new();
    fx.poll_extended(2, |verbs, cq| {
        // SAFETY: `poll_extended` calls this within a poll session, on a completion.
        let read =
            [verbs.read_imm_data, verbs.read_wc_flags].map(|read| unsafe { read.unwrap()(cq) });
        seen.push((verbs.wr_id.load(Relaxed), read));
    });
    assert_eq!(seen, [(2, [KEY, WcFlags::WITH_INV.bits()])]);
}

#[test]
fn a_stray_completion_is_reported_without_losing_those_around_it() {
    let fx = Fixture::new(KernelSpec::default(), None);
    let qp = qp(&fx);
    assert_eq!([write(&qp, 1), write(&qp, 2)], [0; 2]);
    fx.complete_send(&qp, 0);
    fx.complete(&[0; 2 * Cqe::BYTES]);
    fx.complete_send(&qp, 1);
    let ids = || {
        fx.poll(4)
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
        ASSUMED_PAGE_SIZE.set(Some(page));
        let fx = Fixture::new(KernelSpec::default(), Some(pool(1, u64::MAX, 0)));
        let _own_ring = fx.qp(QpType::UD, sender(64), None);
        // Rings of one device page each, so that one system page holds them all.
        let qps: Vec<_> = (0..page / PAGE_SIZE)
            .map(|_| fx.qp(QpType::RC, sender(64), None))
            .collect();
        assert!(qps.iter().all(|qp| write(qp, qp.number().into()) == 0));
        assert!(
            qps.iter()
                .all(|qp| fetch(qp, 0) == Some(qp.number().into()))
        );
        let counters = fx.counters();
        assert_eq!((counters.pool_size, counters.free_size), (page as u64, 0));
        // The CQ, the UD ring and its ids.
        let lengths = kernel::with(|kernel| kernel.kept_from_children.clone());
        assert!(
            lengths.len() == 3 && lengths.iter().all(|length| length % page == 0),
            "{lengths:?}"
        );
    }
}

#[test]
fn a_scattered_ring_is_written_page_by_page() {
    let fx = Fixture::new(KernelSpec::default(), Some(pool(1 << 16, 1 << 16, 0)));
    let qp = fx.qp(QpType::RC, sender(4 * PAGE_SIZE as u32 / 64), None);
    for index in 0..256 {
        assert_eq!(
            (write(&qp, index + 1), fetch(&qp, index as usize)),
            (0, Some(index + 1))
        );
    }
    assert_eq!(write(&qp, 0), libc::ENOMEM);
}

#[test]
fn a_qp_that_failed_unnoticed_is_kept_off_the_pages_that_it_lost() {
    let fx = rings(KernelSpec::default(), 1);
    let (failed, second) = (qp(&fx), qp(&fx));
    assert_eq!(write(&failed, 1), 0);
    kernel::with(|kernel| kernel.enter(failed.handle(), QpState::ERR));
    assert_eq!(
        [write(&second, 2), write(&second, 3), write(&failed, 4)],
        [0; 3]
    );
    assert_eq!([fetch(&second, 0), fetch(&second, 1)], [Some(2), Some(3)]);
    assert_eq!(
        kernel::with(|kernel| kernel.qp(failed.handle()).flushed_to),
        2
    );
    second.destroy().unwrap();
    failed.destroy().unwrap();
    assert_eq!(fx.counters().pool_size, 0);
}

#[test]
fn a_number_is_passed_over_while_its_destroyer_waits_for_an_event_to_be_acknowledged() {
    let fx = rings(KernelSpec::default(), 1);
    let old = qp(&fx);
    assert_eq!(write(&old, 7), 0);
    fx.complete_send(&old, 0);
    kernel::with(|kernel| {
        kernel.qps.remove(&old.handle());
        kernel.numbers = old.number() - 1;
    });
    let new = qp(&fx);
    assert_ne!(new.number(), old.number());
    assert_eq!(kernel::with(|kernel| kernel.qps.len()), 1);
    kernel::with(|kernel| kernel.qps.insert(old.handle(), kernel::Qp::default()));
    old.destroy().unwrap();
    round_trip(&fx, &new, 0);
    assert!(fx.poll(1).unwrap().is_empty());
}

#[test]
fn a_destroyed_xrc_srqs_completions_are_dropped_and_its_number_waits_for_that() {
    let (fx, xrcd) = (
        Fixture::new(KernelSpec::default(), None),
        VerbsXrcd::default(),
    );
    let (old, sender) = (fx.srq(Some(&xrcd)), qp(&fx));
    let (number, mut bytes) = (old.ring.number(), [0; 2 * Cqe::BYTES]);
    let same_number = || {
        kernel::with(|kernel| kernel.numbers = number - 1);
        fx.srq(Some(&xrcd)).ring.number() == number
    };
    let entry = Cqe::ZERO
        .with(Cqe::S_R, 1)
        .with(Cqe::XRC_SRQN, number.into());
    entry.write_bytes(&mut bytes);
    assert_eq!(fixture::receive_shared(&old, 9, &[]), 0);
    fx.complete(&bytes);
    old.destroy().unwrap();
    assert!(!same_number());
    round_trip(&fx, &sender, 0);
    assert!(same_number());
}

#[test]
fn a_cq_finds_each_of_its_qps_as_they_come_and_go_whatever_their_numbers() {
    for stride in [1, 8, 512, 4099] {
        let (fx, mut qps) = (Fixture::new(KernelSpec::default(), None), Vec::new());
        // Some of the tables are outgrown before the poller has seen them.
        for (count, kept) in [(3, 3), (100, 7), (300, 300), (0, 1)] {
            for _ in 0..count {
                kernel::with(|kernel| kernel.numbers += stride - 1);
                qps.push((qp(&fx), 0));
            }
            for (qp, posted) in qps.iter_mut().rev() {
                round_trip(&fx, qp, *posted);
                *posted += 1;
            }
            while qps.len() > kept {
                qps.swap_remove(qps.len() / 3).0.destroy().unwrap();
            }
        }
        round_trip(&fx, &qps[0].0, qps[0].1);
    }
}

#[test]
fn a_qp_that_fails_inside_its_open_batch_keeps_its_pages_from_the_others() {
    for openeuler in [false, true] {
        let fx = rings(KernelSpec::driver(openeuler), 100);
        // These leave a vacancy in openEuler's list, behind the chunk that the failed QP has.
        let early = [qp(&fx), qp(&fx)];
        let (failed, others) = (qp(&fx), [qp(&fx), qp(&fx)]);
        assert!(early.iter().chain([&failed]).all(|qp| write(qp, 1) == 0));
        early.into_iter().for_each(|qp| qp.destroy().unwrap());
        let status = fixture::write_in_batch(&failed, 1, || {
            fixture::move_to(&failed, QpState::ERR);
            let start = milliseconds();
            assert!(
                others
                    .iter()
                    .all(|qp| write(qp, 2) == 0 && write(qp, 3) == 0)
            );
            assert_eq!(milliseconds(), start);
        });
        let flushed_to = kernel::with(|kernel| kernel.qp(failed.handle()).flushed_to);
        assert_eq!((status, flushed_to), (0, 2));
        assert!(others.iter().all(|qp| fetch(qp, 1) == Some(3)));
        fx.wait(100);
        let counters = fx.counters();
        assert_eq!((counters.attached_qps, counters.free_size), (2, 0));
    }
}

#[test]
fn at_most_a_mebibyte_of_freed_rings_is_kept_and_none_for_a_forked_child() {
    assert!(Process::watch_forks());
    let fx = Fixture::new(KernelSpec::default(), None);
    let arena = &fx.context.arena;
    let (bytes, before) = (page_size(), arena.mapped_bytes());
    let rings = Vec::from_iter((0..4000).map(|_| arena.take(bytes).unwrap()));
    // The last to be freed are spread over all the slabs, and the very last has a slab to itself.
    let freed = (0..rings.len())
        .rev()
        .map(|step| rings[step * 31 % rings.len()]);
    for ring in freed {
        // SAFETY: the ring is ours, has `bytes`, and is not used again.
        unsafe {
            ring.write_bytes(0xff, bytes);
            arena.give_back(ring);
        }
    }
    assert!(arena.mapped_bytes() - before <= 1 << 20);

    // SAFETY: the child calls only the arena, which this thread alone uses, and the stand-in kernel.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let is_new = arena.take(bytes).is_ok_and(|ring| ring != rings[0]);
            crate::sync::fence::heavy();
            libc::_exit(i32::from(!(is_new && crate::sync::fence::is_available())));
        }
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0);
    }
    let again = arena.take(bytes).unwrap();
    assert_eq!(again, rings[0]);
    // SAFETY: the ring is ours again, and has `bytes`.
    let contents = unsafe { std::slice::from_raw_parts(again.as_ptr(), bytes) };
    assert!(contents.iter().all(|&byte| byte == 0));
}

#[test]
fn rings_share_mappings_and_come_back_zeroed() {
    let fx = Fixture::new(KernelSpec::default(), None);
    let ring = |qp: &Qp| kernel::with(|kernel| kernel.qp(qp.handle()).request.buf_addr);
    let mappings = || kernel::with(|kernel| kernel.kept_from_children.len());
    let mut qps: Vec<_> = (0..1000).map(|_| qp(&fx)).collect();
    // Up to 60 for the rings, and 30 for the ids.
    assert!(mappings() < 90, "{}", mappings());

    let (old, before) = (qps.swap_remove(900), mappings());
    let address = ring(&old);
    assert_eq!(write(&old, 7), 0);
    old.destroy().unwrap();
    assert_eq!((ring(&qp(&fx)), mappings()), (address, before));
    assert_eq!(
        // SAFETY: the new QP, which is never destroyed, has this page as its ring.
        unsafe { *(address as *const [u8; PAGE_SIZE]) },
        [0; PAGE_SIZE]
    );
}
