//! Queue pairs.
//!
//! A QP has three owners of state, each behind its own lock: the send queue, the receive queue, and
//! the [`Control`], which knows the QP's state and sends its commands. Whoever changes the control
//! sets each queue's `state_changed` flag, and the queue's poster then copies the new state. So only
//! posters take a queue's lock, and an open batch holds up nobody but the next poster.

mod control;
mod create;
mod dca;
mod doorbell;
mod geometry;
mod listing;
mod post_error;
mod post_recv;
mod post_send;
mod send_queue;
mod service_level;
mod wqe_writer;
mod wr;

use std::fmt;
use std::mem::offset_of;

pub use post_recv::post_recv;
pub use post_send::post_send;

use crate::abi::{self, QpCap, QpType};
use crate::context::Context;
use crate::cq::{Cq, WorkQueue};
use crate::dca::PoolLink;
use crate::domain::Pd;
use crate::heap::{Ref, Use};
use crate::memory::{Buffer, DirectWqePage, Record};
use crate::queue::SharedFlags;
use crate::registry::Listing;
use crate::srq::Attachment;
use crate::sync::{CACHE_LINE, CacheAligned, Mutex, QueueLock, Relaxed, owns, padding};
use control::Control;
use geometry::Geometry;
use post_recv::{ReceiveLayout, ReceiveQueue};
use send_queue::SendQueue;

/// How far into a cache line a QP starts. The fields of `ibv_qp_ex` that a batch uses then take three
/// lines, and not four.
const LEAD: usize = 32;

/// A QP as it is allocated.
#[repr(C)]
struct PaddedQp {
    _aligned: [CacheAligned<()>; 0],
    _lead: [u8; LEAD],
    qp: Qp,
}

/// A poster writes `sq` or `rq`, and a poller `send_wq` or `recv_wq`, so each of the four starts a cache line.
/// `repr(align)` cannot do that, since the QP itself starts [`LEAD`] bytes into a line. Instead each `_pad`
/// rounds the fields since the last boundary up to whole lines, and the assertions below check the sums.
/// Fields that are only read fill part of each gap.
#[repr(C)]
#[doc(alias = "hns_roce_qp")]
pub struct Qp {
    verbs: abi::VerbsQp,
    context: Ref<Context>,
    send_cq: Option<Use<Cq>>,
    recv_cq: Option<Use<Cq>>,
    /// Whether the device may fetch a send WQE by its owner bit, before any doorbell.
    owner_mode: bool,
    kind: QpType,
    _pad_0: [u8; padding(LEAD + size_of::<(abi::VerbsQp, [usize; 3], bool, QpType)>())],

    sq: QueueLock<SendQueue, SharedFlags>,
    _pad_1: [u8; padding(size_of::<QueueLock<SendQueue, SharedFlags>>())],

    send_wq: WorkQueue,
    send_record: Record,
    _direct: Option<DirectWqePage>,
    _pad_2: [u8; padding(size_of::<(WorkQueue, Record, Option<DirectWqePage>)>())],

    rq: QueueLock<ReceiveQueue, SharedFlags>,
    receive_record: Option<Record>,
    granted: QpCap,
    _pad_3: [u8; padding(
        size_of::<(QueueLock<ReceiveQueue, SharedFlags>, Option<Record>)>() + size_of::<QpCap>(),
    )],

    recv_wq: WorkQueue,
    recv_layout: ReceiveLayout,
    geometry: Geometry,
    /// The send queue and the extended SGEs, unless they are the pool's, and then the receive queue.
    buffer: Option<Buffer>,
    /// Dropped after `buffer`, which may have come from this parent domain's allocator.
    pd: Option<Use<Pd>>,
    /// A lock even under a thread domain, and never held while the application has control.
    control: Mutex<Control>,
    /// Present if the send ring comes from the context's DCA pool.
    pool_link: Option<PoolLink>,
    srq: Option<Attachment>,
    listing: Listing<hns_kernel_abi::registry::Qp>,
}

const _: () = {
    assert!(offset_of!(PaddedQp, qp) == LEAD);
    assert!(offset_of!(PaddedQp, qp.sq) % CACHE_LINE == 0);
    assert!(offset_of!(PaddedQp, qp.send_wq) % CACHE_LINE == 0);
    assert!(offset_of!(PaddedQp, qp.rq) % CACHE_LINE == 0);
    assert!(offset_of!(PaddedQp, qp.recv_wq) % CACHE_LINE == 0);
};

owns!(Qp, sq: SendQueue, SharedFlags);
owns!(Qp, rq: ReceiveQueue, SharedFlags);

impl Qp {
    /// Lets the calling thread's next send, and its next receive, earn it the bias of that queue's lock.
    #[cfg(all(test, feature = "loom"))]
    pub fn skip_streaks(&self) {
        self.sq.skip_streak();
        self.rq.skip_streak();
    }

    pub fn number(&self) -> u32 {
        self.verbs.qp_ex.qp_base.qp_num.load(Relaxed)
    }
}

impl fmt::Display for Qp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QP {}", self.number())
    }
}
