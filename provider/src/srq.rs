//! Shared receive queues.
//!
//! The device takes slot numbers from an index ring. That ring is also the list of free slots: a
//! poller writes a slot that it frees where the poster will next come by, so posting only has to
//! read the number that is already in place.

use std::ffi::{c_int, c_void};
use std::fmt;

use hns_hw::cqe::CqeStatus;
use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_hw::wqe::Sink;
use hns_kernel_abi::hns::{CreateSrq, SRQ_RECORD_DB};

use crate::abi::{self, BadRequest, Masked, RecvWr, SrqAttr, SrqInitEx, srq_mask, srq_type};
use crate::context::Context;
use crate::cq::CompletionQueue;
use crate::domain::Domain;
use crate::errno::{Errno, Result};
use crate::memory::{
    Buffer, Counted, Purpose, Record, Ref, RequestIds, Ring, Slot, Use, Users, mmio, try_box,
};
use crate::receive::{self, EntryFormat, Payload};
use crate::sync::{Acquire, AtomicU64, Guarded, Relaxed, Release, SpinLock};

const INDEX_BYTES: usize = size_of::<u32>();

#[repr(C, align(64))]
pub struct SharedQueue {
    verbs: abi::VerbsSrq,
    /// Guards `head`.
    posting: SpinLock,
    head: Guarded<u64>,
    /// Guards `full_at`, which pollers of different CQs move.
    freeing: SpinLock,
    /// The head at which no slot is free.
    full_at: AtomicU64,
    ids: RequestIds,
    format: EntryFormat,
    entries: Ring,
    indices: Ring,
    record: Record,
    recorded: bool,
    pub number: u32,
    /// Where an XRC SRQ's completions go.
    xrc_cq: Option<Use<CompletionQueue>>,
    context: Ref<Context>,
    users: Users,
    buffers: [Buffer; 2],
    /// After the buffers, which may be its allocator's.
    domain: Use<Domain>,
}

impl SharedQueue {
    /// Creates an SRQ, and writes its size back to `attr`.
    pub fn create(context: Ref<Context>, attr: &mut SrqInitEx) -> Result<Box<Self>> {
        let (log, limits, mask) = (&context.log, &context.limits, attr.comp_mask);
        log.supported(
            "the SRQ's comp_mask",
            mask,
            srq_mask::TYPE | srq_mask::PD | srq_mask::XRCD | srq_mask::CQ,
        )?;
        let kind = attr
            .srq_type
            .under(mask, srq_mask::TYPE)
            .unwrap_or(srq_type::BASIC);
        let xrcd = attr.xrcd.under(mask, srq_mask::XRCD).flatten();
        let xrc_cq = match kind {
            srq_type::BASIC => None,
            srq_type::XRC => {
                log.required("the XRC SRQ's xrcd", xrcd)?;
                Some(log.required(
                    "the XRC SRQ's cq",
                    attr.cq.under(mask, srq_mask::CQ).flatten(),
                )?)
            }
            _ => {
                return Err(log.refuse(
                    Errno::EOPNOTSUPP,
                    format_args!("srq_type {kind} is not basic or XRC"),
                ));
            }
        };
        let domain = log.required("the SRQ's pd", attr.pd.under(mask, srq_mask::PD).flatten())?;
        log.within("the SRQ's max_wr", attr.attr.max_wr, 0, limits.srq_depth)?;
        log.within("the SRQ's max_sge", attr.attr.max_sge, 1, limits.srq_sges)?;

        let depth = attr.attr.max_wr.next_power_of_two();
        let format = EntryFormat::new(limits.chip, attr.attr.max_sge, limits.srq_sges);
        let mut srq = Self::allocate(domain, depth, format, xrc_cq)?;
        let request = CreateSrq {
            buf_addr: srq.buffers[0].address(),
            que_addr: srq.buffers[1].address(),
            db_addr: srq.record.address::<0>(),
            req_cap_flags: SRQ_RECORD_DB,
            reserved: 0,
        };
        let mut asked = SrqInitEx {
            srq_context: attr.srq_context,
            attr: SrqAttr {
                max_wr: depth,
                max_sge: format.room(),
                srq_limit: 0,
            },
            comp_mask: srq_mask::TYPE
                | srq_mask::PD
                | xrc_cq.map_or(0, |_| srq_mask::XRCD | srq_mask::CQ),
            srq_type: Masked::new(kind),
            pd: Masked::new(Some(domain)),
            xrcd: Masked::new(xrcd),
            cq: Masked::new(xrc_cq),
            ..SrqInitEx::default()
        };
        let reply = log.kernel(
            "create_srq",
            context
                .library
                .create_srq(&context, &srq.verbs, &mut asked, request),
        )?;
        (srq.number, srq.recorded) = (reply.srqn, reply.cap_flags & SRQ_RECORD_DB != 0);
        srq.verbs.srq.srq_context.set(attr.srq_context);
        if let Some(cq) = xrc_cq {
            cq.serves_xrc.store(true, Relaxed);
            srq.evict(|_| true);
            context.xrc_srqs.insert(srq.number, &srq);
        }
        attr.attr = SrqAttr {
            max_wr: depth,
            max_sge: format.sges,
            srq_limit: 0,
        };
        Ok(srq)
    }

    fn allocate(
        domain: Ref<Domain>,
        depth: u32,
        format: EntryFormat,
        xrc_cq: Option<Ref<CompletionQueue>>,
    ) -> Result<Box<Self>> {
        let context = domain.context;
        let ring = |bytes| Buffer::ring(context.library, bytes, Some(domain), Purpose::Srq);
        let buffers = [
            ring((depth as usize) << format.shift)?,
            ring(depth as usize * INDEX_BYTES)?,
        ];
        let srq = try_box(Self {
            verbs: abi::VerbsSrq::default(),
            posting: SpinLock::new(domain.needs_locks()),
            head: Guarded::new(0),
            freeing: SpinLock::new(domain.needs_locks()),
            full_at: AtomicU64::new(0),
            ids: RequestIds::new(depth),
            format,
            entries: Ring::new(Some(&buffers[0])),
            indices: Ring::new(Some(&buffers[1])),
            record: context.records.take(context.library)?,
            recorded: false,
            number: 0,
            xrc_cq: xrc_cq.map(Use::new),
            context,
            users: Users::default(),
            buffers,
            domain: Use::new(domain),
        })?;
        srq.ids.provide()?;
        (0..depth).for_each(|slot| srq.free(slot));
        Ok(srq)
    }

    pub fn modify(&self, attr: *mut c_void, mask: c_int) -> Result<()> {
        self.context.log.kernel(
            "modify_srq",
            self.context.library.modify_srq(&self.verbs, attr, mask),
        )
    }

    pub fn query(&self, attr: &mut SrqAttr) -> Result<()> {
        self.context.log.kernel(
            "query_srq",
            self.context.library.query_srq(&self.verbs, attr),
        )?;
        attr.max_sge = self.format.sges;
        Ok(())
    }

    pub fn destroy(&self) -> Result<()> {
        self.context.unused("SRQ", &self.users)?;
        self.context
            .log
            .kernel("destroy_srq", self.context.library.destroy_srq(&self.verbs))?;
        self.evict(|owner| Ref::new(owner).is(self));
        Ok(())
    }

    /// Retires the XRC SRQ that the directory has under this one's number, if `is_meant`.
    fn evict(&self, is_meant: impl FnOnce(&Self) -> bool) {
        let Context {
            xrc_srqs,
            srq_numbers,
            ..
        } = &*self.context;
        xrc_srqs.evict(srq_numbers, self.number, is_meant, |owner| {
            owner.xrc_cq.iter().for_each(|cq| cq.forget_xrc_srq(owner));
        });
    }

    pub fn completes_on(&self, cq: &CompletionQueue) -> bool {
        self.xrc_cq.as_ref().is_some_and(|own| own.get().is(cq))
    }

    #[inline(always)]
    fn index(&self, position: u64) -> Slot {
        self.indices
            .contiguous_slot((position as u32 & self.ids.mask()) as usize * INDEX_BYTES)
    }

    #[inline(always)]
    fn entry(&self, slot: u32) -> Slot {
        self.entries
            .contiguous_slot(((slot & self.ids.mask()) as usize) << self.format.shift)
    }

    /// The place at `full_at` is free to write: the device has read at least as many numbers as it
    /// has completed.
    #[inline(always)]
    fn free(&self, slot: u32) {
        let _held = self.freeing.hold();
        let full_at = self.full_at.load(Relaxed);
        self.index(full_at)
            .write(0, &(slot & self.ids.mask()).to_le_bytes());
        self.full_at.store(full_at + 1, Release);
    }

    /// Frees the slot that a completion names. Returns its request's id.
    #[inline(always)]
    pub fn complete(&self, slot: u32) -> u64 {
        let id = self.ids.get(slot);
        self.free(slot);
        id
    }

    /// Delivers a payload that arrived inline for `slot`.
    pub fn scatter(&self, slot: u32, payload: Payload) -> CqeStatus {
        self.context
            .regions
            .as_ref()
            .map_or(CqeStatus::LOCAL_QP_OP_ERR, |regions| {
                self.format
                    .scatter(self.entry(slot), regions, self.domain.number, payload)
            })
    }

    /// Posts requests for as long as each has one SGE and finds a slot. Returns the first that
    /// does not, unless `ANY`: then only a request that must be refused stops it.
    #[inline(always)]
    fn append<'a, const ANY: bool>(&self, mut next: Option<&'a RecvWr>) -> Option<&'a RecvWr> {
        while let Some(request) = next {
            let head = self.head.get();
            let fits = if ANY {
                self.format.allows(request)
            } else {
                request.num_sge == 1
            };
            if !fits || head >= self.full_at.load(Acquire) {
                break;
            }
            let slot = self.index(head).word(0);
            let mut entry = self.entry(slot);
            if ANY {
                self.format
                    .write(entry, request.sg_list.of(request.num_sge as usize));
            } else {
                let sge = request.sg_list.first();
                if sge.length == 0 {
                    break;
                }
                entry.copy_sge(0, sge);
                self.format.end_list(entry, size_of::<abi::Sge>());
            }
            self.ids.set(slot, request.wr_id);
            self.head.set(head + 1);
            next = request.next();
        }
        next
    }

    #[inline(always)]
    fn publish(&self) {
        // The entries and their numbers must be in memory before the index that covers them.
        mmio::to_device();
        if self.recorded {
            self.record.set_head::<0>(self.head.get());
        } else {
            self.context.doorbell.ring(
                Doorbell::new(DoorbellKind::SRQ, self.number).producer(self.head.get() as u16),
            );
        }
    }
}

pub extern "C" fn post_srq_recv(
    srq: &SharedQueue,
    list: Option<&RecvWr>,
    bad: BadRequest<'_, RecvWr>,
) -> c_int {
    if !srq.posting.acquire_quickly() {
        return post_contended(srq, list, bad);
    }
    let published = srq.head.get();
    if let Some(rest) = srq.append::<false>(list) {
        return post_rest(srq, Some(rest), bad, published);
    }
    srq.publish();
    srq.posting.release();
    0
}

#[cold]
#[inline(never)]
extern "C" fn post_contended(
    srq: &SharedQueue,
    list: Option<&RecvWr>,
    bad: BadRequest<'_, RecvWr>,
) -> c_int {
    srq.posting.acquire();
    post_rest(srq, list, bad, srq.head.get())
}

/// Takes over with the lock held. The device knows of the requests up to `published`.
#[inline(never)]
extern "C" fn post_rest(
    srq: &SharedQueue,
    list: Option<&RecvWr>,
    bad: BadRequest<'_, RecvWr>,
    published: u64,
) -> c_int {
    let refused = srq.append::<true>(list);
    if srq.head.get() != published {
        srq.publish();
    }
    srq.posting.release();
    let Some(request) = refused else { return 0 };
    if srq.format.allows(request) {
        let depth = srq.ids.mask() + 1;
        return receive::refuse(
            &srq.context,
            srq,
            request,
            bad,
            Errno::ENOMEM,
            format_args!("the queue is full, at max_wr {depth}"),
        );
    }
    let (asked, most) = (request.num_sge, srq.format.sges);
    receive::refuse(
        &srq.context,
        srq,
        request,
        bad,
        Errno::EINVAL,
        format_args!("num_sge is {asked}, outside 0 to {most}"),
    )
}

impl Counted for SharedQueue {
    fn users(&self) -> &Users {
        &self.users
    }
}

impl fmt::Display for SharedQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SRQ {}", self.number)
    }
}
