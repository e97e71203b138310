//! Completion queues: their life, their doorbells, and the removal of a queue's completions.

mod decode;
mod extended;
mod poll;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicU32};

use hns_hw::cqe::Cqe;
use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_kernel_abi::hns::{CQ_RECORD_DB, CreateCq};

use crate::abi::{self, CqInit, Masked, cq_flag, cq_mask, wc_field};
use crate::context::Context;
use crate::domain::Domain;
use crate::errno::{Errno, Result};
use crate::memory::{
    Buffer, CompletionRing, Counted, Directory, Entry, Purpose, Record, Ref, Slot, Use, Users,
    mmio, try_box,
};
use crate::qp::QueuePair;
use crate::srq::SharedQueue;
use crate::sync::{Guarded, Relaxed, SpinLock};

/// The device's smallest CQ.
const MIN_DEPTH: u32 = 64;

#[repr(C, align(64))]
pub struct CompletionQueue {
    verbs: abi::Cq,
    /// Guards `ring`, `current`, and the tails of the queues that complete here.
    lock: SpinLock,
    ring: CompletionRing,
    qps: Directory<QueuePair>,
    record: Record,
    /// The completion that the `ibv_wc_read_*` calls are about.
    current: Guarded<Slot>,
    context: Ref<Context>,
    /// Whether the device reads the consumer index from `record`.
    recorded: bool,
    /// Whether an empty poll has a DCA pool to look after.
    tends_pool: bool,
    /// Whether an XRC SRQ has ever completed here.
    pub serves_xrc: AtomicBool,
    number: u32,
    /// Counts events from 1, for arming.
    sequence: AtomicU32,
    users: Users,
    /// After the ring, which may be its allocator's.
    _domain: Option<Use<Domain>>,
}

impl CompletionQueue {
    pub fn create(context: Ref<Context>, attr: &CqInit) -> Result<Box<Self>> {
        let (log, mask) = (&context.log, attr.comp_mask);
        log.within("the CQ's cqe", attr.cqe, 1, context.limits.cq_depth)?;
        log.supported("the CQ's comp_mask", mask, cq_mask::FLAGS | cq_mask::PD)?;
        log.supported(
            "the CQ's wc_flags",
            attr.wc_flags,
            wc_field::STANDARD_FLAGS | wc_field::EX_WITH_CVLAN,
        )?;
        let flags = attr.flags.under(mask, cq_mask::FLAGS).unwrap_or(0);
        log.supported(
            "the CQ's flags",
            flags,
            cq_flag::SINGLE_THREADED | cq_flag::IGNORE_OVERRUN,
        )?;
        let domain = attr.parent_domain.under(mask, cq_mask::PD);
        let domain = domain
            .map(|domain| {
                log.required(
                    "the CQ's parent domain",
                    domain.filter(|domain| domain.is_parent()),
                )
            })
            .transpose()?;

        let depth = attr.cqe.next_power_of_two().max(MIN_DEPTH);
        let entry_bytes = context.limits.cqe_bytes;
        let buffer = Buffer::ring(
            context.library,
            depth as usize * entry_bytes,
            domain,
            Purpose::Cq,
        )?;
        let shared = flags & cq_flag::SINGLE_THREADED == 0
            && domain.is_none_or(|domain| domain.needs_locks());
        let mut cq = try_box(Self {
            verbs: abi::Cq::default(),
            lock: SpinLock::new(shared),
            ring: CompletionRing::new(buffer, depth, entry_bytes),
            qps: context.qps,
            record: context.records.take(context.library)?,
            current: Guarded::new(Slot::void()),
            context,
            recorded: false,
            tends_pool: context.pool.is_some(),
            serves_xrc: AtomicBool::new(false),
            number: 0,
            sequence: AtomicU32::new(1),
            users: Users::default(),
            _domain: domain.map(Use::new),
        })?;

        let asked = CqInit {
            cqe: depth,
            comp_mask: mask & cq_mask::FLAGS,
            flags: Masked::new(flags),
            parent_domain: Masked::new(None),
            ..*attr
        };
        let request = CreateCq {
            buf_addr: cq.ring.address(),
            db_addr: cq.record.address::<0>(),
            cqe_size: entry_bytes as u32,
            reserved: 0,
        };
        let reply = log.kernel(
            "create_cq",
            context
                .library
                .create_cq(&context, &cq.verbs, &asked, request),
        )?;
        (cq.number, cq.recorded) = (reply.cqn as u32, reply.cap_flags & CQ_RECORD_DB != 0);
        // The kernel answers one less, which it uses as a mask. Every entry can be used.
        cq.verbs.cqe.set(depth as i32);
        cq.offer_extended_polling();
        Ok(cq)
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn verbs(&self) -> &abi::Cq {
        &self.verbs
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn consumed(&self) -> u32 {
        self.ring.consumed()
    }

    pub fn modify(&self, attr: *mut c_void) -> Result<()> {
        self.context.log.kernel(
            "modify_cq",
            self.context.library.modify_cq(&self.verbs, attr),
        )
    }

    pub fn destroy(&self) -> Result<()> {
        self.context.unused("CQ", &self.users)?;
        self.context
            .log
            .kernel("destroy_cq", self.context.library.destroy_cq(&self.verbs))
    }

    /// Asks for an event at the next completion, or the next solicited one.
    pub fn arm(&self, solicited_only: bool) {
        // The device compares indices over two laps.
        let index = self.ring.consumed() & (2 * self.ring.depth() - 1);
        let doorbell = Doorbell::new(DoorbellKind::CQ_ARM, self.number)
            .consumer(index, self.sequence.load(Relaxed));
        self.context
            .doorbell
            .ring(doorbell.with(Doorbell::CQ_NOTIFY, solicited_only.into()));
    }

    pub fn count_event(&self) {
        self.sequence.fetch_add(1, Relaxed);
    }

    /// Hands the consumed entries back to the device.
    #[inline(always)]
    fn publish(&self) {
        // The entries must have been read before the device may overwrite them.
        mmio::from_device();
        if self.recorded {
            self.record
                .set::<0>(self.ring.consumed() & Doorbell::CQ_CI.max() as u32);
        } else {
            self.ring_consumer_doorbell();
        }
    }

    #[inline(always)]
    fn ring_consumer_doorbell(&self) {
        self.context
            .doorbell
            .ring(Doorbell::new(DoorbellKind::CQ, self.number).consumer(self.ring.consumed(), 1));
    }

    /// Removes the completions that `unwanted` picks, then calls `last`, all under the lock.
    fn remove(&self, unwanted: impl FnMut(Entry) -> bool, last: impl FnOnce()) {
        let _held = self.lock.hold();
        if self.ring.remove(unwanted) {
            // The moved entries must be in memory before the device comes round to them again.
            mmio::to_device();
            self.publish();
        }
        last();
    }

    /// Removes a QP's completions. Receives give their slots back to its SRQ.
    pub fn forget_qp(&self, qp: &QueuePair) {
        let unwanted = |entry: Entry| match self.source(entry) {
            Ok(Source::Send(owner) | Source::Receive(owner)) => Ref::new(owner).is(qp),
            Ok(Source::Shared(srq, Some(owner))) if Ref::new(owner).is(qp) => {
                srq.complete(entry.get(Cqe::WQE_IDX));
                true
            }
            _ => false,
        };
        self.remove(unwanted, || ());
    }

    /// Removes what a destroyed XRC target left under a number that a new QP is about to take.
    pub fn forget_number(&self, number: u32) {
        let unwanted = |entry: Entry| {
            let stale = entry.get(Cqe::LCL_QPN) == number;
            if let (true, Ok(Source::Shared(srq, _))) = (stale, self.source(entry)) {
                srq.complete(entry.get(Cqe::WQE_IDX));
            }
            stale
        };
        if self.serves_xrc.load(Relaxed) {
            self.remove(unwanted, || ());
        }
    }

    /// Removes an XRC SRQ's completions, and the SRQ from the context's directory.
    pub fn forget_xrc_srq(&self, srq: &SharedQueue) {
        let unwanted = |entry| matches!(self.source(entry), Ok(Source::Shared(owner, _)) if Ref::new(owner).is(srq));
        self.remove(unwanted, || self.context.xrc_srqs.remove(srq.number));
    }

    /// Finds the queue that a completion belongs to.
    #[inline(always)]
    fn source(&self, entry: Entry) -> Result<Source<'_>> {
        let qp = self.qps.find(entry.get(Cqe::LCL_QPN));
        if entry.get(Cqe::S_R) == 0 {
            return qp.map(Source::Send).ok_or(Errno::EIO);
        }
        match qp.filter(|qp| qp.receives_on(self)) {
            Some(qp) => Ok(qp
                .srq()
                .map_or(Source::Receive(qp), |srq| Source::Shared(srq, Some(qp)))),
            // An XRC target may belong to another process, so only the SRQ's number tells.
            None => self
                .context
                .xrc_srqs
                .find(entry.get(Cqe::XRC_SRQN))
                .filter(|srq| srq.completes_on(self))
                .map(|srq| Source::Shared(srq, None))
                .ok_or(Errno::EIO),
        }
    }
}

/// The queue that a completion frees a slot of.
enum Source<'a> {
    Send(&'a QueuePair),
    Receive(&'a QueuePair),
    Shared(&'a SharedQueue, Option<&'a QueuePair>),
}

impl Counted for CompletionQueue {
    fn users(&self) -> &Users {
        &self.users
    }
}
