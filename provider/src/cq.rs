//! Completion queues: creation, doorbells, and the work queues that complete on them.
//!
//! A poll session holds the CQ's lock for as long as the application likes. So, polling aside, only
//! resetting or destroying one of the CQ's QPs waits for that lock, as in the C provider.

mod decode;
mod extended;
mod flush;
mod poll;
mod qp_table;
mod ring;
mod work_queue;
mod xrc;

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;

use hns_hw::cqe::Cqe;
use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_kernel_abi::hns::{CQ_RECORD_DB, CreateCq};

use crate::abi::{self, CqFlags, CqInit, CqMask, MaybeSet};
use crate::context::Context;
use crate::device_state::ResetWatch;
use crate::domain::{Pd, allocate_ring};
use crate::errno::{Errno, Result};
use crate::heap::{Counted, Handle, Object, Ref, Use, Users, try_box};
use crate::memory::{Purpose, Record, mmio};
use crate::probes::is_traced;
use crate::rarely;
use crate::registry::Listing;
use crate::sync::{AtomicBool, CacheAligned, Guard, QueueLock, Relaxed, Sharing, owns};
use flush::polls_per_check;
use qp_table::{QpTable, View};
use ring::{Consumer, CqRing, Entry};
pub use work_queue::{Side, WorkQueue, WorkQueueOwner};
use xrc::XrcSrqs;

/// The device's smallest CQ.
const MIN_DEPTH: u32 = 64;

#[repr(C)]
#[doc(alias = "hns_roce_cq")]
pub struct Cq {
    _aligned: [CacheAligned<()>; 0],
    verbs: abi::IbvCqEx,
    /// Also guards the tails of the queues that complete here, and their removal from `qp_tables`.
    /// Its flag is set once a poll has met another on the empty CQ, and cleared by the next completion.
    lock: QueueLock<Polling, AtomicBool>,
    /// Whether the device reads the consumer index from `record`.
    record_db: bool,
    reset: ResetWatch,
    record: Record,
    ring: CqRing,
    context: Ref<Context>,
    /// The QPs' queues, by [`Side`].
    qp_tables: [QpTable; 2],
    xrc_srqs: XrcSrqs,
    number: u32,
    /// The number of the next completion event, counted from 1. The doorbell that arms the CQ carries it.
    sequence: AtomicU32,
    users: Users,
    pub listing: Listing<hns_kernel_abi::registry::Cq>,
    /// Declared after `ring`, and so dropped after it: the ring may be from this domain's allocator.
    _pd: Option<Use<Pd>>,
}

/// The poller's state.
#[repr(C)]
struct Polling {
    consumer: Consumer,
    /// The only views of [`Cq::qp_tables`], in the same order.
    qp_tables: [View; 2],
    /// How many more empty polls until `run_idle_checks`.
    polls_until_check: u8,
    /// The bucket or XRC SRQ at which a flush in software resumes.
    flush_place: usize,
}

owns!(Cq, lock: Polling, AtomicBool);
type Poller<'a> = Guard<'a, Cq, Polling>;

impl Cq {
    /// # Safety
    ///
    /// `attr` is as ibv_create_cq_ex(3) asks. A CQ in a thread domain is used by one thread at a time.
    pub unsafe fn create(context: Ref<Context>, attr: &CqInit) -> Result<Handle<Self>> {
        let (log, mask) = (&context.log, attr.comp_mask);
        log.within("the CQ's cqe", attr.cqe, 1, context.limits.cq_depth)?;
        log.known("the CQ's comp_mask", mask)?;
        log.known("the CQ's wc_flags", attr.wc_flags)?;
        // SAFETY: `mask` is `attr`'s own, and each member is read under its bit. By the manual, a parent
        // domain is a live one of this context, and so a `Pd`.
        let (flags, pd) = unsafe {
            let pd = attr.parent_domain.read_if(mask, CqMask::PD);
            (
                attr.flags.read_if(mask, CqMask::FLAGS),
                pd.map(|pd| Ref::<Pd>::from_c(pd)),
            )
        };
        let flags = flags.unwrap_or(CqFlags::empty());
        log.known("the CQ's flags", flags)?;
        let pd = pd
            .map(|pd| log.required("the CQ's parent domain", pd.filter(|pd| pd.is_parent())))
            .transpose()?;
        // Only a thread domain skips the lock. C libhns ignores `SINGLE_THREADED`, so a program that sets it
        // may still reset or destroy a QP on a second thread, which changes what the poller reads.
        let sharing = pd.map_or(Sharing::ANY_THREAD, |pd| pd.sharing);

        let depth = (attr.cqe.max(context.cq_reserve).max(MIN_DEPTH)).next_power_of_two();
        if context.cq_reserve > attr.cqe {
            log.note(format_args!("HNS_CQ_RESERVE gives a CQ {depth} entries"));
        }
        let mut cq = Self::allocate(context, pd, sharing, depth)?;
        let asked = CqInit {
            cqe: depth,
            comp_mask: mask & CqMask::FLAGS,
            flags: MaybeSet::new(flags),
            parent_domain: MaybeSet::new(std::ptr::null_mut()),
            ..*attr
        };
        let request = CreateCq {
            buf_addr: cq.ring.address(),
            db_addr: cq.record.consumed_address(),
            cqe_size: context.limits.cqe_bytes as u32,
            reserved: 0,
        };
        // SAFETY: the context is open, and `cq` is new and boxed, so it stays in place and keeps the ring and
        // the record that `request` names. The pointers in `asked` are the application's own, or null.
        let answer = unsafe {
            context
                .library
                .create_cq(&context.verbs, &cq.verbs, &asked, request)
        };
        let reply = log.kernel("create_cq", answer)?;
        (cq.number, cq.record_db) = (reply.cqn as u32, reply.cap_flags & CQ_RECORD_DB != 0);
        // The kernel reports one less than the depth, since it uses that as a mask. Every entry can be used.
        cq.verbs.cqe.store(depth as i32, Relaxed);
        extended::install_ops(&mut cq.verbs);
        cq.listing.context.set(context.listing.serial());
        cq.listing.number.set(cq.number);
        cq.ring.describe(&cq.listing);
        cq.listing.publish();
        // SAFETY: `create_cq` has succeeded, so libibverbs has filled in `cq.verbs`.
        Ok(unsafe { Handle::new(cq) })
    }

    fn allocate(
        context: Ref<Context>,
        pd: Option<Ref<Pd>>,
        sharing: Sharing,
        depth: u32,
    ) -> Result<Box<Self>> {
        let entry_bytes = context.limits.cqe_bytes;
        let buffer = allocate_ring(context, pd, depth as usize * entry_bytes, Purpose::Cq)?;
        let (ring, consumer) = CqRing::new(buffer, depth, entry_bytes);
        let ((sends, send_view), (receives, receive_view)) = (QpTable::new()?, QpTable::new()?);
        let polling = Polling {
            consumer,
            qp_tables: [send_view, receive_view],
            polls_until_check: polls_per_check(&context),
            flush_place: 0,
        };
        try_box(Self {
            _aligned: [],
            verbs: abi::IbvCqEx::default(),
            lock: QueueLock::new(sharing, 0, polling),
            record_db: false,
            reset: context.reset,
            record: Context::record(context)?,
            ring,
            context,
            qp_tables: [sends, receives],
            xrc_srqs: XrcSrqs::default(),
            number: 0,
            sequence: AtomicU32::new(1),
            users: Users::default(),
            listing: Listing::new()?,
            _pd: pd.map(Use::new),
        })
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn consumed(&self) -> u32 {
        self.ring.consumed()
    }

    /// # Safety
    ///
    /// `attr` is as ibv_modify_cq(3) asks.
    pub unsafe fn modify(&self, attr: *mut c_void) -> Result<()> {
        let Context { library, log, .. } = &*self.context;
        // SAFETY: the CQ has not been destroyed, and the caller passes `attr` as ibv_modify_cq(3) asks.
        log.kernel("modify_cq", unsafe { library.modify_cq(&self.verbs, attr) })
    }

    /// Succeeds if the ring has room for `entries` already, since the device has no command to replace it.
    pub fn resize(&self, entries: u32) -> Result<()> {
        let (Context { limits, log, .. }, depth) = (&*self.context, self.ring.depth());
        log.within("the CQ's cqe", entries, 1, limits.cq_depth)?;
        if entries > depth {
            return Err(log.refuse(
                Errno::EOPNOTSUPP,
                format_args!("a CQ of {depth} entries cannot grow: set HNS_CQ_RESERVE={entries}"),
            ));
        }
        match self.ring.holds_more_than(entries) {
            true => Err(log.refuse(
                Errno::EINVAL,
                format_args!("the CQ holds more than {entries} completions"),
            )),
            false => Ok(()),
        }
    }

    /// Asks for an event at the next completion, or the next solicited one.
    pub fn arm(&self, solicited_only: bool) {
        // The device compares indices over two laps.
        let index = self.ring.consumed() & (2 * self.ring.depth() - 1);
        let doorbell = Doorbell::new(DoorbellKind::CQ_ARM, self.number)
            .consumer(index, self.sequence.load(Relaxed));
        self.listing.is_armed.set(1);
        self.context
            .ring(doorbell.with(Doorbell::CQ_NOTIFY, solicited_only.into()));
        self.context.reclaim_rings();
    }

    pub fn count_event(&self) {
        self.listing.is_armed.set(0);
        self.sequence.fetch_add(1, Relaxed);
    }

    /// Whether completions that name QP `number` can only be `wq`'s. They could also be those of an older
    /// QP with that number, which is still being destroyed, or those that an XRC target has left behind.
    pub fn can_add_wq(&self, wq: &WorkQueue, number: u32) -> bool {
        let side = wq.side;
        let left_by_xrc =
            || !self.xrc_srqs.is_empty() && self.ring.any_pending(Cqe::LCL_QPN, number);
        !(self.qp_tables[side as usize].has(number) || side == Side::Receive && left_by_xrc())
    }

    /// Lets the poller find a queue, whose number has passed [`Self::can_add_wq`].
    ///
    /// # Safety
    ///
    /// No other thread knows `wq` yet. It is in no CQ, and stays in place until [`Self::remove_wq`].
    pub unsafe fn add_wq(&self, wq: &WorkQueue, number: u32, owner: Ref<dyn WorkQueueOwner>) {
        // SAFETY: no other thread knows `wq` before `insert`. It is in no table, and stays until removed.
        unsafe {
            wq.init(number, owner);
            self.qp_tables[wq.side as usize].insert(wq);
        }
    }

    /// Removes a queue's completions. Receives give their slots back to its SRQ. If the caller knows the `head`
    /// that the queue has published, an idle queue needs no search.
    pub fn clean(&self, wq: &WorkQueue, head: Option<u16>) {
        Poller::lock(self).clean(wq, head);
    }

    /// [Cleans](Self::clean) a queue, and then removes it. Does nothing for a queue that was never added.
    pub fn remove_wq(&self, wq: &WorkQueue, head: u16) {
        if wq.is_added() {
            let (mut poller, side) = (Poller::lock(self), wq.side as usize);
            poller.clean(wq, Some(head));
            // SAFETY: the view at `side` is this table's. The guard is new, so it has found no queue yet.
            unsafe { self.qp_tables[side].remove(&mut poller.qp_tables[side], wq) };
        }
    }

    /// Tries the lock, unless pollers are to look at the ring first, or are traced.
    #[inline(always)]
    fn try_lock_to_poll(&self) -> Option<Poller<'_>> {
        if self.lock.shared.load(Relaxed) || is_traced!(poll_cq) {
            rarely();
            return None;
        }
        Poller::try_lock(self)
    }

    /// Waits for the lock, unless there is nothing to poll. Threads that spin on one empty CQ then write
    /// nothing, and so do not take each other's cache lines. The first completion ends that.
    #[inline(always)]
    fn lock_unless_empty(&self) -> Option<Poller<'_>> {
        let was_empty = self.lock.shared.load(Relaxed);
        let is_contended = was_empty || self.lock.is_held_unbiased();
        let is_empty = is_contended && !self.reset.is_stopped() && self.ring.is_empty();
        if is_empty != was_empty {
            self.lock.shared.store(is_empty, Relaxed);
        }
        if is_empty && (self.reset.gives_warning() || !self.context.device_state.is_gone()) {
            self.context.reclaim_rings();
            return None;
        }
        Some(Poller::lock(self))
    }
}

impl Poller<'_> {
    /// Hands the consumed entries back to the device.
    #[inline(always)]
    fn publish(&self, consumed: u32) {
        // The CPU reads the entries and then stores the index; the device reads the index and then overwrites
        // them. If the store passed the reads, the CPU could read parts of a later completion.
        mmio::from_device();
        self.store_index(consumed);
    }

    /// [`Self::publish`], after a barrier of the caller's.
    #[inline(always)]
    fn store_index(&self, consumed: u32) {
        let cq = self.owner();
        if cq.record_db {
            cq.record
                .set_consumed(consumed & Doorbell::CQ_CI.max() as u32);
        } else {
            rarely();
            let doorbell = Doorbell::new(DoorbellKind::CQ, cq.number);
            cq.context.ring(doorbell.consumer(consumed, 1));
        }
    }

    fn clean(&mut self, wq: &WorkQueue, head: Option<u16>) {
        // A queue with no outstanding request has no completion. An SRQ's requests may complete on any QP.
        if wq.srq.is_none() && head == Some(wq.outstanding.oldest() as u16) {
            return;
        }
        let unwanted = |entry: Entry<'_>| {
            let own = entry.side() == wq.side && entry.get(Cqe::LCL_QPN) == wq.number();
            if let (true, Some(srq)) = (own, wq.srq) {
                srq.complete(entry.get(Cqe::WQE_IDX));
            }
            own
        };
        if self.remove(unwanted) {
            // The CPU has moved entries and now stores the index; the device reads the index and then writes
            // new completions. A store of ours that arrived after the index could overwrite one of those.
            mmio::to_device();
            self.publish(self.owner().ring.consumed());
        }
    }
}

impl Object for Cq {
    unsafe fn destroy(&self) -> Result<()> {
        let Context { library, log, .. } = &*self.context;
        self.users.none(log, "CQ")?;
        // SAFETY: a `Handle`'s CQ has been created, and is not destroyed twice.
        log.kernel("destroy_cq", unsafe { library.destroy_cq(&self.verbs) })?;
        self.listing.withdraw();
        Ok(())
    }
}

impl Counted for Cq {
    fn users(&self) -> &Users {
        &self.users
    }
}
