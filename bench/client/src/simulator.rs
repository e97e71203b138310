//! What `hns-sim` itself costs, with few and with many other objects.

use hns_verbs::sys::{
    rdma_create_event_channel, rdma_create_id, rdma_destroy_event_channel, rdma_destroy_id,
    rdma_port_space, rdma_resolve_addr,
};
use hns_verbs::{Op, Path, Qp, QpSpec, Rig, State, Wr, eventually};

use crate::meter::nanoseconds;
use crate::program::{LEAST_DEPTH, Program};

/// How many operations are timed, whatever the number of other objects.
const TIMED: usize = 30;

/// Returns the operations of `work` beside so many `others`, and their nanoseconds.
pub fn cost(rig: &Rig, work: &str, others: usize) -> [u64; 2] {
    let program = Program::new(rig, "");
    let connected = |count| Vec::from_iter((0..count).map(|_| program.connect(LEAST_DEPTH)));
    let elapsed = match work {
        // The SRQ is empty, so each send waits for ever.
        "rnr" => {
            let (qps, send) = (connected(others + TIMED), [Wr::new(0, Op::Send, [])]);
            let post = |qps: &[Qp]| {
                qps.iter()
                    .for_each(|qp| qp.post_send(&send).expect("ibv_post_send"))
            };
            post(&qps[..others]);
            nanoseconds(|| post(&qps[others..]))
        }
        // A QP with an SRQ gets an event when it fails.
        "events" => {
            let mut qps = connected(others + TIMED);
            qps.iter().for_each(|qp| qp.force(State::ERR));
            eventually("the events", || rig.context.has_event().then_some(()));
            nanoseconds(|| qps.truncate(others))
        }
        "ids" => destroy_ids(others),
        _ => panic!("unknown work: {work}"),
    };
    [TIMED as u64, elapsed]
}

/// Each id has an unread event.
fn destroy_ids(others: usize) -> u64 {
    let mut address = nix::sys::socket::SockaddrIn::new(127, 0, 0, 1, 7471);
    // SAFETY: the channel outlives its ids, each of which is destroyed once. The address is a `sockaddr_in`.
    unsafe {
        let channel = rdma_create_event_channel();
        let create = |_| {
            let mut id = std::ptr::null_mut();
            assert_eq!(
                rdma_create_id(
                    channel,
                    &mut id,
                    std::ptr::null_mut(),
                    rdma_port_space::RDMA_PS_TCP
                ),
                0
            );
            assert_eq!(
                rdma_resolve_addr(id, std::ptr::null_mut(), (&raw mut address).cast(), 1000),
                0
            );
            id
        };
        let ids = Vec::from_iter((0..others + TIMED).map(create));
        let destroy = |ids: &[_]| {
            ids.iter()
                .for_each(|&id| assert_eq!(rdma_destroy_id(id), 0))
        };
        let elapsed = nanoseconds(|| destroy(&ids[..TIMED]));
        destroy(&ids[TIMED..]);
        rdma_destroy_event_channel(channel);
        elapsed
    }
}

/// Returns how many writes of `bytes` it has made, one at a time, and their nanoseconds.
pub fn rate(rig: &Rig, bytes: usize) -> [u64; 2] {
    const WRITES: u64 = 1000;
    let (cq, mr) = (rig.cq(64), rig.memory(2 * bytes));
    let qp = rig.qp(&QpSpec::default(), &cq);
    qp.connect(qp.number(), &Path::default());
    let (sent, write) = (
        mr.fill(0, bytes, 1),
        [Wr::new(0, Op::Write(mr.at(bytes)), [mr.sge(0, bytes)])],
    );
    let elapsed = nanoseconds(|| {
        for _ in 0..WRITES {
            qp.post_send(&write).expect("ibv_post_send");
            cq.succeeds(0);
        }
    });
    mr.assert_holds(bytes, &sent);
    [WRITES, elapsed]
}
