//! Creating, opening and destroying queue pairs.

use std::sync::{Arc, Weak};

use hns_core::verbs::{QpCap, QpType};
use hns_core::{Errno, QpInit, Result};
use hns_kernel_abi::hns::qp_cap;
use hns_kernel_abi::uverbs::{self as abi, qp_type};

use super::cq::Cq;
use super::memory::Pd;
use super::srq::Srq;
use super::xrcd::{Domain, Xrcd};
use crate::linux::uverbs::call::{Call, parse};
use crate::linux::uverbs::ensure;
use crate::linux::uverbs::events::{EventTarget, Subscription};
use crate::linux::uverbs::handles::{Use, use_of};
use crate::linux::uverbs::mmap::Window;
use crate::platform::Native;

/// A QP itself. An XRC target can have handles in several processes, and goes with the last.
pub struct Shared {
    pub qp: hns_core::Qp<Native>,
    pub kind: QpType,
    /// The `qp_cap` bits that its creator was told of.
    pub granted: u64,
    domain: Option<Arc<Domain>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(domain) = &self.domain {
            domain.targets.lock().remove(&self.qp.number());
        }
    }
}

/// One handle to a QP.
pub struct Qp {
    // This goes first, since the next QP with the same number has the same window.
    _window: Option<Window>,
    pub shared: Arc<Shared>,
    /// Events go to the handle that created the QP.
    events: Option<Subscription>,
    _uses: Vec<Use>,
}

pub fn create(
    call: &mut Call,
    request: &abi::ExCreateQp,
    event_target: EventTarget,
) -> Result<abi::CreateQpResp> {
    ensure(qp_type::ALL.contains(&request.qp_type), Errno::EINVAL)?;
    let kind = QpType::try_from(u32::from(request.qp_type))?;
    ensure(
        request.comp_mask == 0 && request.create_flags == 0,
        Errno::EOPNOTSUPP,
    )?;
    let sends = kind != QpType::XrcTarget;
    let receives = sends && kind != QpType::XrcInitiator;

    let handles = call.handles();
    // A target has no PD, and names its domain in that field.
    let domain = handles.read_if::<Xrcd>(!sends, request.pd_handle)?;
    let pd = handles.read_if::<Pd>(sends, request.pd_handle)?;
    let send_cq = handles.read_if::<Cq>(sends, request.send_cq_handle)?;
    let recv_cq = handles.read_if::<Cq>(receives, request.recv_cq_handle)?;
    let has_srq = receives && request.is_srq != 0;
    let srq = handles.read_if::<Srq>(has_srq, request.srq_handle)?;
    ensure(
        srq.as_ref().is_none_or(|queue| !queue.is_xrc),
        Errno::EINVAL,
    )?;

    let events = event_target.subscribe(call);
    let init = QpInit {
        kind,
        pd: pd.as_deref(),
        xrcd: domain.as_ref().map(|domain| &domain.0.xrcd),
        send_cq: send_cq.as_ref().map(|queue| &queue.cq),
        recv_cq: recv_cq.as_ref().map(|queue| &queue.cq),
        srq: srq.as_ref().map(|queue| &queue.srq),
        cap: QpCap {
            max_send_wr: request.max_send_wr,
            max_recv_wr: if receives { request.max_recv_wr } else { 0 },
            max_send_sge: request.max_send_sge,
            max_recv_sge: if receives { request.max_recv_sge } else { 0 },
            max_inline_data: request.max_inline_data,
        },
        signal_all: request.sq_sig_all != 0,
        cookie: events.cookie,
    };
    let payload = parse(&call.payload)?;
    let (qp, mut reply) = call
        .driver()
        .create_qp(init, sends.then(|| call.user(&payload)).transpose()?)?;
    let card = &call.uverbs.machine.card;
    let (is_c, dialect) = (call.file.has_c_provider(call.task), call.uverbs.dialect);
    card.with(|model, _| model.set_vendor_qp(qp.number(), is_c && !dialect.strict_for_all));
    // C libhns overruns a direct-WQE window on any processor but Arm.
    let may_have_window = !is_c || cfg!(target_arch = "aarch64") || dialect.windows_for_all;
    let window = qp
        .direct_wqe()
        .filter(|_| may_have_window)
        .map(|leave| Window::offer(&call.file.windows, leave.offset()));
    if window.is_none() {
        reply.cap_flags &= !qp_cap::DIRECT_WQE;
    }
    reply.dwqe_mmap_key = window.as_ref().map_or(0, Window::key);
    call.reply_payload(&reply)?;

    let (qpn, granted) = (qp.number(), qp.cap());
    let shared = Arc::new(Shared {
        qp,
        kind,
        granted: reply.cap_flags,
        domain: domain.as_ref().map(|it| Arc::clone(&it.0)),
    });
    if let Some(domain) = &shared.domain {
        domain.targets.lock().insert(qpn, Arc::downgrade(&shared));
    }
    let uses = [
        srq.as_ref().map(use_of),
        send_cq.as_ref().map(use_of),
        recv_cq.as_ref().map(use_of),
        pd.as_ref().map(use_of),
        domain.as_ref().map(use_of),
    ];
    let uses = uses.into_iter().flatten().collect();
    Ok(abi::CreateQpResp {
        qp_handle: call.create(Qp {
            _window: window,
            shared,
            events: Some(events),
            _uses: uses,
        }),
        qpn,
        max_send_wr: granted.max_send_wr,
        max_recv_wr: granted.max_recv_wr,
        max_send_sge: granted.max_send_sge,
        max_recv_sge: granted.max_recv_sge,
        max_inline_data: granted.max_inline_data,
        reserved: 0,
    })
}

pub fn open(call: &mut Call, request: &abi::OpenQp) -> Result<abi::CreateQpResp> {
    ensure(request.qp_type == qp_type::XRC_TGT, Errno::EINVAL)?;
    let domain = call
        .handles()
        .read::<Xrcd>(request.pd_handle)
        .map_err(|_| Errno::EINVAL)?;
    let shared = domain
        .0
        .targets
        .lock()
        .get(&request.qpn)
        .and_then(Weak::upgrade)
        .ok_or(Errno::EINVAL)?;
    let qp_handle = call.create(Qp {
        _window: None,
        shared,
        events: None,
        _uses: vec![use_of(&domain)],
    });
    Ok(abi::CreateQpResp {
        qp_handle,
        qpn: request.qpn,
        ..Default::default()
    })
}

pub fn destroy(call: &Call, handle: u32) -> Result<abi::DestroyQpResp> {
    let qp = call.handles().remove::<Qp>(handle)?;
    if let Some(openeuler) = &call.uverbs.openeuler {
        openeuler.stop(call, &qp.shared);
    }
    let events_reported = qp
        .events
        .as_ref()
        .map_or(0, |events| events.end().asynchronous);
    Ok(abi::DestroyQpResp { events_reported })
}
