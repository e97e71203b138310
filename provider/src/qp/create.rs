//! Creating, opening and destroying a QP.

use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr::NonNull;

use hns_hw::wqe::SEND_WQE_BYTES;
use hns_hw::{Chip, PAGE_SIZE};
use hns_kernel_abi::hns::{CreateQp, CreateQpResp, qp_cap};

use super::control::Control;
use super::doorbell::SqDoorbell;
use super::geometry::Geometry;
use super::post_recv::{ReceiveLayout, ReceiveQueue, Receiver};
use super::send_queue::{SendQueue, Sender};
use super::{PaddedQp, Qp, wr};
use crate::abi::hnsdv::hnsdv_qp_congest_ctrl_type::*;
use crate::abi::hnsdv::hnsdv_qp_create_flags::HNSDV_QP_CREATE_ENABLE_DCA_MODE;
use crate::abi::hnsdv::hnsdv_qp_init_attr;
use crate::abi::hnsdv::hnsdv_qp_init_attr_mask::*;
use crate::abi::{self, MaybeSet, QpCap, QpInitEx, QpInitMask, QpType, VerbsXrcd};
use crate::context::{AbiVariant, Context};
use crate::cq::{Cq, Side, WorkQueue};
use crate::dca::PoolLink;
use crate::domain::{Pd, allocate_ring};
use crate::errno::{Errno, Result};
use crate::heap::{Handle, Object, Ref, Use, create_until, try_box};
use crate::memory::mmio::Register;
use crate::memory::{Buffer, DirectWqePage, Purpose, Record, RingPages};
use crate::queue::{InlineReceive, Ring};
use crate::registry::Listing;
use crate::srq::{Attachment, Srq};
use crate::sync::{CacheAligned, Mutex, QueueLock, Relaxed, Sharing};

/// What `hnsdv_create_qp` adds.
#[derive(Default)]
struct Extras {
    dca: bool,
    /// `comp_mask` and `cong_type_flags`, as the kernel takes them.
    congestion: (u64, u64),
}

impl Extras {
    fn read(context: &Context, attr: &hnsdv_qp_init_attr) -> Result<Self> {
        /// openEuler 22.03's mask bit. That kernel takes the algorithm as hnsdv's flag, not as a number.
        const OPENEULER_MASK_CONGEST_TYPE: u64 = 1 << 1;
        const FLAGS: u64 = HNSDV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS as u64;
        const CONGESTION: u64 = HNSDV_QP_INIT_ATTR_MASK_QP_CONGEST_TYPE as u64;
        const DCA: u32 = HNSDV_QP_CREATE_ENABLE_DCA_MODE as u32;
        let log = &context.log;
        log.supported("hnsdv's comp_mask", attr.comp_mask, FLAGS | CONGESTION)
            .or(Err(Errno::EINVAL))?;
        let mut extras = Self::default();
        if attr.comp_mask & FLAGS != 0 {
            log.supported("hnsdv's create_flags", attr.create_flags, DCA)
                .or(Err(Errno::EINVAL))?;
            extras.dca = attr.create_flags & DCA != 0;
        }
        if attr.comp_mask & CONGESTION != 0 {
            let chosen = attr.congest_type;
            // In the order of the kernel's numbers.
            let known = [
                HNSDV_QP_CREATE_ENABLE_DCQCN,
                HNSDV_QP_CREATE_ENABLE_LDCP,
                HNSDV_QP_CREATE_ENABLE_HC3,
                HNSDV_QP_CREATE_ENABLE_DIP,
            ];
            let Some(number) = known
                .into_iter()
                .position(|algorithm| algorithm as u8 == chosen)
            else {
                return Err(log.refuse(
                    Errno::EINVAL,
                    format_args!("congest_type {chosen:#x} is not one algorithm"),
                ));
            };
            // Up to Linux 6.8 the kernel offers no choice, and would ignore ours.
            let offered = match context.limits.chip {
                Chip::Hip08 => HNSDV_QP_CREATE_ENABLE_DCQCN as u8,
                Chip::Hip09 => context.congestion,
            };
            log.supported("congest_type", chosen, offered)?;
            extras.congestion = match context.variant {
                AbiVariant::Mainline => (CreateQp::MASK_CONGEST_TYPE, number as u64),
                AbiVariant::OpenEuler2203 => (OPENEULER_MASK_CONGEST_TYPE, chosen.into()),
            };
        }
        Ok(extras)
    }
}

/// What the application has validly asked for.
#[derive(Default)]
struct Spec {
    kind: QpType,
    pd: Option<Ref<Pd>>,
    xrcd: Option<Ref<VerbsXrcd>>,
    send_cq: Option<Ref<Cq>>,
    recv_cq: Option<Ref<Cq>>,
    srq: Option<Ref<Srq>>,
    geometry: Geometry,
    /// Whether the QP is to have the `ibv_wr_*` methods.
    batches: bool,
    pooled: bool,
    signals_all: bool,
    extras: Extras,
}

impl Spec {
    /// Takes what `attr` says for its type of QP, and refuses what the device lacks.
    ///
    /// # Safety
    ///
    /// The fields of `attr` that its mask and type use are set, and its objects are null or live.
    unsafe fn read(
        context: &Context,
        attr: &QpInitEx,
        extras: Option<&hnsdv_qp_init_attr>,
    ) -> Result<Self> {
        let (log, mask, kind) = (&context.log, attr.comp_mask, attr.qp_type);
        log.known("the QP's comp_mask", mask)?;
        if !matches!(
            kind,
            QpType::RC | QpType::UD | QpType::XRC_SEND | QpType::XRC_RECV
        ) {
            return Err(log.refuse(
                Errno::EOPNOTSUPP,
                format_args!("qp_type {} is not RC, UD or XRC", kind.0),
            ));
        }
        let mut spec = Self {
            kind,
            signals_all: attr.sq_sig_all != 0,
            ..Self::default()
        };
        // SAFETY: only the fields that the mask and the type use are read. Those are set, and their objects
        // are null or live, as this function requires.
        unsafe {
            if let Some(operations) = attr
                .send_ops_flags
                .read_if(mask, QpInitMask::SEND_OPS_FLAGS)
            {
                log.supported(
                    "send_ops_flags",
                    operations.bits(),
                    wr::operations(kind).bits(),
                )?;
                spec.batches = kind != QpType::XRC_RECV;
            }
            if kind == QpType::XRC_RECV {
                let xrcd = attr.xrcd.read_if(mask, QpInitMask::XRCD);
                spec.xrcd =
                    Some(log.required("the QP's xrcd", xrcd.and_then(|xrcd| Ref::from_c(xrcd)))?);
            } else {
                let pd = attr.pd.read_if(mask, QpInitMask::PD);
                spec.pd = Some(log.required("the QP's pd", pd.and_then(|pd| Ref::from_c(pd)))?);
                spec.send_cq = Some(log.required("the QP's send_cq", Ref::from_c(attr.send_cq))?);
            }
            if matches!(kind, QpType::RC | QpType::UD) {
                spec.recv_cq = Some(log.required("the QP's recv_cq", Ref::from_c(attr.recv_cq))?);
                spec.srq = Ref::from_c(attr.srq);
            }
        }
        if let Some(extras) = extras {
            spec.extras = Extras::read(context, extras)?;
        }
        spec.geometry = Geometry::new(&context.limits, log, kind, spec.srq.is_some(), &attr.cap)?;
        if kind == QpType::UD {
            context.needs_hip09("UD QPs")?;
        }
        if let (QpType::RC | QpType::XRC_SEND, Some(pool)) = (kind, &context.pool) {
            let (ring, all) = (
                spec.geometry.send_bytes() as u64,
                spec.geometry.bytes() as u64,
            );
            spec.pooled = pool.should_pool(spec.extras.dca, ring, all - ring, log)?;
        }
        Ok(spec)
    }

    /// `attr`, less whatever the QP does not use.
    fn for_kernel(&self, attr: &QpInitEx) -> QpInitEx {
        fn head<T, Head>(object: Option<Ref<T>>) -> *mut Head {
            object.map_or(std::ptr::null_mut(), Ref::to_c)
        }
        QpInitEx {
            qp_context: attr.qp_context,
            send_cq: head(self.send_cq),
            recv_cq: head(self.recv_cq),
            srq: head(self.srq),
            cap: self.geometry.request,
            qp_type: self.kind,
            sq_sig_all: attr.sq_sig_all,
            comp_mask: self.pd.map_or(QpInitMask::XRCD, |_| QpInitMask::PD),
            pd: MaybeSet::new(head(self.pd)),
            xrcd: MaybeSet::new(head(self.xrcd)),
            ..QpInitEx::default()
        }
    }
}

impl PaddedQp {
    /// # Safety
    ///
    /// The kernel has created or opened the QP.
    unsafe fn into_handle(self: Box<Self>) -> Handle<Qp> {
        // SAFETY: libibverbs filled in the head when the kernel created or opened the QP. A box is not null,
        // and `Qp::free` finds it again from the field's offset.
        unsafe { Handle::from_raw(NonNull::new_unchecked(&raw mut (*Box::into_raw(self)).qp)) }
    }
}

impl Qp {
    /// Creates a QP, and writes its sizes back to `attr`.
    ///
    /// # Safety
    ///
    /// `attr` is as ibv_create_qp_ex(3) asks.
    pub unsafe fn create(
        context: Ref<Context>,
        attr: &mut QpInitEx,
        extras: Option<&hnsdv_qp_init_attr>,
    ) -> Result<Handle<Self>> {
        // SAFETY: `attr` is as ibv_create_qp_ex(3) asks, so the fields in use are set and its objects live.
        let spec = unsafe { Spec::read(&context, attr, extras) }?;
        context.reclaim_rings();
        let can_add = |qp: &Self| qp.cqs().all(|(cq, wq, _)| cq.can_add_wq(wq, qp.number()));
        let qp = create_until(|| Self::create_in_kernel(context, &spec, attr), can_add)?;
        for (cq, wq, _) in qp.cqs() {
            // SAFETY: the queue is new and boxed, and `destroy` removes it from the CQ before the QP is freed.
            unsafe { cq.add_wq(wq, qp.number(), Ref::new(&*qp)) };
        }
        qp.list(spec.srq, spec.signals_all);
        attr.cap = qp.granted;
        Ok(qp)
    }

    fn create_in_kernel(
        context: Ref<Context>,
        spec: &Spec,
        attr: &QpInitEx,
    ) -> Result<Handle<Self>> {
        let (mut padded, geometry) = (Self::allocate(context, spec)?, &spec.geometry);
        let qp = &mut padded.qp;
        let address = qp.buffer.as_ref().map(Buffer::address);
        let request = CreateQp {
            buf_addr: address.filter(|_| !spec.pooled).unwrap_or(0),
            sdb_addr: qp.send_record.head_address(),
            db_addr: qp.receive_record.as_ref().map_or(0, Record::head_address),
            log_sq_bb_count: geometry.send_depth.ilog2() as u8,
            log_sq_stride: SEND_WQE_BYTES.ilog2() as u8,
            comp_mask: spec.extras.congestion.0,
            cong_type_flags: spec.extras.congestion.1,
            ..CreateQp::default()
        };
        let mut asked = spec.for_kernel(attr);
        // SAFETY: the context is open, and the QP is new and boxed. `asked` names the live objects of `spec`,
        // and `request` names memory that the QP owns.
        let answer = unsafe {
            context
                .library
                .create_qp(&context.verbs, &qp.verbs, &mut asked, request)
        };
        // SAFETY: the kernel has refused the QP, which no CQ knows and which is dropped on return.
        let answer = answer.inspect_err(|_| unsafe { qp.leave_pool() });
        let reply = context.log.kernel("create_qp", answer)?;
        qp.granted = geometry.grant(asked.cap.max_inline_data);
        qp.apply_reply(&reply);
        if spec.batches {
            wr::install_ops(qp);
            qp.verbs
                .mark_extended(context.library.release.qp_comp_mask_offset());
        }
        // SAFETY: `create_qp` has succeeded, so the kernel has created the QP.
        let qp = unsafe { padded.into_handle() };
        if spec.pooled && reply.cap_flags & qp_cap::DCA_ATTACH == 0 {
            qp.discard();
            return Err(context.log.refuse(
                Errno::EOPNOTSUPP,
                format_args!("create_qp: the kernel offers this QP no DCA"),
            ));
        }
        if let (Some((pool, _)), Some(buffer)) = (qp.pool(), &qp.buffer) {
            // SAFETY: a pooled QP's buffer holds only its receive queue, and lasts as long as the QP.
            let answer = unsafe { pool.keep_receives(&*qp, buffer.pages()) };
            if let Err(errno) = context.log.kernel("pinning a receive queue", answer) {
                qp.discard();
                return Err(errno);
            }
        }
        Ok(qp)
    }

    /// Opens an XRC target that another process may have created.
    ///
    /// # Safety
    ///
    /// `attr` is as ibv_open_qp(3) asks.
    pub unsafe fn open(context: Ref<Context>, attr: *mut c_void) -> Result<Handle<Self>> {
        let padded = Self::allocate(
            context,
            &Spec {
                kind: QpType::XRC_RECV,
                ..Spec::default()
            },
        )?;
        // SAFETY: the context is open, the QP is new and boxed, and `attr` is as ibv_open_qp(3) asks. The
        // handle is made only if the kernel has opened the QP.
        unsafe {
            context.log.kernel(
                "open_qp",
                context
                    .library
                    .open_qp(&context.verbs, &padded.qp.verbs, attr),
            )?;
            padded.qp.list(None, false);
            Ok(padded.into_handle())
        }
    }

    fn allocate(context: Ref<Context>, spec: &Spec) -> Result<Box<PaddedQp>> {
        let (geometry, pooled) = (&spec.geometry, spec.pooled);
        // Any thread that needs a ring may take an idle DCA QP's, so a thread domain is not enough.
        let sharing = spec
            .pd
            .filter(|_| !pooled)
            .map_or(Sharing::ANY_THREAD, |pd| pd.sharing);
        let from_pool = if pooled { geometry.send_bytes() } else { 0 };
        let buffer = (geometry.bytes() != from_pool)
            .then(|| allocate_ring(context, spec.pd, geometry.bytes() - from_pool, Purpose::Qp))
            .transpose()?;
        let receive_pages = buffer.as_ref().and_then(|buffer| {
            let count = (geometry.bytes() - geometry.send_bytes()) / PAGE_SIZE;
            buffer
                .pages()
                .part((geometry.send_bytes() - from_pool) / PAGE_SIZE, count)
        });
        let (datagram, shared) = (
            spec.kind == QpType::UD,
            spec.srq.map(|srq| srq.map(|srq| &srq.ring)),
        );
        // With `rq_inline` the device may write a payload over its WQE, whose SGEs then need a shadow.
        let recv_layout = ReceiveLayout::new(geometry, receive_pages, context.rq_inline)?;
        let lists = recv_layout.lists().filter(|_| context.inline_receives);
        let inline_recv = lists.zip(spec.pd).map(|(&lists, pd)| {
            let keys = context.map(|context| &context.keys);
            try_box(CacheAligned(InlineReceive::new(lists, keys, pd.number)))
        });
        let send_record = Context::record(context)?;
        let receive_record = (geometry.receive_depth != 0)
            .then(|| Context::record(context))
            .transpose()?;
        let doorbell = SqDoorbell::new(context.reset, context.doorbell);
        // SAFETY: the record is new, so there has been no earlier call of `with_extra`.
        let record = unsafe { send_record.with_extra(doorbell) };
        let sends = SendQueue::new(spec.kind, geometry, record, context.map(|it| &it.log))?;
        let receives = ReceiveQueue::new(
            geometry,
            receive_record.as_ref().unwrap_or(&send_record).head(),
        )?;
        let attachment = (spec.srq.zip(spec.recv_cq)).map(|(srq, cq)| Attachment::new(srq, cq));
        let qp = Self {
            verbs: abi::VerbsQp::default(),
            kind: spec.kind,
            sq: QueueLock::new(sharing, 0, sends),
            send_wq: WorkQueue::new(Side::Send, datagram, None, None),
            send_record,
            rq: QueueLock::new(sharing, geometry.receive_depth, receives),
            recv_wq: WorkQueue::new(Side::Receive, datagram, shared, inline_recv.transpose()?),
            receive_record,
            recv_layout,
            _pad_0: zeros(),
            _pad_1: zeros(),
            _pad_2: zeros(),
            _pad_3: zeros(),
            control: Mutex::new(Control::new()),
            geometry: *geometry,
            granted: QpCap::default(),
            owner_mode: false,
            context,
            send_cq: spec.send_cq.map(Use::new),
            recv_cq: spec.recv_cq.map(Use::new),
            srq: attachment.transpose()?,
            pool_link: None,
            listing: Listing::new()?,
            _direct: None,
            buffer,
            pd: spec.pd.map(Use::new),
        };
        let mut padded = try_box(PaddedQp {
            _aligned: [],
            _lead: zeros(),
            qp,
        })?;
        let qp = &mut padded.qp;
        // SAFETY: the QP owns the buffer, and each queue gets its own part. The arena outlives the QP.
        unsafe {
            if let Some(buffer) = qp.buffer.as_ref().filter(|_| !pooled) {
                let mut sq = Sender::lock(qp);
                sq.set_ring(RingPages::Contiguous(buffer.pages()))?;
                sq.cursor().allocate_ids(&context.arena)?;
            }
            if let Some(pages) = receive_pages {
                let mut rq = Receiver::lock(qp);
                rq.cursor().set_ring(Ring::over(
                    RingPages::Contiguous(pages),
                    0..geometry.receive().len(),
                )?);
                rq.cursor().allocate_ids(&context.arena)?;
            }
        }
        // This step comes last, so that only a refusal by the kernel has to undo it.
        if let (true, Some(pool)) = (pooled, &context.pool) {
            pool.add_qp(from_pool as u64, &context.log)?;
            qp.pool_link = Some(PoolLink::new(
                from_pool as u64,
                geometry.send_depth,
                spec.signals_all,
            ));
        }
        Ok(padded)
    }

    /// Sets the queues up for what the kernel has granted.
    fn apply_reply(&mut self, reply: &CreateQpResp) {
        let mut granted = reply.cap_flags;
        self.owner_mode = granted & qp_cap::OWNER_DB != 0;
        if let Some(link) = &mut self.pool_link {
            link.owner_mode = self.owner_mode;
            // The QP's number takes the header bits that direct WQE needs.
            granted &= !qp_cap::DIRECT_WQE;
        }
        let is_wanted = self.context.may_use_direct_wqe && self.kind != QpType::XRC_RECV;
        if granted & qp_cap::DIRECT_WQE != 0 && is_wanted {
            let fd = self.context.verbs.cmd_fd.load(Relaxed);
            self._direct = DirectWqePage::map(fd, reply.dwqe_mmap_key)
                .inspect_err(|Errno(errno)| {
                    self.context.log.note(format_args!(
                        "{self} does without direct WQE, for want of a mapping (errno {errno})"
                    ));
                })
                .ok();
        }
        self.choose_recv_path(granted & qp_cap::RQ_RECORD_DB != 0);
        // SAFETY: the page is the device's, and mapped for the QP's life. `set_caps` replaces the result
        // of the earlier `with_extra` before the queue uses it again.
        let page = (self._direct.as_ref()).map(|page| unsafe {
            let register = Register::within(page.mapping(), 0);
            (self.send_record).with_extra(SqDoorbell::new(self.context.reset, register))
        });
        let mut sq = Sender::lock(self);
        sq.set_caps(self.owner_mode, page);
        sq.parts().writer.set_qpn(self.number());
    }

    /// Each queue, with the CQ that it completes on, and the head that its record has at the time of this call.
    pub(super) fn cqs(&self) -> impl Iterator<Item = (&Cq, &WorkQueue, u16)> {
        let head = |record: &Record| record.head().get();
        [
            (&self.send_cq, &self.send_wq, head(&self.send_record)),
            (
                &self.recv_cq,
                &self.recv_wq,
                self.receive_record.as_ref().map_or(0, head),
            ),
        ]
        .into_iter()
        .filter_map(|(cq, wq, head)| Some((cq.as_deref()?, wq, head)))
    }
}

const fn zeros<const N: usize>() -> [u8; N] {
    [0; N]
}

impl Object for Qp {
    unsafe fn free(qp: NonNull<Self>) {
        // SAFETY: `qp` is a handle's and not used again, and `into_handle` makes each from a boxed `PaddedQp`.
        drop(unsafe {
            Box::from_raw(
                qp.byte_sub(offset_of!(PaddedQp, qp))
                    .cast::<PaddedQp>()
                    .as_ptr(),
            )
        });
    }

    unsafe fn destroy(&self) -> Result<()> {
        // A thread may have polled the last completion while its poster has yet to release the lock.
        self.wait_for_posts();
        // SAFETY: the QP is a handle's, so it has been created and not yet destroyed.
        let command = || unsafe { self.context.library.destroy_qp(&self.verbs) };
        let mut control = self.control.lock();
        control.closing = true;
        // SAFETY: the QP is not used again if the command succeeds, as `destroy` requires.
        let send = unsafe { self.before_stop(&mut control, command) };
        // No lock is held across the call, which waits for the QP's events to be acknowledged.
        drop(control);
        if let Err(errno) = send() {
            let mut control = self.control.lock();
            control.closing = false;
            self.flush_if_failed(&mut control);
            return self.context.log.kernel("destroy_qp", Err(errno));
        }
        self.listing.withdraw();
        self.cqs().for_each(|(cq, wq, head)| cq.remove_wq(wq, head));
        // SAFETY: the kernel has destroyed the QP, its queues have left their CQs, and it is not used again.
        unsafe { self.leave_pool() };
        Ok(())
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        let arena = &self.context.arena;
        // SAFETY: no post or completion can come, since the QP is being dropped and is in no CQ's table.
        // All ids but a pooled send queue's came from the context's arena.
        unsafe {
            if self.pool_link.is_none() {
                self.send_wq.outstanding.free_ids(arena);
            }
            self.recv_wq.outstanding.free_ids(arena);
        }
    }
}
