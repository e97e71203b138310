//! The operations of a context: each converts between C's conventions and one method.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::{created, free_context, status};
use crate::abi::{
    self, AhAttr, AsyncEvent, CqInit, DeviceAttr, Masked, MwBind, ParentInit, QpAttr, QpInit,
    QpInitEx,
};
use crate::abi::{SrqAttr, SrqInit, SrqInitEx, TdInit, Wc, qp_init_mask, rereg, srq_mask};
use crate::address::AddressHandle;
use crate::context::Opened;
use crate::cq::CompletionQueue;
use crate::domain::{Domain, ThreadDomain, XrcDomain};
use crate::memory::{Handle, Ref};
use crate::qp::{QueuePair, post_recv, post_send};
use crate::region::{Region, Window};
use crate::srq::{SharedQueue, post_srq_recv};

/// An argument that only libibverbs looks into.
type Opaque = *mut c_void;
type New<T> = Option<Handle<T>>;

/// Defines operations under their names in `verbs_context_ops`, and `find` for those and `also`.
macro_rules! operations {
    (also $($other:ident),*; $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(extern "C" fn $name($($argument: $type),*) $(-> $result)? $body)*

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
    also free_context, poll_cq, post_recv, post_send, post_srq_recv, query_device_ex;

    fn query_port(context: &Opened, port: u8, attr: Opaque) -> c_int {
        status(context.get().library.query_port(&context.verbs, port, attr))
    }
    fn async_event(_context: &Opened, event: &AsyncEvent) {
        event.failed_qp().into_iter().for_each(QueuePair::check_for_failure);
    }

    fn alloc_pd(context: &Opened) -> New<Domain> {
        created(Domain::allocate(context.get()))
    }
    fn alloc_parent_domain(context: &Opened, attr: &ParentInit) -> New<Domain> {
        created(Domain::allocate_parent(context.get(), attr))
    }
    fn dealloc_pd(domain: Handle<Domain>) -> c_int {
        status(domain.free_after(Domain::destroy))
    }
    fn alloc_td(context: &Opened, attr: &TdInit) -> New<ThreadDomain> {
        created(ThreadDomain::allocate(context.get(), attr))
    }
    fn dealloc_td(domain: Handle<ThreadDomain>) -> c_int {
        status(domain.free_after(ThreadDomain::destroy))
    }
    fn open_xrcd(context: &Opened, attr: Opaque) -> New<XrcDomain> {
        created(XrcDomain::open(context.get(), attr))
    }
    fn close_xrcd(domain: Handle<XrcDomain>) -> c_int {
        status(domain.free_after(XrcDomain::close))
    }

    fn reg_mr(domain: &Domain, start: Opaque, length: usize, iova: u64, access: c_int) -> New<Region> {
        created(Region::register(domain, start, length, iova, access))
    }
    fn rereg_mr(region: &Region, what: u32, domain: Masked<Option<Ref<Domain>>>, start: Opaque, length: usize, access: c_int) -> c_int {
        status(region.change(what, domain.under(what, rereg::PD).flatten().as_deref(), start, length, access))
    }
    fn dereg_mr(region: Handle<Region>) -> c_int {
        status(region.free_after(Region::deregister))
    }
    fn alloc_mw(domain: &Domain, kind: u32) -> New<Window> {
        created(Window::allocate(domain, kind))
    }
    fn bind_mw(qp: &QueuePair, window: &Window, bind: &MwBind) -> c_int {
        status(window.bind(qp, bind))
    }
    fn dealloc_mw(window: Handle<Window>) -> c_int {
        status(window.free_after(Window::free))
    }

    fn create_cq(context: &Opened, cqe: u32, channel: Opaque, comp_vector: u32) -> New<CompletionQueue> {
        create_cq_ex(context, &CqInit { cqe, channel, comp_vector, ..CqInit::default() })
    }
    fn create_cq_ex(context: &Opened, attr: &CqInit) -> New<CompletionQueue> {
        created(CompletionQueue::create(context.get(), attr))
    }
    fn modify_cq(cq: &CompletionQueue, attr: Opaque) -> c_int {
        status(cq.modify(attr))
    }
    fn req_notify_cq(cq: &CompletionQueue, solicited_only: c_int) -> c_int {
        cq.arm(solicited_only != 0);
        0
    }
    fn cq_event(cq: &CompletionQueue) {
        cq.count_event();
    }
    fn destroy_cq(cq: Handle<CompletionQueue>) -> c_int {
        status(cq.free_after(CompletionQueue::destroy))
    }

    fn create_srq(domain: Ref<Domain>, attr: &mut SrqInit) -> New<SharedQueue> {
        let (srq_context, pd) = (attr.srq_context, Masked::new(Some(domain)));
        let mut extended = SrqInitEx { srq_context, attr: attr.attr, comp_mask: srq_mask::PD, pd, ..SrqInitEx::default() };
        created(SharedQueue::create(domain.context, &mut extended)).inspect(|_| attr.attr = extended.attr)
    }
    fn create_srq_ex(context: &Opened, attr: &mut SrqInitEx) -> New<SharedQueue> {
        created(SharedQueue::create(context.get(), attr))
    }
    fn modify_srq(srq: &SharedQueue, attr: Opaque, mask: c_int) -> c_int {
        status(srq.modify(attr, mask))
    }
    fn query_srq(srq: &SharedQueue, attr: &mut SrqAttr) -> c_int {
        status(srq.query(attr))
    }
    fn get_srq_num(srq: &SharedQueue, number: &mut MaybeUninit<u32>) -> c_int {
        number.write(srq.number);
        0
    }
    fn destroy_srq(srq: Handle<SharedQueue>) -> c_int {
        status(srq.free_after(SharedQueue::destroy))
    }

    fn create_qp(domain: Ref<Domain>, attr: &mut QpInit) -> New<QueuePair> {
        let QpInit { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
        let (comp_mask, pd) = (qp_init_mask::PD, Masked::new(Some(domain)));
        let mut extended = QpInitEx { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, comp_mask, pd, ..QpInitEx::default() };
        created(QueuePair::create(domain.context, &mut extended, None)).inspect(|_| attr.cap = extended.cap)
    }
    fn create_qp_ex(context: &Opened, attr: &mut QpInitEx) -> New<QueuePair> {
        created(QueuePair::create(context.get(), attr, None))
    }
    fn open_qp(context: &Opened, attr: Opaque) -> New<QueuePair> {
        created(QueuePair::open(context.get(), attr))
    }
    fn modify_qp(qp: &QueuePair, attr: &QpAttr, mask: c_int) -> c_int {
        status(qp.modify(attr, mask))
    }
    fn query_qp(qp: &QueuePair, attr: &mut QpAttr, mask: c_int, init: &mut abi::QpInit) -> c_int {
        status(qp.query(attr, mask, init))
    }
    fn destroy_qp(qp: Handle<QueuePair>) -> c_int {
        status(qp.free_after(QueuePair::destroy))
    }

    fn create_ah(domain: &Domain, attr: &AhAttr) -> New<AddressHandle> {
        created(AddressHandle::create(domain, attr))
    }
    fn destroy_ah(address: Handle<AddressHandle>) -> c_int {
        status(address.free_after(AddressHandle::destroy))
    }
}

unsafe extern "C" fn poll_cq(
    cq: &CompletionQueue,
    count: c_int,
    output: NonNull<MaybeUninit<Wc>>,
) -> c_int {
    if count <= 0 {
        return 0;
    }
    // SAFETY: the application has room for `count` completions.
    cq.poll(unsafe { std::slice::from_raw_parts_mut(output.as_ptr(), count as usize) })
}

/// `attr` may go on beyond the part that we know, so it stays a pointer.
unsafe extern "C" fn query_device_ex(
    context: &Opened,
    input: Opaque,
    attr: *mut DeviceAttr,
    size: usize,
) -> c_int {
    status(
        context
            .get()
            .library
            .query_device(&context.verbs, input, attr, size)
            .map(|firmware| {
                let [patch, minor, major, _] =
                    [0, 1, 2, 3].map(|part| (firmware >> (part * u16::BITS)) as u16);
                // SAFETY: libibverbs has checked `size`, and filled the structure.
                let text = unsafe { &mut (*attr).fw_ver };
                // Three 16-bit numbers always fit.
                let _ = write!(&mut text[..], "{major}.{minor}.{patch:03}\0");
            }),
    )
}
