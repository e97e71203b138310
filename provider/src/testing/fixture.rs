//! A context with a PD and a CQ, and helpers that post requests and write completions.

use std::ffi::c_int;
use std::fs::File;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use hns_hw::Layout;
use hns_hw::cqe::Cqe;

use super::kernel::{self, KernelSpec, RESET_PAGE, STATUS_AREA, STATUS_BYTES};
use crate::abi::hnsdv::{hnsdv_context_attr, hnsdv_dca_counters, hnsdv_qp_init_attr};
use crate::abi::*;
use crate::context::{Context, OpenContext};
use crate::cq::Cq;
use crate::domain::Pd;
use crate::heap::{Handle, Ref};
use crate::memory::Mapping;
use crate::os::{SCRIPTED_TIME, advance_scripted_time};
use crate::qp::{Qp, post_recv, post_send};
use crate::srq::Srq;
use crate::sync::{Acquire, AtomicU64, Mutex, Release, fence};

pub const CQ_DEPTH: u32 = 64;

pub struct Fixture {
    opened: NonNull<OpenContext>,
    pub context: Ref<Context>,
    pub pd: ManuallyDrop<Handle<Pd>>,
    pub cq: ManuallyDrop<Handle<Cq>>,
    produced: AtomicU64,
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

impl Fixture {
    pub fn new(spec: KernelSpec, pool: Option<hnsdv_context_attr>) -> Self {
        fence::register();
        kernel::CURRENT.set(Some(Arc::new(Mutex::default())));
        kernel::with(|kernel| kernel.spec = spec);
        SCRIPTED_TIME.set(Some(Arc::new(1.into())));
        let device = VerbsDevice::default();
        let cq = CqInit {
            cqe: CQ_DEPTH,
            ..CqInit::default()
        };
        // SAFETY: the descriptor is new, and the stand-in kernel keeps it open and ignores the device. The
        // context stays open until `drop`. The CQ's attributes have no pointer and promise nothing.
        unsafe {
            let file = File::from_raw_fd(libc::memfd_create(c"device".as_ptr(), 0));
            file.set_len(RESET_PAGE).unwrap();
            let fd = file.as_raw_fd();
            kernel::with(|kernel| {
                kernel.file = Some(file);
                kernel.status_area = Mapping::device(fd, STATUS_AREA, STATUS_BYTES as usize).ok();
                kernel.set_reset_page(spec.reset_page.unwrap_or_default());
            });
            let opened = crate::entry::open(kernel::library(), &device, fd, pool.as_ref()).unwrap();
            let context = opened.as_ref().context();
            Self {
                opened,
                context,
                pd: ManuallyDrop::new(Pd::allocate(context).unwrap()),
                cq: ManuallyDrop::new(Cq::create(context, &cq).unwrap()),
                produced: AtomicU64::new(0),
            }
        }
    }

    /// A QP in RTS, which takes its ring from the pool if it can.
    pub fn qp(&self, qp_type: QpType, cap: QpCap, srq: Option<&Handle<Srq>>) -> Handle<Qp> {
        self.qp_in(&self.pd, qp_type, cap, srq)
    }

    pub fn qp_in(
        &self,
        pd: &Handle<Pd>,
        qp_type: QpType,
        cap: QpCap,
        srq: Option<&Handle<Srq>>,
    ) -> Handle<Qp> {
        let mut attr = QpInitEx {
            send_cq: self.cq.to_c().as_ptr(),
            recv_cq: self.cq.to_c().as_ptr(),
            srq: srq.map_or(ptr::null_mut(), |srq| srq.to_c().as_ptr()),
            cap,
            qp_type,
            comp_mask: QpInitMask::PD | QpInitMask::SEND_OPS_FLAGS,
            pd: MaybeSet::new(pd.to_c().as_ptr()),
            ..QpInitEx::default()
        };
        let dca = hnsdv_qp_init_attr {
            comp_mask: 1,
            create_flags: 1,
            congest_type: 0,
            reserved: [0; 3],
        };
        // SAFETY: `attr` names only live objects, and has set every member that its mask names.
        let qp = unsafe { Qp::create(self.context, &mut attr, Some(&dca)) }.unwrap();
        connect(&qp);
        qp
    }

    /// An SRQ, which is for XRC if it has an `xrcd`.
    pub fn srq(&self, xrcd: Option<&VerbsXrcd>) -> Handle<Srq> {
        let mut attr = SrqInitEx {
            attr: SrqAttr {
                max_wr: 8,
                max_sge: 3,
                srq_limit: 0,
            },
            comp_mask: SrqMask::all(),
            srq_type: MaybeSet::new(xrcd.map_or(SrqType::BASIC, |_| SrqType::XRC)),
            pd: MaybeSet::new(self.pd.to_c().as_ptr()),
            xrcd: MaybeSet::new(xrcd.map_or(ptr::null(), ptr::from_ref).cast_mut()),
            cq: MaybeSet::new(self.cq.to_c().as_ptr()),
            ..SrqInitEx::default()
        };
        // SAFETY: `attr` names only live objects, and has set every member that its mask names.
        unsafe { Srq::create(&self.context, &mut attr) }.unwrap()
    }

    pub fn counters(&self) -> hnsdv_dca_counters {
        self.context.pool.as_ref().unwrap().counters().unwrap()
    }

    /// Moves the clock on, and has the pool do any work that is due.
    pub fn wait(&self, milliseconds: u64) {
        advance_scripted_time(milliseconds);
        self.context.reclaim_rings();
    }

    /// Takes up to `most` completions through the extended API, and has `read` see each.
    pub fn poll_extended(&self, most: usize, mut read: impl FnMut(&IbvCqEx, NonNull<IbvCqEx>)) {
        let cq = self.cq.to_c::<IbvCqEx>();
        // SAFETY: the CQ is live, and `next_poll` and `end_poll` come only after a successful `start_poll`.
        unsafe {
            let verbs = cq.as_ref();
            if verbs.start_poll.unwrap()(cq, &PollAttr { comp_mask: 0 }) == 0 {
                read(verbs, cq);
                (1..most)
                    .take_while(|_| verbs.next_poll.unwrap()(cq) == 0)
                    .for_each(|_| read(verbs, cq));
                verbs.end_poll.unwrap()(cq);
            }
        }
    }

    /// Writes a completion as the device would, unless the CQ is full.
    pub fn complete(&self, bytes: &[u8; 2 * Cqe::BYTES]) {
        let produced = self.produced.load(Acquire) as u32;
        if produced.wrapping_sub(self.cq.consumed()) == CQ_DEPTH {
            return;
        }
        let (mut bytes, size) = (*bytes, self.context.limits.cqe_bytes);
        let entry = Cqe::from_bytes(&bytes).with(Cqe::OWNER, (produced & CQ_DEPTH == 0).into());
        entry.write_bytes(&mut bytes);
        let place =
            kernel::with(|kernel| kernel.cq_ring) as usize + (produced % CQ_DEPTH) as usize * size;
        // SAFETY: the slot is within the CQ's ring, and the CQ is not full, so no poller is reading it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), place as *mut u8, size) };
        self.produced.store(u64::from(produced) + 1, Release);
    }

    /// Completes `qp`'s send in slot `index`.
    #[cfg(test)]
    pub fn complete_send(&self, qp: &Qp, index: u64) {
        let handle = crate::dca::PooledQp::handle(qp);
        kernel::with(|kernel| {
            kernel
                .qps
                .get_mut(&handle)
                .map(|qp| qp.finished = index as u32 + 1)
        });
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
        // SAFETY: `poll` has filled the first `count` entries.
        Ok(output[..count]
            .iter()
            .map(|wc| unsafe { wc.assume_init() })
            .collect())
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        // SAFETY: neither the objects nor the context are used again.
        unsafe {
            ManuallyDrop::take(&mut self.cq).discard();
            ManuallyDrop::take(&mut self.pd).discard();
            crate::entry::free_context(self.opened);
        }
        kernel::CURRENT.set(None);
    }
}

pub fn move_to(qp: &Qp, state: QpState) {
    let mut attr = QpAttr::default();
    attr.qp_state = state;
    qp.modify(&attr, QpMask::STATE).unwrap();
}

pub fn connect(qp: &Qp) {
    [QpState::INIT, QpState::RTR, QpState::RTS]
        .into_iter()
        .for_each(|state| move_to(qp, state));
}

/// A work request of type `T`, from the members that both kinds start with.
///
/// # Safety
///
/// `T` is `SendWr` or `RecvWr`, and the result is not used once `sges` has gone.
unsafe fn request<T>(wr_id: u64, sges: &[Sge]) -> T {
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

/// Returns the errno.
pub fn receive(qp: &Qp, wr_id: u64, sges: &[Sge]) -> c_int {
    // SAFETY: the type is `RecvWr`, and `sges` outlasts the post.
    post_recv(qp, Some(&unsafe { request(wr_id, sges) }), None)
}

pub fn receive_shared(srq: &Srq, wr_id: u64, sges: &[Sge]) -> c_int {
    // SAFETY: the type is `RecvWr`, and `sges` outlasts the post.
    srq.ring.post(Some(&unsafe { request(wr_id, sges) }), None)
}

/// Posts a write of one buffer, whose address is the request's id. Returns the errno.
pub fn write(qp: &Qp, wr_id: u64) -> c_int {
    write_with(qp, wr_id, SendFlags::SIGNALED)
}

pub fn write_with(qp: &Qp, wr_id: u64, flags: SendFlags) -> c_int {
    let sge = [Sge {
        addr: wr_id,
        length: 1,
        lkey: 0,
    }];
    // SAFETY: `sge` outlasts the post, and `send_flags` is the ninth 32-bit word of a `SendWr`. The request
    // suits a UD QP too, since its address handle is null.
    unsafe {
        let mut request = request::<SendWr>(wr_id, &sge);
        (&raw mut request).cast::<SendFlags>().add(8).write(flags);
        post_send(qp, Some(&request), None)
    }
}

/// Posts the write that [`write`] does as an `ibv_wr_*` batch, in the middle of which `meanwhile` runs.
#[cfg(test)]
pub fn write_in_batch(qp: &Qp, wr_id: u64, meanwhile: impl FnOnce()) -> c_int {
    let head = NonNull::from(qp).cast::<IbvQpEx>();
    // SAFETY: a `Qp` starts with its `ibv_qp_ex`, and the calls come in the order of ibv_wr_post(3).
    unsafe {
        let verbs = head.as_ref();
        verbs.wr_start.unwrap()(head);
        verbs.wr_id.store(wr_id, Release);
        verbs.wr_rdma_write.unwrap()(head, 0, 0);
        meanwhile();
        verbs.wr_set_sge.unwrap()(head, 0, wr_id, 1);
        verbs.wr_complete.unwrap()(head)
    }
}

/// The id of the write that the device would find in slot `index` of `qp`'s DCA ring, if the
/// kernel has attached one and the WQE there has the QP's number.
#[cfg(test)]
pub fn fetch(qp: &Qp, index: usize) -> Option<u64> {
    use crate::dca::PooledQp;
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

/// The sizes of a QP with one send, and `depth` receives of `sges` buffers.
#[cfg(test)]
pub fn duplex(depth: u32, sges: u32) -> QpCap {
    QpCap {
        max_recv_wr: depth,
        max_recv_sge: sges,
        ..sender(1)
    }
}
