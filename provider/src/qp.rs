//! Queue pairs.
//!
//! A QP has three owners of state, each behind its own lock: the send queue, the receive queue, and
//! the [`Control`], which knows the QP's state and sends its commands. Whoever changes the control
//! leaves news for the queues, and each queue's user then catches up with it. So nobody but a
//! queue's user ever waits for the queue, and an open batch holds up only the next sender.

mod batch;
mod bell;
mod compose;
mod control;
mod create;
mod dca;
mod geometry;
mod post;
mod receive;
mod refusal;
mod send;
mod service_level;

use std::fmt;
use std::mem::offset_of;

pub use post::post_send;
pub use receive::post_recv;

use crate::abi::{self, QpCap, QpType};
use crate::context::Context;
use crate::cq::{Cq, Source};
use crate::dca::PoolLink;
use crate::domain::Pd;
use crate::heap::{Ref, Use};
use crate::memory::{Buffer, DirectWqeWindow, Record};
use crate::queue::Inbox;
use crate::srq::Attachment;
use crate::sync::{APART, Apart, Mutex, QueueLock, Relaxed, gap, owns};
use control::Control;
use geometry::Geometry;
use receive::{ReceiveLayout, ReceiveQueue};
use send::SendQueue;

/// How far into a cache line a QP starts. The fields of `ibv_qp_ex` that a batch uses then take three
/// lines, and not four.
const LEAD: usize = 32;

/// A QP as it is allocated.
#[repr(C)]
struct Placed {
    _aligned: [Apart<()>; 0],
    _lead: [u8; LEAD],
    qp: Qp,
}

/// Each queue's lock is its poster's to write, and its source its poller's. All four start a cache
/// line, with what every call needs. The QP's own lead keeps the compiler from aligning them, so
/// gaps do, and fields that are only read fill what they can.
#[repr(C)]
#[doc(alias = "hns_roce_qp")]
pub struct Qp {
    verbs: abi::VerbsQp,
    context: Ref<Context>,
    send_cq: Option<Use<Cq>>,
    recv_cq: Option<Use<Cq>>,
    /// Whether the device may fetch a send WQE by its owner bit, before any doorbell.
    by_owner: bool,
    kind: QpType,
    _gap_0: [u8; gap(LEAD + size_of::<(abi::VerbsQp, [usize; 3], bool, QpType)>())],

    sq: QueueLock<SendQueue, Inbox>,
    _gap_1: [u8; gap(size_of::<QueueLock<SendQueue, Inbox>>())],

    sq_source: Source,
    send_record: Record,
    _direct: Option<DirectWqeWindow>,
    _gap_2: [u8; gap(size_of::<(Source, Record, Option<DirectWqeWindow>)>())],

    rq: QueueLock<ReceiveQueue, Inbox>,
    receive_record: Option<Record>,
    granted: QpCap,
    _gap_3: [u8; gap(
        size_of::<(QueueLock<ReceiveQueue, Inbox>, Option<Record>)>() + size_of::<QpCap>(),
    )],

    rq_source: Source,
    receiving: ReceiveLayout,
    geometry: Geometry,
    /// The send queue and the extended SGEs, unless they are the pool's, and then the receive queue.
    buffer: Option<Buffer>,
    /// After the buffer, which may be its allocator's.
    pd: Option<Use<Pd>>,
    /// Always a real lock, and never held while the application has control.
    control: Mutex<Control>,
    /// Present if the send ring comes from the context's DCA pool.
    pool_link: Option<PoolLink>,
    srq: Option<Attachment>,
}

const _: () = {
    assert!(offset_of!(Placed, qp) == LEAD);
    assert!(offset_of!(Placed, qp.sq) % APART == 0);
    assert!(offset_of!(Placed, qp.sq_source) % APART == 0);
    assert!(offset_of!(Placed, qp.rq) % APART == 0);
    assert!(offset_of!(Placed, qp.rq_source) % APART == 0);
};

owns!(Qp, sq: SendQueue, Inbox);
owns!(Qp, rq: ReceiveQueue, Inbox);

impl Qp {
    pub fn number(&self) -> u32 {
        self.verbs.qp_ex.qp_base.qp_num.load(Relaxed)
    }
}

impl fmt::Display for Qp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QP {}", self.number())
    }
}
