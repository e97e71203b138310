//! Queue pairs.
//!
//! The poster's side of each queue is under that queue's lock, and the poller's under the CQ's.
//! Posting never takes a CQ's lock. A change to the error or reset state holds both queues' locks.

mod batch;
mod borrow;
mod compose;
mod create;
mod geometry;
mod post;
mod receive;
mod send;
mod state;

use std::fmt;

pub use post::post_send;
pub use receive::post_recv;

use crate::abi::{self, QpCap, qp_type};
use crate::context::Context;
use crate::cq::CompletionQueue;
use crate::dca::Borrower;
use crate::domain::Domain;
use crate::memory::{Buffer, Mapping, Record, Ref, Ring, Use};
use crate::srq::SharedQueue;
use crate::sync::{AtomicBool, AtomicU32};
use receive::ReceiveQueue;
use send::SendQueue;

/// Which half of a QP's record is whose.
const SEND_RECORD: usize = 0;
const RECEIVE_RECORD: usize = 1;

#[repr(C, align(64))]
pub struct QueuePair {
    verbs: abi::VerbsQp,
    sq: SendQueue,
    rq: ReceiveQueue,
    /// The send queue, the extended SGEs and the receive queue, in that order.
    ring: Ring,
    record: Record,
    /// The state as far as we know it. The application's copy is not trusted.
    state: AtomicU32,
    /// Set while the kernel destroys the QP, after which its handle may name another.
    closing: AtomicBool,
    granted: QpCap,
    context: Ref<Context>,
    send_cq: Option<Use<CompletionQueue>>,
    recv_cq: Option<Use<CompletionQueue>>,
    srq: Option<Use<SharedQueue>>,
    /// Present if the ring is borrowed from the context's pool.
    borrower: Option<Box<Borrower>>,
    direct_window: Option<Mapping>,
    buffer: Option<Buffer>,
    /// After the buffer, which may be its allocator's.
    domain: Option<Use<Domain>>,
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        self.verbs.qp_ex.qp_base.qp_num.get()
    }

    #[inline(always)]
    pub fn is_datagram(&self) -> bool {
        self.sq.kind == qp_type::UD
    }

    #[inline(always)]
    pub fn srq(&self) -> Option<&SharedQueue> {
        self.srq.as_deref()
    }

    #[inline(always)]
    pub fn receives_on(&self, cq: &CompletionQueue) -> bool {
        self.recv_cq.as_ref().is_some_and(|own| own.get().is(cq))
    }
}

impl fmt::Display for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QP {}", self.number())
    }
}
