//! As little of libibverbs and the kernel as the provider needs, with DCA's rules enforced.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_ulong, c_void};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::slice;
use std::sync::OnceLock;

use hns_hw::{Chip, PAGE_SIZE};
use hns_kernel_abi::dca::{self, attach, dereg, detach, query, reg, shrink};
use hns_kernel_abi::hns::{self, context_config, qp_cap};
use hns_kernel_abi::uverbs::ioctl::{Attr, IoctlHdr};

use crate::abi::{self, QpMask, QpState};
use crate::libibverbs::release::Release;
use crate::libibverbs::{BUFFER_SIZES, Library};
use crate::sync::{Mutex, Relaxed};

type Any = *mut c_void;

pub const STATUS_AREA: u64 = 1 << 16;
pub const STATUS_BYTES: u32 = 4096;

/// What kind of kernel to be.
#[derive(Clone, Copy)]
pub struct Traits {
    pub chip: Chip,
    /// The `context_config` bits that it knows.
    pub config: u32,
    /// The ids of REG, if it has DCA's methods.
    pub dca: Option<reg::Dialect>,
    /// Whether it refuses a request that is longer than mainline's.
    pub strict: bool,
    pub status_area: bool,
}

impl Default for Traits {
    fn default() -> Self {
        Self {
            chip: Chip::Hip09,
            config: u32::MAX,
            dca: Some(reg::CURRENT),
            strict: false,
            status_area: false,
        }
    }
}

#[derive(Default)]
pub struct Qp {
    pub state: QpState,
    pub request: hns::CreateQp,
    pub cap: abi::QpCap,
    /// The chunk's key and the page within it, for each page of a borrowed ring.
    pub pages: Vec<(u64, usize)>,
    detached: bool,
    /// Within a command that has the QP's uverbs object to itself.
    busy: bool,
    /// The send queue's head when the QP was last moved to the error state.
    pub flushed_to: u32,
    /// The same for the receive queue.
    pub receives_flushed_to: u32,
}

pub struct Chunk {
    pub address: u64,
    pages: usize,
    handle: u32,
}

#[derive(Default)]
pub struct Kernel {
    pub traits: Traits,
    pub numbers: u32,
    pub qps: BTreeMap<u32, Qp>,
    pub chunks: BTreeMap<u64, Chunk>,
    /// The ring of the newest CQ.
    pub cq_ring: u64,
    pub ioctls: usize,
    /// The length of each range given to `ibv_dontfork_range`.
    pub kept_from_children: Vec<usize>,
}

thread_local! {
    /// Each test has a kernel of its own. loom runs all of a model's threads on one.
    pub static CURRENT: RefCell<Option<Rc<Mutex<Kernel>>>> = const { RefCell::new(None) };
}

pub fn with<T>(act: impl FnOnce(&mut Kernel) -> T) -> T {
    let kernel = CURRENT.with_borrow(|kernel| kernel.clone().expect("a rig"));
    act(&mut kernel.lock())
}

/// A command on a QP takes two steps, so that one that overlaps another is caught.
fn on_qp<T>(handle: u32, act: impl FnOnce(&mut Kernel) -> T) -> T {
    with(|kernel| {
        assert!(
            !std::mem::replace(&mut kernel.qp(handle).busy, true),
            "EBUSY"
        )
    });
    with(|kernel| {
        kernel.qp(handle).busy = false;
        act(kernel)
    })
}

impl Kernel {
    pub fn qp(&mut self, handle: u32) -> &mut Qp {
        self.qps.get_mut(&handle).expect("a live handle")
    }

    fn number(&mut self) -> u32 {
        self.numbers += 1;
        while self.qps.contains_key(&self.numbers) {
            self.numbers += 1;
        }
        self.numbers
    }

    /// Changes a QP's state, as the provider asks or as a fault makes the kernel do.
    pub fn enter(&mut self, handle: u32, state: QpState) {
        let qp = self.qp(handle);
        qp.state = state;
        if matches!(state, QpState::ERR | QpState::RESET) {
            let head = |record| {
                // SAFETY: a record is live while the QP is.
                unsafe { (record as *const u32).as_ref() }
                    .copied()
                    .unwrap_or(0)
            };
            qp.flushed_to = head(qp.request.sdb_addr);
            qp.receives_flushed_to = head(qp.request.db_addr);
            qp.pages.clear();
        }
    }

    fn free_pages(&self) -> Vec<(u64, usize)> {
        let all = self
            .chunks
            .iter()
            .flat_map(|(&key, chunk)| (0..chunk.pages).map(move |page| (key, page)));
        all.filter(|page| !self.qps.values().any(|qp| qp.pages.contains(page)))
            .collect()
    }

    /// Lends every other free page first, so that rings are scattered.
    fn attach(&mut self, handle: u32) -> Result<usize, c_int> {
        let qp = self.qp(handle);
        if qp.state == QpState::ERR {
            return Err(libc::EINVAL);
        }
        qp.detached = false;
        let receive_bytes =
            (qp.cap.max_recv_wr * qp.cap.max_recv_sge) as usize * size_of::<abi::Sge>();
        let needed = (1usize << qp.request.log_sq_bb_count << qp.request.log_sq_stride)
            .div_ceil(PAGE_SIZE)
            + receive_bytes.div_ceil(PAGE_SIZE);
        if qp.pages.is_empty() {
            self.qps
                .values_mut()
                .filter(|qp| qp.detached)
                .for_each(|qp| qp.pages.clear());
            let mut free = self.free_pages();
            free.sort_by_key(|&(_, page)| page % 2);
            self.qp(handle).pages = free.get(..needed).unwrap_or_default().to_vec();
        }
        Ok(self.qp(handle).pages.len())
    }

    fn dca(&mut self, method: u16, attributes: &mut [Attr]) -> Result<(), c_int> {
        self.ioctls += 1;
        let ids = self.traits.dca.ok_or(libc::EPROTONOSUPPORT)?;
        let given = attributes.to_vec();
        let get = |id| {
            given
                .iter()
                .find(|attr| attr.attr_id == id)
                .map(|attr| attr.data)
                .ok_or(libc::EPROTONOSUPPORT)
        };
        let put = |id, value: u64| {
            let attr = given
                .iter()
                .find(|attr| attr.attr_id == id)
                .expect("an output");
            // SAFETY: an output's data is the address of `len` bytes.
            unsafe {
                (attr.data as *mut u8).copy_from(value.to_le_bytes().as_ptr(), attr.len.into())
            }
        };
        let handle = get(dca::ATTR_HANDLE)? as u32;
        match method {
            reg::METHOD => {
                let (key, address, bytes) = (get(ids.key)?, get(ids.addr)?, get(ids.len)?);
                if given.iter().any(|attr| {
                    ![dca::ATTR_HANDLE, ids.key, ids.addr, ids.len].contains(&attr.attr_id)
                }) {
                    return Err(libc::EPROTONOSUPPORT);
                }
                let handle = self.number();
                assert!(
                    self.chunks
                        .insert(
                            key,
                            Chunk {
                                address,
                                pages: bytes as usize / PAGE_SIZE,
                                handle
                            }
                        )
                        .is_none()
                );
                attributes[0].data = handle.into();
            }
            dereg::METHOD => self.chunks.retain(|_, chunk| chunk.handle != handle),
            shrink::METHOD => {
                let free = self.free_pages();
                let spare = (free.len() * PAGE_SIZE) as u64 > get(shrink::RESERVED_SIZE)?;
                let unused = |(key, chunk): &(&u64, &Chunk)| {
                    free.iter().filter(|(owner, _)| owner == *key).count() == chunk.pages
                };
                let found = self.chunks.iter().find(unused).filter(|_| spare);
                put(shrink::OUT_FREE_KEY, found.map_or(0, |(&key, _)| key));
                put(shrink::OUT_FREE_MEMS, found.is_some().into());
            }
            attach::METHOD => put(attach::OUT_PAGES, self.attach(handle)? as u64),
            detach::METHOD => self.qp(handle).detached = true,
            query::METHOD => {
                let index = get(query::PAGE_INDEX)? as usize;
                let &(key, page) = self.qp(handle).pages.get(index).ok_or(libc::EINVAL)?;
                put(query::OUT_KEY, key);
                put(query::OUT_OFFSET, (page * PAGE_SIZE) as u64);
                put(query::OUT_PAGE_COUNT, 1);
            }
            _ => return Err(libc::EPROTONOSUPPORT),
        }
        Ok(())
    }
}

/// The driver's part of a buffer whose first part is the structure `core`.
unsafe fn part<'a, T>(buffer: Any, core: &str) -> &'a mut T {
    let &(_, offset) = BUFFER_SIZES
        .iter()
        .find(|(name, _)| *name == core)
        .expect(core);
    // SAFETY: the caller names the structure that the buffer starts with.
    unsafe { &mut *buffer.byte_add(offset).cast() }
}

/// Defines libibverbs' functions, and `find` for them. Those under `succeed` only do that.
macro_rules! functions {
    (succeed $($idle:ident),*; $(fn $name:ident($($argument:tt: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(#[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the provider calls these as it would call libibverbs.
            unsafe { $body }
        })*

        fn find(name: &str) -> *const () {
            match name {
                $(stringify!($idle))|* => succeed as *const (),
                $(stringify!($name) => $name as *const (),)*
                _ => unsupported as *const (),
            }
        }
    };
}

extern "C" fn succeed() -> c_int {
    0
}

extern "C" fn unsupported() -> c_int {
    libc::EOPNOTSUPP
}

functions! {
    succeed verbs_uninit_context, verbs_set_ops, ibv_dofork_range, ibv_cmd_alloc_pd,
        ibv_cmd_dealloc_pd, ibv_cmd_dereg_mr, ibv_cmd_destroy_cq, ibv_cmd_destroy_srq;

    fn _verbs_init_and_alloc_context(_: Any, fd: c_int, size: usize) -> Any {
        let start = libc::calloc(1, size);
        (*start.byte_add(Release::OLDEST.context_offset()).cast::<abi::IbvContext>()).cmd_fd.store(fd, Relaxed);
        start
    }
    fn ibv_dontfork_range(_: Any, length: usize) -> c_int {
        with(|kernel| kernel.kept_from_children.push(length));
        0
    }
    fn ibv_cmd_get_context(_: Any, request: Any, length: usize, response: Any) -> c_int {
        let traits = with(|kernel| kernel.traits);
        let asked: &mut hns::AllocContext = part(request, "ibv_get_context");
        let sent = request as usize + length - ptr::from_mut(asked) as usize;
        if traits.strict && sent > hns::AllocContext::MAINLINE_BYTES {
            return libc::EOPNOTSUPP;
        }
        let config = asked.config & traits.config;
        let status = u32::from(traits.status_area && config & context_config::DCA != 0);
        *part(response, "ib_uverbs_get_context_resp") = hns::AllocContextResp {
            qp_tab_size: 1000,
            cqe_size: if traits.chip == Chip::Hip09 { 64 } else { 32 },
            config,
            max_inline_data: 1024,
            dca_qps: status * 1000,
            dca_mmap_size: status * STATUS_BYTES,
            dca_mmap_key: STATUS_AREA,
            ..Default::default()
        };
        0
    }
    fn ibv_cmd_query_device_any(_: Any, _: Any, attr: &mut abi::DeviceAttr) -> c_int {
        attr.hw_ver = with(|kernel| kernel.traits.chip.hw_version());
        [attr.max_qp_wr, attr.max_cqe, attr.max_srq_wr, attr.max_mr, attr.max_srq] = [1 << 15; 5];
        [attr.max_sge, attr.max_srq_sge] = [64; 2];
        0
    }
    fn ibv_cmd_reg_mr(_: Any, _: Any, _: usize, _: u64, _: c_int, mr: &abi::VerbsMr) -> c_int {
        mr.ibv_mr.lkey.store(with(Kernel::number) << 8, Relaxed);
        0
    }
    fn ibv_cmd_create_cq_ex(_: Any, _: Any, _: Any, request: Any, _: usize, response: Any) -> c_int {
        let ring = part::<hns::CreateCq>(request, "ibv_create_cq_ex").buf_addr;
        with(|kernel| kernel.cq_ring = ring);
        part::<hns::CreateCqResp>(response, "ib_uverbs_ex_create_cq_resp").cap_flags = hns::CQ_RECORD_DB;
        0
    }
    fn ibv_cmd_create_srq_ex(_: Any, _: Any, _: Any, _: Any, _: usize, response: Any) -> c_int {
        part::<hns::CreateSrqResp>(response, "ib_uverbs_create_srq_resp").srqn = with(Kernel::number);
        0
    }
    fn ibv_cmd_create_qp_ex2(_: Any, qp: &abi::IbvQp, attr: &abi::QpInitEx, request: Any, _: usize, response: Any) -> c_int {
        let request: hns::CreateQp = *part(request, "ibv_create_qp_ex");
        let number = with(|kernel| {
            let number = kernel.number();
            kernel.qps.insert(number, Qp { request, cap: attr.cap, ..Qp::default() });
            number
        });
        qp.handle.store(number, Relaxed);
        qp.qp_num.store(number, Relaxed);
        let lent = if request.buf_addr == 0 { qp_cap::DCA_ATTACH | qp_cap::DCA_DETACH } else { 0 };
        part::<hns::CreateQpResp>(response, "ib_uverbs_ex_create_qp_resp").cap_flags = qp_cap::RQ_RECORD_DB | lent;
        0
    }
    fn ibv_cmd_modify_qp_ex(qp: &abi::IbvQp, attr: &abi::QpAttr, mask: QpMask, _: Any, _: usize, response: Any) -> c_int {
        let handle = qp.handle.load(Relaxed);
        on_qp(handle, |kernel| mask.contains(QpMask::STATE).then(|| kernel.enter(handle, attr.qp_state)));
        part::<hns::ModifyQpResp>(response, "ib_uverbs_ex_modify_qp_resp").dcan = handle;
        0
    }
    fn ibv_cmd_query_qp(qp: &abi::IbvQp, attr: &mut abi::QpAttr) -> c_int {
        attr.qp_state = on_qp(qp.handle.load(Relaxed), |kernel| kernel.qp(qp.handle.load(Relaxed)).state);
        0
    }
    fn ibv_cmd_destroy_qp(qp: &abi::IbvQp) -> c_int {
        on_qp(qp.handle.load(Relaxed), |kernel| kernel.qps.remove(&qp.handle.load(Relaxed)));
        0
    }
    fn ioctl(_: c_int, _: c_ulong, header: *mut IoctlHdr) -> c_int {
        let attributes = slice::from_raw_parts_mut(header.add(1).cast::<Attr>(), (*header).num_attrs.into());
        let (method, handle) = ((*header).method_id, attributes[0].data as u32);
        let call = |kernel: &mut Kernel| kernel.dca(method, attributes).err().unwrap_or(0);
        if method >= attach::METHOD { on_qp(handle, call) } else { with(call) }
    }
}

pub fn library() -> &'static Library {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    LIBRARY.get_or_init(|| {
        // SAFETY: they behave as far as the tests use them.
        unsafe { Library::resolve(Release::OLDEST, |name| NonNull::new(find(name) as Any)) }
            .expect("every function")
    })
}
