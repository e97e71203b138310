//! A context with a PD and a CQ, and a hand that writes completions.

use std::ffi::c_int;
use std::fs::File;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::OnceLock;

use hns_hw::Layout;
use hns_hw::cqe::Cqe;

use super::kernel::{self, STATUS_AREA, STATUS_BYTES, Traits};
use crate::abi::hnsdv::{hnsdv_context_attr, hnsdv_qp_init_attr};
use crate::abi::{
    self, CqInit, Masked, QpAttr, QpCap, QpInitEx, Sge, Wc, qp_init_mask, qp_mask, qp_state,
};
use crate::context::Context;
use crate::cq::CompletionQueue;
use crate::domain::Domain;
use crate::memory::Ref;
use crate::qp::{QueuePair, post_send};
use crate::srq::SharedQueue;
use crate::sync::{Acquire, AtomicU32, Mutex, Release};

pub const CQ_DEPTH: u32 = 64;
const RTS: u32 = qp_state::RTR + 1;

pub struct Rig {
    pub context: Ref<Context>,
    pub domain: ManuallyDrop<Box<Domain>>,
    pub cq: ManuallyDrop<Box<CompletionQueue>>,
    /// What stands for the device's pages and the status area.
    pub file: File,
    produced: AtomicU32,
}

/// Settings for a pool of at most `max` bytes, which grows by `unit` and keeps `min` free.
pub fn pool(unit: u32, max: u64, min: u64) -> hnsdv_context_attr {
    hnsdv_context_attr {
        flags: 1,
        comp_mask: 0b1110,
        dca_prime_qps: 0,
        dca_unit_size: unit,
        dca_max_size: max,
        dca_min_size: min,
    }
}

fn device() -> &'static abi::Device {
    static ADDRESS: OnceLock<usize> = OnceLock::new();
    let address = ADDRESS.get_or_init(|| Box::into_raw(Box::<abi::Device>::default()) as usize);
    // SAFETY: it is leaked, and never written.
    unsafe { &*(*address as *const abi::Device) }
}

impl Rig {
    pub fn new(traits: Traits, pool: Option<hnsdv_context_attr>) -> Self {
        kernel::CURRENT.set(Some(Rc::new(Mutex::default())));
        kernel::with(|kernel| kernel.traits = traits);
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"device".as_ptr(), 0)) };
        file.set_len(STATUS_AREA + u64::from(STATUS_BYTES)).unwrap();
        let context =
            crate::entry::open(kernel::library(), device(), file.as_raw_fd(), pool.as_ref())
                .unwrap()
                .get();
        Self {
            context,
            domain: ManuallyDrop::new(Domain::allocate(context).unwrap()),
            cq: ManuallyDrop::new(
                CompletionQueue::create(
                    context,
                    &CqInit {
                        cqe: CQ_DEPTH,
                        ..CqInit::default()
                    },
                )
                .unwrap(),
            ),
            file,
            produced: AtomicU32::new(0),
        }
    }

    /// A QP in RTS, which borrows its ring if it can.
    pub fn qp(&self, qp_type: u32, cap: QpCap, srq: Option<&SharedQueue>) -> Box<QueuePair> {
        let cq = Some(Ref::new(&**self.cq));
        let mut attr = QpInitEx {
            send_cq: cq,
            recv_cq: cq,
            srq: srq.map(Ref::new),
            cap,
            qp_type,
            comp_mask: qp_init_mask::PD,
            pd: Masked::new(Some(Ref::new(&**self.domain))),
            ..QpInitEx::default()
        };
        let borrow = hnsdv_qp_init_attr {
            comp_mask: 1,
            create_flags: 1,
            congest_type: 0,
            reserved: [0; 3],
        };
        let qp = QueuePair::create(self.context, &mut attr, Some(&borrow)).unwrap();
        connect(&qp);
        qp
    }

    /// Writes a completion as the device would, unless the CQ is full.
    pub fn complete(&self, bytes: &[u8; 2 * Cqe::BYTES]) {
        let produced = self.produced.load(Acquire);
        if produced.wrapping_sub(self.cq.consumed()) == CQ_DEPTH {
            return;
        }
        let (mut bytes, size) = (*bytes, self.context.limits.cqe_bytes);
        let entry = Cqe::from_bytes(&bytes).with(Cqe::OWNER, (produced & CQ_DEPTH == 0).into());
        entry.write_bytes(&mut bytes);
        let place =
            kernel::with(|kernel| kernel.cq_ring) as usize + (produced % CQ_DEPTH) as usize * size;
        // SAFETY: the entry is within the CQ's ring, and free.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), place as *mut u8, size) };
        self.produced.store(produced + 1, Release);
    }

    /// Completes `qp`'s send in slot `index`.
    #[cfg(test)]
    pub fn complete_send(&self, qp: &QueuePair, index: u64) {
        let mut bytes = [0; 2 * Cqe::BYTES];
        Cqe::ZERO
            .with(Cqe::LCL_QPN, qp.number().into())
            .with(Cqe::WQE_IDX, index)
            .write_bytes(&mut bytes);
        self.complete(&bytes);
    }

    pub fn poll(&self, most: usize) -> Result<Vec<Wc>, c_int> {
        let mut output = vec![MaybeUninit::uninit(); most];
        let count = self.cq.poll(&mut output);
        let count = usize::try_from(count).map_err(|_| count)?;
        // SAFETY: `poll` has filled that many.
        Ok(output[..count]
            .iter()
            .map(|wc| unsafe { wc.assume_init() })
            .collect())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // SAFETY: neither the objects nor the context are used again.
        unsafe {
            ManuallyDrop::drop(&mut self.cq);
            ManuallyDrop::drop(&mut self.domain);
            crate::entry::free_context(NonNull::new_unchecked(
                self.context.opened().as_ptr().cast(),
            ));
        }
        kernel::CURRENT.set(None);
    }
}

pub fn move_to(qp: &QueuePair, state: u32) {
    let mut attr = QpAttr::default();
    attr.qp_state = state;
    qp.modify(&attr, qp_mask::STATE).unwrap();
}

pub fn connect(qp: &QueuePair) {
    [qp_state::INIT, qp_state::RTR, RTS]
        .into_iter()
        .for_each(|state| move_to(qp, state));
}

pub fn destroy(qp: Box<QueuePair>) {
    crate::memory::Handle::new(qp)
        .free_after(QueuePair::destroy)
        .unwrap();
}

/// A work request of type `T`, from the members that both kinds start with.
pub fn request<T>(wr_id: u64, sges: &[Sge]) -> T {
    let mut request = MaybeUninit::<T>::zeroed();
    // SAFETY: both kinds are valid when zero, and start with an id, a link, a list and its length.
    unsafe {
        request.as_mut_ptr().cast::<[u64; 4]>().write([
            wr_id,
            0,
            sges.as_ptr() as u64,
            sges.len() as u64,
        ]);
        request.assume_init()
    }
}

/// Posts a write of one buffer, whose address is the request's id. Returns the errno.
pub fn write(qp: &QueuePair, wr_id: u64) -> c_int {
    post_send(
        qp,
        Some(&request(
            wr_id,
            &[Sge {
                addr: wr_id,
                length: 1,
                lkey: 0,
            }],
        )),
        None,
    )
}

/// The id of the write that the device would find in slot `index` of `qp`'s borrowed ring, if the
/// kernel has lent it one and the WQE there names it.
#[cfg(test)]
pub fn fetch(qp: &QueuePair, index: usize) -> Option<u64> {
    use hns_hw::PAGE_SIZE;
    use hns_hw::wqe::{self, RcWqe, SEND_WQE_BYTES};
    let offset = index * SEND_WQE_BYTES;
    let place = kernel::with(|kernel| {
        let &(key, page) = kernel.qp(qp.handle()).pages.get(offset / PAGE_SIZE)?;
        Some(kernel.chunks[&key].address as usize + page * PAGE_SIZE + offset % PAGE_SIZE)
    })?;
    // SAFETY: the slot is within a registered chunk.
    let bytes = unsafe { (place as *const [u8; SEND_WQE_BYTES]).read() };
    let header = RcWqe::from_bytes(&bytes);
    let named = header.get(RcWqe::SQPN_H) << 2 | header.get(RcWqe::SQPN_L);
    (named == qp.number().into())
        .then(|| wqe::Sge::from_bytes(&bytes[RcWqe::BYTES..]).get(wqe::Sge::ADDR))
}

/// The sizes of a QP that only sends.
#[cfg(test)]
pub fn sender(depth: u32) -> QpCap {
    QpCap {
        max_send_wr: depth,
        max_send_sge: 1,
        ..QpCap::default()
    }
}
