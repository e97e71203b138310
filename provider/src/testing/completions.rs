//! Feeds the provider completions that no device should write, among ordinary calls.

use hns_hw::cqe::Cqe;
use hns_hw::{Chip, Layout};
use hns_kernel_abi::hns::context_config;

use super::kernel::{self, Traits};
use super::rig::{self, Rig};
use crate::abi::{
    self, Masked, PollAttr, QpCap, Sge, SrqAttr, SrqInitEx, access, qp_state, qp_type, srq_mask,
    srq_type,
};
use crate::memory::Ref;
use crate::qp::{QueuePair, post_recv};
use crate::region::Region;
use crate::srq::{SharedQueue, post_srq_recv};

/// The registered bytes, with as many unregistered ones on each side.
const REGISTERED: usize = 256;
const UNTOUCHED: u8 = 0xa5;
const IOVA: u64 = 0x1000;
const QPS: usize = 4;

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        let (&first, rest) = self.0.split_first().unwrap_or((&0, &[]));
        self.0 = rest;
        first
    }

    fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    /// Buffers in and around the region, now and then with a wrong key.
    fn sges(&mut self, lkey: u32) -> Vec<Sge> {
        (0..self.below(4))
            .map(|_| Sge {
                addr: IOVA - 8 + u64::from(self.byte()),
                length: self.below(48) as u32,
                lkey: lkey + u32::from(self.below(16) == 0),
            })
            .collect()
    }

    /// Any bytes at all, or any that name one of `qps`, or such that also succeed.
    fn completion(&mut self, qps: &[Box<QueuePair>], srq: u32) -> [u8; 2 * Cqe::BYTES] {
        let (plausibility, mut bytes) = (self.below(8), [self.byte(); 2 * Cqe::BYTES]);
        bytes[..Cqe::BYTES].fill_with(|| self.byte());
        let mut entry = Cqe::from_bytes(&bytes);
        if plausibility > 0 {
            entry.set(
                Cqe::LCL_QPN,
                qps.get(self.below(QPS + 1)).map_or(0, |qp| qp.number()),
            );
            entry.set(Cqe::XRC_SRQN, srq);
        }
        if plausibility > 1 {
            entry.set(Cqe::STATUS, 0u8);
            entry.set(Cqe::BYTE_CNT, self.below(80) as u64);
        }
        entry.write_bytes(&mut bytes);
        bytes
    }
}

fn shared_queue(rig: &Rig, xrcd: Option<&abi::Xrcd>) -> Box<SharedQueue> {
    let mut attr = SrqInitEx {
        attr: SrqAttr {
            max_wr: 8,
            max_sge: 3,
            srq_limit: 0,
        },
        comp_mask: srq_mask::TYPE | srq_mask::PD | srq_mask::XRCD | srq_mask::CQ,
        srq_type: Masked::new(xrcd.map_or(srq_type::BASIC, |_| srq_type::XRC)),
        pd: Masked::new(Some(Ref::new(&**rig.domain))),
        xrcd: Masked::new(xrcd.map(Ref::new)),
        cq: Masked::new(Some(Ref::new(&**rig.cq))),
        ..SrqInitEx::default()
    };
    SharedQueue::create(rig.context, &mut attr).unwrap()
}

/// Takes up to `most` completions through the extended API, and reads every field of each.
fn poll_extended(cq: &crate::cq::CompletionQueue, most: usize) -> Vec<u64> {
    let (verbs, mut ids) = (cq.verbs(), Vec::new());
    let mut status = verbs.start_poll.get().unwrap()(cq, &PollAttr { comp_mask: 0 });
    let started = status == 0;
    while status == 0 && ids.len() <= most {
        let readers = [
            &verbs.read_opcode,
            &verbs.read_wc_flags,
            &verbs.read_imm_data,
            &verbs.read_byte_len,
            &verbs.read_src_qp,
        ];
        std::hint::black_box((
            readers.map(|read| read.get().unwrap()(cq)),
            verbs.read_sl.get().unwrap()(cq),
            verbs.read_cvlan.get().unwrap()(cq),
        ));
        ids.push(verbs.wr_id.get());
        status = verbs.next_poll.get().unwrap()(cq);
    }
    if started {
        verbs.end_poll.get().unwrap()(cq);
    }
    ids
}

/// Runs the calls and completions that `data` spells. Whatever they are, nothing may crash or
/// hang, no id may be made up, and no byte outside the registered region may change.
///
/// Returns how many completions were delivered, and whether a payload was.
pub fn fuzz_completions(data: &[u8]) -> (usize, bool) {
    let mut input = Input(data);
    let chip = [Chip::Hip08, Chip::Hip09][input.below(2)];
    let config = context_config::EXT_SGE | u32::from(input.byte());
    let rig = Rig::new(
        Traits {
            chip,
            config,
            ..Traits::default()
        },
        (input.below(2) == 0).then(|| rig::pool(4096, 1 << 16, 0)),
    );
    let mut memory = vec![UNTOUCHED; 3 * REGISTERED];
    let region = Region::register(
        &rig.domain,
        memory.as_mut_ptr().wrapping_add(REGISTERED).cast(),
        REGISTERED,
        IOVA,
        access::LOCAL_WRITE as i32,
    )
    .unwrap();
    let xrcd = abi::Xrcd::default();
    let srqs = [shared_queue(&rig, None), shared_queue(&rig, Some(&xrcd))];
    let create = |index: usize| {
        let cap = QpCap {
            max_send_wr: 128,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: [1, 3][index % 2],
            max_inline_data: 0,
        };
        let kind = [
            qp_type::RC,
            qp_type::RC,
            qp_type::XRC_SEND,
            if chip == Chip::Hip09 {
                qp_type::UD
            } else {
                qp_type::RC
            },
        ][index];
        rig.qp(kind, cap, (index == 0).then_some(&*srqs[0]))
    };
    let mut qps: Vec<_> = (0..QPS).map(create).collect();

    let (mut issued, mut delivered) = (0, 0);
    while !input.0.is_empty() {
        let (action, index) = (input.below(16), input.below(QPS));
        let qp = &qps[index];
        issued += 1;
        let mut ids = Vec::new();
        match action {
            0..=4 => rig.complete(&input.completion(&qps, srqs[1].number)),
            5..=6 => drop(rig::write(qp, issued)),
            7..=8 => drop(post_recv(
                qp,
                Some(&rig::request(issued, &input.sges(region.lkey()))),
                None,
            )),
            9 => drop(post_srq_recv(
                &srqs[index % 2],
                Some(&rig::request(issued, &input.sges(region.lkey()))),
                None,
            )),
            10..=11 => ids.extend(
                rig.poll(1 + input.below(4))
                    .unwrap_or_default()
                    .iter()
                    .map(|wc| wc.wr_id),
            ),
            12 => ids = poll_extended(&rig.cq, input.below(4)),
            13 => {
                rig::move_to(qp, qp_state::RESET);
                rig::connect(qp);
            }
            14 if index % 2 == 0 => rig.context.pool.iter().for_each(|pool| pool.go_round()),
            14 => {
                kernel::with(|kernel| kernel.enter(qps[input.below(QPS)].handle(), qp_state::ERR))
            }
            _ => rig::destroy(std::mem::replace(&mut qps[index], create(index))),
        }
        assert!(
            ids.iter().all(|&id| id < issued),
            "{ids:?} were never posted"
        );
        delivered += ids.len();
    }

    qps.into_iter().for_each(rig::destroy);
    srqs.iter().for_each(|srq| srq.destroy().unwrap());
    if let Some(pool) = &rig.context.pool {
        assert_eq!(
            (pool.counters().attached_qps, pool.counters().free_size),
            (0, pool.counters().pool_size)
        );
    }
    let changed: Vec<_> = memory
        .chunks(REGISTERED)
        .map(|part| part.iter().any(|&byte| byte != UNTOUCHED))
        .collect();
    assert!(
        !changed[0] && !changed[2],
        "a payload went outside the region"
    );
    (delivered, changed[1])
}

#[cfg(all(test, not(feature = "loom")))]
#[test]
fn no_completion_makes_the_provider_crash_or_write_outside_a_region() {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut next = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 32) as u8
    };
    let runs: Vec<_> = (0..300)
        .map(|_| fuzz_completions(&std::array::from_fn::<u8, 6000, _>(|_| next())))
        .collect();
    assert!(
        runs.iter().map(|(delivered, _)| delivered).sum::<usize>() > 3000,
        "too few got through"
    );
    assert!(
        runs.iter().filter(|(_, payload)| *payload).count() > 10,
        "too few payloads were copied"
    );
}
