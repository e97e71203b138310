//! DCA as a program sees it: through its traffic, the counters and its calls to the kernel.

pub mod environment;
pub mod pool;
pub mod rings;

use super::prelude::*;
use crate::case::{adopt, setup};

/// The size of the ring of a [`borrower`]: whole pages, whatever their size.
const RING: u64 = 64 << 10;

/// A context with a pool. Whatever the environment says, only QPs that ask for DCA get it.
fn open_pool(attr: dv::ContextAttr) -> Rig {
    crate::process::forget_settings();
    open_for(Feature::Dca);
    adopt(dv::open_device(setup().api, attr).expect("hnsdv_open_device"))
}

/// A pool that grows by one ring, up to `rings`.
fn pool_of(rings: u64) -> dv::ContextAttr {
    dv::ContextAttr::dca().unit(RING as u32).max(rings * RING)
}

/// A DCA QP that has only a send queue, and so can give its ring back.
fn borrower() -> QpSpec<'static> {
    QpSpec {
        send_wr: (RING / 64) as u32,
        recv_wr: 0,
        recv_sge: 0,
        dv: Some(dv::QpAttr::DCA),
        ..QpSpec::default()
    }
}

/// That many QPs, each with an ordinary peer.
fn links(rig: &Rig, spec: &QpSpec, count: u64) -> Vec<(End, End)> {
    each(0..count, |_| {
        let a = rig.end(spec);
        let b = rig.peer_of(&a);
        (a, b)
    })
}

/// Writes the patterns of `ids`, and checks them. The QP is drained afterwards.
#[track_caller]
fn burst((a, b): &(End, End), ids: std::ops::Range<u64>) {
    a.qp.post(&each(ids.clone(), |id| write(a, b, id))).unwrap();
    a.send_cq.all_succeed(ids.clone());
    ids.for_each(|id| assert_arrived(&b.mr, id));
}

fn counters(rig: &Rig) -> dv::DcaCounters {
    dv::query_dca(&rig.context).expect("hnsdv_query_dca")
}
