//! Shared receive queues, as verbs objects. Their queue is `queue::SrqRing`.

mod attachment;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::abi::{self, MaybeSet, SrqAttr, SrqInitEx, SrqMask, SrqType, VerbsXrcd};
use crate::context::Context;
use crate::cq::Cq;
use crate::dca::ReclaimTimer;
use crate::domain::{Pd, allocate_ring};
use crate::errno::{Errno, Result};
use crate::heap::{Counted, Handle, Object, Ref, Use, Users, create_until, try_box};
use crate::memory::Purpose;
use crate::queue::recv_wqe::EntryFormat;
use crate::queue::{SrqRing, SrqSetup};
use crate::registry::Listing;
use crate::sync::Relaxed;
pub use attachment::Attachment;
use attachment::ReceiveCqs;

#[repr(C)]
#[doc(alias = "hns_roce_srq")]
pub struct Srq {
    verbs: abi::VerbsSrq,
    pub ring: SrqRing,
    /// Where an XRC SRQ's completions go.
    xrc_cq: Option<Use<Cq>>,
    /// The CQs that the SRQ's QPs receive on.
    receive_cqs: ReceiveCqs,
    users: Users,
    timer: ReclaimTimer,
    /// Declared after `ring`, and so dropped after it: the ring may be from this domain's allocator.
    pd: Use<Pd>,
}

/// What the application has validly asked for.
struct Spec {
    pd: Ref<Pd>,
    xrc: Option<(Ref<VerbsXrcd>, Ref<Cq>)>,
    depth: u32,
    format: EntryFormat,
    srq_context: *mut c_void,
}

impl Spec {
    /// # Safety
    ///
    /// `attr` is as ibv_create_srq_ex(3) asks.
    unsafe fn read(context: &Context, attr: &SrqInitEx) -> Result<Self> {
        let (log, limits, mask) = (&context.log, &context.limits, attr.comp_mask);
        log.known("the SRQ's comp_mask", mask)?;
        // SAFETY: `mask` is `attr`'s own, and each member is read under its bit. By the manual, the PD, the
        // XRCD and the CQ are live objects of this context, so they are ours, and stay during the call.
        let (kind, pd, xrcd, cq) = unsafe {
            (
                attr.srq_type.read_if(mask, SrqMask::TYPE),
                attr.pd
                    .read_if(mask, SrqMask::PD)
                    .and_then(|pd| Ref::from_c(pd)),
                attr.xrcd
                    .read_if(mask, SrqMask::XRCD)
                    .and_then(|xrcd| Ref::from_c(xrcd)),
                attr.cq
                    .read_if(mask, SrqMask::CQ)
                    .and_then(|cq| Ref::from_c(cq)),
            )
        };
        let xrc = match kind.unwrap_or(SrqType::BASIC) {
            SrqType::BASIC => None,
            SrqType::XRC => Some((
                log.required("the XRC SRQ's xrcd", xrcd)?,
                log.required("the XRC SRQ's cq", cq)?,
            )),
            SrqType(kind) => {
                return Err(log.refuse(
                    Errno::EOPNOTSUPP,
                    format_args!("srq_type {kind} is not basic or XRC"),
                ));
            }
        };
        let pd = log.required("the SRQ's pd", pd)?;
        log.within("the SRQ's max_wr", attr.attr.max_wr, 0, limits.srq_depth)?;
        log.within("the SRQ's max_sge", attr.attr.max_sge, 1, limits.srq_sges)?;
        Ok(Self {
            pd,
            xrc,
            depth: attr
                .attr
                .max_wr
                .next_power_of_two()
                .max(if limits.old_kernel { 4 } else { 1 }),
            format: EntryFormat::new(limits, attr.attr.max_sge, limits.srq_sges),
            srq_context: attr.srq_context,
        })
    }

    fn sizes(&self, max_sge: u32) -> SrqAttr {
        SrqAttr {
            max_wr: self.depth,
            max_sge,
            srq_limit: 0,
        }
    }

    fn for_kernel(&self) -> SrqInitEx {
        let mut asked = SrqInitEx {
            srq_context: self.srq_context,
            attr: self.sizes(self.format.room()),
            comp_mask: SrqMask::TYPE | SrqMask::PD,
            srq_type: MaybeSet::new(SrqType::BASIC),
            pd: MaybeSet::new(self.pd.to_c()),
            ..SrqInitEx::default()
        };
        // An old kernel may add a slot before it rounds up. From 4 on, one less rounds right either way.
        asked.attr.max_wr -= u32::from(self.pd.context.limits.old_kernel);
        if let Some((xrcd, cq)) = self.xrc {
            asked.comp_mask |= SrqMask::XRCD | SrqMask::CQ;
            asked.srq_type = MaybeSet::new(SrqType::XRC);
            (asked.xrcd, asked.cq) = (MaybeSet::new(xrcd.to_c()), MaybeSet::new(cq.to_c()));
        }
        asked
    }
}

impl Srq {
    /// Now and then does a share of the DCA pool's work, for a program that does nothing but receive.
    #[inline(always)]
    pub fn reclaim_rings(&self) {
        if self.timer.count() {
            self.pd.context.check_reclaim_timer(&self.timer);
            if self.timer.found_work() {
                self.pd.context.reclaim_rings_in_post();
            }
        }
    }

    /// Creates an SRQ, and writes its size back to `attr`.
    ///
    /// # Safety
    ///
    /// `attr` is as ibv_create_srq_ex(3) asks.
    pub unsafe fn create(context: &Context, attr: &mut SrqInitEx) -> Result<Handle<Self>> {
        // SAFETY: the caller passes `attr` as ibv_create_srq_ex(3) asks.
        let spec = unsafe { Spec::read(context, attr) }?;
        let can_add = |srq: &Self| {
            srq.xrc_cq
                .iter()
                .all(|cq| cq.can_add_xrc_srq(srq.ring.number()))
        };
        let srq = create_until(|| Self::create_in_kernel(&spec), can_add)?;
        // SAFETY: the SRQ is boxed, and `destroy` removes this pointer from the CQ before the box is freed.
        let ring = unsafe { Ref::new(&srq.ring) };
        if let Some(Err(errno)) = srq.xrc_cq.as_ref().map(|cq| cq.add_xrc_srq(ring)) {
            srq.discard();
            return Err(errno);
        }
        srq.ring.list(context.listing.serial());
        attr.attr = spec.sizes(spec.format.sges);
        Ok(srq)
    }

    fn create_in_kernel(spec: &Spec) -> Result<Handle<Self>> {
        let (pd, context) = (spec.pd, spec.pd.context);
        let setup = SrqSetup {
            sharing: pd.sharing,
            record: Context::record(context)?,
            doorbell: context.doorbell,
            reset: context.reset,
            log: context.map(|context| &context.log),
            keys: context.map(|context| &context.keys),
            pd: pd.number,
            listing: Listing::new()?,
        };
        let allocate = |bytes| allocate_ring(context, Some(pd), bytes, Purpose::Srq);
        let mut srq = try_box(Self {
            verbs: abi::VerbsSrq::default(),
            ring: SrqRing::new(spec.depth, spec.format, setup, allocate)?,
            xrc_cq: spec.xrc.map(|(_, cq)| Use::new(cq)),
            receive_cqs: ReceiveCqs::default(),
            users: Users::default(),
            timer: ReclaimTimer::default(),
            pd: Use::new(pd),
        })?;
        let (mut asked, request) = (spec.for_kernel(), srq.ring.request());
        // SAFETY: the context is open, and `asked` names live objects. `srq` is new and boxed, so it stays in
        // place and keeps the memory that `request` names. On success libibverbs has filled in its head.
        unsafe {
            let answer =
                context
                    .library
                    .create_srq(&context.verbs, &srq.verbs, &mut asked, request);
            srq.ring
                .apply_reply(&context.log.kernel("create_srq", answer)?);
            srq.verbs.srq.srq_context.store(spec.srq_context, Relaxed);
            Ok(Handle::new(srq))
        }
    }

    /// # Safety
    ///
    /// `attr` is as ibv_modify_srq(3) asks.
    pub unsafe fn modify(&self, attr: *mut c_void, mask: c_int) -> Result<()> {
        let Context { library, log, .. } = &*self.pd.context;
        // SAFETY: the SRQ has not been destroyed, and the caller passes `attr` as ibv_modify_srq(3) asks.
        log.kernel("modify_srq", unsafe {
            library.modify_srq(&self.verbs, attr, mask)
        })
    }

    pub fn query(&self, output: &mut MaybeUninit<SrqAttr>) -> Result<()> {
        let (Context { library, log, .. }, mut attr) = (&*self.pd.context, SrqAttr::default());
        // SAFETY: the SRQ has not been destroyed, and `attr` is a local for libibverbs to fill in.
        log.kernel("query_srq", unsafe {
            library.query_srq(&self.verbs, &raw mut attr)
        })?;
        (attr.max_wr, attr.max_sge) = (self.ring.depth(), self.ring.max_sge());
        output.write(attr);
        Ok(())
    }
}

impl Object for Srq {
    unsafe fn destroy(&self) -> Result<()> {
        let Context { library, log, .. } = &*self.pd.context;
        self.users.none(log, "SRQ")?;
        // SAFETY: a `Handle`'s SRQ has been created, and is not destroyed twice.
        log.kernel("destroy_srq", unsafe { library.destroy_srq(&self.verbs) })?;
        self.ring.listing().withdraw();
        self.xrc_cq
            .iter()
            .for_each(|cq| cq.remove_xrc_srq(&self.ring));
        Ok(())
    }
}

impl Counted for Srq {
    fn users(&self) -> &Users {
        &self.users
    }
}
