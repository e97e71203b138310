//! Queue pairs.
//!
//! A QP has three owners of state, each behind its own lock: the send queue, the receive queue, and
//! the [`Control`], which knows the QP's state and sends its commands. Whoever changes the control
//! leaves news for the queues, and each queue's user then catches up with it. So nobody but a
//! queue's user ever waits for the queue, and an open batch holds up only the next sender.

mod batch;
mod borrow;
mod compose;
mod control;
mod create;
mod geometry;
mod post;
mod receive;
mod send;

use std::fmt;

pub use post::post_send;
pub use receive::post_recv;

use crate::abi::{self, QpCap, QpType};
use crate::context::Context;
use crate::cq::{Cq, Source};
use crate::domain::Pd;
use crate::heap::{Ref, Use};
use crate::memory::{Buffer, DirectWqeWindow, Record};
use crate::queue::Inbox;
use crate::srq::Srq;
use crate::sync::{Mutex, QueueLock, Relaxed, owns};
use borrow::Borrowing;
use control::Control;
use geometry::Geometry;
use receive::{ReceiveLayout, ReceiveQueue};
use send::SendQueue;

/// Which of the record's heads is whose.
const SEND_RECORD: usize = 0;
const RECEIVE_RECORD: usize = 1;

#[repr(C, align(64))]
#[doc(alias = "hns_roce_qp")]
pub struct Qp {
    verbs: abi::VerbsQp,
    kind: QpType,
    /// Whether the device may fetch a send WQE by its owner bit, before any doorbell.
    by_owner: bool,
    record: Record,
    context: Ref<Context>,
    send_cq: Option<Use<Cq>>,
    recv_cq: Option<Use<Cq>>,
    _srq: Option<Use<Srq>>,
    _direct: Option<DirectWqeWindow>,
    sq: WorkQueue<SendQueue>,
    rq: WorkQueue<ReceiveQueue>,
    receiving: ReceiveLayout,
    /// Always a real lock, and never held while the application has control.
    control: Mutex<Control>,
    geometry: Geometry,
    granted: QpCap,
    /// Present if the send ring is borrowed from the context's pool.
    borrowing: Option<Borrowing>,
    /// The send queue and the extended SGEs, unless they are borrowed, and then the receive queue.
    buffer: Option<Buffer>,
    /// After the buffer, which may be its allocator's.
    pd: Option<Use<Pd>>,
}

/// One of a QP's two queues: what anyone, its poster and its poller have of it.
#[repr(C, align(64))]
struct WorkQueue<T> {
    inbox: Inbox,
    lock: QueueLock<T>,
    source: Source,
}

owns!(Qp, sq.lock: SendQueue);
owns!(Qp, rq.lock: ReceiveQueue);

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
