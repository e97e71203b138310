//! Creating, opening and destroying a QP.

use std::ffi::c_void;

use hns_hw::registers::DIRECT_WQE_STRIDE;
use hns_hw::wqe::SEND_WQE_BYTES;
use hns_kernel_abi::hns::{CreateQp, CreateQpResp, qp_cap};

use super::geometry::Geometry;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use super::{QueuePair, RECEIVE_RECORD, SEND_RECORD, batch};
use crate::abi::hnsdv::hnsdv_qp_congest_ctrl_type::*;
use crate::abi::hnsdv::hnsdv_qp_create_flags::HNSDV_QP_CREATE_ENABLE_DCA_MODE;
use crate::abi::hnsdv::hnsdv_qp_init_attr;
use crate::abi::hnsdv::hnsdv_qp_init_attr_mask::*;
use crate::abi::{self, Masked, QpCap, QpInitEx, qp_init_mask, qp_state, qp_type};
use crate::context::{Context, Dialect};
use crate::dca::Borrower;
use crate::errno::{Errno, Result};
use crate::memory::{Buffer, Mapping, Purpose, Ref, Ring, Use, try_box};
use crate::sync::{AtomicBool, AtomicU32, Relaxed};

/// What `hnsdv_create_qp` adds.
#[derive(Default)]
struct Extras {
    dca: bool,
    /// `comp_mask` and `cong_type_flags`, as the kernel takes them.
    congestion: (u64, u64),
}

impl Extras {
    fn read(context: &Context, attr: &hnsdv_qp_init_attr) -> Result<Self> {
        /// openEuler 22.03's mask bit. It takes the algorithm as hnsdv has it.
        const EARLY_MASK_CONGEST_TYPE: u64 = 1 << 1;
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
            extras.congestion = match context.dialect {
                Dialect::Mainline => (CreateQp::MASK_CONGEST_TYPE, number as u64),
                Dialect::Early => (EARLY_MASK_CONGEST_TYPE, chosen.into()),
            };
        }
        Ok(extras)
    }
}

/// Copies what `attr` validly says for its type of QP, and refuses what the device lacks.
fn validate(context: &Context, attr: &QpInitEx) -> Result<QpInitEx> {
    let (log, mask, kind) = (&context.log, attr.comp_mask, attr.qp_type);
    log.supported(
        "the QP's comp_mask",
        mask,
        qp_init_mask::PD | qp_init_mask::XRCD | qp_init_mask::SEND_OPS_FLAGS,
    )?;
    match kind {
        qp_type::RC | qp_type::UD | qp_type::XRC_SEND | qp_type::XRC_RECV => {}
        _ => {
            return Err(log.refuse(
                Errno::EOPNOTSUPP,
                format_args!("qp_type {kind} is not RC, UD or XRC"),
            ));
        }
    }
    if let Some(operations) = attr
        .send_ops_flags
        .under(mask, qp_init_mask::SEND_OPS_FLAGS)
    {
        log.supported("send_ops_flags", operations, batch::operations(kind))?;
    }
    let mut valid = QpInitEx {
        qp_context: attr.qp_context,
        qp_type: kind,
        sq_sig_all: attr.sq_sig_all,
        ..QpInitEx::default()
    };
    if kind == qp_type::XRC_RECV {
        let xrcd = log.required(
            "the QP's xrcd",
            attr.xrcd.under(mask, qp_init_mask::XRCD).flatten(),
        )?;
        (valid.comp_mask, valid.xrcd) = (qp_init_mask::XRCD, Masked::new(Some(xrcd)));
        return Ok(valid);
    }
    let domain = log.required(
        "the QP's pd",
        attr.pd.under(mask, qp_init_mask::PD).flatten(),
    )?;
    (valid.comp_mask, valid.pd) = (qp_init_mask::PD, Masked::new(Some(domain)));
    valid.send_cq = Some(log.required("the QP's send_cq", attr.send_cq)?);
    if kind != qp_type::XRC_SEND {
        valid.recv_cq = Some(log.required("the QP's recv_cq", attr.recv_cq)?);
        valid.srq = attr.srq;
    }
    Ok(valid)
}

impl QueuePair {
    /// Creates a QP, and writes its sizes back to `attr`.
    pub fn create(
        context: Ref<Context>,
        attr: &mut QpInitEx,
        extras: Option<&hnsdv_qp_init_attr>,
    ) -> Result<Box<Self>> {
        let mut asked = validate(&context, attr)?;
        let extras = extras.map_or(Ok(Extras::default()), |extras| {
            Extras::read(&context, extras)
        })?;
        let geometry = Geometry::new(
            &context.limits,
            &context.log,
            asked.qp_type,
            asked.srq.is_some(),
            &attr.cap,
        )?;
        if asked.qp_type == qp_type::UD {
            context.needs_hip09("UD QPs")?;
        }
        let borrows = matches!(asked.qp_type, qp_type::RC | qp_type::XRC_SEND)
            && context.pool.as_ref().is_some_and(|pool| {
                extras.dca || pool.takes_unasked(geometry.bytes(), &context.log)
            });
        let mut qp = Self::allocate(context, &asked, &geometry, borrows)?;

        let request = CreateQp {
            buf_addr: qp.buffer.as_ref().map_or(0, Buffer::address),
            sdb_addr: qp.record.address::<SEND_RECORD>(),
            db_addr: if geometry.receive_depth == 0 {
                0
            } else {
                qp.record.address::<RECEIVE_RECORD>()
            },
            log_sq_bb_count: geometry.send_depth.ilog2() as u8,
            log_sq_stride: SEND_WQE_BYTES.ilog2() as u8,
            comp_mask: extras.congestion.0,
            cong_type_flags: extras.congestion.1,
            ..CreateQp::default()
        };
        asked.cap = geometry.request;
        let reply = context.log.kernel(
            "create_qp",
            context
                .library
                .create_qp(&context, &qp.verbs, &mut asked, request),
        )?;
        qp.granted = geometry.grant(asked.cap.max_inline_data);
        if let Err(errno) = qp.adopt(&reply) {
            if context.library.destroy_qp(&qp.verbs).is_err() {
                // The device may still reach the ring and the record.
                std::mem::forget(qp);
            }
            return Err(errno);
        }

        if attr.comp_mask & qp_init_mask::SEND_OPS_FLAGS != 0 && qp.sq.kind != qp_type::XRC_RECV {
            qp.offer_batches();
        }
        if qp.sq.kind != qp_type::XRC_RECV {
            qp.evict(|_| true);
            qp.recv_cq
                .iter()
                .for_each(|cq| cq.forget_number(qp.number()));
            context.qps.insert(qp.number(), &qp);
        }
        attr.cap = qp.granted;
        Ok(qp)
    }

    /// Opens an XRC target that another process may have created.
    pub fn open(context: Ref<Context>, attr: *mut c_void) -> Result<Box<Self>> {
        let asked = QpInitEx {
            qp_type: qp_type::XRC_RECV,
            ..QpInitEx::default()
        };
        let qp = Self::allocate(context, &asked, &Geometry::default(), false)?;
        context.log.kernel(
            "open_qp",
            context.library.open_qp(&context, &qp.verbs, attr),
        )?;
        Ok(qp)
    }

    fn allocate(
        context: Ref<Context>,
        attr: &QpInitEx,
        geometry: &Geometry,
        borrows: bool,
    ) -> Result<Box<Self>> {
        let domain = attr.pd.under(attr.comp_mask, qp_init_mask::PD).flatten();
        // Any thread that needs a ring may take an idle borrower's, so a thread domain is not enough.
        let locked = borrows || domain.is_none_or(|domain| domain.needs_locks());
        let buffer = (!borrows && geometry.bytes() != 0)
            .then(|| Buffer::ring(context.library, geometry.bytes(), domain, Purpose::Qp))
            .transpose()?;
        // A payload that arrives inline needs its WQE, which it may replace or the kernel take.
        let shadowed = context.rq_inline || (borrows && context.regions.is_some());
        let qp = try_box(Self {
            verbs: abi::VerbsQp::default(),
            sq: SendQueue::new(geometry, attr.qp_type, locked, context.doorbell),
            rq: ReceiveQueue::new(geometry, locked, shadowed)?,
            ring: Ring::new(buffer.as_ref()),
            record: context.records.take(context.library)?,
            state: AtomicU32::new(qp_state::RESET),
            closing: AtomicBool::new(false),
            granted: QpCap::default(),
            context,
            send_cq: attr.send_cq.map(Use::new),
            recv_cq: attr.recv_cq.map(Use::new),
            srq: attr.srq.map(Use::new),
            borrower: borrows
                .then(|| try_box(Borrower::new(geometry.bytes())))
                .transpose()?,
            direct_window: None,
            buffer,
            domain: domain.map(Use::new),
        })?;
        // A borrower gets its ids with its ring.
        if !borrows {
            qp.sq.queue.ids.provide()?;
            if geometry.receive_depth != 0 {
                qp.rq.queue.ids.provide()?;
            }
        }
        Ok(qp)
    }

    /// Sets the queues up for what the kernel has granted.
    fn adopt(&mut self, reply: &CreateQpResp) -> Result<()> {
        let context = self.context;
        let mut granted = reply.cap_flags;
        if let Some(borrower) = &mut self.borrower {
            if granted & qp_cap::DCA_ATTACH == 0 {
                return Err(context.log.refuse(
                    Errno::EOPNOTSUPP,
                    format_args!("create_qp: the kernel lends this QP no ring"),
                ));
            }
            borrower.returnable =
                granted & qp_cap::DCA_DETACH != 0 && self.granted.max_recv_wr == 0;
            // A borrowed ring holds other QPs' owner bits, and the QP's number takes the direct ones.
            granted &= !(qp_cap::OWNER_DB | qp_cap::DIRECT_WQE);
        }
        if granted & qp_cap::DIRECT_WQE != 0 && self.sq.kind != qp_type::XRC_RECV {
            let window = Mapping::device(
                context.cmd_fd.get(),
                reply.dwqe_mmap_key,
                DIRECT_WQE_STRIDE as usize,
            );
            self.direct_window = Some(
                context
                    .log
                    .kernel("mapping the direct-WQE window", window)?,
            );
        }
        self.adopt_send_queue(granted & qp_cap::OWNER_DB != 0);
        self.adopt_receive_queue(granted & qp_cap::RQ_RECORD_DB != 0);
        Ok(())
    }

    pub fn destroy(&self) -> Result<()> {
        // No lock is held across the call, which waits for the QP's events to be acknowledged.
        self.set_closing(true);
        if let Err(errno) = self.context.library.destroy_qp(&self.verbs) {
            self.set_closing(false);
            let _held = self.sq.queue.lock.hold();
            if self.has_failed() {
                self.flush();
            }
            return self.context.log.kernel("destroy_qp", Err(errno));
        }
        self.retire();
        Ok(())
    }

    /// Leaves the context's CQs, pool and directory, once the kernel has destroyed the QP.
    pub fn retire(&self) {
        self.evict(|owner| Ref::new(owner).is(self));
    }

    /// Retires the QP that the directory has under this one's number, if `is_meant`.
    fn evict(&self, is_meant: impl FnOnce(&Self) -> bool) {
        let Context {
            qps, qp_numbers, ..
        } = &*self.context;
        qps.evict(qp_numbers, self.number(), is_meant, |owner| {
            owner.forget_completions();
            owner.surrender_ring();
        });
    }

    /// Whoever sends a command for the QP on its own accord holds the send queue's lock meanwhile.
    fn set_closing(&self, closing: bool) {
        let _held = self.sq.queue.lock.hold();
        self.closing.store(closing, Relaxed);
    }

    pub(super) fn forget_completions(&self) {
        let second = self.recv_cq.as_ref().filter(|cq| {
            self.send_cq
                .as_ref()
                .is_none_or(|first| !first.get().is(cq))
        });
        for cq in self.send_cq.iter().chain(second) {
            cq.forget_qp(self);
        }
    }
}
