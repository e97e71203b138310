//! The operations of a context: each converts between C's conventions and one method.
//!
//! # Safety
//!
//! Every operation here needs live objects of this provider, and pointers as its verb's manual page asks.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::mem::MaybeUninit;

use super::{OpenContext, free_context, or_errno, status};
use crate::abi::*;
use crate::ah::Ah;
use crate::cq::Cq;
use crate::domain::{Pd, Td, Xrcd};
use crate::heap::{Handle, Ref};
use crate::libibverbs::DmaBufPart;
use crate::mr::Mr;
use crate::mw::Mw;
use crate::qp::{Qp, post_recv, post_send};
use crate::queue::recv_wqe::Bad;
use crate::srq::Srq;

/// An argument that only libibverbs looks into.
type Opaque = *mut c_void;
type New<T> = Option<Handle<T>>;
type Output<'a, T> = &'a mut MaybeUninit<T>;

/// Our operation of this name, for a context that has a DCA pool.
pub fn find_with_pool(name: &str) -> Option<*const ()> {
    extern "C" fn post_srq_recv(srq: &Srq, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
        srq.reclaim_rings();
        srq.ring.post(list, bad)
    }
    match name {
        "post_srq_recv" => Some(post_srq_recv as *const ()),
        _ => find(name),
    }
}

/// Returns 0. That is hidden from the optimiser, which would otherwise keep a register for it in every poll.
#[cold]
#[inline(never)]
extern "C" fn poll_for_none() -> c_int {
    std::hint::black_box(0)
}

/// Defines operations under their names in `verbs_context_ops`, and `find` for those and `also`.
macro_rules! operations {
    (also $($other:ident),*; $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(#[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: each body needs only its verb's arguments to be as the manual page asks. libibverbs
            // passes on the application's, and calls us only for objects of our own contexts.
            unsafe { $body }
        })*

        /// Our operation of this name. libibverbs answers EOPNOTSUPP for the others.
        pub fn find(name: &str) -> Option<*const ()> {
            match name {
                $(stringify!($other) => Some($other as *const ()),)*
                $(stringify!($name) => Some($name as *const ()),)*
                _ => None,
            }
        }
    };
}

operations! {
    also free_context, post_recv, post_send;

    // The application's `attr` may be larger than `DeviceAttr`, so it stays a raw pointer.
    fn query_device_ex(opened: &OpenContext, input: Opaque, attr: *mut DeviceAttr, size: usize) -> c_int {
        opened.context.reclaim_rings();
        let firmware = opened.context.library.query_device(&opened.verbs, input, attr, size);
        status(firmware.map(|firmware| {
            let [patch, minor, major] = [0, 1, 2].map(|part| (firmware >> (part * u16::BITS)) as u16);
            // libibverbs has checked `size`, and filled the structure. Three 16-bit numbers always fit.
            let _ = write!((*attr).fw_ver.as_mut_slice(), "{major}.{minor}.{patch:03}\0");
        }))
    }
    fn query_port(opened: &OpenContext, port: u8, attr: Opaque) -> c_int {
        opened.context.reclaim_rings();
        status(opened.context.library.query_port(&opened.verbs, port, attr))
    }
    // The event's QP cannot be freed until the event is acknowledged.
    fn async_event(opened: &OpenContext, event: &AsyncEvent) {
        if event.is_device_fatal() {
            opened.context.device_state.mark_gone();
        }
        if let Some(qp) = event.failed_qp().and_then(|qp| Ref::<Qp>::from_c(qp)) {
            qp.check_for_failure();
        }
    }

    fn alloc_pd(opened: &OpenContext) -> New<Pd> {
        or_errno(Pd::allocate(opened.context()))
    }
    fn alloc_parent_domain(opened: &OpenContext, attr: &ParentInit) -> New<Pd> {
        or_errno(Pd::allocate_parent(opened.context(), attr))
    }
    fn dealloc_pd(pd: Handle<Pd>) -> c_int {
        status(pd.destroy())
    }
    fn alloc_td(opened: &OpenContext, attr: &TdInit) -> New<Td> {
        or_errno(Td::allocate(opened.context(), attr))
    }
    fn dealloc_td(td: Handle<Td>) -> c_int {
        status(td.destroy())
    }
    fn open_xrcd(opened: &OpenContext, attr: Opaque) -> New<Xrcd> {
        or_errno(Xrcd::open(opened.context(), attr))
    }
    fn close_xrcd(xrcd: Handle<Xrcd>) -> c_int {
        status(xrcd.destroy())
    }

    fn reg_mr(pd: Ref<Pd>, start: Opaque, length: usize, iova: u64, access: Access) -> New<Mr> {
        pd.context.reclaim_rings();
        or_errno(Mr::register(pd, start, length, iova, access))
    }
    fn reg_dmabuf_mr(pd: Ref<Pd>, offset: u64, length: usize, iova: u64, fd: c_int, access: Access) -> New<Mr> {
        pd.context.reclaim_rings();
        or_errno(Mr::register_dmabuf(pd, DmaBufPart { fd, offset, length }, iova, access))
    }
    fn rereg_mr(mr: &Mr, what: Rereg, pd: MaybeSet<Option<Ref<Pd>>>, start: Opaque, length: usize, access: Access) -> c_int {
        status(mr.change(what, pd.read_if(what, Rereg::PD).flatten(), start, length, access))
    }
    fn dereg_mr(mr: Handle<Mr>) -> c_int {
        status(mr.destroy())
    }
    fn alloc_mw(pd: Ref<Pd>, kind: MwType) -> New<Mw> {
        or_errno(Mw::allocate(pd, kind))
    }
    fn bind_mw(qp: &Qp, mw: &Mw, bind: &MwBind) -> c_int {
        status(mw.bind(qp, bind))
    }
    fn dealloc_mw(mw: Handle<Mw>) -> c_int {
        status(mw.destroy())
    }

    fn create_cq(opened: &OpenContext, cqe: u32, channel: Opaque, comp_vector: u32) -> New<Cq> {
        create_cq_ex(opened, &CqInit { cqe, channel, comp_vector, ..CqInit::default() })
    }
    fn create_cq_ex(opened: &OpenContext, attr: &CqInit) -> New<Cq> {
        or_errno(Cq::create(opened.context(), attr))
    }
    fn modify_cq(cq: &Cq, attr: Opaque) -> c_int {
        status(cq.modify(attr))
    }
    fn resize_cq(cq: &Cq, cqe: c_int) -> c_int {
        status(cq.resize(cqe as u32))
    }
    fn poll_cq(cq: &Cq, count: c_int, output: *mut MaybeUninit<Wc>) -> c_int {
        if count <= 0 { poll_for_none() } else { cq.poll(std::slice::from_raw_parts_mut(output, count as usize)) }
    }
    fn req_notify_cq(cq: &Cq, solicited_only: c_int) -> c_int {
        cq.arm(solicited_only != 0);
        0
    }
    fn cq_event(cq: &Cq) {
        cq.count_event();
    }
    fn destroy_cq(cq: Handle<Cq>) -> c_int {
        status(cq.destroy())
    }

    fn create_srq(pd: Ref<Pd>, attr: &mut SrqInit) -> New<Srq> {
        let (srq_context, context, pd) = (attr.srq_context, pd.context, MaybeSet::new(pd.to_c()));
        let mut extended = SrqInitEx { srq_context, attr: attr.attr, comp_mask: SrqMask::PD, pd, ..SrqInitEx::default() };
        or_errno(Srq::create(&context, &mut extended)).inspect(|_| attr.attr = extended.attr)
    }
    fn create_srq_ex(opened: &OpenContext, attr: &mut SrqInitEx) -> New<Srq> {
        or_errno(Srq::create(&opened.context, attr))
    }
    fn modify_srq(srq: &Srq, attr: Opaque, mask: c_int) -> c_int {
        status(srq.modify(attr, mask))
    }
    fn query_srq(srq: &Srq, attr: Output<'_, SrqAttr>) -> c_int {
        status(srq.query(attr))
    }
    fn get_srq_num(srq: &Srq, number: Output<'_, u32>) -> c_int {
        number.write(srq.ring.number());
        0
    }
    fn post_srq_recv(srq: &Srq, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
        srq.ring.post(list, bad)
    }
    fn destroy_srq(srq: Handle<Srq>) -> c_int {
        status(srq.destroy())
    }

    fn create_qp(pd: Ref<Pd>, attr: &mut QpInit) -> New<Qp> {
        let QpInit { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
        let (comp_mask, context, pd) = (QpInitMask::PD, pd.context, MaybeSet::new(pd.to_c()));
        let mut extended = QpInitEx { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, comp_mask, pd, ..QpInitEx::default() };
        or_errno(Qp::create(context, &mut extended, None)).inspect(|_| attr.cap = extended.cap)
    }
    fn create_qp_ex(opened: &OpenContext, attr: &mut QpInitEx) -> New<Qp> {
        or_errno(Qp::create(opened.context(), attr, None))
    }
    fn open_qp(opened: &OpenContext, attr: Opaque) -> New<Qp> {
        or_errno(Qp::open(opened.context(), attr))
    }
    fn modify_qp(qp: &Qp, attr: &QpAttr, mask: QpMask) -> c_int {
        status(qp.modify(attr, mask))
    }
    fn query_qp(qp: &Qp, attr: Output<'_, QpAttr>, mask: QpMask, init: Output<'_, QpInit>) -> c_int {
        status(qp.query(attr, mask, init))
    }
    fn destroy_qp(qp: Handle<Qp>) -> c_int {
        status(qp.destroy())
    }

    fn create_ah(pd: Ref<Pd>, attr: &AhAttr) -> New<Ah> {
        or_errno(Ah::create(pd, attr))
    }
    fn destroy_ah(ah: Handle<Ah>) -> c_int {
        status(ah.destroy())
    }
}
