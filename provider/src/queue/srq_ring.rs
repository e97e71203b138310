//! The queue within an SRQ.
//!
//! The device takes slot numbers from an index ring. That ring is also the list of free slots: a
//! poller writes a slot that it frees where the poster will next come by, so posting only has to
//! read the number that is already in place.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, AtomicU64 as Id};

use hns_hw::cqe::CqeStatus;
use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_kernel_abi::hns::{CreateSrq, CreateSrqResp, SRQ_RECORD_DB};

use super::recv_wqe::{self, Bad, EntryFormat};
use super::{Entries, InlineReceive, MAX_DEPTH, Segment};
use crate::abi::RecvWr;
use crate::device_state::ResetWatch;
use crate::errno::{Errno, Result};
use crate::heap::{Ref, try_slice};
use crate::keys::Keys;
use crate::log::Log;
use crate::memory::mmio::{self, Register};
use crate::memory::{Buffer, Record};
use crate::probes::{is_traced, probe};
use crate::registry::{self, Listing, address_of};
use crate::sync::{
    Acquire, AtomicU64, CacheAligned, Guard, QueueLock, Relaxed, Release, Sharing, owns,
    thread_fence,
};

/// What an SRQ takes from its context and its domain.
pub struct SrqSetup {
    pub sharing: Sharing,
    pub record: Record,
    pub doorbell: Register,
    pub reset: ResetWatch,
    pub log: Ref<Log>,
    pub keys: Ref<Keys>,
    pub pd: u32,
    pub listing: Listing<hns_kernel_abi::registry::Srq>,
}

/// How many requests have been published.
pub struct Posted(u64);

struct Freed {
    /// How many slots have been freed, counting those that were free at the start.
    count: u64,
    /// Whether software has taken over from a device that is gone.
    is_flushing: bool,
    inline_recv: InlineReceive,
}

#[repr(C)]
#[doc(alias = "hns_roce_idx_que")]
pub struct SrqRing {
    posting: CacheAligned<QueueLock<Posted>>,
    mask: u32,
    number: u32,
    ids: Box<[Id]>,
    format: EntryFormat,
    /// Whether the device reads the head from the record.
    record_db: bool,
    entries: Entries,
    index_ring: Buffer,
    setup: SrqSetup,
    entry_ring: Buffer,
    pollers: CacheAligned<Pollers>,
}

/// The state that pollers write. Pollers of different CQs may free slots at the same time.
struct Pollers {
    /// Not single-threaded even under a thread domain: once the device is gone, any poller of a CQ that one of the
    /// SRQ's QPs receives on comes to flush, although the application sends that QP nothing.
    freeing: QueueLock<Freed>,
    /// A copy of [`Freed::count`] for the poster, who lacks the lock: the head at which no slot is free.
    full_at: AtomicU64,
}

owns!(SrqRing, posting.0: Posted);

impl SrqRing {
    /// `depth` is a power of two. `allocate` returns a buffer of at least the bytes that it is asked for.
    pub fn new(
        depth: u32,
        format: EntryFormat,
        setup: SrqSetup,
        allocate: impl Fn(usize) -> Result<Buffer>,
    ) -> Result<Self> {
        let ring = |bytes| {
            let buffer = allocate(bytes)?;
            assert!(buffer.pages().length() >= bytes);
            Ok::<_, Errno>(buffer)
        };
        let entry_ring = ring((depth as usize) << format.shift)?;
        let entries = Entries::new(entry_ring.pages().start(), depth, format.shift);
        let ring = Self {
            posting: CacheAligned(QueueLock::new(setup.sharing, depth, Posted(0))),
            pollers: CacheAligned(Pollers {
                freeing: QueueLock::new(
                    Sharing::ANY_THREAD,
                    0,
                    Freed {
                        count: depth.into(),
                        is_flushing: false,
                        inline_recv: InlineReceive::new(entries, setup.keys, setup.pd),
                    },
                ),
                full_at: AtomicU64::new(depth.into()),
            }),
            number: 0,
            format,
            record_db: false,
            entries,
            mask: depth - 1,
            index_ring: ring(depth as usize * size_of::<u32>())?,
            ids: try_slice(depth as usize, Id::default)?,
            setup,
            entry_ring,
        };
        (0..depth).for_each(|slot| ring.index(slot.into()).store(slot, Relaxed));
        Ok(ring)
    }

    /// What the kernel needs to create the SRQ.
    pub fn request(&self) -> CreateSrq {
        CreateSrq {
            buf_addr: self.entry_ring.address(),
            que_addr: self.index_ring.address(),
            db_addr: self.setup.record.head_address(),
            req_cap_flags: SRQ_RECORD_DB,
            reserved: 0,
        }
    }

    pub fn apply_reply(&mut self, reply: &CreateSrqResp) {
        (self.number, self.record_db) = (reply.srqn, reply.cap_flags & SRQ_RECORD_DB != 0);
    }

    pub fn listing(&self) -> &Listing<hns_kernel_abi::registry::Srq> {
        &self.setup.listing
    }

    /// Publishes an SRQ that the kernel has created, in the context whose listing has this `serial`.
    pub fn list(&self, serial: u32) {
        let listing = self.listing();
        let bytes = self.entry_ring.pages().length() + self.index_ring.pages().length();
        listing.context.set(serial);
        listing.number.set(self.number);
        listing.receives.head.set(self.setup.record.head_address());
        listing
            .receives
            .tail
            .set(address_of(&self.pollers.0.full_at));
        listing.receives.depth.set(self.depth());
        listing.receives.ring_bytes.set(bytes as u32);
        listing.publish();
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn depth(&self) -> u32 {
        self.mask + 1
    }

    pub fn max_sge(&self) -> u32 {
        self.format.sges
    }

    #[inline(always)]
    fn index(&self, position: u64) -> &AtomicU32 {
        let ring = self.index_ring.pages().start().cast::<AtomicU32>();
        // SAFETY: the position is masked, and `new` has checked that the buffer holds `mask + 1` numbers.
        unsafe { &*ring.add((position as u32 & self.mask) as usize) }
    }

    #[inline(always)]
    fn id(&self, slot: u32) -> &Id {
        // SAFETY: the slot is masked, and `new` has allocated `mask + 1` ids.
        unsafe { self.ids.get_unchecked((slot & self.mask) as usize) }
    }

    /// Frees the slot that a completion names, and returns its `wr_id`. Gives `None` once software is
    /// flushing the SRQ, since [`Self::flush_oldest`] then completes every request.
    #[inline(always)]
    pub fn complete(&self, slot: u32) -> Option<u64> {
        let mut freed = Guard::lock(&self.pollers.0.freeing);
        (!freed.is_flushing).then(|| self.free(&mut freed, slot))
    }

    /// [`Self::complete`], which first copies any `payload` to the receive's first buffer. It gives `None`, with
    /// the slot still in use, if it would have to wait or the payload needs [`Self::scatter`].
    ///
    /// # Safety
    ///
    /// The device has completed `slot`, and it has not been freed since.
    #[inline(always)]
    pub unsafe fn try_complete(&self, slot: u32, payload: Option<&[u8]>) -> Option<u64> {
        let mut freed =
            Guard::try_lock(&self.pollers.0.freeing).filter(|freed| !freed.is_flushing)?;
        if let Some(payload) = payload {
            // SAFETY: `freed` is the lock under which slots are freed, and the caller has yet to free this one.
            unsafe { freed.inline_recv.deliver(slot, payload) }?;
        }
        Some(self.free(&mut freed, slot))
    }

    #[inline(always)]
    fn free(&self, freed: &mut Freed, slot: u32) -> u64 {
        let id = self.id(slot).load(Relaxed);
        // The device has read the number that this overwrites: it has read as many as it has completed.
        self.index(freed.count).store(slot & self.mask, Relaxed);
        freed.count += 1;
        self.pollers.0.full_at.store(freed.count, Release);
        id
    }

    /// Whether any request is outstanding. It takes no lock.
    pub fn is_busy(&self) -> bool {
        let oldest = self.pollers.0.full_at.load(Relaxed) - u64::from(self.depth());
        self.setup.record.head().get() != oldest as u16
    }

    /// Completes the oldest outstanding request, in place of a device that is gone. Returns its id.
    /// The first flush happens only if `may_begin` confirms that no CQ still holds a completion of the SRQ's.
    pub fn flush_oldest(&self, may_begin: impl FnOnce() -> bool) -> Option<u64> {
        let mut freed = Guard::lock(&self.pollers.0.freeing);
        let oldest = freed.count - u64::from(self.depth());
        let waiting = self.setup.record.head().get().wrapping_sub(oldest as u16);
        (waiting != 0 && (freed.is_flushing || may_begin())).then_some(())?;
        // The poster stores the ids and then the head; this thread has loaded the head and now loads an id.
        // Without the fence it could get the id of the slot's previous request.
        thread_fence(Acquire);
        if !std::mem::replace(&mut freed.is_flushing, true) {
            self.restore_outstanding(oldest, oldest + u64::from(waiting));
        }
        let slot = self.index(oldest).load(Relaxed);
        Some(self.free(&mut freed, slot))
    }

    /// Makes the index ring list the outstanding slots, from position `oldest` up to `head`. It already does,
    /// unless the device has left a message unfinished and completed a later one. The range then lists the
    /// completed slot, and lacks the unfinished one.
    fn restore_outstanding(&self, oldest: u64, head: u64) {
        let mut listed = [0u8; MAX_DEPTH as usize / 8];
        let mut is_new = |slot: u32| {
            let (byte, bit) = (
                &mut listed[(slot & self.mask) as usize / 8],
                1 << (slot % 8),
            );
            std::mem::replace(byte, *byte | bit) & bit == 0
        };
        // Go backwards, starting with the free slots, so that a slot listed twice keeps its later position.
        const STALE: u32 = u32::MAX;
        for position in (oldest..oldest + u64::from(self.depth())).rev() {
            if !is_new(self.index(position).load(Relaxed)) && position < head {
                self.index(position).store(STALE, Relaxed);
            }
        }
        let places = (oldest..head).map(|position| self.index(position));
        let stale = places.filter(|place| place.load(Relaxed) == STALE);
        for (place, slot) in stale.zip((0..self.depth()).filter(|&slot| is_new(slot))) {
            place.store(slot, Relaxed);
        }
    }

    /// Delivers a payload that arrived inline.
    ///
    /// # Safety
    ///
    /// The device has completed `slot`, and it has not been freed since.
    pub unsafe fn scatter(&self, slot: u32, payload: &[u8]) -> CqeStatus {
        // SAFETY: the entries last as long as the SRQ, and no poster reuses `slot` until the caller frees it.
        let entry = unsafe { self.entries.get(slot) };
        self.format
            .scatter(entry, &self.setup.keys, self.setup.pd, payload)
    }

    /// `ibv_post_srq_recv`.
    #[inline(always)]
    pub fn post(&self, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
        let untraced = list.filter(|_| !is_traced!(post_recv));
        let Some((request, mut poster)) =
            untraced.and_then(|request| Some((request, Guard::try_lock(self)?)))
        else {
            return self.post_contended(list, bad);
        };
        let head = poster.0;
        match request.only_buffer().filter(|_| request.next().is_none()) {
            Some(sge) if head < self.pollers.0.full_at.load(Acquire) => {
                // SAFETY: `head` is below `full_at`, as has just been tested.
                let entry = unsafe { poster.claim(head, request) };
                self.format.write_one(entry, sge);
                poster.publish(head + 1);
                0
            }
            _ => poster.post_list::<false>(list, bad),
        }
    }

    #[cold]
    #[inline(never)]
    extern "C" fn post_contended(&self, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
        Guard::lock(self).post_list::<true>(list, bad)
    }

    #[cold]
    fn refuse(&self, request: &RecvWr, bad: Bad<'_>) -> c_int {
        let (log, name) = (&self.setup.log, self.number);
        let refuse = |errno, why: std::fmt::Arguments<'_>| {
            recv_wqe::refuse(log, format_args!("SRQ {name}"), request, bad, errno, why)
        };
        let (asked, most, depth) = (request.num_sge(), self.format.sges, self.ids.len());
        match request.sges(most) {
            Some(_) => refuse(
                Errno::ENOMEM,
                format_args!("the queue is full, at max_wr {depth}"),
            ),
            None => refuse(
                Errno::EINVAL,
                format_args!("num_sge is {asked}, outside 0 to {most}"),
            ),
        }
    }
}

impl<'a> Guard<'a, SrqRing, Posted> {
    /// Gives request number `head` its slot, and returns the slot's entry.
    ///
    /// # Safety
    ///
    /// `head` is below `full_at`, and has not been published.
    #[inline(always)]
    unsafe fn claim(&self, head: u64, request: &RecvWr) -> &'a [Segment] {
        let ring = self.owner();
        let slot = ring.index(head).load(Relaxed);
        ring.id(slot).store(request.wr_id, Relaxed);
        // SAFETY: the posting lock is held, and below `full_at` the index ring lists only free slots.
        unsafe { ring.entries.get(slot) }
    }

    /// Posts any list, and reports a bad request.
    #[inline(never)]
    extern "C" fn post_list<const MAY_BE_TRACED: bool>(
        mut self,
        mut list: Option<&RecvWr>,
        bad: Bad<'_>,
    ) -> c_int {
        let (ring, mut head) = (self.owner(), self.0);
        let full_at = ring.pollers.0.full_at.load(Acquire);
        while let Some(request) = list {
            let Some(sges) = request.sges(ring.format.sges).filter(|_| head < full_at) else {
                break;
            };
            // SAFETY: `head` is below `full_at`, as has just been tested.
            let entry = unsafe { self.claim(head, request) };
            match sges {
                [sge] if sge.length != 0 => ring.format.write_one(entry, sge),
                _ => ring.format.write([entry], sges),
            }
            if MAY_BE_TRACED {
                let (log, sges) = (ring.setup.log, sges.len() as u32);
                probe!(post_recv, log, request.wr_id, sges, ring.number, true);
            }
            (head, list) = (head + 1, request.next());
        }
        if head != self.0 {
            self.publish(head);
        }
        let Some(request) = list else {
            return 0;
        };
        registry::count_refusal(&ring.listing().refused_posts);
        drop(self);
        ring.refuse(request, bad)
    }

    #[inline(always)]
    fn publish(&mut self, head: u64) {
        let ring = self.owner();
        self.0 = head;
        // The CPU writes the entries and their ids and then the head; the device reads the head and then the
        // entries. If the head arrived first, the device could scatter to a slot's previous buffers.
        mmio::to_device();
        // A flush in software reads the record, even where the device does not.
        ring.setup.record.head().set(head as u16);
        if !ring.record_db && !ring.setup.reset.is_stopped() {
            let doorbell = Doorbell::new(DoorbellKind::SRQ, ring.number);
            ring.setup.doorbell.ring(doorbell.producer(head as u16));
        }
    }
}
