//! Creates and connects the two ends of a loopback.

use std::ffi::c_int;
use std::{io, mem, ptr};

use anyhow::{Context as _, Result};

use super::device::PORT;
use super::{Context, Owned, Route, check, sys};

/// 4.096 us << 16, about a quarter of a second.
const ACK_TIMEOUT: u8 = 16;
/// 7 would mean for ever, for RNR.
const RETRIES: u8 = 6;
/// 0.64 ms.
const RNR_DELAY: u8 = 12;
pub(super) const QKEY: u32 = 0x0686_e731;

pub(super) const ACCESS: u32 = sys::IBV_ACCESS_LOCAL_WRITE
    | sys::IBV_ACCESS_REMOTE_WRITE
    | sys::IBV_ACCESS_REMOTE_READ
    | sys::IBV_ACCESS_REMOTE_ATOMIC;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Rc,
    /// RC, with the responder's receives in an SRQ.
    Srq,
    Ud,
    Xrc,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    /// `ibv_post_send` and `ibv_poll_cq`.
    Classic,
    /// `ibv_wr_*` and `ibv_start_poll`.
    Extended,
}

/// What kind of loopback to make.
#[derive(Clone, Copy)]
pub struct Shape {
    pub transport: Transport,
    pub api: Api,
    /// The inline bytes to ask for.
    pub inline: u32,
    /// Whether the requester has a receive queue too.
    pub both_ways: bool,
}

impl Shape {
    /// The depth of every queue, and the least that the device has.
    pub const DEPTH: usize = 64;
    pub const SGES: usize = 4;
    pub const RECEIVE_SGES: usize = 2;

    pub const RC: Self = Self {
        transport: Transport::Rc,
        api: Api::Classic,
        // The most that HIP08 takes.
        inline: 32,
        both_ways: false,
    };
}

/// Fields drop from first to last: children before their parents.
pub(super) struct End {
    pub qp: Owned<sys::ibv_qp>,
    pub srq: Option<Owned<sys::ibv_srq>>,
    _xrcd: Option<Owned<sys::ibv_xrcd>>,
    pub cq: Owned<sys::ibv_cq>,
    pub inline: u32,
    pub sges: u32,
}

// SAFETY: verbs on one object may be called from several threads at once, unless it has a thread
// domain, which these have not.
unsafe impl Sync for End {}

/// Calls a method of `verbs_context`. Old providers fail some of them without setting `errno`.
///
/// # Safety
/// As for [`Owned::new`], and `attr` is valid.
unsafe fn create<Attr, T>(
    context: &Context,
    method: Option<sys::Create<Attr, T>>,
    attr: &mut Attr,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
) -> io::Result<Owned<T>> {
    // SAFETY: the caller's promise, and `errno` is this thread's own.
    unsafe {
        *libc::__errno_location() = libc::EOPNOTSUPP;
        Owned::new(
            method.map_or(ptr::null_mut(), |method| method(context.raw(), attr)),
            destroy,
        )
    }
}

impl End {
    /// # Safety
    /// `context` and `pd` outlive the result.
    pub unsafe fn new(
        context: &Context,
        pd: &Owned<sys::ibv_pd>,
        shape: Shape,
        responds: bool,
    ) -> Result<Self> {
        let kind = match (shape.transport, responds) {
            (Transport::Rc | Transport::Srq, _) => sys::IBV_QPT_RC,
            (Transport::Ud, _) => sys::IBV_QPT_UD,
            (Transport::Xrc, false) => sys::IBV_QPT_XRC_SEND,
            (Transport::Xrc, true) => sys::IBV_QPT_XRC_RECV,
        };
        // SAFETY: the caller's promise. Locals drop in reverse, and zeroes are valid attributes.
        unsafe {
            let cq = new_cq(context, shape.api).context("cannot create a CQ")?;
            let xrcd = (kind == sys::IBV_QPT_XRC_RECV).then(|| new_xrcd(context));
            let xrcd = xrcd.transpose().context("cannot open an XRC domain")?;
            let shares = responds && matches!(shape.transport, Transport::Srq | Transport::Xrc);
            let srq = shares.then(|| new_srq(context, pd, &cq, xrcd.as_ref()));
            let srq = srq.transpose().context("cannot create an SRQ")?;

            let receives = u32::from(srq.is_none() && (responds || shape.both_ways));
            // Old C providers take no more inline data than would fill the SGEs.
            let for_inline = if context.has_our_provider() {
                0
            } else {
                shape.inline / 16
            };
            let mut attr = sys::ibv_qp_init_attr_ex {
                qp_type: kind,
                cap: sys::ibv_qp_cap {
                    max_send_wr: Shape::DEPTH as u32,
                    max_recv_wr: receives * Shape::DEPTH as u32,
                    max_send_sge: for_inline.max(Shape::SGES as u32),
                    max_recv_sge: receives * Shape::RECEIVE_SGES as u32,
                    max_inline_data: shape.inline,
                },
                ..mem::zeroed()
            };
            if let Some(xrcd) = &xrcd {
                (attr.comp_mask, attr.xrcd) = (sys::IBV_QP_INIT_ATTR_XRCD, xrcd.raw());
            } else {
                (attr.comp_mask, attr.pd) = (sys::IBV_QP_INIT_ATTR_PD, pd.raw());
                (attr.send_cq, attr.recv_cq) = (cq.raw(), cq.raw());
                attr.srq = srq.as_ref().map_or(ptr::null_mut(), Owned::raw);
                if shape.api == Api::Extended {
                    attr.comp_mask |= sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
                    attr.send_ops_flags = operations(shape.transport).into();
                }
            }
            let qp = new_qp(context, &mut attr).context("cannot create a QP")?;
            Ok(Self {
                qp,
                srq,
                _xrcd: xrcd,
                cq,
                inline: attr.cap.max_inline_data,
                sges: attr.cap.max_send_sge,
            })
        }
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.qp.raw()).qp_num }
    }

    pub fn connect(&self, peer: &Self, transport: Transport, route: &Route) -> Result<()> {
        const PLACE: u32 = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT;
        const RTR: u32 =
            sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        const RESPONDER: u32 = sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
        const REQUESTER: u32 = sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        let (init, rts) = (PLACE | sys::IBV_QP_ACCESS_FLAGS, sys::IBV_QP_SQ_PSN);
        let masks: &[u32] = match transport {
            Transport::Rc | Transport::Srq => &[init, RTR | RESPONDER, rts | REQUESTER],
            Transport::Ud => &[PLACE | sys::IBV_QP_QKEY, 0, rts],
            Transport::Xrc if self.srq.is_some() => &[init, RTR | RESPONDER],
            Transport::Xrc => &[init, RTR, rts | REQUESTER],
        };
        let mut attr = sys::ibv_qp_attr {
            path_mtu: route.mtu,
            qkey: QKEY,
            dest_qp_num: peer.number(),
            qp_access_flags: ACCESS,
            ah_attr: route.address(),
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: RNR_DELAY,
            port_num: PORT,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            // SAFETY: zeroes are valid attributes.
            ..unsafe { mem::zeroed() }
        };
        let states = [
            ("INIT", sys::IBV_QPS_INIT),
            ("RTR", sys::IBV_QPS_RTR),
            ("RTS", sys::IBV_QPS_RTS),
        ];
        for ((name, state), mask) in states.into_iter().zip(masks) {
            attr.qp_state = state;
            self.modify(&mut attr, *mask)
                .with_context(|| format!("cannot move a QP to {name}"))?;
        }
        Ok(())
    }

    pub fn fail(&self) -> Result<()> {
        self.stop(sys::IBV_QPS_ERR)
            .context("cannot move a QP to ERR")
    }

    pub fn reset(&self) -> Result<()> {
        self.stop(sys::IBV_QPS_RESET).context("cannot reset a QP")
    }

    fn stop(&self, qp_state: u32) -> io::Result<()> {
        // SAFETY: zeroes are valid attributes.
        let mut attr = sys::ibv_qp_attr {
            qp_state,
            ..unsafe { mem::zeroed() }
        };
        self.modify(&mut attr, 0)
    }

    fn modify(&self, attr: &mut sys::ibv_qp_attr, mask: u32) -> io::Result<()> {
        // SAFETY: the QP is live.
        check(unsafe { sys::ibv_modify_qp(self.qp.raw(), attr, sys::IBV_QP_STATE | mask) })
    }
}

fn operations(transport: Transport) -> u32 {
    match transport {
        Transport::Ud => sys::IBV_QP_EX_WITH_SEND,
        _ => {
            sys::IBV_QP_EX_WITH_SEND
                | sys::IBV_QP_EX_WITH_RDMA_WRITE
                | sys::IBV_QP_EX_WITH_RDMA_READ
                | sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
                | sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        }
    }
}

// Each of these has `End::new`'s condition for what it is given.

unsafe fn new_cq(context: &Context, api: Api) -> io::Result<Owned<sys::ibv_cq>> {
    // SAFETY: the caller's promise, and zeroes are valid attributes.
    unsafe {
        if api == Api::Classic {
            let none = ptr::null_mut();
            let cq = sys::ibv_create_cq(context.raw(), Shape::DEPTH as c_int, none, none, 0);
            return Owned::new(cq, sys::ibv_destroy_cq);
        }
        let mut attr = sys::ibv_cq_init_attr_ex {
            cqe: Shape::DEPTH as u32,
            wc_flags: sys::IBV_WC_EX_WITH_BYTE_LEN.into(),
            ..mem::zeroed()
        };
        create(
            context,
            context.extended().create_cq_ex,
            &mut attr,
            sys::ibv_destroy_cq,
        )
    }
}

unsafe fn new_xrcd(context: &Context) -> io::Result<Owned<sys::ibv_xrcd>> {
    let close = context.extended().close_xrcd;
    let close = close.ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))?;
    let mut attr = sys::ibv_xrcd_init_attr {
        comp_mask: sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS,
        fd: -1,
        oflags: libc::O_CREAT,
    };
    // SAFETY: the caller's promise.
    unsafe { create(context, context.extended().open_xrcd, &mut attr, close) }
}

unsafe fn new_srq(
    context: &Context,
    pd: &Owned<sys::ibv_pd>,
    cq: &Owned<sys::ibv_cq>,
    xrcd: Option<&Owned<sys::ibv_xrcd>>,
) -> io::Result<Owned<sys::ibv_srq>> {
    // SAFETY: the caller's promise, and zeroes are valid attributes.
    unsafe {
        let mut attr: sys::ibv_srq_init_attr_ex = mem::zeroed();
        (attr.attr.max_wr, attr.attr.max_sge) = (Shape::DEPTH as u32, Shape::RECEIVE_SGES as u32);
        let Some(xrcd) = xrcd else {
            return Owned::new(
                sys::ibv_create_srq(pd.raw(), &mut attr),
                sys::ibv_destroy_srq,
            );
        };
        attr.comp_mask = sys::IBV_SRQ_INIT_ATTR_TYPE
            | sys::IBV_SRQ_INIT_ATTR_PD
            | sys::IBV_SRQ_INIT_ATTR_XRCD
            | sys::IBV_SRQ_INIT_ATTR_CQ;
        (attr.srq_type, attr.pd, attr.xrcd, attr.cq) =
            (sys::IBV_SRQT_XRC, pd.raw(), xrcd.raw(), cq.raw());
        create(
            context,
            context.extended().create_srq_ex,
            &mut attr,
            sys::ibv_destroy_srq,
        )
    }
}

unsafe fn new_qp(
    context: &Context,
    attr: &mut sys::ibv_qp_init_attr_ex,
) -> io::Result<Owned<sys::ibv_qp>> {
    // SAFETY: the caller's promise, and that is the direct verb's prototype.
    unsafe {
        if context.has_pool {
            let create = context.direct_verb::<sys::hnsdv_create_qp>(c"hnsdv_create_qp")?;
            let mut borrowing = sys::hnsdv_qp_init_attr {
                comp_mask: sys::HNSDV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
                create_flags: sys::HNSDV_QP_CREATE_ENABLE_DCA_MODE,
                ..mem::zeroed()
            };
            Owned::new(
                create(context.raw(), attr, &mut borrowing),
                sys::ibv_destroy_qp,
            )
        } else if attr.comp_mask == sys::IBV_QP_INIT_ATTR_PD {
            Owned::new(sys::ibv_create_qp(attr.pd, attr), sys::ibv_destroy_qp)
        } else {
            create(
                context,
                context.extended().create_qp_ex,
                attr,
                sys::ibv_destroy_qp,
            )
        }
    }
}
